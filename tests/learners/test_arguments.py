"""How a learner reads its arguments: column names, class order, trainer settings and types."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from lightning import Trainer
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, TensorDataset

from w2s_torch import (
    FineTune,
    InputError,
    Learner,
    LinearProbe,
    NTKHead,
    W2SData,
    load_student,
    weak_to_strong,
)
from w2s_torch.data.targets import Targets
from w2s_torch.data.task import Task
from w2s_torch.learners import MLP, LastBlocks
from w2s_torch.solvers import FeatureDesign, GradientDescent, Logistic, MinNorm, Ridge

Y = np.arange(120) % 3
X = (8 * np.eye(3, 4)[Y] + np.random.default_rng(0).normal(size=(120, 4))).astype("f4")
FRAME = pd.DataFrame(X, columns=["a", "b", "c", "d"])
pytestmark = pytest.mark.filterwarnings(r"ignore:::lightning\.")


@pytest.mark.parametrize("head", [LinearProbe(Ridge()), NTKHead(MLP(8), Ridge())])
def test_columns_are_matched_by_name_after_loading(head, tmp_path):
    fitted = head.clone().fit(FRAME, Y)
    fitted.save(tmp_path / "head.safetensors")
    reordered = FRAME[["d", "a", "c", "b"]].assign(comment="text")
    for learner in (fitted, Learner.load(tmp_path / "head.safetensors")):
        for x in (reordered, pa.table(reordered), pd.DataFrame(X)):
            torch.testing.assert_close(learner(x), fitted(X))
        with pytest.raises(InputError, match=r"lacks 1 of the 4 columns .* \['b'\]"):
            learner.predict(FRAME.rename(columns={"b": "e"}))
        with pytest.raises(InputError, match="not unique"):
            learner.predict(FRAME[["a", "b", "c", "d", "a"]])


def test_refit_on_an_array_discards_column_names():
    probe = LinearProbe(Ridge()).fit(FRAME, Y).fit(X[:, ::-1], Y)
    np.testing.assert_array_equal(probe.predict(FRAME.iloc[:, ::-1]), Y)


def test_student_matches_columns_by_name(tmp_path):
    data = W2SData.from_arrays(weak=X, strong=FRAME, label=Y, n=30)
    result = weak_to_strong(data, LinearProbe(Ridge()), LinearProbe(Ridge()))
    result.save(tmp_path / "run")
    for student in (result.student, load_student(tmp_path / "run")):
        np.testing.assert_array_equal(student.predict(FRAME.iloc[:, ::-1]), Y)


def test_frame_with_boolean_and_nullable_columns_is_numeric():
    frame = FRAME.assign(flag=Y == 1, count=pd.array(Y, "Int64"))
    expected = LinearProbe(Ridge(1.0)).fit(np.c_[X, Y == 1, Y], Y).weight
    torch.testing.assert_close(LinearProbe(Ridge(1.0)).fit(frame, Y).weight, expected)


@pytest.mark.parametrize("logits", [False, True])
def test_target_columns_are_reordered_to_sorted_classes(logits):
    classes = np.array([7, 3, 5])
    y = 0.85 * np.eye(3)[Y] + 0.05
    probe = LinearProbe(Logistic(1.0)).fit(
        X, np.log(y) if logits else y, classes=classes, logits=logits
    )
    assert probe.task.classes == (3, 5, 7)
    np.testing.assert_array_equal(np.sort(classes)[probe.probabilities(X).argmax(1)], classes[Y])


@pytest.mark.parametrize(("low", "high", "logits"), [(0.1, 0.9, False), (-2.0, 2.0, True)])
def test_single_target_column_belongs_to_the_second_given_class(low, high, logits):
    y = np.where(Y == 0, high, low)
    probe = LinearProbe(Ridge()).fit(X, y, classes=["yes", "no"], logits=logits)
    assert probe.task.classes == ("no", "yes")
    np.testing.assert_array_equal(probe.predict(X), np.where(Y == 0, "no", "yes"))


def test_validation_accuracy_is_correct_for_a_stored_unsorted_task():
    task = Task((7, 3, 5))
    probe = LinearProbe(Ridge()).fit(X, Y)
    probe.set_extra_state(probe.get_extra_state() | {"task": task.describe()})
    loader = DataLoader(TensorDataset(torch.tensor(X), task.decode_labels(torch.tensor(Y))), 60)
    trainer = Trainer(logger=False, devices=1, enable_progress_bar=False)
    assert trainer.validate(probe, loader, verbose=False) == [{"val_accuracy": 1.0}]


@pytest.mark.parametrize(
    "learner",
    [LinearProbe(Ridge()), LinearProbe(Logistic()), FineTune(MLP(8), GradientDescent())],
)
def test_constant_features_are_refused(learner):
    x = np.tile(X[0], (120, 1))
    x[1] = np.nextafter(x[1], np.inf)
    with pytest.raises(InputError, match="features are constant"):
        learner.clone().fit(x, Y)


def test_ridge_penalty_is_positive_for_a_constant_design():
    for row in X[:10]:
        targets = Targets(torch.tensor(Y[:, None] == 0).double())
        assert Ridge().solve(FeatureDesign(np.tile(row, (120, 1))), targets).report["alpha"] > 0


def test_max_epochs_applies_to_one_fit_and_is_described(tmp_path):
    solver = GradientDescent(epochs=5)
    probe = LinearProbe(solver).fit(X, Y, max_epochs=2)
    assert probe.solver is solver
    assert solver.fix_choices(probe.report).epochs == 2
    assert torch.equal(probe.weight, LinearProbe(GradientDescent(epochs=2)).fit(X, Y).weight)
    probe.save(tmp_path / "probe.safetensors")
    assert Learner.load(tmp_path / "probe.safetensors").solver.epochs == 2
    described = [probe.describe(), probe.clone().describe(), probe.fit(X, Y).describe()]
    assert [each["settings"]["solver"]["epochs"] for each in described] == [2, 5, 5]
    assert probe.report["epochs"] == 5


@pytest.mark.parametrize(
    "setting",
    [
        {"max_epochs": 3},
        {"val_check_interval": 1},
        {"gradient_clip_algorithm": "norm"},
        {"log_every_n_steps": 5},
        {"sync_batchnorm": True},
    ],
    ids=str,
)
def test_ignored_trainer_setting_is_refused(setting):
    with pytest.raises(InputError, match=rf"{next(iter(setting))}.* no effect"):
        LinearProbe(Ridge()).fit(X, Y, **setting)


def test_logger_receives_the_training_loss(tmp_path):
    logger = CSVLogger(tmp_path)
    probe = LinearProbe(GradientDescent(epochs=3)).fit(X, Y, logger=logger)
    losses = pd.read_csv(f"{logger.log_dir}/metrics.csv")["loss"]
    assert len(losses) == 3
    assert losses.iloc[-1] == pytest.approx(probe.report["last_loss"])


def fit_probe(x=X, y=Y, **settings):
    return LinearProbe(GradientDescent(epochs=1)).fit(x, y, **settings)


INVALID_CALLS = [
    ("not a solver", lambda: LinearProbe(Ridge)),
    ("bias", lambda: LinearProbe(Ridge(), bias="no")),
    ("alpha", lambda: Ridge([1, [2]])),
    ("standardize", lambda: Ridge(standardize="auto")),
    ("tolerance", lambda: Logistic(tolerance="small")),
    ("lr", lambda: GradientDescent(lr="0.1")),
    ("momentum", lambda: GradientDescent(momentum=None)),
    ("weight_decay", lambda: GradientDescent(weight_decay=[1])),
    ("seed", lambda: GradientDescent(seed="a")),
    ("module.seed", lambda: MLP(seed=0.5)),
    ("module.name", lambda: LastBlocks(torch.nn.ReLU())),
    ("classes", lambda: Task(3)),
    ("values", lambda: Targets(Y)),
    ("design", lambda: Ridge().solve(X, Targets(torch.ones(120, 1)))),
    ("targets", lambda: Ridge().solve(FeatureDesign(X), Y)),
    ("trains a learner", lambda: GradientDescent().solve(FeatureDesign(X), Y)),
    ("x must be a tensor", lambda: MinNorm().solve_stack(X, X)),
    ("array of numbers", lambda: fit_probe(x=None)),
    ("rows of real numbers", lambda: fit_probe(x=torch.tensor(1.0))),
    ("equal shape", lambda: fit_probe(x=[[1.0], [1.0, 2.0]])),
    ("column 'text'", lambda: fit_probe(x=FRAME.assign(text="a"))),
    ("y has shape", lambda: fit_probe(y=None)),
    ("only numbers or only strings", lambda: fit_probe(y=pd.Series([1, "a"] * 60))),
    ("not list", lambda: fit_probe(y=pd.Series([[0], [0, 1]] * 60))),
    ("real numbers", lambda: fit_probe(y=["a", "b"] * 60, logits=True)),
    ("sample_weight", lambda: fit_probe(sample_weight=["a"] * 120)),
    ("list of class names", lambda: fit_probe(classes=3)),
    ("not in classes", lambda: fit_probe(classes=["a", "b"])),
    ("once", lambda: fit_probe(y=np.eye(3)[Y], classes=[1, 1, 2])),
    ("multilabel", lambda: fit_probe(multilabel=True)),
    ("max_epochs", lambda: fit_probe(max_epochs="2")),
    ("callbacks", lambda: fit_probe(callbacks=[print])),
    ("logger", lambda: fit_probe(logger="csv")),
    ("path", lambda: fit_probe().save(None)),
    ("path", lambda: Learner.load(3)),
    ("missing or damaged", lambda: Learner.load_from_checkpoint("missing.ckpt")),
]


@pytest.mark.parametrize(("message", "call"), INVALID_CALLS, ids=[m for m, _ in INVALID_CALLS])
def test_invalid_argument_raises_input_error(message, call):
    with pytest.raises(InputError, match=message):
        call()
