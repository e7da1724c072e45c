"""Files derived from data: they are as private as their inputs, and never replace one."""

import contextlib
import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from bitfold.errors import OutputError, wrap_read_errors
from bitfold.file_io.paths import write_atomically
from bitfold.file_io.permissions import AccessLimit, get_strictest_permissions, restrict_permissions

OWNER_ONLY = AccessLimit(is_public=False)


def compute_access_limit(input_files: Collection[Path], output_directory: Path) -> AccessLimit:
    """Return who may read a file in `output_directory` that is derived from `input_files`.

    A directory above an input counts too, unless it also guards `output_directory`.

    Raises:
        InputError: If the status of an input cannot be read.
    """
    parents = {path.parent for path in input_files}
    parents |= {path.resolve().parent for path in input_files if path.is_symlink()}
    return get_strictest_permissions(input_files) & compute_directory_limit(
        parents, output_directory
    )


def compute_directory_limit(parents: Iterable[Path], output_directory: Path) -> AccessLimit:
    """Return who can read `parents` and their ancestors, but for those above `output_directory`.

    Directories that do not exist are ignored.

    Raises:
        InputError: If the status of a directory cannot be read.
    """
    directories = {
        directory for path in map(Path.resolve, parents) for directory in (path, *path.parents)
    }
    output_directory = output_directory.resolve()
    directories -= {output_directory, *output_directory.parents}
    return get_strictest_permissions(path for path in directories if path.exists())


def validate_inputs_preserved(input_files: Iterable[Path], output_files: Iterable[Path]) -> None:
    """Raise `OutputError` if one of `output_files` exists and is an input, under any name."""
    outputs = {get_file_id(path): path for path in output_files if os.path.exists(path)}  # noqa: PTH110
    for path in input_files if outputs else ():
        if output := outputs.get(get_file_id(path)):
            raise OutputError(
                f"the output {output} would replace the input {path}: "
                "choose another run_dir, or data that does not include it"
            )


@contextlib.contextmanager
def write_restricted(path: Path, limit: AccessLimit) -> Iterator[BinaryIO]:
    """`write_atomically`, for a file that is never accessible beyond `limit`."""
    with write_atomically(path, 0o666 & limit.creation_mask) as file:
        apply_access_limit(Path(file.name), limit)
        yield file


def apply_access_limit(path: Path, limit: AccessLimit) -> None:
    """Widen a path created with `limit.creation_mask` as far as `limit` and the umask allow."""
    if limit.is_public:
        return
    umask = os.umask(0o077)  # The only portable way to read it.
    os.umask(umask)
    default_mode = 0o777 | path.stat().st_mode & 0o3000 if path.is_dir() else 0o666
    restrict_permissions(path, limit, default_mode & ~umask)


def get_file_id(path: Path) -> tuple[int, int]:
    """Return the device and inode of `path`, or raise `InputError`. Links are followed."""
    with wrap_read_errors(path):
        status = path.stat()
    return status.st_dev, status.st_ino
