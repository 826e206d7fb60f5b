"""Pretrained models as encoders. A model is loaded only on a cache miss."""

import hashlib
from abc import abstractmethod
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from w2s_torch.data.inputs import Images, Texts
from w2s_torch.data.rows import Rows, iter_slices
from w2s_torch.data.text_rows import TextRow, get_text_parts
from w2s_torch.encoders import shared_prefixes
from w2s_torch.encoders.backbone import Backbone, Batch
from w2s_torch.encoders.config import VERSION, EncoderConfig
from w2s_torch.encoders.encoder import Encoder, check_inputs_type
from w2s_torch.encoders.length_batches import make_length_batches
from w2s_torch.encoders.loading import load_backbone
from w2s_torch.encoders.packed_weights import pack_linear_weights
from w2s_torch.encoders.row_tokenization import MAX_CHARACTERS
from w2s_torch.encoders.text_models import get_context_length, ignores_padding
from w2s_torch.encoders.tokenization import collate_rows
from w2s_torch.encoders.truncation import TokenStatistics, report_truncation
from w2s_torch.encoders.weights import digest_model, get_revision, locate_model, read_json
from w2s_torch.utils import devices
from w2s_torch.utils.distributed import SINGLE_PROCESS, ProcessGroup
from w2s_torch.utils.errors import InputError
from w2s_torch.utils.torch_internals import supports_cpu_bfloat16

_CPU_BATCH_TOKENS = 2048
_CPU_BATCH_PIXELS = 8 * 224 * 224
"""The maximum number of tokens or pixels in one batch on a CPU."""
_MAX_PADDED_LENGTH = 512
"""Above it, some models select their attention pattern or rotary scaling by a batch's length."""


def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` supports bfloat16 natively. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and supports_cpu_bfloat16()


class PretrainedEncoder(Encoder):
    """The base of image and text encoders: model loading, device and precision."""

    kind: ClassVar[str]
    _is_deterministic = False

    @cached_property
    def model_path(self) -> Path:
        """The model directory, or the weights file of a torchvision model."""
        return locate_model(self.view)

    @cached_property
    def device(self) -> torch.device:
        """The device of the model: `view.device`, or else the default device."""
        if self.view.device is not None:
            try:
                return torch.empty(0, device=self.view.device).device
            except AssertionError, RuntimeError:
                raise InputError(
                    f"device={self.view.device} is not available. Use device=cpu."
                ) from None
        return devices.get_default_device()

    @cached_property
    def precision(self) -> str:
        """The dtype of matrix products. Reductions, norms and the features stay float32."""
        # A student of version 1 stores no precision, and was trained with this default.
        use_bfloat16 = self.view.is_legacy and has_bfloat16(self.device)
        return self.view.precision or ("bfloat16" if use_bfloat16 else "float32")

    @cached_property
    def backbone(self) -> Backbone:
        """The model, loaded on first access and moved to `device`."""
        backbone = self._load_backbone()
        if self.precision == "bfloat16":  # cast once; autocast would cast on every batch
            for module in backbone.model.modules():
                if type(module) in (nn.Conv2d, nn.Linear):
                    module.bfloat16()
        backbone.model.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        return backbone

    def _load_backbone(self) -> Backbone:
        return load_backbone(self.view, self.kind, self.model_path)

    @cached_property
    def _model_digest(self) -> str:
        return digest_model(self.model_path)

    def compute_weights_digest(self) -> str:
        """Return the digest of the model's files, as a student of `view.version` stores it."""
        return (
            digest_model(self.model_path, is_legacy=True)
            if self.view.is_legacy
            else self._model_digest
        )

    def resolve_view(self) -> EncoderConfig:
        """Return `view` with an explicit `precision`, `revision` and `version`."""
        return replace(
            self.view,
            precision=self.precision,
            revision=get_revision(self.view, self.model_path),
            version=self.view.version or VERSION,
        )

    def get_identity(self) -> Any:
        """Return the cache key, which is independent of the model's path and device."""
        name = self.view.name if self.model_path.is_file() else ""  # the path is irrelevant
        view = replace(self.resolve_view(), name=name, weights=None, device=None, revision=None)
        is_timm = "architecture" in read_json(self.model_path / "config.json")
        if (is_timm or name) and view.layer is None and view.pooling is None:
            view = replace(view, version=None)  # these features are the same in every version
        return [view.settings, self.state, self._model_digest]

    def encode_batch(self, inputs: Any) -> Tensor:
        """Run the model on one batch.

        Args:
            inputs: A batch of b rows.

        Returns:
            Features [b, d], or unpooled activations if `view.blocks` is set.

        Raises:
            InputError: The model is not deterministic.
        """
        if not self._is_deterministic:
            self._check_deterministic(inputs.select([0]))
        return self._run_model(inputs)

    def _check_deterministic(self, inputs: Any) -> None:
        with torch.random.fork_rng(devices=[]):
            first, second = (self._run_model(inputs).float() for _ in range(2))
        tolerance = 1e-2 if self.precision == "bfloat16" and self.device.type != "cpu" else 1e-5
        if (first - second).norm() > tolerance * first.norm():
            hint = (
                "A student of version=1 was trained on such random features: train it again."
                if self.view.is_legacy
                else "Disable the randomness in its config.json, or name another model."
            )
            raise InputError(
                f"{self.view.name} is not deterministic: it gives different features for the same "
                f"input, as a model does that masks or samples at random. {hint}"
            )
        self._is_deterministic = True

    def _run_model(self, inputs: Any) -> Tensor:
        backbone, view = self.backbone, self.view
        x = self.prepare(backbone, inputs)
        x = (
            {k: v.to(self.device) for k, v in x.items()}
            if isinstance(x, dict)
            else x.to(self.device)
        )
        use_bfloat16 = self.precision == "bfloat16"
        autocast = torch.autocast(
            self.device.type, torch.bfloat16, use_bfloat16, cache_enabled=False
        )
        with autocast, devices.use_full_precision():
            if view.blocks is not None:
                return self.pack_activations(backbone.compute_block_inputs(x, view.blocks).float())
            return backbone.compute_features(x, view.layer, view.pooling)

    @abstractmethod
    def prepare(self, backbone: Backbone, inputs: Any) -> Batch:
        """Return the model input for `inputs`, using the preprocessing of `backbone`."""

    def pack_activations(self, activations: Tensor) -> Tensor:
        """Return `activations` [b, ...] in the input format of `TrainableBlocks`."""
        return activations


class ImageEncoder(PretrainedEncoder):
    """A pretrained vision model, run in the channels-last memory format."""

    kind = "image"

    def make_batches(self, inputs: Images, rows: NDArray) -> list[NDArray]:
        """Partition the indices `rows` into batches with a bounded pixel count."""
        batch_size = max(
            devices.scale_chunk_size(_CPU_BATCH_PIXELS, self.device)
            // (self.view.size or 224) ** 2,
            1,
        )
        return [rows[span] for span in iter_slices(len(rows), batch_size)]

    def prepare(self, backbone: Backbone, inputs: Images) -> Batch:
        """Return pixels [b, 3, H, W], or the keyword arguments of a variable-resolution model."""
        x = backbone.prepare(inputs)
        return x if isinstance(x, dict) else x.contiguous(memory_format=torch.channels_last)

    def encode_batch(self, inputs: Images) -> Tensor:
        """Run the model on one batch.

        Args:
            inputs: A batch of b images.

        Returns:
            Features [b, d], or unpooled activations if `view.blocks` is set.

        Raises:
            InputError: The model does not support `view.size`, or is not deterministic.
        """
        try:
            return super().encode_batch(inputs)
        except (AssertionError, RuntimeError, ValueError) as error:
            if self.view.size is None or isinstance(error, InputError | torch.OutOfMemoryError):
                raise
            message = f"{self.view.name} does not take size={self.view.size} ({error})."
            raise InputError(f"{message} Remove `size`.") from error


class TextEncoder(PretrainedEncoder):
    """A pretrained text encoder or causal language model.

    A batch holds texts of similar token counts. It is padded only if that saves time and the model
    ignores padding. On a CPU, a causal model instead runs each prefix that texts share once, if
    that saves enough tokens.

    Args:
        view: The encoder settings.
        state: The `state` of a fitted encoder, to restore it.
    """

    kind = "text"

    def __init__(self, view: EncoderConfig, state: dict[str, Any] | None = None) -> None:
        super().__init__(view, state)
        self._can_pad = False
        # Holds each tokenized row, with its token limit, until the end of the next `__call__`.
        self._tokens_by_row: dict[tuple[TextRow, int | None], NDArray] = {}

    def _load_backbone(self) -> Backbone:
        backbone, view = super()._load_backbone(), self.view
        is_cpu, is_float32 = self.device.type == "cpu", self.precision == "float32"
        if is_cpu and is_float32:
            pack_linear_weights(backbone.model)
        # On a CPU, padding changes the order of sums, which a reduced precision would amplify.
        self._can_pad = (
            (is_float32 or not is_cpu)
            and not (view.is_legacy or view.blocks or backbone.padded_length)
            and ignores_padding(backbone.model)
        )
        return backbone

    def fit(self, inputs: Texts) -> None:
        """Store the padded token count of `inputs`, if `view.blocks` is set."""
        if self.view.blocks is not None:
            self.state = {"tokens": self._compute_padded_length(inputs, cache=True)}

    def __call__(
        self, inputs: Any, cache: bool = True, *, group: ProcessGroup = SINGLE_PROCESS
    ) -> Rows:
        """Return the features, as `Encoder.__call__` does. Unpooled rows are right-padded."""
        check_inputs_type(inputs)
        fitted_state = self.state
        try:
            if self.view.blocks and not self.view.is_legacy:  # version 1 truncates to `tokens`
                length = self._compute_padded_length(inputs, cache)
                self.state = {"tokens": max(fitted_state.get("tokens", 0), length)}
            return super().__call__(inputs, cache, group=group)
        finally:
            self.state = fitted_state
            self._tokens_by_row.clear()

    def check_inputs(
        self, inputs: Texts, key: str, has_truncation_side: bool = True
    ) -> tuple[str, ...]:
        """Return a note on the truncated `inputs`; see `report_truncation`."""
        has_truncation_side &= "text" in inputs.formats
        if self.view.truncation_side and not has_truncation_side:
            raise InputError(
                f"{key}.truncation_side={self.view.truncation_side} does not apply to pairs or "
                "chats, which lose the start of their prompt. Remove it."
            )
        statistics = self.compute_token_statistics(inputs)
        return report_truncation(statistics, inputs.digests, key, has_truncation_side)

    def compute_token_statistics(self, inputs: Texts) -> TokenStatistics:
        """Return the token count, truncation and token digest of each row, through the cache."""
        return _TokenCounter(self).compute_statistics(inputs)

    def _compute_padded_length(self, inputs: Texts, cache: bool) -> int:
        max_token_count = int(
            _TokenCounter(self).compute_statistics(inputs, cache).token_counts.max()
        )
        return max(max_token_count, self.view.max_length or -(-max_token_count // 8) * 8)

    def make_batches(self, inputs: Texts, rows: NDArray) -> list[NDArray]:
        """Partition the indices `rows` into batches of shared prefixes, or of similar length."""
        tokens = self._get_token_ids(inputs.select(rows))
        if self._can_share_prefixes:
            context_length = get_context_length(self.backbone.model)
            batches = shared_prefixes.make_prefix_batches(tokens, context_length)
            if batches and self._supports_prefix_tree:
                return [rows[batch] for batch in batches]
        batches = make_length_batches(
            np.array(list(map(len, tokens))),
            max_tokens=devices.scale_chunk_size(_CPU_BATCH_TOKENS, self.device),
            batch_cost=self._batch_cost,
            max_padded_length=_MAX_PADDED_LENGTH if self._can_pad else 0,
        )
        return [rows[batch] for batch in batches]

    @property
    def _batch_cost(self) -> int:
        """The number of tokens that cost as much as one pass through the weights and modules."""
        return 16 * (torch.get_num_threads() + 1) if self.device.type == "cpu" else 2048

    @property
    def _can_share_prefixes(self) -> bool:
        backbone, view = self.backbone, self.view
        is_last_state = view.layer in (None, -1) and view.blocks is None and not backbone.pooler
        return (
            backbone.causal
            and is_last_state
            and (view.pooling or backbone.pooling) == "last"
            and (self.device.type, self.precision) == ("cpu", "float32")
            and not (view.is_legacy or backbone.prepare.uses_type_ids)
        )

    @cached_property
    def _supports_prefix_tree(self) -> bool:
        return shared_prefixes.supports_prefix_tree(self.backbone.model)

    def _run_model(self, inputs: Any) -> Tensor:
        if self._can_share_prefixes:
            tokens = self._get_token_ids(inputs)
            context_length = get_context_length(self.backbone.model)
            is_tree = shared_prefixes.should_run_as_tree(tokens, context_length, self._can_pad)
            if is_tree and self._supports_prefix_tree:
                with devices.use_full_precision():
                    return shared_prefixes.compute_last_states(self.backbone.model, tokens)
        return super()._run_model(inputs)

    def prepare(self, backbone: Backbone, inputs: Texts) -> Batch:
        """Return the model's arguments for `inputs`; see `collate_rows`."""
        return collate_rows(self.tokenize(backbone, inputs, self.state.get("tokens")))

    def tokenize(self, backbone: Backbone, inputs: Texts, limit: int | None) -> list[NDArray]:
        """Return `backbone.prepare.tokenize_with_types`, computed once for each distinct row."""
        token_cache = self._tokens_by_row
        rows = [row for row in dict.fromkeys(inputs.items) if (row, limit) not in token_cache]
        for span in iter_slices(len(rows), 4096):
            tokens = backbone.prepare.tokenize_with_types(rows[span], limit)
            token_cache.update(zip(((row, limit) for row in rows[span]), tokens, strict=True))
        return [token_cache[row, limit] for row in inputs.items]

    def pack_activations(self, activations: Tensor) -> Tensor:
        """Append a mask channel to `activations` [b, t, d], and pad them to [b, T, d + 1]."""
        padding = self.state["tokens"] - activations.shape[1]
        return functional.pad(functional.pad(activations, (0, 1), value=1), (0, 0, 0, padding))

    def _get_token_ids(self, inputs: Texts) -> list[NDArray]:
        rows = self.tokenize(self.backbone, inputs, self.state.get("tokens"))
        return [tokens[0] for tokens in rows]


class _TokenCounter(Encoder):
    """Caches the `TokenStatistics` of each row, so that a run on cached rows loads no model."""

    def __init__(self, encoder: TextEncoder) -> None:
        super().__init__(encoder.view)
        self._encoder = encoder

    def compute_statistics(self, inputs: Texts, cache: bool = True) -> TokenStatistics:
        """Return the statistics of every row."""
        values = self(inputs, cache)[:].long().numpy()
        return TokenStatistics(values[:, 0], values[:, 1], values[:, 2:])

    def get_identity(self) -> Any:
        settings, _, digest = self._encoder.get_identity()
        return ["token statistics", settings, digest]

    def encode_batch(self, inputs: Texts) -> Tensor:
        backbone = self._encoder.backbone
        rows, tokens = [], self._encoder.tokenize(backbone, inputs, None)
        for text, (ids, *_) in zip(inputs.items, tokens, strict=True):
            is_truncated = max(map(len, get_text_parts(text))) > MAX_CHARACTERS or (
                len(ids) == backbone.max_length and backbone.prepare.is_truncated(text)
            )
            digest = hashlib.sha256(ids.astype(np.int64).tobytes()).digest()[:8]
            truncation_length = backbone.max_length if is_truncated else 0
            rows.append([max(len(ids), backbone.padded_length), truncation_length, *digest])
        return torch.tensor(rows, dtype=torch.float32)
