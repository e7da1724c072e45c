"""A symbol as up to three digits, and each digit as an interval of [0, `TOTAL_FREQUENCY`).

A digit selects one bin of a partition of a range of symbols. If that bin holds several symbols, as
a tail does, the next level partitions it. No bin and no interval is empty, and the intervals tile
[0, `TOTAL_FREQUENCY`), so every quantile decodes to a symbol that encodes to the same interval.

Every function takes tensors in Python and scalars in a kernel.
"""

from typing import NamedTuple

from bitfold.coding.coders.base import PRECISION_BITS, TOTAL_FREQUENCY
from bitfold.coding.kernels.jit import jit_inline
from bitfold.coding.kernels.primitives import where
from bitfold.coding.tensors.arithmetic import (
    LOG2_FRACTION_BITS,
    Float,
    Integer,
    approximate_log2,
    clamp,
    to_float,
    to_integer,
)
from bitfold.coding.tensors.cdfs import Cdf, compute_cdf, get_window

LEVEL_COUNT = 3
DIGIT_BITS = 16  # A partition has at most 2^16 + 1 bins.
_UNIFORM_DENSITY = 2.0**-80  # Makes a range uniform where the CDF is constant.


class Partition(NamedTuple):
    """Bins of [low, high), with inner edges at first, first + 2^shift, first + 2 × 2^shift, ..."""

    low: Integer
    first: Integer
    high: Integer
    shift: Integer
    bin_count: Integer


@jit_inline
def _create_partition(low: Integer, first: Integer, last: Integer, high: Integer) -> Partition:
    overflow = where(last > first, (last - first) >> DIGIT_BITS, 0)
    shift = approximate_log2(2 * overflow + 1) >> LOG2_FRACTION_BITS
    return Partition(low, first, high, shift, ((last - first) >> shift) + 2)


@jit_inline
def find_digit(partition: Partition, symbol: Integer) -> Integer:
    """Return the index of the bin that holds `symbol`, or of the nearest bin."""
    return clamp(((symbol - partition.first) >> partition.shift) + 1, 0, partition.bin_count - 1)


@jit_inline
def get_edge(partition: Partition, digit: Integer) -> Integer:
    """Return the lowest symbol of bin `digit`, or `high` past the last bin."""
    inner_edge = partition.first + ((digit - 1) << partition.shift)
    return where(
        digit < partition.bin_count, where(digit > 0, inner_edge, partition.low), partition.high
    )


@jit_inline
def has_next_digit(partition: Partition, digit: Integer) -> Integer:
    """Return whether bin `digit` holds several symbols."""
    return get_edge(partition, digit + 1) - get_edge(partition, digit) > 1


@jit_inline
def get_partition(cdf: Cdf, row: Integer, symbol: Integer, level: int) -> Partition:
    """Return the partition at `level`. Only the digits of `symbol` before that level matter."""
    low, first, last, high = get_window(cdf, row)
    partition = _create_partition(low, first, last, high)
    for _ in range(level):
        digit = find_digit(partition, symbol)
        low, high = get_edge(partition, digit), get_edge(partition, digit + 1)
        partition = _create_partition(low, low + 1, high - 1, high)
    return partition


@jit_inline
def _compute_mass(cdf: Cdf, row: Integer, low: Integer, stop: Integer) -> Float:
    mass = compute_cdf(cdf, row, stop) - compute_cdf(cdf, row, low)
    return mass + to_float(stop - low) * _UNIFORM_DENSITY


@jit_inline
def compute_boundary(
    cdf: Cdf, row: Integer, partition: Partition, digit: Integer, level: int
) -> Integer:
    """Return the start of the interval of bin `digit`, or `TOTAL_FREQUENCY` past the last bin."""
    edge, low, bin_count = get_edge(partition, digit), partition.low, partition.bin_count
    if level == 0:
        fraction = compute_cdf(cdf, row, edge)
    else:
        fraction = _compute_mass(cdf, row, low, edge) / _compute_mass(cdf, row, low, partition.high)
    boundary = to_integer(fraction * to_float(TOTAL_FREQUENCY - bin_count)) + digit
    return where(digit < bin_count, where(digit > 0, boundary, 0), TOTAL_FREQUENCY)


@jit_inline
def compute_interval(
    cdf: Cdf, row: Integer, partition: Partition, digit: Integer, level: int
) -> tuple[Integer, Integer]:
    """Return the start and the width of the interval of bin `digit`."""
    start = compute_boundary(cdf, row, partition, digit, level)
    return start, compute_boundary(cdf, row, partition, digit + 1, level) - start


@jit_inline
def estimate_cost(width: Integer) -> Integer:
    """Return an upper bound on the information of an interval, in units of 2^-23 bits."""
    return (PRECISION_BITS << LOG2_FRACTION_BITS) - approximate_log2(width)
