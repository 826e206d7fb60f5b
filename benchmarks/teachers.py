"""Several label sources: `python -m benchmarks.teachers [--seeds N] [--record FILE]`.

It needs the `encoders` extra, snorkel, cleanlab, and $W2S_DATA with trec_rules, MNIST,
FashionMNIST and sst2. Only the TREC rules were written by people. The other sources are simulated:
each is fitted on labeled rows of its own, which are in no split.
"""

import argparse
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import RidgeClassifierCV
lazy from snorkel.labeling.model import LabelModel

from benchmarks.students import Trial, measure_accuracy
from benchmarks.suite import compute_features, read_dataset
from benchmarks.timing import print_table
from w2s_torch import W2SData, loop
from w2s_torch.encoders import Texts, encode

_CLEAN_ROWS, _POOL_ROWS, _TEST_ROWS = 100, 2500, 2000
_SOURCE_ROWS = 2000

type VoteBuilder = Callable[[str, np.random.Generator], np.ndarray]
"""Returns the [rows, sources] votes on a data set, with −1 for an abstention."""


@cache
def read_trec() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the MiniLM features, the labels and the 68 rules' votes of all TREC questions."""
    root = Path(os.environ["W2S_DATA"]) / "trec_rules"
    files = (root / f"{name}.jsonl.gz" for name in ("train", "valid", "test"))
    table = pd.concat(pd.read_json(file, lines=True) for file in files)
    features = encode(Texts(table["text"].tolist()), name="sentence-transformers/all-MiniLM-L6-v2")
    return features.float().numpy(), table["label"].to_numpy(), np.array(table["votes"].tolist())


def select_rules(data: str, generator: np.random.Generator, count: int) -> np.ndarray:
    """Return the votes of `count` random TREC rules."""
    votes = read_trec()[2]
    return votes[:, np.sort(generator.permutation(votes.shape[1])[:count])]


def fit_source(
    data: str, x: np.ndarray, row_count: int, coverage: float, generator: np.random.Generator
) -> np.ndarray:
    """Return the votes of a ridge classifier on `x`, which abstains where its margin is lowest."""
    rows = generator.permutation(_SOURCE_ROWS)[:row_count]
    model = RidgeClassifierCV(np.logspace(-3, 3, 7)).fit(x[rows], read_dataset(data)[1][rows])
    scores = model.decision_function(x)
    margin = abs(scores) if scores.ndim == 1 else np.diff(np.sort(scores)[:, -2:])[:, 0]
    return np.where(margin >= np.quantile(margin, 1 - coverage), model.predict(x), -1)


def vote_by_region(
    data: str, generator: np.random.Generator, view: str, count: int, coverage: float
) -> np.ndarray:
    """Return the votes of `count` classifiers, each on its own range of a view's columns."""
    regions = np.array_split(compute_features(data, view), count, axis=1)
    return np.stack([fit_source(data, x, 300, coverage, generator) for x in regions], 1)


def vote_by_view(
    data: str, generator: np.random.Generator, row_counts: dict[str, int], random_count: int = 0
) -> np.ndarray:
    """Return the votes of one classifier for each view, and of sources that vote at random."""
    votes = [
        fit_source(data, compute_features(data, view), count, 1.0, generator)
        for view, count in row_counts.items()
    ]
    votes += [generator.permutation(read_dataset(data)[1]) for _ in range(random_count)]
    return np.stack(votes, 1)


def vote_by_keyword(data: str, generator: np.random.Generator, count: int) -> np.ndarray:
    """Return the votes of the `count` words most associated with a class in 1,000 labeled rows."""
    texts, labels = read_dataset(data)
    has_word = CountVectorizer(binary=True, min_df=10).fit_transform(texts.get_display_items())
    rows = generator.permutation(_SOURCE_ROWS)[:1000]
    z_scores = (
        (labels[rows] - labels[rows].mean()) @ has_word[rows] / np.sqrt(has_word[rows].sum(0) + 3)
    )
    z_scores = np.asarray(z_scores).ravel()
    words = np.argsort(-abs(z_scores))[:count]
    return np.where(has_word[:, words].toarray(), z_scores[words] > 0, -1)


@dataclass(frozen=True)
class VoteTask:
    """A data set, its sources and the student's view.

    Attributes:
        held_out: The task was not used in the design of the label model or of its use in `Auto`.
    """

    data: str
    sources: str
    strong: str
    build_votes: VoteBuilder
    held_out: bool = False

    @property
    def name(self) -> str:
        return f"{self.data}, {self.sources} → {self.strong}"

    def load(self, seed: int) -> W2SData:
        votes = self.build_votes(self.data, np.random.default_rng(seed))
        if self.data == "TREC":
            (features, labels, _), start = read_trec(), 0
        else:
            features, labels = compute_features(self.data, self.strong), read_dataset(self.data)[1]
            start = _SOURCE_ROWS
        return W2SData.from_arrays(
            strong=features[start:],
            weak_votes=votes[start:],
            label=labels[start:],
            unlabeled=-1,
            n=_CLEAN_ROWS,
            m=_POOL_ROWS,
            n_test=_TEST_ROWS,
            seed=seed,
        )


def bind_regions(view: str, count: int, coverage: float) -> VoteBuilder:
    return partial(vote_by_region, view=view, count=count, coverage=coverage)


_MIXED_VIEWS = partial(vote_by_view, row_counts={"3×3": 100, "4×4": 100, "7×7": 300})
_RANDOM_VIEWS = partial(vote_by_view, row_counts={"4×4": 100, "5×5": 200}, random_count=3)
TASKS = (
    VoteTask("TREC", "68 rules", "MiniLM", partial(select_rules, count=68)),
    VoteTask("MNIST", "4 bands, 30% coverage", "ResNet-18", bind_regions("14×14", 4, 0.3)),
    VoteTask("Fashion", "3 resolutions", "ResNet-18", _MIXED_VIEWS),
    VoteTask("SST-2", "40 keywords", "MiniLM", partial(vote_by_keyword, count=40)),
    VoteTask("TREC", "20 of the rules", "MiniLM", partial(select_rules, count=20), True),
    VoteTask("MNIST", "2 resolutions and 3 random", "random", _RANDOM_VIEWS, True),
    VoteTask("Fashion", "7 bands, 20% coverage", "random", bind_regions("14×14", 7, 0.2), True),
    VoteTask(
        "SST-2",
        "4 quarters of MiniLM, 50% coverage",
        "MiniLM",
        bind_regions("MiniLM", 4, 0.5),
        True,
    ),
)


class VoteTrial(Trial):
    """One task at one seed. The baselines train on the pool rows that have a vote."""

    @cached_property
    def majority(self) -> loop.MethodInput:
        return self.inputs.with_majority_vote()

    def score_votes(self, inputs: loop.MethodInput) -> float:
        """Score a teacher on all test rows, with its most frequent class where it abstains."""
        indices = inputs.teacher.predict(self.data.test).class_indices
        default = inputs.teacher_predictions.class_indices.mode().values
        return self.compute_accuracy(torch.where(indices < 0, default, indices))

    def score_tuned_probe(self, labels: torch.Tensor) -> float:
        """Score the probe and penalty with the best cross-validated accuracy on `labels`."""
        runner, pool = self.inputs.runner, self.inputs.pool
        return self.score_learner(loop.Auto().fit_reference("probe", runner, None, pool, labels))

    def score_snorkel(self) -> float:
        votes = self.inputs.pool.source_outputs.numpy()
        model = LabelModel(len(self.data.task.classes), verbose=False)
        model.fit(self.data.pool.source_outputs.numpy(), n_epochs=500, seed=0, progress_bar=False)
        labels = model.predict(votes, tie_break_policy="random")
        return self.score_tuned_probe(torch.from_numpy(labels).long())


BASELINES: dict[str, Callable[[VoteTrial], float]] = {
    "majority + probe": lambda trial: trial.score_tuned_probe(
        trial.majority.teacher_predictions.class_indices
    ),
    "Snorkel + probe": VoteTrial.score_snorkel,
    "cleanlab": lambda trial: trial.score_cleanlab(trial.majority),
    "strong_clean": lambda trial: trial.score_reference("strong_clean"),
}
SCORERS: dict[str, Callable[[VoteTrial], float]] = {
    "majority": lambda trial: trial.score_votes(trial.majority),
    "label model": lambda trial: trial.score_votes(trial.inputs),
    **BASELINES,
    "none": lambda trial: trial.score_method(loop.Auto("none")),
    "select": lambda trial: trial.score_method(loop.Auto("select")),
    "train": lambda trial: trial.score_method(loop.Auto("train")),
}


def print_results(accuracy: pd.DataFrame) -> None:
    """Print each task's accuracies, and the margins over the baselines in points."""
    percent = 100 * accuracy
    margins = pd.DataFrame(
        {
            "none − majority": percent["none"] - percent["majority"],
            "none − (majority + probe)": percent["none"] - percent["majority + probe"],
            "train − best baseline": percent["train"] - percent[list(BASELINES)].max(axis=1),
        }
    )
    names = {task.name: task.name + " †" * task.held_out for task in TASKS}
    is_held_out = np.array([task.held_out for task in TASKS])
    for table, style in ((percent, ".1f"), (margins, "+.1f")):
        rows = dict(table.rename(names).iterrows())
        rows |= {"mean": table.mean(), "mean of †": table[is_held_out].mean()}
        cells = ([name, *(format(x, style) for x in row)] for name, row in rows.items())
        print_table(["task", *table.columns], cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--record", type=Path)
    options = parser.parse_args()
    print_results(measure_accuracy(TASKS, SCORERS, VoteTrial, options.seeds, options.record))


if __name__ == "__main__":
    main()
