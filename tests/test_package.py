"""The structure of the package: distribution, import cost, exports and dependencies."""

import importlib
import inspect
import subprocess
import sys
import tomllib
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

ROOT = Path(__file__).parent.parent


def test_every_subpackage_is_listed_for_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    files = [*ROOT.glob("w2s_torch/**/*.py"), *ROOT.glob("w2s_torch/**/templates/*")]
    directories = {path.parent.relative_to(ROOT).parts for path in files}
    directories |= {
        ("w2s_torch", *p.parent.relative_to(ROOT).parts) for p in ROOT.glob("conf/**/*.yaml")
    }
    assert {".".join(directory) for directory in directories} == set(listed)


def test_package_does_not_import_torch_and_theory_does_not_import_lightning():
    script = """
import sys, w2s_torch, w2s_torch.theory as theory
theory.SubsetEnsemble(theory.BiLevel(2, 0.6, 0.6), theory.BiLevel(1.4, 0.9, 0.5))
assert "torch" not in sys.modules
[getattr(theory, name) for name in theory.__all__]
assert "lightning" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_all_lists_exactly_the_public_names():
    paths = [path for path in ROOT.glob("w2s_torch/**/__init__.py") if "lazy " in path.read_text()]
    assert paths
    for path in paths:
        package = importlib.import_module(".".join(path.parent.relative_to(ROOT).parts))
        values = {name: getattr(package, name) for name in dir(package) if name[0] != "_"}
        public = {name for name, value in values.items() if not inspect.ismodule(value)}
        assert public == set(package.__all__)
        assert not public & {
            file.stem for file in path.parent.iterdir()
        }  # a submodule would shadow it


def test_modules_have_no_import_cycle():
    """Lazy, function-level and type-checking imports count too."""
    graph = grimp.build_graph("w2s_torch", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "w2s_torch.utils.devices" in imports["w2s_torch.utils.distributed"]  # a lazy import
    TopologicalSorter(imports).prepare()
