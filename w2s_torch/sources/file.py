"""`data=file`: precomputed embeddings from a user's file."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from w2s_torch.sources.real import (
    ANNOTATION_COLUMNS,
    RealSource,
    require_existing_path,
    resolve_columns,
)
from w2s_torch.utils.errors import InputError
from w2s_torch.utils.serializable import InputRequirements
lazy from w2s_torch.data.io.reading import fingerprint_input, read_arrays
lazy from w2s_torch.data.module import W2SData, split_arrays

_ARRAY_NAMES = ("strong", "weak", *ANNOTATION_COLUMNS)


@dataclass(frozen=True, kw_only=True)
class EmbeddingsFile(RealSource):
    """An .npz, .safetensors or .pt file, a table, or a directory of shards or .npy files.

    Attributes:
        path: The file or directory.
        columns: The file's name for each array that has a nonstandard one; None ignores an array.
        unlabeled: The label value that marks an unlabeled row, or "none" if all values are classes.
        encoding: The text encoding of a CSV, TSV or JSON file.
    """

    path: str | Path | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)
    unlabeled: Any = None
    encoding: str = "utf-8-sig"

    def __post_init__(self) -> None:
        super().__post_init__()
        resolve_columns(self.columns, _ARRAY_NAMES)
        self._resolve_path()

    def _resolve_path(self) -> Path:
        return require_existing_path(
            "data.path", self.path, "an embeddings file, or a directory of .npy files"
        )

    def load(
        self, weak: InputRequirements | None = None, strong: InputRequirements | None = None
    ) -> W2SData:
        """Read the file and split its rows.

        Args:
            weak: The teacher's input requirements.
            strong: The student's input requirements.

        Returns:
            The clean, pool and test splits.

        Raises:
            InputError: If the file is invalid, or a learner requires an encoder's last blocks.
        """
        if any("blocks" in requirements.view for requirements in (weak, strong) if requirements):
            raise InputError(
                "An encoder's last blocks need images or text, and data=file contains embeddings. "
                "Choose a network that takes embeddings, or data=image_folder or data=text."
            )
        contents = read_arrays(
            self._resolve_path(), resolve_columns(self.columns, _ARRAY_NAMES), self.encoding
        )
        contents.require_array("strong")
        contents.require_mapped_arrays()
        if not {"label", "weak_label", "weak_votes", "weak_probs"} & contents.arrays.keys():
            contents.require_array("label")

        data = split_arrays(contents.arrays, self.sizes, self.unlabeled, contents.origin)
        use_stored_view = contents.view and self.columns.get("strong", "strong") == "strong"
        view = (contents.view if use_stored_view else data.view) or {}
        if contents.feature_names:
            view = {**view, "feature_names": contents.feature_names}
        return replace(
            data, view={**view, "columns": contents.origin.get_renamed_columns("strong", "id")}
        )

    def compute_fingerprint(self) -> str:
        """Return a digest of the file's content."""
        return fingerprint_input(self._resolve_path())
