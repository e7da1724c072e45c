"""Input data for analysis, as a circular symbol sequence that is read in chunks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from bitfold.errors import InputError
from bitfold.file_io.content import MAX_ALPHABET_SIZE
from bitfold.file_io.datasets.arrays import contains_only_arrays, read_arrays
from bitfold.file_io.datasets.corpus import Corpus, Symbols
from bitfold.file_io.paths import PathLike
from bitfold.theory.checks import Values, as_numpy

CHUNK_SIZE = 1 << 18
BIN_COUNT = 256
MAX_MAGNITUDE = 1e100  # Keeps sums of squares finite in float64.


@dataclass(frozen=True)
class Sample:
    """A symbol sequence to analyze.

    Attributes:
        symbols: A 1-D sequence of integers in [0, `alphabet_size`).
        alphabet_size: The number of possible symbols.
        numbers: The original values of an array, flattened, or None for bytes.
        bin_width: The width of the value range per symbol, or None if values were not binned.
    """

    symbols: Symbols
    alphabet_size: int
    numbers: Symbols | None = None
    bin_width: float | None = None

    @classmethod
    def from_path(cls, path: PathLike) -> "Sample":
        """Read a file, a directory or a glob: as values if every file is an array, else as bytes.

        Raises:
            InputError: If the data is missing, empty or corrupt.
        """
        if not contains_only_arrays(path):
            return cls(Corpus.from_path(path), 256)
        arrays = list(read_arrays(path, allow_floats=True).values())
        array = np.concatenate(arrays, axis=None) if len(arrays) > 1 else arrays[0]
        try:
            return cls.from_data(array)
        except InputError as error:
            raise InputError(f"{path}: {error}") from error

    @classmethod
    def from_data(cls, data: Values) -> "Sample":
        """Build a sample from `data`: bytes, or an array of any shape, flattened in C order.

        An array with too many distinct values is quantized into `BIN_COUNT` bins of equal width.

        Raises:
            InputError: If `data` is empty, is not real-valued, or contains NaN or a magnitude of
                at least `MAX_MAGNITUDE`.
        """
        array = as_numpy(data, "the data")
        if isinstance(data, bytes | bytearray):
            return cls(array, 256)
        if array.dtype.kind not in "biuf":
            raise InputError(f"the data must be real numbers, not {array.dtype}")
        numbers: Symbols = array.ravel() if array.flags.c_contiguous else array.flat
        low, high = float(array.min()), float(array.max())
        if not -MAX_MAGNITUDE < low <= high < MAX_MAGNITUDE:
            raise InputError(f"the data contains NaN or a value beyond ±{MAX_MAGNITUDE:g}")
        # Float values are usually all distinct, so they are used as symbols only if they repeat
        # often.
        max_distinct_count = min(MAX_ALPHABET_SIZE, max(BIN_COUNT, array.size // 16))
        values = _find_distinct_values(
            numbers, max_distinct_count if array.dtype.kind == "f" else MAX_ALPHABET_SIZE
        )
        if values is not None:
            return cls(
                _map_to_symbols(numbers, _build_indexer(values), len(values)), len(values), numbers
            )
        width = (high - low) / BIN_COUNT

        def assign_bins(chunk: np.ndarray) -> np.ndarray:
            return np.minimum((chunk.astype(np.float64) - low) / width, BIN_COUNT - 1)

        return cls(_map_to_symbols(numbers, assign_bins, BIN_COUNT), BIN_COUNT, numbers, width)

    def __len__(self) -> int:
        return len(self.symbols)

    def iter_chunks(self, overlap: int = 0) -> Iterator[np.ndarray]:
        """Yield consecutive chunks, each extended by `overlap` symbols that wrap at the end."""
        head = np.resize(self.symbols[:overlap], overlap)
        for start in range(0, len(self), CHUNK_SIZE):
            stop = min(start + CHUNK_SIZE, len(self)) + overlap
            yield np.concatenate([self.symbols[start:stop], head[: max(0, stop - len(self))]])


def split_into_chunks(numbers: Symbols) -> Iterator[np.ndarray]:
    """Yield consecutive slices of the 1-D `numbers`, each of at most `CHUNK_SIZE` elements."""
    return (numbers[start : start + CHUNK_SIZE] for start in range(0, len(numbers), CHUNK_SIZE))


def _find_distinct_values(numbers: Symbols, max_distinct_count: int) -> np.ndarray | None:
    """Return the sorted distinct values, or None if there are more than `max_distinct_count`."""
    values = numbers[:1]
    for chunk in split_into_chunks(numbers):
        values = np.union1d(values, chunk)
        if len(values) > max_distinct_count:
            return None
    return values


def _build_indexer(values: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that maps elements to their indices in the sorted `values`.

    Numeric types of at most 16 bits use a lookup table, and other types use binary search.
    """
    if values.itemsize > 2 or values.dtype.kind == "b":
        return values.searchsorted
    unsigned_dtype = np.dtype(f"u{values.itemsize}")
    table = values.searchsorted(
        np.arange(256**values.itemsize, dtype=unsigned_dtype).view(values.dtype)
    )
    return lambda chunk: table[chunk.astype(values.dtype, copy=False).view(unsigned_dtype)]


def _map_to_symbols(
    numbers: Symbols, to_symbols: Callable[[np.ndarray], np.ndarray], alphabet_size: int
) -> np.ndarray:
    symbols = np.empty(len(numbers), np.min_scalar_type(alphabet_size - 1))
    for index, chunk in enumerate(split_into_chunks(numbers)):
        symbols[index * CHUNK_SIZE : (index + 1) * CHUNK_SIZE] = to_symbols(chunk)
    return symbols
