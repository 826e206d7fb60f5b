"""From the forecast to finetuning, on tasks and models of `benchmarks.relabel`.

    python -m benchmarks.bridge students RESULTS [--tasks mnist trec]
    python -m benchmarks.bridge forecast RESULTS [--tasks mnist trec]

`students` runs the comparison of `experiment=bridge_pretrained`, and draws all tasks in one figure.
`forecast` compares the forecast from LoRA's tangent kernel with the LoRA-finetuned student. Each
task writes one table to RESULTS, and is skipped if that table exists.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import torch

from benchmarks.relabel import MODELS, TASKS, build_finetune, build_model, load_data
from w2s_torch import LinearProbe, NTKHead
from w2s_torch.experiments.pretrained_bridge import StudentSpec, compare_students
from w2s_torch.learners import LoRA
from w2s_torch.loop import FitRunner, Relabel, fit_teacher, generate_pseudolabels
from w2s_torch.reporting.plots import style
from w2s_torch.reporting.plots.pretrained_bridge import plot_students
from w2s_torch.solvers import Ridge
from w2s_torch.theory import forecast_accuracy

_TITLES = {"trec": "TREC questions, 3-layer MiniLM", "mnist": "MNIST digits, MobileNetV3"}
_SIZES = (250, 1_000)
_POOL_SIZE = _TEST_SIZE = 1_000
_PENALTY = 1.0  # times the kernel's total variance; fixed before any run


def measure_students(task_name: str) -> pd.DataFrame:
    kind = TASKS[task_name].kind
    features, raw = (load_data(task_name, MODELS[kind], 0, is_raw) for is_raw in (False, True))
    adapted = build_model(MODELS[kind], kind, LoRA())
    full = build_finetune(build_model(MODELS[kind], kind), kind)
    students = {
        "probe": StudentSpec(features, LinearProbe(Ridge())),
        "ntk": StudentSpec(raw, NTKHead(adapted, Ridge())),
        "lora": StudentSpec(raw, build_finetune(adapted, kind)),
        "full": StudentSpec(raw, full),
        "relabel": StudentSpec(raw, full, Relabel()),
    }
    return compare_students(None, students, None, FitRunner(raw.task, {}))


def iter_forecasts(task_name: str) -> Iterator[dict[str, object]]:
    """Yield both forecasts and the LoRA student's accuracy, for each source of labels and size."""
    kind = TASKS[task_name].kind
    features, data = (load_data(task_name, MODELS[kind], 0, is_raw) for is_raw in (False, True))
    model = build_model(MODELS[kind], kind, LoRA())
    inputs = generate_pseudolabels(data, fit_teacher(data))
    pool_rows, test_rows = torch.arange(_POOL_SIZE), torch.arange(_TEST_SIZE)
    pool, test = data.pool.strong.select(pool_rows), data.test.strong.select(test_rows)
    head, labels = NTKHead(model, Ridge()), data.ground_truth.test[test_rows]
    views = {
        "ntk": (head.kernel(pool), head.kernel(pool, test).T),
        "probe": (features.pool.strong[pool_rows], features.test.strong[test_rows]),
    }
    sources = {
        "teacher": inputs.targets,
        "true": data.task.make_hard_targets(data.ground_truth.pool),
    }
    for source, targets in sources.items():
        for size in _SIZES:
            record: dict[str, object] = {"labels": source, "m": size}
            for name, (pool_view, test_view) in views.items():
                grid = {"sizes": [size], "penalties": [_PENALTY], "kernel": name == "ntk"}
                table = forecast_accuracy(
                    pool_view, targets.select(pool_rows), test_view, labels, **grid
                )
                record[name] = table["predicted"].iloc[0]
            rows, runner = torch.arange(size), inputs.runner
            learner = build_finetune(model, kind)
            student = runner.fit("student", learner, pool.select(rows), targets.select(rows))
            predicted = data.task.predict_indices(runner.compute_scores(student, test)).cpu()
            yield record | {"lora": float((predicted == labels).double().mean())}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("benchmark", choices=["students", "forecast"])
    parser.add_argument("results", type=Path, help="the directory of result files")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=["mnist", "trec"])
    arguments = parser.parse_args()
    arguments.results.mkdir(parents=True, exist_ok=True)
    tables, is_forecast = {}, arguments.benchmark == "forecast"
    for name in arguments.tasks:
        if not (path := arguments.results / f"{arguments.benchmark}.{name}.csv").exists():
            table = pd.DataFrame(iter_forecasts(name)) if is_forecast else measure_students(name)
            table.to_csv(path)
        tables[name] = pd.read_csv(path, index_col=0)
    table = pd.concat(tables)
    print(table.round(3).to_string())
    if is_forecast:
        errors = 100 * table[["ntk", "probe"]].sub(table["lora"], axis=0)
        correlations = table[["ntk", "probe"]].corrwith(table["lora"], method="spearman")
        summary = {"mean absolute error": errors.abs().mean(), "signed mean": errors.mean()}
        print(pd.DataFrame(summary | {"Spearman": correlations}).round(2))
        return
    with style.use_style():
        figure = plot_students({_TITLES.get(name, name): part for name, part in tables.items()})
        style.save_figure(figure, arguments.results / "bridge")


if __name__ == "__main__":
    main()
