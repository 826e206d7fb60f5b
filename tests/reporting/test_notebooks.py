import json
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))


def list_outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def count_figures(notebook):
    return sum("image/png" in output.get("data", {}) for output in list_outputs(notebook))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_stored_notebook_has_figures_and_no_local_path(path):
    notebook = nbformat.read(path, as_version=4)
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")
    assert count_figures(notebook) and path.stat().st_size < 300_000
    texts = [
        output.get("text") or output.data.get("text/plain") for output in list_outputs(notebook)
    ]
    assert not re.search(r"/(tmp|home|root|Users)/|site-packages", json.dumps(texts))


@pytest.mark.example
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs_without_stderr_and_draws_its_figures(path, tmp_path, monkeypatch, request):
    notebook = nbformat.read(path, as_version=4)
    if "W2S_DATA" in path.read_text(encoding="utf-8"):
        monkeypatch.setenv("W2S_DATA", str(request.getfixturevalue("real_data").resolve()))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    expected_count = count_figures(notebook)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    assert count_figures(notebook) == expected_count
    stderr = [output.text for output in list_outputs(notebook) if output.get("name") == "stderr"]
    progress_line = r"\w+: step \d+/\d+, loss [\d.]+\n"
    assert not re.sub(progress_line, "", "".join(stderr))
