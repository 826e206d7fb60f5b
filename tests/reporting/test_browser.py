import html
import json
import os
import re
import shutil
import subprocess

import pytest

from w2s_torch.reporting import write_report

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="there is no chromium on PATH")

FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--window-size=900,900"),
    *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
]
INSPECTION_SCRIPT = """<script>addEventListener("load", () => {
  const table = document.querySelector(".sortable");
  [...table?.rows[0].cells ?? []].find(cell => cell.textContent === "gain")?.click();
  document.body.textContent = JSON.stringify({
    title: document.title,
    text: document.body.innerText,
    images: [...document.images].map(image => image.naturalWidth),
    requests: performance.getEntriesByType("resource").length,
    overflow: document.documentElement.scrollWidth - document.documentElement.clientWidth,
    order: [...table?.tBodies[0].rows ?? []].map(row => row.cells[1].textContent),
  });
});</script>"""


def inspect_page(page, tmp_path):
    """Load `page` in a browser, sort its first table by gain, and return the DOM's state."""
    instrumented_page = tmp_path / "page.html"
    instrumented_page.write_text(
        page.read_text(encoding="utf-8") + INSPECTION_SCRIPT, encoding="utf-8"
    )
    command = [CHROMIUM, *FLAGS, f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
    outcome = subprocess.run(
        [*command, instrumented_page.as_uri()], capture_output=True, check=True, timeout=180
    )
    state = json.loads(html.unescape(re.search("<body>(.*)</body>", outcome.stdout.decode())[1]))
    assert state["title"].startswith("w2s") and state["requests"] == state["overflow"] == 0
    assert len(state["images"]) >= 3 and all(state["images"])
    return state


def test_run_page_loads_and_escapes_class_names(result, tmp_path):
    state = inspect_page(result.save(tmp_path / "run") / "report.html", tmp_path)
    assert all(name in state["text"] for name in result.summary.task.classes)


def test_sweep_page_loads_sorts_and_escapes_values(add_job, tmp_path):
    name = "\"><script>document.title='ran'</script>\x01"
    for path, shift in ((name, 0), ("b" * 300, 0.005)):
        for m, student in ((10, 0.5), (200, 0.8), (3000, 0.7)):
            add_job({"data.path": path, "data.m": m}, student=student + shift)
    state = inspect_page(write_report(tmp_path / "runs"), tmp_path)
    assert "<script>" in state["text"]
    assert state["order"] == ["200", "200", "3000", "3000", "10", "10"]
