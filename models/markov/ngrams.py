"""The n-grams of a sequence with their counts, as a trie that is stored level by level.

The sequence is treated as circular. Every symbol then ends one n-gram of each length, and removing
an n-gram's first or last symbol gives another that occurs.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from bitfold.common.validation import validate_integer
from bitfold.errors import ConfigError, ModelError

# The limits of a stored Markov model.
MAX_ORDER = 32
MAX_NGRAMS = 1 << 27
MAX_TOTAL = 1 << 30  # Of a context's counts, so that adapting cannot overflow an int32.
CONCENTRATION_RANGE = (2.0**-10, 2.0**24)

_SORT_BYTES = 1 << 27  # The size of the buffer of n-grams that are not yet counted.
_CHUNK_SYMBOLS = 1 << 15  # The number of symbols packed at once, chosen to fit the CPU cache.


@dataclass(frozen=True)
class Level:
    """The distinct n-grams of one length, in lexical order: each is a context and a symbol."""

    contexts: np.ndarray  # Indices into the level of length n − 1, or 0 for the empty context.
    symbols: np.ndarray
    counts: np.ndarray

    @cached_property
    def totals(self) -> np.ndarray:
        """The sum of the counts in each context."""
        return np.bincount(self.contexts, self.counts).astype(np.int64)

    @cached_property
    def keys(self) -> np.ndarray:
        """A strictly increasing key for each n-gram."""
        return _build_keys(self.contexts, self.symbols)

    def find(self, contexts: np.ndarray, symbols: np.ndarray) -> np.ndarray:
        """Return the index of each n-gram (`contexts[i]`, `symbols[i]`), or −1 if it is absent.

        A context of −1 gives −1.
        """
        query_keys = _build_keys(contexts, symbols)
        if not len(self.keys):
            return np.full(query_keys.shape, -1)
        index = np.minimum(self.keys.searchsorted(query_keys), len(self.keys) - 1)
        return np.where(self.keys[index] == query_keys, index, -1)


def get_max_packed_length(alphabet_size: int) -> int:
    """Return the maximum length of an n-gram over `alphabet_size` symbols that fits in 64 bits.

    Longer n-grams are counted about ten times more slowly.
    """
    return 64 // _get_bits_per_symbol(alphabet_size)


def count_ngrams(chunks: Iterable[np.ndarray], alphabet_size: int, length: int) -> list[Level]:
    """Count the n-grams of a sequence, in memory proportional to the number of distinct n-grams.

    Args:
        chunks: Consecutive 1-D parts of the sequence.
        alphabet_size: The number of distinct symbols.
        length: The maximum n-gram length.

    Returns:
        One level for each length from 1 to `length`.
    """
    packing = _Packing(alphabet_size, length)
    ngrams, counts = packing.pack(np.zeros(length, np.uint16))[:0], np.zeros(0, np.int64)
    pending: list[np.ndarray] = []
    remaining_bytes = _SORT_BYTES
    for segment in _iter_overlapping_segments(chunks, length - 1):
        pending.append(packing.pack(segment))
        remaining_bytes -= pending[-1].nbytes
        if remaining_bytes <= 0:
            (ngrams, counts), remaining_bytes = _merge_counts(ngrams, counts, pending), _SORT_BYTES
    ngrams, counts = _merge_counts(ngrams, counts, pending)
    levels = []
    for _ in range(length):
        contexts, symbols = packing.split(ngrams)
        group_starts = _mark_run_starts(contexts)
        levels.append(Level(np.cumsum(group_starts) - 1, symbols, counts))
        ngrams, counts = contexts[group_starts], levels[-1].totals
    return levels[::-1]


def compute_suffix_links(levels: Sequence[Level]) -> list[np.ndarray]:
    """Return, for each n-gram in `levels`, the index of its suffix in the previous level."""
    links = [np.zeros(len(levels[0].symbols), np.int64)]
    for shorter, level in itertools.pairwise(levels):
        links.append(shorter.find(links[-1][level.contexts], level.symbols))
    return links


def apply_continuation_counts(levels: Sequence[Level], links: Sequence[np.ndarray]) -> list[Level]:
    """Return `levels` with continuation counts in every level but the last.

    An n-gram's continuation count is the number of distinct symbols that precede it. `links` is the
    result of `compute_suffix_links`.
    """
    lower = [
        Level(level.contexts, level.symbols, np.bincount(link, minlength=len(level.symbols)))
        for level, link in zip(levels, links[1:], strict=False)
    ]
    return [*lower, levels[-1]]


def to_arrays(levels: Sequence[Level]) -> dict[str, np.ndarray]:
    """Serialize `levels` as the arrays that a model file stores.

    Returns:
        "symbols" of all levels, "opens" with a set bit for the first n-gram of each context, and
        the "counts" of the last level.
    """
    return {
        "symbols": np.concatenate([level.symbols for level in levels]),
        "opens": np.packbits(
            np.concatenate([_mark_run_starts(level.contexts) for level in levels])
        ),
        "counts": levels[-1].counts,
    }


def validate_sizes(sizes: object) -> None:
    """Raise `ConfigError` unless `sizes` lists n-gram counts within the limits."""
    if not isinstance(sizes, list) or not 1 <= len(sizes) <= MAX_ORDER + 1:
        raise ConfigError(f"sizes must list 1 to {MAX_ORDER + 1} n-gram counts, not {sizes!r:.80}")
    total = sum(validate_integer("each of sizes", size, 0, MAX_NGRAMS) for size in sizes)
    validate_integer("the sum of sizes", total, 0, MAX_NGRAMS)


def from_arrays(
    sizes: Sequence[int], symbols: np.ndarray, group_starts: np.ndarray, counts: np.ndarray
) -> tuple[list[Level], list[np.ndarray]]:
    """Rebuild the levels, with continuation counts, and their suffix links from stored arrays.

    `sizes` has the n-gram count of each level. The other arguments are the result of `to_arrays`.

    Raises:
        ModelError: The arrays do not form a trie, or an n-gram's suffix is missing.
    """
    boundaries, levels = np.cumsum(sizes)[:-1], []
    level_start_flags = np.split(np.unpackbits(group_starts, count=len(symbols)), boundaries)
    for context_count, part, start_flags in zip(
        [1, *sizes], np.split(symbols, boundaries), level_start_flags, strict=False
    ):
        level = Level(np.cumsum(start_flags, dtype=np.int64) - 1, part, counts)
        if len(part) and not (
            start_flags[0]
            and start_flags.sum() == context_count
            and (np.diff(level.keys) > 0).all()
        ):
            raise ModelError("the model is damaged: its n-grams do not form a trie")
        levels.append(level)
    links = compute_suffix_links(levels)
    if any((link < 0).any() for link in links):
        raise ModelError("the model is damaged: an n-gram lacks its suffix")
    return apply_continuation_counts(levels, links), links


class _Packing:
    """N-grams as values that sort in lexical order: uint64 where they fit, or else raw bytes."""

    def __init__(self, alphabet_size: int, length: int) -> None:
        self._bits, self._length = _get_bits_per_symbol(alphabet_size), length
        self._fits = length <= get_max_packed_length(alphabet_size)
        self._digit = np.dtype(">u2" if self._bits > 8 else "u1")

    def pack(self, symbols: np.ndarray) -> np.ndarray:
        if not self._fits:
            return self._as_bytes(sliding_window_view(symbols, self._length))
        windows = sliding_window_view(symbols.astype(np.uint64), self._length)
        ngrams = windows[:, 0].copy()
        for column in windows.T[1:]:
            ngrams <<= self._bits
            ngrams |= column
        return ngrams

    def split(self, ngrams: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the context and the last symbol of each of `ngrams`."""
        if self._fits:
            return ngrams >> self._bits, ngrams.astype(np.uint16) & (1 << self._bits) - 1
        digits = ngrams.view(self._digit).reshape(-1, self._length)
        shifted = np.pad(digits[:, :-1], ((0, 0), (1, 0)))
        return self._as_bytes(shifted), digits[:, -1].astype(np.uint16)

    def _as_bytes(self, digits: np.ndarray) -> np.ndarray:
        rows = np.ascontiguousarray(digits, self._digit)
        return rows.view(f"S{self._length * self._digit.itemsize}")[:, 0]


def _iter_overlapping_segments(chunks: Iterable[np.ndarray], overlap: int) -> Iterator[np.ndarray]:
    """Yield segments of the circular sequence, each sharing `overlap` symbols with the last."""
    prefix = buffered = np.zeros(0, np.uint16)
    for chunk in chunks:
        for offset in range(0, len(chunk), _CHUNK_SYMBOLS):
            segment = chunk[offset : offset + _CHUNK_SYMBOLS].astype(np.uint16)
            prefix = np.concatenate([prefix, segment[: overlap - len(prefix)]])
            buffered = np.concatenate([buffered, segment])
            if len(buffered) > overlap:
                yield buffered
                buffered = buffered[len(buffered) - overlap :]
    if len(prefix):
        yield np.concatenate([buffered, np.resize(prefix, overlap)])


def _merge_counts(
    ngrams: np.ndarray, counts: np.ndarray, pending: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Merge `pending` into the distinct `ngrams` and their `counts`, and clear it."""
    new_ngrams = np.concatenate([ngrams[:0], *pending])
    pending.clear()
    new_ngrams.sort()
    starts = np.flatnonzero(_mark_run_starts(new_ngrams))
    new_ngrams, new_counts = new_ngrams[starts], np.diff(starts, append=len(new_ngrams))
    if not len(ngrams):
        return new_ngrams, new_counts
    ngrams, counts = np.concatenate([ngrams, new_ngrams]), np.concatenate([counts, new_counts])
    order = ngrams.argsort(kind="stable")  # Merges the two sorted runs in one pass.
    ngrams = ngrams[order]
    starts = np.flatnonzero(_mark_run_starts(ngrams))
    return ngrams[starts], np.add.reduceat(counts[order], starts)


def _mark_run_starts(values: np.ndarray) -> np.ndarray:
    group_starts = np.ones(len(values), bool)
    group_starts[1:] = values[1:] != values[:-1]
    return group_starts


def _build_keys(contexts: np.ndarray, symbols: np.ndarray) -> np.ndarray:
    keys: np.ndarray = contexts << 16 | symbols
    return keys


def _get_bits_per_symbol(alphabet_size: int) -> int:
    return max(1, (alphabet_size - 1).bit_length())
