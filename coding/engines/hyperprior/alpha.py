"""Lossless coding of the alpha channel, where an error would reveal hidden pixels."""

import lzma

import numpy as np

from bitfold.errors import DamagedFileError

_FILTERS = [{"id": lzma.FILTER_LZMA2, "preset": 2, "dict_size": 1 << 20}]


def pack_alpha(alpha: np.ndarray) -> bytes:
    """Pack `alpha`, uint8 (H, W): one byte if it is constant, or else LZMA2 of row differences."""
    if (alpha == alpha[0, 0]).all():
        return alpha[0, :1].tobytes()
    differences = np.diff(alpha, axis=0, prepend=np.uint8(0))
    return lzma.compress(differences.tobytes(), lzma.FORMAT_RAW, filters=_FILTERS)


def unpack_alpha(packed: bytes, height: int, width: int) -> np.ndarray:
    """Return the (height, width) plane that `pack_alpha` packed, or raise `DamagedFileError`."""
    if len(packed) == 1:
        return np.full((height, width), packed[0], np.uint8)
    try:
        reader = lzma.LZMADecompressor(lzma.FORMAT_RAW, filters=_FILTERS)
        differences = reader.decompress(packed, height * width + 1)
    except lzma.LZMAError as error:
        raise DamagedFileError("the alpha channel is not LZMA2") from error
    if len(differences) != height * width:
        raise DamagedFileError(
            f"the alpha channel has {len(differences):,} samples; expected {height * width:,}"
        )
    return np.frombuffer(differences, np.uint8).reshape(height, width).cumsum(0, np.uint8)
