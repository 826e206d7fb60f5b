"""CPU time and memory of each feature, by command and from Python, at two sizes a factor 10 apart.

`python -m benchmarks.features [NAME ...]`, on Linux. The inputs are synthetic and the models are
tiny, so the figures show the library's own overhead. Each measurement runs on one thread, with an
empty feature cache, in a fork of a process that has done the imports.
"""

import importlib
import itertools
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import chdir, redirect_stderr, redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import psutil
import torch
import transformers
from threadpoolctl import threadpool_limits
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel

from benchmarks.timing import print_table
from w2s_torch import Auto, FineTune, LinearProbe, NTKHead, load_student, weak_to_strong
from w2s_torch.estimators import WeakToStrongClassifier
from w2s_torch.experiments.real_theory import compare_ridge_forecast
from w2s_torch.learners import LoRA, Pretrained
from w2s_torch.loop import KernelAuto, Relabel, cross_validate_student
from w2s_torch.reporting import write_report
from w2s_torch.solvers import GradientDescent, Logistic, Ridge
from w2s_torch.sources.choices import MultipleChoice, Preference
from w2s_torch.sources.file import EmbeddingsFile
from w2s_torch.sources.sciq import SciQ
from w2s_torch.sources.text import TextFile
from w2s_torch.theory import rank_teachers

WORDS = [f"w{index}" for index in range(200)]
FEATURE_COUNT, CLASS_COUNT = 64, 4


class Case(NamedTuple):
    """A command line and the Python that does the same work. Either may be None."""

    command: str | None
    python: Callable[[], object] | None


def save_models() -> None:
    """Write the one-block text models `bert` and `gpt2`, of width 16, to the working directory."""
    tokenizer = Tokenizer(WordLevel({word: i for i, word in enumerate(["?", *WORDS])}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 32, "vocab_size": len(WORDS) + 1}
    torch.manual_seed(0)
    for name in ("bert", "gpt2"):
        config = transformers.AutoConfig.for_model(name, **sizes, bos_token_id=0, eos_token_id=0)
        transformers.AutoModel.from_config(config).save_pretrained(name)
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizer, model_max_length=64
        ).save_pretrained(name)


def write_texts(row_count: int) -> pd.DataFrame:
    """Write `texts.jsonl`, which has the columns of every text task, and return its table."""
    rng = np.random.default_rng(0)
    label = rng.integers(2, size=row_count)

    def draw_texts(classes: Any) -> list[str]:
        indices = rng.integers(150, size=(row_count, 8)) + 50 * np.reshape(classes, (-1, 1))
        return list(map(" ".join, np.array(WORDS)[indices]))

    table = pd.DataFrame({"text": draw_texts(label), "label": label, "prompt": draw_texts(0)})
    table["chosen"], table["rejected"] = draw_texts(1), draw_texts(0)
    table["choices"] = list(zip(*(draw_texts(label == index) for index in range(4)), strict=True))
    table.to_json("texts.jsonl", orient="records", lines=True)
    return table


def make_arrays(row_count: int) -> dict[str, Any]:
    """Return Gaussian `strong` features, a noisy `weak` view of them, and `label`."""
    rng = np.random.default_rng(0)
    label = rng.integers(CLASS_COUNT, size=row_count)
    strong = 2 * np.eye(CLASS_COUNT, FEATURE_COUNT)[label]
    strong = (strong + rng.normal(size=strong.shape)).astype(np.float32)
    weak = strong[:, :8] + rng.normal(size=(row_count, 8)).astype(np.float32)
    return {"strong": strong, "weak": weak, "label": label}


def make_votes(label: np.ndarray, source_count: int) -> np.ndarray:
    """Return [rows, sources] votes, of which 70% are abstentions."""
    rng, shape = np.random.default_rng(1), (len(label), source_count)
    votes = np.where(rng.random(shape) < 0.5, label[:, None], rng.integers(CLASS_COUNT, size=shape))
    return np.where(rng.random(shape) < 0.3, votes, np.nan)


def write_arrays(row_count: int) -> tuple[str, EmbeddingsFile]:
    """Write `arrays.npz`, and return its overrides and its source."""
    np.savez("arrays.npz", **make_arrays(row_count))
    return "data=file data.path=arrays.npz data.n=200", EmbeddingsFile(path="arrays.npz", n=200)


def make_run(overrides: str, source: Any, strong: Any = None, **options: Any) -> Case:
    """Return a run that loads `source` and saves its result."""

    def run_in_python() -> None:
        data = source.load(strong=strong and strong.needs)
        weak_to_strong(data, strong=strong, **options).save("run")

    return Case(f"w2s {overrides} hydra.run.dir=run", run_in_python)


def prepare_pretrained(overrides: str, row_count: int, method: Any = None) -> Case:
    """Return a run of a finetuned or a linearized GPT-2, as `overrides` names it."""
    write_texts(row_count)
    model = Pretrained(Path("../gpt2").resolve(), lora=LoRA() if "lora" in overrides else None)
    if "ntk" in overrides:
        strong: Any = NTKHead(model, Ridge())
    else:
        solver = GradientDescent(
            optimizer="adamw", epochs=1, batch_size=32, warmup=0.1, gradient_clip_norm=1.0
        )
        strong, overrides = FineTune(model, solver), f"{overrides} strong.solver.epochs=1"
    data = f"data=text data.path=texts.jsonl data.strong.name={model.name} arms=[weak,student]"
    source = TextFile(path="texts.jsonl", strong=str(model.name))
    return make_run(f"{data} {overrides}", source, strong, method=method, arms=["weak", "student"])


def prepare_text_task(overrides: str, source_type: Any, row_count: int, **settings: Any) -> Case:
    """Return a default run on the frozen BERT."""
    write_texts(row_count)
    source = source_type(path="texts.jsonl", strong="../bert", **settings)
    return make_run(f"{overrides} data.path=texts.jsonl data.strong.name=../bert", source)


def prepare_sciq(row_count: int) -> Case:
    """Return a default run on synthetic files in SciQ's format."""
    names = {"prompt": "question", "chosen": "correct_answer", "text": "support"}
    table = write_texts(row_count).rename(columns=names)
    table = table.assign(**{f"distractor{index}": table["rejected"] for index in (1, 2, 3)})
    table[row_count // 10 :].to_json("train.json", orient="records")
    table[: row_count // 10].to_json("test.json", orient="records")
    overrides = f"data=sciq data.root=. data.n={row_count // 10} data.strong.name=../bert"
    return make_run(overrides, SciQ(root=".", n=row_count // 10, strong="../bert"))


def prepare_ladder(job_count: int) -> Case:
    """Return a ladder of ridge probes on two models, with three jobs for each seed."""
    write_texts(500)
    seeds, probe = range(job_count // 3), LinearProbe(Ridge())
    pairs = itertools.combinations_with_replacement(["../bert", "../gpt2"], 2)

    def run_in_python() -> None:
        for index, ((weak, strong), seed) in enumerate(itertools.product(pairs, seeds)):
            data = TextFile(path="texts.jsonl", weak=weak, strong=strong, seed=seed).load()
            arms = ["weak", "student", "ceiling"]
            result = weak_to_strong(data, probe, probe, arms=arms, ceiling_split="clean")
            models = {"weak": {"name": weak}, "strong": {"name": strong}}
            result.summary.config = {"seed": seed, "data": models}
            result.save(f"run/{index}")
        write_report("run")

    return Case(
        "w2s experiment=burns data=text data.path=texts.jsonl study.models=[../bert,../gpt2] "
        f"strong=ridge seed={','.join(map(str, seeds))} hydra.run.dir=run",
        run_in_python,
    )


def prepare_review(row_count: int) -> Case:
    """Return a run of a ridge student, whose files include the label review."""
    overrides, source = write_arrays(row_count)
    return make_run(f"{overrides} strong=ridge", source, LinearProbe(Ridge()))


def prepare_votes(source_count: int, row_count: int) -> Case:
    """Return a default run whose teacher is a label model."""
    arrays = make_arrays(row_count)
    votes = make_votes(arrays["label"], source_count)
    np.savez("arrays.npz", strong=arrays["strong"], label=arrays["label"], weak_votes=votes)
    source = EmbeddingsFile(path="arrays.npz", n=200)
    return make_run("data=file data.path=arrays.npz data.n=200", source)


def prepare_teachers(teacher_count: int) -> Case:
    """Return a run with several fitted teachers."""
    weak = [LinearProbe(Logistic(C=1 / (1 + index))) for index in range(teacher_count)]
    return make_run(*write_arrays(5000), weak=weak)._replace(command=None)


def prepare_estimator(row_count: int) -> Case:
    """Return a fit of the scikit-learn classifier on votes and 200 true labels."""
    arrays = make_arrays(row_count)
    x, y = arrays["strong"], np.where(np.arange(row_count) < 200, arrays["label"], -1)
    votes = make_votes(arrays["label"], 10)
    return Case(None, lambda: WeakToStrongClassifier().fit(x, y, weak_votes=votes).predict(x))


def prepare_cross_validation(row_count: int) -> Case:
    """Return a run with a five-fold estimate."""
    overrides, _ = write_arrays(row_count)

    def run_in_python() -> None:
        data = EmbeddingsFile(path="arrays.npz", n=200, n_test=0).load()
        weak_to_strong(data, strong=Auto(use_clean="train")).save("run")
        cross_validate_student(data)

    return Case(f"w2s {overrides} experiment=cross_validation", run_in_python)


def prepare_forecast(row_count: int) -> Case:
    """Return forecasts at two sizes and two penalties, each against two fits."""
    overrides, source = write_arrays(row_count)
    grid: dict[str, Any] = {"sizes": [30, 1000], "penalties": [0.01, 1], "trials": 2}
    keys = " ".join(f"study.{key}={str(value).replace(' ', '')}" for key, value in grid.items())
    return Case(
        f"w2s {overrides} experiment=real_theory {keys}",
        lambda: compare_ridge_forecast(source.load(), None, LinearProbe(Ridge()), **grid),
    )


def prepare_ranking(row_count: int) -> Case:
    """Return a ranking of ten teachers."""
    arrays = make_arrays(row_count)
    labels = dict(enumerate(np.nan_to_num(make_votes(arrays["label"], 10)).astype(int).T))
    return Case(None, partial(rank_teachers, arrays["strong"], labels))


def make_table(row_count: int) -> pd.DataFrame:
    """Return a table with 16 numbered `strong` columns, and two labels."""
    arrays = make_arrays(row_count)
    table = pd.DataFrame(arrays["strong"][:, :16]).add_prefix("strong_")
    return table.assign(label=arrays["label"], weak_label=arrays["weak"][:, :CLASS_COUNT].argmax(1))


def prepare_reader(name: str, row_count: int) -> Case:
    """Return the loading of a table in the format of the file name `name`."""
    table = make_table(row_count)
    writers: dict[str, Any] = {
        "table.csv.gz": partial(table.to_csv, compression={"method": "gzip", "compresslevel": 1}),
        "table.xlsx": table.to_excel,
        "table.json": partial(table.to_json, orient="records"),
        "table.feather": table.to_feather,
        "shards": partial(table.to_parquet, partition_cols=["label"]),
    }
    writers[name](name)
    return Case(None, EmbeddingsFile(path=name).load)


def prepare_prediction(row_count: int) -> Case:
    """Return the labeling of a Parquet table into a CSV file, with probabilities."""
    (table := make_table(row_count)).to_parquet("table.parquet")
    make_table(100).to_parquet("small.parquet")
    data = EmbeddingsFile(path="small.parquet").load()
    weak_to_strong(data, strong=LinearProbe(Ridge()), arms=["weak", "student"]).save("student")

    def run_in_python() -> None:
        x = pd.read_parquet("table.parquet", columns=list(table.columns[:16])).to_numpy()
        probabilities = load_student("student").probabilities(x).numpy()
        pd.DataFrame(probabilities).assign(student=probabilities.argmax(1)).to_csv("labels.csv")

    command = "w2s-predict model=student input=table.parquet output=labels.csv save_probs=true"
    return Case(command, run_in_python)


def prepare_regimes(cell_count: int) -> Case:
    """Return the regime plots, with `cell_count` cells in each panel, and two trials in a cell."""
    steps = f"x.steps=2 y.steps={cell_count // 2} trials=2"
    return Case(f"w2s-phase experiment=regimes {steps}", None)


FEATURES: dict[str, tuple[Callable[[int], Case], int, str]] = {
    "finetune_full": (partial(prepare_pretrained, "strong=finetune_full"), 1000, "rows"),
    "finetune_lora": (partial(prepare_pretrained, "strong=finetune_lora"), 1000, "rows"),
    "relabel": (partial(prepare_pretrained, "method=relabel", method=Relabel()), 1000, "rows"),
    "ntk_lora": (partial(prepare_pretrained, "strong=ntk_lora"), 300, "rows"),
    "kernel_auto": (
        partial(prepare_pretrained, "method=kernel_auto strong=ntk_lora", method=KernelAuto()),
        300,
        "rows",
    ),
    "pairs": (
        partial(
            prepare_text_task,
            "data=text data.columns.text=[prompt,text]",
            TextFile,
            columns={"text": ["prompt", "text"]},
        ),
        1000,
        "rows",
    ),
    "template": (
        partial(
            prepare_text_task,
            "data=text data.template='{prompt}:{text}'",
            TextFile,
            template="{prompt}:{text}",
        ),
        1000,
        "rows",
    ),
    "preference": (partial(prepare_text_task, "data=preference", Preference), 1000, "rows"),
    "multiple_choice": (
        partial(prepare_text_task, "data=multiple_choice", MultipleChoice),
        500,
        "rows",
    ),
    "sciq": (prepare_sciq, 1300, "rows"),
    "ladder": (prepare_ladder, 3, "jobs"),
    "review": (prepare_review, 20_000, "rows"),
    "vote_rows": (partial(prepare_votes, 10), 5000, "rows"),
    "vote_sources": (partial(prepare_votes, row_count=5000), 100, "sources"),
    "teachers": (prepare_teachers, 3, "teachers"),
    "estimator": (prepare_estimator, 5000, "rows"),
    "cross_validation": (prepare_cross_validation, 2000, "rows"),
    "forecast": (prepare_forecast, 3000, "rows"),
    "rank_teachers": (prepare_ranking, 5000, "rows"),
    "csv.gz": (partial(prepare_reader, "table.csv.gz"), 10_000, "rows"),
    "xlsx": (partial(prepare_reader, "table.xlsx"), 1000, "rows"),
    "json": (partial(prepare_reader, "table.json"), 10_000, "rows"),
    "feather": (partial(prepare_reader, "table.feather"), 10_000, "rows"),
    "shards": (partial(prepare_reader, "shards"), 10_000, "rows"),
    "predict": (prepare_prediction, 20_000, "rows"),
    "regimes": (prepare_regimes, 4, "cells"),
}


def run_command(command: str) -> None:
    """Run a command line, whose arguments contain no spaces, in this process."""
    sys.argv = command.split()
    importlib.import_module(f"w2s_torch.cli.{sys.argv[0][4:] or 'run'}").main()


def measure_call(function: Callable[[], object]) -> tuple[float, float]:
    """Return the CPU seconds of `function`, and the growth of the peak resident size in MB."""
    resident_bytes, start = psutil.Process().memory_info().rss, time.process_time()
    with redirect_stdout(StringIO()), redirect_stderr(messages := StringIO()):
        try:
            function()
        except SystemExit:
            raise RuntimeError(messages.getvalue()) from None
    peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.process_time() - start, (peak_bytes - resident_bytes) / 1e6


def call_in_fork[T](function: Callable[[], T]) -> T:
    """Return the result of `function`, which is called in a fork of this process."""
    receiver, sender = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=lambda: sender.send(function()))
    process.start()
    sender.close()
    process.join()
    return receiver.recv()


def measure_feature(name: str, size: int) -> Iterator[tuple[float, float] | None]:
    """Yield the seconds and megabytes of the command and then of Python; None if there is none."""
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as directory, chdir(directory):
        command, python = FEATURES[name][0](size)
        for index, function in enumerate([command and partial(run_command, command), python]):
            os.environ["W2S_CACHE"] = str(Path(f"cache_{index}").resolve())
            yield call_in_fork(partial(measure_call, function)) if function else None
            for path in [*Path().glob("run"), *Path().glob("labels.csv")]:
                path.rename(f"{path}_{index}")


def iter_rows(names: list[str]) -> Iterator[list[str]]:
    """Yield a table row for each feature, with the figures of both sizes in each cell."""
    for name in names:
        _, size, unit = FEATURES[name]
        paths = list(zip(*(list(measure_feature(name, n)) for n in (size, 10 * size)), strict=True))
        cells = [
            f"{small[index]:{style}} → {large[index]:{style}}" if small and large else ""
            for index, style in enumerate((".2f", ".0f"))
            for small, large in paths
        ]
        yield [f"`{name}`", f"{size:,} → {10 * size:,} {unit}", *cells]


def main() -> None:
    """Print the table of the features that the command line names, or of all."""
    names = sys.argv[1:] or list(FEATURES)
    torch.set_num_threads(1)
    threadpool_limits(1)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        os.environ["W2S_CACHE"] = str(Path("cache").resolve())
        save_models()
        Path("imports").mkdir()
        with chdir("imports"):  # most imports are lazy
            measure_call(partial(run_command, str(FEATURES["finetune_lora"][0](100).command)))
        header = ["Feature", "Size", "Command, s", "Python, s", "Command, MB", "Python, MB"]
        print_table(header, iter_rows(names))


if __name__ == "__main__":
    main()
