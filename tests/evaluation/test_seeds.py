import numpy as np
import pytest
from scipy import stats

from w2s_torch.evaluation import intervals, seeds
from w2s_torch.evaluation.summary import RunSummary
from w2s_torch.utils.statistics import compute_t_interval

EMPTY_RUN = {
    **dict.fromkeys(["gain", "gain_interval", "pgr", "pgr_interval", "pgr_reliable"]),
    **dict.fromkeys(["agreement", "errors"]),
    **{key: {} for key in ("reasons", "method", "arms", "data", "curves", "timings", "versions")},
    "format": 1,
    "notes": [],
    "task": {"kind": "binary", "classes": [0, 1]},
    "pseudolabels": "hard",
}


def build_run(accuracy, n_test, entries=()):
    sizes = {"n": 10, "m": 100, "n_test": n_test}
    values = {"accuracy": accuracy, "sizes": sizes, "exact": n_test == 0}
    return RunSummary.from_dict(EMPTY_RUN | values | dict(entries))


def build_exact_run(weak, student, ceiling):
    accuracy = {"weak": weak, "student": student, "ceiling": ceiling}
    return build_run(accuracy, 0, intervals.summarize_exact_accuracy(accuracy))


def build_scored_run(draws, rates):
    """Build a run in which each arm is correct on the rows whose draw is below its rate."""
    is_correct = dict(
        zip(["weak", "student", "ceiling"], (draws < np.c_[rates]) * 1.0, strict=True)
    )
    accuracy = {arm: values.mean() for arm, values in is_correct.items()}
    return build_run(
        accuracy, draws.shape[1], intervals.bootstrap_gain_and_pgr(*is_correct.values())
    )


def test_t_interval_matches_scipy():
    values = [0.1, 0.4, 0.2]
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert compute_t_interval(values) == pytest.approx(list(expected))
    assert compute_t_interval([0.1]) is None


def test_t_test_has_p_value_of_5_percent_at_both_fieller_bounds():
    gains, gaps = np.array([0.05, 0.09, 0.04, 0.08]), np.array([0.2, 0.24, 0.22, 0.19])
    for bound in seeds.compute_fieller_interval(gains, gaps):
        assert stats.ttest_1samp(gains - bound * gaps, 0).pvalue == pytest.approx(0.05)


def test_wilson_interval_matches_scipy():
    run = build_run({"weak": 0.95}, n_test=40)
    expected = stats.binomtest(38, 40).proportion_ci(method="wilson")
    assert seeds.compute_wilson_interval(run, "weak") == pytest.approx(list(expected))


def test_pgr_is_a_ratio_of_means_that_includes_seeds_with_null_pgr():
    runs = [
        build_exact_run(0.6, 0.7, 0.9),
        build_exact_run(0.7, 0.75, 0.701),
        build_exact_run(0.8, 0.7, 0.79),
    ]
    assert runs[1].pgr > 40 and runs[2].pgr is None
    aggregate = seeds.aggregate_seeds(runs)
    assert aggregate["pgr"] == pytest.approx(0.05 / 0.291)
    assert aggregate["pgr_interval"] is None and aggregate["pgr_reliable"] is False
    assert "within noise" in aggregate["reasons"]["pgr_reliable"]


def test_pgr_is_null_for_a_negative_mean_gap():
    aggregate = seeds.aggregate_seeds(
        [build_exact_run(0.77, 0.56, 0.56), build_exact_run(0.75, 0.55, 0.57)]
    )
    assert aggregate["pgr"] is None and "not above" in aggregate["reasons"]["pgr"]
    assert aggregate["gain_interval"][1] < 0


@pytest.mark.parametrize("k", [2, 3, 5])
def test_intervals_cover_95_percent_from_two_seeds_up(k):
    rng, covered = np.random.default_rng(k), []
    for _ in range(800):
        teacher = rng.normal(size=(k, 1)) * [0.02, 0.015, 0]
        arms = [0.6, 0.7, 0.9] + teacher + 0.008 * rng.normal(size=(k, 3))
        aggregate = seeds.aggregate_seeds([build_exact_run(*row) for row in arms])
        gain, pgr = aggregate["gain_interval"], aggregate["pgr_interval"] or [-np.inf, np.inf]
        covered.append([gain[0] < 0.1 < gain[1], pgr[0] < 1 / 3 < pgr[1]])
    assert np.mean(covered, 0) == pytest.approx([0.95, 0.95], abs=0.025)


def test_identical_seeds_keep_the_interval_of_one_run():
    run = build_scored_run(np.random.default_rng(0).random((3, 500)), [0.7, 0.75, 0.9])
    aggregate = seeds.aggregate_seeds([run] * 5, shared_fraction=1.0)
    assert aggregate["gain_interval"] == pytest.approx(run.gain_interval)
    assert aggregate["pgr_interval"] == pytest.approx(run.pgr_interval, abs=1e-6)


def test_intervals_cover_the_population_value_with_shared_test_rows():
    rng, covered = np.random.default_rng(0), []
    for _ in range(60):
        draws = rng.random((3, 400))
        runs = [
            build_scored_run(draws, [0.7, 0.75, 0.9] + 0.004 * rng.normal(size=3)) for _ in range(4)
        ]
        seed_interval = compute_t_interval([run.gain for run in runs])
        widened = seeds.aggregate_seeds(runs, shared_fraction=1.0)["gain_interval"]
        covered.append([low < 0.05 < high for low, high in (seed_interval, widened)])
    assert np.mean(covered, 0)[0] < 0.5 and np.mean(covered, 0)[1] >= 0.9
