"""A Markov model's contexts as linked records in one int32 pool, and the kernels that read them.

A lane's state is its longest known context. A context links to its suffix, and each symbol seen
in it links to the context that follows, so no step searches or hashes.

A record is a header and a list: `capacity` counts, then as many symbols, then as many successors.
A list of over an eighth of the alphabet is dense: it has a slot for every symbol, in order.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from bitfold.coding.coders.digits import get_grid_shape
from bitfold.coding.kernels.jit import jit_helper, jit_inline, kernel
from bitfold.coding.kernels.simd import VECTOR_WIDTH, load, prefetch, splat, store
from bitfold.errors import ModelError
from bitfold.models.markov.ngrams import Level

SUFFIX, LENGTH, TOTAL, START, SIZE, CAPACITY, HEADER = range(7)
ROOT = 0  # The empty context, which is its own suffix.

# Part of the format: an adaptive model stops learning after this many new n-grams in a block.
MAX_LEARNED_NGRAMS = 1 << 22

# A list that grows leaves its old slots behind, and may be dense with a sixteenth of them in use.
_WORDS_PER_NGRAM = HEADER + 3 * (2 + 16)

# Shorter contexts are omitted once their weight is below this, which avoids denormals.
_MIN_BACKOFF_WEIGHT = np.float32(2.0**-32)
_PREFETCH_DISTANCE = 3  # In lanes, between prefetching a header, prefetching its list, and reading.


@dataclass(frozen=True)
class ContextTree:
    """The trained contexts."""

    pool: np.ndarray
    concentrations: np.ndarray  # float32, by the length of the context.
    alphabet_size: int
    adaptive: bool

    @classmethod
    def build(
        cls,
        levels: Sequence[Level],
        links: Sequence[np.ndarray],
        concentrations: np.ndarray,
        alphabet_size: int,
        adaptive: bool,
    ) -> Self:
        """Lay out the trie that `ngrams.from_arrays` has validated.

        Args:
            levels: The n-grams of each length.
            links: Each n-gram's suffix, as an index into the previous level.
            concentrations: The Dirichlet concentration for each context length, float32.
            alphabet_size: The number of symbols.
            adaptive: Whether the counts are updated during coding.

        Raises:
            ModelError: The pool would need more than 2^31 words.
        """
        context_counts = [1] + [len(level.symbols) for level in levels[:-1]]
        sizes = [
            np.bincount(x.contexts, minlength=n)
            for x, n in zip(levels, context_counts, strict=True)
        ]
        capacities = [
            np.where(_is_dense(size, alphabet_size), alphabet_size, size) for size in sizes
        ]
        word_counts = HEADER + 3 * np.concatenate(capacities)
        movable_count = 2 * MAX_LEARNED_NGRAMS + sum(len(level.symbols) for level in levels)
        if word_counts.sum() + adaptive * movable_count * _WORDS_PER_NGRAM >= 1 << 31:
            raise ModelError("the model has too many contexts to load: lower its order")
        pool = np.zeros(word_counts.sum(), np.int32)
        addresses = np.split(np.cumsum(word_counts) - word_counts, np.cumsum(context_counts)[:-1])
        for length, level in enumerate(levels):
            records, size, capacity = addresses[length], sizes[length], capacities[length]
            pool[records + SUFFIX] = addresses[length - 1][links[length - 1]] if length else ROOT
            pool[records + LENGTH], pool[records + START] = length, records + HEADER
            pool[records + TOTAL] = np.bincount(level.contexts, level.counts, len(records))
            pool[records + SIZE], pool[records + CAPACITY] = size, capacity
            stride = capacity[level.contexts]
            rank = np.arange(len(stride)) - (np.cumsum(size) - size)[level.contexts]
            slots = (
                records[level.contexts]
                + HEADER
                + np.where(stride == alphabet_size, level.symbols, rank)
            )
            is_longest = length + 1 == len(levels)
            pool[slots], pool[slots + stride] = level.counts, level.symbols
            pool[slots + 2 * stride] = (
                records[links[length]] if is_longest else addresses[length + 1]
            )
        return cls(pool, concentrations.copy(), alphabet_size, adaptive)


class TreePredictor:
    """A `Predictor` over `tree`. An adaptive one updates a copy of the counts, lane by lane."""

    def __init__(self, tree: ContextTree, lane_count: int) -> None:
        self._tree, self._pool = tree, tree.pool
        self._used_words, self._remaining_ngrams = len(tree.pool), MAX_LEARNED_NGRAMS
        # Each lane's context, and then its suffixes.
        self._chains = np.full((len(tree.concentrations), lane_count), ROOT, np.int32)
        self._uniform = np.zeros(np.prod(get_grid_shape(tree.alphabet_size)), np.float32)
        self._uniform[: tree.alphabet_size] = 1 / tree.alphabet_size
        self._scales = np.empty(len(tree.concentrations), np.float32)

    def predict_weights(self, weights: np.ndarray) -> None:
        tree = self._tree
        _predict_weights(
            self._pool,
            self._chains,
            tree.concentrations,
            tree.alphabet_size,
            self._uniform,
            self._scales,
            weights,
        )

    def advance(self, symbols: np.ndarray) -> None:
        size = self._tree.alphabet_size
        if not self._tree.adaptive or self._remaining_ngrams <= 0:
            _advance_contexts(self._pool, self._chains, size, symbols)
            return
        required_words = self._used_words + self._chains.size * (
            HEADER + 3 * size
        )  # If every list turns dense.
        if required_words > len(
            self._pool
        ):  # True at the first step, so the tree's pool is never written.
            pool = np.zeros(required_words + self._used_words, np.int32)  # Paged in as it is used.
            pool[: self._used_words] = self._pool[: self._used_words]
            self._pool = pool
        self._used_words, learned_count = _update_counts(
            self._pool, self._used_words, self._chains, size, symbols
        )
        self._remaining_ngrams -= learned_count


@jit_inline
def _is_dense(size: Any, alphabet_size: int) -> Any:
    """Return whether a list of `size` symbols has a slot for every symbol."""
    return 8 * size > alphabet_size


@kernel
def _predict_weights(
    pool: np.ndarray,
    chains: np.ndarray,
    concentrations: np.ndarray,
    alphabet_size: int,
    uniform: np.ndarray,
    scales: np.ndarray,
    weights: np.ndarray,
) -> None:
    """Write each lane's mixture of the uniform distribution and its contexts' scaled counts."""
    lane_count, width = len(weights), len(uniform)
    flat = weights.reshape(-1)
    for link in range(1, len(chains)):  # Across the lanes, so that their cache misses overlap.
        for lane in range(lane_count):
            chains[link, lane] = pool[chains[link - 1, lane] + SUFFIX]
    for lane in range(lane_count):
        for link in range(len(chains)):
            prefetch(pool, chains[link, min(lane + 2 * _PREFETCH_DISTANCE, lane_count - 1)] + START)
            list_start = pool[chains[link, min(lane + _PREFETCH_DISTANCE, lane_count - 1)] + START]
            for line in range(4):
                prefetch(pool, list_start + 16 * line)
        backoff_weight, link_count, max_length = np.float32(1), 0, pool[chains[0, lane] + LENGTH]
        while link_count <= max_length and backoff_weight >= _MIN_BACKOFF_WEIGHT:
            alpha = concentrations[max_length - link_count]
            scales[link_count] = backoff_weight / (
                np.float32(pool[chains[link_count, lane] + TOTAL]) + alpha
            )
            backoff_weight, link_count = scales[link_count] * alpha, link_count + 1
        for offset in range(0, width, VECTOR_WIDTH):
            store(flat, lane * width + offset, load(uniform, offset) * backoff_weight)
        for link in range(link_count - 1, -1, -1):
            _add_counts(pool, chains[link, lane], scales[link], alphabet_size, flat, lane * width)


@jit_inline
def _add_counts(
    pool: np.ndarray, context: int, scale: float, alphabet_size: int, flat: np.ndarray, row: int
) -> None:
    start, capacity = pool[context + START], pool[context + CAPACITY]
    if capacity == alphabet_size:
        vector_end, vector = alphabet_size - alphabet_size % VECTOR_WIDTH, splat(scale)
        for offset in range(0, vector_end, VECTOR_WIDTH):
            store(
                flat, row + offset, load(flat, row + offset) + load(pool, start + offset) * vector
            )
        for offset in range(vector_end, alphabet_size):
            flat[row + offset] += np.float32(pool[start + offset]) * scale
    else:
        counts, symbols, weights = pool[start:], pool[start + capacity :], flat[row:]
        for slot in range(pool[context + SIZE]):
            weights[np.uint32(symbols[slot])] += np.float32(counts[slot]) * scale


@jit_inline
def _find_slot(pool: np.ndarray, context: int, symbol: int, alphabet_size: int) -> int:
    """Return the pool index of the count of `symbol`, or 0 if `context` has not seen it."""
    start, capacity = pool[context + START], pool[context + CAPACITY]
    if capacity == alphabet_size:
        return start + symbol if pool[start + symbol] else 0
    for slot in range(start, start + pool[context + SIZE]):
        if pool[np.uint32(slot + capacity)] == symbol:
            return slot
    return 0


@jit_inline
def _search_contexts(
    pool: np.ndarray, chains: np.ndarray, lane: int, symbol: int, alphabet_size: int
) -> tuple[int, int, int]:
    """Return the number of contexts that lack `symbol`, its slot in the next, and its successor."""
    link_count = pool[chains[0, lane] + LENGTH] + 1
    for link in range(link_count):
        context = chains[link, lane]
        slot = _find_slot(pool, context, symbol, alphabet_size)
        if slot:
            return link, slot, pool[slot + 2 * pool[context + CAPACITY]]
    return link_count, 0, ROOT


@kernel
def _advance_contexts(
    pool: np.ndarray, chains: np.ndarray, alphabet_size: int, symbols: np.ndarray
) -> None:
    for lane in range(len(symbols)):
        successor = _search_contexts(pool, chains, lane, symbols[lane], alphabet_size)[2]
        prefetch(pool, successor)
        chains[0, lane] = successor


@kernel
def _update_counts(
    pool: np.ndarray, used_words: int, chains: np.ndarray, alphabet_size: int, symbols: np.ndarray
) -> tuple[int, int]:
    """Count each symbol in the contexts that lacked it, and in the longest one that did not.

    Returns the number of pool words in use, and the number of new n-grams.
    """
    order, learned_count = len(chains) - 1, 0
    for lane in range(len(symbols)):
        miss_count, slot, successor = _search_contexts(
            pool, chains, lane, symbols[lane], alphabet_size
        )
        learned_count += miss_count
        if slot:
            pool[slot] += 1
            pool[chains[miss_count, lane] + TOTAL] += 1
        for link in range(miss_count - 1, -1, -1):
            context = chains[link, lane]
            if pool[context + LENGTH] < order:
                pool[used_words + SUFFIX], pool[used_words + LENGTH] = (
                    successor,
                    pool[context + LENGTH] + 1,
                )
                successor, used_words = used_words, used_words + HEADER
            used_words = _insert_symbol(
                pool, used_words, context, symbols[lane], successor, alphabet_size
            )
        prefetch(pool, successor)
        chains[0, lane] = successor
    return used_words, learned_count


@jit_helper
def _insert_symbol(
    pool: np.ndarray, used_words: int, context: int, symbol: int, successor: int, alphabet_size: int
) -> int:
    """Add a symbol with a count of 1. A full list first moves to the pool's end, and doubles."""
    start, size, capacity = pool[context + START], pool[context + SIZE], pool[context + CAPACITY]
    if size == capacity:
        old_start, start, capacity = start, used_words, max(1, 2 * size)
        capacity = alphabet_size if _is_dense(capacity, alphabet_size) else capacity
        for rank in range(size):
            slot = start + (pool[old_start + size + rank] if capacity == alphabet_size else rank)
            for field in range(3):
                pool[slot + field * capacity] = pool[old_start + field * size + rank]
        pool[context + START], pool[context + CAPACITY], used_words = (
            start,
            capacity,
            used_words + 3 * capacity,
        )
    slot = start + (symbol if capacity == alphabet_size else size)
    pool[slot], pool[slot + capacity], pool[slot + 2 * capacity] = 1, symbol, successor
    pool[context + SIZE] += 1
    pool[context + TOTAL] += 1
    return used_words
