"""The layout of `LaneStreams` in a payload."""

import numpy as np

from bitfold.coding.coders.lane_streams import LaneStreams, get_word_capacity
from bitfold.coding.container.fields import pack_varint
from bitfold.coding.engines.lane_counts import read_count
from bitfold.errors import DamagedFileError

_MAX_FIELD_BITS = 32


def serialize_streams(streams: LaneStreams) -> bytes:
    """Return the bit-packed table of lengths, followed by the streams."""
    minimum = int(streams.byte_counts.min())
    excess = (streams.byte_counts - minimum).astype("<u4")
    field_bits = max(1, int(excess.max()).bit_length())
    bits = np.unpackbits(excess.view(np.uint8).reshape(-1, 4), 1, field_bits, "little")
    table = np.packbits(bits, bitorder="little")
    return b"".join([pack_varint(minimum), pack_varint(field_bits), table.data, streams.data.data])


def parse_streams(payload: bytes, lane_count: int, interval_count: int) -> LaneStreams:
    """Parse what `serialize_streams` wrote. Memory is in proportion to `payload`.

    Args:
        payload: The table and the streams, with nothing after them.
        lane_count: The number of lanes, at least 1.
        interval_count: The largest number of intervals in a lane, which bounds its length.

    Raises:
        DamagedFileError: The lengths do not fit `payload` or `interval_count`, or a stream
            ends in a zero byte.
    """
    max_byte_count = 4 * get_word_capacity(interval_count)
    minimum, payload = read_count(payload, "bytes in the shortest lane", 0, max_byte_count)
    field_bits, payload = read_count(payload, "bits in a lane's length", 1, _MAX_FIELD_BITS)
    table_size = -(-lane_count * field_bits // 8)
    if table_size > len(payload):
        raise DamagedFileError(
            f"the table of lanes has {len(payload):,} bytes; expected {table_size:,}"
        )
    table, data = np.split(np.frombuffer(payload, np.uint8), [table_size])
    bits = np.unpackbits(table, count=lane_count * field_bits, bitorder="little")
    byte_counts = np.full(lane_count, minimum, np.int64)
    for bit_index in range(field_bits):
        byte_counts += bits[bit_index::field_bits].astype(np.int64) << bit_index
    if byte_counts.max() > max_byte_count:
        raise DamagedFileError(
            f"a lane has {byte_counts.max():,} bytes; expected at most {max_byte_count:,}"
        )
    if byte_counts.sum() != len(data):
        raise DamagedFileError(
            f"the lanes have {len(data):,} bytes; expected {byte_counts.sum():,}"
        )
    if not data[byte_counts.cumsum()[byte_counts > 0] - 1].all():
        raise DamagedFileError("a lane's stream ends in a zero byte")
    return LaneStreams(data, byte_counts)
