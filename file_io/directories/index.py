"""The `metadata` of the source formats `directory` and `folder`.

docs/internals/formats/directory.md specifies them.
"""

import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from bitfold.errors import DamagedFileError
from bitfold.file_io.content import SourceFormat
from bitfold.file_io.directories.entries import ROOT_NAME, EntryType

DIRECTORY_SOURCE_FORMATS = ("folder", "directory")
_COUNT_BYTES = 4
# The fixed-size fields. They are stored as byte planes, in which similar values deflate well.
_FIELDS = np.dtype([("kind", "u1"), ("mode", "<u2"), ("mtime_delta", "<i8"), ("size", "<u4")])
_INT64 = np.iinfo(np.int64)


class Record(NamedTuple):
    """A stored entry. `data` is a file's content, an image's metadata or a link target."""

    entry_type: EntryType
    name: str
    mode: int | None
    mtime_ns: int | None
    data: bytes


def pack_index(records: Sequence[Record]) -> bytes:
    """Return `directory` metadata for `records`, in which a parent precedes its children."""
    table = np.zeros(len(records), _FIELDS)
    table["kind"] = [record.entry_type for record in records]
    table["mode"] = [record.mode for record in records]
    table["size"] = [len(record.data) for record in records]
    times = [min(max(record.mtime_ns or 0, _INT64.min), _INT64.max) for record in records]
    table["mtime_delta"] = np.diff(np.array([0, *times], np.int64))
    return b"".join(
        [
            len(records).to_bytes(_COUNT_BYTES, "little"),
            table.view(np.uint8).reshape(-1, _FIELDS.itemsize).T.tobytes(),
            *(os.fsencode(record.name) + b"\0" for record in records),
            *(record.data for record in records),
        ]
    )


def unpack_index(source_format: SourceFormat, metadata: bytes) -> list[Record]:
    """Parse `metadata` of the source format `directory` or `folder` into records, root first.

    Raises:
        DamagedFileError: The metadata is malformed, or a name would lead outside the root.
    """
    parsed = (
        _parse_version_1_index(metadata) if source_format == "folder" else _parse_index(metadata)
    )
    root = next(parsed, None)
    if root is None or (root.entry_type, root.name) != (EntryType.DIRECTORY, ROOT_NAME):
        raise _create_index_error("the first entry is not the root")
    records = {ROOT_NAME: root}
    for record in parsed:
        name = record.name
        if any(part in ("", "..") or PurePath(part).name != part for part in name.split("/")):
            raise DamagedFileError(f"the name {name!r} would lead outside the output directory")
        parent = records.get(name.rpartition("/")[0])
        if parent is None or parent.entry_type != EntryType.DIRECTORY:
            raise _create_index_error(f"the parent of {name!r} is not a directory")
        if name in records:
            raise _create_index_error(f"the name {name!r} occurs twice")
        if record.entry_type == EntryType.LINK and (not record.data or b"\0" in record.data):
            raise _create_index_error(f"the link {name!r} has an invalid target")
        records[name] = record
    return list(records.values())


def _parse_index(metadata: bytes) -> Iterator[Record]:
    entry_count = int.from_bytes(metadata[:_COUNT_BYTES], "little")
    name_offset = _COUNT_BYTES + entry_count * _FIELDS.itemsize
    if name_offset + entry_count > len(metadata):
        raise _create_index_error(f"{len(metadata):,} bytes cannot hold {entry_count:,} entries")
    planes = np.frombuffer(metadata[_COUNT_BYTES:name_offset], np.uint8)
    table = planes.reshape(_FIELDS.itemsize, entry_count).T.copy().view(_FIELDS)[:, 0]
    data_start = data_offset = len(metadata) - int(table["size"].sum(dtype=np.uint64))
    if data_start < name_offset or metadata.count(b"\0", name_offset, data_start) != entry_count:
        raise _create_index_error(f"expected {entry_count:,} names before the data")
    for row, mtime_ns in zip(table, np.cumsum(table["mtime_delta"]), strict=True):
        type_code, mode, _, size = row.item()
        entry_type = _parse_entry_type(type_code, tuple(EntryType))
        if mode & ~(0o3777 if entry_type == EntryType.DIRECTORY else 0o777):
            raise _create_index_error(f"the mode {mode:o} is not allowed")
        name_end = metadata.index(b"\0", name_offset)
        name = os.fsdecode(metadata[name_offset:name_end])
        yield Record(
            entry_type, name, mode, int(mtime_ns), metadata[data_offset : data_offset + size]
        )
        name_offset, data_offset = name_end + 1, data_offset + size
    if name_offset != data_start:
        raise _create_index_error("the last name is not terminated")


def _parse_version_1_index(metadata: bytes) -> Iterator[Record]:
    yield Record(EntryType.DIRECTORY, ROOT_NAME, None, None, b"")
    offset = 0
    for index in itertools.count():
        if offset == len(metadata):
            return
        entry_type = _parse_entry_type(
            metadata[offset], (EntryType.IMAGE, EntryType.FILE, EntryType.DIRECTORY)
        )
        name_end = metadata.find(b"\0", offset)
        data_start = name_end + 5
        data_end = data_start + int.from_bytes(metadata[name_end + 1 : data_start], "little")
        if name_end < 0 or data_end > len(metadata):
            raise _create_index_error(f"entry {index:,} is truncated")
        name = os.fsdecode(metadata[offset + 1 : name_end])
        yield Record(entry_type, name, None, None, metadata[data_start:data_end])
        offset = data_end


def _parse_entry_type(code: int, allowed: Sequence[EntryType]) -> EntryType:
    if code not in allowed:
        raise _create_index_error(f"the entry type {code} is unknown")
    return EntryType(code)


def _create_index_error(cause: str) -> DamagedFileError:
    return DamagedFileError(f"the directory index is damaged: {cause}")
