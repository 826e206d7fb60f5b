import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

from w2s_torch import (
    Auto,
    FineTune,
    InputError,
    Learner,
    LinearProbe,
    NTKHead,
    W2SData,
    weak_to_strong,
)
from w2s_torch.data.choices import Choices
from w2s_torch.loop.methods.filters import Balanced, CutStatistic, MostConfident
from w2s_torch.loop.methods.losses import WithLoss
from w2s_torch.loop.methods.relabeling import Chain, SelfTraining
from w2s_torch.solvers import Averaging, GradientDescent, Logistic, MinNorm, Ridge, Squared
from w2s_torch.solvers.weak_losses import Confidence


def make_questions(row_count=60, max_count=4, seed=0):
    """The correct choice has the largest first feature, and is always listed first."""
    generator = np.random.default_rng(seed)
    x = [generator.normal(size=(c, 4)) for c in generator.integers(2, max_count + 1, row_count)]
    return [features[np.argsort(-features[:, 0])] + generator.normal(size=4) for features in x]


def permute(x):
    generator = np.random.default_rng(1)
    orders = [generator.permutation(len(features)) for features in x]
    permuted = [features[order] for features, order in zip(x, orders, strict=True)]
    return permuted, np.array([order.argmin() for order in orders]), orders


def make_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1)).double()


DESCENT = GradientDescent(epochs=8, batch_size=16)
LEARNERS = {
    "ridge": lambda: LinearProbe(Ridge()),
    "logistic": lambda: LinearProbe(Logistic()),
    "min_norm": lambda: LinearProbe(MinNorm()),
    "averaging": lambda: LinearProbe(Averaging()),
    "sgd": lambda: LinearProbe(DESCENT),
    "squared": lambda: LinearProbe(
        GradientDescent(Squared(), epochs=4, batch_size=16, holdout=0.2)
    ),
    "ntk_dual": lambda: NTKHead(make_network(), Ridge(), offset=True),
    "ntk_primal": lambda: NTKHead(make_network(), Ridge(1.0), form="primal"),
    "ntk_projected": lambda: NTKHead(make_network(), Logistic(1.0), projection=64),
    "ntk_descent": lambda: NTKHead(make_network(), DESCENT, offset=True),
    "ntk_dual_descent": lambda: NTKHead(make_network(), DESCENT, form="dual"),
    "finetune": lambda: FineTune(make_network(), GradientDescent(lr=0.1, epochs=8, batch_size=16)),
}


@pytest.mark.parametrize("name", LEARNERS)
def test_permuting_choices_permutes_their_scores_and_nothing_else(name, tmp_path):
    x, x_test = make_questions(), make_questions(max_count=6, seed=1)
    learner = LEARNERS[name]().fit(Choices(x), np.zeros(len(x), int))
    permuted_x, permuted_labels, _ = permute(x)
    LEARNERS[name]().fit(Choices(permuted_x), permuted_labels).save(tmp_path / "student")
    module = make_network() if name.startswith(("ntk", "finetune")) else None
    permuted_learner = Learner.load(tmp_path / "student", module)

    permuted_test, labels, orders = permute(x_test)
    expected = learner.probabilities(Choices(x_test))
    actual = permuted_learner.probabilities(Choices(permuted_test))
    for row, order in enumerate(orders):
        torch.testing.assert_close(
            actual[row, : len(order)], expected[row, order], atol=1e-4, rtol=0
        )
        assert not actual[row, len(order) :].any()
    assert (permuted_learner.predict(Choices(permuted_test)).numpy() == labels).mean() > 0.7


def test_gradient_descent_converges_to_the_conditional_logit():
    x, labels, _ = permute(make_questions(30))
    exact = LinearProbe(Logistic(C=1 / (0.1 * 30))).fit(Choices(x), labels)
    solver = GradientDescent(epochs=150, batch_size=None, weight_decay=0.1)
    descent = LinearProbe(solver).fit(Choices(x), labels)
    torch.testing.assert_close(descent.weight, exact.weight, atol=2e-3, rtol=0)


def test_fit_takes_indices_probabilities_and_logits():
    x = Choices(make_questions(10))
    expected = LinearProbe(Logistic(1.0)).fit(x, [0] * 10).weight
    counts = x.layout.counts.tolist()
    probabilities = [[1.0] + [0.0] * (count - 1) for count in counts]
    logits = [[50.0] + [0.0] * (count - 1) for count in counts]
    for probe in (
        LinearProbe(Logistic(1.0)).fit(x, probabilities),
        LinearProbe(Logistic(1.0)).fit(x, logits, logits=True),
    ):
        torch.testing.assert_close(probe.weight, expected, atol=1e-5, rtol=0)


def test_invalid_choice_inputs_are_refused():
    x = Choices([[[0.0], [1.0]], [[2.0], [0.0], [1.0]]])
    for y, message in (
        ([2, 0], "choices are 0 to 1"),
        ([[0.5, 0.25, 0.25], [1, 0, 0]], "which has 2 choices"),
        ([[0.5, 0.1], [1, 0, 0]], "sum to"),
        (["a", "b"], "index of each"),
    ):
        with pytest.raises(InputError, match=message):
            LinearProbe(Ridge()).fit(x, y)
    with pytest.raises(InputError, match="only a choice task takes Choices"):
        LinearProbe(Ridge()).fit(x, [1, 0]).predict([[1.0]])
    with pytest.raises(InputError, match="only a choice task takes Choices"):
        LinearProbe(Ridge()).fit([[0.0], [1.0]], [1, 0]).predict(x)


def make_data(x, labels, **arrays):
    if not arrays:
        arrays["weak"] = Choices([features[:, :1] + 0.7 * features[:, 1:2] for features in x])
    return W2SData.from_arrays(strong=Choices(x), label=labels, n=30, n_test=60, **arrays)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"strong": Auto("train")},
        {"method": SelfTraining(1)},
        {"method": Chain()},
        {"method": MostConfident()},
        {"strong": LinearProbe(Ridge()), "pseudolabels": "logits"},
    ],
)
def test_the_position_of_the_correct_choice_changes_no_metric(settings):
    x = make_questions(150)
    first = weak_to_strong(make_data(x, [0] * len(x)), LinearProbe(Logistic(1.0)), **settings)
    second = weak_to_strong(make_data(*permute(x)[:2]), LinearProbe(Logistic(1.0)), **settings)
    for key in ("accuracy", "balanced_accuracy", "agreement", "errors", "student_at_chance"):
        assert first.summary[key] == second.summary[key]
    assert first.summary.student_at_chance is False
    assert first.accuracy["ceiling"] > 0.85


def test_labels_that_only_position_predicts_are_not_learned():
    x = list(np.random.default_rng(0).normal(size=(400, 2, 4)))
    data = W2SData.from_arrays(strong=Choices(x), weak=Choices(x), label=[0] * 400, n_test=200)
    result = weak_to_strong(data, method=WithLoss(Confidence()))
    assert all(abs(accuracy - 0.5) < 0.1 for accuracy in result.accuracy.values())
    assert result.summary.student_at_chance


def test_auroc_of_pairs_and_a_teacher_with_abstentions():
    x, labels, _ = permute(make_questions(150, max_count=2))
    weak_label = [
        None if row % 5 == 0 else int(f[:, :2].sum(1).argmax()) for row, f in enumerate(x)
    ]
    data = make_data(x, labels, weak_label=weak_label)
    result = weak_to_strong(data)
    scores, y = result.student.compute_scores(data.test.strong), data.ground_truth.test
    margins = (scores[range(60), y] - scores[range(60), 1 - y]).numpy()
    expected = roc_auc_score([1] * 60 + [0] * 60, np.r_[margins, -margins])
    assert result.summary.all_test_rows.auc["student"] == pytest.approx(expected)
    assert result.summary.sizes.pseudolabelled < len(data.pool)


@pytest.mark.parametrize("method", [Balanced(), CutStatistic(), MostConfident(per_class=True)])
def test_methods_that_require_classes_are_refused_before_any_fit(method, monkeypatch):
    monkeypatch.setattr(Learner, "fit_targets", lambda *_, **__: pytest.fail("A fit started."))
    x = make_questions(100)
    with pytest.raises(InputError, match="a choice task has no classes"):
        weak_to_strong(make_data(x, [0] * 100), LinearProbe(Ridge()), method=method)
