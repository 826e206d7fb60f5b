"""CPU time and peak memory of the learners and commands, on small inputs and at extreme shapes.

`python -m benchmarks.scale [PATTERN ...]` runs the cases whose name, such as
"LinearProbe(Ridge()) on 50x384x2", matches one of the regular expressions. Each case runs in a new
process that has already imported torch and Lightning. Set OMP_NUM_THREADS=1, so that the CPU time
includes no busy-waiting.
"""

import multiprocessing
import os
import re
import resource
import shlex
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from importlib.metadata import entry_points
from pathlib import Path

import numpy as np

from benchmarks.timing import print_table
from w2s_torch import FineTune, InputError, LinearProbe, NTKHead
from w2s_torch.learners import MLP
from w2s_torch.solvers import Averaging, GradientDescent, Logistic, MinNorm, Ridge

# rows, features, classes
SHAPES = [(50, 384, 2), (10_000, 4_096, 10), (20_000, 256, 1_000), (1_000_000, 64, 2)]
ONE_EPOCH = GradientDescent(epochs=1)
LEARNERS = {
    "LinearProbe(MinNorm())": lambda: LinearProbe(MinNorm()),
    "LinearProbe(Averaging())": lambda: LinearProbe(Averaging()),
    "LinearProbe(Ridge())": lambda: LinearProbe(Ridge()),
    "LinearProbe(Logistic(1.0))": lambda: LinearProbe(Logistic(1.0)),
    "LinearProbe(Logistic())": lambda: LinearProbe(Logistic()),
    "LinearProbe, one epoch": lambda: LinearProbe(ONE_EPOCH),
    "NTKHead(MLP(128), Ridge(1.0))": lambda: NTKHead(MLP(128), Ridge(1.0)),
    "NTKHead(MLP(128)), one epoch": lambda: NTKHead(MLP(128), ONE_EPOCH),
    "FineTune(MLP(128)), one epoch": lambda: FineTune(MLP(128), ONE_EPOCH),
}
COMMANDS = {
    "w2s": "data=file data.path={0} hydra.run.dir=runs/{0}",
    "w2s-predict": "model=runs/{0} input={0} output={0}.parquet",  # needs the case of w2s
}


def write_dataset(directory: Path, row_count: int, width: int, class_count: int) -> None:
    """Write Gaussian classes with random means, and feature variances that decay as 1/rank."""
    rng = np.random.default_rng(0)
    label = rng.permutation(row_count) % class_count
    x = rng.standard_normal((row_count, width), np.float32)
    x += (3 / width**0.5 * rng.standard_normal((class_count, width), np.float32))[label]
    x *= np.arange(1, width + 1, dtype=np.float32) ** -0.5
    directory.mkdir()
    for name, values in {"strong": x, "weak": x[:, : width // 4], "label": label}.items():
        np.save(directory / f"{name}.npy", values)


def measure_case(name: str, dataset: Path) -> str:
    """Run the learner or command `name` in this process, and format its time and peak memory."""
    os.chdir(dataset.parent)
    start = time.process_time()
    if name in LEARNERS:
        x, y = (np.load(dataset / f"{column}.npy") for column in ("strong", "label"))
        start = time.process_time()
        try:
            LEARNERS[name]().fit(x, y).predict(x[:1000])
        except InputError:
            return "refused"
    else:
        sys.argv = [name, *shlex.split(COMMANDS[name].format(dataset.name))]
        with redirect_stdout(sys.stderr):
            entry_points(group="console_scripts")[name].load()()
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return f"{time.process_time() - start:.2f} s, {peak_bytes / 1e9:.1f} GB"


def iter_table_rows(datasets: list[Path], pattern: str) -> Iterator[list[str]]:
    """Yield a row for each learner or command that matches, with a cell for each dataset."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["w2s_torch.learners.probe", "w2s_torch.loop.run"])
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as executor:
        for name in (*LEARNERS, *COMMANDS):
            cells = [
                executor.submit(measure_case, name, dataset).result()
                if re.search(pattern, f"{name} on {dataset.name}")
                else ""
                for dataset in datasets
            ]
            if any(cells):
                yield [f"`{name}`", *cells]


def main(patterns: list[str]) -> None:
    """Print the table of the cases that match one of `patterns`, or of all cases."""
    with tempfile.TemporaryDirectory() as directory:
        datasets = [Path(directory, "x".join(map(str, shape))) for shape in SHAPES]
        for dataset, shape in zip(datasets, SHAPES, strict=True):
            write_dataset(dataset, *shape)
        titles = ["rows x features x classes", *(dataset.name for dataset in datasets)]
        print_table(titles, iter_table_rows(datasets, "|".join(patterns)))


if __name__ == "__main__":
    main(sys.argv[1:])
