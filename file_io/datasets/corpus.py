"""Many files as one sequence of symbols, read on demand so that it may be larger than memory."""

import bisect
import itertools
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from bitfold.errors import InputError
from bitfold.file_io.datasets.files import find_byte_files, is_compressed, open_decompressed
from bitfold.file_io.paths import PathLike

VALIDATION_FRACTION = 0.05
_MAX_VALIDATION_SYMBOLS = 1 << 20
_MAX_VALIDATION_STRIPES = 8


class Symbols(Protocol):
    """A sequence of symbols that can be sliced like a one-dimensional array."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> np.ndarray: ...


class Corpus:
    """A lazy concatenation of symbol sequences. A slice, of step 1, is a one-dimensional array.

    Args:
        parts: The sequences, in order. Empty ones are dropped.
    """

    def __init__(self, parts: Iterable[Symbols]) -> None:
        self.parts: Sequence[Symbols] = [part for part in parts if len(part)]
        self._starts = [0, *itertools.accumulate(map(len, self.parts))]

    @classmethod
    def from_path(cls, pattern: PathLike) -> "Corpus":
        """Return the bytes of a file, a directory or a glob `pattern`, with one part per file.

        Compressed files are decompressed, as by `open_decompressed`.

        Raises:
            InputError: No file matches, a file is unreadable, or all files are empty.
        """
        corpus = cls(map(_File, find_byte_files(pattern)))
        if not len(corpus):
            raise InputError(f"{pattern}: the data is empty")
        return corpus

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, span: slice, /) -> np.ndarray:
        start, stop, _ = span.indices(len(self))
        chunks = [window[:] for window in self._list_windows(start, stop)]
        return np.concatenate(chunks) if chunks else np.empty(0, np.uint8)

    def split_validation(self) -> tuple["Corpus", "Corpus"]:
        """Return disjoint training and validation corpora that together hold all symbols.

        The validation corpus is `VALIDATION_FRACTION` of the symbols, but at most 2²⁰, taken in up
        to 8 evenly spaced ranges.

        Raises:
            InputError: The corpus has fewer than 2 symbols.
        """
        if len(self) < 2:
            raise InputError(
                f"the training data is too short to split: found {len(self)} symbols, expected "
                "at least 2; set data.val"
            )
        validation_size = max(1, min(int(len(self) * VALIDATION_FRACTION), _MAX_VALIDATION_SYMBOLS))
        stripe_count = max(1, min(_MAX_VALIDATION_STRIPES, validation_size // 1024))
        train: list[Symbols] = []
        val: list[Symbols] = []
        for stripe in range(stripe_count):
            start, stop = (
                len(self) * boundary // stripe_count for boundary in (stripe, stripe + 1)
            )
            train += self._list_windows(start, stop - validation_size // stripe_count)
            val += self._list_windows(stop - validation_size // stripe_count, stop)
        return Corpus(train), Corpus(val)

    def _list_windows(self, start: int, stop: int) -> list["_Window"]:
        windows = []
        for index in range(bisect.bisect_right(self._starts, start) - 1, len(self.parts)):
            part_start, part_end = self._starts[index : index + 2]
            if part_start >= stop:
                break
            span = max(start, part_start) - part_start, min(stop, part_end) - part_start
            windows.append(_Window(self.parts[index], *span))
        return windows


@dataclass(frozen=True)
class _Window:
    source: Symbols
    start: int
    stop: int

    def __len__(self) -> int:
        return max(0, self.stop - self.start)

    def __getitem__(self, span: slice, /) -> np.ndarray:
        start, stop, _ = span.indices(len(self))
        return self.source[self.start + start : self.start + stop]


class _File:
    """The bytes of a file. A compressed file or a pipe is first copied to a seekable file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        if is_compressed(path) or not path.is_file():
            with (
                open_decompressed(path) as source,
                tempfile.NamedTemporaryFile(delete=False) as copy,
            ):
                self._path = Path(copy.name)
                weakref.finalize(self, self._path.unlink, missing_ok=True)
                shutil.copyfileobj(source, copy)
        self._size = self._path.stat().st_size

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, span: slice, /) -> np.ndarray:
        start, stop, _ = span.indices(self._size)
        with open_decompressed(self._path) as file:
            file.seek(start)
            data = file.read(stop - start)
        if len(data) < stop - start:
            raise InputError(f"{self._path} was truncated while it was being read")
        return np.frombuffer(data, np.uint8)
