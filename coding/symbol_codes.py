"""Huffman and Shannon codes for a fixed distribution, of single symbols or blocks of them."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from bitfold.coding.coders.prefix_codes import compute_huffman_lengths, compute_shannon_lengths
from bitfold.errors import InputError
from bitfold.file_io.content import validate_alphabet
from bitfold.theory.checks import Values, as_integer, as_numpy, as_probabilities

MAX_CODEWORDS = 1 << 20


@dataclass(frozen=True)
class SymbolCode:
    """A binary code for blocks of symbols.

    Attributes:
        codewords: A string of 0s and 1s, or None, for each block in lexicographic order.
        block_length: The number of symbols per block, from 1 to 20.

    Raises:
        InputError: An argument is invalid, or the number of codewords is not alphabet_size **
            `block_length`.
    """

    codewords: Sequence[str | None]
    block_length: int = 1

    def __post_init__(self) -> None:
        as_integer("block_length", self.block_length, 1, 20)
        if not self._words:
            raise InputError("codewords must be strings of 0s and 1s, but contains no string")
        for word in self._words:
            if not isinstance(word, str) or word.strip("01"):
                raise InputError(f"codewords must be strings of 0s and 1s, not {word!r}")
        if self.alphabet_size**self.block_length != len(self.codewords):
            raise InputError(
                f"codewords must have alphabet_size ** {self.block_length} entries, one per block,"
                f" not {len(self.codewords)}"
            )

    @property
    def alphabet_size(self) -> int:
        """The number of distinct symbols."""
        return round(math.pow(len(self.codewords), 1 / self.block_length))

    @property
    def kraft_sum(self) -> float:
        """Σ 2^−length over the codewords, which is at most 1 for a uniquely decodable code."""
        return float(_compute_kraft_sum([len(word) for word in self._words]))

    @property
    def is_prefix_free(self) -> bool:
        """Whether no codeword is a prefix of another."""
        return not any(b.startswith(a) for a, b in itertools.pairwise(sorted(self._words)))

    def expected_length(self, p: Values) -> float:
        """Return the expected bits per symbol for independent symbols with probabilities `p`.

        The result is infinite if a possible block has no codeword.

        Raises:
            InputError: `p` is not a distribution over `alphabet_size` symbols.
        """
        blocks = _compute_block_probabilities(p, self.block_length)
        if len(blocks) != len(self.codewords):
            raise InputError(
                f"p must have {self.alphabet_size} entries, one per symbol, not {len(p)}"
            )
        lengths = np.array([np.inf if word is None else len(word) for word in self.codewords])
        return float(blocks[blocks > 0] @ lengths[blocks > 0]) / self.block_length

    def encode(self, symbols: Values) -> str:
        """Return the concatenated codewords of `symbols`, as a string of 0s and 1s.

        Raises:
            InputError: The length is not a multiple of `block_length`, a symbol is outside the
                alphabet, or a block has no codeword.
        """
        if not (len(symbols) if isinstance(symbols, bytes) else np.size(symbols)):
            return ""
        array = as_numpy(symbols, "symbols").reshape(-1)
        validate_alphabet(array, self.alphabet_size)
        if len(array) % self.block_length:
            raise InputError(
                f"the length of symbols must be a multiple of block_length={self.block_length},"
                f" not {len(array)}"
            )
        blocks = array.reshape(-1, self.block_length).astype(np.int64)
        words = [self.codewords[index] for index in (blocks @ self._digit_weights).tolist()]
        if None in words:
            missing_index = words.index(None)
            raise InputError(
                f"{blocks[missing_index].tolist()} at position {missing_index * self.block_length}"
                " has no codeword"
            )
        return "".join(filter(None, words))

    def decode(self, bits: str) -> list[int]:
        """Return the symbols that the string `bits` encodes.

        Raises:
            InputError: The code is not prefix-free, or `bits` is not a sequence of codewords.
        """
        if not isinstance(bits, str):
            raise InputError(f"bits must be a string of 0s and 1s, not a {type(bits).__name__}")
        if not self.is_prefix_free or "" in self._words:
            raise InputError("only a prefix-free code with no empty codeword can be decoded")
        table = {word: index for index, word in enumerate(self.codewords)}
        indices, start, max_length = [], 0, max(map(len, self._words))
        for stop in range(1, len(bits) + 1):
            if bits[start:stop] in table:
                indices.append(table[bits[start:stop]])
                start = stop
            elif stop - start == max_length:
                break
        if start < len(bits):
            raise InputError(f"the bits from position {start} do not start with a codeword")
        blocks = np.array(indices, np.int64)[:, None] // self._digit_weights % self.alphabet_size
        return [int(symbol) for symbol in blocks.flat]

    @property
    def _words(self) -> list[str]:
        return [word for word in self.codewords if word is not None]

    @property
    def _digit_weights(self) -> np.ndarray:
        return self.alphabet_size ** np.arange(self.block_length)[::-1]


def huffman_code(p: Values, block_length: int = 1) -> SymbolCode:
    """Return an optimal prefix code for blocks of `block_length` independent symbols from `p`.

    `p` has shape (alphabet_size,). A block of probability 0 has no codeword.

    Raises:
        InputError: An argument is invalid, or there are more than `MAX_CODEWORDS` blocks.
    """
    blocks = _compute_block_probabilities(p, block_length)
    return _build_canonical_code(
        blocks > 0, compute_huffman_lengths(blocks[None, blocks > 0])[0], block_length
    )


def shannon_code(p: Values, block_length: int = 1) -> SymbolCode:
    """Return the code with lengths ⌈−log₂ p⌉, with the arguments and errors of `huffman_code`."""
    blocks = _compute_block_probabilities(p, block_length)
    lengths = compute_shannon_lengths(blocks[None, blocks > 0])[0]
    # A probability was rounded up to a power of two.
    if _compute_kraft_sum(lengths.tolist()) > 1:
        lengths[blocks[blocks > 0] * 2.0 ** lengths.clip(max=1000) < 1 + 1e-9] += 1
    return _build_canonical_code(blocks > 0, lengths, block_length)


def _compute_block_probabilities(p: Values, block_length: int) -> np.ndarray:
    symbol_probabilities = as_probabilities(p, "p", 1)
    length = as_integer("block_length", block_length, 1, 20)
    if len(symbol_probabilities) ** length > MAX_CODEWORDS:
        raise InputError(
            f"{len(symbol_probabilities)}^{length} blocks are over the limit of {MAX_CODEWORDS:,}"
        )
    return functools.reduce(np.kron, [symbol_probabilities] * length)


def _compute_kraft_sum(lengths: Sequence[int]) -> Fraction:
    max_length = max(lengths)
    return Fraction(sum(1 << max_length - length for length in lengths), 1 << max_length)


def _build_canonical_code(
    is_possible: np.ndarray, lengths: np.ndarray, block_length: int
) -> SymbolCode:
    """Assign codewords as the `huffman` and `shannon` coders do, with a minimum length of 1."""
    codewords: list[str | None] = [None] * len(is_possible)
    value = previous = 0
    pairs = zip(lengths.clip(min=1).tolist(), np.flatnonzero(is_possible).tolist(), strict=True)
    for length, index in sorted(pairs):
        value <<= length - previous
        codewords[index] = f"{value:0{length}b}"
        value, previous = value + 1, length
    return SymbolCode(tuple(codewords), block_length)
