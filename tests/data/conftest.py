"""Small inputs, and tiny models with random weights, for the tests of data and encoders."""

import numpy as np
import pytest
from PIL import Image

from tests.conftest import WORDS


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("W2S_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def arrays():
    generator = np.random.default_rng(0)
    class_indices = generator.integers(3, size=120)
    strong = (3 * np.eye(3, 12)[class_indices] + generator.normal(size=(120, 12))).astype(
        np.float32
    )
    weak = (strong[:, :2] + generator.normal(size=(120, 2))).astype(np.float32)
    return {"strong": strong, "weak": weak, "label": np.array(["ant", "bee", "cat"])[class_indices]}


@pytest.fixture
def reviews():
    generator = np.random.default_rng(0)
    labels = generator.integers(2, size=80)
    texts = [
        " ".join([*generator.choice(WORDS[6:], generator.integers(2, 9)), WORDS[3 * y + row % 3]])
        for row, y in enumerate(labels)
    ]
    return texts, [("pos", "neg")[y] for y in labels]


@pytest.fixture
def photos(tmp_path):
    """Reddish and bluish images of many sizes, in one directory per class."""
    generator = np.random.default_rng(0)
    for row in range(60):
        pixels = generator.integers(150, size=(20 + row % 7, 30 - row % 5, 3), dtype=np.uint8)
        pixels[..., 2 * (row % 2)] += 100
        directory = tmp_path / "photos" / ("red", "blue")[row % 2]
        directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(directory / f"{row}.png")
    return tmp_path / "photos"
