"""The files, subdirectories and symbolic links of a directory: listing them, and writing them."""

import contextlib
import functools
import os
import stat
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from pathlib import Path

from bitfold.errors import InputError, OutputError, wrap_read_errors
from bitfold.file_io.paths import is_partial
from bitfold.file_io.permissions import (
    PUBLIC,
    AccessLimit,
    FileStatus,
    copy_attributes,
    get_access_limit,
    get_mode_for_other_group,
    read_status,
)

ROOT_NAME = ""


class EntryType(IntEnum):
    """The type of an entry. A compressed file stores the value."""

    IMAGE = ord("i")  # Only in an index: a file whose samples are in the stack.
    FILE = ord("f")
    DIRECTORY = ord("d")
    LINK = ord("l")


@dataclass(frozen=True)
class Entry:
    """A file, directory or symbolic link.

    Attributes:
        entry_type: Its type, never `EntryType.IMAGE`.
        name: The path below the root with `/` as the separator, or `ROOT_NAME`.
        mode: The permission bits, or None if the archive has none.
        mtime_ns: The modification time in nanoseconds, or None if the archive has none.
        size: The size of a file on disk in bytes, or 0 for any other entry.
        read_data: Returns a file's content or a link's target.
    """

    entry_type: EntryType
    name: str
    mode: int | None
    mtime_ns: int | None
    size: int = 0
    read_data: Callable[[], bytes] = bytes

    def fill_attributes(self, archive: FileStatus) -> "Entry":
        """Return this entry with the mode and time of `archive`, if it has none of its own."""
        if self.mode is not None:
            return self
        mode = archive.effective_mode & 0o666
        if self.entry_type == EntryType.DIRECTORY:
            mode |= mode >> 2 & 0o111 | 0o700  # Whoever may read the archive may search it.
        return replace(self, mode=mode, mtime_ns=archive.stat.st_mtime_ns)


@dataclass(frozen=True)
class Listing:
    """The result of `scan_directory`."""

    entries: list[Entry]
    limit: AccessLimit  # Who can read all entries.
    has_excluded_file: bool


def scan_directory(root: Path, exclude: os.stat_result | None = None) -> Listing:
    """List `root` and everything below it. No symbolic link below it is followed.

    A mode is reduced where it would grant new access without the file's ACL, or with the group of
    `root` in place of its own.

    Args:
        root: A directory.
        exclude: The status of a file to leave out, such as the output.

    Raises:
        InputError: A directory is unreadable, or holds a device, pipe or socket.
    """
    entries, limit, has_excluded_file = [], PUBLIC, False
    with wrap_read_errors(root):
        group_id, pending = root.stat().st_gid, [(root, ROOT_NAME)]
        while pending:
            path, name = pending.pop()
            if name != ROOT_NAME and path.is_symlink():
                read_target = functools.partial(os.readlink, os.fsencode(path))
                mtime_ns = path.lstat().st_mtime_ns
                entries.append(Entry(EntryType.LINK, name, 0o777, mtime_ns, 0, read_target))
                continue
            status = read_status(path)
            if exclude and os.path.samestat(status.stat, exclude):
                has_excluded_file = True
                continue
            limit &= get_access_limit(status)
            mode, mtime_ns = status.effective_mode, status.stat.st_mtime_ns
            if status.stat.st_gid != group_id:
                mode = get_mode_for_other_group(mode)
            if stat.S_ISDIR(status.stat.st_mode):
                entries.append(Entry(EntryType.DIRECTORY, name, mode, mtime_ns))
                prefix = name and name + "/"
                children = (child for child in path.iterdir() if not is_partial(child))
                pending += [(child, prefix + child.name) for child in children]
            elif stat.S_ISREG(status.stat.st_mode):
                read_file = functools.partial(_read_listed_file, path, status.stat)
                size = status.stat.st_size
                entries.append(Entry(EntryType.FILE, name, mode, mtime_ns, size, read_file))
            else:
                raise InputError(
                    f"{path}: expected a regular file, a directory or a symbolic link, and found "
                    "a device, pipe or socket"
                )
    return Listing(entries, limit, has_excluded_file)


def write_entries(root: Path, entries: Sequence[Entry]) -> None:
    """Create `entries` in the new or empty directory `root`, without their modes and times.

    Args:
        root: The output directory.
        entries: Entries with validated names, each directory before its content.

    Raises:
        OutputError: `root` is not empty.
        OSError: An entry cannot be written.
    """
    root.mkdir(exist_ok=True)
    if any(root.iterdir()):  # An existing link could redirect a name outside `root`.
        raise OutputError(f"cannot write into {root}: it is not empty")
    # Links come last, so that nothing is written through one where file names ignore case.
    for entry in sorted(entries, key=lambda entry: entry.entry_type == EntryType.LINK):
        path = root / entry.name
        if entry.entry_type == EntryType.LINK:
            path.symlink_to(os.fsdecode(entry.read_data()))
        elif entry.entry_type == EntryType.FILE:
            with path.open("xb") as file:
                file.write(entry.read_data())
        elif entry.name != ROOT_NAME:
            path.mkdir()


def restrict_to_root(entries: Sequence[Entry], directory_mode: int) -> list[Entry]:
    """Return `entries` for an existing directory, which keeps its own mode.

    Args:
        entries: The root, then its content.
        directory_mode: The mode of that directory. If it lets the group or others search it and
            the root did not, the entries directly below the root lose their bits for that class.
    """
    if entries[0].mode is None:
        return list(entries)
    denied_bits = (directory_mode & ~entries[0].mode & 0o011) * 7
    return [
        entry
        if entry.mode is None or "/" in entry.name
        else replace(entry, mode=entry.mode & ~denied_bits)
        for entry in entries
    ]


def matches_entry(root: Path, entry: Entry) -> bool:
    """Return whether `root` has `entry` with the same type and data."""
    path = root / entry.name
    if entry.entry_type == EntryType.DIRECTORY:
        return path.is_dir()
    if entry.entry_type == EntryType.LINK:
        return path.is_symlink() and os.readlink(os.fsencode(path)) == entry.read_data()  # noqa: PTH115
    return path.is_file() and path.read_bytes() == entry.read_data()


def apply_attributes(path: Path, entry: Entry, archive: FileStatus | None) -> None:
    """Give `path` the mode and time of `entry`, and the owner and group of `archive` if any."""
    entry = entry.fill_attributes(archive) if archive else entry
    if entry.mode is None or entry.mtime_ns is None:
        return
    if entry.entry_type != EntryType.LINK:
        copy_attributes(path, archive or read_status(path), entry.mode)
    with contextlib.suppress(OSError, NotImplementedError):
        os.utime(path, ns=(entry.mtime_ns, entry.mtime_ns), follow_symlinks=False)


def _read_listed_file(path: Path, listed_status: os.stat_result) -> bytes:
    with wrap_read_errors(path), path.open("rb") as file:
        if not os.path.samestat(os.fstat(file.fileno()), listed_status):
            raise InputError(f"{path}: the file was replaced while its directory was read")
        return file.read()
