"""`data=image_folder`: images from a directory or a table."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from w2s_torch.data.error_context import ErrorContext, format_values
from w2s_torch.data.image_directories import (
    annotate_by_directory,
    describe_skipped_files,
    list_images,
    require_images,
)
from w2s_torch.encoders.config import EncoderConfig
from w2s_torch.sources.raw import RawData, RawSource
from w2s_torch.sources.real import ANNOTATION_COLUMNS, require_existing_path, resolve_columns
from w2s_torch.utils.errors import InputError, check_count
from w2s_torch.utils.file_digests import digest_files
lazy from w2s_torch.data.io.reading import list_input_files, read_arrays
lazy from w2s_torch.encoders import Images

_COLUMNS = ("file", *ANNOTATION_COLUMNS)


@dataclass(frozen=True, kw_only=True)
class ImageFolder(RawSource):
    """The images below `root`, labeled by their directory names or by a table.

    Attributes:
        root: Contains one directory per class, optionally inside one directory per split.
        path: An alias of `root`.
        table: A file with one row per image: `file`, its path relative to `root` or its encoded
            bytes, and any label columns of an embeddings file. Directory names are then ignored,
            and `root` defaults to the table's directory.
        class_level: The directory level that names the class, where 1 is directly below `root`. It
            is required only if the level is ambiguous.
        columns: Maps standard column names to the table's, where they differ.
        encoding: The text encoding of `table`.

    Raises:
        InputError: A path does not exist, or the settings conflict.
    """

    default_views: ClassVar = {
        "weak": EncoderConfig("pooled", size=4),
        "strong": EncoderConfig("timm/resnet18.a1_in1k"),
    }

    root: str | Path | None = None
    path: str | Path | None = None
    table: str | Path | None = None
    class_level: int | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)
    encoding: str = "utf-8-sig"

    def __post_init__(self) -> None:
        super().__post_init__()
        resolve_columns(self.columns, _COLUMNS)
        self._resolve_root()
        if self.table is not None:
            require_existing_path(
                "data.table", self.table, "a table of the images' files and labels"
            )
        if self.class_level is not None:
            check_count("data.class_level", self.class_level)
            if self.table is not None:
                raise InputError("data.class_level does not apply with data.table. Set only one.")

    def _resolve_root(self) -> Path:
        if self.path is not None and self.root is not None:
            raise InputError("data.root and data.path are aliases, and both are set. Set only one.")
        key, value = ("data.root", self.root) if self.path is None else ("data.path", self.path)
        if value is None and self.table is not None:
            return Path(self.table).expanduser().resolve().parent
        if not (root := require_existing_path(key, value, "a directory of images")).is_dir():
            raise InputError(f"{key}={value} is a file. Pass a directory, or set data.table.")
        return root.resolve()

    def read(self) -> RawData:
        """Index the images and their annotations.

        Returns:
            The images, their label arrays, and notes on the skipped files, the classes and the
            scale of images with more than 8 bits per channel.

        Raises:
            InputError: There are no images, the class level is ambiguous, or `table` lacks a
                column.
        """
        raw = self._index_images()
        assert isinstance(raw.inputs, Images)
        if not isinstance(value_range := raw.inputs.value_range, tuple):
            return raw
        note = (
            f"Images with more than 8 bits per channel share one scale: {value_range[0]:g} is "
            f"black and {value_range[1]:g} is white."
        )
        return raw._replace(notes=(*raw.notes, note))

    def _index_images(self) -> RawData:
        """Return the images and their annotations, without decoding any."""
        root = self._resolve_root()
        if self.table is not None:
            return self._index_table(root, self.table)
        images, other_files = list_images(root)
        require_images(root, images, other_files)
        arrays = annotate_by_directory(images, root, self.class_level)
        notes = [describe_skipped_files(other_files)] if other_files else []
        if classes := sorted(set(arrays["label"].tolist()) - {"", self.unlabeled}):
            notes.append(
                f"Classes from directory names ({len(classes):,}): {format_values(classes, 20)}."
            )
        inputs = Images([root / path for path in images])
        return RawData(inputs, arrays, ErrorContext(str(root)), tuple(notes))

    def _index_table(self, root: Path, table: str | Path) -> RawData:
        contents = read_arrays(table, resolve_columns(self.columns, _COLUMNS), self.encoding)
        contents.require_array("file")
        contents.require_mapped_arrays()
        images, arrays = contents.get_files(root), dict(contents.arrays)
        file_column = arrays.pop("file")
        if all(isinstance(cell, str) for cell in file_column):
            arrays.setdefault("id", file_column)
        return RawData(Images(images), arrays, contents.origin)

    def compute_fingerprint(self) -> str:
        """Return a digest of the image identifiers, image files, table and encoder weights."""
        raw = self._index_images()
        id_digest = hashlib.sha256(repr(list(map(str, raw.arrays.get("id", ())))).encode())
        files = [item for item in raw.inputs.items if isinstance(item, Path)]
        if self.table is not None:  # which also covers images that are stored in it as bytes
            files += list_input_files(Path(self.table).expanduser())
        return id_digest.hexdigest() + digest_files(files) + super().compute_fingerprint()
