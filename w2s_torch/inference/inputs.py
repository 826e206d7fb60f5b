"""Reading the inputs of a saved student from a file or a directory of images."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from w2s_torch.data.choice_columns import ChoiceColumns
from w2s_torch.data.choices import Choices
from w2s_torch.data.error_context import MissingColumnError
from w2s_torch.data.features import read_features
from w2s_torch.data.image_directories import (
    describe_skipped_files,
    is_image_file,
    list_images,
    require_images,
)
from w2s_torch.data.io.reading import LoadedArrays, read_arrays
from w2s_torch.data.io.table_files import is_table_directory
from w2s_torch.data.labeled_splits import validate_annotations
from w2s_torch.data.rows import Rows
from w2s_torch.data.task_type import TaskType
from w2s_torch.data.text_layout import TextLayout
from w2s_torch.encoders import Images
from w2s_torch.inference.student import Preprocessor, read_choices, read_texts
from w2s_torch.learners import Learner
from w2s_torch.utils.errors import InputError

_RAW_COLUMN_BY_KIND = {"text": "text", "image": "file"}


def list_input_columns(student: Learner) -> list[str]:
    """Return the keys of `columns` that `read_inference_rows` uses for `student`."""
    if student.task.type is TaskType.CHOICE:
        return ["prompt", "choices", "id"]
    raw_column = _RAW_COLUMN_BY_KIND.get((student.view or {}).get("kind", ""))
    return ["strong", "id", *([raw_column] if raw_column else [])]


def read_inference_rows(
    student: Learner,
    path: Path,
    columns: Mapping[Any, Any],
    encoding: str = "utf-8-sig",
    header: Sequence[str] | None = None,
) -> tuple[Any, NDArray | None]:
    """Read the rows at `path`, and convert them to the student's input features.

    Feature columns are matched by name if the student was trained on named columns. Skipped files
    of an image directory are listed on stderr.

    Args:
        student: The fitted student, with its preprocessing.
        path: A table, an array file or directory, an image, or a directory of images.
        columns: Maps any of `strong`, `text`, `file` and `id` to the file's column names; for
            a choice task, any of `prompt`, `choices` and `id`. The default is the columns and
            template of the training file, or else the keys themselves.
        encoding: The text encoding of a table.
        header: The column names of a table that has no header row.

    Returns:
        The features [n, ...], `RawRows` or `Choices`, and the row identifiers [n] or None.

    Raises:
        InputError: A required column is missing, the inputs are unreadable or of the wrong kind, or
            the features come from another encoder than the student's.
    """
    metadata = student.view or {}
    x: Any
    images: dict[str, Path] = {}
    if student.task.type is TaskType.CHOICE:
        x, ids = _read_choices(path, metadata, columns, encoding, header)
    elif images := _find_images(path):
        x, ids = list(images.values()), np.array(list(images))
    else:
        x, ids = _read_table(path, metadata, columns, encoding, header)
    if isinstance(student.preprocess, Preprocessor):
        if images and metadata["kind"] == "text":
            raise InputError(f"input={path} contains images, but the student was trained on texts.")
        if metadata.get("raw") and type(x) is Rows:
            x = x[:]
        if isinstance(x, list) and metadata["kind"] == "image":
            x = Images.from_description(x, metadata)
        try:
            x = student.preprocess(x, cache=True)
        except InputError as error:
            raise InputError(f"input={path}: {error}") from None
    return x, ids


def _find_images(path: Path) -> dict[str, Path]:
    """Return the image files at `path` by identifier, or {} if it holds arrays or a table."""
    if not path.is_dir():
        return {path.name: path} if is_image_file(path) else {}
    if any(path.glob("*.npy")) or is_table_directory(path):
        return {}
    images, other_files = list_images(path)
    require_images(path, images, other_files)
    if other_files:
        print(f"{path}: {describe_skipped_files(other_files)}", file=sys.stderr)
    return {image.as_posix(): path / image for image in images}


def _read_choices(
    path: Path,
    metadata: Mapping[str, Any],
    columns: Mapping[str, Any],
    encoding: str,
    header: Sequence[str] | None,
) -> tuple[Choices, Any]:
    """Return the questions of a table, with their choices in its order, and the row identifiers."""
    if metadata.get("kind") != "text":
        raise InputError(
            "This student was trained on the features of choices, which a file cannot hold. "
            "Call load_student(...).predict(Choices(features)) in Python."
        )
    has_prompt = metadata.get("formats", ["text"]) != ["text"]
    default = {"choices": "choices", "prompt": "prompt" if has_prompt else None}
    settings = dict(metadata.get("choice_columns", default))
    if columns.get("prompt"):
        settings |= {"prompt": columns["prompt"], "template": None}
    choice_columns = ChoiceColumns(
        **settings | {"choices": columns.get("choices") or settings["choices"]}
    )
    id_column = columns.get("id") or metadata.get("columns", {}).get("id", "id")
    selectors = choice_columns.selectors | {"id": id_column}
    contents = read_arrays(path, selectors, encoding, header, key_prefix="", keep_empty_rows=True)
    if columns.get("id"):
        contents.require_array("id")
    choices = read_choices(metadata, choice_columns, contents)
    return choices, validate_annotations(contents.arrays, len(choices), contents.origin).get("id")


def _read_table(
    path: Path,
    metadata: Mapping[str, Any],
    columns: Mapping[str, Any],
    encoding: str,
    header: Sequence[str] | None,
) -> tuple[Any, Any]:
    """Read with the column names of the training file, or else with the default names."""
    training_columns = dict(metadata.get("columns", {}))
    if feature_names := metadata.get("feature_names"):
        training_columns["strong"] = feature_names
        requested = columns.get("strong")
        if isinstance(requested, list) and sorted(map(str, requested)) == sorted(feature_names):
            columns = {**columns, "strong": feature_names}
    try:
        return _read_columns(path, metadata, columns, training_columns, encoding, header)
    except MissingColumnError:
        with suppress(MissingColumnError):
            return _read_columns(path, metadata, columns, {}, encoding, header)
        raise


def _read_columns(
    path: Path,
    metadata: Mapping[str, Any],
    columns: Mapping[str, Any],
    training_columns: Mapping[str, Any],
    encoding: str,
    header: Sequence[str] | None,
) -> tuple[Any, Any]:
    """Return the file's features, or else its texts or images, and the row identifiers."""
    raw_column = _RAW_COLUMN_BY_KIND.get(metadata.get("kind", ""))
    names = ["id", *([raw_column] if raw_column else [])]
    if not (metadata.get("raw") and raw_column == "text"):  # `strong` may be an array of images
        names.append("strong")
    elif columns.get("strong"):
        raise InputError("columns.strong has no effect: this student takes texts. Remove it.")
    column_mapping = {name: columns.get(name) or training_columns.get(name, name) for name in names}
    layout = None
    if raw_column == "text":
        text_columns = column_mapping.pop("text")
        stored_layout = None if columns.get("text") else metadata.get("layout")
        layout = TextLayout(**stored_layout) if stored_layout else TextLayout(text_columns)
        column_mapping |= layout.selectors
    contents = read_arrays(
        path, column_mapping, encoding, header, key_prefix="", keep_empty_rows=True
    )
    for name in names:
        if columns.get(name) and name != "text":
            contents.require_array(name)
    x: Any
    has_raw_inputs = raw_column and (columns.get(raw_column) or "strong" not in contents.arrays)
    if has_raw_inputs and layout:
        x = read_texts(metadata, layout, contents)
    elif has_raw_inputs:
        contents.require_array("file")
        x = contents.get_files(path.parent)
    else:
        contents.require_array("strong")
        _check_encoder_matches(contents, metadata)
        x = read_features(contents.arrays["strong"], "strong", contents.origin)
    return x, validate_annotations(contents.arrays, len(x), contents.origin).get("id")


def _check_encoder_matches(contents: LoadedArrays, metadata: Mapping[str, Any]) -> None:
    """Reject features from another encoder, which would silently give wrong predictions."""

    def get_encoder_identity(preprocessing: Mapping[str, Any]) -> Any:
        location_keys = ("name", "weights") if preprocessing["weights"] else ()
        ignored_keys = ("precision", "revision", *location_keys)
        settings = {k: v for k, v in preprocessing["view"].items() if k not in ignored_keys}
        return settings, preprocessing["state"], preprocessing["weights"]

    if (
        contents.view
        and "view" in metadata
        and get_encoder_identity(contents.view) != get_encoder_identity(metadata)
    ):
        raise contents.origin.make_error(
            "strong",
            f"was made by the view {contents.view['view']}, with other settings, weights or "
            f"vocabulary than the student's {metadata['view']}. Pass the raw images or texts.",
        )
    file_range, student_range = (
        (contents.view or {}).get("value_range"),
        metadata.get("value_range"),
    )
    if file_range and student_range and file_range != student_range:
        raise contents.origin.make_error(
            "strong",
            f"was computed from images scaled to value_range={file_range}, but the student uses "
            f"{student_range}. Pass the raw images.",
        )
