"""Distinct names for the restored files of a tree.

A restored name can differ from the original's: it may gain `.lossy` or an extension. If another
entry of the directory has that name, a number is inserted before the extension.
"""

import contextlib
import itertools
import os
import threading
from collections.abc import Callable
from pathlib import Path

from bitfold.coding.container import Header, Reader
from bitfold.commands.jobs import SUFFIX, Job, is_compressed
from bitfold.errors import BitfoldError

_MAX_NAME_BYTES = 255


class UniqueNames:
    """Resolves name collisions. The names depend on the compressed tree alone, so reruns agree.

    Args:
        get_preferred_path: Returns the output path of a job, given its first header.
    """

    def __init__(self, get_preferred_path: Callable[[Job, Header], Path | None]) -> None:
        self._get_preferred_path = get_preferred_path
        self._names: dict[Path, dict[str, str]] = {}  # By directory and compressed file name.
        self._lock = threading.Lock()

    def resolve_path(self, job: Job, header: Header) -> Path | None:
        """Return the output path of `job`, or None for stdout.

        Raises:
            OutputError: `get_preferred_path` rejects the name.
            OSError: The directory of the input cannot be listed.
        """
        path = self._get_preferred_path(job, header)
        if not (job.in_tree and job.source and path) or path == job.target:
            return path
        directory = job.source.parent
        with self._lock:
            if directory not in self._names:
                self._names[directory] = self._assign_names(directory)
        return path.with_name(self._names[directory].get(job.source.name, path.name))

    def _assign_names(self, directory: Path) -> dict[str, str]:
        """Map each compressed file that does not get its original name to a free name."""
        used_names, preferred_names = set(), {}
        for path in sorted(directory.iterdir()):
            if path.is_dir() or path.is_symlink():
                used_names.add(path.name)
            elif is_compressed(path) and path.is_file():
                original_name = path.name.removesuffix(SUFFIX)
                # A changed name never takes that of any original, which may exist beside it.
                used_names.add(original_name)
                if (name := self._read_preferred_name(path, original_name)) != original_name:
                    preferred_names[path.name] = name
        names = {}
        for source_name, name in preferred_names.items():
            candidates = (_insert_number(name, number) for number in itertools.count())
            names[source_name] = next(
                candidate for candidate in candidates if candidate not in used_names
            )
            used_names.add(names[source_name])
        return names

    def _read_preferred_name(self, path: Path, original_name: str) -> str:
        # The job of an unreadable file reports the error.
        with contextlib.suppress(OSError, BitfoldError), path.open("rb") as stream:
            job = Job(path, path.with_name(original_name), in_tree=True)
            if preferred_path := self._get_preferred_path(job, Reader(stream).read_header()[0]):
                return preferred_path.name
        return original_name


def _insert_number(name: str, number: int) -> str:
    """`a.lossy.png` as `a.lossy.2.png`, or without a number for 0, cut to a valid length."""
    stem, extension = Path(name).stem, Path(name).suffix
    ending = (f".{number}" if number else "") + extension
    if stem.endswith(".lossy"):
        stem, ending = stem.removesuffix(".lossy"), ".lossy" + ending
    while stem and len(os.fsencode(stem + ending)) > _MAX_NAME_BYTES:
        stem = stem[:-1]
    return stem + ending
