"""The same fits on a machine's CPU and on its GPU: `python -m benchmarks.gpu`.

The rows start in main memory, so that moving them is timed too. `--run cpu` or `--run cuda` times
only the largest default run, and `--profile` adds its slowest functions and kernels.
"""

import argparse
import cProfile
import pstats
import tempfile
import time
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from benchmarks.timing import measure_min_time, print_table
from w2s_torch import FineTune, LinearProbe, NTKHead, W2SData, weak_to_strong
from w2s_torch.learners import CNN
from w2s_torch.solvers import GradientDescent, Logistic, Ridge

TEST_ROW_COUNT = 2000
FITS = [
    ("Ridge, leave-one-out", LinearProbe(Ridge()), 500, (256,)),
    ("Ridge, leave-one-out", LinearProbe(Ridge()), 100_000, (1024,)),
    ("Ridge, leave-one-out", LinearProbe(Ridge()), 4000, (8192,)),
    ("Logistic, cross-validated", LinearProbe(Logistic()), 500, (256,)),
    ("Logistic, cross-validated", LinearProbe(Logistic()), 100_000, (1024,)),
    ("NTKHead, small CNN", NTKHead(CNN(), Ridge()), 1000, (1, 28, 28)),
    (
        "FineTune, small CNN",
        FineTune(CNN(), GradientDescent(optimizer="adam", epochs=2)),
        10_000,
        (1, 28, 28),
    ),
]
CLEAN_ROWS_PER_CLASS = 20
RUNS = [(2000, 256, 10), (50_000, 768, 10), (200_000, 1024, 100)]
"""The pool rows, features and classes of each default run."""


def draw_clusters(
    row_count: int, shape: tuple[int, ...], class_count: int = 10
) -> tuple[torch.Tensor, torch.Tensor]:
    """Draw `row_count` inputs of the given `shape` from overlapping Gaussian classes."""
    torch.manual_seed(0)
    labels = torch.randint(class_count, (row_count,))
    means = 4 * torch.randn(class_count, *shape) / np.prod(shape) ** 0.5
    return means[labels] + torch.randn(row_count, *shape), labels


def build_run_data(row_count: int, feature_count: int, class_count: int) -> W2SData:
    """Draw a pool of `row_count` rows, whose weak view is every fourth feature."""
    n = CLEAN_ROWS_PER_CLASS * class_count
    x, y = draw_clusters(row_count + n + TEST_ROW_COUNT, (feature_count,), class_count)
    return W2SData.from_arrays(weak=x[:, ::4], strong=x, label=y, n=n, n_test=TEST_ROW_COUNT)


def compare_devices(
    name: str, row_count: int, shape: tuple[int, ...], fit, test_inputs: torch.Tensor
) -> list[object]:
    """Time `fit` on each device, and compare the two fits' scores on `test_inputs`."""
    (cpu_seconds, cpu_model), (gpu_seconds, gpu_model) = (
        measure_min_time(partial(fit, accelerator=accelerator, devices=1), 3, 6.0)
        for accelerator in ("cpu", "cuda")
    )
    cpu_scores, gpu_scores = cpu_model(test_inputs), gpu_model(test_inputs)
    difference = float((cpu_scores - gpu_scores).norm() / cpu_scores.norm())
    size = " × ".join(f"{length:,}" for length in (row_count, *shape))
    return [name, size, cpu_seconds, gpu_seconds, cpu_seconds / gpu_seconds, f"{difference:.0e}"]


def iter_table_rows() -> Iterator[list[object]]:
    """Yield a table row for each of `FITS` and `RUNS`."""
    for name, learner, row_count, shape in FITS:
        x, y = draw_clusters(row_count + TEST_ROW_COUNT, shape)

        def fit_learner(learner=learner, x=x[:row_count], y=y[:row_count], **trainer):
            return learner.clone().fit(x, y, **trainer)

        yield compare_devices(name, row_count, shape, fit_learner, x[row_count:])
    for row_count, feature_count, class_count in RUNS:
        data = build_run_data(row_count, feature_count, class_count)

        def fit_student(data=data, **trainer):
            return weak_to_strong(data, **trainer).student

        name = f"weak_to_strong, {class_count} classes"
        yield compare_devices(name, row_count, (feature_count,), fit_student, data.test.strong[:])


def time_largest_run(accelerator: str, has_profile: bool) -> None:
    """Print the seconds of the last of `RUNS`, by phase, after a small run as a warm-up."""
    weak_to_strong(build_run_data(500, 32, 3), accelerator=accelerator)
    seconds, data = measure_min_time(partial(build_run_data, *RUNS[-1]), 1)
    print(f"Drawing, validating and splitting the rows, on the CPU: {seconds:.2f} s")
    run = partial(weak_to_strong, data, accelerator=accelerator)
    for _ in range(1 if accelerator == "cpu" else 3):
        seconds, result = measure_min_time(run, 1)
        phases = {name: round(value, 2) for name, value in result.summary.timings.items()}
        print(f"weak_to_strong on {accelerator}: {seconds:.2f} s {phases}", flush=True)
    print(f"Accuracy: {result.accuracy}")
    with tempfile.TemporaryDirectory() as output_directory:
        start = time.perf_counter()
        result.save(output_directory)
        print(f"Label review and output files: {time.perf_counter() - start:.2f} s", flush=True)
    if has_profile:
        with cProfile.Profile() as functions:
            run()
        pstats.Stats(functions).sort_stats("cumulative").print_stats("w2s_torch/", 70)
        pstats.Stats(functions).sort_stats("tottime").print_stats(25)
    if has_profile and accelerator != "cpu":
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as kernels:
            run()
        print(kernels.key_averages().table(sort_by="self_device_time_total", row_limit=20))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", choices=("cpu", "cuda"))
    parser.add_argument("--profile", action="store_true")
    arguments = parser.parse_args()
    if arguments.profile and not arguments.run:
        parser.error("--profile requires --run")
    if arguments.run:
        time_largest_run(arguments.run, arguments.profile)
    elif torch.cuda.is_available():
        print_table(
            ["Fit", "Rows", "CPU, s", "GPU, s", "Speedup", "Score difference"], iter_table_rows()
        )
    else:
        print("Skipping: there is no CUDA device.\n")
