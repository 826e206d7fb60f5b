"""`data=text`: texts, pairs or chats from a table or a Hugging Face dataset."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from w2s_torch.data.text_layout import TextLayout
from w2s_torch.encoders.config import EncoderConfig
from w2s_torch.encoders.weights import import_optional, summarize_error
from w2s_torch.sources.raw import RawData, RawSource
from w2s_torch.sources.real import ANNOTATION_COLUMNS, require_existing_path, resolve_columns
from w2s_torch.utils.errors import InputError
from w2s_torch.utils.hashing import compute_digest
lazy from w2s_torch.data.inputs import Texts
lazy from w2s_torch.data.io.column_matching import is_column_requested
lazy from w2s_torch.data.io.in_memory import read_in_memory
lazy from w2s_torch.data.io.reading import LoadedArrays, fingerprint_input, read_arrays

_COLUMN_NAMES = ("text", *ANNOTATION_COLUMNS)


@dataclass(frozen=True, kw_only=True)
class TextSource(RawSource):
    """The base of text sources, whose table may be a Hugging Face dataset.

    Attributes:
        dataset: Instead of files: the name of a dataset on Hugging Face, a `Dataset`, a
            `DatasetDict` or a DataFrame.
        subset: The configuration of a named dataset, such as `mrpc`.
        revision: The branch, tag or commit of a named dataset.
        template: A string with `{column}` fields that forms each text, or two that form a prompt
            and an answer.
    """

    kind: ClassVar = "text"
    default_views: ClassVar = {
        "weak": EncoderConfig("tfidf"),
        "strong": EncoderConfig("sentence-transformers/all-MiniLM-L6-v2"),
    }

    dataset: Any = None
    subset: str | None = None
    revision: str | None = None
    template: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.dataset, str):
            self._require_defaults(("subset", "revision"), "data.dataset names no dataset")

    def _require_defaults(self, keys: Sequence[str], reason: str) -> None:
        for key in keys:
            if (value := getattr(self, key)) != getattr(type(self), key):
                raise InputError(f"data.{key}={value} has no effect, because {reason}. Remove it.")

    def _read_dataset(self, selectors: Mapping[str, Any]) -> LoadedArrays:
        if not isinstance(self.dataset, str):
            return read_in_memory(self.dataset, selectors, "dataset")
        datasets = import_optional("datasets")
        try:
            dataset = datasets.load_dataset(self.dataset, self.subset, revision=self.revision)
        except (OSError, RuntimeError, ValueError, datasets.exceptions.DatasetsError) as error:
            raise InputError(
                f"Could not load data.dataset={self.dataset} ({summarize_error(error)}). Check the "
                "name, data.subset and the connection, or download its files and name those."
            ) from None
        return read_in_memory(dataset, selectors, self.dataset)

    def compute_fingerprint(self) -> str:
        """Return a digest of the input and of any pretrained encoder."""
        return self._compute_input_digest() + super().compute_fingerprint()

    def _compute_input_digest(self) -> str:
        raw = self.read()
        annotations = {name: values.tolist() for name, values in raw.arrays.items()}
        if raw.choices is not None:
            annotations["choice_counts"] = raw.choices.counts
        return compute_digest(b"".join(raw.inputs.digests), annotations)


@dataclass(frozen=True, kw_only=True)
class TextTable(TextSource):
    """The base of the text sources that read a user's table.

    Attributes:
        path: The file, or a directory of its shards.
        columns: The table's name for each column that has a nonstandard one; None ignores a
            column.
        header: The column names of a CSV file, TSV file or worksheet that has no header.
        encoding: The text encoding of a CSV, TSV or JSON file.
    """

    path: str | Path | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)
    header: Sequence[str] | None = None
    encoding: str = "utf-8-sig"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._resolve_layout()
        if self.dataset is None:
            self._resolve_path()
        else:
            self._require_defaults(("path", "header", "encoding"), "data.dataset is set")
        if not isinstance(self.header, list | tuple | None):
            raise InputError(f"data.header={self.header} must list names, as in '[text,label]'.")

    def _resolve_path(self) -> Path:
        return require_existing_path(
            "data.path", self.path, "a table of texts, such as a CSV or Parquet file"
        )

    @abstractmethod
    def _resolve_layout(self) -> tuple[Any, dict[str, Any]]:
        """Return the layout of the text columns, and the selectors of the other columns."""

    def _read_table(
        self, text_selectors: Mapping[str, str], selectors: Mapping[str, Any]
    ) -> LoadedArrays:
        """Read the text columns and the others; raise `InputError` if a text is the label."""
        label_selector = {"label": selectors["label"]} if "label" in selectors else {}
        for name in text_selectors.values():
            if is_column_requested(name, label_selector):
                raise InputError(
                    f"The column {name!r} is both the label and a part of the text, so every model "
                    "could read the label. Remove it from data.template or data.columns."
                )
        selectors = {**text_selectors, **selectors}
        if self.dataset is not None:
            return self._read_dataset(selectors)
        return read_arrays(self._resolve_path(), selectors, self.encoding, self.header)

    def _compute_input_digest(self) -> str:
        if self.dataset is None:
            return fingerprint_input(self._resolve_path())
        return super()._compute_input_digest()


@dataclass(frozen=True, kw_only=True)
class TextFile(TextTable):
    """A table with a text, a pair or a chat, and an optional label, in each row.

    `columns["text"]` may list two columns: a prompt and an answer.

    Examples:
        >>> table = {"question": ["2 + 2?"], "answer": ["4"], "label": [1]}
        >>> TextFile(dataset=table, columns={"text": ["question", "answer"]}).read().inputs.items
        [('2 + 2?', '4')]
    """

    def _resolve_layout(self) -> tuple[TextLayout, dict[str, Any]]:
        """Return the layout of the text columns, and the selectors of the other columns."""
        selectors = resolve_columns(self.columns, _COLUMN_NAMES)
        text_columns = selectors.pop("text", "text")
        if self.template is not None and text_columns != "text":
            raise InputError(
                f"data.columns.text={text_columns} has no effect, because data.template names the "
                "columns. Remove one of them."
            )
        return TextLayout(text_columns, self.template), selectors

    def read(self) -> RawData:
        """Read the table.

        Returns:
            The rows and their annotations, with a note if some texts are empty.

        Raises:
            InputError: If the table is invalid or lacks a column, or the rows contain their label.
        """
        layout, selectors = self._resolve_layout()
        contents = self._read_table(layout.selectors, selectors)
        rows = layout.read_rows(contents)
        contents.require_mapped_arrays()
        empty_count = rows.count("")
        notes = (f"{empty_count:,} of the {len(rows):,} texts are empty.",) if empty_count else ()
        arrays = {name: contents.arrays[name] for name in contents.arrays.keys() - layout.selectors}
        return RawData(Texts(rows), arrays, contents.origin, notes, layout.describe())
