"""Finding and opening the files that training, evaluation and analysis read."""

import contextlib
import functools
import glob
import logging
import lzma
import os
import pkgutil
import re
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from bitfold.errors import InputError, wrap_read_errors
from bitfold.file_io.paths import PathLike, expand_user_path

_DECOMPRESSORS = {".gz": "gzip:open", ".bz2": "bz2:open", ".xz": "lzma:open"}
_ARCHIVE_SUFFIXES = (".npz", ".zip", ".7z", ".tgz", ".zst")
_ARRAY_SELECTOR = re.compile(r"(.+\.npz):(.+)", re.IGNORECASE)

log = logging.getLogger(__name__)


def find_files(pattern: PathLike) -> list[Path]:
    """List the files that a path names.

    Symbolic links are followed, and each directory is read once. A directory's dot files are
    skipped. A broken link, a link to an ancestor, an unreadable subdirectory and the subdirectory
    of a training run are skipped with a warning.

    Args:
        pattern: A file, a directory or a glob. `FILE.npz:NAME` names `FILE.npz`.

    Returns:
        The paths, sorted.

    Raises:
        InputError: If `pattern` matches no file.
    """
    path = expand_user_path(split_array_selector(pattern)[0])
    matches = [path] if os.path.exists(path) else _expand_glob(path)  # noqa: PTH110
    files = {match for match in matches if not os.path.isdir(match)}  # noqa: PTH112
    roots = [match for match in matches if match not in files]
    for _, directory_files in _walk_directories(roots, skip_runs=True):
        files.update(directory_files)
    if not files:
        is_directory = os.path.isdir(path)  # noqa: PTH112
        cause = "holds no files" if is_directory else "no such file or directory"
        raise InputError(f"{pattern}: {cause}")
    return sorted(files, key=lambda file: file.parts)


def find_byte_files(pattern: PathLike) -> list[Path]:
    """`find_files`, with a warning for archives, which `open_decompressed` does not extract."""
    files = find_files(pattern)
    if archives := [path for path in files if path.suffix.lower() in _ARCHIVE_SUFFIXES]:
        log.warning(
            "reading the stored bytes of %d archives, not their contents; the first is %s",
            len(archives),
            archives[0],
        )
    return files


def split_array_selector(pattern: PathLike) -> tuple[PathLike, str | None]:
    """Split `FILE.npz:NAME` into the path and `NAME`. Any other pattern has the name None."""
    match = (
        None
        if os.path.lexists(expand_user_path(pattern))
        else _ARRAY_SELECTOR.fullmatch(str(pattern))
    )
    return (match[1], match[2]) if match else (pattern, None)


def is_compressed(path: Path) -> bool:
    """Return whether `open_decompressed` decompresses `path`."""
    return path.suffix.lower() in _DECOMPRESSORS


@contextlib.contextmanager
def open_decompressed(path: Path) -> Iterator[BinaryIO]:
    """Open a file for reading, and decompress it if its suffix is `.gz`, `.bz2` or `.xz`.

    Raises:
        InputError: If the file is unreadable, truncated or corrupt.
    """
    opener = pkgutil.resolve_name(_DECOMPRESSORS.get(path.suffix.lower(), "io:open"))
    try:
        with wrap_read_errors(path), opener(path, "rb") as file:
            yield file
    except (EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"{path}: {error}") from error


def _expand_glob(pattern: Path) -> list[Path]:
    """`glob.glob` with its own `**`, since the standard one follows link cycles without bound."""
    matches = [Path()]
    for part in pattern.parts:
        if part == "**":
            roots = list(filter(os.path.isdir, matches))
            matches = [directory for directory, _ in _walk_directories(roots, skip_runs=False)]
        else:
            matches = [
                parent / name
                for parent in matches
                for name in sorted(glob.glob(part, root_dir=parent))  # noqa: PTH207
            ]
    return matches


def _walk_directories(roots: Sequence[Path], skip_runs: bool) -> Iterator[tuple[Path, list[Path]]]:
    """Yield each directory under `roots` once, with its regular files.

    Links are visited last, so a directory that is also reachable without a link keeps that name.
    """
    pending = deque(sorted(roots, key=Path.is_symlink))
    visited: set[Path] = set()
    while pending:
        directory = pending.popleft()
        if (resolved := directory.resolve()) in visited:
            continue
        visited.add(resolved)
        try:
            with os.scandir(directory) as scan:
                entries = sorted(scan, key=lambda entry: entry.name)
        except OSError as error:
            _warn_skipped(directory.absolute(), str(error.strerror))
            continue
        if skip_runs and _is_run_directory(entries) and directory not in roots:
            _warn_skipped(directory.absolute(), "it is the run_dir of a training run")
            continue
        files = []
        for entry in (entry for entry in entries if not entry.name.startswith(".")):
            path = directory / entry.name
            try:
                if entry.is_symlink():
                    entry.stat()  # Raises for a broken link, for which is_file returns False.
                if entry.is_file():
                    files.append(path)
                elif entry.is_dir(follow_symlinks=False):
                    pending.appendleft(path)
                elif entry.is_dir() and resolved.is_relative_to(path.resolve()):
                    _warn_skipped(path.absolute(), "it links to a directory that contains it")
                elif entry.is_dir():
                    pending.append(path)
            except OSError as error:
                _warn_skipped(path.absolute(), f"cannot follow the link: {error.strerror}")
        yield directory, files


def _is_run_directory(entries: Sequence[os.DirEntry[str]]) -> bool:
    names = {entry.name for entry in entries}
    has_events = any(name.startswith("events.out.tfevents.") for name in names)
    return has_events and {"config.yaml", "checkpoints"} <= names


@functools.cache  # A command lists its data several times, and warns once.
def _warn_skipped(path: Path, reason: str) -> None:
    log.warning("skipping %s: %s", path, reason)
