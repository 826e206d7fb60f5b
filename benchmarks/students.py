"""Every method on the suite: `python -m benchmarks.students [--seeds N] [--record FILE]`.

It needs the `encoders` extra, cleanlab, graphlearning, and $W2S_DATA with MNIST, FashionMNIST and
sst2. With a record, each accuracy is appended to that file, and a second run resumes from it.
"""

import argparse
import csv
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import NearestNeighbors
lazy import graphlearning
lazy from cleanlab.classification import CleanLearning

from benchmarks.suite import SEEDS, TASKS
from benchmarks.timing import print_table
from w2s_torch import Learner, LinearProbe, W2SData, loop, solvers
from w2s_torch.utils.progress import track_progress

LEARNING_RATES, EPOCHS = (1e-3, 1e-2, 1e-1), (1, 3, 10, 30)
MIN_GAP = 0.05
_CLEANLAB_FOLDS = 5


def build_recipe(lr: float = 1e-3, epochs: int = 10) -> Learner:
    """Build the probe of openai/weak-to-strong: Adam, batches of 100, cosine, raw features."""
    settings = {"optimizer": "adam", "batch_size": 100, "centre": False}
    return LinearProbe(solvers.GradientDescent(lr=lr, epochs=epochs, **settings))


class Trial:
    """One task at one seed. All methods have the same default teacher and the same test rows."""

    def __init__(self, data: W2SData) -> None:
        self.data = data
        self.inputs = loop.generate_pseudolabels(data, loop.fit_teacher(data), "soft")

    def compute_accuracy(self, class_indices: torch.Tensor) -> float:
        return float((class_indices.cpu() == self.data.ground_truth.test).double().mean())

    def score_learner(self, learner: Learner) -> float:
        scores = learner.compute_scores(self.data.test.strong)
        return self.compute_accuracy(self.data.task.predict_indices(scores))

    def fit_student(self, method: loop.Method, strong: Learner | None = None) -> Learner:
        return loop.fit_student(self.inputs, strong, method=method).learner

    def score_teacher(self) -> float:
        return self.compute_accuracy(self.inputs.teacher.predict(self.data.test).class_indices)

    def score_method(self, method: loop.Method, strong: Learner | None = None) -> float:
        return self.score_learner(self.fit_student(method, strong))

    def score_reference(self, arm: str) -> float:
        return self.score_learner(loop.fit_reference(self.data, arm, loop.Auto()).learner)

    @cached_property
    def recipes(self) -> list[Learner]:
        grid = product(LEARNING_RATES, EPOCHS)
        return [self.fit_student(loop.Plain(), build_recipe(*settings)) for settings in grid]

    def score_tuned_recipe(self) -> float:
        """Score the recipe with the best accuracy, and then cross-entropy, on the clean rows."""
        data = self.data
        targets = data.task.make_hard_targets(data.clean_labels)

        def compute_sort_key(learner: Learner) -> tuple[int, float]:
            scores = learner.compute_scores(data.clean.strong)
            correct_count = (data.task.predict_indices(scores) == data.clean_labels).sum()
            return int(correct_count), -float(solvers.CrossEntropy()(scores, targets).sum())

        return self.score_learner(max(self.recipes, key=compute_sort_key))

    def score_scikit_learn(self) -> float:
        pseudolabels = self.inputs.teacher_predictions.class_indices.cpu().numpy()
        model = LogisticRegression(max_iter=1000)
        model.fit(self.data.pool.strong[:].numpy(), pseudolabels)
        predicted = model.predict(self.data.test.strong[:].numpy())
        return self.compute_accuracy(torch.from_numpy(predicted))

    def score_cleanlab(self, inputs: loop.MethodInput) -> float:
        """Score `CleanLearning` with a logistic regression, on the hard labels of `inputs`."""
        classes, labels = inputs.teacher_predictions.class_indices.cpu().unique(return_inverse=True)
        x, test_x = inputs.pool.strong[:].cpu().numpy(), self.data.test.strong[:].numpy()
        is_frequent = labels.bincount()[labels] >= _CLEANLAB_FOLDS  # it refuses rarer classes
        frequent, labels = labels[is_frequent].unique(return_inverse=True)
        model = CleanLearning(
            LogisticRegression(max_iter=200),
            seed=0,
            cv_n_folds=_CLEANLAB_FOLDS,
            find_label_issues_kwargs={"n_jobs": 1},
        )
        model.fit(x[is_frequent], labels.numpy())
        return self.compute_accuracy(classes[frequent][model.predict(test_x)])

    def score_poisson_mbo(self) -> float:
        """Score Poisson MBO from the clean rows, on the 10-neighbor graph of all splits."""
        data = self.data
        x = torch.cat([split.strong[:] for split in (data.clean, data.pool, data.test)]).numpy()
        distances, indices = NearestNeighbors(n_neighbors=11).fit(x).kneighbors(x)
        graph = graphlearning.weightmatrix.knn(x, 10, knn_data=(indices, distances + 1e-12))
        classes, labels = data.clean_labels.unique(return_inverse=True)
        model = graphlearning.ssl.poisson_mbo(graph, labels.bincount().numpy() / len(labels))
        predicted = model.fit_predict(np.arange(len(labels)), labels.numpy())
        return self.compute_accuracy(classes[predicted[-len(data.test) :]])

    def score_control(self) -> float:
        control = Trial(loop.with_random_errors(self.data, self.inputs.teacher.learner))
        return control.score_method(loop.Plain())


def make_scorer(method: loop.Method) -> Callable[[Trial], float]:
    return lambda trial: trial.score_method(method)


SCORERS: dict[str, Callable[[Trial], float]] = {
    "teacher": Trial.score_teacher,
    "ceiling": lambda trial: trial.score_reference("ceiling"),
    "strong_clean": lambda trial: trial.score_reference("strong_clean"),
    "recipe": lambda trial: trial.score_method(loop.Plain(), build_recipe()),
    "recipe, tuned": Trial.score_tuned_recipe,
    "recipe, best on test": lambda trial: max(map(trial.score_learner, trial.recipes)),
    "scikit-learn": Trial.score_scikit_learn,
    "cleanlab": lambda trial: trial.score_cleanlab(trial.inputs),
    "Poisson MBO": Trial.score_poisson_mbo,
    **{f"auto, {use}": make_scorer(loop.Auto(use)) for use in ("none", "select", "train")},
    "plain": make_scorer(loop.Plain()),
    "cross_entropy": make_scorer(loop.WithLoss()),
    "confidence": make_scorer(loop.WithLoss(solvers.Confidence())),
    "product": make_scorer(loop.WithLoss(solvers.Product())),
    "reverse_kl": make_scorer(loop.WithLoss(solvers.ReverseKL())),
    "entropy": make_scorer(loop.WithLoss(solvers.Entropy())),
    "window": make_scorer(loop.WithLoss(solvers.Window())),
    "most_confident": make_scorer(loop.MostConfident()),
    "cut_statistic": make_scorer(loop.CutStatistic()),
    "balanced": make_scorer(loop.Balanced()),
    "self_training": make_scorer(loop.SelfTraining()),
    "chain": make_scorer(loop.Chain()),
    "random errors (control)": Trial.score_control,
}


def measure_accuracy[T: Trial](
    tasks: Sequence[Any],
    scorers: Mapping[str, Callable[[T], float]],
    trial_type: type[T],
    seeds: int,
    record: Path | None,
) -> pd.DataFrame:
    """Return the mean accuracy over seeds, with a row for each task and a column per scorer."""
    accuracies: dict[tuple[str, int, str], float] = {}
    if record and record.exists():
        with record.open(encoding="utf-8") as file:
            accuracies = {
                (task, int(seed), scorer): float(x) for task, seed, scorer, x in csv.reader(file)
            }
    for seed, task in track_progress(list(product(range(seeds), tasks)), "Trials"):
        missing = [scorer for scorer in scorers if (task.name, seed, scorer) not in accuracies]
        trial = trial_type(task.load(seed)) if missing else None
        for scorer in missing:
            accuracy = accuracies[task.name, seed, scorer] = scorers[scorer](trial)
            if record:
                with record.open("a", encoding="utf-8", newline="") as file:
                    csv.writer(file).writerow([task.name, seed, scorer, accuracy])
    means = pd.Series(accuracies).unstack(1)[list(range(seeds))].mean(axis=1).unstack()
    return means.loc[[task.name for task in tasks], list(scorers)]


def iter_method_rows(accuracy: pd.DataFrame) -> Iterator[list[str]]:
    gain = accuracy.sub(accuracy["teacher"], axis=0)
    pgr = gain.div(gain["ceiling"], axis=0)[gain["ceiling"] >= MIN_GAP]
    is_held_out = pgr.index.isin([task.name for task in TASKS if task.held_out])
    for scorer in pgr.mean().sort_values(ascending=False).index.drop(["teacher", "ceiling"]):
        means = (
            pgr[scorer].mean(),
            pgr[scorer][~is_held_out].mean(),
            pgr[scorer][is_held_out].mean(),
        )
        points = (gain[scorer].mean(), gain[scorer].min(), (gain[scorer] - gain["recipe"]).min())
        yield [scorer, *(f"{x:.2f}" for x in means), *(f"{100 * x:+.1f}" for x in points)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=len(SEEDS))
    parser.add_argument("--record", type=Path)
    options = parser.parse_args()
    accuracy = measure_accuracy(TASKS, SCORERS, Trial, options.seeds, options.record)
    header = ["mean PGR", "design tasks", "aside", "mean gain", "worst gain", "worst − recipe"]
    print_table(["method", *header], iter_method_rows(accuracy))
    columns = [
        "teacher",
        "recipe",
        "recipe, tuned",
        *accuracy.filter(like="auto"),
        "strong_clean",
        "ceiling",
    ]
    print_table(
        ["task", *columns],
        (
            [
                task.name + " †" * task.held_out,
                *(f"{100 * x:.1f}" for x in accuracy.loc[task.name, columns]),
            ]
            for task in TASKS
        ),
    )


if __name__ == "__main__":
    main()
