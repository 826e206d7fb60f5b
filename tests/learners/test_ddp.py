"""Training under DDP gives the single-process answer."""

from functools import partial

import pytest
import torch
from lightning import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.conftest import WORDS
from w2s_torch import FineTune, LinearProbe, NTKHead
from w2s_torch.data.inputs import Texts
from w2s_torch.data.rows import RawRows, Rows
from w2s_torch.data.task import parse_targets
from w2s_torch.learners import MLP, LoRA, Pretrained
from w2s_torch.solvers import Confidence, GradientDescent, Ridge
from w2s_torch.utils import launcher
from w2s_torch.utils.distributed import SINGLE_PROCESS
from w2s_torch.utils.lightning_setup import silence_lightning

X = torch.randn(33, 5, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
Y = X[:, :3].argmax(1)


def compute_all_scores(model_directory, directory, group=SINGLE_PROCESS, **_):
    """Fit each case. The last batch of 33 rows has one row, so one process's shard is empty."""
    task, targets = parse_targets(Y)
    solver = GradientDescent(Confidence(), lr=0.1, epochs=3, batch_size=8, weight_decay=0.01)
    torch.manual_seed(0)
    module = nn.Linear(5, 3).double()
    module.unused = nn.Parameter(torch.ones(2).double())
    texts = RawRows(Texts([" ".join(WORDS[index % 7 : 8 + y]) for index, y in enumerate(Y)]))
    checkpoint = ModelCheckpoint(directory, "{step}", every_n_train_steps=2, save_top_k=-1)
    callbacks = [checkpoint, EarlyStopping("held_out_loss", min_delta=9, patience=1)]
    early_stopping = {"callbacks": [] if group.rank else callbacks}
    resumed = {"ckpt_path": directory / "step=2.ckpt"}
    held_out_probe = LinearProbe(GradientDescent(epochs=4, batch_size=8, holdout=0.2))
    cases = {
        "probe": (LinearProbe(solver), Rows(X), {}),
        "ntk": (NTKHead(MLP(8), solver), Rows(X), {"gradient_clip_val": 0.1}),
        "finetune": (FineTune(module, solver), Rows(X), {"accumulate_grad_batches": 2}),
        "lora": (FineTune(Pretrained(model_directory, LoRA(2)), solver), texts, {"precision": 32}),
        "early_stopping": (held_out_probe.clone(), Rows(X), early_stopping),
        "resumed": (held_out_probe.clone(), Rows(X), resumed),
    }
    scores = {}
    for name, (learner, rows, settings) in cases.items():
        learner.fit_targets(rows, targets, task, group=group, accelerator="cpu", **settings)
        scores[name] = learner.compute_scores(rows, group=group), learner.report["last_loss"]
    for learner in (LinearProbe(solver), LinearProbe(Ridge())):
        settings = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
        with silence_lightning():
            trainer = Trainer(**settings | group.get_trainer_settings(), enable_progress_bar=False)
            trainer.fit(learner, DataLoader(TensorDataset(X, Y), batch_size=7))
        scores[f"user_trainer_{type(learner.solver).__name__}"] = learner(X), trainer.global_step
    return scores


@pytest.mark.filterwarnings(r"ignore:::lightning\.")
def test_two_processes_equal_one(models, tmp_path):
    expected = compute_all_scores(models / "llama", tmp_path / "one")
    job = partial(compute_all_scores, models / "llama", tmp_path / "two")
    actual = launcher.launch(job, {"accelerator": "cpu", "devices": 2}, "")
    torch.testing.assert_close(actual.pop("lora"), expected.pop("lora"), atol=1e-4, rtol=0)
    torch.testing.assert_close(actual, expected)
