"""Built-in encoders that require no download: pixels, random convolutions and TF-IDF."""

from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
lazy from sklearn.feature_extraction.text import TfidfVectorizer

from w2s_torch.data.inputs import Images, Texts
from w2s_torch.data.text_rows import get_text_parts
from w2s_torch.encoders.config import VERSION, EncoderConfig
from w2s_torch.encoders.encoder import Encoder
from w2s_torch.encoders.row_tokenization import MAX_CHARACTERS
from w2s_torch.encoders.terms import split_row_terms
from w2s_torch.utils.errors import InputError

_DEFAULT_IMAGE_SIZE = 32
_GRID_SIZE = 3
_KERNEL_SIZE = 5


def _load_pixels(images: Images, size: int | None) -> Tensor:
    """Return pixels [n, channels, H, W] in [0, 1], average-pooled to `size` if given."""
    if images.shape is None:
        images = images.resize_to_array(
            (size or _DEFAULT_IMAGE_SIZE, size or _DEFAULT_IMAGE_SIZE, 3)
        )
    x = torch.from_numpy(images.items / np.float32(255))
    x = x[:, None] if x.ndim == 3 else x.permute(0, 3, 1, 2)
    return x if size is None else functional.adaptive_avg_pool2d(x, size)


class PixelEncoder(Encoder):
    """The encoders `pixels` (raw pixels) and `pooled` (grid averages, 4 × 4 by default)."""

    def encode_batch(self, inputs: Images) -> Tensor:
        """Return pixels in [0, 1]: [b, C·H·W], or [b, C, H, W] with `flatten=False`."""
        x = _load_pixels(inputs, self.view.size or (4 if self.view.name == "pooled" else None))
        return x if self.view.flatten is False else x.flatten(1)


class RandomConvolutionEncoder(Encoder):
    """The encoder `random`: seeded 5 × 5 convolutions, ReLU, and 3 × 3 average pooling.

    A feature is √mean(relu(w ∗ x − b)) over one grid cell. Each filter w is smoothed Gaussian noise
    with zero mean and unit norm.
    """

    def encode_batch(self, inputs: Images) -> Tensor:
        """Return the features [b, view.features] of `inputs`; 1,152 per row by default."""
        feature_count = self.view.features or 1152
        x = _load_pixels(inputs, self.view.size)
        weight, bias = _make_filters(-(-feature_count // _GRID_SIZE**2), x.shape[1])
        pooled_chunks = []
        for chunk in x.split(max(4096 // x[0, 0].numel(), 1)):  # chunks fit the CPU cache
            chunk = functional.pad(chunk, [_KERNEL_SIZE // 2] * 4, mode="replicate")
            feature_maps = functional.conv2d(chunk, weight, -bias).relu_()
            pooled_chunks.append(
                functional.adaptive_avg_pool2d(feature_maps, _GRID_SIZE).flatten(1)
            )
        return torch.cat(pooled_chunks)[:, :feature_count].sqrt()


@cache
def _make_filters(filter_count: int, channel_count: int) -> tuple[Tensor, Tensor]:
    generator = np.random.RandomState(0)  # a stable stream, which saved students depend on
    weight = torch.from_numpy(
        generator.standard_normal((filter_count, channel_count, _KERNEL_SIZE, _KERNEL_SIZE))
    ).float()
    weight = functional.avg_pool2d(weight, 3, stride=1, padding=1)  # low-pass filter
    weight = weight - weight.mean((1, 2, 3), keepdim=True)
    weight = functional.normalize(weight.flatten(1)).view_as(weight)
    bias = torch.from_numpy(generator.uniform(0.02, 0.5, filter_count)).float()
    return weight.to(memory_format=torch.channels_last), bias


class TfidfEncoder(Encoder):
    """The encoder `tfidf`: scikit-learn's TF-IDF with sublinear term frequencies."""

    def fit(self, inputs: Texts) -> None:
        """Fit the vocabulary (the most frequent terms) and the inverse document frequencies.

        Args:
            inputs: The training texts.

        Raises:
            InputError: `inputs` contains no terms.
        """
        vectorizer = self._build_vectorizer(max_features=self.view.features or 2000)
        try:
            vectorizer.fit(self._get_documents(inputs))
        except ValueError:
            raise InputError(
                "The training texts contain no words. Check the text column."
            ) from None
        words = vectorizer.get_feature_names_out()
        self.state = {"words": words.tolist(), "idf": vectorizer.idf_.tolist()}
        self.__dict__.pop("_vectorizer", None)

    def resolve_view(self) -> EncoderConfig:
        """Return `view` with an explicit `version`."""
        return replace(self.view, version=self.view.version or VERSION)

    def check_inputs(self, inputs: Texts, key: str) -> tuple[str, ...]:
        """Return a note, prefixed by `key`, if any text exceeds `MAX_CHARACTERS`."""
        truncated_count = sum(
            max(map(len, get_text_parts(row))) > MAX_CHARACTERS for row in inputs.items
        )
        note = f"{key}: tfidf truncates {truncated_count:,} texts to {MAX_CHARACTERS:,} characters."
        return (note,) if truncated_count and not self.view.is_legacy else ()

    def encode_batch(self, inputs: Texts) -> Tensor:
        """Return the L2-normalized TF-IDF vectors [b, vocabulary size] of `inputs`."""
        return torch.from_numpy(self._vectorizer.transform(self._get_documents(inputs)).toarray())

    @cached_property
    def _vectorizer(self) -> Any:
        vectorizer = self._build_vectorizer(vocabulary=self.state["words"])
        vectorizer.idf_ = np.array(self.state["idf"])
        return vectorizer

    def _get_documents(self, inputs: Texts) -> list[Any]:
        return inputs.get_display_items() if self.view.is_legacy else inputs.items

    def _build_vectorizer(self, **settings: Any) -> Any:
        analyzer = "word" if self.view.is_legacy else split_row_terms
        return TfidfVectorizer(sublinear_tf=True, analyzer=analyzer, **settings)
