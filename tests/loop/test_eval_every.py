"""`eval_every` records test metrics during a fit, and cannot affect it."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from lightning import Callback
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from w2s_torch import FineTune, InputError, LinearProbe, W2SData, weak_to_strong
from w2s_torch.learners import MLP
from w2s_torch.loop import Plain
from w2s_torch.solvers import GradientDescent, Ridge

RNG = np.random.default_rng(0)
X = RNG.normal(size=(400, 6)).astype("float32")
Y = X[:, :3].argmax(1)
WEAK_X = X[:, :3] + RNG.normal(size=(400, 3)).astype("float32")
SOLVER = GradientDescent(lr=0.1, epochs=3, batch_size=50, schedule="constant")  # 4 steps per epoch
TEST_METRICS = ("test_accuracy", "teacher_agreement")
ARMS = ["weak", "student"]


@pytest.fixture(scope="module")
def data():
    return W2SData.from_arrays(weak=WEAK_X, strong=X, label=Y, n=50, m=200, n_test=150)


def get_evaluations(result, arm):
    return [point for point in result.summary.curves[arm] if "test_accuracy" in point]


def test_last_point_of_each_curve_equals_the_final_metrics(data):
    result = weak_to_strong(data, LinearProbe(SOLVER), LinearProbe(SOLVER), eval_every=5)
    assert [point["step"] for point in get_evaluations(result, "student")] == [5, 10, 12]
    for arm, accuracy in result.accuracy.items():
        assert get_evaluations(result, arm)[-1]["test_accuracy"] == accuracy
    assert get_evaluations(result, "student")[-1]["teacher_agreement"] == result.summary.agreement
    assert "teacher_agreement" not in get_evaluations(result, "weak")[-1]


def test_intermediate_point_equals_a_fit_that_stops_there(data):
    learners = LinearProbe(Ridge(1.0)), LinearProbe(SOLVER)
    point = get_evaluations(weak_to_strong(data, *learners, arms=ARMS, eval_every=4), "student")[0]
    stopped = weak_to_strong(data, learners[0], LinearProbe(replace(SOLVER, epochs=1)), arms=ARMS)
    test = data.test.index
    predicted = stopped.student.predict(X[test]).numpy()
    assert point["test_accuracy"] == pytest.approx((predicted == Y[test]).mean())
    teacher_labels = stopped.teacher.predict(WEAK_X[test]).numpy()
    assert point["teacher_agreement"] == pytest.approx((predicted == teacher_labels).mean())


def test_abstentions_and_unlabeled_rows_are_excluded_as_in_the_summary():
    weak_label = np.where(np.arange(400) % 3, WEAK_X.argmax(1), np.nan)
    data = W2SData.from_arrays(strong=X, label=Y, weak_label=weak_label, n=50, n_test=150)
    data.ground_truth.test[:20] = -1
    result = weak_to_strong(data, strong=LinearProbe(SOLVER), arms=ARMS, eval_every=100)
    (point,) = get_evaluations(result, "student")
    assert point["test_accuracy"] == result.accuracy["student"]
    assert point["teacher_agreement"] == result.summary.agreement


@pytest.mark.parametrize(
    "learner",
    [LinearProbe(replace(SOLVER, holdout=0.2, patience=1)), FineTune(MLP(8), SOLVER)],
    ids=["probe_with_early_stopping", "network"],
)
def test_weights_do_not_depend_on_eval_every_or_on_the_test_labels(data, learner):
    labels = replace(data.ground_truth, test=data.ground_truth.test.roll(1))
    expected, monitored, permuted = (
        weak_to_strong(inputs, learner, learner, arms=ARMS, eval_every=every)
        for inputs, every in ((data, None), (data, 1), (replace(data, ground_truth=labels), 1))
    )
    assert get_evaluations(monitored, "student") != get_evaluations(permuted, "student")
    for result in (monitored, permuted):
        for arm in ARMS:
            actual = result.arms[arm].fitted
            torch.testing.assert_close(actual, expected.arms[arm].fitted, rtol=0, atol=0)


def test_method_receives_no_monitor_and_no_curve(data, monkeypatch):
    fit_student, records = Plain.fit_student, []

    def fit_and_inspect(method, inputs, strong):
        output = fit_student(method, inputs, strong)
        for runner in (inputs.runner, inputs.teacher.runner):
            records.extend([runner.monitors, runner.curves, runner.tracker, runner.fit_cache])
        return output

    monkeypatch.setattr(Plain, "fit_student", fit_and_inspect)
    result = weak_to_strong(data, LinearProbe(SOLVER), LinearProbe(SOLVER), eval_every=1)
    assert get_evaluations(result, "student") and records and not any(records)


def test_callbacks_do_not_receive_the_test_metrics(data):
    names = set()

    class MetricRecorder(Callback):
        def on_train_batch_end(self, trainer, *_):
            names.update(trainer.callback_metrics, trainer.logged_metrics)

        on_train_epoch_end = on_train_end = on_train_batch_end

    options = {"arms": ARMS, "eval_every": 1, "callbacks": [MetricRecorder()]}
    result = weak_to_strong(data, LinearProbe(Ridge(1.0)), LinearProbe(SOLVER), **options)
    assert get_evaluations(result, "student") and any("loss" in name for name in names)
    assert not any(metric in name for metric in TEST_METRICS for name in names)


@pytest.mark.parametrize("metric", TEST_METRICS)
@pytest.mark.parametrize("callback_class", [EarlyStopping, ModelCheckpoint])
def test_callback_cannot_monitor_a_test_metric(data, callback_class, metric):
    options = {"eval_every": 1, "callbacks": [callback_class(monitor=metric, mode="max")]}
    with pytest.raises(InputError, match=f"cannot monitor {metric}"):
        weak_to_strong(data, LinearProbe(Ridge(1.0)), LinearProbe(SOLVER), arms=ARMS, **options)
