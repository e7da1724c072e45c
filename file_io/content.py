"""Symbols, together with the metadata that is needed to restore their source file."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from bitfold.errors import InputError

MAX_ALPHABET_SIZE = 1 << 16
MAX_DIMENSIONS = 32

# The `domain` argument of a model: any bytes, or integers of any shape in raster order.
type Domain = Literal["bytes", "sequence"]

# A compressed file stores the index into `SOURCE_FORMATS`, so new formats must be appended.
type SourceFormat = Literal["array", "npy", "idx", "folder", "image", "image_file", "directory"]
SOURCE_FORMATS: tuple[SourceFormat, ...] = (
    "array",
    "npy",
    "idx",
    "folder",
    "image",
    "image_file",
    "directory",
)
IMAGE_SOURCE_FORMATS: tuple[SourceFormat, ...] = ("image", "image_file")


@dataclass(frozen=True)
class Content:
    """An integer array, and the other data of the file that it was read from.

    Attributes:
        symbols: The array, of any shape.
        source_format: The type of the source, which determines how `metadata` is parsed.
        metadata: A file header, a directory index or image metadata.
    """

    symbols: np.ndarray
    source_format: SourceFormat = "array"
    metadata: bytes = b""


def validate_alphabet(symbols: np.ndarray, alphabet_size: int) -> None:
    """Validate that `symbols`, of any shape, holds integers from 0 to `alphabet_size - 1`.

    Raises:
        InputError: The dtype is no integer type, or a value is out of range. The message names
            the first such value and its index.
    """
    expected = f"expected integers from 0 to {alphabet_size - 1}"
    if symbols.dtype.kind not in "uib":
        raise InputError(f"{expected}, and found {symbols.dtype}")
    if symbols.dtype == np.uint8 and alphabet_size >= 256:
        return
    if symbols.size and (int(symbols.min()) < 0 or int(symbols.max()) >= alphabet_size):
        is_out_of_range = (symbols < 0) | (symbols >= np.int64(alphabet_size))
        index = tuple(map(int, np.unravel_index(is_out_of_range.argmax(), symbols.shape)))
        position = index[0] if len(index) == 1 else index
        raise InputError(f"{expected}, and found {symbols[index]} at position {position}")
