"""Which existing files a command reads, so that no output replaces one of them."""

import argparse
import contextlib
import os
from pathlib import Path

from bitfold.commands.jobs import is_compressed
from bitfold.commands.options import STANDARD_STREAM
from bitfold.errors import InputError
from bitfold.file_io.derived_files import get_file_id


class InputFiles:
    """The named inputs of one command, the files in its input directories, and `--given`.

    Args:
        arguments: The parsed command line.
        compressing: Whether the command is `compress`.
    """

    def __init__(self, arguments: argparse.Namespace, compressing: bool) -> None:
        self._compressing = compressing
        self._output = _resolve_path(arguments.output) if arguments.output else None
        self._file_ids: set[tuple[int, int]] = set()
        self._directories: set[Path] = set()
        # Without --force, `compress` replaces only its own outputs, which `-u *` also names.
        names = arguments.inputs if arguments.force or not compressing else []
        for name in (*names, arguments.given):
            if not name or name == STANDARD_STREAM:
                continue
            with contextlib.suppress(InputError, OSError, ValueError):
                path = _resolve_path(name)
                if path.is_dir():
                    self._directories.add(path)
                else:
                    self._file_ids.add(get_file_id(path))

    def contains(self, path: Path) -> bool:
        """Return whether the existing `path` is an input, or a link to a named input."""
        with contextlib.suppress(InputError):
            if get_file_id(path) in self._file_ids:
                return True
        path = _resolve_path(path.parent) / path.name
        return any(
            self._is_read(path, directory)
            for directory in path.parents
            if directory in self._directories
        )

    def _is_read(self, path: Path, directory: Path) -> bool:
        output = self._output
        if output and path.is_relative_to(output) and output.is_relative_to(directory):
            # An output inside the input is not read. In place, each command reads one file type.
            return output == directory and is_compressed(path) != self._compressing
        return self._compressing or is_compressed(path)


def _resolve_path(name: str | Path) -> Path:
    return Path(os.path.realpath(os.path.expanduser(name)))  # noqa: PTH111
