from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.linear_model import RidgeClassifier
from sklearn.neighbors import NearestNeighbors

from w2s_torch import InputError, LinearProbe, NTKHead, W2SData, weak_to_strong
from w2s_torch.learners import MLP
from w2s_torch.loop import (
    Balanced,
    Chain,
    CutStatistic,
    MostConfident,
    SelfTraining,
    WithLoss,
    with_random_errors,
)
from w2s_torch.loop.methods import filters
from w2s_torch.solvers import Confidence, GradientDescent, Logistic, Product, Ridge

RIDGE = LinearProbe(Ridge(alpha=3.0))
TEACHER = LinearProbe(Logistic(C=1.0))
METHODS = [MostConfident(), CutStatistic(), Balanced(), SelfTraining(1), Chain()]


def get_pool_arrays(inputs):
    return inputs.pool.strong[
        :
    ].double().cpu().numpy(), inputs.teacher_predictions.class_indices.cpu().numpy()


def assert_same_weights(student, reference):
    np.testing.assert_allclose(student.weight, np.atleast_2d(reference.coef_), atol=1e-5)


def test_most_confident_fits_the_highest_confidence_rows(make_blobs, make_inputs):
    inputs, _ = make_inputs("hard", **make_blobs())
    x, y = get_pool_arrays(inputs)
    kept = np.argsort(-inputs.teacher_predictions.probabilities.amax(1).cpu().numpy())[:282]
    output = MostConfident(keep=0.3).fit_student(inputs, RIDGE)
    assert output.report["kept"] == 282
    assert_same_weights(output.student, RidgeClassifier(alpha=3.0).fit(x[kept], y[kept]))


def test_per_class_filter_keeps_a_fraction_of_each_class(make_blobs, make_inputs):
    inputs, _ = make_inputs(**make_blobs(class_prior=[0.8, 0.1, 0.1]))
    labels = inputs.teacher_predictions.class_indices.cpu()
    kept = MostConfident(0.25, per_class=True).select_rows(inputs)
    assert labels[kept].bincount().tolist() == (labels.bincount() / 4).ceil().tolist()
    dropped_count = 3 - len(labels[MostConfident(0.05).select_rows(inputs)].unique())
    assert (
        dropped_count
        and f"no row of {dropped_count}" in MostConfident(0.05).fit_student(inputs, RIDGE).notes[0]
    )


def test_most_confident_rejects_constant_confidence(make_blobs, make_inputs):
    arrays = make_blobs()
    inputs, _ = make_inputs(weak_label=arrays.pop("weak").argmax(1), **arrays)
    with pytest.raises(InputError, match="confidence is constant"):
        MostConfident().fit_student(inputs, RIDGE)


@pytest.mark.parametrize("offset", [0, 1000])
def test_the_cut_statistic_follows_its_definition(make_blobs, make_inputs, offset):
    arrays = make_blobs(row_count=800)
    inputs, _ = make_inputs(**arrays | {"strong": arrays["strong"] + offset})
    x, y = get_pool_arrays(inputs)
    expected = []
    for row, (distances, neighbors) in enumerate(
        zip(*NearestNeighbors().fit(x).kneighbors(None, 20), strict=True)
    ):
        v, frequency = 1 / (1 + distances), np.mean(y == y[row])
        cut = v[y[neighbors] != y[row]].sum()
        expected.append(
            (cut - (1 - frequency) * v.sum()) / np.sqrt(frequency * (1 - frequency) * (v @ v))
        )
    np.testing.assert_allclose(
        CutStatistic().compute_noise_scores(inputs).cpu(), expected, atol=1e-4
    )


def test_sampled_neighbors_exclude_the_query_row(monkeypatch):
    monkeypatch.setattr(filters, "_MAX_SEARCH_ROWS", 30)
    x = torch.randn(100, 4, generator=torch.Generator().manual_seed(0))
    distances, neighbors = filters.find_nearest_neighbors(x, 5)
    assert len(neighbors.unique()) <= 30 and (neighbors != torch.arange(100)[:, None]).all()
    torch.testing.assert_close(
        distances, (x[neighbors] - x[:, None]).norm(dim=2), atol=1e-4, rtol=0
    )


def test_balanced_equals_scikit_learn_class_weights(make_blobs, make_inputs):
    inputs, _ = make_inputs("hard", **make_blobs(class_prior=[0.7, 0.2, 0.1]))
    reference = RidgeClassifier(alpha=3.0, class_weight="balanced").fit(*get_pool_arrays(inputs))
    assert_same_weights(Balanced().fit_student(inputs, RIDGE).student, reference)


def test_self_training_refits_on_its_own_labels(make_blobs, make_inputs):
    inputs, _ = make_inputs("hard", **make_blobs())
    x, y = get_pool_arrays(inputs)
    for _ in range(3):
        y = (reference := RidgeClassifier(alpha=3.0).fit(x, y)).predict(x)
    assert_same_weights(
        SelfTraining(2, keep_shares=False).fit_student(inputs, RIDGE).student, reference
    )


def test_self_training_preserves_a_minority_class(make_blobs, make_inputs):
    inputs, _ = make_inputs(**make_blobs(2, class_prior=[0.9, 0.1]))
    matched_count, unmatched_count = (
        SelfTraining(2, keep).fit_student(inputs, RIDGE).student.predict(inputs.pool.strong).sum()
        for keep in (True, False)
    )
    assert unmatched_count < 10 and matched_count > 30


def test_each_chain_link_labels_the_pool_for_the_next(make_blobs, make_inputs):
    inputs, _ = make_inputs("hard", **make_blobs())
    x, y = get_pool_arrays(inputs)
    for alpha in (1e4, 1e2, 3.0):
        y = (reference := RidgeClassifier(alpha=alpha).fit(x, y)).predict(x)
    output = Chain([LinearProbe(Ridge(1e4)), LinearProbe(Ridge(1e2))]).fit_student(inputs, RIDGE)
    assert_same_weights(output.student, reference)
    assert list(output.extra_students) == ["link_1", "link_2"]


@pytest.mark.parametrize("method", METHODS, ids=repr)
def test_methods_support_a_class_without_pseudolabels(method, make_blobs, make_inputs):
    arrays = make_blobs(row_count=700)
    probs = np.pad(torch.tensor(arrays.pop("weak")[:, :2]).softmax(1), ((0, 0), (0, 1)))
    inputs, data = make_inputs(weak_probs=probs, **arrays)
    if isinstance(method, filters.Filter):
        assert method.compute_noise_scores(inputs).isfinite().all()
    student = method.fit_student(inputs, RIDGE).student
    assert student.compute_scores(data.test.strong).isfinite().all()
    assert student.predict(data.test.strong).unique().tolist() == [0, 1]


@pytest.mark.parametrize("method", [*METHODS, WithLoss(Confidence())], ids=repr)
def test_methods_support_multilabel_tasks_and_ntk_heads(method, make_blobs, make_inputs):
    is_loss = isinstance(method, WithLoss)
    head = NTKHead(MLP(16), GradientDescent(epochs=8) if is_loss else Ridge(alpha=10.0))
    inputs, data = make_inputs(**make_blobs(2, row_count=800, feature_count=4, multilabel=True))
    if isinstance(method, Balanced):
        with pytest.raises(InputError, match="one class for each row"):
            method.fit_student(inputs, head)
    else:
        predicted = method.fit_student(inputs, head).student.predict(data.test.strong)
        assert (predicted == data.ground_truth.test).float().mean() > 0.75


def test_a_loss_changes_the_student_and_not_its_references(make_blobs):
    data = W2SData.from_arrays(**make_blobs(row_count=400), n=40, n_test=100)
    arms = weak_to_strong(data, TEACHER, method=WithLoss(Product())).arms
    losses = {arm: type(arms[arm].solver.loss).__name__ for arm in ("student", "ceiling")}
    assert losses == {"student": "Product", "ceiling": "CrossEntropy"}
    with pytest.raises(InputError, match="strong=sgd"):
        weak_to_strong(data, TEACHER, RIDGE, method=WithLoss(Product()))


@pytest.mark.parametrize("multilabel", [False, True])
def test_control_has_equal_error_count_and_independent_errors(make_blobs, make_inputs, multilabel):
    inputs, data = make_inputs(**make_blobs(multilabel=multilabel))
    control = with_random_errors(data, inputs.teacher.learner)
    for split in ("pool", "test"):
        truth = getattr(data.ground_truth, split)
        teacher_errors = inputs.teacher.predict(getattr(data, split)).class_indices.cpu() != truth
        control_errors = (
            replace(inputs.teacher, learner=None)
            .predict(getattr(control, split))
            .class_indices.cpu()
            != truth
        )
        assert teacher_errors.sum(0).tolist() == control_errors.sum(0).tolist()
        joint_error_rate = float((teacher_errors & control_errors).float().mean())
        assert joint_error_rate == pytest.approx(
            float(teacher_errors.float().mean()) ** 2, abs=0.04
        )
    assert "control" in control.notes[-1]
    unlabeled = replace(
        data, ground_truth=replace(data.ground_truth, pool=data.ground_truth.pool * 0 - 1)
    )
    with pytest.raises(InputError, match="true label"):
        with_random_errors(unlabeled, inputs.teacher.learner)
