import math

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.theory.literal import (
    REFERENCE_ENSEMBLE,
    compute_metrics,
    make_ensemble,
    simulate_literal,
)
from w2s_torch import theory
from w2s_torch.theory import BiLevel, Level, Spectrum
from w2s_torch.utils.errors import InputError

DISTINCT_THRESHOLDS = make_ensemble((3, 1.7, 0.3), (2, 1.35, 0.25))


def make_multilabel_ensemble(c_k, t=0.25):
    return make_ensemble((2, 0.6, 0.6), (1.4, 0.9, 0.5), labels="multilabel", t=t, c_k=c_k)


@pytest.mark.parametrize(("c_k", "t", "expected"), [(1, 0.25, 3), (3, 0.25, 9), (2, 0, 2)])
def test_label_count_is_c_k_times_floor_of_power(c_k, t, expected):
    assert make_multilabel_ensemble(c_k, t).at(100).k == expected


def test_bilevel_sizes():
    assert REFERENCE_ENSEMBLE.strong.at(50)[:2] == (2500, 10) and REFERENCE_ENSEMBLE.weak.at(50)[
        :2
    ] == (239, 7)
    assert BiLevel(4 / 3, 0.5, 1 / 3).at(1000)[:2] == (10_000, 10)
    d, s, favored, unfavored = BiLevel(3, 1.2, 0.3).at(np.int64(10**9))
    assert d > 2**64 and s * favored + (d - s) * unfavored == pytest.approx(d)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: BiLevel(2, 1.5, 0.6), "q \\+ r = 2.1 exceeds p=2"),
        (lambda: BiLevel(1, 0.5, 0.1), "p=1 must be above 1"),
        (lambda: BiLevel(2, 0, 0.1), "q=0"),
        (lambda: BiLevel(2, 0.5, 1), "r=1"),
        (lambda: BiLevel(math.nan, 0.5, 0.1), "finite"),
        (lambda: BiLevel(200, 0.5, 0.1).at(1e9), "beyond"),
        (lambda: make_ensemble((2, 0.6, 0.3), (1.4, 0.9, 0.5)), "no subset"),
        (lambda: make_ensemble((2, 0.6, 0.6), (2, 0.9, 0.5)).at(50), "no subset"),
        (lambda: make_ensemble((2, 0.6, 0.6), (1.4, 0.9, 0.5), k=3), "set labels=multilabel"),
        (
            lambda: make_ensemble((2, 0.6, 0.6), (1.4, 0.9, 0.5), labels="multiclass", k=8).at(50),
            "room",
        ),
        (lambda: make_ensemble((2, 0.6, 0.6), (1.4, 0.9, 0.5), middle=1.0), "middle"),
        (lambda: REFERENCE_ENSEMBLE.at(50.5), "whole number"),
        (lambda: make_ensemble((2, 0.6, 0.6), (1.4, 0.9, 0.5), c_k=2), "Set t"),
        (lambda: make_multilabel_ensemble(c_k=1.5), "c_k=1.5"),
        (lambda: make_multilabel_ensemble(c_k=4).at(100), "not 12. Lower c_k"),
        (lambda: Spectrum([Level(5, 1, 1, 0.5)]), "add up to 0.5"),
        (lambda: Spectrum([Level(5, 1, 0, 1)]), "weak=0"),
    ],
)
def test_invalid_settings_raise_input_error(build, message):
    with pytest.raises(InputError, match=message):
        build()


def test_published_and_derived_outcomes():
    assert (theory.u_derived(DISTINCT_THRESHOLDS), theory.u_published(DISTINCT_THRESHOLDS)) == (
        1.2,
        1.6,
    )
    published = [
        theory.weak_to_strong_binary(DISTINCT_THRESHOLDS, u).outcome
        for u in (1, 1.4, 1.6, 1.8, 2, 2.5)
    ]
    assert published == ["failure", "failure", "outside", "success", "outside", "outside"]
    derived = [
        theory.weak_to_strong_derived(DISTINCT_THRESHOLDS, u).outcome
        for u in (1, 1.2, 1.4, 2.7, 2.9, 3.5)
    ]
    assert derived == ["failure", "outside", "success", "success", "failure", "outside"]


def test_counterexample_to_failure_half_of_theorem():
    """The theorem gives failure, but the teacher and the student both tend to accuracy 1."""
    ensemble = make_ensemble((3, 1.7, 0.3), (2.6, 1.35, 0.25))
    verdict = theory.weak_to_strong_binary(ensemble, 1.3)
    assert (verdict.outcome, verdict.derived.outcome) == ("failure", "success")
    assert str(verdict).startswith("failure by the paper's theorem; success by the derived")
    assert theory.clean_binary(ensemble.weak).outcome == "success"
    assert theory.clean_binary(ensemble.strong, 1.3).outcome == "success"
    accuracy = [theory.simulate(ensemble, n, u=1.3, trials=200).student.mean() for n in (1e3, 1e6)]
    accuracy.append(theory.predict(ensemble, 1e9, u=1.3).student)
    assert accuracy == pytest.approx([0.874, 0.950, 0.982], abs=0.006)

    weights, directions = simulate_literal(ensemble, 10, 19, 300)  # all 1,000 columns
    expected = compute_metrics(weights["student"], directions)["accuracy"].mean()
    actual = theory.simulate(ensemble, 10, u=1.3, trials=2000).student.mean()
    assert actual == pytest.approx(expected, abs=0.015)


def test_published_success_implies_derived_success_and_positive_tau_w2s():
    success_count = 0
    for x in np.random.default_rng(0).uniform(0.01, 0.99, (3000, 7)):
        p, r = 1 + 3 * x[0], x[1]
        p_w, r_w = 1 + x[2] * (p - 1), x[3] * r
        ensemble = make_ensemble((p, x[4] * (p - r), r), (p_w, x[5] * (p_w - r_w), r_w))
        verdict = theory.weak_to_strong_binary(ensemble, x[6] * p)
        if verdict.outcome == "success":
            success_count += 1
            assert ensemble.tau_w2s > 0 and verdict.derived.outcome == "success"
    assert success_count > 50


def test_clean_label_transition_is_at_u_clean():
    ensemble = make_ensemble((2.6, 1.8, 0.2), (1.4, 1.1, 0.2))
    assert theory.u_clean(ensemble.strong) == 1.4
    outcomes = [theory.clean_binary(ensemble.strong, u).outcome for u in (0.1, 1.2, 1.6, 2.1)]
    assert outcomes == ["outside", "failure", "success", "outside"]
    accuracy = [theory.simulate(ensemble, 1e9, u=u, trials=10).ceiling.mean() for u in (1.2, 1.6)]
    assert accuracy[0] < 0.55 and accuracy[1] > 0.93


def test_margins_and_desiderata():
    verdict = theory.weak_to_strong_binary(make_ensemble((2.7, 1.7, 0.3), (1.4, 1.1, 0.2)), 1.9)
    assert verdict.outcome == "success" and verdict.threshold.margin == 0.3
    assert verdict.margin == 0.1
    margins = {name: item.margin for name, item in verdict.desiderata.items()}
    assert margins == {
        "teacher_fails": 0.2,
        "represents_teacher": 0.1,
        "pca_fails": 0.1,
        "clean_labels_fail": 0.3,
    }
    assert "τ_strong < 0" in str(verdict)


def test_outcome_is_outside_when_assumptions_fail():
    exponents = (3, 1.7, 0.3), (2, 1.35, 0.25)
    for options in ({"spread": 0.1}, {"middle": 0.5}):
        assert (
            theory.weak_to_strong_binary(make_ensemble(*exponents, **options), 1.8).outcome
            == "outside"
        )
    assert (
        theory.weak_to_strong_binary(make_ensemble(exponents[0], (2, 0.5, 0.25)), 1.8).outcome
        == "outside"
    )
    assert (
        theory.summarize_verdicts(make_ensemble(*exponents, labels="multiclass", k=3), 1.8)[
            "theorem"
        ]
        == "outside"
    )


def test_clean_labels_and_multilabels():
    outcomes = [theory.clean_binary(BiLevel(2, q, 0.5)).outcome for q in (0.3, 0.8, 1, 1.2)]
    assert outcomes == ["outside", "success", "outside", "failure"]
    outcomes = [theory.clean_multiclass(BiLevel(2.4, 1.1, 0.5), t).outcome for t in (0.1, 0.4, 0.6)]
    assert outcomes == ["success", "failure", "outside"]
    ensemble = make_ensemble((2.4, 1.1, 0.5), (1.3, 0.7, 0.5), labels="multilabel", t=0.4)
    verdict = theory.weak_to_strong_multilabel(ensemble, 1.5)
    assert verdict.outcome == "success" and verdict.desiderata["one_hot_fails"].margin == 0.2


@given(st.lists(st.floats(0.05, 0.95), min_size=7, max_size=7), st.booleans())
def test_snr_exponent_matches_predicted_growth_rate(x, whitened):
    p, r = 2 + x[0], 0.2 + 0.6 * x[1]
    p_w, r_w = 1.2 + x[2] * (p - 1.3), 0.1 + x[3] * (r - 0.1)
    tau_zero = (p_w + 1) / 2
    weak = p_w, tau_zero + x[4] * (p_w - tau_zero) - r_w, r_w
    ensemble = make_ensemble((p, x[5] * (p - r), r), weak, whitened=whitened)
    u = r + x[6] * (p - r)
    exponent = theory.snr_exponent(ensemble, u)
    assume(-0.4 < exponent < 0.4)
    arms = [theory.predict(ensemble, n, u=u).arm("student") for n in (1e20, 1e30)]
    small, large = (math.log10(arm.survival / arm.contamination) for arm in arms)
    assert 2 * (large - small) / 10 == pytest.approx(exponent, abs=0.02)
