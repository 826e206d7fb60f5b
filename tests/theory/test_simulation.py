import tracemalloc

import numpy as np
import pytest
from scipy.stats import ks_2samp

from tests.theory.literal import (
    REFERENCE_ENSEMBLE,
    build_columns,
    compute_metrics,
    compute_min_p_value,
    make_ensemble,
    simulate_literal,
)
from w2s_torch.solvers import Averaging, Logistic, MinNorm, Ridge
from w2s_torch.theory import Procedure, predict, simulate, simulate_grid, sketch, wishart
from w2s_torch.theory.simulation import plan_sketch
from w2s_torch.utils.errors import InputError

TRIALS, SIGNIFICANCE_LEVEL = 3000, 1e-4
SMALL = (1.7, 0.6, 0.5), (1.35, 0.8, 0.35)  # at n = 9: d = 41, s = 3, d_w = 19, s_w = 2
THREE_WEAK_FAVORED = (1.7, 0.6, 0.65), (1.35, 0.7, 0.5)  # s = 4, s_w = 3
CASES = {
    "mni": (make_ensemble(*SMALL), 20, {}),
    "averaging": (make_ensemble(*SMALL), 20, {"solver": "averaging"}),
    "logits": (make_ensemble(*SMALL), 20, {"pseudolabels": "logits"}),
    "ridge": (make_ensemble(*SMALL), 20, {"solver": "ridge", "alpha": 15}),
    "ridge, tall": (make_ensemble(*SMALL), 60, {"solver": "ridge", "alpha": 15}),
    "one row": (make_ensemble(*SMALL), 1, {}),
    "few rows": (make_ensemble(*SMALL), 4, {}),
    "first sketched size": (make_ensemble(*SMALL), 7, {}),
    "m = d - 1": (make_ensemble(*SMALL), 40, {}),
    "m = d": (make_ensemble(*SMALL), 41, {}),
    "m = d + 1": (make_ensemble(*SMALL), 42, {}),
    "m > d": (make_ensemble(*SMALL), 60, {}),
    "s = 1": (make_ensemble((1.7, 0.6, 0), (1.35, 0.8, 0)), 20, {}),
    "equal features": (make_ensemble(SMALL[1], SMALL[1]), 12, {}),
    "whitened": (make_ensemble(*SMALL, whitened=True), 20, {}),
    "spread": (make_ensemble(*SMALL, spread=0.4), 20, {}),
    "tri-level": (make_ensemble(*SMALL, middle=0.4), 30, {}),
    "tri-level, few rows": (make_ensemble(*SMALL, middle=0.4), 12, {}),
    "tri-level, averaging": (make_ensemble(*SMALL, middle=0.4), 20, {"solver": "averaging"}),
    "multilabel": (
        make_ensemble(*THREE_WEAK_FAVORED, labels="multilabel", k=2, correlation=0.5, spread=0.2),
        25,
        {},
    ),
    "coinciding labels": (
        make_ensemble(*THREE_WEAK_FAVORED, labels="multilabel", k=3, correlation=1),
        25,
        {},
    ),
    "multiclass": (make_ensemble(*THREE_WEAK_FAVORED, labels="multiclass", k=3), 25, {}),
}


def compare_with_literal(ensemble, m, options, arms=("weak", "student", "ceiling", "strong_clean")):
    weights, directions = simulate_literal(ensemble, 9, m, TRIALS, **options)
    options = dict(options)
    if "alpha" in options:
        options["solver"] = Ridge(options.pop("alpha"))
    simulated = simulate(ensemble, 9, m, trials=TRIALS, n_test=1, **options)
    is_multiclass = ensemble.labels == "multiclass"
    p_values = [
        compute_min_p_value(
            simulated.arm(a).to_dict(), compute_metrics(weights[a], directions, is_multiclass)
        )
        for a in arms
    ]
    if not is_multiclass:  # the student is paired with its own teacher
        imitation = compute_metrics(weights["student"], weights["weak"])["accuracy"]
        p_values.append(
            ks_2samp(simulated.arm("student").agreement, imitation, method="asymp").pvalue
        )
    return min(p_values)


@pytest.mark.parametrize("case", CASES)
def test_sketch_matches_literal_distribution(case):
    assert compare_with_literal(*CASES[case]) > SIGNIFICANCE_LEVEL


@pytest.mark.parametrize("shift", [-1, 1])
def test_comparison_detects_one_wrong_degree_of_freedom(shift, monkeypatch):
    original = wishart.draw_bartlett_factor
    monkeypatch.setattr(
        wishart,
        "draw_bartlett_factor",
        lambda rng, draws, row_count, degrees_of_freedom: original(
            rng, draws, row_count, degrees_of_freedom + shift * (degrees_of_freedom > row_count)
        ),
    )
    assert compare_with_literal(make_ensemble(*SMALL), 36, {}, ["student"]) < SIGNIFICANCE_LEVEL


@pytest.mark.parametrize("k", [1, 2])
def test_shortened_sum_matches_moments_of_full_sum(k, monkeypatch):
    mixing = np.broadcast_to(np.array([[2, -0.6], [0, 0.8]])[:k, :k], (4000, k, k))

    def draw_grams(seed):
        factor = wishart.draw_labeled_factor(np.random.default_rng(seed), mixing, 600, "signs")
        return (factor.swapaxes(1, 2) @ factor).reshape(4000, -1)

    full = draw_grams(0)
    monkeypatch.setattr(wishart, "MAX_EXACT_ROWS", 100)
    short = draw_grams(1)
    assert short.mean(0) == pytest.approx(full.mean(0), abs=3)
    assert np.cov(short.T) / 600 == pytest.approx(np.cov(full.T) / 600, abs=0.15)


def test_row_rescaling_preserves_solution(monkeypatch):
    expected = simulate(REFERENCE_ENSEMBLE, 50, 161).student
    monkeypatch.setattr(sketch, "_MAX_SCALE_RATIO", 0)
    assert simulate(REFERENCE_ENSEMBLE, 50, 161).student == pytest.approx(expected, abs=1e-10)


@pytest.mark.parametrize("u", [2, 2.8, 2.9])
def test_eigenvalue_ratio_beyond_float64_precision(u):
    ensemble = make_ensemble((3, 0.5, 0.1), (2, 1.5, 0.1))
    simulated = simulate(ensemble, 1e9, u=u, trials=50).student.mean()
    assert simulated == pytest.approx(predict(ensemble, 1e9, u=u).student, abs=1e-4)


REFERENCE = [  # means of 3,000 literal trials: MNI teacher and student, then averaging's
    (50, (2, 0.6, 0.6), (1.4, 0.9, 0.5), 50, (0.6143, 0.6401, 0.6130, 0.6545)),
    (50, (2, 0.6, 0.6), (1.4, 0.9, 0.5), 161, (0.6142, 0.6732, 0.6130, 0.7341)),
    (50, (2, 0.9, 0.4), (1.4, 0.9, 0.4), 132, (0.6744, 0.7337, 0.6824, 0.8027)),
    (40, (1.5, 0.6, 0.8), (1.4, 0.9, 0.5), 120, (0.6232, 0.5690, 0.6217, 0.5832)),
]


@pytest.mark.parametrize(("n", "strong", "weak", "m", "values"), REFERENCE)
def test_reference_values(n, strong, weak, m, values):
    for solver, (teacher, student) in ((MinNorm(), values[:2]), (Averaging(), values[2:])):
        simulated = simulate(make_ensemble(strong, weak), n, m, trials=4000, solver=solver)
        assert simulated.weak.mean() == pytest.approx(teacher, abs=0.0012)
        assert simulated.student.mean() == pytest.approx(student, abs=0.005)
        expected = predict(make_ensemble(strong, weak), n, m, solver=solver)
        assert (expected.weak, expected.student) == pytest.approx((teacher, student), abs=0.005)


@pytest.mark.parametrize("labels", ["multilabel", "multiclass"])
def test_sampled_scores_agree_with_literal_test_rows(labels):
    ensemble = make_ensemble(*THREE_WEAK_FAVORED, labels=labels, k=3, correlation=0.3)
    weights, directions = simulate_literal(ensemble, 9, 25, 1000)
    z = np.random.default_rng(2).standard_normal((1000, 100, len(build_columns(ensemble, 9)[0])))
    scores, true_scores = z @ weights["student"], z @ directions
    arm = simulate(ensemble, 9, 25, trials=1000, n_test=100).arm("student")
    argmax_accuracy = (scores.argmax(2) == true_scores.argmax(2)).mean()
    assert arm.argmax_accuracy.mean() == pytest.approx(argmax_accuracy, abs=0.012)
    if labels == "multilabel":
        matches = (scores * true_scores > 0).all(2).mean()
        assert arm.exact_match.mean() == pytest.approx(matches, abs=0.012)


def test_weak_multilabels_outperform_clean_one_hot_labels():
    exponents = (2.4, 1.1, 0.5), (1.3, 0.7, 0.5)

    def compute_accuracy(n, labels, arm):
        simulated = simulate(make_ensemble(*exponents, labels=labels, t=0.4), n, u=1.5, trials=12)
        return simulated.arm(arm).argmax_accuracy.mean()

    one_hot = [compute_accuracy(n, "multiclass", "strong_clean") for n in (100, 1000)]
    multilabels = [compute_accuracy(n, "multilabel", "student") for n in (100, 1000)]
    assert one_hot[1] < one_hot[0] < multilabels[0] < multilabels[1]


def test_simulate_grid_matches_simulate():
    cells = [Procedure.from_arguments(REFERENCE_ENSEMBLE, 50, m) for m in (5, 100, 161, 161, 3000)]
    simulations = simulate_grid(cells[:4], trials=30, seed=0)
    for cell, simulation in zip(cells, simulations, strict=False):
        assert simulation.student == pytest.approx(
            simulate(REFERENCE_ENSEMBLE, 50, cell.m, trials=30).student
        )
    assert not np.allclose(
        simulations[2].student, simulate(REFERENCE_ENSEMBLE, 50, 161, trials=30, seed=1).student
    )


def test_sketch_shape_is_independent_of_n():
    def get_shape(n):
        r = np.log(10.5) / np.log(n)
        return plan_sketch(
            Procedure.from_arguments(make_ensemble((2, 0.9, r), (1.4, 0.7, r)), n, u=1.3), "student"
        ).shape

    assert get_shape(50) == get_shape(10**4) == get_shape(10**9)


@pytest.mark.parametrize(
    ("ensemble", "settings", "message"),
    [
        (REFERENCE_ENSEMBLE, {"n": 1e9, "u": 1.3}, "would need .* GB"),
        (REFERENCE_ENSEMBLE, {"n": 1e4, "u": 1.5, "solver": Ridge(1.0)}, "would need .* GB"),
        (REFERENCE_ENSEMBLE, {"n": 50, "m": 100, "trials": 10**12}, "Lower trials"),
        (make_ensemble((4, 2, 0), (2, 1, 0)), {"n": 1e9, "u": 3.5}, "float64"),
        (
            make_ensemble(*THREE_WEAK_FAVORED, labels="multiclass", k=3),
            {"n": 1000, "m": 1e9, "solver": "averaging"},
            "One-hot",
        ),
        (REFERENCE_ENSEMBLE, {"n": 50, "m": 100, "solver": Logistic()}, "does not cover"),
        (REFERENCE_ENSEMBLE, {"n": 50, "m": 100, "solver": Ridge()}, "one given penalty"),
        (REFERENCE_ENSEMBLE, {"n": 50, "m": 100, "u": 1.3}, "one of m and u"),
        (REFERENCE_ENSEMBLE, {"n": 50, "m": 100, "trials": 0}, "trials=0"),
    ],
)
def test_invalid_arguments_raise_before_allocation(ensemble, settings, message):
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=message):
            simulate(ensemble, **settings)
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()
