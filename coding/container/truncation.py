"""Finding the end of the intact data in a file whose writer was killed.

Such a file is a prefix of a valid file. A damaged length field also makes a reader run into the
end of the file, so the incomplete part is discarded only if it holds no sign of complete data.
"""

import contextlib
import io
import itertools
import re
import zlib
from dataclasses import dataclass
from typing import BinaryIO

from bitfold.coding.container import END_MARK_BYTES, END_MARKER, MAGIC, SYNC_MARKER, Reader
from bitfold.coding.container.block_index import validate_byte_stream
from bitfold.coding.container.fields import WORD_BYTES, pack_varint, pack_word
from bitfold.errors import DamagedFileError, FormatError

_PART_START = re.compile(re.escape(SYNC_MARKER) + b"|" + re.escape(MAGIC) + b"[\x01-\x0f]")
# Random bytes match `_PART_START` once in 256 MiB. The limit keeps the time linear in any file.
_MAX_CANDIDATE_COUNT = 16
_CHECKSUM_BYTES = 2 * WORD_BYTES  # A frame ends with its content checksum and its frame checksum.


@dataclass(frozen=True)
class Repair:
    """How to make a file valid: truncate it to `intact_bytes`, and then append `end_mark`."""

    intact_bytes: int
    end_mark: bytes  # Empty if the last member has no complete frame, and is removed.


class _EndOfFileError(DamagedFileError):
    """The file ends within a field."""


class _TailReader(Reader):
    """Distinguishes the end of the file from a failed check."""

    def read_exactly(self, byte_count: int) -> bytes:
        try:
            return super().read_exactly(byte_count)
        except DamagedFileError as error:
            raise _EndOfFileError(str(error)) from error


def plan_repair(stream: BinaryIO) -> Repair:
    """Verify every frame of a file, and find the incomplete part at its end. Nothing is written.

    Args:
        stream: A seekable, non-empty compressed file of bytes.

    Returns:
        The repair, which keeps every complete frame.

    Raises:
        FormatError: The file is foreign, holds an array, or has damage other than truncation.
    """
    reader = _TailReader.from_position(stream, 0)
    while reader.peek(1):
        member_start = part_start = reader.position
        checksum, row_count = None, 0
        try:
            header, checksum = reader.read_header()
            validate_byte_stream(header)
            part_start = reader.position
            for frame in reader.read_frames(checksum):
                part_start, checksum, row_count = (
                    reader.position,
                    frame.content_checksum,
                    frame.end_row,
                )
        except _EndOfFileError as error:
            stream.seek(part_start)
            tail = stream.read()
            if checksum is None:
                is_truncated = not _has_complete_part(tail)
            else:
                is_truncated = _is_truncated_part(tail, checksum, row_count)
            if not is_truncated:
                raise DamagedFileError(
                    f"the part at byte {part_start} is damaged, and not just truncated"
                ) from error
            if checksum is None or not row_count:
                return Repair(member_start, b"")
            return Repair(part_start, _pack_end_mark(checksum))
    return Repair(reader.position, b"")


def _is_truncated_part(tail: bytes, checksum: int, row_count: int) -> bool:
    """Return whether `tail` is a prefix of a frame or end mark that follows `row_count` rows."""
    if tail.startswith(END_MARKER):
        return _pack_end_mark(checksum).startswith(tail)
    link = SYNC_MARKER + pack_varint(row_count) + pack_word(checksum) if row_count else b""
    if not tail.startswith(link):
        return link.startswith(tail)
    reader = _TailReader.from_position(io.BytesIO(tail), len(link))
    try:
        block_rows, is_stored = divmod(reader.read_varint(), 2)
        length_start, payload_bytes = reader.position, reader.read_varint()
    except _EndOfFileError:
        return True
    if is_stored:
        # The two fields confirm each other, and the payload may hold the user's compressed files.
        return payload_bytes == block_rows and not _ends_with_end_mark(tail)
    if payload_bytes >= block_rows or _has_complete_part(tail):
        return False
    # A complete last frame with a damaged length passes its check with the actual length.
    payload = tail[reader.position : -_CHECKSUM_BYTES]
    frame = tail[:length_start] + pack_varint(len(payload)) + tail[reader.position : -WORD_BYTES]
    return pack_word(zlib.crc32(frame, checksum)) != tail[-WORD_BYTES:]


def _has_complete_part(tail: bytes) -> bool:
    """Return whether a valid frame, member or end mark may follow the first byte of `tail`."""
    matches = list(itertools.islice(_PART_START.finditer(tail, 1), _MAX_CANDIDATE_COUNT + 1))
    if len(matches) > _MAX_CANDIDATE_COUNT or _ends_with_end_mark(tail):
        return True
    for match in matches:
        reader = Reader.from_position(io.BytesIO(tail), match.start())
        with contextlib.suppress(FormatError):
            if match[0] == SYNC_MARKER:
                reader.read_frame()
            else:
                next(reader.read_members())
            return True
    return False


def _ends_with_end_mark(tail: bytes) -> bool:
    """Return whether `tail` ends with a frame's checks and the end mark that they imply."""
    suffix = tail[-_CHECKSUM_BYTES - END_MARK_BYTES :]
    content_checksum = int.from_bytes(suffix[:WORD_BYTES], "little")
    return suffix[_CHECKSUM_BYTES:] == _pack_end_mark(content_checksum)


def _pack_end_mark(checksum: int) -> bytes:
    return END_MARKER + pack_word(zlib.crc32(END_MARKER, checksum))
