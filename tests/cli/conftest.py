import numpy as np
import pytest

from tests.data.conftest import arrays, photos, reviews  # noqa: F401
from tests.sweeps import helpers


@pytest.fixture
def file_data(tmp_path):
    """Write a small `e.npz`, skip page rendering, and yield the overrides that read the file."""
    np.savez(tmp_path / "e.npz", **helpers.make_arrays(rows=90))
    with helpers.skip_html_rendering():
        yield "data=file", "data.path=e.npz", "data.n=30"
