"""What the image parsers share: the interface of a container, limits and errors."""

import math
from typing import Protocol

import numpy as np
from PIL import Image

from bitfold.errors import InputError

PIXEL_LIMIT = 160_000_000
METADATA_LIMIT = 1 << 24  # Bytes, once packed.
MULTIPLE_FRAMES = "it has several pages or frames"
TRAILING_DATA = "other data follows its image"


class UnsupportedImageError(InputError):
    """A file cannot be taken as one 8-bit image without loss. The message is the bare reason."""


class Container(Protocol):
    """All of an image file except its sample values.

    A parser returns a container and the stored values, uint8 (H, W, C), each below 2**bit_depth.
    """

    @property
    def bit_depth(self) -> int:
        """The number of bits of a stored value: 1, 2, 4 or 8."""

    @property
    def is_inverted(self) -> bool:
        """Whether the stored value 0 is white."""

    def get_palette(self) -> np.ndarray:
        """Return the color of each stored value as uint8 (n, 3), with n = 0 for no palette."""

    def pack(self) -> bytes:
        """Serialize the container, as docs/internals/formats/metadata.md specifies."""

    def build_file(self, values: np.ndarray, deflate_level: int) -> bytes:
        """Return the file with the stored `values`. Raise `ValueError` if they do not fit."""


def get_image_dimensions(shape: tuple[int, ...]) -> tuple[int, int, int]:
    """The (height, width, channels) of an array that is an image within the pixel limit."""
    if len(shape) not in (2, 3) or (len(shape) == 3 and not 1 <= shape[2] <= 4):
        raise InputError(f"an image is H×W, or H×W×C with 1 to 4 channels, not of shape {shape}")
    if shape[0] * shape[1] > PIXEL_LIMIT:
        raise create_pixel_limit_error(f"{shape[1]}×{shape[0]} pixels are")
    return shape[0], shape[1], math.prod(shape[2:])


def create_pixel_limit_error(subject: str) -> InputError:
    """Return the error for an image past `PIXEL_LIMIT`. `subject` ends in a verb."""
    return InputError(f"{subject} past the limit of {PIXEL_LIMIT // 10**6} megapixels")


def validate_dimensions(height: int, width: int, bit_depth: int) -> None:
    """Check the dimensions that a file's header declares, before anything is allocated.

    Raises:
        InputError: The image is past `PIXEL_LIMIT`.
        UnsupportedImageError: `bit_depth` is not 1, 2, 4 or 8.
        ValueError: `height` or `width` is not positive.
    """
    if height < 1 or width < 1:
        raise ValueError(f"expected a positive width and height, found {width}×{height}")
    get_image_dimensions((height, width))
    if bit_depth > 8:
        raise UnsupportedImageError(f"it has more than 8 bits a sample ({bit_depth})")
    if bit_depth not in (1, 2, 4, 8):
        raise UnsupportedImageError(f"it has {bit_depth} bits a sample; expected 1, 2, 4 or 8")


def copy_samples(image: Image.Image) -> np.ndarray:
    """Return uint8 (H, W) or (H, W, C), copied in strips: Pillow's conversion holds two copies."""
    channel_count = len(image.getbands())
    samples = np.empty((image.height, image.width, channel_count), np.uint8)
    row_count = max(1, (1 << 22) // image.width)
    for top in range(0, image.height, row_count):
        strip = image.crop((0, top, image.width, min(top + row_count, image.height)))
        strip = strip.convert("L") if strip.mode == "1" else strip
        samples[top : top + row_count] = np.atleast_3d(np.asarray(strip))
    return samples[:, :, 0] if channel_count == 1 else samples
