"""Writes outputs as gzip does: atomically, replacing nothing, and as private as the input."""

import contextlib
import filecmp
import io
import os
import shutil
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from bitfold.commands.diagnostics import discard_stdout
from bitfold.errors import OutputError, wrap_write_errors
from bitfold.file_io.directories.entries import (
    ROOT_NAME,
    Entry,
    EntryType,
    apply_attributes,
    matches_entry,
    restrict_to_root,
    write_entries,
)
from bitfold.file_io.paths import create_partial_directory, is_partial, write_atomically
from bitfold.file_io.permissions import (
    PUBLIC,
    AccessLimit,
    FileStatus,
    copy_attributes,
    restrict_permissions,
)

_PRIVATE_MODE = 0o600


class _IdenticalOutputError(Exception):
    """Discards a finished partial file that equals the existing output."""


class OutputWriter:
    """The outputs of one command.

    Args:
        force: Whether existing files are replaced.
        check_model: Raises `OutputError` if a path is a model, which not even `force` replaces.
        flag: The option that an error message suggests for an existing file.
        is_input: Returns whether a path is an input, which not even `force` replaces.
        get_limit: Returns a restriction of the permissions of the output file at a path.
    """

    def __init__(
        self,
        force: bool,
        check_model: Callable[[Path], None] = lambda path: None,
        flag: str = "--force",
        is_input: Callable[[Path], bool] = lambda path: False,
        get_limit: Callable[[Path], AccessLimit] = lambda path: PUBLIC,
    ) -> None:
        self._force, self._flag, self._get_limit = force, flag, get_limit
        self._check_model, self._is_input = check_model, is_input
        self._reserved_paths: set[Path] = set()
        self._unchanged_paths: set[Path] = set()
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def open_file(
        self,
        target: Path | None,
        input_status: FileStatus | None,
        is_explicit: bool = False,
        *,
        limit: AccessLimit = PUBLIC,
        keep_identical: bool = False,
    ) -> Iterator[BinaryIO]:
        """Open an output file, which appears only once it is complete.

        Args:
            target: Its path, or None for stdout.
            input_status: The status of the input, if any, whose permissions and times it gets.
            is_explicit: Whether the user gave `target`. It may then be a device, a pipe, or a
                symbolic link, which is followed.
            limit: A further restriction of its permissions.
            keep_identical: Whether an existing file with the same bytes is kept without an error.
                `is_unchanged` reports that afterwards.

        Raises:
            OutputError: `target` exists, is an input or a model, or cannot be written.
        """
        source = input_status.stat if input_status else None
        if target is None or (is_explicit and _is_stdout(target)):
            with _open_stdout(source) as sink:
                yield sink
            return
        if is_explicit and target.exists() and not (target.is_file() or target.is_dir()):
            with wrap_write_errors(target), target.open("wb") as sink:
                yield sink
            return
        if is_explicit and target.is_symlink() and self._force:
            target = Path(os.path.realpath(target))
        self.reserve_path(target)
        if not (keep_identical and target.is_file()):
            self._validate_target(target, source)
        limit &= self._get_limit(target)
        mode = _PRIVATE_MODE if input_status else 0o666 & limit.creation_mask
        with contextlib.suppress(_IdenticalOutputError), write_atomically(target, mode) as sink:
            yield sink
            sink.flush()
            partial = Path(sink.name)
            if keep_identical and target.is_file() and _has_same_bytes(partial, target):
                self._unchanged_paths.add(target)
                raise _IdenticalOutputError
            if input_status:
                copy_attributes(partial, input_status, limit=limit)
            else:
                restrict_permissions(partial, limit, 0o640)
            self._validate_target(target, source)  # Coding takes long enough for a file to appear.

    def copy_link(self, source: Path, target: Path) -> bool:
        """Copy the symbolic link `source` to `target`, with its times. It is not followed.

        Returns:
            False if `target` is a link with the same content already.

        Raises:
            OutputError: `target` is not a link, is another link and `force` is not set, is an
                input or a model, or cannot be written.
        """
        self.reserve_path(target)
        if target.is_symlink():
            if os.readlink(target) == os.readlink(source):  # noqa: PTH115  # `Path` normalizes it.
                return False
            self._validate_replaceable(target)
        elif target.exists():
            raise OutputError(f"{target} exists, and is not a symbolic link: remove it")
        with wrap_write_errors(target), create_partial_directory(target) as staging:
            shutil.copy2(source, staging / "link", follow_symlinks=False)
            (staging / "link").replace(target)
        return True

    def is_unchanged(self, target: Path | None) -> bool:
        """Return whether `open_file` kept an identical `target`."""
        return target in self._unchanged_paths

    def write_directory(
        self,
        target: Path | None,
        archive: FileStatus | None,
        decode_entries: Callable[[], list[Entry]],
        keep_identical: bool = False,
    ) -> bool:
        """Create the directory `target`, or fill it if it is empty or `force` is set.

        Args:
            target: Its path. None, for stdout, is an error.
            archive: The status of the compressed file, if it is a regular file.
            decode_entries: Returns the entries, each directory before its content.
            keep_identical: Whether a directory that has every entry is kept without an error.

        Returns:
            False if an identical directory was kept.

        Raises:
            OutputError: `target` exists, or cannot be written.
        """
        if target is None:
            raise OutputError("the file holds a directory, which needs a name: pass -o DIRECTORY")
        self.reserve_path(target)
        with wrap_write_errors(target):
            is_merging = target.is_dir() and (self._force or all(map(is_partial, target.iterdir())))
            if os.path.lexists(target) and not is_merging:
                if keep_identical and all(matches_entry(target, e) for e in decode_entries()):
                    return False
                raise self._create_exists_error(target)
            with create_partial_directory(
                target / "staging" if is_merging else target
            ) as partial_root:
                staging, entries = partial_root / "staging", decode_entries()
                if is_merging:
                    entries = restrict_to_root(entries, target.stat().st_mode)
                write_entries(staging, entries)
                for entry in entries:
                    if entry.entry_type != EntryType.DIRECTORY:
                        apply_attributes(staging / entry.name, entry, archive)
                    elif archive or entry.mode is not None:
                        (staging / entry.name).chmod(0o700)  # A read-only one could not move.
                if is_merging:
                    entries = [entry for entry in entries if entry.name != ROOT_NAME]
                    self._merge_entries(staging, target, entries, archive.stat if archive else None)
                else:
                    staging.rename(target)
            for entry in reversed(entries):
                if entry.entry_type == EntryType.DIRECTORY:
                    apply_attributes(target / entry.name, entry, archive)
        return True

    def _merge_entries(
        self, staging: Path, root: Path, entries: list[Entry], source: os.stat_result | None
    ) -> None:
        """Move `entries` from `staging` into `root`, if all of them can be moved."""
        for entry in entries:
            target = root / entry.name
            if entry.entry_type == EntryType.DIRECTORY:
                if target.is_symlink() or (target.exists() and not target.is_dir()):
                    raise OutputError(f"{target} exists, and is not a directory")
            elif not (target.is_symlink() and target.is_dir()):
                self._validate_target(target, source)
        for entry in entries:
            path, target = staging / entry.name, root / entry.name
            # A path that no longer exists has moved with its parent.
            if os.path.lexists(path) and not (
                entry.entry_type == EntryType.DIRECTORY and target.is_dir()
            ):
                path.replace(target)

    def reserve_path(self, target: Path) -> None:
        """Reserve `target` for one input. Raise `OutputError` if another input has reserved it."""
        with self._lock:
            if target.absolute() in self._reserved_paths:
                raise OutputError(f"{target} is already the output of another input")
            self._reserved_paths.add(target.absolute())

    def _validate_target(self, target: Path, source: os.stat_result | None) -> None:
        if not os.path.lexists(target):
            return
        if target.is_dir():
            raise OutputError(f"{target} is a directory")
        if source and target.exists() and os.path.samestat(target.stat(), source):
            raise OutputError(f"{target} is the input itself")
        self._validate_replaceable(target)

    def _validate_replaceable(self, target: Path) -> None:
        if self._is_input(target):
            raise OutputError(f"{target} is an input of this command")
        self._check_model(target)
        if not self._force:
            raise self._create_exists_error(target)

    def _create_exists_error(self, target: Path) -> OutputError:
        return OutputError(f"{target} exists: remove it, or pass {self._flag}")


def _has_same_bytes(first: Path, second: Path) -> bool:
    filecmp.clear_cache()  # Its cache goes by size and time.
    return filecmp.cmp(first, second, shallow=False)


def _get_stdout_status() -> os.stat_result | None:
    try:
        return os.fstat(sys.stdout.fileno())
    except (OSError, ValueError, AttributeError):
        return None


def _is_stdout(target: Path) -> bool:
    """Return whether `target` is a link such as /dev/stdout, which must never be replaced."""
    status = _get_stdout_status()
    is_valid_link = target.is_symlink() and target.exists()
    return bool(status and is_valid_link and os.path.samestat(target.stat(), status))


@contextlib.contextmanager
def _open_stdout(source: os.stat_result | None) -> Iterator[BinaryIO]:
    if sys.stdout is None:
        raise OutputError("cannot write stdout: it is closed")
    if source and (status := _get_stdout_status()) and os.path.samestat(source, status):
        raise OutputError("stdout is the input itself")
    with wrap_write_errors("stdout"):
        sink = sys.stdout.buffer
        if isinstance(sink, io.RawIOBase):  # Under PYTHONUNBUFFERED, where a write may stop short.
            sink = open(sink.fileno(), "wb", closefd=False)  # noqa: SIM115
        try:
            yield sink
            sink.flush()
        except OSError:
            discard_stdout()
            raise
