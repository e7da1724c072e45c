"""Huffman and Shannon codes, rebuilt for each symbol from its distribution.

The two differ only in their codeword lengths. The codewords are canonical: they are assigned in
increasing order to the symbols, sorted by length and then by value.
"""

from collections.abc import Callable

import numpy as np

from bitfold.coding.kernels.jit import jit_inline, kernel
from bitfold.errors import DamagedFileError

# Frequencies sum to 2^24, and a Huffman tree of depth d has a weight of at least Fibonacci(d + 2).
MAX_CODEWORD_BITS = 34
_INTERLEAVED_TREES = 8  # Built together, since each merge in one tree depends on the previous one.

# Maps frequencies (n, K) to int32 codeword lengths (n, K).
type LengthFunction = Callable[[np.ndarray], np.ndarray]


def compute_huffman_lengths(weights: np.ndarray) -> np.ndarray:
    """Return the int32 codeword lengths (n, K) of an optimal prefix code per row of `weights`.

    `weights` (n, K) holds positive floats or integer frequencies. Among equal weights, a symbol is
    merged before a subtree, and a lower symbol before a higher one.
    """
    if weights.dtype.kind == "f":
        order = weights.argsort(axis=1, kind="stable")
    else:  # The same order, several times faster: these keys have no ties.
        alphabet_size = weights.shape[1]
        shift, dtype = (8, np.uint32) if 1 < alphabet_size <= 256 else (32, np.uint64)
        order = np.left_shift(weights.astype(dtype, order="C"), shift)
        order |= np.arange(alphabet_size, dtype=dtype)
        order.sort(axis=1)
        order &= (1 << shift) - 1
    lengths = np.empty(weights.shape, np.int32)
    node_shape = min(len(weights), _INTERLEAVED_TREES), 2 * weights.shape[1]
    scratch = (
        np.empty(node_shape),
        np.empty(node_shape, np.uint32),
        np.empty((_INTERLEAVED_TREES, 2), np.uint32),
    )
    _compute_leaf_depths(
        np.ascontiguousarray(weights), np.ascontiguousarray(order, np.uint32), *scratch, lengths
    )
    return lengths


def compute_shannon_lengths(weights: np.ndarray) -> np.ndarray:
    """Return ⌈−log₂ p⌉ as int32 (n, K) for positive `weights` (n, K), from the exponent of p."""
    probabilities = weights / weights.sum(axis=1, keepdims=True, dtype=np.float64)
    lengths: np.ndarray = np.subtract(1, np.frexp(probabilities)[1], dtype=np.int32, order="C")
    return lengths


class PrefixEncoder:
    """Writes each symbol's codeword, most significant bit first, and zero-pads the last byte.

    Args:
        compute_lengths: The function that gives the codeword lengths.
    """

    def __init__(self, compute_lengths: LengthFunction) -> None:
        self._compute_lengths = compute_lengths
        self._bits = bytearray()  # One byte per bit.

    def code(self, frequencies: np.ndarray, symbols: np.ndarray) -> None:
        """See `Coder.code`."""
        lengths = self._compute_lengths(frequencies.astype(np.int32, copy=False))
        bits = np.empty(len(lengths) * MAX_CODEWORD_BITS, np.uint8)
        self._bits += bits[: _write_codewords(lengths, symbols.astype(np.int32), bits)].data

    def finish(self) -> bytes:
        """See `Encoder.finish`."""
        return np.packbits(np.frombuffer(self._bits, np.uint8)).tobytes()


class PrefixDecoder:
    """Decodes the `payload` of a `PrefixEncoder` with the same `compute_lengths`."""

    def __init__(self, compute_lengths: LengthFunction, payload: bytes) -> None:
        self._compute_lengths = compute_lengths
        self._bits = np.unpackbits(np.frombuffer(payload, np.uint8))

    def code(self, frequencies: np.ndarray, symbols: np.ndarray) -> None:
        """See `Coder.code`."""
        lengths = self._compute_lengths(frequencies.astype(np.int32, copy=False))
        decoded = np.zeros(len(lengths), np.int32)
        bit_count = _read_codewords(lengths, self._bits, decoded)
        if bit_count < 0:
            raise DamagedFileError("the coded data is truncated, or holds an invalid codeword")
        symbols[:], self._bits = decoded, self._bits[bit_count:]


@kernel
def _compute_leaf_depths(
    weights: np.ndarray,
    order: np.ndarray,
    node_weights: np.ndarray,
    parents: np.ndarray,
    queues: np.ndarray,
    depths: np.ndarray,
) -> None:
    """Run Huffman's algorithm on two ascending queues: the sorted leaves, and the subtrees.

    A row of `node_weights` and of `parents` is one tree: its leaves, a sentinel of infinite weight,
    and its subtrees in order of creation. `parents` holds a node's parent, and later its depth.
    """
    row_count, alphabet_size = weights.shape
    root = 2 * alphabet_size - 1 if alphabet_size > 1 else 0
    for first_row in range(0, row_count, _INTERLEAVED_TREES):
        tree_count = min(_INTERLEAVED_TREES, row_count - first_row)
        for tree in range(tree_count):
            for leaf in range(alphabet_size):
                node_weights[tree, leaf] = weights[first_row + tree, order[first_row + tree, leaf]]
            for node in range(alphabet_size, 2 * alphabet_size):
                node_weights[tree, node] = np.inf
            queues[tree, 0], queues[tree, 1] = 0, alphabet_size + 1
        for parent in range(alphabet_size + 1, root + 1):
            for tree in range(tree_count):
                _merge_nodes(node_weights[tree], parents[tree], queues[tree], parent)
        for tree in range(tree_count):
            depth = parents[tree]
            depth[root] = 0
            for node in range(root - 1, alphabet_size, -1):
                depth[np.uint32(node)] = depth[depth[np.uint32(node)]] + 1
            for leaf in range(alphabet_size):
                depths[first_row + tree, order[first_row + tree, leaf]] = depth[depth[leaf]] + (
                    alphabet_size > 1
                )


@jit_inline
def _merge_nodes(
    node_weights: np.ndarray, parents: np.ndarray, queues: np.ndarray, parent: int
) -> None:
    """Merge the two nodes of lowest weight, without branches that the CPU could mispredict."""
    leaf, subtree, merged = queues[0], queues[1], 0.0
    for _ in range(2):
        parents[leaf] = parents[subtree] = parent  # The unmerged node's entry is overwritten later.
        merged += min(node_weights[leaf], node_weights[subtree])
        is_leaf = node_weights[leaf] <= node_weights[subtree]
        leaf, subtree = np.uint32(leaf + is_leaf), np.uint32(subtree + 1 - is_leaf)
    node_weights[np.uint32(parent)], queues[0], queues[1] = merged, leaf, subtree


@kernel
def _write_codewords(lengths: np.ndarray, symbols: np.ndarray, bits: np.ndarray) -> int:
    """Write the codewords of `symbols` to `bits`, and return the number of bits.

    A codeword is a prefix of the binary fraction Σ 2^−length over the preceding symbols.
    """
    bit_count = 0
    for row in range(len(lengths)):
        symbol, fraction = symbols[row], 0
        length = lengths[row, symbol]
        for other_symbol in range(lengths.shape[1]):
            if lengths[row, other_symbol] < length + (other_symbol < symbol):
                fraction += 1 << (MAX_CODEWORD_BITS - lengths[row, other_symbol])
        for bit_index in range(length):
            bits[bit_count + bit_index] = fraction >> (MAX_CODEWORD_BITS - 1 - bit_index) & 1
        bit_count += length
    return bit_count


@kernel
def _read_codewords(lengths: np.ndarray, bits: np.ndarray, symbols: np.ndarray) -> int:
    """Decode into `symbols`. Return the number of bits consumed, or −1 if `bits` is invalid."""
    bit_count = 0
    for row in range(len(lengths)):
        # The rank of the bits read, among equally long words that have no shorter codeword as a
        # prefix.
        rank = 0
        for length in range(MAX_CODEWORD_BITS + 1):
            codeword_count = 0
            for symbol in range(lengths.shape[1]):
                codeword_count += lengths[row, symbol] == length
            if rank < codeword_count:
                break
            if length == MAX_CODEWORD_BITS or bit_count == len(bits):
                return -1
            rank = 2 * (rank - codeword_count) + bits[bit_count]
            bit_count += 1
        for symbol in range(lengths.shape[1]):
            rank -= lengths[row, symbol] == length
            if rank < 0:
                symbols[row] = symbol
                break
    return bit_count
