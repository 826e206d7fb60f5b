"""Failures are never reported as successes, and ties and abstentions bias no figure."""

import re

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.linear_model import RidgeClassifier

from w2s_torch import InputError, LinearProbe, W2SData, weak_to_strong
from w2s_torch.loop import SelfTraining, with_random_errors
from w2s_torch.reporting import run_page
from w2s_torch.solvers import Ridge


def make_mixture(prior, row_count=1200):
    """Return separable features, labels drawn from `prior`, and a noisy teacher's probabilities."""
    generator = np.random.default_rng(3)
    label = generator.choice(len(prior), row_count, p=prior)
    strong = 3.5 * np.eye(len(prior), 12)[label] + generator.normal(size=(row_count, 12))
    logits = strong[:, : len(prior)] + generator.normal(size=(row_count, len(prior)))
    return strong, label, softmax(logits, axis=1)


def fit_ridge(alpha=1.0, pseudolabels="hard", **arrays):
    data = W2SData.from_arrays(**{"n": 100, "n_test": 400} | arrays)
    return weak_to_strong(data, strong=LinearProbe(Ridge(alpha)), pseudolabels=pseudolabels)


def get_headlines(result):
    """Return the first line of the console output and the heading of the page."""
    page = run_page.render_run_page(result.summary)
    return str(result).splitlines()[0], re.search("<h1>(.*)</h1>", page)[1]


@pytest.mark.parametrize(
    ("prior", "columns"), [([0.5, 0.5], 0), ([0.9, 0.1], [1, 0]), ([0.25] * 4, [1, 2, 3, 0])]
)
def test_teacher_below_chance_is_refused(prior, columns):
    strong, label, probabilities = make_mixture(prior)
    with pytest.raises(InputError, match=r"below chance.*column order.*classes"):
        fit_ridge(strong=strong, label=label, weak_probs=probabilities[:, columns])


def test_inverted_multilabel_teacher_is_refused():
    strong = make_mixture([0.5, 0.5])[0]
    label = (strong[:, 4:7] > 0.5).astype(int)
    with pytest.raises(InputError, match="below chance"):
        fit_ridge(strong=strong, label=label, weak_probs=0.9 - 0.8 * label)


def test_teacher_below_the_majority_rate_is_accepted_without_a_note():
    strong, label, probabilities = make_mixture([0.96, 0.02, 0.02])
    result = fit_ridge(strong=strong, label=label, weak_probs=probabilities)
    assert result.accuracy["weak"] < 0.96 and "reordered" not in str(result)


def test_two_swapped_columns_are_reported_in_a_note():
    strong, label, probabilities = make_mixture([0.2] * 5)
    result = fit_ridge(strong=strong, label=label, weak_probs=probabilities[:, [1, 0, 2, 3, 4]])
    assert "with its classes reordered" in str(result)


def test_constant_student_with_a_significant_gain_is_not_a_success():
    strong, label, _ = make_mixture([0.9, 0.1], row_count=4000)
    is_flipped = np.random.default_rng(4).random(len(label)) < 0.3
    arrays = {"strong": strong, "label": label, "weak_label": label ^ is_flipped}
    result = fit_ridge(alpha=1e9, n_test=2000, **arrays)
    summary = result.summary
    assert summary["gain_interval"][0] > 0 and summary["balanced_accuracy"]["student"] == 0.5
    assert summary["student_at_chance"] and summary["pgr_reliable"] is False
    for headline in get_headlines(result):
        assert "chance" in headline and "fewer classes" in headline and "beat" not in headline


@pytest.mark.parametrize("has_labels", [True, False])
def test_headline_reports_a_class_that_the_student_never_predicts(has_labels):
    strong, label, probabilities = make_mixture([0.48, 0.48, 0.04])
    arrays = {"label": label} if has_labels else {"n": None, "n_test": None}
    result = fit_ridge(alpha=3e3, strong=strong, weak_probs=probabilities, **arrays)
    assert len(result.student.predict(strong).unique()) == 2
    assert not result.summary.get("student_at_chance")
    for headline in get_headlines(result):
        assert "fewer classes than the teacher: only 2, against 3" in headline


def test_class_order_does_not_change_the_result_of_a_teacher_with_ties():
    strong, label, probabilities = make_mixture([0.8, 0.2])
    probabilities[::2] = 0.5
    original = fit_ridge(strong=strong, label=label, weak_probs=probabilities)
    swapped = fit_ridge(strong=strong, label=1 - label, weak_probs=probabilities[:, ::-1].copy())
    for result in (original, swapped):
        test = result.predictions().to_pandas().query("split == 'test'")
        assert (test.weak == test.label).mean() == pytest.approx(result.accuracy["weak"])
        assert result.accuracy["weak"] == pytest.approx((0.5 + 0.96) / 2, abs=0.05)
        assert result.accuracy["student"] > 0.97


def test_arms_are_also_scored_on_rows_where_the_teacher_abstains():
    strong, label, probabilities = make_mixture([0.5, 0.5])
    strong = strong + 2 * np.random.default_rng(5).normal(size=strong.shape)
    is_labeled = np.abs(probabilities[:, 1] - 0.5) > 0.45
    weak_label = np.where(is_labeled, probabilities.argmax(1), np.nan)
    result = fit_ridge(strong=strong, label=label, weak_label=weak_label)
    clean, pool, test = (getattr(result.data, name).index for name in ("clean", "pool", "test"))
    overall, page = result.summary["all_test_rows"], run_page.render_run_page(result.summary)
    assert overall["rows"] == 400 > result.summary["sizes"]["scored"] == is_labeled[test].sum()
    for arm, rows, targets in (
        ("student", pool[is_labeled[pool]], weak_label),
        ("ceiling", pool, label),
        ("strong_clean", clean, label),
    ):
        model = RidgeClassifier().fit(strong[rows], targets[rows])
        expected = model.score(strong[test], label[test])
        assert overall["accuracy"][arm] == pytest.approx(expected)
        assert f"{expected:.4f}" in str(result) and f"{expected:.1%}" in page


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": np.zeros((3, 2))}, "data must be a W2SData.*ndarray"),
        ({"weak": "logistic"}, "weak must be a Learner.*not str"),
        ({"weak": Ridge()}, r"LinearProbe\(Ridge\(\)\), not Ridge"),
        ({"strong": "ridge"}, "strong must be.*not str"),
        ({"strong": LinearProbe}, "not the class LinearProbe"),
        ({"strong": SelfTraining()}, "strong must be.*not SelfTraining"),
        ({"method": LinearProbe(Ridge())}, "method must be a Method"),
        ({"pseudolabels": False}, "pseudolabels must be one of hard"),
        ({"callbacks": print}, "callbacks must be Lightning callbacks"),
        ({"callbacks": [print]}, "callbacks must be Lightning callbacks"),
        ({"logger": "wandb"}, "logger must be a Lightning logger"),
    ],
)
def test_argument_of_the_wrong_type_raises_input_error(arguments, message):
    strong, label, _ = make_mixture([0.5, 0.5], row_count=100)
    data = W2SData.from_arrays(weak=strong[:, :2], strong=strong, label=label)
    with pytest.raises(InputError, match=message):
        weak_to_strong(**{"data": data} | arguments)


def test_weak_learner_is_refused_when_the_data_has_teacher_outputs():
    strong, label, probabilities = make_mixture([0.5, 0.5], row_count=100)
    data = W2SData.from_arrays(strong=strong, label=label, weak_probs=probabilities)
    with pytest.raises(InputError, match="weak= would be ignored"):
        weak_to_strong(data, weak=LinearProbe(Ridge()))


def test_random_errors_control_checks_argument_types():
    with pytest.raises(InputError, match="data must be a W2SData"):
        with_random_errors({}, None)
