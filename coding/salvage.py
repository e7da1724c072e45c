"""Recovers every intact block of a damaged file, and lists what is lost.

The first pass needs no model: it finds the frames with valid frame checksums. The second pass
decodes them, and keeps those with valid content checksums.

A stored block may contain one of the user's own compressed files, whose checksums are valid too.
The search after damage therefore skips a stored block where it can, and tests whether what it finds
is nested in one.
"""

import itertools
import math
import mmap
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, BinaryIO, cast

import numpy as np

from bitfold.coding.codec import Codec
from bitfold.coding.container import (
    END_MARK_BYTES,
    END_MARKER,
    MAGIC,
    SYNC_MARKER,
    ArrayLayout,
    Frame,
    Header,
    Member,
    Reader,
    pack_header,
)
from bitfold.coding.container.fields import pack_varint
from bitfold.coding.engine import BLOCK_SYMBOLS, Options
from bitfold.coding.model_resolver import ModelResolver
from bitfold.errors import BitfoldError, DamagedFileError, FormatError

_PART_START = re.compile(re.escape(MAGIC) + b"|" + re.escape(SYNC_MARKER))
_MAX_FRAMING_BYTES = 64  # Around a payload, with a stream's header.
# False matches of `_PART_START` could each cause a read of the file. This bounds the total.
_MAX_PASSES = 8
_SMALL_FILE_BYTES = 1 << 24
_MAX_STORED_BYTES = 2 * BLOCK_SYMBOLS  # The longest block of a stream, under `parallel_ans`.


@dataclass
class _RecoveredMember:
    """The intact frames of a member."""

    position: int
    headers: list[Header]  # The verified header, or else the candidates.
    is_verified: bool
    # Arguments for reading each.
    frames: list[tuple[int, int | None]] = field(default_factory=list)
    row_count: int = 0  # Up to the end of the last frame.
    last_block_rows: int = 0  # Of the last frame.
    checksum: int = 0
    has_end_mark: bool = False


class Salvage:
    """Decodes the intact parts of a damaged file.

    Args:
        stream: The compressed file, which must be a regular file.
        resolver: Finds the model of each member.
        **decode_options: Keywords of `Codec.decode_member`.

    Attributes:
        gaps: One message for each loss, appended during decoding.
    """

    def __init__(self, stream: BinaryIO, resolver: ModelResolver, **decode_options: Any) -> None:
        self.gaps: list[str] = []
        self._stream, self._resolver, self._decode_options = stream, resolver, decode_options
        self._members: list[_RecoveredMember] = []
        self._wasted_bytes = 0
        self._stored_payload_end: int | None = None  # Of the damaged block, during a search.

    def decode_members(self) -> Iterator[tuple[Header, Iterator[np.ndarray]]]:
        """Yield each member's header and blocks. An array's shape shrinks to the recovered rows.

        Raises:
            FormatError: The file is empty, or no block could be recovered.
        """
        self._scan_frames()
        recovered = False
        for member in self._members:
            gap_count = len(self.gaps)
            decoded = self._decode_member(member)
            header, first_block = next(
                decoded, (member.headers[0] if member.is_verified else None, None)
            )
            if header is None or (first_block is None and len(self.gaps) > gap_count):
                continue
            recovered = True
            blocks: Any = itertools.chain(
                [] if first_block is None else [first_block], (block for _, block in decoded)
            )
            if header.array is not None:
                blocks = list(blocks)
                if len(self.gaps) > gap_count:
                    header = replace(header, array=_shrink_layout(header.array, blocks))
            yield header, iter(blocks)
        if not recovered:
            raise DamagedFileError("no block is intact, or none was written with this model")

    def _scan_frames(self) -> None:
        if not self._stream.seek(0, 2):
            raise FormatError("not a bitfold file: it is empty")
        with mmap.mmap(self._stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
            position, budget = 0, _MAX_PASSES * max(len(data), _SMALL_FILE_BYTES)
            while position < len(data):
                if self._wasted_bytes > budget:
                    self.gaps.append(f"gave up searching for blocks at byte {position}")
                    return
                position = self._scan_part(data, position)

    def _scan_part(self, data: mmap.mmap, start: int) -> int:
        """Record or skip the part at offset `start`, and return the offset at which to continue."""
        if self._stored_payload_end is not None:
            reader = _create_reader(data, start)
            if _is_nested(reader, len(data), self._stored_payload_end):
                self._wasted_bytes += reader.position - start
                return _find_part_start(data, max(reader.part_position, start + 1))
        reader, self._stored_payload_end = _create_reader(data, start), None
        try:
            return self._read_part(reader, data)
        except FormatError:
            self._wasted_bytes += reader.position - start
        if (next_position := self._locate_next_part(data, start, reader.position)) is not None:
            return next_position
        self._stored_payload_end = reader.stored_payload_end
        return _find_part_start(data, start + 1)

    def _locate_next_part(self, data: mmap.mmap, start: int, error_position: int) -> int | None:
        """Return the offset after a damaged frame, from a full stored block's length or its own.

        The frame begins at `start`, and its damage was detected at `error_position`.
        """
        last = (
            self._members[-1] if self._members else _RecoveredMember(start, [], is_verified=False)
        )
        block_sizes = {last.last_block_rows or BLOCK_SYMBOLS}
        if not last.last_block_rows and (codec := self._named_codec):
            block_sizes = set(map(codec.adapter.get_stream_block_bytes, codec.engine.coders))
        for block_bytes in sorted(block_sizes):
            link = SYNC_MARKER + pack_varint(last.row_count + block_bytes)
            earliest = start + block_bytes
            if (match := data.find(link, earliest, earliest + _MAX_FRAMING_BYTES)) > 0:
                return match
        if (
            error_position > start
            and data[error_position : error_position + len(SYNC_MARKER)] == SYNC_MARKER
        ):
            return error_position
        after_end = error_position + END_MARK_BYTES
        is_at_end = data[
            error_position : error_position + len(END_MARKER)
        ] == END_MARKER and after_end <= len(data)
        if is_at_end and data[after_end : after_end + len(MAGIC)] in (b"", MAGIC):
            return after_end
        return None

    def _read_part(self, reader: Reader, data: mmap.mmap) -> int:
        """Record the part at the position of `reader`, and return its end offset."""
        start, last = reader.position, self._members[-1] if self._members else None
        if reader.peek(len(SYNC_MARKER)) == SYNC_MARKER:
            frame = reader.read_frame()
            if last is None or last.has_end_mark or not _may_follow(frame, last):
                headers = [*(last.headers[:1] if last else []), *self._list_candidate_headers(None)]
                self._members.append(_RecoveredMember(start, headers, is_verified=False))
            self._add_frame(frame, None)
        elif last is None or last.has_end_mark:
            return self._read_member_start(reader, data)
        elif reader.is_at_end_mark():
            reader.read_end_mark(last.checksum)
            last.has_end_mark = True
        else:  # A member that follows a truncated one, or bytes that resemble a member.
            self._begin_member(start, *reader.read_header(), reader)
        return reader.position

    def _read_member_start(self, reader: Reader, data: mmap.mmap) -> int:
        """Read a member's start. A damaged header is replaced by a candidate that verifies."""
        start, header = reader.position, None
        try:
            header, checksum = reader.read_header()
            self._begin_member(start, header, checksum, reader)
            return reader.position
        except FormatError:
            candidates = self._list_candidate_headers(header)
            for candidate in candidates:
                packed = pack_header(candidate)
                candidate_reader = _create_reader(data, start + len(packed))
                try:
                    self._begin_member(start, candidate, zlib.crc32(packed), candidate_reader)
                except FormatError:
                    self._wasted_bytes += max(len(packed), candidate_reader.position - start)
                    continue
                self.gaps.append(f"the header at byte {start} is damaged, and was rebuilt")
                return candidate_reader.position
            self._members.append(
                _RecoveredMember(start, [header, *candidates] if header else candidates, False)
            )
            raise

    def _begin_member(self, start: int, header: Header, checksum: int, reader: Reader) -> None:
        """Record a member's first frame, or its end mark. Either verifies its header."""
        if reader.is_at_end_mark():
            reader.read_end_mark(checksum)
            self._members.append(
                _RecoveredMember(start, [header], is_verified=True, has_end_mark=True)
            )
        else:
            frame = reader.read_frame(checksum)
            self._members.append(_RecoveredMember(start, [header], is_verified=True))
            self._add_frame(frame, checksum)

    def _add_frame(self, frame: Frame, header_checksum: int | None) -> None:
        member = self._members[-1]
        member.frames.append((frame.position, header_checksum))
        member.row_count, member.checksum = frame.end_row, frame.content_checksum
        member.last_block_rows = frame.block.row_count

    def _list_candidate_headers(self, damaged: Header | None) -> list[Header]:
        """Return the headers that the named model could have written."""
        if self._named_codec is None:
            return []
        candidates = [
            self._named_codec.build_header(Options(coder))
            for coder in self._named_codec.engine.coders
        ]
        candidates += [replace(candidate, probe=b"") for candidate in candidates if candidate.probe]
        if damaged is not None:
            model = (
                self._embedded_model
                if damaged.model and not self._named_codec.file.public_name
                else b""
            )
            candidates.insert(
                0, replace(damaged, identity=self._named_codec.file.identity, model=model)
            )
        return candidates

    @cached_property
    def _named_codec(self) -> Codec | None:
        try:
            return self._resolver.get_encoding_codec()
        except BitfoldError:
            return None

    @cached_property
    def _embedded_model(self) -> bytes:
        return self._resolver.get_encoding_codec().file.strip_weights().to_bytes()

    def _decode_member(self, member: _RecoveredMember) -> Iterator[tuple[Header, np.ndarray]]:
        row_count, headers = 0, member.headers
        member_label = f" of the member at byte {member.position}" if len(self._members) > 1 else ""
        for position, header_checksum in member.frames:
            frame = Reader.from_position(self._stream, position).read_frame(header_checksum)
            for header in headers:
                try:
                    single_frame_member = Member(header, iter([frame]))
                    (block,) = self._resolver.resolve_codec(header).decode_member(
                        single_frame_member, **self._decode_options
                    )
                except BitfoldError as error:
                    if member.is_verified and not isinstance(error, DamagedFileError):
                        raise
                    continue
                headers = [header]
                if frame.first_row > row_count:
                    lost_range = f"{row_count} to {frame.first_row - 1}"
                    self.gaps.append(f"lost {_get_unit_name(headers)} {lost_range}{member_label}")
                row_count = frame.end_row
                yield header, block
                break
        if row_count < member.row_count or not member.has_end_mark:
            self.gaps.append(
                f"lost any {_get_unit_name(headers)} from {row_count} to the end{member_label}"
            )


def _may_follow(frame: Frame, member: _RecoveredMember) -> bool:
    if frame.first_row == member.row_count:
        return frame.previous_checksum == member.checksum
    return frame.first_row > member.row_count


def _create_reader(data: mmap.mmap, position: int) -> Reader:
    return Reader.from_position(cast(BinaryIO, data), min(position, len(data)))


def _find_part_start(data: mmap.mmap, start: int) -> int:
    match = _PART_START.search(data, start)
    return match.start() if match else len(data)


def _is_nested(reader: Reader, size: int, stored_payload_end: int) -> bool:
    """Return whether the valid parts from `reader` on are the content of a damaged stored block.

    They are if they end before that block's declared end, or if they are complete members followed
    by foreign bytes. The file's own parts would continue past the block, or to the end of the file.
    """
    start, is_frame = reader.position, reader.peek(len(SYNC_MARKER)) == SYNC_MARKER
    try:
        if is_frame:
            frame = reader.read_frame()
            for _ in reader.read_frames(frame.content_checksum, frame.end_row):
                pass
        for _ in reader.read_members() if reader.peek(1) else ():
            pass
    except FormatError:
        is_followed_by_foreign_bytes = (
            not is_frame and reader.part_position == reader.position < size
        )
        return reader.part_position < stored_payload_end or (
            is_followed_by_foreign_bytes and reader.part_position - start < _MAX_STORED_BYTES
        )
    return False


def _get_unit_name(headers: list[Header]) -> str:
    return "rows" if headers and headers[0].array else "bytes"


def _shrink_layout(layout: ArrayLayout, blocks: list[np.ndarray]) -> ArrayLayout:
    """Return the layout of the recovered rows, without metadata that describes the full array."""
    size, row_size = sum(block.size for block in blocks), math.prod(layout.shape[1:])
    if not row_size or any(block.size % row_size for block in blocks):
        return ArrayLayout(blocks[0].dtype, (size,))
    shape = (size // row_size, *layout.shape[1:])
    if layout.source_format == "image_file":  # Its container fits only the full shape.
        from bitfold.file_io.images.image_file import translate_metadata

        layout = replace(
            layout, source_format="image", metadata=translate_metadata(layout.metadata)
        )
    if layout.source_format == "image":
        return replace(layout, dtype=blocks[0].dtype, shape=shape)
    return ArrayLayout(blocks[0].dtype, shape)
