"""An index of the blocks of a compressed byte stream, built by seeking from frame to frame."""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

from bitfold.coding.container import Frame, Header, Reader
from bitfold.errors import DamagedFileError, FormatError


class ErrorCachingIterator[Item](Iterator[Item]):
    """Iterates over `items`, and repeats their exception, where a generator would just stop."""

    def __init__(self, items: Iterator[Item]) -> None:
        self._items = items
        self._error: BaseException | None = None

    def __next__(self) -> Item:
        if self._error is not None:
            raise self._error
        try:
            return next(self._items)
        except BaseException as error:
            self._error = error
            raise


def validate_byte_stream(header: Header) -> None:
    """Raise `FormatError` unless `header` is that of a stream of bytes."""
    if header.array is not None:
        raise FormatError("the file holds an array, not bytes: use Codec.decompress")


@dataclass(frozen=True)
class BlockLocation:
    """A block's position according to the earlier frames. `BlockIndex.read_frame` verifies it."""

    header: Header
    offset: int  # Of the block's first byte in the restored data, over all members.
    row_count: int
    position: int  # Of its frame in the compressed file.
    first_row: int
    previous_checksum: int


class BlockIndex:
    """Indexes the seekable `stream` on demand, without reading payloads.

    Its methods raise `FormatError` if the file is damaged or holds an array.
    """

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._locations: list[BlockLocation] = []
        self._size = 0  # The decoded size of the indexed blocks, in bytes.
        self._pending_locations = ErrorCachingIterator(self._scan_blocks(stream.tell()))

    def locate_block(self, offset: int) -> BlockLocation | None:
        """Return the block that holds byte `offset` of the restored data, or None past the end."""
        while offset >= self._size:
            if not self._index_next_block():
                return None
        return self._locations[
            bisect.bisect(self._locations, offset, key=lambda location: location.offset) - 1
        ]

    def get_size(self) -> int:
        """Return the length of the restored data, in bytes."""
        while self._index_next_block():
            pass
        return self._size

    def read_frame(self, location: BlockLocation) -> Frame:
        """Read the frame at `location`, which verifies the earlier lengths of its member."""
        reader = Reader.from_position(self._stream, location.position)
        frame = reader.read_frame(None if location.first_row else location.previous_checksum)
        actual = (frame.first_row, frame.previous_checksum, frame.block.row_count)
        if actual != (location.first_row, location.previous_checksum, location.row_count):
            raise DamagedFileError(f"the block at byte {location.position} is out of order")
        return frame

    def _index_next_block(self) -> bool:
        location = next(self._pending_locations, None)
        if location is not None:
            self._locations.append(location)
            self._size += location.row_count
        return location is not None

    def _scan_blocks(self, position: int) -> Iterator[BlockLocation]:
        while True:
            reader = Reader.from_position(self._stream, position)
            header, checksum = reader.read_header()
            validate_byte_stream(header)
            first_row = 0
            while not reader.is_at_end_mark():
                start = reader.position
                row_count, content_checksum = reader.skip_frame(None if first_row else checksum)
                location = BlockLocation(header, self._size, row_count, start, first_row, checksum)
                position, first_row, checksum = (
                    reader.position,
                    first_row + row_count,
                    content_checksum,
                )
                if reader.is_at_end_mark():
                    self.read_frame(location)  # No later frame verifies the last frame's length.
                yield location
                reader = Reader.from_position(self._stream, position)
            reader.read_end_mark(checksum)
            position = reader.position
            if not reader.peek(1):
                return
