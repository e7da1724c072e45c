"""The interface between autoregressive models and entropy coders.

A model iterates over its symbols once, and calls `code` at each step. An encoder reads the symbols
and a decoder writes them, so both directions share one coding loop and cannot diverge.
"""

from typing import Protocol

import numpy as np

from bitfold.coding.kernels.jit import kernel

PRECISION_BITS = 24
TOTAL_FREQUENCY = 1 << PRECISION_BITS


class Coder(Protocol):
    """An encoder or a decoder."""

    def code(self, frequencies: np.ndarray, symbols: np.ndarray) -> None:
        """Encode `symbols`, or decode into them.

        Args:
            frequencies: Integer values (n, K) in any dtype, which are not modified. Each row sums
                to `TOTAL_FREQUENCY`. Each value is at least 1, or at least 2 if K is 2.
            symbols: Shape (n,). An encoder reads it, and a decoder overwrites it.

        Raises:
            DamagedFileError: If a decoder detects that its payload is invalid.
        """


class Encoder(Coder, Protocol):
    """A coder that reads symbols and produces a payload."""

    def finish(self) -> bytes:
        """Return the payload of all symbols that were coded."""


def to_frequencies(weights: np.ndarray) -> np.ndarray:
    """Return int32 frequencies (n, K) proportional to `weights` (n, K), equal on every machine.

    Weights must be finite and non-negative, with a positive one in each row. They are converted to
    integers of at most 2^36 before they are summed, so the order of addition has no effect. The
    most probable symbol receives the rounding remainder.
    """
    dtype = np.float32 if weights.dtype == np.float32 else np.float64
    frequencies, counts = np.empty(weights.shape, np.int32), np.empty(weights.shape[1], np.int64)
    _quantize_weights(np.require(weights, dtype, ["C", "W"]), counts, frequencies)
    return frequencies


@kernel
def _quantize_weights(weights: np.ndarray, counts: np.ndarray, frequencies: np.ndarray) -> None:
    row_count, alphabet_size = weights.shape
    min_frequency = 2 if alphabet_size == 2 else 1
    for row in range(row_count):
        mode, max_weight = 0, np.float64(weights[row, 0])
        for symbol in range(alphabet_size):
            if weights[row, symbol] > max_weight:
                mode, max_weight = symbol, np.float64(weights[row, symbol])
        total, remainder = 0, TOTAL_FREQUENCY
        for symbol in range(alphabet_size):
            counts[symbol] = np.int64(weights[row, symbol] / max_weight * 2.0**36)
            total += counts[symbol]
        scale = (TOTAL_FREQUENCY - min_frequency * alphabet_size) / total
        for symbol in range(alphabet_size):
            frequencies[row, symbol] = np.int32(counts[symbol] * scale) + min_frequency
            remainder -= frequencies[row, symbol]
        frequencies[row, mode] += remainder
