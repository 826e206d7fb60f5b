"""The solvers against scikit-learn's, through the public `fit`. Needs $W2S_DATA.

`python -m benchmarks.solvers TABLE [CASE ...]` prints the table `logistic`, `leave_one_out` or
`single`, for the feature sets whose name contains one of the CASE strings; by default for all.
"""

import argparse
import math
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from functools import partial
from statistics import geometric_mean
from typing import Any
from unittest.mock import patch

import numpy as np
from scipy.special import logsumexp
from sklearn.base import clone
from sklearn.linear_model import (
    LinearRegression,
    LogisticRegression,
    RidgeClassifier,
    RidgeClassifierCV,
)
from sklearn.linear_model._linear_loss import LinearModelLoss

from benchmarks.feature_sets import FEATURE_SETS, LabeledFeatures
from benchmarks.timing import (
    find_best_thread_limits,
    list_thread_limits,
    measure_min_time,
    print_table,
    wait_for_idle_threads,
)
from w2s_torch import LinearProbe
from w2s_torch.solvers import Logistic, MinNorm, Ridge

FeatureSets = dict[str, LabeledFeatures]
TableRows = Iterator[list[Any]]
PENALTIES = np.logspace(-2, 4, 32)
LOOSE_TOLERANCE = 1e-3
OBJECTIVE_MARGIN = 1e-6  # relative; about the resolution of a float32 loss
MAX_HESSIAN_ROWS = 2000  # for newton-cholesky, which builds and factorizes the Hessian
MAX_RATIO = 6  # a peer is stopped at this multiple of our time, which then is its time
TRIAL_SECONDS = 0.2
TRIAL_ROWS = 600


def time_fit(model: Any, x: np.ndarray, y: np.ndarray) -> tuple[float, Any]:
    """Return the minimum seconds of `model.fit(x, y)`, and the fitted model."""
    wait_for_idle_threads()
    return measure_min_time(partial(model.fit, x, y), repeats=3, budget=0.7)


def time_baseline(model: Any, x: np.ndarray, y: np.ndarray) -> tuple[float, Any]:
    """Run `time_fit` under the thread limits that are fastest on a subset of the rows."""
    rows = slice(TRIAL_ROWS if len(x) < x.shape[1] else 2 * x.shape[1])
    with find_best_thread_limits(partial(clone(model).fit, x[rows], y[rows]))():
        return time_fit(model, x, y)


def compute_objective(x: np.ndarray, y: np.ndarray, weight: Any, bias: Any) -> float:
    """Compute the objective at C = 1 for float64 `x`, [k, d] `weight` and [k] `bias`."""
    weight = np.atleast_2d(np.asarray(weight, np.float64))
    scores = x @ weight.T + np.asarray(bias)
    scores = np.c_[np.zeros(len(x)), scores] if len(weight) == 1 else scores
    return (logsumexp(scores, 1) - scores[np.arange(len(y)), y]).sum() + (weight**2).sum() / 2


class StopFitError(Exception):
    """Raised inside a scikit-learn solver to end its fit."""


type LossObserver = Callable[[float, float, Any, Any], bool]


def observe_fit(solver: str, x: np.ndarray, y: np.ndarray, should_stop: LossObserver) -> None:
    """Fit `LogisticRegression` with its own convergence test disabled.

    Args:
        solver: The name of the scikit-learn solver.
        x: [n, d] features.
        y: [n] class indices.
        should_stop: Receives the seconds, the objective, the weight and the bias after each
            evaluation of the loss. Its own time is not counted.
    """

    def wrap_method(name: str) -> AbstractContextManager[object]:
        method = getattr(LinearModelLoss, name)

        def observe(loss: LinearModelLoss, *args: Any, **kwargs: Any) -> Any:
            nonlocal start
            result = method(loss, *args, **kwargs)
            seconds = time.perf_counter() - start
            mean_loss = result[0] if isinstance(result, tuple) else result
            parameters = loss.weight_intercept(args[0] if args else kwargs["coef"])
            if should_stop(seconds, float(mean_loss) * len(x), *parameters):
                raise StopFitError
            start = time.perf_counter() - seconds
            return result

        return patch.object(LinearModelLoss, name, observe)

    model = LogisticRegression(solver=solver, tol=0, max_iter=100_000)
    wait_for_idle_threads()
    with (
        wrap_method("loss"),
        wrap_method("loss_gradient"),
        warnings.catch_warnings(action="ignore"),
        suppress(StopFitError),
    ):
        start = time.perf_counter()
        model.fit(x, y)


def select_thread_limits(
    solver: str, x: np.ndarray, y: np.ndarray
) -> Callable[[], AbstractContextManager[object]]:
    """Return the thread limits under which `solver` does its first evaluations soonest."""
    traces: list[list[float]] = []

    def record_time(seconds: float, *_: Any) -> bool:
        traces[-1].append(seconds)
        return seconds > TRIAL_SECONDS and len(traces[-1]) > 1

    choices = list_thread_limits()
    for limits in choices:
        traces.append([])
        with limits():
            observe_fit(solver, x, y, record_time)
    last_index = min(map(len, traces)) - 1
    return choices[int(np.argmin([trace[last_index] for trace in traces]))]


def time_to_objectives(
    solver: str, x: np.ndarray, y: np.ndarray, objectives: list[float], timeout: float
) -> list[float]:
    """Return the seconds that `solver` needs to reach each of the descending `objectives`.

    A time is infinite if it exceeds `timeout`. If the solver stalls in float32, it is run again in
    float64, and the conversion is not timed.
    """
    x_float64, best_seconds = x.astype(np.float64), [math.inf] * len(objectives)
    times: list[float] = []
    has_timed_out = False

    def record_time(seconds: float, value: float, weight: Any, bias: Any) -> bool:
        nonlocal has_timed_out
        if value < objectives[len(times)] * (1 + OBJECTIVE_MARGIN / 2):
            value = compute_objective(x_float64, y, weight, bias)
            times.extend(seconds for objective in objectives[len(times) :] if value <= objective)
        has_timed_out = seconds > timeout
        return has_timed_out or len(times) == len(objectives)

    with select_thread_limits(solver, x, y)():
        for features in (x, x_float64):  # the second fit also serves as a repeat of a short one
            is_finished = has_timed_out or best_seconds[-1] < math.inf
            if is_finished and min(best_seconds[-1], timeout) > 1:
                break
            times.clear()
            observe_fit(solver, x if is_finished else features, y, record_time)
            best_seconds[: len(times)] = map(min, best_seconds, times, strict=False)
    return best_seconds


def benchmark_logistic(feature_sets: FeatureSets) -> None:
    """Time logistic regression at C = 1. A peer stops as soon as it reaches our objective."""

    def iter_table_rows() -> TableRows:
        ratios = []
        for name, (x, y) in feature_sets.items():
            probes = [LinearProbe(Logistic(1.0, tolerance=t)) for t in (LOOSE_TOLERANCE, None)]
            seconds = [time_fit(probe, x, y)[0] for probe in probes]
            objectives = [
                (1 + OBJECTIVE_MARGIN) * compute_objective(x.astype(float), y, p.weight, p.bias)
                for p in probes
            ]
            solvers = ["newton-cholesky"] * (probes[0].weight.numel() < MAX_HESSIAN_ROWS)
            fastest = [(MAX_RATIO * seconds[-1], "timeout")] * len(probes)
            for solver in [*solvers, "newton-cg", "lbfgs"]:
                times = time_to_objectives(solver, x, y, objectives, timeout=fastest[-1][0])
                fastest = [min(best, (t, solver)) for best, t in zip(fastest, times, strict=True)]
            ratios.append([peer[0] / ours for peer, ours in zip(fastest, seconds, strict=True)])
            loose_ratio, ratio = ratios[-1]
            yield [name, describe_shape(x, y), seconds[-1], *fastest[-1], ratio, loose_ratio]
        loose_mean, mean = map(geometric_mean, zip(*ratios, strict=True))
        yield ["geometric mean", "", "", "", "", mean, loose_mean]

    titles = ["ours, s", "fastest peer, s", "its solver", "ratio", "ratio at tolerance 10⁻³"]
    print_table(["features", "shape, classes", *titles], iter_table_rows())


def describe_shape(x: np.ndarray, y: np.ndarray) -> str:
    """Format the numbers of rows, features and classes."""
    return f"{x.shape[0]:,} × {x.shape[1]:,}, {y.max() + 1}"


def benchmark_leave_one_out(feature_sets: FeatureSets) -> None:
    """Time ridge with leave-one-out penalty selection against `RidgeClassifierCV`."""

    def iter_table_rows() -> TableRows:
        for name, (x, y) in feature_sets.items():
            seconds, probe = time_fit(LinearProbe(Ridge(PENALTIES)), x, y)
            peer_seconds, peer = time_baseline(RidgeClassifierCV(PENALTIES), x, y)
            is_equal = bool(np.isclose(peer.alpha_, probe.report["alpha"]))
            ratio = peer_seconds / seconds
            yield [name, describe_shape(x, y), seconds, peer_seconds, ratio, is_equal]

    titles = ["ours, s", "RidgeClassifierCV, s", "ratio", "same penalty"]
    print_table(["features", "shape, classes", *titles], iter_table_rows())


def benchmark_fixed_penalty(feature_sets: FeatureSets) -> None:
    """Time fits at one penalty on equal arrays. `MinNorm` and its baseline both use float64."""

    def iter_table_rows() -> TableRows:
        for name, (x, y) in feature_sets.items():
            table_row: list[Any] = [name]
            for features in (x.astype(np.float32), x.astype(np.float64)):
                baseline_seconds = time_baseline(RidgeClassifier(1.0), features, y)[0]
                table_row += [
                    baseline_seconds,
                    baseline_seconds / time_fit(LinearProbe(Ridge(1.0)), features, y)[0],
                ]
            signs = 2 * np.eye(y.max() + 1)[y] - 1
            baseline_seconds = time_baseline(
                LinearRegression(), features, signs[:, 1:] if y.max() == 1 else signs
            )[0]
            yield [
                *table_row,
                baseline_seconds,
                baseline_seconds / time_fit(LinearProbe(MinNorm()), features, y)[0],
            ]

    baseline_titles = [
        "RidgeClassifier float32, s",
        "RidgeClassifier float64, s",
        "LinearRegression, s",
    ]
    print_table(
        ["features", *(title for baseline in baseline_titles for title in (baseline, "×"))],
        iter_table_rows(),
    )


TABLES = {
    "logistic": benchmark_logistic,
    "leave_one_out": benchmark_leave_one_out,
    "single": benchmark_fixed_penalty,
}


def main() -> None:
    """Print the table that the command line selects."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("cases", nargs="*", default=[""])
    arguments = parser.parse_args()
    names = [name for name in FEATURE_SETS if any(case in name for case in arguments.cases)]
    if not names:
        parser.error(f"{arguments.cases} match none of {list(FEATURE_SETS)}")
    TABLES[arguments.table]({name: FEATURE_SETS[name]() for name in names})


if __name__ == "__main__":
    main()
