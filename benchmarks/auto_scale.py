"""The time and memory of `Auto`: `python -m benchmarks.auto_scale [speed|classes|rows]`.

`speed` needs what `benchmarks.students` does. `rows` writes a 3 GB file, and deletes it.
"""

import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV

from benchmarks.students import Trial
from benchmarks.suite import TASKS
from benchmarks.timing import find_best_thread_limits, measure_min_time, print_table
from w2s_torch import Auto, W2SData
from w2s_torch.data.rows import iter_slices

FEATURE_COUNT = 768


def benchmark_speed() -> Iterator[list[object]]:
    """Time `fit_student`, which includes the teacher's refits and the `none` student."""
    for task in (TASKS[5], TASKS[4], TASKS[8], replace(TASKS[8], n=1000)):
        trial = Trial(task.load(0))
        x, y = (
            trial.data.pool.strong[:].numpy(),
            trial.inputs.teacher_predictions.class_indices.cpu().numpy(),
        )
        auto_seconds = measure_min_time(partial(trial.fit_student, Auto()), budget=1.5)[0]
        with warnings.catch_warnings(action="ignore"):  # its default of 100 iterations is too few
            fit = partial(LogisticRegressionCV().fit, x, y)
            with find_best_thread_limits(partial(LogisticRegression().fit, x, y))():
                best_thread_seconds = measure_min_time(fit, budget=1.5)[0]
            default_seconds = measure_min_time(fit, budget=1.5)[0]
        yield [
            task.name,
            f"{x.shape[0]:,} × {x.shape[1]}",
            auto_seconds,
            default_seconds / auto_seconds,
            best_thread_seconds / auto_seconds,
        ]


def make_clusters(directory: Path, row_count: int, class_count: int) -> W2SData:
    """Write Gaussian classes to a memory-mapped file. The teacher sees the first 48 columns."""
    generator = np.random.default_rng(0)
    n, n_test = 20 * class_count, 5000
    label = generator.integers(class_count, size=row_count + n + n_test)
    means = 0.3 * generator.standard_normal((class_count, FEATURE_COUNT), dtype=np.float32)
    path = directory / "strong.npy"
    file = np.lib.format.open_memmap(path, "w+", np.float32, (len(label), FEATURE_COUNT))
    noise = generator.standard_normal((40_000, FEATURE_COUNT), dtype=np.float32)
    for batch in iter_slices(len(label), 10_000):
        # Summing two stored noise rows is faster than drawing a new one.
        first, second = generator.integers(len(noise), size=(2, batch.stop - batch.start))
        file[batch] = means[label[batch]] + (noise[first] + noise[second]) * np.float32(0.5**0.5)
    weak, strong = np.array(file[:, :48]), np.load(path, mmap_mode="r")
    return W2SData.from_arrays(weak=weak, strong=strong, label=label, n=n, n_test=n_test)


def benchmark_scale(row_count: int, class_count: int) -> Iterator[list[object]]:
    """Measure the time of `Auto`, and the peak memory of the process without mapped files."""
    with tempfile.TemporaryDirectory() as directory:
        trial = Trial(make_clusters(Path(directory), row_count, class_count))
        peak, finished = [0], threading.Event()

        def poll_memory() -> None:
            while not finished.wait(0.02):
                used = psutil.Process().memory_info()
                peak[0] = max(peak[0], used.rss - used.shared)

        threading.Thread(target=poll_memory, daemon=True).start()
        start = time.perf_counter()
        student = trial.fit_student(Auto())
        seconds = time.perf_counter() - start
        finished.set()
        teacher = trial.score_teacher()
        yield [
            f"{row_count:,} × {FEATURE_COUNT}",
            class_count,
            seconds,
            peak[0] / 1e9,
            teacher,
            trial.score_learner(student),
        ]


if __name__ == "__main__":
    parts = sys.argv[1:] or ["speed", "classes", "rows"]
    if "speed" in parts:
        print_table(
            ["task", "pool", "auto, s", "× as installed", "× best threads"], benchmark_speed()
        )
    for part, size in {"classes": (50_000, 100), "rows": (1_000_000, 10)}.items():
        if part in parts:
            print_table(
                ["pool", "classes", "s", "peak GB", "teacher", "student"], benchmark_scale(*size)
            )
