"""Loading of a saved student, and the preprocessing from raw inputs to its features."""

from collections.abc import Mapping, Sized
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL.Image import Image
from torch import Tensor, nn

from w2s_torch.data.choice_columns import ChoiceColumns
from w2s_torch.data.choices import Choices
from w2s_torch.data.inputs import Inputs
from w2s_torch.data.io.in_memory import read_in_memory
from w2s_torch.data.io.reading import LoadedArrays
from w2s_torch.data.rows import RawRows, Rows
from w2s_torch.data.text_layout import TextLayout
from w2s_torch.data.text_rows import TextRow, parse_text_row
from w2s_torch.encoders import Encoder, EncoderConfig, Images, Texts, make_encoder
from w2s_torch.learners import LastBlocks, Learner, serialization
from w2s_torch.models.config import Pretrained
from w2s_torch.utils.errors import InputError
from w2s_torch.utils.serializable import SerializableConfig


def _get_location(settings: Mapping[str, Any], encoder: str | Path | None) -> dict[str, Any]:
    """Return the settings that locate a stored view's model: its own, or the path `encoder`."""
    location = {key: settings.get(key) for key in ("name", "weights", "revision")}
    if encoder is None:
        return location
    key = "weights" if settings["name"].startswith("torchvision/") else "name"
    return location | {key: str(encoder), "revision": None}


def read_texts(
    description: Mapping[str, Any], layout: TextLayout, contents: LoadedArrays
) -> list[TextRow]:
    """Return the rows of `contents` under `layout`, parsed as a student's `description` was."""
    parse_chats = "chat" in description.get("formats", ())
    return layout.read_rows(contents, parse_chats=parse_chats, allow_empty=True)


def read_choices(
    description: Mapping[str, Any], columns: ChoiceColumns, contents: LoadedArrays
) -> Choices:
    """Return the questions of `contents`, parsed as a student's `description` was."""
    return columns.read_choices(contents, parse_chats="chat" in description.get("formats", ()))


class Preprocessor:
    """A map from images or texts to a student's inputs: its features, or else `RawRows`.

    Args:
        description: The result of `describe_preprocessing` or of `RawRows.describe`.
        encoder: The current path of the pretrained model, if it has moved.
    """

    def __init__(self, description: Mapping[str, Any], encoder: str | Path | None = None) -> None:
        self.description, self._encoder_path = description, encoder

    @cached_property
    def encoder(self) -> Encoder:
        """The restored encoder. Access raises `InputError` if the model's files have changed."""
        settings = dict(self.description["view"])
        if EncoderConfig.from_settings(settings).is_pretrained:
            settings = {"version": 1} | settings | _get_location(settings, self._encoder_path)
        elif self.description["kind"] == "text":
            settings = {"version": 1} | settings
        encoder = make_encoder(settings, self.description["kind"], self.description["state"])
        if encoder.compute_weights_digest() != self.description["weights"]:
            raise InputError(
                f"The files of {settings['name']} are not those that this student was trained on. "
                "Pass the path of the original files as encoder=, or train again."
            )
        return encoder

    def __call__(self, x: Any, cache: bool = False) -> Any:
        """Compute the features of `x`.

        Args:
            x: n texts or images, or a single one. Features and mappings pass through unchanged.
                A student trained on several text columns also takes a table with those columns.
                The student of a choice task takes `Choices`, or a table like its training table.
            cache: Whether to use the disk cache, so that a job can resume and exceed memory.

        Returns:
            Features [n, ...], or `RawRows` for a student that takes raw inputs.

        Raises:
            InputError: The kind or shape of `x` does not match the student's training inputs.
        """
        is_table = isinstance(x, Mapping) or hasattr(x, "columns") or hasattr(x, "features")
        if is_table and (settings := self.description.get("choice_columns")):
            columns = ChoiceColumns(**settings)
            x = read_choices(self.description, columns, read_in_memory(x, columns.selectors, "x"))
        if isinstance(x, Choices):
            flat = x.flat.inputs if isinstance(x.flat, RawRows) else x.flat
            flat = self(flat, cache) if isinstance(flat, Inputs) else flat
            return Choices.from_flat(flat if isinstance(flat, Rows) else Rows(flat), x.layout)
        if is_table and (layout := self.description.get("layout")):
            layout = TextLayout(**layout)
            x = read_texts(self.description, layout, read_in_memory(x, layout.selectors, "x"))
        if isinstance(x, Mapping):
            return x
        if isinstance(x, str | bytes | Path | Image):
            x = [x]
        if not isinstance(x, Sized):
            raise InputError(f"x must be a list or an array of rows (got {type(x).__name__}).")
        if self.description.get("raw"):
            return RawRows(self._wrap_inputs(x))
        kind, expected_shape = self.description["kind"], tuple(self.description["features"])
        if not len(x):
            return np.zeros((0, *expected_shape), dtype=np.float32)
        if not isinstance(x, Inputs) and not _contains_raw_inputs(x):
            rows = Rows(x)
            if self._are_features(rows):
                return rows
            if kind != "image" or len(rows.shape) < 3:
                raise InputError(
                    f"The rows have the shape {list(rows.shape[1:])}, and this student takes "
                    + ("images, as [rows, H, W] or [rows, H, W, 3], or " if kind == "image" else "")
                    + f"the {list(expected_shape)} features of the view that it was trained on."
                )
            x = rows[:].cpu()
        if kind == "embedding":
            raise InputError(
                "This student was trained on embeddings, but x contains images or texts. "
                "Encode x with the encoder of the training embeddings."
            )
        return self.encoder(self._wrap_inputs(x), cache)

    def _wrap_inputs(self, x: Any) -> Inputs:
        """Return `x` as `Texts` or `Images` in the format of the training inputs."""
        kind = self.description["kind"]
        if isinstance(x, Inputs) and x.kind != kind:
            raise InputError(f"x contains {x.kind}s, but the student was trained on {kind}s.")
        if kind == "text":
            texts = x if isinstance(x, Texts) else Texts(x)
            expected_formats = self.description.get("formats", ["text"])
            for row_format in sorted(texts.formats.difference(expected_formats)):
                raise InputError(
                    f"A row is a {row_format}, but the student was trained on "
                    f"{' and '.join(f'{name}s' for name in expected_formats)}. "
                    "Pass a list of rows in that format."
                )
            return texts
        images = x if isinstance(x, Images) else Images.from_description(x, self.description)
        shape = self.description["shape"]
        return images.resize_to_array(shape) if shape and len(images) else images

    def _are_features(self, rows: Rows) -> bool:
        kind, expected_shape = self.description["kind"], tuple(self.description["features"])
        if kind == "embedding" and len(expected_shape) > 1:
            return True  # a user-defined network may accept variable-length inputs
        if kind == "text" and len(expected_shape) == 2:  # unpooled tokens, of any length
            return rows.shape[2:] == expected_shape[1:]
        if rows.shape[1:] != expected_shape:
            return False
        # Raw pixels have the shape of the view `pixels`, but not its scale.
        return (
            kind != "image"
            or self.description["view"]["name"] != "pixels"
            or bool(rows[:].max() <= 1)
        )


def _contains_raw_inputs(x: Any) -> bool:
    if isinstance(x, Tensor | Rows) or getattr(x, "ndim", 1) > 1:
        return False
    return any(
        isinstance(item, bytes | Path | Image) or parse_text_row(item) is not None for item in x
    )


def load_student(
    run_dir: str | Path, module: nn.Module | None = None, encoder: str | Path | None = None
) -> Learner:
    """Load the student of a run.

    Args:
        run_dir: The run directory, or the path of its `student.safetensors`.
        module: The user-defined network, if the student was built on one.
        encoder: The directory or weights file of the pretrained encoder or of a finetuned student's
            base model, if it has moved.

    Returns:
        The fitted learner. It accepts features [n, d], and also images or texts if it was trained
        on them. A finetuned model accepts only images or texts.

    Raises:
        InputError: The file is missing or invalid, or `encoder` is given for a student that has no
            pretrained encoder.

    Examples:
        >>> import tempfile
        >>> import numpy as np
        >>> from w2s_torch import LinearProbe, load_student
        >>> from w2s_torch.solvers import Ridge
        >>> x = np.array([[-2.0], [-1.0], [1.0], [2.0]])
        >>> probe = LinearProbe(Ridge()).fit(x, ["no", "no", "yes", "yes"])
        >>> with tempfile.TemporaryDirectory() as run_dir:
        ...     probe.save(f"{run_dir}/student.safetensors")
        ...     student = load_student(run_dir)
        >>> student.predict(np.array([[-3.0], [3.0]])).tolist()
        ['no', 'yes']
    """
    path = Path(run_dir).expanduser()
    path = path / "student.safetensors" if path.is_dir() else path
    if not path.exists():
        raise InputError(f"{path} does not exist. Pass the output directory of a finished run.")
    description = serialization.read_learner_file(path)[0]
    preprocessing = description.get("view") or {}
    settings = preprocessing.get("view")
    network: Any = module
    architecture = None
    if module is None:
        architecture = SerializableConfig.from_description(description["settings"].get("module"))
    if isinstance(architecture, Pretrained):
        if encoder is not None:
            location = _get_location(architecture.to_view().settings, encoder)
            network = replace(architecture, **location)
    elif settings and EncoderConfig.from_settings(settings).is_pretrained:
        if isinstance(architecture, LastBlocks) and "blocks" in settings:
            network = replace(architecture, **_get_location(settings, encoder))
    elif encoder is not None:
        raise InputError(f"encoder={encoder} has no effect: {path} names no pretrained model.")
    student = Learner.load(path, network)
    if isinstance(architecture, Pretrained) and "kind" not in preprocessing:  # saved by `save`
        kind, input_format = student.report["base_model"]["kind"], student.report["inputs"]
        student.view = preprocessing = {"kind": kind, "raw": True, **input_format}
    if "kind" in preprocessing:
        student.preprocess = Preprocessor(preprocessing, encoder)
    return student
