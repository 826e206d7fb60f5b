"""Format-1 files for every class that a stored file can name. They are never written again.

`learners.expected.*` hold the inputs, and the probabilities and labels that the writing release
computed. The text students were trained on `texts.csv`, some with the random model in `bert`.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file
from torch import nn

from w2s_torch import Learner, load_student

FIXTURES = Path(__file__).with_name("1-classes")
EXPECTED = load_file(FIXTURES / "learners.expected.safetensors")
EXPECTED_LABELS = json.loads((FIXTURES / "learners.expected.json").read_text())
TEXT_RUNS = sorted(path.parent.name for path in FIXTURES.glob("runs/*/predictions.parquet"))


@pytest.mark.parametrize("name", EXPECTED_LABELS)
def test_learner_reproduces_stored_predictions(name):
    module = nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 3))
    path = FIXTURES / "learners" / f"{name}.safetensors"
    learner = Learner.load(path, module if name.endswith("_module") else None)
    x = EXPECTED["inputs.images" if name.endswith("_cnn") else "inputs.vectors"]
    np.testing.assert_allclose(learner.probabilities(x), EXPECTED[name], atol=1e-4)
    assert learner.predict(x).tolist() == EXPECTED_LABELS[name]


def test_lightning_checkpoint_reproduces_stored_probabilities():
    learner = Learner.load_from_checkpoint(FIXTURES / "probe_ridge.ckpt")
    probabilities = learner.probabilities(EXPECTED["inputs.vectors"])
    np.testing.assert_allclose(probabilities, EXPECTED["probe_ridge"], atol=1e-4)


@pytest.mark.parametrize("run", TEXT_RUNS)
def test_text_student_reproduces_stored_probabilities(run):
    stored = pd.read_parquet(FIXTURES / "runs" / run / "predictions.parquet")
    texts = pd.read_csv(FIXTURES / "texts.csv")["text"][stored["row"]].tolist()
    encoder = FIXTURES / "bert" if "encoder" in run or "last_blocks" in run else None
    student = load_student(FIXTURES / "runs" / run, encoder=encoder)
    expected = np.stack(stored["student_probs"])
    np.testing.assert_allclose(student.probabilities(texts), expected, atol=2e-3)


def test_stored_results_are_reported(run_cli, tmp_path):
    runs = shutil.copytree(FIXTURES / "runs", tmp_path / "runs")
    run_cli("w2s-report", f"runs={runs}")
    table = pd.read_parquet(runs / "runs.parquet").sort_values("folder")
    stored = [json.loads(path.read_text()) for path in sorted(runs.glob("*/result.json"))]
    assert table["status"].tolist() == ["finished"] * len(stored)
    assert table["gain"].tolist() == [summary["gain"] for summary in stored]
