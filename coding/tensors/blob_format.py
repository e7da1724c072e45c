"""The layout of the bytes that `encode_symbols` returns."""

import io
from dataclasses import dataclass

from bitfold.coding.coders.lane_streams import LaneStreams
from bitfold.coding.container.fields import Cursor, pack_varint, pack_word
from bitfold.coding.engines.parallel.stream_format import parse_streams, serialize_streams
from bitfold.coding.tensors.partitions import LEVEL_COUNT
from bitfold.errors import DamagedFileError, FormatError

VERSION = 1
_HAS_CHECKSUM, _HAS_SHAPE, _VERSION_SHIFT = 1, 2, 2
_MAX_RANK = 64


@dataclass(frozen=True)
class BlobHeader:
    """What precedes the lanes.

    Attributes:
        lane_count: The number of ANS streams.
        checksum: Of the symbols, or None.
        shape: Of the symbols, or None if it is the distribution's.
    """

    lane_count: int
    checksum: int | None
    shape: tuple[int, ...] | None


def write_blob(header: BlobHeader, streams: LaneStreams) -> bytes:
    """Return the bytes of a blob."""
    flags, fields = 0, [pack_varint(header.lane_count)]
    if header.checksum is not None:
        flags |= _HAS_CHECKSUM
        fields.append(pack_word(header.checksum))
    if header.shape is not None:
        flags |= _HAS_SHAPE
        fields += map(pack_varint, (len(header.shape), *header.shape))
    return b"".join(
        [bytes([VERSION << _VERSION_SHIFT | flags]), *fields, serialize_streams(streams)]
    )


def read_header(blob: bytes) -> tuple[BlobHeader, int]:
    """Return the header of `blob`, and its size in bytes.

    Raises:
        FormatError: The version is unknown.
        DamagedFileError: The header is truncated or malformed.
    """
    cursor = Cursor(io.BytesIO(blob))
    (flags,) = cursor.read_exactly(1)
    if flags >> _VERSION_SHIFT != VERSION:
        raise FormatError(
            f"blob has format version {flags >> _VERSION_SHIFT}; expected {VERSION}, which "
            "encode_symbols writes"
        )
    lane_count, shape = cursor.read_varint(), None
    checksum = cursor.read_word() if flags & _HAS_CHECKSUM else None
    if flags & _HAS_SHAPE:
        rank = cursor.read_varint()
        if rank > _MAX_RANK:
            raise DamagedFileError(f"blob has {rank} dimensions; expected at most {_MAX_RANK}")
        shape = tuple(cursor.read_varint() for _ in range(rank))
    return BlobHeader(lane_count, checksum, shape), cursor.position


def read_streams(payload: bytes, lane_count: int, symbol_count: int) -> LaneStreams:
    """Parse the bytes after the header, or raise `DamagedFileError`."""
    if not 1 <= lane_count <= max(symbol_count, 1):
        raise DamagedFileError(
            f"blob has {lane_count:,} lanes; expected 1 to {max(symbol_count, 1):,} for "
            f"{symbol_count:,} symbols"
        )
    return parse_streams(payload, lane_count, LEVEL_COUNT * -(-symbol_count // lane_count))
