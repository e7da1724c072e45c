"""CPU kernels between digits and intervals."""

import numpy as np
import torch
from torch import Tensor

from bitfold.coding.coders.base import TOTAL_FREQUENCY
from bitfold.coding.kernels.jit import jit_helper, jit_inline, kernel
from bitfold.coding.kernels.parallel import parallel_for
from bitfold.coding.tensors.arithmetic import clamp
from bitfold.coding.tensors.cdfs import (
    MAX_SYMBOL,
    MIN_SYMBOL,
    Cdf,
    estimate_symbol,
    get_window,
    map_fields,
)
from bitfold.coding.tensors.levels import Intervals, Level
from bitfold.coding.tensors.partitions import (
    DIGIT_BITS,
    Partition,
    compute_boundary,
    compute_interval,
    find_digit,
    get_edge,
    get_partition,
    has_next_digit,
)

CPU = torch.device("cpu")
WORK_PER_DIGIT = 8  # In the units of `parallel_for`.
_NO_ROWS = np.empty(0, np.int64)

# The fields of a `Level` as arrays, and bool (count,) for whether each symbol has another digit.
type LevelArrays = tuple[int, Cdf, np.ndarray, np.ndarray, np.ndarray]


def get_arrays(level: Level) -> LevelArrays:
    """Return views of the tensors of `level` for a kernel, and new flags."""
    rows = _NO_ROWS if level.rows is None else level.rows.numpy()
    cdf, symbols = map_fields(Tensor.numpy, level.cdf), level.symbols.numpy()
    return level.depth, cdf, rows, symbols, np.empty(len(symbols), bool)


def get_unfinished_indices(arrays: LevelArrays) -> Tensor:
    """Return the indices of the symbols that have another digit, after a kernel has run."""
    return torch.from_numpy(np.flatnonzero(arrays[-1]))


def find_intervals(level: Level) -> tuple[Intervals, Tensor]:
    """Return the intervals of `level`, and the indices of the symbols that have another digit."""
    arrays, count = get_arrays(level), len(level.symbols)
    starts, widths = np.empty((2, count), np.int32)
    parallel_for(_find_intervals, count, count * WORK_PER_DIGIT, arrays, starts, widths)
    intervals = Intervals(torch.from_numpy(starts), torch.from_numpy(widths))
    return intervals, get_unfinished_indices(arrays)


@jit_inline
def _get_unit_partition(cdf: Cdf, row: int) -> tuple[Partition, bool]:
    """Return the first partition if its inner bins are single symbols, and whether they are.

    That is the usual case, and branching on it lets the compiler fold the shifts and levels away.
    """
    low, first, last, high = get_window(cdf, row)
    return Partition(low, first, high, 0, last - first + 2), last - first < 1 << DIGIT_BITS


@jit_inline
def _find_interval(arrays: LevelArrays, index: int, depth: int) -> tuple[int, int]:
    _, cdf, rows, symbols, has_next = arrays
    row, symbol = rows[index] if len(rows) else index, symbols[index]
    partition, is_unit = _get_unit_partition(cdf, row)
    digit = symbol - partition.first + 1
    if depth == 0 and is_unit and 0 < digit < partition.bin_count - 1:
        has_next[index] = False
        return compute_interval(cdf, row, partition, digit, 0)
    partition = get_partition(cdf, row, symbol, depth)
    digit = find_digit(partition, symbol)
    has_next[index] = has_next_digit(partition, digit)
    return compute_interval(cdf, row, partition, digit, depth)


@kernel
def _find_intervals(
    arrays: LevelArrays, starts: np.ndarray, widths: np.ndarray, start: int, stop: int
) -> None:
    for index in range(start, stop):
        starts[index], widths[index] = _find_interval(arrays, index, arrays[0])


@jit_inline
def decode_digit(arrays: LevelArrays, index: int, quantile: int) -> tuple[int, int]:
    """In a kernel: give symbol `index` the digit at `quantile`. Return its start and width."""
    depth, cdf, rows, symbols, has_next = arrays
    row = rows[index] if len(rows) else index
    estimate = estimate_symbol(cdf, row, quantile) + (0.5 - MIN_SYMBOL)
    estimate = np.int64(clamp(estimate, 0.0, float(MAX_SYMBOL - MIN_SYMBOL))) + MIN_SYMBOL
    partition, is_unit = _get_unit_partition(cdf, row)
    digit = estimate - partition.first + 1
    if depth == 0 and is_unit and 0 < digit < partition.bin_count - 1:
        start, width = compute_interval(cdf, row, partition, digit, 0)
        if start <= quantile < start + width:
            symbols[index], has_next[index] = estimate, False
            return start, width
    partition = get_partition(cdf, row, symbols[index], depth)
    digit = find_digit(partition, estimate)
    start, width = compute_interval(cdf, row, partition, digit, depth)
    if not start <= quantile < start + width:
        digit, start, width = _search_digit(
            cdf, row, partition, depth, quantile, digit, start, width
        )
    symbols[index], has_next[index] = get_edge(partition, digit), has_next_digit(partition, digit)
    return start, width


@jit_helper
def _search_digit(
    cdf: Cdf,
    row: int,
    partition: Partition,
    depth: int,
    quantile: int,
    digit: int,
    start: int,
    width: int,
) -> tuple[int, int, int]:
    """Exponential search from a wrong `digit` and its interval, which ends as a bisection."""
    is_upward = quantile >= start
    if is_upward:
        lower, upper, start, stop = digit + 1, partition.bin_count, start + width, TOTAL_FREQUENCY
    else:
        lower, upper, start, stop = 0, digit, 0, start
    stride = 1
    while upper - lower > 1:
        distance = min(stride, (upper - lower) >> 1)
        middle = lower + distance if is_upward else upper - distance
        boundary = compute_boundary(cdf, row, partition, middle, depth)
        if boundary <= quantile:
            lower, start = middle, boundary
        else:
            upper, stop = middle, boundary
        stride *= 4 if stride < partition.bin_count else 1
    return lower, start, stop - start
