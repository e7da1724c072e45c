"""Opens the file that `bitfold.open` writes: locks it, and repairs it before appending."""

import contextlib
import os
import stat
import sys
from pathlib import Path
from typing import BinaryIO, cast

from bitfold.coding.container.block_index import BlockIndex
from bitfold.coding.container.truncation import plan_repair
from bitfold.errors import (
    DamagedFileError,
    FormatError,
    OutputError,
    wrap_read_errors,
    wrap_write_errors,
)
from bitfold.file_io.permissions import AccessLimit, restrict_permissions


def open_output(
    path: Path, action: str, limit: AccessLimit, resources: contextlib.ExitStack
) -> tuple[BinaryIO, int]:
    """Open and lock a file, so that a new member can be written at its position.

    Args:
        path: The file. A device or a pipe is opened, and nothing else is done to it.
        action: "w" to truncate, "x" to create, or "a" to append. Appending first removes the
            incomplete part that a killed writer left, and ends that writer's member.
        limit: The widest access that the file may grant.
        resources: Receives the file and its lock.

    Returns:
        The file, and the uncompressed size in bytes of the data that it already holds.

    Raises:
        OutputError: The file cannot be opened or written, or another writer has it open.
        FormatError: `action` is "a", and the file is foreign or damaged. It is left unchanged.
    """

    def open_descriptor(name: str, flags: int) -> int:
        return os.open(name, flags & ~os.O_TRUNC, 0o666 & limit.creation_mask)

    try:
        file = open(os.fspath(path), f"{action}b", opener=open_descriptor)  # noqa: SIM115
    except OSError as error:
        raise OutputError(f"cannot open {path}: {error.strerror}") from error
    sink = cast(BinaryIO, resources.enter_context(file))
    if not stat.S_ISREG(os.fstat(sink.fileno()).st_mode):
        return sink, 0
    is_locked = _lock_file(path, sink, resources)
    with wrap_write_errors(path):
        size = _prepare_append(path, sink, is_locked) if action == "a" else 0
        restrict_permissions(path.resolve(), limit)
        if action == "w":
            sink.truncate(0)
    return sink, size


def _lock_file(path: Path, sink: BinaryIO, resources: contextlib.ExitStack) -> bool:
    """Lock `sink` until `resources` closes. Return False if the file system has no locks."""
    if sys.platform == "win32":
        return False
    import fcntl

    try:
        fcntl.flock(sink, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise _create_busy_error(path) from None
    except OSError:
        return False
    owner_pid = os.getpid()

    @resources.callback
    def release_lock() -> None:
        # Forked children share the lock, so closing the owner's descriptor would not release it.
        if os.getpid() == owner_pid:
            fcntl.flock(sink, fcntl.LOCK_UN)

    return True


def _prepare_append(path: Path, sink: BinaryIO, is_locked: bool) -> int:
    """Make the file end with a complete member, and return its uncompressed size in bytes."""
    try:
        with contextlib.suppress(DamagedFileError):
            return _read_uncompressed_size(path)
        if _count_write_descriptors(path) > 1:
            raise _create_busy_error(path)
        with wrap_read_errors(path), path.open("rb") as source:
            repair = plan_repair(source)
        if not is_locked:
            raise DamagedFileError(
                "it is truncated, and its file system has no locks to rule out a live writer"
            )
        sink.truncate(repair.intact_bytes)
        sink.write(repair.end_mark)
        sink.flush()
        return _read_uncompressed_size(path)
    except FormatError as error:
        raise type(error)(f"cannot append to {path}: {error}") from error


def _read_uncompressed_size(path: Path) -> int:
    with wrap_read_errors(path), path.open("rb") as source:
        return BlockIndex(source).get_size() if source.peek(1) else 0


def _count_write_descriptors(path: Path) -> int:
    """Count the descriptors that have `path` open for writing, as far as Linux's /proc shows them.

    This finds writers that take no lock, such as a shell redirection or a caller's file object.
    """
    target, count = path.resolve(), 0
    for link in Path("/proc").glob("[0-9]*/fd/*"):
        with contextlib.suppress(OSError):  # The descriptor was closed, or is another user's.
            count += link.readlink() == target and bool(link.lstat().st_mode & stat.S_IWUSR)
    return count


def _create_busy_error(path: Path) -> OutputError:
    return OutputError(f"cannot open {path}: another writer has it open")
