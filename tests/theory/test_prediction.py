import math

import numpy as np
import pytest

from benchmarks.theory import iter_random_cases
from tests.theory.literal import REFERENCE_ENSEMBLE, make_ensemble
from w2s_torch.solvers import Ridge
from w2s_torch.theory import (
    Level,
    Spectrum,
    compute_regularization,
    predict,
    pseudolabels_needed,
    simulate,
)
from w2s_torch.theory.procedure import ARMS
from w2s_torch.utils.errors import InputError

DISTINCT_THRESHOLDS = (3, 1.7, 0.3), (2, 1.35, 0.25)  # u_derived = 1.2 and u_published = 1.6


def compute_excess_error(expected, values):
    return abs(expected - values.mean()) - 3.5 * values.std() / math.sqrt(len(values))


@pytest.mark.parametrize(("n", "tolerance"), [(50, 0.01), (1000, 0.003)])
@pytest.mark.parametrize("solver", ["mni", "averaging"])
def test_prediction_matches_simulation_for_random_exponents(n, tolerance, solver):
    cases = iter_random_cases(n, np.random.default_rng(5))
    for _ in range(12):
        ensemble, m = next(cases)
        expected = predict(ensemble, n, m, solver=solver)
        simulated = simulate(ensemble, n, m, solver=solver, trials=500)
        assert compute_excess_error(expected.weak, simulated.weak) < tolerance, (ensemble, m)
        assert compute_excess_error(expected.student, simulated.student) < tolerance, (ensemble, m)


@pytest.mark.parametrize("m", [70, 74, 78])
def test_prediction_matches_simulation_near_interpolation_threshold(m):
    ensemble = make_ensemble((1.1, 0.3, 0.2), (1.01, 0.3, 0.2))  # d = 73, and d_w = 51 for n = 50
    expected, simulated = predict(ensemble, 50, m), simulate(ensemble, 50, m, trials=500)
    for arm in ARMS:
        assert compute_excess_error(getattr(expected, arm), getattr(simulated, arm)) < 0.005, arm


FOUR_LEVELS = Spectrum(
    [Level(3, 40, 9, 0.7), Level(20, 6, 2, 0.3), Level(60, 2, 1), Level(200, 0.5)]
)
NARROW = (1.4, 0.5, 0.3), (1.25, 0.8, 0.3)


@pytest.mark.parametrize(
    ("ensemble", "m", "options"),
    [
        (REFERENCE_ENSEMBLE, 161, {}),
        (REFERENCE_ENSEMBLE, 161, {"pseudolabels": "logits"}),
        (
            REFERENCE_ENSEMBLE,
            161,
            {"pseudolabels": "logits", "solver": "averaging", "weak_solver": "mni"},
        ),
        (REFERENCE_ENSEMBLE, 80, {"solver": Ridge(2000.0)}),
        (make_ensemble(*NARROW), 1000, {}),
        (make_ensemble(*NARROW, whitened=True), 80, {}),
        (make_ensemble(*NARROW, spread=0.3, middle=0.3), 80, {}),
        (make_ensemble(*NARROW, labels="multilabel", k=2, correlation=0.6), 80, {}),
        (FOUR_LEVELS, 80, {}),
    ],
)
def test_all_metrics_of_all_arms_match_simulation(ensemble, m, options):
    expected = predict(ensemble, 50, m, **options)
    simulated = simulate(ensemble, 50, m, trials=100, n_test=1, **options)
    for arm in ARMS:
        for name, value in expected.arm(arm).to_dict().items():
            tolerance = 0.01 if name in ("accuracy", "agreement") else 0.04 * value
            assert compute_excess_error(value, getattr(simulated.arm(arm), name)) < tolerance, (
                arm,
                name,
            )


def test_transition_is_at_u_derived_or_at_u_published_if_whitened():
    def compute_trend(u, whitened):
        small, large = (
            predict(make_ensemble(*DISTINCT_THRESHOLDS, whitened=whitened), n, u=u)
            for n in (1e5, 1e9)
        )
        return large.student - small.student

    for whitened, threshold in ((False, 1.2), (True, 1.6)):
        assert abs(compute_trend(threshold, whitened)) < 0.005
        assert (
            compute_trend(threshold - 0.15, whitened) < -0.03
            and compute_trend(threshold + 0.15, whitened) > 0.03
        )
    assert predict(make_ensemble(*DISTINCT_THRESHOLDS), 1e9, u=1.4).student == pytest.approx(
        0.938, abs=0.001
    )


def test_student_is_at_chance_for_m_equal_d_and_imitates_for_large_m():
    at_d, beyond = predict(REFERENCE_ENSEMBLE, 50, 2500), predict(REFERENCE_ENSEMBLE, 50, 10**12)
    assert 0.5 < at_d.student < 0.503 and at_d.arm("student").contamination == math.inf
    assert beyond.student == pytest.approx(beyond.weak, abs=1e-6)
    assert predict(REFERENCE_ENSEMBLE, 50, 2500, pseudolabels="logits").arm(
        "student"
    ).agreement == pytest.approx(1)


@pytest.mark.parametrize(("m", "alpha"), [(5, 0), (39, 0), (20, 3.0), (500, 1e-9), (500, 1e9)])
def test_kappa_solves_fixed_point_equation(m, alpha):
    values = np.r_[np.geomspace(1e-6, 1e6, 40), 0]
    kappa, inflation = compute_regularization(values, m, alpha)
    shrinkage = values / (values + kappa)
    assert shrinkage.sum() + alpha / kappa == pytest.approx(m)
    assert inflation == pytest.approx(1 / (1 - (shrinkage**2).sum() / m))


def test_kappa_is_accurate_for_m_equal_d_minus_one():
    assert compute_regularization([1.0], 10**27 - 1, counts=[10**27]).kappa == pytest.approx(
        1e-27, rel=1e-9, abs=0
    )
    assert compute_regularization([2.0, 1.0], 4) == (0, 2)


def test_pseudolabels_needed_returns_smallest_m():
    m = pseudolabels_needed(REFERENCE_ENSEMBLE, 50, 0.66)
    assert (
        predict(REFERENCE_ENSEMBLE, 50, m - 1).student
        < 0.66
        <= predict(REFERENCE_ENSEMBLE, 50, m).student
    )
    large_m = pseudolabels_needed(make_ensemble(*DISTINCT_THRESHOLDS), 1e9, 0.9)
    assert predict(make_ensemble(*DISTINCT_THRESHOLDS), 1e9, large_m).student == pytest.approx(0.9)


def test_pseudolabels_needed_returns_none_only_above_peak_accuracy():
    best = max(predict(REFERENCE_ENSEMBLE, 50, m).student for m in range(120, 320, 4))
    assert pseudolabels_needed(REFERENCE_ENSEMBLE, 50, best - 1e-5) is not None
    assert pseudolabels_needed(REFERENCE_ENSEMBLE, 50, best + 1e-3) is None
    assert pseudolabels_needed(REFERENCE_ENSEMBLE, 50, best + 0.05, solver="averaging") is not None


def test_predict_rejects_multiclass_labels():
    with pytest.raises(InputError, match="Simulate"):
        predict(make_ensemble(*NARROW, labels="multiclass", k=3), 50, 100)
