"""Compatibility with stored files. Each numbered directory is one format; never regenerate it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_digits

from w2s_torch import load_student
from w2s_torch.inference.student import Preprocessor
from w2s_torch.sources.file import EmbeddingsFile

FORMAT_1_DIRECTORY = Path(__file__).with_name("1")
RUNS = ["auto", "finetune", "ntk"]


def test_stored_encoder_settings_reproduce_embeddings():
    data = EmbeddingsFile(path=FORMAT_1_DIRECTORY / "embeddings.npz").load()
    assert (len(data.clean), len(data.pool), len(data.test)) == (30, 20, 10)
    digits, rows = load_digits(), data.ids[data.pool.index]
    assert [
        data.task.classes[class_index] for class_index in data.ground_truth.pool
    ] == digits.target[rows].tolist()
    features = Preprocessor(data.view)(digits.images[rows])[:]
    torch.testing.assert_close(features, data.pool.strong[:], atol=1e-3, rtol=0)


@pytest.mark.parametrize("run", RUNS)
def test_image_student_reproduces_stored_probabilities(run):
    stored = pd.read_parquet(FORMAT_1_DIRECTORY / run / "predictions.parquet")
    actual = load_student(FORMAT_1_DIRECTORY / run).probabilities(
        load_digits().images[stored["row"]]
    )
    np.testing.assert_allclose(actual, np.stack(stored["student_probs"]), atol=2e-3)


def test_report_reads_stored_results(run_cli, tmp_path):
    runs = shutil.copytree(FORMAT_1_DIRECTORY, tmp_path / "runs")
    assert run_cli("w2s-report", f"runs={runs}").code == 0
    table = pd.read_parquet(runs / "runs.parquet").sort_values("folder")
    stored = [json.loads((FORMAT_1_DIRECTORY / run / "result.json").read_text()) for run in RUNS]
    assert table["status"].tolist() == ["finished"] * 3
    assert table["gain"].tolist() == [summary["gain"] for summary in stored]
