"""Training images with more than 8 bits per sample, which Pillow may truncate without notice."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag

from bitfold.errors import InputError, get_first_line

_FORMATS = ("PNG", "TIFF", "PPM")
# A tag of the wrong type gives TypeError, and a file with no sample data has no tile to index.
_PILLOW_ERRORS = (
    OSError,
    ValueError,
    SyntaxError,
    TypeError,
    IndexError,
    Image.DecompressionBombError,
)
_UINT16_MAX = 65535


def read_bit_depth(path: Path) -> int:
    """Return the bits per sample in an image's header, or 8 if there are at most 8.

    A file that cannot be opened as PNG, TIFF or PNM also gives 8: its decoder reports the cause.
    """
    if not path.is_file():  # Reading a pipe would consume its header.
        return 8
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as image:
            return max(8, _get_bit_depth(image))
    except _PILLOW_ERRORS:
        return 8


def read_high_bit_depth_image(path: Path) -> np.ndarray:
    """Read a greyscale image of 9 to 16 bits per sample.

    Returns:
        The sample values, unscaled, as uint16 (H, W).

    Raises:
        InputError: If the image has several channels or frames, has samples that are not
            integers from 0 to 65,535, or cannot be decoded.
    """
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as image:
            mode, bit_depth, maxval = image.mode, _get_bit_depth(image), _get_maxval(image)
            frame_count, samples = getattr(image, "n_frames", 1), np.asarray(image)
    except _PILLOW_ERRORS as error:
        raise InputError(f"{path}: cannot decode the image: {get_first_line(error)}") from error
    is_uint16 = mode.startswith("I") and 0 <= samples.min() <= samples.max() <= _UINT16_MAX
    if not is_uint16 or frame_count > 1:
        raise InputError(
            f"{path}: expected one greyscale frame of integers from 0 to 65,535, and found "
            f"{frame_count} of mode {mode} with {bit_depth}-bit samples; save the data as .npy"
        )
    if maxval != _UINT16_MAX:  # Pillow scales PNM samples up to 65,535, which is invertible.
        samples = np.rint(samples * (maxval / _UINT16_MAX))
    return samples.astype(np.uint16)


def _get_bit_depth(image: Any) -> int:
    if image.format == "TIFF":
        return int(max(image.tag_v2.get(Tag.BitsPerSample, (1,))))
    if image.mode == "F":
        return 32
    if isinstance(raw_mode := image.tile[0].args, str):
        return 16 if ";16" in raw_mode else 8
    return _get_maxval(image).bit_length() if image.mode != "1" else 1


def _get_maxval(image: Any) -> int:
    """The `maxval` of a PNM file whose samples Pillow scales, and 65,535 for any other file."""
    tile = image.tile[0]
    is_scaled = tile.codec_name in ("ppm", "ppm_plain") and image.mode != "1"
    return int(tile.args[-1]) if is_scaled else _UINT16_MAX
