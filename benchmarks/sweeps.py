"""A 20-job sweep of `data.m` against 20 separate commands, and one run on one and two processes.

`python -m benchmarks.sweeps [sweep|launchers|devices] [OVERRIDE ...]`. It needs the `encoders` and
`sweeps` extras, and $W2S_DATA with MNIST/raw. The features are cached before anything is timed.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.timing import measure_min_time, print_table

POOL_SIZES = range(500, 10_001, 500)
GRID = f"data.m={','.join(map(str, POOL_SIZES))}"


def time_command(directory: str, *overrides: str) -> float:
    """Return the wall time, in seconds, of one `w2s` process on MNIST."""
    data = ("data=mnist", f"data.root={Path(os.environ['W2S_DATA']).resolve()}")
    command = [str(Path(sys.executable).with_name("w2s")), *data, *overrides]
    return measure_min_time(
        lambda: subprocess.run(command, cwd=directory, check=True, stdout=subprocess.DEVNULL), 1
    )[0]


def benchmark_sweep(directory: str, *overrides: str) -> Iterator[tuple[object, ...]]:
    """Yield the seconds and their ratio for separate commands and for one sweep."""
    baseline = sum(time_command(directory, *overrides, f"data.m={m}") for m in POOL_SIZES)
    yield "20 commands", baseline, 1.0
    seconds = time_command(directory, "-m", *overrides, GRID)
    yield "-m", seconds, seconds / baseline


def benchmark_launchers(directory: str, *overrides: str) -> Iterator[tuple[object, ...]]:
    """Yield the seconds and their ratio for a sweep, its relaunch, and `launcher=local`."""
    sweep = ("-m", *overrides, GRID)
    baseline = time_command(directory, *sweep)
    yield "-m", baseline, 1.0
    seconds = time_command(directory, *sweep)
    yield "-m again, all finished", seconds, seconds / baseline
    seconds = time_command(directory, *sweep, "launcher=local", "hydra.sweep.dir=local")
    yield "-m launcher=local", seconds, seconds / baseline


def benchmark_devices(directory: str, *overrides: str) -> Iterator[tuple[object, ...]]:
    """Yield the seconds and their ratio for one and for two CPU processes."""
    baseline, seconds = (
        time_command(directory, *overrides, "trainer.accelerator=cpu", f"trainer.devices={count}")
        for count in (1, 2)
    )
    yield "trainer.devices=1", baseline, 1.0
    yield "trainer.devices=2", seconds, seconds / baseline


def main() -> None:
    """Print a table for each benchmark that the command line names, or for all."""
    benchmarks = {
        "sweep": benchmark_sweep,
        "launchers": benchmark_launchers,
        "devices": benchmark_devices,
    }
    overrides = [argument for argument in sys.argv[1:] if "=" in argument]
    for name in [name for name in benchmarks if name in sys.argv] or list(benchmarks):
        with tempfile.TemporaryDirectory() as directory:
            time_command(directory, *overrides, f"data.m={POOL_SIZES[-1]}")
            print_table((name, "seconds", "ratio"), benchmarks[name](directory, *overrides))


if __name__ == "__main__":
    main()
