"""Reads and writes the frames of a member, from its header to its end mark.

Each frame has two checksums. The frame checksum covers its bytes, so damage is detected before a
model runs. The content checksum covers the decoded symbols and the previous checksum, so it detects
a wrong result, and a block that is missing, reordered or from another file.
"""

import itertools
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

from bitfold.coding.container.fields import WORD_BYTES, Cursor, pack_sized, pack_varint, pack_word
from bitfold.coding.container.header import Header, pack_header, read_header
from bitfold.errors import DamagedFileError

SYNC_MARKER = b"\xbfblk"  # Starts every frame but the first, for resynchronizing after damage.
END_MARKER = b"\0"
END_MARK_BYTES = len(END_MARKER) + WORD_BYTES
MAX_BLOCK_BYTES = 1 << 30


@dataclass(frozen=True)
class Block:
    """Consecutive rows (bytes, symbols, items or lines of pixels), coded or stored uncompressed."""

    row_count: int
    is_stored: bool
    payload: bytes


@dataclass(frozen=True)
class Frame:
    """A block with its position and checksums. Its frame checksum has been verified."""

    block: Block
    position: int  # In bytes, in the compressed file.
    first_row: int
    previous_checksum: int
    content_checksum: int

    @property
    def end_row(self) -> int:
        """The next frame's first row."""
        return self.first_row + self.block.row_count

    def matches_checksum(self, content_crc: int) -> bool:
        """Return whether `content_crc` is the CRC-32 of the content that was written."""
        return _chain_checksum(self.previous_checksum, content_crc) == self.content_checksum


@dataclass(frozen=True)
class Member:
    """One of the concatenated files in a stream. Read its frames before the next member."""

    header: Header
    frames: Iterator[Frame]


class Writer:
    """Writes one member to `sink`: `header` immediately, then the blocks, then the end mark."""

    def __init__(self, sink: BinaryIO, header: Header) -> None:
        data = pack_header(header)
        sink.write(data)
        self._sink, self._checksum, self._row_count = sink, zlib.crc32(data), 0

    def write_block(self, block: Block, content_crc: int) -> None:
        """Append `block`, whose decoded content has the CRC-32 `content_crc`."""
        content_checksum = _chain_checksum(self._checksum, content_crc)
        link = _pack_link(self._row_count, self._checksum) if self._row_count else b""
        row_field = pack_varint(block.row_count << 1 | block.is_stored)
        frame = b"".join([link, row_field, pack_sized(block.payload), pack_word(content_checksum)])
        self._sink.write(frame)
        self._sink.write(pack_word(zlib.crc32(frame, self._checksum)))
        self._checksum, self._row_count = content_checksum, self._row_count + block.row_count

    def close(self) -> None:
        """Write the end mark. The sink stays open."""
        self._sink.write(END_MARKER + pack_word(zlib.crc32(END_MARKER, self._checksum)))


class Reader(Cursor):
    """Parses members, headers, frames and end marks. Invalid data raises `FormatError`."""

    stored_payload_end = 0  # The declared end offset of the last stored block's payload.

    def read_members(self) -> Iterator[Member]:
        """Yield every member, each after the checksum that covers its header has been verified."""
        while True:
            header, checksum = self.read_header()
            frames = self.read_frames(checksum)
            first_frames = list(itertools.islice(frames, 1))
            yield Member(header, itertools.chain(first_frames, frames))
            for _ in frames:
                pass
            if not self.peek(1):
                return

    def read_frames(self, checksum: int, row_count: int = 0) -> Iterator[Frame]:
        """Yield the frames that follow `row_count` rows and the header or frame with `checksum`."""
        while not self.is_at_end_mark():
            frame = self.read_frame(None if row_count else checksum)
            if (frame.first_row, frame.previous_checksum) != (row_count, checksum):
                raise DamagedFileError(f"the block at byte {frame.position} is out of order")
            row_count, checksum = frame.end_row, frame.content_checksum
            yield frame
        self.read_end_mark(checksum)

    def read_header(self) -> tuple[Header, int]:
        """Return the next header, not yet verified, and the checksum that seeds the first frame."""
        self.part_position, self.crc = self.position, 0
        return read_header(self), self.crc

    def read_frame(self, header_checksum: int | None = None) -> Frame:
        """Read a member's first frame if `header_checksum` is passed, or else a later frame."""
        first_row, previous_checksum, row_count, is_stored, length = self._read_frame_prefix(
            header_checksum
        )
        payload, content_checksum = self.read_exactly(length), self.read_word()
        if self.crc != self.read_word():
            raise self._create_damage_error()
        return Frame(
            Block(row_count, is_stored, payload),
            self.part_position,
            first_row,
            previous_checksum,
            content_checksum,
        )

    def skip_frame(self, header_checksum: int | None = None) -> tuple[int, int]:
        """Seek past a frame. Return its row count and content checksum, both unverified."""
        *_, row_count, _, length = self._read_frame_prefix(header_checksum)
        self.skip(length)
        content_checksum, _ = self.read_word(), self.read_word()
        return row_count, content_checksum

    def is_at_end_mark(self) -> bool:
        """Return whether the next byte starts an end mark, and not a frame."""
        return self.peek(len(END_MARKER)) == END_MARKER

    def read_end_mark(self, checksum: int) -> None:
        """Read the end mark that follows the header or frame with `checksum`."""
        start = self.part_position = self.position
        if self.read_exactly(len(END_MARKER)) != END_MARKER or self.read_word() != zlib.crc32(
            END_MARKER, checksum
        ):
            raise DamagedFileError(f"the file is damaged at or before its end mark, byte {start}")

    def _read_frame_prefix(self, header_checksum: int | None) -> tuple[int, int, int, bool, int]:
        """Return a frame's first row, previous checksum, row count, stored flag and length."""
        self.part_position, first_row = self.position, 0
        if header_checksum is not None:
            self.crc = previous_checksum = header_checksum
        elif self.read_exactly(len(SYNC_MARKER)) == SYNC_MARKER:
            first_row, previous_checksum = self.read_varint(), self.read_word()
            self.crc = zlib.crc32(_pack_link(first_row, previous_checksum), previous_checksum)
        else:
            raise self._create_damage_error()
        row_count, is_stored = divmod(self.read_varint(), 2)
        length = self.read_varint()
        if not row_count or length > MAX_BLOCK_BYTES:
            raise self._create_damage_error()
        if is_stored and length % row_count == 0:
            self.stored_payload_end = self.position + length
        return first_row, previous_checksum, row_count, bool(is_stored), length

    def _create_damage_error(self) -> DamagedFileError:
        return DamagedFileError(f"the block at byte {self.part_position} is damaged")


def _pack_link(first_row: int, previous_checksum: int) -> bytes:
    return SYNC_MARKER + pack_varint(first_row) + pack_word(previous_checksum)


def _chain_checksum(previous_checksum: int, content_crc: int) -> int:
    return zlib.crc32(pack_word(content_crc), previous_checksum)
