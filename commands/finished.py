"""Compares a compressed file with other data by its header and checksums, without a model."""

import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from bitfold.coding.container import Member, Reader
from bitfold.errors import BitfoldError, FormatError
from bitfold.file_io.directories.index import DIRECTORY_SOURCE_FORMATS

_CHUNK_BYTES = 1 << 24


def holds_directory(archive: Path) -> bool:
    """Return whether the first header of the file `archive` is intact and of a directory."""
    try:
        with archive.open("rb") as stream:
            layout = Reader(stream).read_header()[0].array
    except FormatError:
        return False
    return layout is not None and layout.source_format in DIRECTORY_SOURCE_FORMATS


def matches_prefix(members: Iterable[Member], uncompressed: BinaryIO) -> bool:
    """Return whether `members` are byte streams that decode to the next bytes of `uncompressed`.

    If they do, `uncompressed` is left at the end of those bytes.

    Raises:
        FormatError: The compressed file is damaged.
    """
    for member in members:
        if member.header.array is not None:
            return False
        for frame in member.frames:
            checksum, remaining_bytes = 0, frame.block.row_count
            while remaining_bytes and (
                chunk := uncompressed.read(min(remaining_bytes, _CHUNK_BYTES))
            ):
                checksum, remaining_bytes = (
                    zlib.crc32(chunk, checksum),
                    remaining_bytes - len(chunk),
                )
            if remaining_bytes or not frame.matches_checksum(checksum):
                return False
    return True


def decodes_to(
    compressed_path: Path, uncompressed_path: Path, *, allow_prefix: bool = False
) -> bool:
    """Return whether a compressed file is intact and holds the bytes of a regular file.

    Args:
        compressed_path: A compressed file. The result is False if a member holds an array.
        uncompressed_path: The file to compare it with.
        allow_prefix: Whether the uncompressed file may have further bytes at its end.
    """
    if not (compressed_path.is_file() and uncompressed_path.is_file()):
        return False
    try:
        with compressed_path.open("rb") as stream, uncompressed_path.open("rb") as file:
            is_prefix = matches_prefix(Reader(stream).read_members(), file)
            return is_prefix and (allow_prefix or not file.read(1))
    except (OSError, BitfoldError):
        return False
