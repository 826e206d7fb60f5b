"""Speed of `simulate` against dense simulation, and error of `predict` against `simulate`.

python -m benchmarks.theory [speed] [scaling] [accuracy] [loop]
"""

import math
import sys
import time
import tracemalloc
from collections.abc import Iterator
from functools import partial
from itertools import chain

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.timing import measure_min_time, print_table
from w2s_torch.theory import BiLevel, SubsetEnsemble, predict, pseudolabels_needed, simulate
from w2s_torch.utils.errors import InputError

REFERENCE_ENSEMBLE = SubsetEnsemble(BiLevel(2, 0.6, 0.6), BiLevel(1.4, 0.9, 0.5))


def run_dense_trial(n: int, m: int, rng: np.random.Generator) -> float:
    """Fit a teacher and its student with all d columns, and return the student's accuracy."""
    strong, weak = REFERENCE_ENSEMBLE.strong.at(n), REFERENCE_ENSEMBLE.weak.at(n)
    scale, weak_scale = (
        np.sqrt(np.repeat([item.favoured, item.unfavoured], [item.s, item.d - item.s]))
        for item in (strong, weak)
    )
    weak_indices = np.r_[: weak.s, strong.s : strong.s + weak.d - weak.s]

    def fit(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return x.T @ np.linalg.solve(x @ x.T, y)

    clean = rng.standard_normal((n, weak.d)) * weak_scale
    teacher = weak_scale * fit(clean, np.sign(clean[:, 0]))
    pool = rng.standard_normal((m, strong.d))
    labels = np.sign(pool[:, weak_indices] @ teacher)
    pool *= scale
    v = scale * fit(pool, labels)
    return 1 - math.acos(v[0] / np.linalg.norm(v)) / math.pi


def measure_speed() -> None:
    """Print the time per trial at p = 2 and u = 1.3."""

    def iter_rows(n: int, dense_trials: int) -> Iterator[tuple[object, ...]]:
        m, rng, times = int(n**1.3), np.random.default_rng(0), []

        def run_dense_trials() -> list[float]:
            return [run_dense_trial(n, m, rng) for _ in range(dense_trials)]

        for threads in (1, None):  # the faster thread count is reported
            with threadpool_limits(threads):
                times.append(measure_min_time(run_dense_trials, 3, 1)[0] / dense_trials)
        for trials in (100, 2000):
            sketch_seconds = (
                measure_min_time(partial(simulate, REFERENCE_ENSEMBLE, n, m, trials=trials), 10)[0]
                / trials
            )
            yield (
                n,
                trials,
                1e3 * min(times),
                1e6 * sketch_seconds,
                round(min(times) / sketch_seconds),
            )

    simulate(REFERENCE_ENSEMBLE, 50, 161)
    header = ["n", "trials", "dense, ms", "sketch, µs", "ratio"]
    print_table(header, chain(iter_rows(50, 50), iter_rows(300, 1)))


def measure_scaling() -> None:
    """Print the cost of `simulate`, `predict` and `pseudolabels_needed` against n, at s = 10."""

    def compute_row(n: int) -> tuple[object, ...]:
        r = math.log(10.5, n)
        ensemble = SubsetEnsemble(BiLevel(2, 0.9, r), BiLevel(1.4, 0.7, r))
        seconds, _ = measure_min_time(lambda: simulate(ensemble, n, u=1.3, trials=2000))
        tracemalloc.start()
        simulate(ensemble, n, u=1.3, trials=2000)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        predict_seconds, _ = measure_min_time(lambda: predict(ensemble, n, u=1.3).student)
        inverse_seconds, _ = measure_min_time(lambda: pseudolabels_needed(ensemble, n, 1.0), 2)
        return (
            f"{n:.0e}",
            1e6 * seconds / 2000,
            peak / 1e6,
            1e3 * predict_seconds,
            1e3 * inverse_seconds,
        )

    header = ["n", "µs per trial", "NumPy's peak, MB", "predict, ms", "pseudolabels_needed, ms"]
    print_table(header, map(compute_row, (50, 10**3, 10**6, 10**9)))


def iter_random_cases(n: int, rng: np.random.Generator) -> Iterator[tuple[SubsetEnsemble, int]]:
    """Yield valid ensembles with p < 3 and s ≤ 64, each with a log-uniform m from 1 to d/2."""
    while True:
        p, p_weak = sorted(rng.uniform(1, 3, 2), reverse=True)
        r, r_weak = sorted(rng.uniform(0, min(1, math.log(64, n)), 2), reverse=True)
        q, q_weak = rng.uniform(0, p - r), rng.uniform(0, p_weak - r_weak)
        ensemble = SubsetEnsemble(BiLevel(p, q, r), BiLevel(p_weak, q_weak, r_weak))
        try:
            d = sum(ensemble.at(n).counts)
        except InputError:
            continue
        yield ensemble, max(int((d / 2) ** rng.uniform()), 1)


def measure_accuracy(count: int = 100, trials: int = 1000) -> None:
    """Print the maximum error of `predict`, in percentage points beyond 3 standard errors."""

    def compute_row(n: int, solver: str, pseudolabels: str) -> tuple[object, ...]:
        cases = iter_random_cases(n, np.random.default_rng(n))
        errors: list[list[float]] = [[], [], []]
        for seed in range(count):
            ensemble, m = next(cases)
            options = {"solver": solver, "pseudolabels": pseudolabels}
            expected = predict(ensemble, n, m, **options)
            simulated = simulate(ensemble, n, m, trials=trials, seed=seed, **options)
            pairs = (expected.weak, simulated.weak), (expected.student, simulated.student)
            error = max(abs(a - b.mean()) - 3 * b.std() / math.sqrt(trials) for a, b in pairs)
            column = 2 if 2 * n > ensemble.weak.at(n).d else int(m < 10)
            errors[column].append(100 * max(error, 0))
        cells = (f"{max(item, default=0):.2f} ({len(item)})" for item in errors)
        return n, solver, pseudolabels, *cells

    configurations = ("mni", "hard"), ("averaging", "hard"), ("mni", "logits")
    header = ["n", "solver", "pseudolabels", "m ≥ 10 (cases)", "m < 10", "n > d_w/2"]
    print_table(
        header,
        (compute_row(n, *configuration) for n in (50, 1000) for configuration in configurations),
    )


def measure_loop(seeds: int = 200) -> None:
    """Compare `weak_to_strong` on compressed features with `simulate`, at n = 50 and m = 161."""
    from w2s_torch import LinearProbe, weak_to_strong
    from w2s_torch.solvers import Averaging, MinNorm
    from w2s_torch.sources.gaussian import Gaussian

    def compute_row(solver: MinNorm | Averaging) -> tuple[object, ...]:
        probe, start = LinearProbe(solver, bias=False), time.perf_counter()
        runs = [
            weak_to_strong(
                Gaussian(m=161, seed=seed).load(), probe, probe, pseudolabels="hard"
            ).accuracy
            for seed in range(seeds)
        ]
        seconds = (time.perf_counter() - start) / seeds
        sketch = simulate(REFERENCE_ENSEMBLE, 50, 161, trials=100_000, solver=solver)
        samples = [np.array([run[arm] for run in runs]) for arm in ("weak", "student")]
        cells = (
            f"{x.mean():.4f} ± {x.std() / math.sqrt(len(x)):.4f}"
            for x in (*samples, sketch.weak, sketch.student)
        )
        return type(solver).__name__, *cells, 1e3 * seconds

    header = [
        "solver",
        "loop teacher",
        "loop student",
        "sketch teacher",
        "sketch student",
        "ms per run",
    ]
    print_table(header, map(compute_row, (MinNorm(), Averaging())))


if __name__ == "__main__":
    parts = {
        "speed": measure_speed,
        "scaling": measure_scaling,
        "accuracy": measure_accuracy,
        "loop": measure_loop,
    }
    for name in sys.argv[1:] or parts:
        parts[name]()
