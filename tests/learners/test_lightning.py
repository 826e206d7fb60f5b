"""Lightning's settings and callbacks, on every learner that is trained by gradient descent."""

import copy
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from lightning import Trainer
from lightning.pytorch.callbacks import (
    EarlyStopping,
    LambdaCallback,
    LearningRateMonitor,
    ModelCheckpoint,
)
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from w2s_torch import FineTune, InputError, Learner, LinearProbe, NTKHead, W2SData, weak_to_strong
from w2s_torch.learners import MLP, laziness
from w2s_torch.solvers import GradientDescent, Ridge
from w2s_torch.utils import lightning_setup

X = torch.randn(50, 5, generator=torch.Generator().manual_seed(0))
Y = X[:, :3].argmax(1)
LOADER = DataLoader(TensorDataset(X, Y), batch_size=17)
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "devices": 1}
HEADS = {
    "probe": LinearProbe,
    "ntk": lambda solver: NTKHead(MLP(8, depth=1), solver),
    "finetune": lambda solver: FineTune(MLP(8, depth=1), solver),
}
pytestmark = pytest.mark.filterwarnings(r"ignore:::lightning\.")


def create_solver(**settings):
    defaults = {"optimizer": "adam", "lr": 0.05, "epochs": 3, "batch_size": 8}
    return GradientDescent(**defaults | settings)


def create_module():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Dropout(0.3), nn.Linear(8, 3))


def save_every_step(directory):
    return ModelCheckpoint(directory, "{step}", every_n_train_steps=1, save_top_k=-1)


@pytest.fixture(params=HEADS)
def create_head(request):
    return lambda **settings: HEADS[request.param](create_solver(**settings))


def test_accumulation_equals_a_larger_batch(create_head):
    settings = {"optimizer": "sgd", "weight_decay": 0.1}
    expected = create_head(batch_size=12, **settings).fit(X, Y)
    actual = create_head(batch_size=4, **settings).fit(X, Y, accumulate_grad_batches=3)
    assert actual.report["updates"] == 15
    assert_close(actual(X), expected(X))


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_adamw_with_clipping_and_head_lr_equals_a_plain_loop(algorithm):
    module = create_module().double().eval()
    solver = create_solver(
        optimizer="adamw", head_lr=0.2, weight_decay=0.3, batch_size=None, schedule="constant"
    )
    head = FineTune(module, solver)
    head.fit(X.double(), Y, gradient_clip_val=0.02, gradient_clip_algorithm=algorithm)
    groups = [{"params": module[0].parameters()}, {"params": module[3].parameters(), "lr": 0.2}]
    optimizer = torch.optim.AdamW(groups, lr=0.05, weight_decay=0.3)
    for _ in range(3):
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(X.double()), Y).backward()
        getattr(nn.utils, f"clip_grad_{algorithm}_")(module.parameters(), 0.02)
        optimizer.step()
    assert_close(head(X.double()), module(X.double()))


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16-mixed", 0.2), ("64-true", 1e-3)])
def test_precision_changes_only_the_rounding(create_head, precision, tolerance):
    expected = create_head(optimizer="sgd").fit(X, Y)(X)
    actual = create_head(optimizer="sgd").fit(X, Y, precision=precision)(X)
    assert 0 < (actual - expected).abs().max() < tolerance


def test_fit_stopped_by_max_steps_equals_the_checkpoint_of_that_step(create_head, tmp_path):
    create_head().fit(X, Y, callbacks=[save_every_step(tmp_path)])
    stopped = create_head().fit(X, Y, max_steps=9)
    assert (stopped.report["updates"], stopped.curve[-1]["step"]) == (9, 9)
    assert torch.equal(stopped(X), Learner.load_from_checkpoint(tmp_path / "step=9.ckpt")(X))


@pytest.mark.parametrize("step", [2, 4, 5, 12])  # an epoch has 4 updates
def test_resuming_is_exact_with_dropout_accumulation_and_held_out_rows(step, tmp_path):
    head = FineTune(create_module(), create_solver(batch_size=5, holdout=0.2), dropout=True)
    expected = head.clone().fit(
        X, Y, accumulate_grad_batches=2, callbacks=[save_every_step(tmp_path)]
    )
    head.fit(X, Y, accumulate_grad_batches=2, ckpt_path=tmp_path / f"step={step}.ckpt")
    assert torch.equal(head(X), expected(X))
    assert (head.curve, head.report) == (expected.curve, expected.report)


@pytest.mark.parametrize("step", [7, 9])  # an epoch has 7 updates
def test_users_trainer_resumes_after_max_steps(create_head, step, tmp_path):
    trainer = Trainer(max_steps=step, enable_checkpointing=False, **QUIET)
    trainer.fit(create_head(), LOADER)
    trainer.save_checkpoint(tmp_path / "stopped.ckpt")
    with pytest.raises(InputError, match=f"already made {step} steps"):
        trainer.fit(create_head(), LOADER)
    head, trainer = create_head(), Trainer(max_steps=99, enable_checkpointing=False, **QUIET)
    trainer.fit(head, LOADER, LOADER, ckpt_path=tmp_path / "stopped.ckpt")
    assert trainer.global_step == 21
    assert torch.equal(head(X), create_head().fit(X, Y)(X))
    expected_loss = nn.functional.cross_entropy(head(X), Y)
    assert_close(trainer.callback_metrics["val_loss"], expected_loss)


def test_checkpoint_of_another_fit_is_refused(tmp_path):
    LinearProbe(create_solver()).fit(X, Y, max_steps=2, callbacks=[save_every_step(tmp_path)])
    with pytest.raises(InputError, match="differs in targets"):
        LinearProbe(create_solver()).fit(X, Y.flip(0), ckpt_path=tmp_path / "step=2.ckpt")
    with pytest.raises(InputError, match="differs in inputs"):
        LinearProbe(create_solver()).fit(X.flip(1), Y, ckpt_path=tmp_path / "step=2.ckpt")


@pytest.mark.parametrize("monitor", ["loss", "train_loss", "held_out_loss", "val_loss"])
def test_early_stopping_ends_the_fit(monitor):
    callback = EarlyStopping(monitor, min_delta=10, patience=2)
    probe = LinearProbe(create_solver(epochs=20, holdout=0.2)).fit(X, Y, callbacks=[callback])
    assert probe.report["epochs"] == 3


def test_max_time_leaves_a_fitted_learner():
    probe = LinearProbe(create_solver()).fit(X, Y, max_time={"seconds": 0})
    assert probe.report["updates"] <= 1
    assert probe(X).shape == (50, 3)


def test_tensorboard_receives_losses_and_learning_rates(tmp_path):
    logger, callbacks = TensorBoardLogger(tmp_path), [LearningRateMonitor("step")]
    probe = LinearProbe(create_solver(schedule="linear"))
    probe.fit(X, Y, logger=logger, callbacks=callbacks, log_every_n_steps=1)
    events = EventAccumulator(logger.log_dir).Reload()
    assert [event.step for event in events.Scalars("loss")] == list(range(1, 22))
    rates = [event.value for event in events.Scalars("lr-Adam/weights")]
    assert rates == pytest.approx([0.05 * (1 - index / 21) for index in range(21)])


def test_exact_solver_is_one_step_in_full_precision(tmp_path):
    checkpoint = ModelCheckpoint(tmp_path)
    probe = LinearProbe(Ridge()).fit(X, Y, precision="bf16-mixed", callbacks=[checkpoint])
    assert checkpoint.best_model_path.endswith("step=1.ckpt")
    assert torch.equal(probe(X), LinearProbe(Ridge()).fit(X, Y)(X))
    assert torch.equal(probe(X), Learner.load_from_checkpoint(checkpoint.best_model_path)(X))


def test_dropout_applies_only_in_training_and_keeps_the_global_generator():
    module = create_module()
    state = torch.get_rng_state()
    with_dropout = FineTune(module, create_solver(), dropout=True).fit(X, Y)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(with_dropout(X), with_dropout(X))
    assert not torch.allclose(with_dropout(X), FineTune(module, create_solver()).fit(X, Y)(X))


def test_laziness_measures_are_skipped_when_they_exceed_the_budget(monkeypatch):
    monkeypatch.setattr(laziness, "_NEGLIGIBLE_MULTIPLICATIONS", 0)
    short, long = (HEADS["finetune"](create_solver(epochs=n)).fit(X, Y).report for n in (1, 10))
    assert short["kernel_drift"] is None and short["weight_movement"] > 0
    assert long["kernel_drift"] > 0 and long["diagnostic_rows"] == 4


@pytest.mark.parametrize(
    ("message", "solver", "settings"),
    [
        ("bf16-mixed", create_solver(), {"precision": "bf16-true"}),
        ("head_lr", create_solver(head_lr=0.1), {}),
        ("names no metric", create_solver(), {"callbacks": [ModelCheckpoint(monitor="los")]}),
        ("max_steps=2", Ridge(), {"max_steps": 2}),
        ("EarlyStopping", Ridge(), {"callbacks": [EarlyStopping("loss")]}),
    ],
)
def test_unusable_setting_is_refused(message, solver, settings):
    with pytest.raises(InputError, match=message):
        LinearProbe(solver).fit(X, Y, **settings)


def test_repr_shows_the_settings():
    assert repr(LinearProbe(Ridge(2.0))).startswith("LinearProbe(solver=Ridge(alpha=2.0")
    assert repr(FineTune(create_module(), create_solver())).startswith(
        "FineTune(module=Sequential(...), solver=GradientDescent("
    )


@pytest.fixture(scope="module")
def data():
    x = torch.randn(150, 5, generator=torch.Generator().manual_seed(1))
    return W2SData.from_arrays(weak=x[:, :3], strong=x, label=x[:, 0] > x[:, 4], n=30, n_test=40)


def test_arms_have_their_own_callback_state_and_checkpoints(data, tmp_path):
    steps = []
    callbacks = [
        EarlyStopping("loss", min_delta=10, patience=1),
        ModelCheckpoint(tmp_path),
        LambdaCallback(on_train_end=lambda trainer, _: steps.append(trainer.global_step)),
    ]
    learners = LinearProbe(Ridge()), LinearProbe(create_solver(epochs=9))
    result = weak_to_strong(data, *learners, callbacks=callbacks, gradient_clip_val=1.0)
    assert sorted(steps) == [1, 8, 20, 20]  # the exact teacher, then two epochs of each arm
    arms = sorted(path.parent.name for path in tmp_path.rglob("*.ckpt"))
    assert arms == ["ceiling", "strong_clean", "student", "weak"]
    restored = Learner.load_from_checkpoint(next((tmp_path / "student").iterdir()))
    assert torch.equal(restored.weight, result.student.weight)


def test_run_resumes_each_arm_from_its_last_checkpoint(data, tmp_path):
    learners, steps = (LinearProbe(Ridge()), LinearProbe(create_solver())), []
    checkpoint = ModelCheckpoint(tmp_path, save_last=True)
    weak_to_strong(data, *learners, max_steps=5, callbacks=[checkpoint])
    counter = LambdaCallback(on_train_batch_end=lambda *_: steps.append(1))
    callbacks = [copy.copy(checkpoint), counter]
    resumed = weak_to_strong(data, *learners, ckpt_path="last", callbacks=callbacks)
    assert len(steps) == 1 + 25 + 25 + 7  # the exact teacher is solved again
    assert torch.equal(resumed.student.weight, weak_to_strong(data, *learners).student.weight)


def test_exact_solver_does_not_restore_the_weights_of_other_rows(tmp_path):
    for x in (X, X.flip(1)):
        callbacks = [ModelCheckpoint(tmp_path, save_last=True)]
        probe = LinearProbe(Ridge()).fit(x, Y, ckpt_path="last", callbacks=callbacks)
        assert_close(probe(x), LinearProbe(Ridge()).fit(x, Y)(x))
    with pytest.raises(InputError, match="cannot resume Ridge"):
        LinearProbe(Ridge()).fit(X, Y, ckpt_path=tmp_path / "last.ckpt")


def test_callback_plugins_are_found_once_and_join_every_fit(monkeypatch):
    groups, fits = [], []
    callback = LambdaCallback(on_fit_start=lambda _, learner: fits.append(learner))

    def find_entry_points(group):
        groups.append(group)
        return [SimpleNamespace(name="plugin", load=lambda: lambda: callback)]

    monkeypatch.setattr(lightning_setup, "_find_entry_points", cache(find_entry_points))
    probes = [LinearProbe(Ridge()).fit(X, Y) for _ in range(2)]
    assert fits == probes and groups == ["lightning.pytorch.callbacks_factory"]


def test_second_fit_reads_no_package_metadata(monkeypatch):
    expected = LinearProbe(Ridge()).fit(X, Y).weight
    monkeypatch.setattr("importlib.metadata.distributions", lambda **_: pytest.fail("rescanned"))
    assert_close(LinearProbe(Ridge()).fit(X, Y).weight, expected)
