"""The decoded sizes of LZW and PackBits data. libtiff ignores whatever follows the last row."""

import numpy as np

_CLEAR_CODE, _END_CODE, _FIRST_TABLE_CODE = 256, 257, 258
# The width of each code after a Clear code, and the bit at which it ends.
_CODE_WIDTHS = np.repeat([9, 10, 11, 12], [254, 512, 1024, 3330])
_CODE_ENDS = _CODE_WIDTHS.cumsum()
_MIN_BYTES_PER_CLEAR_CODE = 32  # On average. It bounds the time for a malicious segment.
_PACKBITS_NO_OP = 128


def measure_lzw(segment: bytes) -> int:
    """Return the number of bytes to which the LZW strip or tile `segment` decodes.

    Raises:
        ValueError: A code is invalid, or nonzero bytes follow the EndOfInformation code.
    """
    data, position, size = np.frombuffer(segment + bytes(2), np.uint8), 0, 0
    for _ in range(len(segment) // _MIN_BYTES_PER_CLEAR_CODE + 16):
        count = np.searchsorted(_CODE_ENDS, 8 * len(segment) - position, "right")
        widths, ends = _CODE_WIDTHS[:count], position + _CODE_ENDS[:count]
        starts = ends - widths
        words = sum(data[starts // 8 + index].astype(int) << 16 - 8 * index for index in range(3))
        codes = words >> 24 - starts % 8 - widths & (1 << widths) - 1
        stops = np.flatnonzero((codes == _CLEAR_CODE) | (codes == _END_CODE))
        if not len(stops):
            if count == len(_CODE_ENDS):
                raise ValueError(f"expected an LZW Clear code within {count:,} codes")
            return size + _sum_string_lengths(codes)
        size += _sum_string_lengths(codes[: stops[0]])
        position = int(ends[stops[0]])
        if codes[stops[0]] == _END_CODE:
            if segment[-(-position // 8) :].strip(b"\0"):
                raise ValueError("other data follows the LZW EndOfInformation code")
            return size
    raise ValueError(f"an LZW strip or tile of {len(segment):,} bytes has too many Clear codes")


def measure_packbits(segment: bytes) -> int:
    """Return the number of bytes to which the PackBits strip or tile `segment` decodes."""
    position, size = 0, 0
    while position < len(segment) - 1:
        control = segment[position]
        if control < _PACKBITS_NO_OP:
            position, size = position + control + 2, size + control + 1
        elif control > _PACKBITS_NO_OP:
            position, size = position + 2, size + 257 - control
        else:
            position += 1
    return size


def _sum_string_lengths(codes: np.ndarray) -> int:
    """Table code 258 + i stands for the string of `codes[i]` and one more byte."""
    parents = codes - _FIRST_TABLE_CODE  # Negative for a literal byte.
    if (parents >= np.arange(len(codes))).any():
        raise ValueError("an LZW code is not in the table")
    lengths = np.ones(len(codes), int)
    while len(indices := np.flatnonzero(parents >= 0)):  # Pointer jumping, in at most 13 passes.
        lengths[indices] += lengths[parents[indices]]
        parents[indices] = parents[parents[indices]]
    return int(lengths.sum())
