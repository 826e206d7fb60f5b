"""The stages on their own, `arms` and raw rows."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.linear_model import RidgeClassifier

from tests.conftest import WORDS
from w2s_torch import (
    Auto,
    FineTune,
    InputError,
    LinearProbe,
    W2SData,
    evaluate,
    fit_reference,
    fit_student,
    fit_teacher,
    generate_pseudolabels,
    weak_to_strong,
)
from w2s_torch.data.inputs import Texts
from w2s_torch.data.rows import RawRows
from w2s_torch.learners import Pretrained
from w2s_torch.loop import FitRunner
from w2s_torch.solvers import GradientDescent, Ridge

RNG = np.random.default_rng(0)
X = RNG.normal(size=(500, 8))
Y = np.array(["ant", "bee", "cow"])[X[:, :3].argmax(1)]
WEAK_X = X[:, :3] + RNG.normal(size=(500, 3))
TEXTS = [f"{WORDS[index]} {WORDS[3 + row % 5]}" for row, index in enumerate(X[:, :3].argmax(1))]
RIDGE, SGD = LinearProbe(Ridge(1.0)), LinearProbe(GradientDescent(epochs=2))


@pytest.fixture(scope="module")
def data():
    return W2SData.from_arrays(weak=WEAK_X, strong=X, label=Y, n=60, n_test=200)


@pytest.fixture(scope="module")
def raw_data(data):
    splits = {name: getattr(data, name) for name in ("clean", "pool", "test")}
    raw_splits = {
        name: replace(split, strong=RawRows(Texts(TEXTS), split.index))
        for name, split in splits.items()
    }
    return replace(data, **raw_splits)


@pytest.fixture
def forbid_fits(monkeypatch):
    monkeypatch.setattr(FitRunner, "fit", lambda *_, **__: pytest.fail("A fit was started."))


def test_stages_reproduce_weak_to_strong(data):
    teacher = fit_teacher(data, SGD)
    inputs = generate_pseudolabels(data, teacher, "hard")
    fit_student(inputs, SGD)  # must leave no record in `inputs`
    references = {arm: fit_reference(data, arm, SGD) for arm in ("ceiling", "strong_clean")}
    actual = evaluate(data, teacher, fit_student(inputs, SGD), **references)
    expected = weak_to_strong(data, SGD, SGD, pseudolabels="hard")
    assert actual.summary.timings.keys() == expected.summary.timings.keys()
    assert replace(actual.summary, timings={}) == replace(expected.summary, timings={})
    assert actual.predictions(True) == expected.predictions(True)


def test_stages_accept_learners_fitted_elsewhere(data, tmp_path):
    clean, pool, test = data.clean.index, data.pool.index, data.test.index
    teacher = RIDGE.clone().fit(WEAK_X[clean], Y[clean])
    student = fit_student(generate_pseudolabels(data, teacher, "hard"), RIDGE).learner
    result = evaluate(data, teacher, student, ceiling=RIDGE.clone().fit(X[pool], Y[pool]))
    pseudolabels = RidgeClassifier().fit(WEAK_X[clean], Y[clean]).predict(WEAK_X[pool])
    for arm, labels in (("student", pseudolabels), ("ceiling", Y[pool])):
        expected = RidgeClassifier().fit(X[pool], labels).score(X[test], Y[test])
        assert result.accuracy[arm] == pytest.approx(expected)
    assert result.summary.pseudolabels == "unknown" and "PGR" in str(result)
    assert (result.save(tmp_path) / "report.html").exists()


def test_one_fitted_model_serves_as_teacher_and_as_ceiling(data):
    next_data = W2SData.from_arrays(weak=X, strong=X, label=Y, n=60, n_test=200)
    model = fit_teacher(next_data, SGD)
    teacher = fit_teacher(data, RIDGE)
    student = fit_student(generate_pseudolabels(data, teacher), RIDGE)
    as_ceiling = evaluate(data, teacher, student, ceiling=model)
    next_student = fit_student(generate_pseudolabels(next_data, model), RIDGE)
    as_teacher = evaluate(next_data, model, next_student)
    assert as_ceiling.arms["ceiling"] is as_teacher.teacher
    assert as_ceiling.accuracy["ceiling"] == as_teacher.accuracy["weak"]
    assert as_ceiling.summary.curves == {"ceiling": as_teacher.summary.curves["weak"]}


def test_stages_refuse_models_that_do_not_match(data):
    teacher = fit_teacher(data, RIDGE)
    student = fit_student(generate_pseudolabels(data, teacher), RIDGE)
    given_outputs = W2SData.from_arrays(strong=X, label=Y, weak_label=Y)
    for message, call in {
        "not fitted": lambda: generate_pseudolabels(data, RIDGE),
        "teacher must be a fitted Learner": lambda: generate_pseudolabels(data, None),
        "teacher would be ignored": lambda: generate_pseudolabels(given_outputs, teacher),
        "output of generate_pseudolabels": lambda: fit_student(data),
        "student must be a fitted Learner": lambda: evaluate(data, teacher, None),
        "another teacher": lambda: evaluate(data, fit_teacher(data, SGD), student),
        "Pass classes=": lambda: evaluate(data, teacher, RIDGE.clone().fit(X, Y == "ant")),
        "runner= holds": lambda: fit_teacher(data, runner=FitRunner(data.task, {}), devices=1),
    }.items():
        with pytest.raises(InputError, match=message):
            call()


@pytest.mark.parametrize("references", [[], ["ceiling"], ["strong_clean"]])
def test_skipped_arms_are_not_fitted_and_have_reasons(data, references):
    arms = ["weak", "student", *references]
    result = weak_to_strong(data, RIDGE, RIDGE, arms=arms)
    complete, summary = weak_to_strong(data, RIDGE, RIDGE), result.summary
    assert list(result.arms) == arms and result.gain == complete.gain
    assert result.pgr == (complete.pgr if "ceiling" in arms else None)
    for arm, accuracy in complete.accuracy.items():
        assert result.accuracy[arm] == (accuracy if arm in arms else None)
        assert (arm in summary.timings) == (arm in arms)
        assert arm in arms or "skipped" in summary.reasons[f"accuracy.{arm}"]
    assert all("skipped" in summary.reasons[key] for key in summary if summary[key] is None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"arms": "student"}, "arms must be a list"),
        ({"arms": ["weak", "student", "celing"]}, "arms=celing is unknown"),
        ({"arms": ["student", "ceiling"]}, "must include weak and student"),
        ({"eval_every": 5}, "no arm takes optimizer steps"),
        ({"eval_every": 0, "strong": SGD}, "eval_every=0 must be"),
        ({"strong": RIDGE, "max_steps": 5}, "max_steps"),
        ({"strong": RIDGE, "gradient_clip_val": 1.0}, "gradient_clip_val"),
        ({"strong": SGD, "val_check_interval": 3}, "val_check_interval"),
    ],
)
def test_invalid_or_unused_option_is_refused_before_any_fit(data, forbid_fits, options, message):
    with pytest.raises(InputError, match=message):
        weak_to_strong(data, **options)


def test_setting_applies_to_the_arms_that_use_it(data):
    result = weak_to_strong(data, RIDGE, SGD, max_steps=1)
    assert result.summary.curves["student"][-1]["step"] == 1
    assert result.accuracy["weak"] == weak_to_strong(data, RIDGE, RIDGE).accuracy["weak"]
    with pytest.raises(InputError, match="max_steps"):
        fit_teacher(data, RIDGE, max_steps=1)


def test_loop_finetunes_on_raw_texts(raw_data, models):
    strong = FineTune(
        Pretrained(str(models / "bert")), GradientDescent(optimizer="adam", lr=0.01, epochs=2)
    )
    result = weak_to_strong(raw_data, RIDGE, strong, arms=["weak", "student"], eval_every=100)
    test = raw_data.test.index
    expected = (result.student.predict([TEXTS[row] for row in test]) == Y[test]).mean()
    assert result.accuracy["student"] == pytest.approx(expected) and expected > 0.6
    assert result.summary.curves["student"][-1]["test_accuracy"] == result.accuracy["student"]
    assert result.summary["spectrum"] is None and "spectrum" in result.summary.reasons
    assert len(result.predictions()) == len(TEXTS)


@pytest.mark.parametrize(("strong", "name"), [(None, "Auto"), (Auto(), "Auto"), (RIDGE, "Linear")])
def test_student_that_requires_features_refuses_raw_rows(raw_data, forbid_fits, strong, name):
    with pytest.raises(InputError, match=f"{name}.* requires features.*raw texts"):
        weak_to_strong(raw_data, strong=strong)
