"""Whole fits of `FineTune(Pretrained(...))` against Hugging Face's `Trainer` and a plain loop.

`python -m benchmarks.finetuning [text|images|quality|gpu ...] [--steps N] [--only TEXT]`. It
requires the `encoders` extra, peft and accelerate. `gpu` builds random models and texts. The other
modes download models, and read sciq/train.json.gz, sst2/{train,dev}.tsv and MNIST/raw in $W2S_DATA.
"""

import argparse
import gc
import gzip
import json
import multiprocessing
import os
import string
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple
lazy import resource

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits
from torch.optim.optimizer import register_optimizer_step_post_hook
lazy import transformers

from benchmarks.finetuning_baselines import Job, fit_finetune, fit_image_loop, fit_trainer
from benchmarks.timing import print_table
from w2s_torch import FineTune, LinearProbe
from w2s_torch.encoders import Texts, make_encoder
from w2s_torch.encoders.weights import locate_model
from w2s_torch.learners import LoRA, Pretrained
from w2s_torch.solvers import Logistic
from w2s_torch.sources.builtin import Mnist

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DISTILGPT2 = "distilbert/distilgpt2"
RESNET = "timm/resnet18.a1_in1k"
BATCH_SIZES = {"short": 32, "long": 8}
LOG_NORMAL_LENGTHS = {"short": (21, 0.27), "long": (82, 0.8)}  # SciQ's median and log deviation
QWEN2_SIZES = {
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
}
TINY_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
WORDS = ["".join(letters) for letters in product(string.ascii_lowercase, repeat=3)]
TEXT_COLUMNS = [
    *("Job", "Updates", "FineTune, s", "Trainer, s", "Gain", "Gain after update 1"),
    *("group_by_length, s", "Gain"),
    *("FineTune, MB", "Trainer, MB", "group_by_length, MB"),
]


class Measurement(NamedTuple):
    """The time of a fit and of its updates after the first, its peak memory, and its result."""

    seconds: float
    later_update_seconds: float
    megabytes: int
    result: Any


def _time_fit(fit: Callable[[], Any], read_clock: Callable[[], float]) -> Measurement:
    update_times: list[float] = []
    with register_optimizer_step_post_hook(lambda *_: update_times.append(read_clock())):
        start, result = read_clock(), fit()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return Measurement(read_clock() - start, update_times[-1] - update_times[0], 0, result)


def _run_on_cpu(fit: Callable[[], Any]) -> Measurement:
    torch.set_num_threads(1)
    initial_bytes = psutil.Process().memory_info().rss
    measurement = _time_fit(fit, time.process_time)
    peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # Linux counts KiB
    return measurement._replace(megabytes=round((peak_bytes - initial_bytes) / 1e6))


def measure_fit(fit: Callable[[], Any], device: str) -> Measurement:
    """Measure CPU time and added RSS in a forked process, or wall-clock time and GPU memory.

    The cache starts empty, so tokenizing the rows and hashing the model are timed.
    """
    with tempfile.TemporaryDirectory() as os.environ["W2S_CACHE"]:
        gc.collect()
        if device == "cpu":
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                return pool.submit(_run_on_cpu, fit).result()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        measurement = _time_fit(fit, time.perf_counter)
        return measurement._replace(megabytes=round(torch.cuda.max_memory_reserved() / 1e6))


def save_random_model(directory: Path, model_type: str, **sizes: int) -> str:
    """Save random weights, and a tokenizer for which each of `WORDS` is one token."""
    pieces = dict.fromkeys("Ġ" + word[:length] for length in (1, 2, 3) for word in WORDS)
    symbols = ["<|endoftext|>", "Ġ", *string.ascii_lowercase, *pieces]
    vocabulary = {symbol: index for index, symbol in enumerate(symbols)}
    tokenizer_class: Any = (
        transformers.Qwen2Tokenizer if model_type == "qwen2" else transformers.GPT2Tokenizer
    )
    merges = [(piece[:-1], piece[-1]) for piece in pieces]
    tokenizer_class(vocabulary, merges, pad_token=symbols[0]).save_pretrained(directory)
    config = transformers.AutoConfig.for_model(model_type, **sizes)
    transformers.AutoModel.from_config(config).save_pretrained(directory)
    return str(directory)


def create_random_texts(length: str, row_count: int) -> tuple[list[str], NDArray]:
    """Return texts with Zipf-distributed words and SciQ's lengths, and random binary labels."""
    generator, (median, deviation) = np.random.default_rng(0), LOG_NORMAL_LENGTHS[length]
    lengths = np.ceil(generator.lognormal(np.log(median), deviation, row_count)).astype(int)
    frequencies = 1 / np.arange(1, len(WORDS) + 1)
    words = generator.choice(WORDS, lengths.sum(), p=frequencies / frequencies.sum())
    texts = [" " + " ".join(row) for row in np.split(words, lengths.cumsum()[:-1])]
    return texts, generator.permutation(row_count) % 2


def read_sciq(length: str, row_count: int) -> tuple[list[str], NDArray]:
    """Return questions with a correct or a wrong answer. A long row has its passage too."""
    with gzip.open(Path(os.environ["W2S_DATA"], "sciq", "train.json.gz")) as file:
        records = json.load(file)[:row_count]
    labels = np.arange(row_count) % 2
    texts = [
        (f"{record['support']} " if length == "long" else "")
        + f"Q: {record['question']} A: {record['correct_answer' if label else 'distractor1']}"
        for record, label in zip(records, labels, strict=True)
    ]
    return texts, labels


def warm_up(device: str) -> None:
    """Fit tiny models, so that no timed fit imports a module or initializes the device."""
    for model_type in ("gpt2", "bert"):
        with tempfile.TemporaryDirectory() as directory:
            model = save_random_model(Path(directory), model_type, **TINY_SIZES)
            job = Job(model, model_type == "gpt2", *create_random_texts("short", 4), 2, device)
            fit_trainer(job, fit_finetune(job))


def compare_text_fits(jobs: dict[str, Job]) -> Iterator[list[Any]]:
    """Yield a row of `TEXT_COLUMNS` for each job, and then the geometric means."""
    gains = []
    for title, job in jobs.items():
        own = measure_fit(partial(fit_finetune, job), job.device)
        padded = measure_fit(partial(fit_trainer, job, own.result), job.device)
        grouped = measure_fit(partial(fit_trainer, job, None), job.device)
        gain, grouped_gain = padded.seconds / own.seconds, grouped.seconds / own.seconds
        later_gain = padded.later_update_seconds / own.later_update_seconds
        gains.append((gain, later_gain, grouped_gain))
        times = [own.seconds, padded.seconds, gain, later_gain, grouped.seconds, grouped_gain]
        yield [title, len(own.result), *times, own.megabytes, padded.megabytes, grouped.megabytes]
    gain, later_gain, grouped_gain = map(geometric_mean, zip(*gains, strict=True))
    yield ["Geometric mean", "", "", "", gain, later_gain, "", grouped_gain, "", "", ""]


def format_title(model: str, uses_lora: bool, length: str) -> str:
    """Return the table label of a text job."""
    return f"{model.rpartition('/')[2]}, {'LoRA' if uses_lora else 'all weights'}, {length} rows"


def benchmark_text(step_count: int | None, only: str) -> None:
    """Print the CPU table for text."""
    warm_up("cpu")
    jobs = {}
    for name, uses_lora, length in product((MINILM, DISTILGPT2), (False, True), BATCH_SIZES):
        if only in (title := format_title(name, uses_lora, length)):
            rows = read_sciq(length, (step_count or 32) * BATCH_SIZES[length])
            directory = str(locate_model(Pretrained(name).to_view()))
            jobs[title] = Job(directory, uses_lora, *rows, BATCH_SIZES[length])
    print_table(TEXT_COLUMNS, compare_text_fits(jobs))


def benchmark_gpu(step_count: int | None, only: str) -> None:
    """Print the GPU table: GPT-2, and Qwen2-0.5B with LoRA, in bfloat16."""
    if not torch.cuda.is_available():
        print("Skipping gpu: there is no CUDA device.\n")
        return
    warm_up("cuda")
    jobs = {}
    with tempfile.TemporaryDirectory() as root:
        for name, uses_lora, sizes in (("gpt2", False, {}), ("qwen2", True, QWEN2_SIZES)):
            directory = save_random_model(Path(root, name), name, **sizes)
            for length in BATCH_SIZES:
                if only in (title := format_title(name, uses_lora, length)):
                    rows = create_random_texts(length, 32 * (step_count or 300))
                    jobs[title] = Job(directory, uses_lora, *rows, 32, "cuda")
        print_table(TEXT_COLUMNS, compare_text_fits(jobs))


def benchmark_images(step_count: int | None, only: str) -> None:
    """Print the CPU table for ResNet-18 on MNIST."""
    raw, row_count = Mnist(root=os.environ["W2S_DATA"]).read(), 32 * (step_count or 32)
    images = np.stack([raw.inputs.open_image(row) for row in range(row_count)])
    job = Job(RESNET, False, images, raw.arrays["label"][:row_count].astype(np.int64), 32)
    small_job = replace(job, inputs=images[:2], labels=np.arange(2))
    fit_image_loop(small_job, fit_finetune(small_job))
    own = measure_fit(partial(fit_finetune, job), "cpu")
    plain = measure_fit(partial(fit_image_loop, job, own.result), "cpu")
    times = [own.seconds, plain.seconds, plain.seconds / own.seconds]
    print_table(
        [
            "Job",
            "Updates",
            "FineTune, s",
            "Plain loop, s",
            "Gain",
            "FineTune, MB",
            "Plain loop, MB",
        ],
        [["ResNet-18, all weights", len(own.result), *times, own.megabytes, plain.megabytes]],
    )


def read_sst2(split: str) -> tuple[NDArray, NDArray]:
    """Return the sentences and the labels of an SST-2 split."""
    lines = Path(os.environ["W2S_DATA"], "sst2", f"{split}.tsv").read_text("utf-8").splitlines()
    texts, labels = np.array([line.split("\t") for line in lines], dtype=object).T
    return texts, labels.astype(int)


def measure_accuracies(only: str) -> Iterator[list[Any]]:
    """Yield the accuracy of default fits on 2,000 true labels, and of the frozen model's probe."""
    (texts, labels), (test_texts, test_labels) = read_sst2("train"), read_sst2("dev")
    indices = np.random.default_rng(0).permutation(len(texts))[:2000]
    x, y, test_x = Texts(list(texts[indices])), labels[indices], Texts(list(test_texts))
    for name in (MINILM, DISTILGPT2):
        for lora in (None, LoRA()):
            if only in (title := format_title(name, lora is not None, "SST-2")):
                encoder = make_encoder({"name": name}, "text")
                probe = LinearProbe(Logistic()).fit(encoder(x)[:], y)
                learner = FineTune(Pretrained(name, lora)).fit(x, y)
                predictions = learner.predict(test_x), probe.predict(encoder(test_x)[:])
                yield [
                    title,
                    *(float(np.mean(np.array(p.tolist()) == test_labels)) for p in predictions),
                ]


def benchmark_quality(step_count: int | None, only: str) -> None:
    """Print the accuracy table. It uses the default solver, whatever `step_count` is."""
    with tempfile.TemporaryDirectory() as os.environ["W2S_CACHE"]:
        print_table(["Job", "FineTune", "Frozen probe"], measure_accuracies(only))


MODES = {
    "text": benchmark_text,
    "images": benchmark_images,
    "quality": benchmark_quality,
    "gpu": benchmark_gpu,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modes", nargs="*", choices=MODES, help="the default is all")
    parser.add_argument("--steps", type=int, help="the updates in each timed fit")
    parser.add_argument("--only", default="", help="run the text jobs whose title contains this")
    options = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    warnings.filterwarnings("ignore", "fan_in_fan_out|.*multi-threaded")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for mode in options.modes or MODES:
        with threadpool_limits(1 if mode in ("text", "images") else None):
            MODES[mode](options.steps, options.only)
