"""The base class of sources whose images or texts are encoded into features."""

import logging
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from w2s_torch.data.error_context import ErrorContext
from w2s_torch.encoders.config import EncoderConfig, EncoderConfigLike, get_settings
from w2s_torch.sources.real import RealSource
from w2s_torch.utils.distributed import SINGLE_PROCESS, ProcessGroup
from w2s_torch.utils.errors import InputError
from w2s_torch.utils.serializable import InputRequirements
lazy from w2s_torch.data.choice_layout import ChoiceLayout
lazy from w2s_torch.data.choice_splits import exclude_rows, split_choices
lazy from w2s_torch.data.choices import Choices, get_flat_rows
lazy from w2s_torch.data.features import hash_rows
lazy from w2s_torch.data.inputs import Inputs
lazy from w2s_torch.data.labeled_splits import (
    LabeledSplits,
    has_teacher_outputs,
    split_rows,
    validate_annotations,
)
lazy from w2s_torch.data.labels import normalize_labels
lazy from w2s_torch.data.module import W2SData, assemble_data
lazy from w2s_torch.data.rows import RawRows, Rows
lazy from w2s_torch.encoders import Encoder, make_encoder
lazy from w2s_torch.encoders.preprocessing import describe_preprocessing
lazy from w2s_torch.encoders.pretrained import TextEncoder
lazy from w2s_torch.encoders.weights import digest_model, locate_model
lazy from w2s_torch.utils.devices import HOST

_logger = logging.getLogger(__name__)
_FROZEN_ENCODER_SETTINGS = ("device", "layer", "precision", "prompt", "truncation_side", "version")


class RawData(NamedTuple):
    """The inputs of a source, before splitting and encoding.

    Attributes:
        inputs: All n images or texts; for a choice task, the text of each choice.
        arrays: Annotations by name, such as `label` [n] and `split` [n].
        origin: The context for error messages.
        notes: Messages for the user about the inputs.
        layout: How a table's columns form the texts, as entries of the student's `view`.
        choices: For a choice task, the row that each of `inputs` belongs to.
    """

    inputs: Inputs
    arrays: dict[str, Any]
    origin: ErrorContext
    notes: tuple[str, ...] = ()
    layout: Mapping[str, Any] = {}
    choices: "ChoiceLayout | None" = None  # noqa: UP037


@dataclass(frozen=True, kw_only=True)
class RawSource(RealSource):
    """A source of images or texts. Only the rows that a run uses are encoded.

    Attributes:
        weak: The teacher's encoder: a name, or fields of `EncoderConfig`. Omitted fields come from
            `default_views`, unless the name differs from the default one.
        strong: The student's encoder, in the same form.
        unlabeled: The label value that marks an unlabeled row, or "none".
        device: The device of each pretrained encoder that does not set its own.
        group: The processes that load this source together, and share the encoding.
    """

    kind: ClassVar[str] = "image"
    default_views: ClassVar[dict[str, EncoderConfig]]

    weak: EncoderConfigLike | None = None
    strong: EncoderConfigLike | None = None
    unlabeled: Any = None
    device: str | None = None
    group: ProcessGroup = field(default=SINGLE_PROCESS, repr=False, compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        for role in self.default_views:
            self.resolve_view(role)

    @abstractmethod
    def read(self) -> RawData:
        """Return all inputs and their annotations, before splitting and encoding."""

    def resolve_view(self, role: str, needs: InputRequirements | None = None) -> EncoderConfig:
        """Merge the default encoder settings, the user's settings and the learner's.

        Args:
            role: `weak` or `strong`.
            needs: The learner's input requirements. If None, a learner may still select the
                encoder, so encoder-specific checks run only if the user has set `name`.

        Returns:
            The validated encoder settings.

        Raises:
            InputError: A setting does not apply to the encoder, or conflicts with `needs.view`.
        """
        key = f"data.{role}"
        user_settings = get_settings(getattr(self, role) or {})
        required_settings = get_settings(needs.view) if needs else {}
        _check_conflicts(role, user_settings, required_settings)
        view = self.default_views[role].with_settings(user_settings | required_settings, key)
        if needs and needs.raw_inputs:
            for setting in sorted(user_settings.keys() & _FROZEN_ENCODER_SETTINGS):
                raise InputError(
                    f"{key}.{setting}={user_settings[setting]} applies only to a frozen encoder, "
                    f"and the {role} learner takes raw {self.kind}s. Remove it."
                )
        elif view.is_pretrained and view.device is None:
            group_device = str(self.group.device) if self.group.world_size > 1 else None
            view = replace(view, device=self.device or group_device)
        if needs is None and "name" not in user_settings:
            view.check_values(key)
        else:
            view.check_input_kind(self.kind, key)
        return view

    def _get_views(
        self, arrays: dict[str, Any], **needs: InputRequirements | None
    ) -> dict[str, EncoderConfig]:
        """Return the encoder settings by role. Precomputed teacher outputs omit `weak`."""
        if has_teacher_outputs(arrays):
            del needs["weak"]
            unused = (
                get_settings(self.weak or {}).items() - self.default_views["weak"].settings.items()
            )
            for setting, value in sorted(unused):
                raise InputError(
                    f"data.weak.{setting}={value} has no effect, because the input holds the "
                    "teacher's labels. Remove it, or ignore those labels with "
                    "data.columns.weak_label=null, and likewise for weak_votes and weak_probs."
                )
        return {role: self.resolve_view(role, needs[role] or InputRequirements()) for role in needs}

    def load(
        self, weak: InputRequirements | None = None, strong: InputRequirements | None = None
    ) -> W2SData:
        """Read, split and encode the rows.

        A learner that requires raw inputs gets `RawRows`, and nothing is encoded for it.

        Args:
            weak: The input requirements of the teacher.
            strong: The input requirements of the student.

        Returns:
            The clean, pool and test splits, with the description of the student's preprocessing.

        Raises:
            InputError: The inputs, the split sizes or the encoder settings are invalid.
        """
        raw = self.read()
        needs = {"weak": weak or InputRequirements(), "strong": strong or InputRequirements()}
        configs = self._get_views(raw.arrays, **needs)
        encoders = {
            role: _make_encoder(config, self.kind, needs[role]) for role, config in configs.items()
        }
        all_rows: RawRows | Choices = RawRows(raw.inputs)
        if raw.choices is None:
            splits = split_rows(raw.arrays, len(all_rows), self.sizes, self.unlabeled, raw.origin)
        else:
            all_rows = Choices.from_flat(all_rows, raw.choices)
            splits = split_choices(raw.arrays, all_rows, self.sizes, self.unlabeled, raw.origin)
        used_rows, notes = all_rows.select(splits.indices.all_indices), raw.notes
        for role, encoder in encoders.items():
            notes += _check_inputs(encoder, _get_inputs(used_rows), f"data.{role}", needs[role])
        if isinstance(used_rows, Choices):
            splits = _exclude_truncated_choices(splits, used_rows, encoders)
            used_rows = all_rows.select(splits.indices.all_indices)

        inputs = _get_inputs(used_rows)
        rows: dict[str, Rows] = {}
        views, encoded_row_counts = {}, {}
        for role, encoder in encoders.items():
            if encoder is None or needs[role].raw_inputs:
                rows[role], views[role], encoded_row_counts[role] = (
                    used_rows,
                    configs[role].settings,
                    0,
                )
                continue
            # Fitted on its learner's training rows only, so that the teacher does not depend on m.
            training_rows = used_rows.select(slice(splits.indices.get_training_row_count(role)))
            rows[role] = self._fit_and_encode(encoder, inputs, len(_get_inputs(training_rows)))
            if isinstance(used_rows, Choices):
                rows[role] = Choices.from_flat(rows[role], used_rows.layout)
            views[role] = encoder.resolve_view().settings
            encoded_row_counts[role] = encoder.encoded_row_count
        data = assemble_data(splits, rows.get("weak"), rows["strong"], hash_rows(used_rows))
        preprocessing = (
            RawRows(raw.inputs).describe()
            if encoder is None or needs["strong"].raw_inputs
            else describe_preprocessing(encoder, raw.inputs, get_flat_rows(rows["strong"]))
        )
        return replace(
            data,
            view=preprocessing
            | dict(raw.layout)
            | {"columns": raw.origin.get_renamed_columns("text", "file", "id")},
            raw_inputs=all_rows.get_display_items(),
            notes=notes + data.notes,
            metadata=data.metadata | {"views": views, "encoded_rows": encoded_row_counts},
        )

    def export(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Encode the rows for an embeddings file.

        If a split size is set, the rows of a run are exported with a `split` array.
        Otherwise all rows are exported, and labels are optional.

        Returns:
            The arrays by name, in input order, and the description of the student's preprocessing.

        Raises:
            InputError: The inputs, the split sizes or the encoder settings are invalid.
        """
        raw = self.read()
        if raw.choices is not None:
            raise InputError(
                "An embeddings file cannot hold a choice task. Run w2s on the table itself: it "
                "caches the features."
            )
        row_count = len(raw.inputs)
        arrays: dict[str, Any] = normalize_labels(
            validate_annotations(raw.arrays, row_count, raw.origin), self.unlabeled, raw.origin
        )
        used_indices, indices = np.arange(row_count), None
        if (self.n, self.m, self.n_test, self.n_validation) != (None, None, None, None):
            indices = split_rows(
                raw.arrays, row_count, self.sizes, self.unlabeled, raw.origin
            ).indices
            split_names = np.full(row_count, "", dtype=object)
            for name, split_indices in indices._asdict().items():
                split_names[split_indices] = name
            arrays["split"] = split_names.astype(str)
            arrays.setdefault("id", used_indices)
            used_indices = indices.all_indices
        arrays = {
            name: array if name == "classes" else array[np.sort(used_indices)]
            for name, array in arrays.items()
        }
        inputs = raw.inputs.select(used_indices)
        for role, view in self._get_views(arrays, weak=None, strong=None).items():
            encoder = make_encoder(view, self.kind)
            for note in encoder.check_inputs(inputs, f"data.{role}"):
                _logger.warning(note)
            training_row_count = indices.get_training_row_count(role) if indices else row_count
            features = self._fit_and_encode(encoder, inputs, training_row_count)
            arrays[role] = Rows(features, np.argsort(used_indices))
        return arrays, describe_preprocessing(encoder, raw.inputs, features) | dict(raw.layout)

    def compute_fingerprint(self) -> str:
        """Return the concatenated digests of the pretrained encoders' files."""
        views = (self.resolve_view(role) for role in self.default_views)
        return "".join(digest_model(locate_model(view)) for view in views if view.is_pretrained)

    def _fit_and_encode(self, encoder: Encoder, inputs: Inputs, training_row_count: int) -> Rows:
        encoder.fit(inputs.select(range(training_row_count)))
        return encoder(inputs, group=self.group)


def _get_inputs(rows: Rows) -> Any:
    """Return the `Texts` or `Images` of raw rows, or of all of their choices."""
    flat_rows = get_flat_rows(rows)
    assert isinstance(flat_rows, RawRows)
    return flat_rows.inputs


def _make_encoder(view: EncoderConfig, kind: str, needs: InputRequirements) -> Encoder | None:
    """Return the encoder of a view. For a learner's own text model, it only measures truncation."""
    if not needs.raw_inputs:
        return make_encoder(view, kind)
    if kind != "text" or not view.is_pretrained:
        return None
    return TextEncoder(replace(view, prompt="", device=HOST.type, precision="float32"))


def _check_inputs(
    encoder: Encoder | None, inputs: Any, key: str, needs: InputRequirements
) -> tuple[str, ...]:
    if isinstance(encoder, TextEncoder):
        return encoder.check_inputs(inputs, key, has_truncation_side=not needs.raw_inputs)
    return encoder.check_inputs(inputs, key) if encoder else ()


def _exclude_truncated_choices(
    splits: LabeledSplits, choices: Choices, encoders: Mapping[str, Encoder | None]
) -> LabeledSplits:
    """Remove the rows in which truncation gives two choices the same tokens, for either model."""
    is_excluded = np.zeros(len(choices), dtype=bool)
    for encoder in encoders.values():
        if isinstance(encoder, TextEncoder):
            _, lengths, digests = encoder.compute_token_statistics(_get_inputs(choices))
            for row, indices in enumerate(choices.split_values(list(range(len(lengths))))):
                if lengths[indices].any():
                    is_excluded[row] |= len(np.unique(digests[indices], axis=0)) < len(indices)
    reason = "have two choices that are identical after truncation to max_length"
    return exclude_rows(splits, is_excluded, reason)


def _check_conflicts(
    role: str, user_settings: dict[str, Any], required_settings: dict[str, Any]
) -> None:
    """Refuse the user's settings that contradict those that the learner's network requires."""
    network_selects_model = "blocks" in required_settings and "name" in required_settings
    network_settings = ("pooling", "weights", "revision") if network_selects_model else ()
    for setting, value in user_settings.items():
        expected = required_settings.get(setting)
        if value == expected or (expected is None and setting not in network_settings):
            continue
        if setting in ("name", "weights") and _resolve_path(value) == _resolve_path(expected):
            continue
        hint = (
            f", or set {role}.module.{setting} to the same value" if network_selects_model else ""
        )
        raise InputError(
            f"data.{role}.{setting}={value} conflicts with the network in {role}.module, which "
            f"uses {setting}={expected}. Remove data.{role}.{setting}{hint}."
        )


def _resolve_path(path: Any) -> Path:
    return Path(str(path)).expanduser().resolve()
