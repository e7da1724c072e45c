"""The intervals that `parallel_ans` gives to symbols under logits, in CPU kernels.

A symbol's weight is the integer floor(2^30 exp(logit - largest logit)) + 1, so no order of addition
matters. An alphabet larger than `RADIX` is coded as two digits, which spares rare symbols from
being rounded up to one part in 2^24. `logit_intervals` is the same in tensor operations.
"""

import numpy as np

from bitfold.coding.coders.ans_arithmetic import QUANTILE_MASK, Integer
from bitfold.coding.coders.base import TOTAL_FREQUENCY
from bitfold.coding.coders.parallel_ans_kernels import ArrayStacks, pop_lane
from bitfold.coding.kernels.jit import f32, jit_helper, jit_inline, kernel
from bitfold.coding.kernels.parallel import parallel_for
from bitfold.coding.kernels.primitives import where
from bitfold.coding.kernels.row_reductions import exponentiate_row

RADIX = 512
WEIGHT_SCALE = f32(2.0**30)
_FRACTION_BITS = 38  # A multiplier times a partial sum is below 2^62.


def count_digits(alphabet_size: int) -> int:
    """Return how many intervals code one symbol."""
    return 1 if alphabet_size <= RADIX else 2


@jit_inline
def compute_multiplier(total_weight: Integer, bin_count: int) -> Integer:
    """Return the fixed-point factor that takes weights to frequencies."""
    return ((TOTAL_FREQUENCY - bin_count) << _FRACTION_BITS) // total_weight


@jit_inline
def compute_boundary(
    weight_below: Integer, multiplier: Integer, index: Integer, bin_count: int
) -> Integer:
    """Return where bin `index` starts, given the sum of the weights before it."""
    return where(
        index == bin_count, TOTAL_FREQUENCY, (weight_below * multiplier >> _FRACTION_BITS) + index
    )


class LogitCoder:
    """Holds the weights of one step of `lane_count` lanes."""

    def __init__(self, lane_count: int, alphabet_size: int) -> None:
        row_count = -(-alphabet_size // RADIX)
        column_count = min(alphabet_size, RADIX)
        self._exponentials = np.empty((lane_count, alphabet_size), f32)
        self._weights = np.zeros((lane_count, row_count, column_count), np.int32)
        self._row_sums = np.empty((lane_count, row_count), np.int64)
        self._is_valid = np.empty(lane_count, bool)

    def set_logits(self, logits: np.ndarray, lane_count: int) -> bool:
        """Weigh the first `lane_count` rows of C-ordered float32 `logits`, which may be padded.

        Returns:
            False if a row holds NaN or +inf, or has no finite value.
        """
        arrays = logits, self._exponentials, self._weights, self._row_sums, self._is_valid
        parallel_for(
            _compute_weights, lane_count, lane_count * self._exponentials.shape[1], *arrays
        )
        return bool(self._is_valid[:lane_count].all())

    def find_intervals(self, symbols: np.ndarray, starts: np.ndarray, widths: np.ndarray) -> None:
        """Fill int32 `starts` and `widths` (digits, lanes) for the first lanes' int64 `symbols`."""
        _find_intervals(self._weights, self._row_sums, symbols, starts, widths)

    def pop_symbols(self, stacks: ArrayStacks, symbols: np.ndarray) -> None:
        """Fill int64 `symbols` from the first lanes. Damaged stacks too give valid symbols."""
        _pop_symbols(self._weights, self._row_sums, *stacks, self._exponentials.shape[1], symbols)


@kernel
def _compute_weights(
    logits: np.ndarray,
    exponentials: np.ndarray,
    weights: np.ndarray,
    row_sums: np.ndarray,
    is_valid: np.ndarray,
    start: int,
    stop: int,
) -> None:
    for lane in range(start, stop):
        source, values = logits[lane], exponentials[lane]
        for symbol in range(len(values)):
            values[symbol] = source[symbol]
        exponentiate_row(values)
        nan_count = total = 0
        for row in range(weights.shape[1]):
            part, target, row_sum = values[row * RADIX :][:RADIX], weights[lane, row], 0
            for column in range(len(part)):
                is_number = part[column] >= 0
                weight = np.int32((part[column] if is_number else f32(0)) * WEIGHT_SCALE) + 1
                target[column] = weight
                row_sum += int(weight)
                nan_count += not is_number
            row_sums[lane, row] = row_sum
            total += row_sum
        is_valid[lane] = nan_count == 0 and total > np.int64(WEIGHT_SCALE)


@jit_helper
def _sum_weights(weights: np.ndarray) -> int:
    total = 0
    for index in range(len(weights)):
        total += weights[index]
    return total


@jit_helper
def _find_interval(weights: np.ndarray, total: int, index: int) -> tuple[int, int]:
    multiplier, below = compute_multiplier(total, len(weights)), _sum_weights(weights[:index])
    start = compute_boundary(below, multiplier, index, len(weights))
    stop = compute_boundary(below + weights[index], multiplier, index + 1, len(weights))
    return start, stop - start


@jit_helper
def _pop_digit(weights: np.ndarray, total: int, stacks: ArrayStacks, lane: int) -> int:
    multiplier, quantile = compute_multiplier(total, len(weights)), stacks.low[lane] & QUANTILE_MASK
    start = below = 0
    for index in range(len(weights)):
        below += weights[index]
        stop = compute_boundary(below, multiplier, index + 1, len(weights))
        if quantile < stop:
            break
        start = stop
    pop_lane(stacks, lane, start, stop - start)
    return index


@kernel
def _find_intervals(
    weights: np.ndarray,
    row_sums: np.ndarray,
    symbols: np.ndarray,
    starts: np.ndarray,
    widths: np.ndarray,
) -> None:
    for lane in range(len(symbols)):
        row, column, sums = symbols[lane] // RADIX, symbols[lane] % RADIX, row_sums[lane]
        if len(sums) > 1:
            starts[0, lane], widths[0, lane] = _find_interval(sums, _sum_weights(sums), row)
        starts[-1, lane], widths[-1, lane] = _find_interval(weights[lane, row], sums[row], column)


@kernel
def _pop_symbols(
    weights: np.ndarray,
    row_sums: np.ndarray,
    high: np.ndarray,
    low: np.ndarray,
    word_counts: np.ndarray,
    words: np.ndarray,
    alphabet_size: int,
    symbols: np.ndarray,
) -> None:
    stacks = ArrayStacks(high, low, word_counts, words)
    for lane in range(len(symbols)):
        sums = row_sums[lane]
        row = _pop_digit(sums, _sum_weights(sums), stacks, lane) if len(sums) > 1 else 0
        column = _pop_digit(weights[lane, row], sums[row], stacks, lane)
        symbols[lane] = min(row * RADIX + column, alphabet_size - 1)
