"""The contract of every head with every solver."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from lightning import Trainer
from torch.utils.data import DataLoader, TensorDataset

from w2s_torch import FineTune, InputError, Learner, LinearProbe, NTKHead
from w2s_torch.learners import MLP
from w2s_torch.solvers import Averaging, GradientDescent, Logistic, MinNorm, Ridge
from w2s_torch.utils import devices

LEARNERS = {
    "mni": LinearProbe(MinNorm(), bias=False),
    "averaging": LinearProbe(Averaging()),
    "ridge": LinearProbe(Ridge()),
    "logistic": LinearProbe(Logistic()),
    "sgd": LinearProbe(GradientDescent(batch_size=32)),
    "ntk": NTKHead(MLP(width=32), Ridge()),
    "finetune": FineTune(MLP(width=32), GradientDescent(optimizer="adam", lr=0.02, epochs=15)),
}
X = torch.randn(160, 5, generator=torch.Generator().manual_seed(0))
TARGETS = {
    "binary": (2 * (X[:, 0] > 0) - 1, {}, 2 * (X[:, 0] > 0) - 1),
    "text": (
        np.array(["a", "b", "c"])[X[:, :3].argmax(1)],
        {},
        np.array(["a", "b", "c"])[X[:, :3].argmax(1)],
    ),
    "multilabel": (X[:, :3] > 0, {}, X[:, :3] > 0),
    "soft": ((3 * X[:, :3]).softmax(1), {}, X[:, :3].argmax(1)),
    "logits": (2 * X[:, 0], {"logits": True}, X[:, 0] > 0),
}
QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "devices": 1,
}
pytestmark = pytest.mark.filterwarnings(r"ignore:::lightning\.")


@pytest.fixture(params=LEARNERS)
def learner(request):
    return LEARNERS[request.param].clone()


@pytest.mark.parametrize("kind", TARGETS)
def test_fit_score_save_and_load(learner, kind, tmp_path):
    y, options, expected = TARGETS[kind]
    learner.fit(X[:100], y[:100], **options)
    assert (np.asarray(learner.predict(X[100:])) == np.asarray(expected[100:])).mean() > 0.75
    probabilities = learner.probabilities(X)
    assert probabilities.min() >= 0 and probabilities.max() <= 1
    if kind != "multilabel":
        torch.testing.assert_close(probabilities.sum(1), torch.ones(160))
        assert (
            probabilities.argmax(1) == learner.task.predict_indices(learner.compute_scores(X))
        ).all()
    learner.save(tmp_path / "learner.safetensors")
    loaded = Learner.load(tmp_path / "learner.safetensors")
    assert torch.equal(loaded(X), learner(X))
    assert torch.equal(loaded.probabilities(X), probabilities)
    assert (loaded.predict(X) == learner.predict(X)).all()


def test_refit_discards_earlier_state_and_scores_are_batch_independent(learner):
    y = TARGETS["binary"][0]
    first = learner.fit(X, y)(X)
    learner.fit(X[:40, :3], TARGETS["text"][0][:40])
    torch.testing.assert_close(learner.fit(X, y)(X), first)
    torch.testing.assert_close(torch.cat([learner(part) for part in X.split(53)]), first)
    assert learner(X[:0]).shape == (0,)


def test_zero_weight_equals_omitting_the_row(learner):
    y, weights = TARGETS["binary"][0].clone(), (torch.arange(160) < 100).float()
    y[100:] *= -1
    torch.testing.assert_close(learner.fit(X, y, weights)(X), learner.fit(X[:100], y[:100])(X))


def test_a_class_with_no_rows_keeps_its_output(learner):
    y = 2 * (X[:, 0] > 0)
    scores = learner.fit(X + 2, y, classes=[0, 1, 2])(X + 2)
    assert scores.shape == (160, 3) and scores.isfinite().all()
    assert scores.mean(0).argmin() == 1
    assert set(learner.predict(X + 2).tolist()) == {0, 2}


def test_users_trainer_gives_the_same_fit(learner, tmp_path):
    y = X[:, :3].argmax(1)
    expected = learner.clone().fit(X, y)
    loader = DataLoader(TensorDataset(X, y), batch_size=53)
    trainer = Trainer(**QUIET)
    trainer.fit(learner, loader, loader)
    accuracy = float((expected.predict(X) == y).float().mean())
    assert float(trainer.callback_metrics["val_accuracy"]) == pytest.approx(accuracy)
    assert trainer.test(learner, loader, verbose=False)[0]["test_accuracy"] == pytest.approx(
        accuracy
    )
    torch.testing.assert_close(torch.cat(trainer.predict(learner, loader)), expected(X))
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    torch.testing.assert_close(
        type(learner).load_from_checkpoint(tmp_path / "last.ckpt")(X), expected(X)
    )


def test_a_checkpoint_gives_the_same_scores_in_a_new_process(tmp_path):
    probe, trainer = LinearProbe(Ridge()), Trainer(max_epochs=1, **QUIET)
    trainer.fit(probe, DataLoader(TensorDataset(X, X[:, 0] > 0), batch_size=64))
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    torch.save((X, probe(X)), tmp_path / "scores.pt")
    script = (
        "import torch; from w2s_torch import LinearProbe; x, scores = torch.load('scores.pt');"
        "assert torch.equal(LinearProbe.load_from_checkpoint('last.ckpt')(x), scores)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_input_errors_name_the_row_and_column(learner):
    y, x_with_nan = TARGETS["binary"][0], X.clone()
    x_with_nan[17, 2] = torch.nan
    with pytest.raises(InputError, match="not fitted"):
        learner(X)
    with pytest.raises(InputError, match="row 17, column 2"):
        learner.fit(x_with_nan, y)
    with pytest.raises(InputError, match="159 rows"):
        learner.fit(X, y[1:])
    with pytest.raises(InputError, match="one class only"):
        learner.fit(X, torch.ones(160))
    with pytest.raises(InputError, match=r"sums? to"):
        learner.fit(X, X.sigmoid())
    with pytest.raises(InputError, match="row 17, column 2"):
        learner.fit(X, y)(x_with_nan)


def test_fit_is_quiet_and_works_inside_a_slurm_job(monkeypatch, capfd, recwarn):
    for name, value in {
        "NTASKS": "4",
        "PROCID": "2",
        "LOCALID": "2",
        "NODEID": "0",
        "JOB_NAME": "a",
    }.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert LinearProbe(Ridge()).fit(X, X[:, 0] > 0).weight.shape == (1, 5)
    assert capfd.readouterr() == ("", "") and not recwarn.list


def test_float64_device_is_the_cpu_for_mps():
    assert devices.get_float64_device(torch.device("mps")).type == "cpu"
    assert devices.get_float64_device(torch.device("cuda", 1)) == torch.device("cuda", 1)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
def test_cuda_equals_the_cpu(learner):
    y = X[:, :3].argmax(1)
    expected = learner.clone().fit(X, y, accelerator="cpu")
    actual = learner.fit(X.cuda(), y.cuda())(X.cuda())
    assert (expected.device.type, learner.device.type, actual.is_cuda) == ("cpu", "cuda", True)
    torch.testing.assert_close(actual.cpu(), expected(X), atol=2e-3, rtol=0)
    torch.testing.assert_close(learner.cpu()(X), expected(X), atol=2e-3, rtol=0)


def test_a_damaged_or_foreign_file_is_refused(tmp_path):
    path = tmp_path / "probe.safetensors"
    LinearProbe(Ridge()).fit(X, X[:, 0] > 0).save(path)
    content = path.read_bytes()
    path.write_bytes(content[:-9])
    with pytest.raises(InputError, match="damaged"):
        Learner.load(path)
    path.write_bytes(content.replace(b"Ridge", b"Popen"))
    with pytest.raises(InputError, match="'Popen', which is not defined"):
        Learner.load(path)
