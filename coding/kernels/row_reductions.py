"""Row sums, and the operations that are built from them.

The terms of a sum are converted to fixed point, with a scale set by the largest magnitude, so the
result is independent of the order of addition.
"""

import numpy as np

from bitfold.coding.kernels.elementary import exp, rsqrt
from bitfold.coding.kernels.jit import f32, jit_helper, jit_inline, kernel
from bitfold.coding.kernels.parallel import parallel_for
from bitfold.coding.kernels.primitives import (
    Real,
    divide,
    from_bits,
    to_bits,
    to_float32,
    to_float64,
    where,
)
from bitfold.coding.kernels.simd import VECTOR_WIDTH, load, splat

MAX_TERMS = 1 << 26  # Each term is below 2^37, so their sum fits int64.
_MIN_PEAK = f32(2.0**-60)
_FLOAT32_MIN, _INF = np.finfo(f32).min, f32(np.inf)


@jit_inline
def clamp_peak(peak: Real) -> Real:
    """Clamp `peak`, a row's largest magnitude, away from zero, so that its scale is finite."""
    return where(peak < _MIN_PEAK, _MIN_PEAK, peak)


@jit_inline
def compute_fixed_point_scale(peak: Real) -> Real:
    """Return the power of two that scales `peak` into [2^36, 2^37)."""
    power = from_bits(to_bits(clamp_peak(peak)) & 0x7F800000)
    return divide(f32(2.0**36), power)


@jit_helper
def sum_row(row: np.ndarray) -> Real:
    """In a kernel, return the sum of the float32 `row`, which has at most `MAX_TERMS` elements."""
    # Magnitudes sort like their bit patterns, with NaN last, and an integer maximum vectorizes.
    bit_pattern = np.int32(0)
    for column in range(len(row)):
        bit_pattern = max(bit_pattern, np.int32(to_bits(row[column]) & 0x7FFFFFFF))
    peak = from_bits(bit_pattern)
    if peak < _INF:
        scale, integer_sum = compute_fixed_point_scale(peak), np.int64(0)
        for column in range(len(row)):
            integer_sum += np.int64(row[column] * scale)
        return to_float32(np.float64(integer_sum) / to_float64(scale))
    nonfinite_sum = f32(0)
    for column in range(len(row)):
        nonfinite_sum += f32(0) if abs(row[column]) < _INF else row[column]
    return nonfinite_sum


@jit_helper
def normalize_row(row: np.ndarray, eps: Real, subtract_mean: bool, out: np.ndarray) -> None:
    """In a kernel, write y / √(mean(y²) + `eps`) to `out`.

    y is the float32 `row`, minus its mean if `subtract_mean` is true.
    """
    column_count = f32(len(row))
    mean = sum_row(row) / column_count if subtract_mean else f32(0)
    for column in range(len(row)):
        out[column] = (row[column] - mean) * (row[column] - mean)
    scale = rsqrt(sum_row(out) / column_count + eps)
    for column in range(len(row)):
        out[column] = (row[column] - mean) * scale


@jit_helper
def exponentiate_row(row: np.ndarray) -> None:
    """In a kernel, replace `row` with exp(row − max(row)). A row of −∞ gives zeros."""
    vector_end, peaks = len(row) - len(row) % VECTOR_WIDTH, splat(_FLOAT32_MIN)
    for column in range(0, vector_end, VECTOR_WIDTH):
        peaks = load(row, column).clamp(peaks, _INF)
    peak = peaks.max()
    for column in range(vector_end, len(row)):
        peak = row[column] if row[column] > peak else peak
    for column in range(len(row)):
        row[column] = exp(row[column] - peak)


def sum_rows(rows: np.ndarray) -> np.ndarray:
    """Return `sum_row` of each row of the C-ordered float32 `rows` (M, K), with shape (M,)."""
    totals = np.empty(len(rows), f32)
    parallel_for(_sum_rows, len(rows), rows.size // 2, rows, totals)
    return totals


def normalize_rows(rows: np.ndarray, eps: float, subtract_mean: bool) -> np.ndarray:
    """Return `normalize_row(row, eps, subtract_mean)` over C-ordered float32 `rows` (M, K)."""
    out = np.empty_like(rows)
    parallel_for(_normalize_rows, len(rows), rows.size, rows, f32(eps), subtract_mean, out)
    return out


@kernel
def _sum_rows(rows: np.ndarray, totals: np.ndarray, start: int, stop: int) -> None:
    for index in range(start, stop):
        totals[index] = sum_row(rows[index])


@kernel
def _normalize_rows(
    rows: np.ndarray, eps: Real, subtract_mean: bool, out: np.ndarray, start: int, stop: int
) -> None:
    for index in range(start, stop):
        normalize_row(rows[index], eps, subtract_mean, out[index])
