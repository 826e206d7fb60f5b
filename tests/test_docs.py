"""Every Python and shell block of the docs runs, and every relative link resolves.

A block after `<!-- not run: REASON -->` is skipped. One after `<!-- file: PATH -->` is written to
PATH in the working directory, from which modules can be imported.
"""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
CODE_BLOCK = re.compile(
    r"(?P<skip><!-- not run: [^\n]+ -->\s*)?(?:<!-- file: (?P<path>\S+) -->\s*)?"
    r"```(?P<language>python|bash|yaml)\n(?P<code>.*?)```",
    re.DOTALL,
)


def read_code_blocks(page):
    matches = CODE_BLOCK.finditer(page.read_text(encoding="utf-8"))
    return [
        match.group("path", "language", "code")
        for match in matches
        if not match["skip"] and (match["path"] or match["language"] != "yaml")
    ]


@pytest.mark.example
@pytest.mark.parametrize("page", list(filter(read_code_blocks, PAGES)), ids=lambda page: page.stem)
def test_examples_run(page, run_cli, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    namespace = {"__name__": "__main__"}
    for path, language, code in read_code_blocks(page):
        if path:
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text(code, encoding="utf-8")
            monkeypatch.syspath_prepend(tmp_path)  # also invalidates the import caches
            continue
        if language == "python":
            exec(compile(code, str(page), "exec"), namespace)
            continue
        for line in code.replace("\\\n", " ").splitlines():
            arguments = shlex.split(line, comments=True)
            if arguments and arguments[0].startswith("w2s") and not set(line) & set("$*|>"):
                assert run_cli(*arguments).code == 0  # in this process, which saves the imports
            elif arguments:
                subprocess.run(["bash", "-c", line], check=True)


def test_relative_links_resolve():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
