import base64
import json
import re
import xml.etree.ElementTree as ElementTree

import numpy as np
import pytest
import yaml

from w2s_torch import LinearProbe, W2SData, weak_to_strong
from w2s_torch.evaluation import intervals
from w2s_torch.solvers import GradientDescent, Ridge

CLASSES = np.array(["<script>document.title='ran'</script>", '</pre>$x^$ & "co"', "猫"])
HYDRA_RECORD = "hydra: {job: {name: w2s}, runtime: {choices: {data: file}, config_sources: []}}"


@pytest.fixture(scope="session")
def arrays():
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=700)
    x = (rng.normal(size=(3, 24))[y] + 1.8 * rng.normal(size=(700, 24))).astype("float32")
    return {"weak": x[:, :6], "strong": x, "label": CLASSES[y]}


@pytest.fixture(scope="session")
def result(arrays):
    data = W2SData.from_arrays(**arrays, n=30, n_test=300, seed=0)
    return weak_to_strong(data, LinearProbe(Ridge()), LinearProbe(GradientDescent(epochs=5)))


@pytest.fixture
def add_job(result, tmp_path):
    """Return a function that writes a finished job of `w2s -m` with the given exact accuracies."""

    def write_job(overrides, weak=0.6, student=0.7, ceiling=0.9, name=None, entries=(), **config):
        directory = tmp_path / "runs" / (name or str(len(list(tmp_path.glob("runs/*")))))
        (directory / ".hydra").mkdir(parents=True)
        accuracy = {"weak": weak, "student": student, "ceiling": ceiling, "strong_clean": 0.8}
        summary = result.summary.to_dict() | intervals.summarize_exact_accuracy(accuracy)
        summary |= {"accuracy": accuracy, "exact": True, "gain_interval": None, "curves": {}}
        summary |= {"pgr_interval": None, "errors": {"copied": 0.2, "fixed": 0.2, "added": 0.1}}
        summary["config"] = {"seed": 0, **overrides, **config}
        (directory / "result.json").write_text(json.dumps(summary | dict(entries)))
        overrides = [f"{key}={value}" for key, value in overrides.items()]
        (directory / ".hydra/overrides.yaml").write_text(yaml.safe_dump(overrides))
        (directory / ".hydra/hydra.yaml").write_text(HYDRA_RECORD)
        return directory

    return write_job


@pytest.fixture(scope="session")
def read_figure_texts():
    """Return a function that extracts the text elements of each figure in an HTML page."""

    def read_texts(page):
        images = re.findall(r'src="data:image/svg\+xml;base64,([^"]+)"', page)
        trees = [ElementTree.fromstring(base64.b64decode(image)) for image in images]
        return [[node.text for node in tree.findall(".//{*}text")] for tree in trees]

    return read_texts
