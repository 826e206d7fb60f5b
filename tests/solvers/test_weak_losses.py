import numpy as np
import pytest
import torch
from scipy.special import rel_entr, softmax
from scipy.stats import entropy

from w2s_torch import InputError
from w2s_torch.data.targets import Targets
from w2s_torch.data.task_type import TaskType
from w2s_torch.solvers import Confidence, CrossEntropy, Entropy, Product, ReverseKL, Window
from w2s_torch.solvers.class_prior import (
    match_class_prior,
    match_label_counts,
)

LOSSES = [Confidence(), Product(), ReverseKL(), Entropy(), Window()]


def make_batch(k, row_count=200):
    """Return scores and targets, and both as [rows, classes] probabilities."""
    generator = np.random.default_rng(k)
    logits, w = (
        1.5 * generator.standard_normal((row_count, k)),
        generator.dirichlet(np.arange(1, k + 1), row_count),
    )
    scores = logits if k > 2 else logits[:, 1:] - logits[:, :1]
    task_type = TaskType.MULTICLASS if k > 2 else TaskType.BINARY
    targets = Targets(torch.tensor(w if k > 2 else w[:, 1:]), task_type)
    return torch.tensor(scores, requires_grad=True), targets, softmax(logits, 1), w


def compute_gradient(loss, scores, targets, progress=1.0):
    return torch.autograd.grad(loss(scores, targets, progress).sum(), scores)[0].numpy()


@pytest.mark.parametrize("k", [2, 5])
def test_values_follow_the_definitions(k):
    scores, targets, p, w = make_batch(k)
    cross_entropy = -(w * np.log(p)).sum(1)
    expected = {
        Product(): -(w * p / (w * p).sum(1, keepdims=True) * np.log(p)).sum(1),
        ReverseKL(): rel_entr(p, w).sum(1),
        Entropy(0.3): 0.7 * cross_entropy + 0.3 * entropy(p, axis=1),
        Window(0.2): cross_entropy * (p.max(1) < {2: 0.7, 5: 0.52}[k]),
        Window(0.5): cross_entropy,
    }
    for loss, values in expected.items():
        np.testing.assert_allclose(loss(scores, targets).detach(), values, atol=1e-12)


def test_two_class_confidence_is_the_published_loss():
    scores, targets, p, w = make_batch(2)
    student_labels = np.zeros(len(p))
    student_labels[np.argsort(-p[:, 1])[: round(w[:, 1].sum())]] = 1
    mixed = 0.5 * w + 0.5 * np.stack([1 - student_labels, student_labels], 1)
    np.testing.assert_allclose(Confidence()(scores, targets).detach(), -(mixed * np.log(p)).sum(1))


def test_multiclass_confidence_matches_the_teacher_prior():
    scores, targets, p, w = make_batch(5)
    student_labels = p - compute_gradient(Confidence(weight=1.0), scores, targets)
    np.testing.assert_allclose(student_labels.max(1), 1)
    np.testing.assert_allclose(student_labels.mean(0), w.mean(0), atol=0.02)


@pytest.mark.parametrize("warmup", [0.1, 0.0])
def test_confidence_warms_up_continuously_to_its_full_weight(warmup):
    scores, targets, *_ = make_batch(2)
    plain, full = (
        compute_gradient(loss, scores, targets) for loss in (CrossEntropy(), Confidence(1.0, 0.0))
    )
    for progress in (0.0, 0.05, 0.0999, 0.1, 0.5, 1.0):
        a = 0.5 * (min(progress / warmup, 1) if warmup else 1)
        actual = compute_gradient(Confidence(0.5, warmup), scores, targets, progress)
        np.testing.assert_allclose(actual, (1 - a) * plain + a * full, atol=1e-12)


def test_entropy_term_has_a_nonzero_gradient():
    scores, targets, p, w = make_batch(5)
    entropy_gradient = -p * (np.log(p) + entropy(p, axis=1)[:, None])
    actual = compute_gradient(Entropy(0.5), scores, targets)
    np.testing.assert_allclose(actual, 0.5 * (p - w) + 0.5 * entropy_gradient, atol=1e-12)
    assert np.abs(actual - 0.5 * (p - w)).max() > 0.05


def test_product_target_is_detached():
    scores, targets, p, w = make_batch(5)
    target = w * p / (w * p).sum(1, keepdims=True)
    np.testing.assert_allclose(compute_gradient(Product(), scores, targets), p - target, atol=1e-12)


@pytest.mark.parametrize("loss", LOSSES, ids=repr)
def test_multilabel_loss_is_the_sum_of_binary_losses(loss):
    scores, targets, *_ = make_batch(5)
    binary_losses = [loss(scores[:, [j]], Targets(targets.values[:, [j]])) for j in range(5)]
    torch.testing.assert_close(loss(scores, Targets(targets.values)), sum(binary_losses))


@pytest.mark.parametrize("loss", LOSSES, ids=repr)
@pytest.mark.parametrize("task_type", [TaskType.MULTICLASS, TaskType.MULTILABEL], ids=repr)
@pytest.mark.parametrize(("row_count", "scale"), [(1, 1), (9, 0), (9, 1), (9, 1e3)])
def test_loss_is_finite_for_an_all_zero_teacher_column(loss, task_type, row_count, scale):
    scores = scale * torch.randn(row_count, 3, generator=torch.Generator().manual_seed(0))
    targets = Targets(torch.eye(3)[torch.arange(row_count) % 2], task_type)
    assert loss(scores, targets).isfinite().all()
    assert np.isfinite(compute_gradient(loss, scores.requires_grad_(), targets)).all()


@pytest.mark.parametrize("task_type", [TaskType.MULTICLASS, TaskType.MULTILABEL], ids=repr)
def test_offsets_match_the_class_prior(task_type):
    scores = 2 * torch.randn(2, 3000, 4, generator=torch.Generator().manual_seed(0))
    scores += torch.tensor([-5.0, 0, 3, 1])
    class_prior = torch.tensor([[0.7, 0.2, 0.1, 0.0], [0.25, 0.25, 0.02, 0.48]])
    soft = task_type.to_probabilities(scores + match_class_prior(scores, class_prior, task_type))
    hard = task_type.to_hard_targets(scores + match_label_counts(scores, class_prior, task_type))
    torch.testing.assert_close(soft.mean(1), class_prior, atol=1e-3, rtol=0)
    torch.testing.assert_close(
        hard.mean(1), class_prior, atol=0.015 if task_type.uses_softmax else 1 / 3000, rtol=0
    )


@pytest.mark.parametrize(
    ("loss_class", "key"),
    [(Confidence, "weight"), (Confidence, "warmup"), (Entropy, "weight"), (Window, "radius")],
)
@pytest.mark.parametrize("value", [-0.1, 2, "high", float("nan")])
def test_invalid_setting_raises_input_error_with_its_name(loss_class, key, value):
    with pytest.raises(InputError, match=key):
        loss_class(**{key: value})
