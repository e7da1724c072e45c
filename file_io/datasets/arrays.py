"""Arrays to train on, evaluate or analyze: `.npy` and IDX files, and members of `.npz` archives."""

import contextlib
import fnmatch
import logging
import lzma
import zipfile
import zlib
from pathlib import Path

import numpy as np

from bitfold.errors import InputError, get_first_line, wrap_read_errors
from bitfold.file_io.arrays import (
    HEAD_BYTES,
    has_array_signature,
    is_npy_or_idx_file,
    parse_array,
    read_array,
)
from bitfold.file_io.datasets.files import (
    find_files,
    is_compressed,
    open_decompressed,
    split_array_selector,
)
from bitfold.file_io.paths import PathLike

# zipfile raises RuntimeError for an encrypted member and for an unknown compression method, and
# UnicodeError for a member name that is not UTF-8.
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, UnicodeError)

log = logging.getLogger(__name__)


def is_array_file(path: Path) -> bool:
    """Return whether `path` is a regular `.npy`, IDX or `.npz` file. A pipe is not read."""
    if not path.is_file():
        return False
    if _needs_decompression(path):
        with contextlib.suppress(InputError), open_decompressed(path) as file:
            return has_array_signature(file.read(HEAD_BYTES))
    return _is_npz(path) or is_npy_or_idx_file(path)


def contains_only_arrays(pattern: PathLike) -> bool:
    """Return whether all files of `pattern` are arrays, and log a warning if only some are.

    Raises:
        InputError: As `find_files` does, or if a file is unreadable.
    """
    files = find_files(pattern)
    other_files = [path for path in files if not is_array_file(path)]
    if 0 < len(other_files) < len(files):
        log.warning(
            "%s: reading all files as bytes, since %s is not an array; select arrays with a glob",
            pattern,
            other_files[0],
        )
    return not other_files


def read_arrays(pattern: PathLike, *, allow_floats: bool = False) -> dict[str, np.ndarray]:
    """Read the arrays of all files that `pattern` names.

    Args:
        pattern: A file, a directory or a glob, or `FILE.npz:NAME`.
        allow_floats: Whether floating-point arrays are accepted.

    Returns:
        The arrays in file order, by a label for messages.

    Raises:
        InputError: As `find_files` and `read_file_arrays` do.
    """
    selector = split_array_selector(pattern)[1]
    return {
        label: array
        for path in find_files(pattern)
        for label, array in read_file_arrays(path, selector, allow_floats=allow_floats).items()
    }


def read_file_arrays(
    path: Path, selector: str | None, *, allow_floats: bool = False
) -> dict[str, np.ndarray]:
    """Read the array of a `.npy` or IDX file, or the selected arrays of a `.npz` archive.

    Args:
        path: The file.
        selector: The name of an archive's array, or a glob of names. None selects its only array.
        allow_floats: Whether floating-point arrays are accepted.

    Returns:
        The arrays in stored order, by a label for messages: `PATH`, or `PATH:NAME`.

    Raises:
        InputError: If the file is corrupt, an array has another dtype, `selector` matches no
            array, or `selector` is None and the archive has several.
    """
    if _needs_decompression(path):
        with open_decompressed(path) as file:
            data = file.read()
        return {str(path): _parse_symbols(str(path), data, allow_floats)}
    if not _is_npz(path):
        return {str(path): read_array(path, allow_floats=allow_floats).symbols}
    arrays = {}
    try:
        with wrap_read_errors(path), zipfile.ZipFile(path) as archive:
            for name in _select_arrays(path, archive.namelist(), selector):
                label = f"{path}:{name}"
                arrays[label] = _parse_symbols(label, archive.read(f"{name}.npy"), allow_floats)
    except _ZIP_ERRORS as error:
        raise InputError(
            f"{path}: cannot read the .npz archive: {get_first_line(error)}"
        ) from error
    return arrays


def _parse_symbols(label: str, data: bytes, allow_floats: bool) -> np.ndarray:
    try:
        return parse_array(data, allow_floats=allow_floats).symbols
    except InputError as error:
        raise InputError(f"{label}: {error}") from error


def _needs_decompression(path: Path) -> bool:
    return is_compressed(path) and path.suffix.lower() != ".gz"  # `read_array` detects gzip.


def _is_npz(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


def _select_arrays(path: Path, member_names: list[str], selector: str | None) -> list[str]:
    names = [name.removesuffix(".npy") for name in member_names if name.endswith(".npy")]
    if not names:
        raise InputError(f"{path}: expected a .npz archive of arrays, and found no .npy member")
    if selector is None and len(names) == 1:
        return names
    if selector in names:
        return [selector]
    if selector and (matches := [name for name in names if fnmatch.fnmatchcase(name, selector)]):
        return matches
    listing = ", ".join(names[:8]) + (", ..." if len(names) > 8 else "")
    if selector is not None:
        raise InputError(f"{path} has no array named {selector!r}; expected one of {listing}")
    raise InputError(
        f"{path} contains {len(names)} arrays ({listing}): select one as {path}:{names[0]}, "
        f"or all as '{path}:*'"
    )
