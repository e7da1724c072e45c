"""Codes a symbol as two digits, which is several times faster in a stream coder than one step.

The alphabet is arranged as a grid. The symbol's column is coded first, with the column sums as
weights, and then its row, conditioned on that column. The product is the symbol's probability, and
a rare symbol of a large alphabet is not rounded up to a probability of 2^-24.
"""

import numpy as np

from bitfold.coding.coders.base import TOTAL_FREQUENCY, Coder
from bitfold.coding.kernels.jit import jit_inline, kernel
from bitfold.coding.kernels.simd import VECTOR_WIDTH, load, splat, store
from bitfold.errors import DamagedFileError

_MIN_FREQUENCY = 2  # Added to the frequency of every bin.


def get_grid_shape(alphabet_size: int) -> tuple[int, int]:
    """Return the (rows, columns) of the grid for `alphabet_size`, with 16, 64 or 256 columns."""
    column_count = next((width for width in (16, 64) if alphabet_size <= width * width), 256)
    return -(-alphabet_size // column_count), column_count


def code_digits(coder: Coder, weights: np.ndarray, symbols: np.ndarray, alphabet_size: int) -> None:
    """Encode `symbols`, or decode into them, as two digits each.

    Args:
        coder: An encoder or a decoder.
        weights: float32 (n, rows, columns), positive inside the alphabet and zero in the padding.
        symbols: Unsigned integers (n,).
        alphabet_size: The number of valid symbols.

    Raises:
        DamagedFileError: If a decoded symbol is outside the alphabet.
    """
    row_count, column_count = weights.shape[1:]
    row, column = symbols // column_count, symbols & (column_count - 1)
    coder.code(compute_column_frequencies(weights), column)
    if row_count > 1:
        coder.code(compute_row_frequencies(weights, column), row)
    np.add(row * column_count, column, out=symbols)
    if row_count * column_count > alphabet_size or row_count % VECTOR_WIDTH:
        validate_decoded_symbols(symbols, alphabet_size)


def validate_decoded_symbols(symbols: np.ndarray, alphabet_size: int) -> None:
    """Raise `DamagedFileError` if any of `symbols` is `alphabet_size` or more.

    A corrupted payload can decode to the grid's padding, which must not reach a kernel.
    """
    if (max_symbol := int(np.maximum.reduce(symbols))) >= alphabet_size:
        raise DamagedFileError(
            f"the coded data holds a symbol outside the alphabet: {max_symbol}, "
            f"expected less than {alphabet_size}"
        )


def compute_column_frequencies(weights: np.ndarray) -> np.ndarray:
    """Return the first digit's frequencies (n, columns), for `weights` (n, rows, columns)."""
    frequencies = np.empty((len(weights), weights.shape[2]), np.float32)
    _sum_columns(weights, frequencies)
    return frequencies


def compute_row_frequencies(weights: np.ndarray, column: np.ndarray) -> np.ndarray:
    """Return the second digit's frequencies (n, rows padded to a multiple of 16).

    `weights` has shape (n, rows, columns), and `column` (n,) holds the first digits.
    """
    frequencies = np.zeros(
        (len(weights), -(-weights.shape[1] // VECTOR_WIDTH) * VECTOR_WIDTH), np.float32
    )
    _gather_column(weights, column, frequencies)
    return frequencies


@kernel
def _sum_columns(weights: np.ndarray, bins: np.ndarray) -> None:
    lane_count, row_count, column_count = weights.shape
    for lane in range(lane_count):
        for column in range(0, column_count, VECTOR_WIDTH):
            total = splat(0)
            for row in range(row_count):
                total += load(weights, (lane * row_count + row) * column_count + column)
            store(bins, lane * column_count + column, total)
    _quantize_bins(bins)


@kernel
def _gather_column(weights: np.ndarray, column: np.ndarray, bins: np.ndarray) -> None:
    for lane in range(len(weights)):
        for row in range(weights.shape[1]):
            bins[lane, row] = weights[lane, row, column[lane]]
    _quantize_bins(bins)


@jit_inline
def _quantize_bins(bins: np.ndarray) -> None:
    """Convert each row of weights to frequencies in place. The first bin receives the remainder."""
    lane_count, bin_count = bins.shape
    # A scaled weight has at most bin_count / 16 + 8 relative rounding errors of 2^-24 each, so with
    # this margin the frequencies never sum to more than TOTAL_FREQUENCY.
    distributable = np.float32(
        TOTAL_FREQUENCY - _MIN_FREQUENCY * bin_count - max(32, bin_count // 8)
    )
    for lane in range(lane_count):
        total, allocated = splat(0), splat(0)
        for offset in range(lane * bin_count, (lane + 1) * bin_count, VECTOR_WIDTH):
            total += load(bins, offset)
        scale = distributable / total.sum()
        for offset in range(lane * bin_count, (lane + 1) * bin_count, VECTOR_WIDTH):
            frequencies = (load(bins, offset) * scale).floor() + _MIN_FREQUENCY
            allocated += frequencies
            store(bins, offset, frequencies)
        bins[lane, 0] += np.float32(TOTAL_FREQUENCY) - allocated.sum()
