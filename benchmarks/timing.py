"""Timing and table output for the benchmarks."""

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from threadpoolctl import ThreadpoolController


def measure_min_time[T](
    function: Callable[[], T], repeats: int = 5, budget: float = 2.0
) -> tuple[float, T]:
    """Measure the minimum wall-clock time of repeated calls.

    Args:
        function: The function to time.
        repeats: The maximum number of calls.
        budget: Stop repeating once this many seconds have been spent.

    Returns:
        The minimum time in seconds, and the result of the last call.
    """
    times: list[float] = []
    while True:
        start = time.perf_counter()
        value = function()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
        if len(times) == repeats or sum(times) > budget:
            return min(times), value


def wait_for_idle_threads() -> None:
    """Sleep until the threads of the last BLAS or OpenMP call have stopped busy-waiting."""
    time.sleep(0.1)


def list_thread_limits() -> list[Callable[[], AbstractContextManager[object]]]:
    """List the thread limits that a scikit-learn baseline may be fastest under.

    NumPy and SciPy each bundle an OpenBLAS. Their idle threads busy-wait and compete for cores with
    each other and with OpenMP's, so the default can be many times slower than a limit.

    Returns:
        Factories of context managers: no limit, and one thread for SciPy's pool, for all pools but
        NumPy's, and for all pools.
    """
    controller = ThreadpoolController()
    paths = [pool["filepath"] for pool in controller.info()]
    selections = [
        [path for path in paths if "scipy.libs" in path],
        [path for path in paths if "numpy.libs" not in path],
        paths,
    ]
    limits = (partial(controller.select(filepath=part).limit, limits=1) for part in selections)
    return [nullcontext, *limits]


def find_best_thread_limits(
    short_run: Callable[[], object],
) -> Callable[[], AbstractContextManager[object]]:
    """Return the item of `list_thread_limits` under which the baseline's `short_run` is fastest."""

    def measure_seconds(limits: Callable[[], AbstractContextManager[object]]) -> float:
        wait_for_idle_threads()
        with limits():
            return measure_min_time(short_run, repeats=2, budget=0.2)[0]

    return min(list_thread_limits(), key=measure_seconds)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, flushing each row as it is produced.

    Args:
        header: The column titles.
        rows: The cells of each row. Floats are printed with three significant digits.
    """
    print("| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|", flush=True)
    for row in rows:
        cells = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row)
        print("| " + " | ".join(cells) + " |", flush=True)
    print()
