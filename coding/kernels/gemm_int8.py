"""Integer matrix products inside kernels: uint8 activations times int8 weights, summed in int32.

Integer sums are independent of order, so each instruction set has a separate implementation.
Weights stay within ±63, so that the sum of two products fits int16, as the AVX2 and portable
implementations require.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from bitfold.coding.kernels.jit import allocate_aligned_zeros, get_cpu_features, jit_helper
from bitfold.coding.kernels.simd import VECTOR_WIDTH, call_llvm, emit_broadcast

WEIGHT_LIMIT = 63
TILE_ROWS = 4  # Activations are multiplied this many rows at a time.
DOT_DEPTH = 4  # One instruction sums this many adjacent products.
_WIDE_TILE_PANELS = (
    4  # The number of 16-column panels whose accumulators fit the AVX-512 registers.
)

_BYTE, _SHORT, _INT, _LONG = (ir.IntType(bits) for bits in (8, 16, 32, 64))


def quantize_weights(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Quantize `weight` (outputs, inputs), with the same result on every machine.

    Returns:
        The int8 weights (outputs, inputs) and the float32 scales (outputs,).
    """
    weight = weight.astype(np.float32)
    scales = np.maximum(np.abs(weight).max(axis=1), np.float32(2**-40)) / np.float32(WEIGHT_LIMIT)
    return np.rint(weight / scales[:, None]).astype(np.int8), scales


def pack_weights(weights: np.ndarray) -> np.ndarray:
    """Return int8 `weights` (outputs, inputs) as zero-padded panels (outputs / 16, inputs / 4, 64).

    Values beyond ±63 occur only in a malformed file. They are clipped, so that all implementations
    still agree.
    """
    panel_count, depth = -(-len(weights) // VECTOR_WIDTH), -(-weights.shape[1] // DOT_DEPTH)
    padded = np.zeros((panel_count * VECTOR_WIDTH, depth * DOT_DEPTH), np.int8)
    padded[: len(weights), : weights.shape[1]] = weights.clip(-WEIGHT_LIMIT, WEIGHT_LIMIT)
    packed = allocate_aligned_zeros((panel_count, depth, VECTOR_WIDTH * DOT_DEPTH), np.int8)
    by_panel = padded.reshape(panel_count, VECTOR_WIDTH, depth, DOT_DEPTH).transpose(0, 2, 1, 3)
    packed[...] = by_panel.reshape(packed.shape)
    return packed


def _emit_dot_vnni(builder: Any, sums: Any, inputs: Any, weights: Any) -> Any:
    bit_width = 32 * sums.type.count
    name = f"llvm.x86.avx512.vpdpbusd.{bit_width}"
    return call_llvm(builder, name, sums.type, sums, inputs, weights)


def _emit_dot_avx2(builder: Any, sums: Any, inputs: Any, weights: Any) -> Any:
    shorts = ir.VectorType(_SHORT, 16)
    inputs, weights = (builder.bitcast(x, ir.VectorType(_BYTE, 32)) for x in (inputs, weights))
    pairs = call_llvm(builder, "llvm.x86.avx2.pmadd.ub.sw", shorts, inputs, weights)
    quad_sums = call_llvm(builder, "llvm.x86.avx2.pmadd.wd", sums.type, pairs, shorts([1] * 16))
    return builder.add(sums, quad_sums)


def _emit_dot_portable(builder: Any, sums: Any, inputs: Any, weights: Any) -> Any:
    def split_halves(vector: Any, element: Any, shift_right: Any) -> tuple[Any, Any]:
        value_type = ir.VectorType(element, sums.type.count * 32 // element.width)
        vector, half = (
            builder.bitcast(vector, value_type),
            value_type([element.width // 2] * value_type.count),
        )
        return shift_right(builder.shl(vector, half), half), shift_right(vector, half)

    products = map(
        builder.mul,
        split_halves(inputs, _SHORT, builder.lshr),
        split_halves(weights, _SHORT, builder.ashr),
    )
    return builder.add(sums, builder.add(*split_halves(builder.add(*products), _INT, builder.ashr)))


class _DotImplementation(NamedTuple):
    emit_dot: Callable[..., Any]  # Emits sums + (inputs · weights), four bytes to each int32.
    column_count: int  # Columns per register.
    register_count: int  # Accumulator registers per row.


def _select_implementation(context: Any) -> _DotImplementation:
    """Return the fastest implementation for numba's target CPU, which is part of the cache key."""
    features = get_cpu_features(context)
    if "+avx512vnni" in features:
        return _DotImplementation(_emit_dot_vnni, 16, 4)
    if "+avxvnni" in features:
        return _DotImplementation(_emit_dot_vnni, 8, 2)
    return _DotImplementation(_emit_dot_avx2 if "+avx2" in features else _emit_dot_portable, 8, 2)


def has_vnni() -> bool:
    """Return whether the target CPU has VNNI, which makes products about four times as fast."""
    return _select_implementation(cpu_target.target_context).emit_dot is _emit_dot_vnni


def _create_tile_intrinsic(row_count: int, panel_count: int) -> Any:
    """Return an intrinsic that computes `row_count` × `16 * panel_count` sums in registers."""

    @intrinsic
    def multiply_tile(
        typing: Any, inputs: Any, packed: Any, sums: Any, row: Any, panel: Any
    ) -> Any:
        def emit_ir(context: Any, builder: Any, signature: Any, values: Any) -> None:
            implementation = _select_implementation(context)
            vector = ir.VectorType(_INT, implementation.column_count)
            left, right, out = (
                context.make_array(value_type)(context, builder, value)
                for value_type, value in zip(signature.args[:3], values, strict=False)
            )

            def get_pointer(
                array: Any, value_type: Any, base_index: Any, offset: int, byte_offset: Any
            ) -> Any:
                """Emit the address `byte_offset` bytes into `array[base_index + offset]`."""
                stride = builder.extract_value(array.strides, 0)
                byte_offset = builder.add(
                    builder.mul(builder.add(base_index, _LONG(offset)), stride), byte_offset
                )
                start = builder.bitcast(array.data, cgutils.voidptr_t)
                return builder.bitcast(builder.gep(start, [byte_offset]), value_type.as_pointer())

            columns = range(0, panel_count * VECTOR_WIDTH, implementation.column_count)
            for start in range(0, len(columns), implementation.register_count):
                batch = columns[start : start + implementation.register_count]
                totals = {
                    (r, column): cgutils.alloca_once_value(builder, vector(None))
                    for r in range(row_count)
                    for column in batch
                }
                with cgutils.for_range(builder, builder.extract_value(right.shape, 1)) as loop:
                    input_offset, weight_offset = (
                        builder.mul(loop.index, _LONG(n * DOT_DEPTH)) for n in (1, VECTOR_WIDTH)
                    )
                    for (r, column), total in totals.items():
                        input_quad = builder.load(
                            get_pointer(left, _INT, values[3], r, input_offset), align=1
                        )
                        byte_offset = builder.add(
                            weight_offset, _LONG(column % VECTOR_WIDTH * DOT_DEPTH)
                        )
                        weights = get_pointer(
                            right, vector, values[4], column // VECTOR_WIDTH, byte_offset
                        )
                        operands = (
                            builder.load(total),
                            emit_broadcast(builder, input_quad, implementation.column_count),
                            builder.load(weights, align=1),
                        )
                        builder.store(implementation.emit_dot(builder, *operands), total)
                for (r, column), total in totals.items():
                    byte_offset = builder.add(
                        builder.mul(values[4], _LONG(4 * VECTOR_WIDTH)), _LONG(4 * column)
                    )
                    builder.store(
                        builder.load(total),
                        get_pointer(out, vector, values[3], r, byte_offset),
                        align=1,
                    )

        if (inputs.dtype, packed.dtype, sums.dtype) != (types.uint8, types.int8, types.int32):
            return None
        return types.none(inputs, packed, sums, types.int64, types.int64), emit_ir

    return multiply_tile


_multiply_wide_tile, _multiply_narrow_tile = (
    _create_tile_intrinsic(TILE_ROWS, _WIDE_TILE_PANELS),
    _create_tile_intrinsic(TILE_ROWS, 1),
)
multiply_row = _create_tile_intrinsic(
    1, 1
)  # (inputs, packed, sums, row, panel): one row by one panel.


@jit_helper
def multiply_rows(
    inputs: np.ndarray, packed: np.ndarray, sums: np.ndarray, first_row: int, row_count: int
) -> None:
    """Compute sums[r, :16 * len(packed)] = inputs[r] @ weights.T for a range of rows r.

    Args:
        inputs: uint8 activations, with contiguous rows at least as wide as the padded inputs.
        packed: The weights, from `pack_weights`.
        sums: The int32 output, with contiguous rows at least as wide as the padded outputs.
        first_row: The index of the first row.
        row_count: The number of rows. It is rounded up to a multiple of 4, and those rows must
            exist.
    """
    wide_panel_count = len(packed) - len(packed) % _WIDE_TILE_PANELS
    for panel in range(0, wide_panel_count, _WIDE_TILE_PANELS):
        for row in range(first_row, first_row + row_count, TILE_ROWS):
            _multiply_wide_tile(inputs, packed, sums, row, panel)
    for panel in range(wide_panel_count, len(packed)):
        for row in range(first_row, first_row + row_count, TILE_ROWS):
            _multiply_narrow_tile(inputs, packed, sums, row, panel)
