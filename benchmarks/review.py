"""The ranking of label errors against cleanlab's, on the same features and the same hard labels.

    python -m benchmarks.review [SEED ...]

cleanlab receives the 5-fold out-of-fold probabilities of a logistic regression with a
cross-validated penalty, and is given the best of its three scoring methods on each pool.
"""

import sys
import time

import pandas as pd
import torch
from cleanlab.rank import get_label_quality_scores
from sklearn.metrics import average_precision_score
from torch import Tensor

from benchmarks.suite import TASKS, BenchmarkTask
from w2s_torch import fit_teacher, generate_pseudolabels, weak_to_strong
from w2s_torch.data.rows import Rows
from w2s_torch.data.task import Task
from w2s_torch.evaluation.predictions import Predictions
from w2s_torch.loop import FitRunner
from w2s_torch.loop.label_errors import score_label_errors
from w2s_torch.loop.methods.auto.probes import fit_tuned_probes
from w2s_torch.loop.methods.auto.refits import predict_with_refits
from w2s_torch.solvers.cross_validation import make_stratified_folds

_CLEANLAB_METHODS = ("self_confidence", "normalized_margin", "confidence_weighted_entropy")
_DESIGN_TASKS = (0, 2, 4, 5, 7, 8)  # the ranking was designed on these, with seed 0
_OTHER_TASKS = (1, 6, 10, 11, 12, 13)
_FLIP_RATE = 0.2
_LARGE_POOLS = ((1_000_000, 384, 10), (100_000, 384, 1000), (50_000, 4096, 10))


def compute_cleanlab_scores(task: Task, rows: Rows, labels: Tensor) -> list:
    """Return [m] error scores for each of cleanlab's methods."""
    runner, targets = FitRunner(task, {}), task.make_hard_targets(labels)
    logistic = fit_tuned_probes("probe", runner, rows, labels)[0]
    folds = make_stratified_folds(targets, 5)
    [refits] = predict_with_refits("probe", runner, logistic, rows, targets, folds, rows)
    probabilities = sum(
        fit.probabilities * mask[:, None] for fit, mask in zip(refits, folds, strict=True)
    )
    return [
        -get_label_quality_scores(labels.numpy(), probabilities.double().numpy(), method=method)
        for method in _CLEANLAB_METHODS
    ]


def compare_rankings(benchmark: BenchmarkTask, seed: int) -> list[dict]:
    """Return both average precisions under uniform flips, and under the teacher's own errors."""
    data = benchmark.load(seed)
    task, rows, truth = data.task, data.pool.strong, data.ground_truth.pool
    class_count, generator = len(task.classes), torch.Generator().manual_seed(seed)
    shifts = torch.randint(1, class_count, truth.shape, generator=generator)
    shifts *= torch.rand(truth.shape, generator=generator) < _FLIP_RATE
    teacher = generate_pseudolabels(data, fit_teacher(data)).teacher_predictions
    results = []
    for errors, labels in (
        ("random", (truth + shifts) % class_count),
        ("systematic", teacher.class_indices.cpu()),
    ):
        is_wrong, one_hot = labels != truth, torch.eye(class_count)[labels]
        start = time.process_time()
        ours = score_label_errors(rows, Predictions(task, task.to_logits(one_hot), one_hot))
        middle = time.process_time()
        cleanlab = compute_cleanlab_scores(task, rows, labels)
        is_listed = ours.suggested_indices != labels
        results.append(
            {
                "errors": errors,
                "task": benchmark.name,
                "wrong": float(is_wrong.double().mean()),
                "AP": average_precision_score(is_wrong, ours.error_scores),
                "cleanlab AP": max(average_precision_score(is_wrong, s) for s in cleanlab),
                "precision": float(is_wrong[is_listed].double().mean()),
                "recall": float(is_listed[is_wrong].double().mean()),
                "seconds": middle - start,
                "cleanlab seconds": time.process_time() - middle,
            }
        )
    return results


def measure_cost() -> None:
    """Print the CPU seconds of a default run and of its ranking, and of ranking large pools."""
    for index in (0, 5, 8):
        data, start = TASKS[index].load(0), time.process_time()
        result = weak_to_strong(data)
        middle = time.process_time()
        result.review()
        seconds = time.process_time() - middle
        print(f"{TASKS[index].name}: run {middle - start:.2f}, review {seconds:.2f}")
    generator = torch.Generator().manual_seed(0)
    for row_count, feature_count, class_count in _LARGE_POOLS:
        x = torch.empty(row_count, feature_count, dtype=torch.float16).normal_(generator=generator)
        labels = torch.randint(class_count, (row_count,), generator=generator)
        task, one_hot = Task(tuple(range(class_count))), torch.eye(class_count)[labels]
        teacher, start = Predictions(task, task.to_logits(one_hot), one_hot), time.process_time()
        score_label_errors(Rows(x), teacher)
        seconds = time.process_time() - start
        print(f"{row_count:,} × {feature_count:,}, {class_count:,} classes: {seconds:.1f}")


def main(seeds: list[int]) -> None:
    """Print the means over `seeds` for each task, and over the tasks."""
    table = pd.DataFrame(
        row
        for index in _DESIGN_TASKS + _OTHER_TASKS
        for seed in seeds
        for row in compare_rankings(TASKS[index], seed)
    )
    print(table.groupby(["errors", "task"], sort=False).mean().round(3).to_string())
    print(table.drop(columns="task").groupby("errors").mean().round(3).to_string())


if __name__ == "__main__":
    main([int(seed) for seed in sys.argv[1:]] or [1])
    measure_cost()
