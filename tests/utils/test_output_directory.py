"""The transaction that publishes a command's files."""

import errno
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import pytest

from w2s_torch import InputError
from w2s_torch.utils.output_directory import OutputDirectory
from w2s_torch.utils.output_manifest import MANIFEST, read_manifest
from w2s_torch.utils.write_policy import WritePolicy, compute_file_digest

OLD = {"a.csv": "old", "curves/stale.csv": "old", "result.json": "old"}
NEW = {"a.csv": "new", "curves/b.csv": "new", "result.json": "new"}


def publish_files(directory, files, policy=None, before_commit=lambda: None):
    with OutputDirectory(directory, policy) as outputs:
        for name, text in files.items():
            path = outputs.staging / name.replace("result.json", "result.json.last")
            path.parent.mkdir(exist_ok=True)
            path.write_text(text)
        before_commit()


def read_files(directory):
    paths = (path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
    return {
        path.as_posix(): (directory / path).read_text()
        for path in paths
        if not path.parts[0].startswith(".w2s-")
    }


def test_commit_removes_only_unmodified_stale_outputs(tmp_path):
    publish_files(tmp_path, OLD | {"edited.csv": "old", "input.csv": "old"})
    user_files = {"edited.csv": "user", "curves/analysis.csv": "user"}
    for name, text in user_files.items():
        (tmp_path / name).write_text(text)
    publish_files(tmp_path, NEW, WritePolicy(inputs=[tmp_path / "input.csv"]))
    assert read_files(tmp_path) == NEW | user_files | {"input.csv": "old"}


@pytest.mark.parametrize("origin", ["user", "edited", "other command"])
def test_foreign_file_requires_overwrite(tmp_path, origin):
    if origin != "user":
        publish_files(tmp_path, OLD, WritePolicy("w2s" if origin == "edited" else "w2s-phase"))
    if origin != "other command":
        (tmp_path / "a.csv").write_text("user")
    before = read_files(tmp_path), sorted(tmp_path.rglob("*"))
    with pytest.raises(InputError, match=r"a\.csv exists already.*overwrite=true"):
        publish_files(tmp_path, NEW)
    assert (read_files(tmp_path), sorted(tmp_path.rglob("*"))) == before
    publish_files(tmp_path, NEW, WritePolicy(overwrite=True))
    assert NEW.items() <= read_files(tmp_path).items()


@pytest.mark.parametrize("alias", ["symlink", "hard link", "directory"])
def test_input_is_never_replaced(tmp_path, alias):
    directory, path = tmp_path / "run", tmp_path / "input"
    directory.mkdir()
    (directory / "a.csv").write_text("input")
    if alias == "hard link":
        path.hardlink_to(directory / "a.csv")
    else:
        path.symlink_to(directory / "a.csv" if alias == "symlink" else directory)
    with pytest.raises(InputError, match="input"):
        publish_files(directory, NEW, WritePolicy(overwrite=True, inputs=[path]))
    assert read_files(directory) == {"a.csv": "input"}


def test_error_or_kill_at_any_rename_preserves_the_earlier_run(tmp_path, monkeypatch):
    directory, replace, snapshots = tmp_path / "run", Path.replace, []
    publish_files(directory, OLD)

    def replace_or_fail(source, destination):
        nonlocal remaining_count
        remaining_count -= 1
        if remaining_count == -1:  # the copy is what a kill at this point would leave
            snapshots.append(shutil.copytree(directory, tmp_path / f"killed-{len(snapshots)}"))
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace(source, destination)

    monkeypatch.setattr(Path, "replace", replace_or_fail)
    for rename_index in range(20):
        remaining_count = rename_index
        try:
            publish_files(directory, NEW)
            break
        except OSError:
            assert read_files(directory) == OLD and not list(directory.glob(".w2s-staging-*"))
    monkeypatch.undo()
    assert read_files(directory) == NEW and len(snapshots) == 10
    for snapshot in snapshots:
        assert read_files(snapshot) == OLD or not (snapshot / "result.json").exists()
        with pytest.raises(ZeroDivisionError):
            publish_files(snapshot, NEW, before_commit=lambda: 1 / 0)
        assert read_files(snapshot) == OLD and not list(snapshot.glob(".w2s-staging-*"))


def test_concurrent_commits_leave_the_files_of_one(tmp_path):
    candidates = [{name: str(index) for name in (*NEW, f"{index}.csv")} for index in range(4)]
    barrier = Barrier(len(candidates), timeout=60)
    with ThreadPoolExecutor(len(candidates)) as pool:
        list(pool.map(lambda files: publish_files(tmp_path, files, None, barrier.wait), candidates))
    assert read_files(tmp_path) in candidates


def test_manifest_entries_outside_the_directory_are_ignored(tmp_path):
    (outside := tmp_path / "notes.txt").write_text("user")
    (directory := tmp_path / "run").mkdir()
    entry = {"command": "w2s", "sha256": compute_file_digest(outside)}
    files = {"../notes.txt": entry, str(outside): entry}
    (directory / MANIFEST).write_text(json.dumps({"format": 1, "files": files}))
    publish_files(directory, NEW)
    assert outside.exists() and read_manifest(directory).keys() == NEW.keys()
