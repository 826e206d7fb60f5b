"""Containers for raw images and texts, with a content digest for each row."""

import copy
import hashlib
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from numbers import Real
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from w2s_torch.data import image_decoding
from w2s_torch.data.image_decoding import DecodingError, ValueRange
from w2s_torch.data.text_rows import Chat, TextRow, get_row_format, get_text_parts, parse_text_row
from w2s_torch.utils.errors import InputError

DIGEST_BYTES = 16
_IMAGE_TYPES = (str, Path, bytes, Image.Image)


class Inputs(ABC):
    """A sequence of raw rows that an encoder accepts.

    Attributes:
        kind: "image" or "text".
        items: The rows, as a list or an array.
    """

    kind: ClassVar[str]
    items: Any

    def __len__(self) -> int:
        return len(self.items)

    def select(self, rows: Sequence[int] | NDArray) -> Any:
        """Return the rows at the indices `rows`, as an instance of the same class."""
        if isinstance(self.items, np.ndarray):
            return type(self)(self.items[rows])  # type: ignore[call-arg]
        return type(self)([self.items[row] for row in rows])  # type: ignore[call-arg]

    @cached_property
    def digests(self) -> list[bytes]:
        """The truncated SHA-256 digest of each row's content."""
        return [
            hashlib.sha256(self._serialize_item(item)).digest()[:DIGEST_BYTES]
            for item in self.items
        ]

    def describe(self) -> dict[str, Any]:
        """Return the format of the rows as JSON data, to be saved with a student."""
        return {}

    def get_display_items(self) -> Any:
        """Return the rows in the form that reports show."""
        return self.items

    @abstractmethod
    def _serialize_item(self, item: Any) -> bytes: ...


class Texts(Inputs):
    """A sequence of strings, (prompt, answer) pairs or chats.

    Args:
        items: For each row, a string, a pair of strings, a list of `{"role", "content"}` messages,
            or a pair of such a list and an answer.

    Raises:
        InputError: `items` is a single string or a table, or a row has none of these formats.
    """

    kind = "text"

    def __init__(self, items: Any) -> None:
        _require_sequence(items, "Texts", "strings")
        self.items = []
        for row, value in enumerate(items):
            if (text_row := parse_text_row(value)) is None:
                raise InputError(
                    f"Row {row} is {value!r:.40}, not a string, a (prompt, answer) pair or a list "
                    "of messages. Drop or replace it."
                )
            self.items.append(text_row)

    @property
    def formats(self) -> set[str]:
        """The formats that occur among the rows: `text`, `pair` and `chat`."""
        return set(map(get_row_format, self.items))

    def describe(self) -> dict[str, Any]:
        """Return the `formats` as JSON data, unless every row is a string."""
        return {} if self.formats == {"text"} else {"formats": sorted(self.formats)}

    def get_display_items(self) -> list[str]:
        """Return each row as one string, with a newline between a prompt and its answer."""
        return ["\n".join(get_text_parts(row)) for row in self.items]

    def _serialize_item(self, item: TextRow) -> bytes:
        if isinstance(item, str):
            return item.encode(errors="surrogatepass")
        parts = item.messages if isinstance(item, Chat) else item
        return b"\xff" + json.dumps(parts).encode()  # no UTF-8 string starts with this byte


class Images(Inputs):
    """A sequence of images, which are decoded to 8-bit grayscale or RGB on demand.

    Args:
        items: Paths, the bytes of image files, Hugging Face `{"bytes", "path"}` dicts or PIL
            images; or an array [rows, H, W], or with 1 or 3 channels.
        white: In an array, integers run from 0 to `white`. Floats within 1 run from 0 to 1.
        value_range: The (minimum, maximum) of 16-bit, 32-bit and float images that map to black
            and white. By default one range is measured over all `items`, and `select` keeps it.
            `"dtype"` uses the range of each image's pixel type.

    Raises:
        InputError: `items` is not a sequence of images, or `value_range` is not an interval.
    """

    kind = "image"

    def __init__(
        self, items: Any, white: float = 255, value_range: Sequence[float] | str | None = None
    ) -> None:
        _require_sequence(items, "Images", "paths, bytes or PIL images, or an array of pixels")
        self.white_level = white
        if value_range is not None:
            self.value_range = _parse_value_range(value_range)
        if getattr(items, "ndim", 1) == 1:
            items = [_unwrap_struct(item) for item in items]
        if isinstance(items, list) and any(isinstance(item, _IMAGE_TYPES) for item in items):
            for row, item in enumerate(items):
                if not isinstance(item, _IMAGE_TYPES):
                    raise InputError(f"Row {row} is {item!r:.40}, not an image. Drop or fix it.")
            self.items = items
        else:
            self.items = _to_uint8(_stack_pixels(items), white)
        self._source_items = self.items  # the full data set, of which `select` takes subsets

    @classmethod
    def from_description(cls, items: Any, description: Mapping[str, Any]) -> Images:
        """Wrap new images with the pixel scale of the training images.

        Args:
            items: Any input that `Images` accepts.
            description: The result of `describe` on the training images.

        Returns:
            The images, which decode on the same scale.
        """
        return cls(items, description["white"], description.get("value_range", "dtype"))

    def describe(self) -> dict[str, Any]:
        """Return the shape and the pixel scale as JSON data, to be saved with a student."""
        value_range = self.value_range
        return {
            "shape": self.shape and list(self.shape),
            "white": self.white_level,
            "value_range": list(value_range) if isinstance(value_range, tuple) else value_range,
        }

    @property
    def shape(self) -> tuple[int, ...] | None:
        """The shape [H, W] or [H, W, 3] of each image in an array; None for a list of images."""
        return self.items.shape[1:] if isinstance(self.items, np.ndarray) else None

    @cached_property
    def value_range(self) -> ValueRange | None:
        """The values of high-bit-depth images that map to black and white; None without any."""
        if self.shape is not None:
            return None
        extrema = list(filter(None, _map_in_threads(image_decoding.measure_extrema, self.items)))
        return image_decoding.choose_value_range(extrema) if extrema else None

    def select(self, rows: Sequence[int] | NDArray) -> Images:
        """Return the images at the indices `rows`, on the same scale."""
        subset = copy.copy(self)
        vars(subset).pop("digests", None)
        subset.value_range = self.value_range
        subset.items = self.items[rows] if self.shape else [self.items[row] for row in rows]
        return subset

    def open_image(self, row: int) -> Image.Image:
        """Decode one image.

        Args:
            row: The image's index.

        Returns:
            A grayscale or RGB image, with its EXIF orientation applied.

        Raises:
            InputError: The image cannot be decoded.
        """
        return self.select([row]).map_images(lambda image: image)[0]

    def map_images(self, transform: Callable[[Image.Image], Any]) -> list[Any]:
        """Apply a function to every image. Files are decoded in threads and not retained.

        Args:
            transform: Called with each decoded PIL image.

        Returns:
            The results, in row order.

        Raises:
            InputError: An image cannot be decoded. The message lists all unreadable images.
        """
        if self.shape is not None:
            return [transform(Image.fromarray(pixels)) for pixels in self.items]
        decode = partial(image_decoding.decode_image, value_range=self.value_range)
        try:
            return _map_in_threads(lambda item: transform(decode(item)), self.items)
        except DecodingError as error:
            raise self._build_decoding_error() from error

    def resize_to_array(self, shape: Sequence[int]) -> Images:
        """Resize every image by area averaging.

        Args:
            shape: [H, W] for grayscale, or [H, W, 3] for RGB.

        Returns:
            Images backed by a uint8 array [rows, *shape].

        Raises:
            InputError: An image cannot be decoded.
        """
        if self.shape == tuple(shape):
            return self
        mode, size = "L" if len(shape) == 2 else "RGB", (shape[1], shape[0])
        resized_images = self.map_images(
            lambda image: image.convert(mode).resize(size, Image.Resampling.BOX)
        )
        return Images(np.stack(resized_images))

    def _serialize_item(self, item: Any) -> bytes:
        if isinstance(item, np.ndarray):
            return str(item.shape).encode() + item.tobytes()
        try:
            if isinstance(item, Image.Image):
                pixels = np.asarray(image_decoding.decode_image(item, self.value_range))
                return self._serialize_item(pixels)
            encoded = item if isinstance(item, bytes) else Path(item).read_bytes()
        except (OSError, DecodingError) as error:
            raise self._build_decoding_error() from error
        # The scale is part of the cache key, since it changes the decoded pixels.
        return encoded if self.value_range is None else encoded + repr(self.value_range).encode()

    def _build_decoding_error(self) -> InputError:
        """Decode the full data set, so that one error names every unreadable image."""

        def describe_failure(row: int) -> str | None:
            item = self._source_items[row]
            try:
                image_decoding.decode_image(item, None)
            except DecodingError as error:
                name = item if isinstance(item, str | Path) else f"Row {row} (counting from 0)"
                return f"{name} cannot be read as an image ({error})."
            return None

        rows = range(len(self._source_items))
        failures = list(filter(None, _map_in_threads(describe_failure, rows)))
        summary = f"{len(failures):,} of {len(rows):,} images are unreadable. Fix or remove them."
        return InputError("\n".join([summary, *failures]))


def wrap_raw_inputs(values: Any) -> Inputs | None:
    """Recognize a sequence of texts or images by its first element.

    Args:
        values: Any argument that may hold raw inputs or features.

    Returns:
        `Texts` for strings, pairs or chats, `Images` for `Path` objects, bytes or PIL images, and
        None otherwise. An array of pixels counts as features unless it is in `Images`.

    Raises:
        InputError: The elements are of several kinds.
    """
    if isinstance(values, Inputs):
        return values
    is_sequence = isinstance(values, Sequence) or getattr(values, "ndim", None) == 1
    first = next(iter(values), None) if is_sequence and not isinstance(values, str) else None
    if parse_text_row(first) is not None:
        return Texts(values)
    return Images(values) if isinstance(_unwrap_struct(first), _IMAGE_TYPES) else None


def _map_in_threads(function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    with ThreadPoolExecutor(min(os.process_cpu_count() or 1, 8)) as executor:
        return list(executor.map(function, items))


def _require_sequence(items: Any, class_name: str, expected: str) -> None:
    """Reject scalars, and containers that iterate over characters, keys or columns."""
    is_scalar = isinstance(items, _IMAGE_TYPES) or getattr(items, "ndim", 1) == 0
    is_unordered = isinstance(items, Mapping | set | frozenset)
    if is_scalar or is_unordered or hasattr(items, "columns") or not isinstance(items, Iterable):
        raise InputError(
            f"{class_name} takes a list of {expected} (got {type(items).__name__}). "
            "Wrap a single item in a list, or select one column of a table."
        )


def _unwrap_struct(item: Any) -> Any:
    """Return the content of a Hugging Face image struct, or any other `item` unchanged."""
    if isinstance(item, Mapping):
        return item.get("bytes") or item.get("path") or item
    return bytes(item) if isinstance(item, bytearray | memoryview) else item


def _parse_value_range(value_range: Any) -> ValueRange:
    match value_range:
        case "dtype":
            return "dtype"
        case [Real() as minimum, Real() as maximum] if minimum < maximum:
            return float(minimum), float(maximum)
    raise InputError(f"value_range={value_range!r} must be (minimum, maximum), in that order.")


def _stack_pixels(items: Any) -> NDArray:
    try:
        return np.asarray(items)
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"The images do not form one array ({error}). Pass arrays of one shape on the CPU, "
            "or PIL images."
        ) from None


def _to_uint8(array: NDArray, white: float) -> NDArray:
    if array.ndim == 4 and array.shape[3] not in (1, 3):
        array = np.moveaxis(array, 1, 3)
    if array.ndim == 4 and array.shape[3] == 1:
        array = array[..., 0]
    if array.dtype.kind not in "biuf" or array.ndim < 3 or array.shape[3:] not in ((), (3,)):
        raise InputError(
            "Images must be files, PIL images, or a numeric array [rows, H, W] or [rows, H, W, 3] "
            f"(got shape {list(array.shape)} and dtype {array.dtype})."
        )
    if array.dtype == np.uint8 and white == 255:
        return array
    minimum, maximum = array.min(initial=0), array.max(initial=0)
    if not 0 <= minimum <= maximum <= white:
        raise InputError(
            f"Pixel values range from {minimum} to {maximum}. "
            f"Scale them to [0, {white}], or to floats in [0, 1]."
        )
    white_level = 1 if array.dtype.kind in "bf" and maximum <= 1 else white
    return np.rint(array * np.float32(255 / white_level)).astype(np.uint8)
