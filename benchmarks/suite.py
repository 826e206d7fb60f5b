"""Fifteen weak-to-strong tasks on MNIST, Fashion-MNIST, digits and SST-2.

The five tasks marked `held_out` took no part in the design of `Auto`. The data is read from the
directory that `W2S_DATA` names, and the pretrained features come from the encoders' cache.
"""

import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from w2s_torch import W2SData
from w2s_torch.encoders import encode
from w2s_torch.sources.builtin import Digits, FashionMnist, Mnist
from w2s_torch.sources.text import TextFile

SEEDS = range(5)
_MAX_ROWS = 16_000
_POOL_SIZE = 4_000
_VIEWS: dict[str, dict[str, Any]] = {
    **{f"{side}×{side}": {"name": "pooled", "size": side} for side in (3, 4, 5, 7, 14)},
    "pixels": {"name": "pixels"},
    "random": {"name": "random", "features": 576},
    "ResNet-18": {"name": "timm/resnet18.a1_in1k", "size": 64},
    "TF-IDF": {"name": "tfidf"},
    "MiniLM": {"name": "sentence-transformers/all-MiniLM-L6-v2"},
}


@dataclass(frozen=True)
class BenchmarkTask:
    """A data set, two views of it, and a number of clean rows.

    Attributes:
        parity: The label is whether the class number is odd.
        imbalance: The ratio of the first class to the last; those between fall geometrically.
        weak_columns: The teacher sees only this many columns of its view.
        held_out: The task was not used in the design of `Auto`.
    """

    data: str
    weak: str
    strong: str
    n: int
    parity: bool = False
    imbalance: int = 1
    weak_columns: int | None = None
    held_out: bool = False

    @property
    def name(self) -> str:
        weak = self.weak + (f"[:{self.weak_columns}]" if self.weak_columns else "")
        kind = " parity" * self.parity + f" {self.imbalance}:1" * (self.imbalance > 1)
        return f"{self.data}{kind}, {weak} → {self.strong}, n={self.n}"

    def load(self, seed: int) -> W2SData:
        label = read_dataset(self.data)[1]
        label = label % 2 if self.parity else label
        keep_probability = float(self.imbalance) ** -(label / label.max())
        rows = np.flatnonzero(np.random.default_rng(seed).random(len(label)) < keep_probability)
        n_test = min(2_000, len(rows) // 3)
        return W2SData.from_arrays(
            weak=compute_features(self.data, self.weak)[rows, : self.weak_columns],
            strong=compute_features(self.data, self.strong)[rows],
            label=label[rows],
            n=self.n,
            m=min(_POOL_SIZE, len(rows) - n_test - self.n),
            n_test=n_test,
            seed=seed,
        )


TASKS = (
    BenchmarkTask("digits", "4×4", "random", 100),
    BenchmarkTask("MNIST", "4×4", "ResNet-18", 50),
    BenchmarkTask("MNIST", "7×7", "random", 200),
    BenchmarkTask("MNIST", "7×7", "ResNet-18", 2000),
    BenchmarkTask("MNIST", "4×4", "ResNet-18", 300, parity=True, imbalance=10),
    BenchmarkTask("Fashion", "4×4", "ResNet-18", 200),
    BenchmarkTask("Fashion", "7×7", "14×14", 1000),
    BenchmarkTask("Fashion", "4×4", "random", 500, imbalance=10),
    BenchmarkTask("SST-2", "TF-IDF", "MiniLM", 200),
    BenchmarkTask("SST-2", "TF-IDF", "MiniLM", 2000),
    BenchmarkTask("digits", "3×3", "pixels", 50, held_out=True),
    BenchmarkTask("MNIST", "5×5", "ResNet-18", 1000, imbalance=10, held_out=True),
    BenchmarkTask("Fashion", "5×5", "random", 100, held_out=True),
    BenchmarkTask("SST-2", "TF-IDF", "MiniLM", 600, held_out=True),
    BenchmarkTask("SST-2", "MiniLM", "MiniLM", 1000, weak_columns=192, held_out=True),
)


@cache
def read_dataset(data: str) -> tuple[Any, np.ndarray]:
    """Return the first 16,000 inputs of a data set, and their labels."""
    root = os.environ["W2S_DATA"]
    if data == "SST-2":
        source = TextFile(path=Path(root) / "sst2" / "train.tsv", header=["text", "label"])
    else:
        source = (
            Digits()
            if data == "digits"
            else {"MNIST": Mnist, "Fashion": FashionMnist}[data](root=root)
        )
    raw = source.read()
    count = min(len(raw.inputs), _MAX_ROWS)
    return raw.inputs.select(range(count)), np.asarray(raw.arrays["label"][:count]).astype(int)


@cache
def compute_features(data: str, view: str) -> np.ndarray:
    """Return the [rows, d] features of one view of a data set."""
    return encode(read_dataset(data)[0], **_VIEWS[view]).float().numpy()
