"""Measure the error of `forecast_accuracy` and the rank correlation of `rank_teachers`.

Usage: python benchmarks/forecast.py accuracy|ranking [--only SUBSTRING] [--trials N]

The cases marked held out took no part in the design of either function.
"""

import argparse
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.stats import spearmanr
from suite import compute_features, read_dataset

from w2s_torch import LinearProbe, NTKHead, W2SData
from w2s_torch.encoders import Texts, encode
from w2s_torch.experiments.real_theory import compare_ridge_forecast
from w2s_torch.models.architectures import MLP
from w2s_torch.solvers import Ridge
from w2s_torch.theory import rank_teachers
from w2s_torch.theory.components import PrincipalComponents

# Data set, teacher's view, student's view, held out. "NTK" is an MLP's kernel on 14×14 images.
ACCURACY_CASES = (
    ("MNIST", "4×4", "ResNet-18", False),
    ("MNIST", "7×7", "random", False),
    ("Fashion", "7×7", "14×14", False),
    ("SST-2", "TF-IDF", "MiniLM", False),
    ("Fashion", "4×4", "ResNet-18", True),
    ("Fashion 10:1", "5×5", "random", True),
    ("digits", "3×3", "pixels", False),
    ("TREC", "TF-IDF", "MiniLM", True),
    ("MNIST", "7×7", "NTK", True),
    ("Fashion", "5×5", "NTK", True),
)
# Data set, student's view, held out.
RANKING_CASES = (
    ("MNIST", "ResNet-18", False),
    ("MNIST", "random", False),
    ("SST-2", "MiniLM", False),
    ("Fashion", "ResNet-18", True),
    ("Fashion 10:1", "random", True),
    ("digits", "random", True),
    ("TREC", "MiniLM", True),
)
PENALTIES = (0, 0.001, 0.01, 0.1, 1, 3, 10)  # the default grid of experiment=real_theory
# β ÷ the kernel's trace, for the student and the teacher: the best of six on the design cases.
XUE_BETAS = (0.001, 0.003)
RANKING_SEEDS = (1, 2)
_TEXT_ENCODERS = {"TF-IDF": "tfidf", "MiniLM": "sentence-transformers/all-MiniLM-L6-v2"}


@cache
def load_view(data: str, view: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the features and labels. The suffix "10:1" subsamples the classes geometrically."""
    if data == "TREC":
        path = Path(os.environ["W2S_DATA"]) / "trec_rules" / "train.jsonl.gz"
        table = pd.read_json(path, lines=True)
        features = encode(Texts(table["text"].tolist()), _TEXT_ENCODERS[view])
        return features.float().numpy(), table["label"].to_numpy()
    name, _, imbalance = data.partition(" ")
    labels = read_dataset(name)[1]
    probabilities = (10.0 if imbalance else 1.0) ** -(labels / labels.max())
    is_kept = np.random.default_rng(0).random(len(labels)) < probabilities
    return compute_features(name, view)[is_kept], labels[is_kept]


def measure_forecast_error(data: str, weak: str, strong: str, trials: int) -> dict[str, float]:
    """Run `experiment=real_theory` with 200 clean rows, and summarize its errors in points."""
    is_ntk = strong == "NTK"
    features, labels = load_view(data, "14×14" if is_ntk else strong)
    test_count = min(1_000, len(labels) // 3)
    splits = W2SData.from_arrays(
        weak=load_view(data, weak)[0],
        strong=features,
        label=labels,
        n=200,
        m=min(1_000 if is_ntk else 2_000, len(labels) - test_count - 200),
        n_test=test_count,
        seed=1,
    )
    student = NTKHead(MLP(), Ridge()) if is_ntk else LinearProbe(Ridge())
    table = compare_ridge_forecast(
        splits, LinearProbe(Ridge()), student, sizes=None, penalties=PENALTIES, trials=trials
    )
    errors = 100 * table["error"]
    worst = table.loc[errors.abs().idxmax()]
    return {
        "mean": errors.abs().mean(),
        "max": errors.abs().max(),
        "signed mean": errors.mean(),
        "worst m": worst["m"],
        "worst penalty": worst["penalty"],
        "its standard error": 100 * worst["standard_error"],
    }


def iter_teacher_views(data: str) -> Iterator[np.ndarray]:
    """Yield the features of 14 teachers."""
    if data in ("SST-2", "TREC"):
        terms, embeddings = load_view(data, "TF-IDF")[0], load_view(data, "MiniLM")[0]
        terms = terms[:, np.argsort(-(terms > 0).sum(0), kind="stable")]
        yield from (terms[:, :count] for count in (30, 60, 120, 250, 500))
        yield from (terms[:, start:600:2] for start in (0, 1))
        yield from np.split(embeddings, [4, 12, 28, 60, 124, 252], axis=1)
        return
    yield from (load_view(data, f"{side}×{side}")[0] for side in (3, 4, 5, 7))
    pooled = load_view(data, "7×7")[0]
    yield from (pooled[:, :21], pooled[:, 28:])
    for view in ("random", "ResNet-18"):
        yield from np.split(load_view(data, view)[0][:, :256], [8, 32, 96], axis=1)


def compute_xue_metric(student: PrincipalComponents, teacher: PrincipalComponents) -> float:
    """Compute the spectral norm ‖P_s·(I − P_w)‖, where P = K·(K + β)⁻¹. Lower is better."""
    student_factors, teacher_factors = (
        view.eigenvalues / (view.eigenvalues + beta * view.eigenvalues.sum())
        for view, beta in zip((student, teacher), XUE_BETAS, strict=True)
    )
    cosines = (student.coordinates / student.eigenvalues.sqrt()).T @ (
        teacher.coordinates / teacher.eigenvalues.sqrt()
    )
    complement = torch.eye(len(cosines)) - cosines * (1 - (1 - teacher_factors) ** 2) @ cosines.T
    gram = student_factors[:, None] * complement * student_factors
    return float(torch.linalg.eigvalsh(gram)[-1].sqrt())


def measure_rankings(data: str, strong: str, seed: int) -> Iterator[pd.Series]:
    """Yield each ranking's Spearman correlation with the students' test accuracy.

    In the first trial the teachers share 200 clean rows. In the second each has its own 50 to 500.
    """
    features, labels = load_view(data, strong)
    generator, count = np.random.default_rng(seed), min(1_500, len(labels) // 3)
    pool, test, clean = np.split(generator.permutation(len(labels)), [count, 2 * count])
    views, classes = list(iter_teacher_views(data)), np.unique(labels)
    student = PrincipalComponents.from_pool(features[pool], kernel=False)
    xue_scores = [
        -compute_xue_metric(student, PrincipalComponents.from_pool(view[pool], kernel=False))
        for view in views
    ]
    for shares_rows in (True, False):
        records, pseudolabels = [], {}
        for index, view in enumerate(views):
            size = generator.choice([50, 100, 200, 500])
            rows = clean[:200] if shares_rows else generator.choice(clean, size, replace=False)
            teacher = LinearProbe(Ridge()).fit(view[rows], labels[rows], classes=classes)
            pseudolabels[index] = predicted = teacher.predict(view[pool]).numpy()
            probe = LinearProbe(Ridge()).fit(features[pool], predicted, classes=classes)
            records.append(
                {
                    "outcome": np.mean(probe.predict(features[test]).numpy() == labels[test]),
                    "confidence": float(teacher.probabilities(view[pool]).amax(1).mean()),
                    "feature count": view.shape[1],
                    "true accuracy": np.mean(predicted == labels[pool]),
                }
            )
        table = pd.DataFrame(records).assign(Xue=xue_scores)
        ranking = rank_teachers(features[pool], pseudolabels)
        table["rank_teachers"] = ranking.set_index("teacher")["score"]
        outcome = table.pop("outcome")
        correlations = {name: spearmanr(column, outcome)[0] for name, column in table.items()}
        regret = 100 * (outcome.max() - outcome[ranking["teacher"][0]])
        yield pd.Series({**correlations, "regret": regret})


def main() -> None:
    """Print one line for each case."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["accuracy", "ranking"])
    parser.add_argument("--only", default="", help="run the cases whose name contains this")
    parser.add_argument("--trials", type=int, default=60, help="subsets for each measured point")
    arguments = parser.parse_args()
    is_accuracy = arguments.benchmark == "accuracy"
    for *case, held_out in ACCURACY_CASES if is_accuracy else RANKING_CASES:
        name = ", ".join([*case, "held out" if held_out else "design"])
        if arguments.only not in name:
            continue
        if is_accuracy:
            result = measure_forecast_error(*case, arguments.trials)
        else:
            trials = [trial for seed in RANKING_SEEDS for trial in measure_rankings(*case, seed)]
            result = pd.DataFrame(trials).mean(skipna=False).to_dict()
        print(name, *(f"{key} {value:.3g}" for key, value in result.items()), sep=" | ", flush=True)


if __name__ == "__main__":
    main()
