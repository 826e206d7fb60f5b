"""Decoding of image files, encoded bytes and PIL images to 8-bit grayscale or RGB."""

import io
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

type ImageItem = str | Path | bytes | Image.Image
type ValueRange = tuple[float, float] | Literal["dtype"]

_NATIVE_ORDER = "L" if sys.byteorder == "little" else "B"


class DecodingError(Exception):
    """Pillow could not read an image."""


def decode_image(item: ImageItem, value_range: ValueRange | None) -> Image.Image:
    """Decode `item` as a viewer shows it: rotated by its EXIF tag, and composited on white.

    Args:
        item: A path, the bytes of an image file, or a PIL image.
        value_range: The values of a high-bit-depth image that map to black and white. `"dtype"`
            and None use the range of the pixel type.

    Returns:
        An image of mode `L` or `RGB`.

    Raises:
        DecodingError: `item` is missing, truncated or not an image.
    """
    with _open_image(item) as image:
        if (pixels := _read_high_depth_pixels(item, image)) is None:
            image = ImageOps.exif_transpose(image)
        else:
            image = Image.fromarray(_quantize_pixels(pixels, value_range))
        if image.has_transparency_data:
            background = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(background, image.convert("RGBA"))
        return image if image.mode == "L" else image.convert("RGB")


def measure_extrema(item: ImageItem) -> tuple[float, float] | None:
    """Return the finite minimum and maximum of a high-bit-depth image, as integers if they are.

    An 8-bit image, of which only the header is read, and an unreadable one give None.
    """
    try:
        with _open_image(item) as image:
            pixels = _read_high_depth_pixels(item, image)
    except DecodingError:
        return None
    if pixels is None:
        return None
    colors = pixels[..., :3] if pixels.ndim == 3 else pixels
    values = colors[np.isfinite(colors)]
    return (values.min().item(), values.max().item()) if values.size else None


def choose_value_range(extrema: Sequence[tuple[float, float]]) -> tuple[float, float]:
    """Return the values that map to black and white, given the `extrema` of each image.

    This is 0 to 2ᵇ − 1 for the smallest sufficient bit depth b, if that is lossless or the values
    span at least half of it. Otherwise it is the minimum and maximum over all images.
    """
    minimum, maximum = min(low for low, _ in extrema), max(high for _, high in extrema)
    if minimum >= 0 and maximum <= 255 and all(isinstance(high, int) for _, high in extrema):
        return 0.0, 255.0
    nominal_maximum = 2 ** max(math.ceil(maximum), 1).bit_length() - 1
    if minimum == maximum or (minimum >= 0 and maximum - minimum >= nominal_maximum / 2):
        return float(min(minimum, 0)), float(nominal_maximum)
    return float(minimum), float(maximum)


@contextmanager
def _open_image(item: ImageItem) -> Iterator[Image.Image]:
    try:
        if isinstance(item, Image.Image):
            yield item
        else:
            with Image.open(io.BytesIO(item) if isinstance(item, bytes) else item) as image:
                yield image
    except Image.UnidentifiedImageError:
        raise DecodingError("unknown format") from None
    except (OSError, RuntimeError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise DecodingError(str(error)) from None


def _read_high_depth_pixels(item: ImageItem, image: Image.Image) -> NDArray | None:
    """Return the upright pixels of an image with more than 8 bits per channel, otherwise None."""
    if image.mode.startswith("I") or image.mode == "F":
        return np.asarray(ImageOps.exif_transpose(image))
    if isinstance(item, Image.Image) or not _has_16_bit_color(image):
        return None
    # Pillow keeps only the high byte of 16-bit color. The opposite byte order gives the low byte.
    with _open_image(item) as swapped:
        swapped.tile = [  # type: ignore[attr-defined]
            tile._replace(args=_swap_byte_order(tile.args))
            for tile in swapped.tile  # type: ignore[attr-defined]
        ]
        low_bytes = np.asarray(ImageOps.exif_transpose(swapped))
    return np.asarray(ImageOps.exif_transpose(image), dtype=np.uint16) << 8 | low_bytes


def _has_16_bit_color(image: Image.Image) -> bool:
    if image.format not in ("PNG", "TIFF") or not (tiles := getattr(image, "tile", None)):
        return False
    raw_mode = tiles[0].args if isinstance(tiles[0].args, str) else tiles[0].args[0]
    return raw_mode[:-1] in ("RGB;16", "RGBA;16")


def _swap_byte_order(decoder_arguments: str | tuple) -> str | tuple:
    if not isinstance(decoder_arguments, str):
        return (_swap_byte_order(decoder_arguments[0]), *decoder_arguments[1:])
    byte_order = decoder_arguments[-1].replace("N", _NATIVE_ORDER)
    return decoder_arguments[:-1] + ("L" if byte_order == "B" else "B")


def _quantize_pixels(pixels: NDArray, value_range: ValueRange | None) -> NDArray:
    """Map `value_range` linearly to 0..255. Values outside it are clipped, and NaN is black."""
    if value_range is None or value_range == "dtype":
        if pixels.dtype.itemsize == 2:
            return (pixels >> 8).astype(np.uint8)
        value_range = (0, 1 if pixels.dtype.kind == "f" and pixels.max() <= 1 else 255)
    minimum, maximum = value_range
    scaled = (pixels.astype(np.float64) - minimum) * (255 / (maximum - minimum))
    quantized = np.rint(np.nan_to_num(scaled).clip(0, 255)).astype(np.uint8)
    if pixels.shape[2:] == (4,):  # alpha always spans the full 16 bits
        quantized[..., 3] = pixels[..., 3] >> 8
    return quantized
