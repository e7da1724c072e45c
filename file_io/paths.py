"""Expansion of user-supplied paths, atomic writes and file locks."""

import contextlib
import hashlib
import os
import secrets
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from bitfold.errors import InputError, OutputError, wrap_write_errors

type PathLike = str | os.PathLike[str]

_PARTIAL_NAME_FORMAT = ".bitfold-{}.partial"


def expand_user_path(name: PathLike) -> Path:
    """Return `name` as a path, with a leading `~` expanded if that home directory exists.

    Raises:
        InputError: `name` is empty.
    """
    if name == "":  # An unset shell variable gives this. `Path` would treat it as `.`.
        raise InputError("a path is empty: use . for the current directory")
    return Path(os.path.expanduser(name))  # noqa: PTH111


@contextlib.contextmanager
def write_atomically(path: PathLike, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Yield a temporary file, and rename it to `path` once it is complete and synced to disk.

    Args:
        path: The output file. If the block raises an exception, `path` is unchanged.
        mode: The permission bits of the new file, before the umask is applied.

    Raises:
        OutputError: `path` exists and is not a regular file, or cannot be written.
    """
    path = Path(path)
    if os.path.exists(path) and not path.is_file():  # noqa: PTH110
        raise OutputError(f"cannot write {path}: it is a directory, a device or a pipe")
    with (
        wrap_write_errors(path),
        _create_partial(path, lambda name: name.touch(mode, exist_ok=False)) as partial,
    ):
        with partial.open("r+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)


def create_partial_directory(path: Path) -> contextlib.AbstractContextManager[Path]:
    """Return a context that creates a directory of mode 0700 beside `path`, and then removes it."""
    return _create_partial(path, lambda name: name.mkdir(0o700))


def is_partial(path: Path) -> bool:
    """Return whether `path` names a temporary output, of a running or a killed process."""
    return path.match(_PARTIAL_NAME_FORMAT.format("[0-9a-f]" * 12))


@contextlib.contextmanager
def _create_partial(path: Path, create: Callable[[Path], None]) -> Iterator[Path]:
    """Yield a temporary file or directory for `path`, which is locked in use and removed on exit.

    Its name is derived from that of `path`, so a rerun finds and removes a stale one.
    """
    tag = hashlib.sha256(os.fsencode(path.name)).hexdigest()[:12]
    partial = path.with_name(_PARTIAL_NAME_FORMAT.format(tag))
    with contextlib.ExitStack() as exit_stack:
        with contextlib.suppress(OSError):
            if acquire_lock(partial, exit_stack):
                _remove_path(partial)
        try:
            try:
                create(partial)
                acquire_lock(partial, exit_stack)
            # Another process owns it.
            except (FileExistsError, FileNotFoundError, BlockingIOError):
                partial = path.with_name(_PARTIAL_NAME_FORMAT.format(secrets.token_hex(6)))
                create(partial)
            yield partial
        finally:
            _remove_path(partial)


def acquire_lock(path: Path, exit_stack: contextlib.ExitStack) -> bool:
    """Acquire an exclusive lock, without blocking, until `exit_stack` closes or the process exits.

    Args:
        path: An existing file or directory.
        exit_stack: Receives the callback that releases the lock.

    Returns:
        False if the platform or the file system does not support such locks, and otherwise True.

    Raises:
        BlockingIOError: The lock is already held, or `path` was replaced during the call.
        OSError: `path` cannot be opened.
    """
    if sys.platform == "win32":
        return False
    import fcntl

    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    exit_stack.callback(os.close, descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        return False
    if not os.path.samestat(os.fstat(descriptor), path.lstat()):
        raise BlockingIOError
    return True


def _remove_path(path: Path) -> None:
    with contextlib.suppress(OSError):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
