"""The encoder base class, which implements batching and caching."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from w2s_torch.data.inputs import Images, Inputs
from w2s_torch.data.rows import Rows, iter_slices
from w2s_torch.encoders.cache import FeatureCache
from w2s_torch.encoders.config import EncoderConfig
from w2s_torch.utils import memory
from w2s_torch.utils.distributed import SINGLE_PROCESS, ProcessGroup
from w2s_torch.utils.errors import InputError
from w2s_torch.utils.progress import track_progress


def check_inputs_type(inputs: object) -> None:
    """Raise an `InputError` unless `inputs` is a non-empty `Images` or `Texts`."""
    if not isinstance(inputs, Inputs):
        raise InputError(
            f"inputs must be Texts or Images (got {type(inputs).__name__}). Pass "
            "w2s_torch.encoders.Texts(strings), or Images(array, files or PIL images)."
        )
    if not len(inputs):
        raise InputError("inputs has no rows. Pass at least one image or text.")


class Encoder(ABC):
    """A frozen map from images or texts to float32 features.

    Args:
        view: The encoder settings.
        state: The `state` of a fitted encoder, to restore it.

    Attributes:
        state: The JSON-serializable result of `fit`, such as a vocabulary.
        encoded_row_count: The number of rows computed so far, excluding cache hits.
    """

    def __init__(self, view: EncoderConfig, state: dict[str, Any] | None = None) -> None:
        self.view, self.state, self.encoded_row_count = view, dict(state or {}), 0

    def fit(self, inputs: Any) -> None:  # noqa: B027
        """Set `state` from the training `inputs`. The default does nothing."""

    def compute_weights_digest(self) -> str:
        """Return the digest of the pretrained model's files, or "" if there is no model."""
        return ""

    def resolve_view(self) -> EncoderConfig:
        """Return `view` with explicit values for the machine- or time-dependent defaults."""
        return self.view

    def check_inputs(self, inputs: Any, key: str) -> tuple[str, ...]:
        """Check how much of `inputs` the encoder truncates.

        Args:
            inputs: The `Images` or `Texts` to encode.
            key: The config key of the encoder, such as `data.strong`, for messages.

        Returns:
            Notes for the user; empty if nothing is truncated.

        Raises:
            InputError: Truncation makes too many distinct rows identical.
        """
        return ()

    def get_identity(self) -> Any:
        """Return the cache key: JSON-serializable data that determines a row's features."""
        return [replace(self.view, device=None).settings, self.state]

    def make_batches(self, inputs: Any, rows: NDArray) -> list[NDArray]:
        """Partition row indices into batches for `encode_batch`.

        Args:
            inputs: All input rows.
            rows: The indices [n] of the rows to encode.

        Returns:
            One array of indices per batch.
        """
        return [rows[span] for span in iter_slices(len(rows), 256)]

    @abstractmethod
    def encode_batch(self, inputs: Any) -> Tensor:
        """Return the features [b, ...] of `inputs`, a batch of b rows."""

    def __call__(
        self, inputs: Inputs, cache: bool = True, *, group: ProcessGroup = SINGLE_PROCESS
    ) -> Rows:
        """Compute the features of every row.

        Args:
            inputs: `Images` or `Texts` with n rows.
            cache: Whether to use the disk cache. It applies only to pretrained models and to images
                that require decoding.
            group: The processes that make this call. Each encodes a shard of the uncached rows.

        Returns:
            Float32 features [n, ...], memory-mapped if they are cached.

        Raises:
            InputError: `inputs` is empty or of another type, or the features are not finite or do
                not fit in memory.
        """
        check_inputs_type(inputs)
        is_expensive = self.view.is_pretrained or (
            isinstance(inputs, Images) and inputs.shape is None
        )
        return (
            self._encode_with_cache(inputs, group)
            if cache and is_expensive
            else self._encode_in_memory(inputs)
        )

    def _encode_in_memory(self, inputs: Inputs) -> Rows:
        features = None
        for rows in track_progress(
            self.make_batches(inputs, np.arange(len(inputs))), self._progress_title
        ):
            batch = self._encode_rows(inputs, rows)
            if features is None:
                description = f"The {self.view.name} features of {len(inputs):,} rows"
                memory.require_memory(
                    batch[0].nbytes * len(inputs), description, "Use fewer rows or features."
                )
                features = np.empty((len(inputs), *batch.shape[1:]), dtype=np.float32)
            features[rows] = batch
        return Rows(features)

    def _encode_with_cache(self, inputs: Inputs, group: ProcessGroup) -> Rows:
        cache = FeatureCache([inputs.kind, self.get_identity()])
        digests = inputs.digests

        def find_missing(rows: NDArray) -> NDArray:
            return rows[cache.find_rows([digests[row] for row in rows]) < 0]

        def encode_missing(rows: NDArray) -> None:
            if len(rows := find_missing(rows)):
                for batch in track_progress(self.make_batches(inputs, rows), self._progress_title):
                    # One lock per rank: jobs never encode a row twice, and ranks run in parallel.
                    with cache.lock(f"encode-{group.rank}"):
                        if len(batch := find_missing(batch)):
                            cache.add_rows(
                                [digests[row] for row in batch], self._encode_rows(inputs, batch)
                            )

        unique_rows = np.array(list({digest: row for row, digest in enumerate(digests)}.values()))
        encode_missing(unique_rows[group.get_shard(len(unique_rows))])
        group.barrier()
        encode_missing(unique_rows)  # a no-op if all ranks share a file system
        if (cache_indices := cache.find_rows(digests)).min() < 0:
            raise InputError(
                f"The cache {cache.directory} was cleared during this run. Run it again."
            )
        return Rows(cache.map_values(), cache_indices)

    def _encode_rows(self, inputs: Inputs, rows: NDArray) -> NDArray:
        with torch.inference_mode():
            features = self.encode_batch(inputs.select(rows)).float().cpu().numpy()
        if not np.isfinite(features).all():
            raise InputError(
                f"{self.view.name} produced NaN or infinity. Check the model's weights."
            )
        self.encoded_row_count += len(rows)
        return features

    @property
    def _progress_title(self) -> str:
        return f"Encoding with {self.view.name}"
