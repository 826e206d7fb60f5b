"""`auto` under label shift, absent classes, tied teachers and columns of mixed scales."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.auto_grid import TOLERANCE, Cell, compute_margins, measure_cell
from w2s_torch import Auto, InputError, Learner
from w2s_torch.data.targets import Targets
from w2s_torch.data.task_type import TaskType
from w2s_torch.loop import Chain, CutStatistic
from w2s_torch.loop.methods.auto import prior
from w2s_torch.loop.methods.auto.probes import fit_best_probe


def fit_method(inputs, method):
    return method.fit_student(inputs, method.build_default_learner())


def compute_accuracy(student, data):
    return float((student.predict(data.test.strong) == data.ground_truth.test).float().mean())


def assign_splits(label, clean_counts):
    """Return split names with `clean_counts[c]` clean rows of class c and a third as test rows."""
    split = np.where(np.arange(len(label)) % 3, "pool", "test").astype("U5")
    for index, count in enumerate(clean_counts):
        split[np.flatnonzero(label == index)[:count]] = "clean"
    return split


def replace_weak_view(arrays):
    """Replace the `weak` view of `make_blobs` by its posterior under a uniform prior."""
    arrays["weak_probs"] = softmax(0.7 * arrays.pop("weak"), axis=1)


@pytest.mark.parametrize(
    "cell",
    [
        Cell("synthetic-2", 2, "per_class", "fitted", "hard"),
        Cell("synthetic-2", 50, "per_class", "given-uniform", "hard", "huge"),
        Cell("synthetic-5", 10, "per_class", "given-pool", "hard", "mixed"),
        Cell("synthetic-5", 2, "absent", "given-uniform"),
    ],
    ids=lambda cell: cell.name,
)
def test_grid_cell_matches_its_baselines(cell):
    accuracy = measure_cell(cell, seed=0)
    for student in ("select", "train"):
        assert accuracy[student] >= accuracy["teacher"]
        assert accuracy[student] >= max(accuracy["ridge"], accuracy["none"]) - TOLERANCE


def test_grid_fails_a_cell_only_beyond_noise():
    students = {"worse": [0.80, 0.81, 0.82], "noisy": [0.7, 0.85, 1.0], "equal": [0.9] * 3}
    records = [
        {"cell": cell, "seed": seed, "teacher": 0.6, "ridge": 0.7, "none": 0.9, "select": value}
        for cell, values in students.items()
        for seed, value in enumerate(values)
    ]
    margins = compute_margins(pd.DataFrame(records).set_index(["cell", "seed"]), "select")
    assert margins.fails.to_dict() == {"worse": True, "noisy": False, "equal": False}
    assert margins.margin["worse"] == pytest.approx(-0.09)


@pytest.mark.parametrize(
    ("use_clean", "is_given", "clean_counts"),
    [("select", False, [50, 50]), ("select", True, [70, 30]), ("train", False, [50, 50])],
)
def test_rare_class_is_recalled_under_label_shift(
    make_blobs, make_inputs, use_clean, is_given, clean_counts
):
    arrays = make_blobs(2, row_count=4500, class_prior=[0.96, 0.04])
    if is_given:
        replace_weak_view(arrays)
    inputs, data = make_inputs(**arrays, split=assign_splits(arrays["label"], clean_counts))
    student = fit_method(inputs, Auto(use_clean)).student
    assert student.predict(data.test.strong)[data.ground_truth.test == 1].float().mean() > 0.6
    assert compute_accuracy(student, data) > 0.98


@pytest.mark.parametrize("use_clean", ["select", "train"])
@pytest.mark.parametrize("clean_count", [3, 60])
def test_clean_rows_of_one_class_do_not_lower_accuracy(
    make_blobs, make_inputs, use_clean, clean_count
):
    arrays = make_blobs(2, class_prior=[0.6, 0.4])
    replace_weak_view(arrays)
    inputs, data = make_inputs(**arrays, split=assign_splits(arrays["label"], [clean_count, 0]))
    output = fit_method(inputs, Auto(use_clean))
    expected = compute_accuracy(fit_method(inputs, Auto("none")).student, data)
    assert compute_accuracy(output.student, data) == expected > 0.9
    assert "same label" in output.notes[0]


@pytest.mark.parametrize("expected", [[0.7, 0.25, 0.05], [0.04], [0.1, 0.6]])
def test_shifted_prior_matches_the_generating_prior(expected):
    """One softmax, one binary output, and two independent labels, with exact likelihood ratios."""
    generator, expected = torch.Generator().manual_seed(0), torch.tensor(expected)
    task_type = [TaskType.BINARY, TaskType.MULTILABEL, TaskType.MULTICLASS][len(expected) - 1]
    uniform = task_type.get_uniform_probabilities(expected)

    def draw_rows(class_prior, row_count):
        if task_type.uses_softmax:
            y = torch.eye(3)[torch.multinomial(class_prior, row_count, True, generator=generator)]
        else:
            y = torch.bernoulli(class_prior.expand(row_count, -1), generator=generator)
        return y, 3 * (3 * y + torch.randn(y.shape, generator=generator))

    (y, clean_logits), (_, pool_logits) = draw_rows(uniform, 600), draw_rows(expected, 8000)
    labels = Targets(y, task_type)
    estimate = prior.estimate_shifted_prior(clean_logits, pool_logits, labels, uniform)
    torch.testing.assert_close(estimate, expected, atol=0.02, rtol=0)


@pytest.mark.parametrize("class_count", [2, 3])
def test_tied_teacher_rows_favor_no_class(make_blobs, make_inputs, class_count):
    arrays = make_blobs(class_count, row_count=3000)
    replace_weak_view(arrays)
    arrays["weak_probs"][np.arange(3000) % 5 < 3] = 1 / class_count
    inputs, data = make_inputs("hard", **arrays)
    output = fit_method(inputs, Auto())
    for student in (output.student, output.extra_students["student_none"]):
        assert student.report["shares"][0] == pytest.approx(1 / class_count, abs=0.06)
        assert compute_accuracy(student, data) > 0.9


@pytest.mark.parametrize("scale", [3e7, np.logspace(-4, 4, 24)], ids=["one_huge", "all_mixed"])
def test_mixed_column_scales_match_a_standard_scaler(make_blobs, make_inputs, scale):
    arrays = make_blobs()
    arrays["strong"][:, -np.size(scale) :] *= scale
    inputs, data = make_inputs(**arrays)
    ceiling = fit_best_probe(
        "ceiling",
        inputs.runner,
        data.pool.strong,
        data.ground_truth.pool.to(inputs.runner.data_device),
    )
    methods = (Auto("select"), Auto("train"), Chain(), CutStatistic())
    students = [
        (fit_method(inputs, each).student, inputs.teacher_predictions.class_indices.cpu())
        for each in methods
    ]
    for student, labels in [*students, (ceiling, data.ground_truth.pool)]:
        reference = make_pipeline(StandardScaler(), LogisticRegression())
        reference.fit(data.pool.strong[:].numpy(), labels)
        expected = reference.score(data.test.strong[:].numpy(), data.ground_truth.test)
        assert compute_accuracy(student, data) > expected - 0.03


def test_constant_pool_features_are_refused(make_blobs, make_inputs):
    arrays = make_blobs(row_count=700)
    arrays["strong"][:] = arrays["strong"][0]
    with pytest.raises(InputError, match="strong features are constant"):
        fit_method(make_inputs(**arrays)[0], Auto())


def test_stored_student_names_auto_and_refuses_a_refit(make_blobs, make_inputs, tmp_path):
    arrays = make_blobs(row_count=700)
    fit_method(make_inputs(**arrays)[0], Auto("none")).student.save(tmp_path / "student")
    student = Learner.load(tmp_path / "student")
    assert student.describe()["settings"]["solver"] == {"type": "AutoMixture"}
    with pytest.raises(InputError, match="cannot be refitted"):
        student.fit(arrays["strong"], arrays["label"])
