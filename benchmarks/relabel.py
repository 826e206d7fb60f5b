"""Finetuned students on six tasks: `Relabel` against tuned baselines, under one ceiling.

    python -m benchmarks.relabel RESULTS [--tasks trec mnist] [--seeds 0] [--shard 0/4]

Each cell, one method on one task and seed, writes one JSON file to RESULTS. Finished cells are
skipped, so a run resumes and several processes can share the directory. `--report` prints the
table of the existing files. The data is read from the directory that `W2S_DATA` names.

The tasks were fixed before any tuning, and those marked `held_out` take no part in it. The rate of
each baseline, and the ceiling, are selected for each task by test accuracy, which favors them.
`Relabel` runs at the model's default rate.
"""

import argparse
import json
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from w2s_torch import FineTune, Learner, NTKHead, W2SData
from w2s_torch.evaluation.predictions import Predictions
from w2s_torch.learners import LoRA, Pretrained
from w2s_torch.loop import (
    Auto,
    KernelAuto,
    Method,
    Plain,
    Relabel,
    WithLoss,
    fit_reference,
    fit_student,
    fit_teacher,
    generate_pseudolabels,
)
from w2s_torch.models.network import PretrainedNetwork
from w2s_torch.solvers import Confidence, Ridge
from w2s_torch.sources.builtin import FashionMnist, Mnist
from w2s_torch.sources.choices import Preference
from w2s_torch.sources.raw import RawSource
from w2s_torch.sources.text import TextFile
from w2s_torch.utils import devices
from w2s_torch.utils.files import write_atomically
from w2s_torch.utils.serializable import InputRequirements

SEEDS = (0, 1)
MODELS = {
    "text": "sentence-transformers/paraphrase-MiniLM-L3-v2",
    "image": "timm/mobilenetv3_small_100.lamb_in1k",
}
_POOL_SIZE = _TEST_SIZE = 2_000
_IMAGE_SIZE = 64
_EPOCHS = 2
_BASELINE_LR_FACTORS = (0.1, 0.3, 1.0, 3.0)
_REFERENCE_LR_FACTORS = (1.0, 3.0)


@dataclass(frozen=True)
class BenchmarkTask:
    """A data set, the teacher's view of it, and the number of clean rows.

    Attributes:
        source: The class of the data source.
        settings: Its arguments. A `path` is relative to the data directory.
    """

    source: str
    settings: dict[str, Any]
    held_out: bool = False

    @property
    def kind(self) -> str:
        return "text" if "path" in self.settings else "image"

    def build_source(self, model_name: str, seed: int) -> RawSource:
        root = Path(os.environ["W2S_DATA"])
        settings = self.settings | {"m": _POOL_SIZE, "n_test": _TEST_SIZE, "seed": seed}
        if self.kind == "image":
            source_class = {"Mnist": Mnist, "FashionMnist": FashionMnist}[self.source]
            strong = {"name": model_name, "size": _IMAGE_SIZE}
            return source_class(root=root, strong=strong, **settings)
        settings |= {"path": root / settings["path"], "strong": {"name": model_name}}
        return Preference(**settings) if self.source == "Preference" else TextFile(**settings)


TASKS = {
    "trec": BenchmarkTask("TextFile", {"path": "trec_rules/train.jsonl.gz", "n": 200}),
    "mnist": BenchmarkTask("Mnist", {"n": 200}),
    "sst2": BenchmarkTask(
        "TextFile", {"path": "sst2/train.tsv", "header": ["text", "label"], "n": 500}
    ),
    "banking77": BenchmarkTask(
        "TextFile", {"path": "banking77/train.csv.gz", "columns": {"label": "category"}, "n": 800}
    ),
    "fashion": BenchmarkTask(
        "FashionMnist", {"n": 200, "weak": {"name": "pooled", "size": 4}}, held_out=True
    ),
    "utilitarianism": BenchmarkTask(
        "Preference",
        {"path": "ethics/util_train.csv.gz", "header": ["chosen", "rejected"], "n": 500},
        held_out=True,
    ),
}


class Variant(NamedTuple):
    """A fit of the strong model. Variants with the same `column` compete on each task.

    Attributes:
        column: The column of the table.
        method: The training algorithm. `Auto` runs on frozen features, and `KernelAuto` on the
            tangent kernel of LoRA.
        arm: `student`, `ceiling` or `strong_clean`.
        lr_factor: The multiple of the model's default learning rate.
    """

    column: str
    method: Method
    arm: str = "student"
    lr_factor: float = 1.0


VARIANTS = {
    "auto_probe": Variant("auto probe", Auto()),
    "kernel_auto": Variant("kernel_auto", KernelAuto()),
    "relabel": Variant("relabel", Relabel()),
    "relabel_none": Variant("relabel, no label", Relabel("none")),
    "relabel_train": Variant("relabel, train", Relabel("train")),
    **{
        f"{name}_x{factor:g}": Variant(name, method, "student", factor)
        for name, method in {"plain": Plain(), "confidence": WithLoss(Confidence())}.items()
        for factor in _BASELINE_LR_FACTORS
    },
    **{f"{arm}_probe": Variant(arm, Auto(), arm) for arm in ("strong_clean", "ceiling")},
    **{
        f"{arm}_x{factor:g}": Variant(arm, Plain(), arm, factor)
        for arm in ("strong_clean", "ceiling")
        for factor in _REFERENCE_LR_FACTORS
    },
}


@cache
def load_data(task_name: str, model_name: str, seed: int, is_raw: bool) -> W2SData:
    """Load a task with the strong view as texts or images, or else as frozen features."""
    source = TASKS[task_name].build_source(model_name, seed)
    return source.load(InputRequirements(), InputRequirements(raw_inputs=is_raw))


def build_model(model_name: str, kind: str, lora: LoRA | None = None) -> Pretrained:
    return Pretrained(model_name, lora, size=_IMAGE_SIZE if kind == "image" else None)


def build_finetune(model: Pretrained, kind: str, lr_factor: float = 1, seed: int = 0) -> Learner:
    """Return the learner that finetunes `model` at `lr_factor` times its default rate."""
    solver = replace(FineTune(model).solver, epochs=_EPOCHS, seed=seed)  # type: ignore[call-arg]
    defaults = PretrainedNetwork(model, kind, 1).defaults  # also excludes imports from the timing
    if lr_factor != 1:
        solver = replace(solver, lr=lr_factor * defaults.lr, head_lr=defaults.head_lr)  # type: ignore[call-arg]
    return FineTune(model, solver)  # type: ignore[arg-type]


def measure_cell(task_name: str, seed: int, variant: Variant, model_name: str) -> dict[str, Any]:
    """Fit one variant, and return its test accuracy, the teacher's, and the time of the fit."""
    is_raw = not isinstance(variant.method, Auto)
    data, strong = load_data(task_name, model_name, seed, is_raw), None
    kind = TASKS[task_name].kind
    if isinstance(variant.method, KernelAuto):
        strong = NTKHead(build_model(model_name, kind, LoRA()), Ridge())
    elif is_raw:
        strong = build_finetune(build_model(model_name, kind), kind, variant.lr_factor, seed)
    inputs = generate_pseudolabels(data, fit_teacher(data))
    start, cpu_start = time.perf_counter(), time.process_time()
    if variant.arm == "student":
        fit: Any = fit_student(inputs, strong, method=variant.method)
    else:
        fit = fit_reference(data, variant.arm, strong, method=variant.method)
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    scores = inputs.runner.compute_scores(fit.learner, data.test.strong)

    def compute_accuracy(predictions: Predictions) -> float:
        return float((predictions.class_indices.cpu() == data.ground_truth.test).double().mean())

    return {
        "accuracy": compute_accuracy(Predictions.from_scores(fit.learner, scores)),
        "teacher": compute_accuracy(inputs.teacher.predict(data.test)),
        "seconds": seconds,
        "cpu_seconds": cpu_seconds,
        "device": devices.get_default_device().type,
    }


def run_cells(arguments: argparse.Namespace) -> None:
    """Measure this shard's cells that have no result file."""
    shard_index, shard_count = map(int, arguments.shard.split("/"))
    cells = [
        (task_name, seed, name)
        for seed in arguments.seeds
        for task_name in arguments.tasks
        for name in arguments.variants
    ]
    arguments.results.mkdir(parents=True, exist_ok=True)
    for task_name, seed, name in cells[shard_index::shard_count]:
        path = arguments.results / f"{task_name}.{seed}.{name}.json"
        if path.exists():
            continue
        model_name = getattr(arguments, f"{TASKS[task_name].kind}_model")
        record = {"task": task_name, "seed": seed, "variant": name}
        record |= measure_cell(task_name, seed, VARIANTS[name], model_name)
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(json.dumps(record))
        print(record, flush=True)


def print_report(directory: Path) -> None:
    """Print the accuracy of each column, its mean PGR, and the cost of `Relabel`."""
    cells = pd.DataFrame([json.loads(path.read_text()) for path in directory.glob("*.json")])
    expected_count = len(TASKS) * len(SEEDS) * len(VARIANTS)
    status = "Complete" if len(cells) >= expected_count else "PARTIAL"
    print(f"{status}: {len(cells)} of {expected_count} cells, on {', '.join(set(cells.device))}")
    # A variant counts only if it has every seed that was run on its task.
    seed_counts = cells.groupby("task")["seed"].transform("nunique")
    cells = cells[cells.groupby(["task", "variant"])["seed"].transform("size") == seed_counts]
    cells["cost"] = cells["cpu_seconds"].where(cells["device"] == "cpu", cells["seconds"])
    means = cells.groupby(["task", "variant"], as_index=False)[["accuracy", "cost"]].mean()
    means["column"] = [VARIANTS[name].column for name in means["variant"]]
    best = means.loc[means.groupby(["task", "column"])["accuracy"].idxmax()]
    columns = dict.fromkeys(variant.column for variant in VARIANTS.values())
    accuracy = best.pivot(index="task", columns="column", values="accuracy")
    accuracy = accuracy.reindex(
        index=[name for name in TASKS if name in accuracy.index], columns=list(columns)
    )
    teacher = cells.groupby("task")["teacher"].mean().reindex(accuracy.index)
    pgr = accuracy.sub(teacher, axis=0).div(accuracy["ceiling"] - teacher, axis=0)
    is_held_out = pd.Series({name: TASKS[name].held_out for name in pgr.index})
    table = (100 * accuracy).round(1)
    table.insert(0, "teacher", (100 * teacher).round(1))
    for name, rows in {"all": pgr, "held out": pgr[is_held_out]}.items():
        table.loc[f"mean PGR, {name} ({len(rows)})"] = rows.mean(skipna=False).round(2)
    print(table.T.to_string(na_rep="-"), end="\n\n")
    print(best.pivot(index="column", columns="task", values="variant").to_string(na_rep="-"))
    cost = means.pivot(index="task", columns="variant", values="cost")
    cost = cost.reindex(columns=["relabel", "plain_x1"])
    print(f"\nSeconds:\n{cost.assign(ratio=cost['relabel'] / cost['plain_x1']).round(2)}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("results", type=Path, help="the directory of result files")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--shard", default="0/1", help="INDEX/COUNT")
    parser.add_argument("--text-model", default=MODELS["text"])
    parser.add_argument("--image-model", default=MODELS["image"])
    parser.add_argument("--report", action="store_true", help="print the table, and fit nothing")
    arguments = parser.parse_args(argv)
    if arguments.report:
        print_report(arguments.results)
    else:
        run_cells(arguments)


if __name__ == "__main__":
    main()
