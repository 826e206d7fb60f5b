"""Kill a run and a sweep at random times, check the outputs after each kill, and print the count.

Each killed process is a fork of this process, so it starts with its imports done.
"""

import multiprocessing
import random
import sys
import time
from pathlib import Path

import torch
from threadpoolctl import threadpool_limits

from tests.sweeps.helpers import read_run_outputs, skip_html_rendering
from w2s_torch.cli.run import main
from w2s_torch.sweeps import fit_cache


def run_command(*arguments):
    sys.argv[1:] = arguments
    with skip_html_rendering():
        main()


def read_finished_jobs(directory):
    return {
        path.parent.relative_to(directory): read_run_outputs(path.parent)
        for path in directory.rglob("result.json")
    }


def kill_repeatedly(name, key, arguments, generator):
    complete, directory = Path(f"{name}-complete"), Path(name)
    start = time.perf_counter()
    run_command(f"{key}={complete}", *arguments)
    seconds = time.perf_counter() - start
    expected, previous, kill_count = read_finished_jobs(complete), {}, 0
    assert expected, "the uninterrupted command wrote no result"
    for attempt in range(5):
        process = multiprocessing.get_context("fork").Process(
            target=run_command, args=(f"{key}={directory}", *arguments)
        )
        process.start()
        process.join(seconds * generator.uniform(0.15, 0.5 + attempt / 10))
        process.kill()
        process.join()
        assert process.exitcode in (0, -9)
        kill_count += process.exitcode == -9
        current = read_finished_jobs(directory)
        assert all(current[job] == expected[job] for job in current), (
            "a wrong result looks complete"
        )
        assert name == "run" or previous.keys() <= current.keys(), "a finished result is lost"
        previous = current
    run_command(f"{key}={directory}", *arguments)
    assert read_finished_jobs(directory) == expected
    return kill_count


if __name__ == "__main__":
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    threadpool_limits(1)
    fit_cache.MIN_CHECKPOINT_INTERVAL, fit_cache._WORK_PER_WRITE = 0, 0
    overrides, generator = sys.argv[1:], random.Random(0)
    run_command("hydra.sweep.dir=first", *overrides, "-m")  # for the imports
    kill_count = kill_repeatedly("run", "hydra.run.dir", overrides, generator)
    sweep_arguments = [*overrides, "data.m=99,101", "-m"]
    kill_count += kill_repeatedly("sweep", "hydra.sweep.dir", sweep_arguments, generator)
    print(kill_count)
