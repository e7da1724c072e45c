"""Quantizes float32 rows to int16, with one scale per row, for exact matrix products.

A row is scaled so that its Euclidean norm is at most `_MAX_NORM`. By Cauchy-Schwarz, every partial
sum of the dot product of two such rows is below 2^31, so it fits int32 in any order of addition.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from bitfold.coding.kernels.jit import f32, jit_inline, kernel
from bitfold.coding.kernels.primitives import ROUNDING_OFFSET, Real, divide, rounded_sqrt, where
from bitfold.coding.kernels.row_reductions import clamp_peak
from bitfold.coding.kernels.simd import (
    INTS_IR,
    VECTOR_WIDTH,
    Float32x16,
    call_llvm,
    load,
    splat,
    store,
)
from bitfold.errors import ModelError

# Rounding increases the norm of K values by at most √K / 2, and (45000 + 1024)² < 2^31.
_MAX_NORM, _MAX_DEPTH = f32(45000), 1 << 22
_INTERLEAVED_ROWS = 8  # Rows per stage, so that their divisions overlap in the CPU pipeline.
_EXACT_SPAN = 7 * VECTOR_WIDTH  # A float32 lane sums seven quantized squares exactly.
_INF = f32(np.inf)


class Patches(NamedTuple):
    """Rows to quantize, as offsets into the flat float32 array `source`.

    Row i concatenates the runs of `run_length` values that start at `starts[i] + offsets`.
    """

    source: np.ndarray
    starts: np.ndarray
    offsets: np.ndarray
    run_length: int

    @classmethod
    def from_rows(cls, rows: np.ndarray, depth: int | None = None) -> "Patches":
        """Return the C-ordered float32 matrix `rows`, or its first `depth` columns, as patches."""
        starts = np.arange(len(rows), dtype=np.int64) * rows.shape[1]
        return cls(rows.reshape(-1), starts, np.zeros(1, np.int64), depth or rows.shape[1])

    def allocate_scratch(self) -> np.ndarray:
        """Return the scratch memory that one thread needs for `round_patches`."""
        return np.empty(
            (_INTERLEAVED_ROWS, len(self.offsets) * self.run_length + VECTOR_WIDTH), f32
        )


@jit_inline
def _round_to_nearest(x: Float32x16) -> Float32x16:
    return (x + ROUNDING_OFFSET) - ROUNDING_OFFSET


@jit_inline
def _quantize_square(normalized: Float32x16) -> Float32x16:
    """Return the square of a value in [-1, 1], as an integer multiple of 2^-21."""
    return _round_to_nearest(normalized * normalized * f32(2.0**21))


@jit_inline
def _compute_scale(square_sum: Real) -> Real:
    """Return the multiplier of a row of peak 1, from an upper bound on its quantized square sum."""
    scale = divide(_MAX_NORM, rounded_sqrt(square_sum * f32(2.0**-21)))
    return where(scale > f32(32767), f32(32767), scale)


@intrinsic
def _sum_integers(_typing: Any, vector: Any) -> Any:
    """Return the int32 sum of sixteen floats that hold integers of at most 2^24."""

    def emit_ir(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        integers = builder.fptosi(values[0], INTS_IR)
        return call_llvm(builder, "llvm.vector.reduce.add.v16i32", ir.IntType(32), integers)

    return types.int32(vector), emit_ir


@jit_inline
def _copy_run(
    source: np.ndarray, source_offset: int, run_length: int, scratch: np.ndarray, target_offset: int
) -> None:
    """Copy a run. Vector stores write past its end, where the next run or the padding follows."""
    if source_offset + run_length + VECTOR_WIDTH <= len(source):
        for column in range(0, run_length, VECTOR_WIDTH):
            store(scratch, target_offset + column, load(source, source_offset + column))
    else:
        for column in range(run_length):
            store(scratch, target_offset + column, splat(source[source_offset + column]))


@kernel
def round_patches(
    source: np.ndarray,
    starts: np.ndarray,
    offsets: np.ndarray,
    run_length: int,
    scratch: np.ndarray,
    integers: np.ndarray,
    scales: np.ndarray,
) -> None:
    """Quantize each patch, so that it is approximately `integers[i] * scales[i]`.

    Args:
        source: See `Patches`.
        starts: See `Patches`.
        offsets: See `Patches`.
        run_length: See `Patches`.
        scratch: Memory from `Patches.allocate_scratch`.
        integers: The int16 output (M, at least K), followed by `VECTOR_WIDTH` elements of padding.
        scales: The float32 output (M,). A row that is not finite gets NaN.
    """
    depth, pitch = len(offsets) * run_length, scratch.shape[1]
    for first_row in range(0, len(starts), _INTERLEAVED_ROWS):
        row_count = min(_INTERLEAVED_ROWS, len(starts) - first_row)
        for row in range(row_count):
            for index in range(len(offsets)):
                source_offset = starts[first_row + row] + offsets[index]
                _copy_run(
                    source, source_offset, run_length, scratch, row * pitch + index * run_length
                )
            store(scratch, row * pitch + depth, splat(0))
        for row in range(row_count):
            peaks, nonfinite_marker = splat(0), splat(0)
            for offset in range(row * pitch, row * pitch + depth, VECTOR_WIDTH):
                peaks = abs(load(scratch, offset)).clamp(peaks, _INF)
                nonfinite_marker += load(scratch, offset) * 0
            scales[first_row + row] = clamp_peak(peaks.max()) + nonfinite_marker.sum()
        for row in range(row_count):
            inverse, square_sum = divide(f32(1), scales[first_row + row]), depth
            for span_start in range(0, depth, _EXACT_SPAN):
                partial_sums = splat(0)
                for column in range(span_start, min(span_start + _EXACT_SPAN, depth), VECTOR_WIDTH):
                    partial_sums += _quantize_square(load(scratch, row * pitch + column) * inverse)
                square_sum += _sum_integers(partial_sums.clamp(0, 2.0**24))
            scratch[row, pitch - 1] = _compute_scale(
                f32(square_sum)
            )  # Past the vectors that are read.
        for row in range(row_count):
            peak, scale = scales[first_row + row], scratch[row, pitch - 1]
            inverse, scales[first_row + row] = divide(f32(1), peak), divide(peak, scale)
            for column in range(0, depth, VECTOR_WIDTH):
                scaled = load(scratch, row * pitch + column) * inverse * scale
                store(
                    integers,
                    (first_row + row) * integers.shape[1] + column,
                    _round_to_nearest(scaled),
                )


def validate_depth(depth: int) -> None:
    """Raise `ModelError` if a dot product of `depth` terms is empty or could overflow int32."""
    if not 0 < depth <= _MAX_DEPTH:
        raise ModelError(f"an exact product takes 1 to {_MAX_DEPTH:,} terms, not {depth:,}")


def round_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Quantize C-ordered float32 `rows` (M, K) to int16 (M, K) and float32 scales (M,).

    Raises:
        ModelError: If `validate_depth` rejects K.
    """
    row_count, depth = rows.shape
    validate_depth(depth)
    patches = Patches.from_rows(rows)
    integers, scales = (
        np.empty((row_count + VECTOR_WIDTH, depth), np.int16),
        np.empty(row_count, f32),
    )
    round_patches(*patches, patches.allocate_scratch(), integers, scales)
    return integers[:row_count], scales


def round_tensor(x: Real) -> tuple[Real, Real]:
    """Compute `round_rows` with tensor operations on `x` (..., K). The scales are (..., 1)."""
    validate_depth(x.shape[-1])
    peak = clamp_peak(x.abs().amax(-1, keepdim=True))
    normalized = x * divide(1, peak)
    scale = _compute_scale(
        (_quantize_square(normalized).long().sum(-1, keepdim=True) + x.shape[-1]).float()
    )
    return _round_to_nearest(normalized * scale).short(), peak / scale
