"""Time and size of report pages, and the coverage of the intervals over seeds."""

import contextlib
import io
import itertools
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from benchmarks.timing import print_table
from w2s_torch import LinearProbe, weak_to_strong
from w2s_torch.evaluation import seeds
from w2s_torch.reporting import run_files, write_report
from w2s_torch.solvers import GradientDescent
from w2s_torch.sources.builtin import Digits
from w2s_torch.theory import BiLevel, SubsetEnsemble, simulate
from w2s_torch.utils.statistics import compute_t_interval


def measure_cpu_time[T](function: Callable[[], T]) -> tuple[float, T]:
    """Return the CPU seconds of one call of `function`, and its result."""
    start = time.process_time()
    value = function()
    return time.process_time() - start, value


def measure_page_costs(root: Path) -> Iterator[tuple[str, float, int]]:
    """Yield the name, CPU seconds and kB of a run's page, and of sweeps of copies of it."""
    result = weak_to_strong(Digits().load(), strong=LinearProbe(GradientDescent()))
    run = result.save(root / "run")
    seconds, _ = measure_cpu_time(lambda: run_files.write_page(run, result.summary))
    yield "One run, four figures", seconds, (run / run_files.PAGE).stat().st_size // 1000
    for line_count, size_count, seed_count in ((1, 5, 4), (5, 20, 10)):
        sweep = root / str(line_count)
        for line, m, seed in itertools.product(
            range(line_count), range(size_count), range(seed_count)
        ):
            (job := sweep / f"{line}-{m}-{seed}").mkdir(parents=True)
            config = {"line": str(line), "data": {"m": 100 * (m + 1)}, "seed": seed}
            (job / run_files.RESULT).write_text(
                json.dumps(result.summary.to_dict() | {"config": config})
            )
            (job / run_files.PREDICTIONS).hardlink_to(run / run_files.PREDICTIONS)
        with contextlib.redirect_stdout(io.StringIO()):
            seconds, page = measure_cpu_time(lambda sweep=sweep: write_report(sweep))
        yield (
            f"A sweep of {line_count * size_count * seed_count:,} jobs",
            seconds,
            page.stat().st_size // 1000,
        )


def measure_coverage() -> Iterator[tuple[int, str, str, str]]:
    """Yield the coverage in groups of k among 6,000 Gaussian trials, whose mean is the target."""
    ensemble = SubsetEnsemble(strong=BiLevel(p=2, q=0.6, r=0.6), weak=BiLevel(p=1.4, q=0.9, r=0.5))
    trials = simulate(ensemble, n=50, m=161, trials=6000)
    gains, gaps = trials.student - trials.weak, trials.arm("ceiling").accuracy - trials.weak
    gain, pgr, rng = gains.mean(), gains.mean() / gaps.mean(), np.random.default_rng(0)
    for k in (2, 3, 5):
        is_covered = []
        for group_gains, group_gaps in zip(gains.reshape(-1, k), gaps.reshape(-1, k), strict=True):
            draws = rng.integers(k, size=(1000, k))
            ratios = group_gains[draws].mean(1) / group_gaps[draws].mean(1)
            intervals = (
                (gain, compute_t_interval(group_gains)),
                (pgr, seeds.compute_fieller_interval(group_gains, group_gaps) or (-np.inf, np.inf)),
                (pgr, np.quantile(ratios, [0.025, 0.975])),
            )
            is_covered.append([low < expected < high for expected, (low, high) in intervals])
        yield k, *(f"{fraction:.1%}" for fraction in np.mean(is_covered, 0))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        print_table(["Page", "Seconds", "kB"], measure_page_costs(Path(directory)))
    print_table(
        ["Seeds", "Gain, t", "PGR, Fieller", "PGR, percentile bootstrap"], measure_coverage()
    )
