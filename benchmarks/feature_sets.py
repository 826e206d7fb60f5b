"""The real and synthetic feature sets that the solvers are timed on."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from torchvision import datasets

from w2s_torch.encoders import Images, Texts, encode

LabeledFeatures = tuple[np.ndarray, np.ndarray]


def _load_images(name: str, row_count: int, encoder: str, **settings: int) -> LabeledFeatures:
    data = getattr(datasets, name)(os.environ["W2S_DATA"])
    features = encode(Images(data.data[:row_count].numpy()), encoder, **settings)
    return features.float().numpy(), data.targets[:row_count].numpy()


def _load_digit_parity() -> LabeledFeatures:
    x, y = _load_images("MNIST", 60_000, "pixels")
    return x, y % 2


def _load_sentences(row_count: int, encoder: str) -> LabeledFeatures:
    path = Path(os.environ["W2S_DATA"]) / "sst2" / "train.tsv"
    table = pd.read_csv(path, sep="\t", names=["text", "label"], quoting=3, nrows=row_count)
    return encode(Texts(table["text"].tolist()), encoder).float().numpy(), table["label"].to_numpy()


def _load_queries(row_count: int) -> LabeledFeatures:
    table = pd.read_csv(Path(os.environ["W2S_DATA"]) / "banking77" / "train.csv.gz")
    table = table.sample(row_count, random_state=0)
    features = encode(Texts(table["text"].tolist()), "tfidf", features=3_000)
    return features.float().numpy(), pd.factorize(table["category"])[0]


def _make_synthetic(
    row_count: int, feature_count: int, class_count: int, dtype: type
) -> LabeledFeatures:
    """Generate correlated features with variances ∝ 1/rank, and noisy linear labels."""
    generator = np.random.default_rng(row_count + feature_count)
    mixing = (
        generator.normal(size=(feature_count, feature_count))
        / np.sqrt(np.arange(1, feature_count + 1))[:, None]
    )
    x = generator.normal(size=(row_count, feature_count)) @ mixing
    scores = x @ generator.normal(size=(feature_count, class_count))
    y = (4 * scores / scores.std() + generator.gumbel(size=scores.shape)).argmax(1)
    return (x / x.std()).astype(dtype), y


FEATURE_SETS: dict[str, Callable[[], LabeledFeatures]] = {
    "MNIST pixels, odd or even": _load_digit_parity,
    "Fashion-MNIST pixels": partial(_load_images, "FashionMNIST", 20_000, "pixels"),
    "MNIST, ResNet-18": partial(_load_images, "MNIST", 10_000, "timm/resnet18.a1_in1k", size=32),
    "MNIST, random network": partial(_load_images, "MNIST", 1_000, "random"),
    "SST-2, MiniLM": partial(_load_sentences, 3_000, "sentence-transformers/all-MiniLM-L6-v2"),
    "synthetic, float64": partial(_make_synthetic, 30_000, 256, 5, np.float64),
    "synthetic, many classes": partial(_make_synthetic, 10_000, 384, 100, np.float32),
    "synthetic, wide": partial(_make_synthetic, 1_500, 4_096, 10, np.float32),
    # No constant of the solvers was chosen on the sets below.
    "held out: Banking77, TF-IDF": partial(_load_queries, 2_000),
    "held out: Fashion-MNIST, random network": partial(
        _load_images, "FashionMNIST", 2_000, "random", features=2_700
    ),
    "held out: synthetic, binary": partial(_make_synthetic, 800, 6_000, 2, np.float32),
}
