"""`finetune_full`, `finetune_lora`, and the trainer's objects, from the command line."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.sweeps.helpers import find_job_directories, skip_html_rendering
from w2s_torch import FineTune
from w2s_torch.learners import LoRA, Pretrained

SGD = ("weak=ridge", "strong=sgd", "strong.solver.epochs=3", "strong.solver.batch_size=10")
CHECKPOINT = "{_target_:lightning.pytorch.callbacks.ModelCheckpoint,dirpath:checkpoints}"


@pytest.fixture
def text_data(reviews, tmp_path):
    pd.DataFrame({"text": reviews[0], "label": reviews[1]}).to_csv(tmp_path / "reviews.csv")
    with skip_html_rendering():
        yield "data=text", "data.path=reviews.csv", "data.n=20"


def read_summary(directory):
    return json.loads(Path(directory, "result.json").read_text())


def test_finetuned_student_has_python_defaults_and_predicts(run_cli, text_data, models, reviews):
    overrides = f"""
        weak=finetune_full data.weak.name={models / "bert"} weak.solver.lr=0.01
        strong=finetune_lora data.strong.name={models / "gpt2"} data.strong.max_length=12
        strong.module.lora.rank=2 pseudolabels=hard arms=[weak,student] eval_every=2
        save_probs=true hydra.run.dir=run
    """
    run_cli("w2s", *text_data, *overrides.split())
    assert read_summary("run")["accuracy"]["ceiling"] is None
    assert pd.read_csv("run/curves/student.csv")["test_accuracy"].count() >= 3

    predictions = pd.read_parquet("run/predictions.parquet")
    probabilities, pool = np.stack(predictions["student_probs"]), predictions["split"] == "pool"
    model = Pretrained(models / "gpt2", lora=LoRA(rank=2), max_length=12)
    expected = FineTune(model).fit(list(np.array(reviews[0])[pool]), predictions["weak"][pool])
    summary = read_summary("run")["arms"]["student"]
    assert summary["learner"] == json.loads(json.dumps(expected.describe()))
    assert summary["report"]["parameters"] == expected.report["parameters"]

    run_cli("w2s-predict", "model=run", "input=reviews.csv", "save_probs=true")
    predicted = np.stack(pd.read_parquet("labelled.parquet")["student_probs"])
    np.testing.assert_allclose(predicted, probabilities, atol=1e-5)
    assert np.ptp(predicted[:, 0]) > 0.01


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("data.strong.name=tfidf", "data.strong.name=tfidf is not one"),
        ("data.strong.layer=1", "applies only to a frozen encoder"),
        ("+strong.module.name=other", "Set data.strong.name"),
        ("strong.module.lora.rank=0", "rank=0"),
        ("+strong.solver.rate=1", "strong.solver.rate is not a setting"),
        ("trainer.logger._target_=absent.Logger", "absent.Logger cannot be imported"),
    ],
)
def test_invalid_finetuning_setting_is_named(run_cli, text_data, override, expected):
    outcome = run_cli("w2s", *text_data, "strong=finetune_lora", override, check=False)
    assert outcome.code == 2 and expected in outcome.err


def test_each_job_has_its_own_callbacks_and_logger_directories(run_cli, file_data, tmp_path):
    logger = "trainer.logger._target_=lightning.pytorch.loggers.CSVLogger"
    overrides = (f"trainer.callbacks=[{CHECKPOINT}]", logger, "trainer.max_steps=2,4")
    run_cli("w2s", "-m", "hydra.sweep.dir=sweep", *file_data, *SGD, *overrides)
    assert {path.name for path in tmp_path.iterdir()} == {"e.npz", "sweep"}
    for step_count in (2, 4):
        directory = find_job_directories("sweep")[f"trainer.max_steps-{step_count}"]
        assert read_summary(directory)["curves"]["student"][-1]["step"] == step_count
        assert list(directory.glob(f"checkpoints/student/*step={step_count}.ckpt"))
        assert list(directory.glob("lightning_logs/*/metrics.csv"))


def test_named_callback_and_accumulation_reach_the_fit(run_cli, file_data):
    overrides = (f"trainer.callbacks.save={CHECKPOINT}", "trainer.accumulate_grad_batches=2")
    directory = run_cli("w2s", *file_data, *SGD, *overrides).output_directory
    assert list(directory.glob("checkpoints/student/*step=6.ckpt"))


def test_experiment_refuses_trainer_callbacks(run_cli):
    overrides = ("experiment=random_errors", f"trainer.callbacks=[{CHECKPOINT}]")
    assert "not supported in an experiment" in run_cli("w2s", *overrides, check=False).err
