"""The model for a file that a model of images or arrays cannot code as symbols."""

import functools
import zlib
from typing import BinaryIO

from bitfold.coding.codec import Codec
from bitfold.coding.store.model_names import DEFAULT_MODEL, read_model

_SAMPLE_BYTES, _SAMPLE_COUNT = 1 << 14, 64
# The shipped model is slow, and gains about 1% on the entropy-coded data of a JPEG or a PNG.
_MAX_DEFLATE_RATIO = 0.97


@functools.cache
def load_fallback_codec(device: str, thread_count: int | None) -> Codec:
    """Load the shipped model of bytes, once for each `device` and `thread_count`."""
    return Codec(read_model(DEFAULT_MODEL), device, thread_count)


def is_compressible(file: BinaryIO, size: int) -> bool:
    """Return whether the shipped model should be tried on the `size` bytes of `file`.

    A small file is always tried. A larger one must shrink under DEFLATE, on evenly spaced samples.
    The position of `file` is undefined afterwards.
    """
    if size <= _SAMPLE_BYTES:
        return size > 0
    sample_size = deflated_size = 0
    for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLE_COUNT)):
        file.seek(offset)
        sample = file.read(_SAMPLE_BYTES)
        sample_size += len(sample)
        deflated_size += len(zlib.compress(sample, 1))
    return deflated_size < _MAX_DEFLATE_RATIO * sample_size
