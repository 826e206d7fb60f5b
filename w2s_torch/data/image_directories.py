"""Reading a directory of images: ROOT/CLASS/image, or ROOT/SPLIT/CLASS/image."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
lazy from PIL import Image

from w2s_torch.data.error_context import format_values
from w2s_torch.data.splits import SPLITS
from w2s_torch.utils.errors import InputError

# A file with one of these suffixes is an error if it cannot be decoded. Others are probed.
_IMAGE_SUFFIX = re.compile(r"\.(jpe?g|jpe|jfif|a?png|avif|bmp|gif|tiff?|webp|p[bgnp]m|jp2|tga)")
# Pillow identifies these formats, but needs an external program or a handler to decode them.
_EXTERNAL_FORMATS = ("BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF")
_UNLABELED_NAMES = ("unlabeled", "unlabelled")
_SPLIT_ALIASES = {
    **{name: name for name in SPLITS},
    "training": "train",
    "testing": "test",
    **dict.fromkeys(("eval", "evaluation"), "eval"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
}
_HELD_OUT_SPLITS = ("test", "eval", "val")  # the first that is present is the test split
_MAX_LISTED_FILES = 50


def is_image_file(path: Path) -> bool:
    """Return whether `path` has a common image suffix, or a signature that Pillow can decode."""
    if _IMAGE_SUFFIX.fullmatch(path.suffix.lower()):
        return True
    if not path.is_file():
        return False
    Image.init()
    formats = [
        name
        for name, (_, check_signature) in Image.OPEN.items()
        if check_signature and name not in _EXTERNAL_FORMATS
    ]
    try:
        with Image.open(path, formats=formats):
            return True
    except OSError, RuntimeError, ValueError, Image.DecompressionBombError:
        return False


def list_images(root: Path) -> tuple[list[Path], list[Path]]:
    """List the files below a directory, following symbolic links.

    Names that start with "." and directories that start with "__" are skipped.

    Args:
        root: The directory to search.

    Returns:
        The image files and the other files, each sorted and relative to `root`.
    """
    paths = []
    for directory_name, subdirectories, file_names in os.walk(root, followlinks=True):
        directory = Path(directory_name)
        symlink_cycles = (
            name
            for name in subdirectories
            if directory.resolve().is_relative_to((directory / name).resolve())
        )
        subdirectories[:] = {
            name for name in subdirectories if not name.startswith((".", "__"))
        } - set(symlink_cycles)
        paths += [
            directory.relative_to(root) / name for name in file_names if not name.startswith(".")
        ]
    images: list[Path] = []
    other_files: list[Path] = []
    for path in sorted(paths, key=lambda path: path.parts):
        (images if is_image_file(root / path) else other_files).append(path)
    return images, other_files


def require_images(root: Path, images: Sequence[Path], other_files: Sequence[Path]) -> None:
    """Check that a directory contains images.

    Args:
        root: The directory, for the error message.
        images: The image files that `list_images(root)` found.
        other_files: The other files that it found, which the error message lists.

    Raises:
        InputError: `images` is empty.
    """
    if not images:
        details = f" {describe_skipped_files(other_files)}" if other_files else ""
        raise InputError(
            f"{root} contains no images that Pillow can read. Check the path.{details}"
        )


def describe_skipped_files(paths: Sequence[Path]) -> str:
    """Return a sentence that counts `paths` by suffix and names them, rarest suffix first."""
    suffix_counts = Counter(path.suffix.lower() for path in paths)
    counts = ", ".join(
        f"{count:,} {key or 'without suffix'}" for key, count in suffix_counts.items()
    )
    ordered = sorted(paths, key=lambda path: suffix_counts[path.suffix.lower()])
    names = ", ".join(path.as_posix() for path in ordered[:_MAX_LISTED_FILES])
    ellipsis = ", …" if len(paths) > _MAX_LISTED_FILES else "."
    return (
        f"{len(paths):,} files are not images that Pillow can read, and are skipped ({counts}): "
        f"{names}{ellipsis}"
    )


def annotate_by_directory(
    images: list[Path], root: Path, class_level: int | None = None
) -> dict[str, NDArray]:
    """Derive each image's `id`, `label` and, under split directories, `split` from its path.

    Args:
        images: Paths relative to `root`.
        root: Named in error messages.
        class_level: The directory level that names the class, where 1 is directly below `root`.
            By default 2 under split directories, and otherwise 1.

    Returns:
        Arrays [images]. An image above the class level, or below `unlabeled`, has the label "".

    Raises:
        InputError: `class_level` is None and more than one level could name the class.
    """
    directories = [path.parts[:-1] for path in images]
    arrays = {"id": np.array([path.as_posix() for path in images])}
    top_names = {
        parts[0] for parts in directories if parts and parts[0].lower() not in _UNLABELED_NAMES
    }
    splits = {} if class_level == 1 else _match_splits(top_names, root)
    if splits:
        arrays["split"] = np.array([splits.get("".join(p[:1]), "pool") for p in directories])
    level = class_level or (2 if splits else 1)
    class_paths = [
        ()
        if any(name.lower() in _UNLABELED_NAMES for name in parts[:level])
        else parts[level - 1 :]
        for parts in directories
    ]
    if class_level is None:
        _require_unambiguous_level(set(class_paths), level, root)
    elif not any(class_paths):
        raise InputError(
            f"data.class_level={class_level}, but no image in {root} is that many directories "
            "deep. Set a lower level."
        )
    return arrays | {"label": np.array(["".join(parts[:1]) for parts in class_paths])}


def _match_splits(names: set[str], root: Path) -> dict[str, str]:
    """Map each directory name to its split, or return {} unless all of them name splits."""
    aliases = {
        name: _SPLIT_ALIASES.get(re.sub(r"[ _-]?(set|data|images)$", "", name.lower()), "")
        for name in names
    }
    if other_names := [name for name, alias in aliases.items() if not alias]:
        if {"train", "test"} <= set(aliases.values()):
            raise InputError(
                f"{root} has train and test directories, and also {min(other_names)}. Move it out "
                "of data.root, or set data.class_level=1 if all of them are classes."
            )
        return {}
    held_out = [split for split in _HELD_OUT_SPLITS if split in aliases.values()]
    splits = dict.fromkeys(held_out, "train") | dict.fromkeys(held_out[:1], "test")
    return {name: splits.get(alias, alias) for name, alias in aliases.items()}


def _require_unambiguous_level(class_paths: set[tuple[str, ...]], level: int, root: Path) -> None:
    """Raise if the directories at `level` share subdirectory names that could be the classes."""
    class_names = sorted({parts[0] for parts in class_paths if parts})
    for depth in range(1, max(map(len, class_paths))):
        parents: dict[str, set[str]] = defaultdict(set)
        for parts in class_paths:
            if len(parts) > depth:
                parents[parts[depth]].add(parts[0])
        if len(parents) > 1 and max(map(len, parents.values())) >= min(len(class_names), 2):
            raise InputError(
                f"{root}: the directories {format_values(class_names)} contain the subdirectories "
                f"{format_values(sorted(parents))}. Which level names the class? Set "
                f"data.class_level={level} for the former, or data.class_level={level + depth} "
                "for the latter."
            )
