"""The exact CPU matrix product: one kernel quantizes rows to int16, multiplies and rescales."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from bitfold.coding.kernels.jit import (
    copy_aligned,
    f32,
    get_cpu_features,
    jit_helper,
    jit_inline,
    kernel,
)
from bitfold.coding.kernels.parallel import parallel_for
from bitfold.coding.kernels.rounding import Patches, round_patches, round_rows
from bitfold.coding.kernels.simd import VECTOR_WIDTH, call_llvm, emit_broadcast, emit_shuffle

TILE_ROWS, PANEL_COLUMNS = 8, 32  # The output shape of one call of `_multiply_tile`.
_CHUNK_ROWS = 64  # Rows that are quantized together, and then multiplied by every panel.


def _get_register_shape(context: Any) -> tuple[int, int, int]:
    """Return the int32 lanes per register, and the rows and columns of accumulator registers."""
    features = get_cpu_features(context)
    return (16, 8, 2) if "+avx512bw" in features else (8 if "+avx2" in features else 4, 4, 2)


def _emit_pair_products(builder: Any, left: Any, right: Any) -> Any:
    """Emit a₀b₀ + a₁b₁ for each int16 pair, in the pattern that LLVM lowers to one instruction."""
    lane_count = left.type.count
    int16_vector, int32_vector = (
        ir.VectorType(ir.IntType(size), 2 * lane_count) for size in (16, 32)
    )
    product = builder.mul(
        *(builder.sext(builder.bitcast(x, int16_vector), int32_vector) for x in (left, right))
    )
    return builder.add(
        *(emit_shuffle(builder, product, [*range(parity, 2 * lane_count, 2)]) for parity in (0, 1))
    )


@intrinsic
def _multiply_tile(_context: Any, *arguments: Any) -> Any:
    """out[r, c] = float(Σ rows[r] · panel[c]) * row_scales[r] * scales[c] + bias[c], for a tile.

    The arguments are seven addresses, `pair_count` (half the depth) and the row stride of `out`.
    Each call prefetches an eighth of a panel at `prefetch_address`, so the eight tiles of a chunk
    prefetch the next panel.
    """

    def emit_ir(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        rows, panel, prefetch_address, row_scales, scales, bias, out, pair_count, stride = (
            builder.extract_value(values[0], index) for index in range(9)
        )
        lane_count, height, width = _get_register_shape(context)
        int32, int64, float32 = ir.IntType(32), ir.IntType(64), ir.FloatType()
        int_vector, float_vector = (
            ir.VectorType(int32, lane_count),
            ir.VectorType(float32, lane_count),
        )

        def get_pointer(address: Any, ir_type: Any, row: Any, row_stride: Any, column: Any) -> Any:
            index = builder.add(builder.mul(row, row_stride), column)
            pointer = builder.gep(builder.inttoptr(address, int32.as_pointer()), [index])
            return builder.bitcast(pointer, ir_type.as_pointer())

        def emit_load(address: Any, ir_type: Any, row: Any, row_stride: Any, column: Any) -> Any:
            return builder.load(get_pointer(address, ir_type, row, row_stride, column), align=4)

        def emit_block(top: Any, left: Any) -> None:
            row_indices = [builder.add(top, int64(row_index)) for row_index in range(height)]
            columns = [builder.add(left, int64(lane_count * register)) for register in range(width)]
            sums = [
                [cgutils.alloca_once_value(builder, int_vector(None)) for _ in columns]
                for _ in row_indices
            ]
            with cgutils.for_range(builder, pair_count) as loop:
                weights = [
                    emit_load(panel, int_vector, loop.index, int64(PANEL_COLUMNS), c)
                    for c in columns
                ]
                prefetch_pointer = get_pointer(
                    prefetch_address, ir.IntType(8), loop.index, int64(PANEL_COLUMNS // 8), int64(0)
                )
                call_llvm(
                    builder,
                    "llvm.prefetch.p0",
                    ir.VoidType(),
                    prefetch_pointer,
                    *map(int32, (0, 2, 1)),
                )
                for row_index, accumulators in zip(row_indices, sums, strict=True):
                    pair = emit_broadcast(
                        builder,
                        emit_load(rows, int32, row_index, pair_count, loop.index),
                        lane_count,
                    )
                    for weight, accumulator in zip(weights, accumulators, strict=True):
                        products = _emit_pair_products(builder, pair, weight)
                        builder.store(builder.add(builder.load(accumulator), products), accumulator)
            zero = int64(0)
            for row_index, accumulators in zip(row_indices, sums, strict=True):
                row_scale = emit_broadcast(
                    builder, emit_load(row_scales, float32, zero, zero, row_index), lane_count
                )
                for column, accumulator in zip(columns, accumulators, strict=True):
                    value = builder.fmul(
                        builder.sitofp(builder.load(accumulator), float_vector), row_scale
                    )
                    value = builder.fmul(value, emit_load(scales, float_vector, zero, zero, column))
                    value = builder.fadd(value, emit_load(bias, float_vector, zero, zero, column))
                    builder.store(
                        value, get_pointer(out, float_vector, row_index, stride, column), align=4
                    )

        with (
            cgutils.for_range_slice(builder, int64(0), int64(TILE_ROWS), int64(height)) as top,
            cgutils.for_range_slice(
                builder, int64(0), int64(PANEL_COLUMNS), int64(lane_count * width)
            ) as left,
        ):
            emit_block(top[0], left[0])

    return types.void(types.StarArgTuple.from_types(arguments)), emit_ir


@jit_inline
def _get_address(array: np.ndarray, offset: int) -> np.int64:
    return np.int64(array.ctypes.data) + offset * array.itemsize


class Panels(NamedTuple):
    """Quantized weights and their per-row scales, with N zero-padded to a multiple of 32."""

    integers: np.ndarray  # int16 (N / PANEL_COLUMNS, K / 2, PANEL_COLUMNS, 2)
    scales: np.ndarray  # float32 (N,)

    @classmethod
    def from_weight(cls, weight: np.ndarray) -> "Panels":
        """Quantize and pack the C-ordered float32 `weight` of shape (N, K)."""
        quantized_rows, scales = round_rows(weight)
        padding = -len(quantized_rows) % PANEL_COLUMNS
        pairs = np.pad(quantized_rows, ((0, padding), (0, quantized_rows.shape[1] % 2))).view(
            np.int32
        )
        panels = copy_aligned(pairs.reshape(-1, PANEL_COLUMNS, pairs.shape[1]).swapaxes(1, 2))
        return cls(panels[..., None].view(np.int16), np.pad(scales, (0, padding)))

    def pad_bias(self, bias: np.ndarray | None) -> np.ndarray:
        """Return `bias` as float32, zero-padded to the panels' N. None gives zeros."""
        padded_bias = np.zeros(len(self.scales), f32)
        if bias is not None:
            padded_bias[: len(bias)] = bias
        return padded_bias

    def allocate_output(self, row_count: int) -> np.ndarray:
        """Return an uninitialized output (`row_count` padded to a multiple of `TILE_ROWS`, N)."""
        return np.empty((row_count + -row_count % TILE_ROWS, len(self.scales)), f32)


class Product(NamedTuple):
    """The operands of out = patches @ panels.T + bias, and the scratch memory of one thread.

    No bounds are checked.
    """

    source: np.ndarray  # The four fields of `Patches`.
    starts: np.ndarray
    offsets: np.ndarray
    run_length: int
    panels: np.ndarray  # The two fields of `Panels`.
    scales: np.ndarray
    bias: np.ndarray
    out: np.ndarray
    scratch: np.ndarray
    quantized_rows: np.ndarray
    row_scales: np.ndarray

    @classmethod
    def from_operands(
        cls, patches: Patches, panels: Panels, bias: np.ndarray, out: np.ndarray
    ) -> "Product":
        """Return the product of `patches` and `panels`, with newly allocated scratch memory.

        `bias` comes from `Panels.pad_bias`, and `out` from `Panels.allocate_output`.
        """
        quantized_rows = np.empty(
            (_CHUNK_ROWS + VECTOR_WIDTH, 2 * panels.integers.shape[1]), np.int16
        )
        return cls(
            *patches,
            *panels,
            bias,
            out,
            patches.allocate_scratch(),
            quantized_rows,
            np.empty(_CHUNK_ROWS, f32),
        )


def multiply_patches(patches: Patches, panels: Panels, bias: np.ndarray) -> np.ndarray:
    """Return `patches @ panels.T + bias` as float32 (M, padded N).

    `bias` comes from `Panels.pad_bias`. The caller must validate all bounds.
    """
    row_count, depth, column_count = len(patches.starts), 2 * panels.integers.shape[1], len(bias)
    out = panels.allocate_output(row_count)

    def multiply_block(top: int, bottom: int, left: int, right: int) -> None:
        _multiply_range(
            *Product.from_operands(patches, panels, bias, out),
            top,
            min(bottom, row_count),
            left,
            right,
        )

    operation_count, panel_count = (
        row_count * depth * (column_count + 32) // 128,
        len(panels.integers),
    )
    if row_count > column_count:
        tile_count = len(out) // TILE_ROWS
        parallel_for(
            lambda a, b: multiply_block(a * TILE_ROWS, b * TILE_ROWS, 0, panel_count),
            tile_count,
            operation_count,
        )
    else:
        parallel_for(partial(multiply_block, 0, row_count), panel_count, operation_count)
    return out[:row_count]


@jit_helper
def compute_product(product: Product) -> None:
    """In a kernel, fill `product.out` from the current contents of `product.source`."""
    _multiply_range(*product[:], 0, len(product.starts), 0, len(product.panels))


@kernel
def _multiply_range(
    source: np.ndarray,
    starts: np.ndarray,
    offsets: np.ndarray,
    run_length: int,
    panels: np.ndarray,
    scales: np.ndarray,
    bias: np.ndarray,
    out: np.ndarray,
    scratch: np.ndarray,
    quantized_rows: np.ndarray,
    row_scales: np.ndarray,
    row_start: int,
    row_stop: int,
    panel_start: int,
    panel_stop: int,
) -> None:
    """Multiply rows [`row_start`, `row_stop`) by panels [`panel_start`, `panel_stop`).

    The padding rows of the last tile receive undefined values.
    """
    pair_count, stride = panels.shape[1], out.shape[1]
    for chunk_start in range(row_start, row_stop, _CHUNK_ROWS):
        row_count = min(_CHUNK_ROWS, row_stop - chunk_start)
        round_patches(
            source,
            starts[chunk_start : chunk_start + row_count],
            offsets,
            run_length,
            scratch,
            quantized_rows,
            row_scales,
        )
        for panel in range(panel_start, panel_stop):
            for row in range(0, row_count, TILE_ROWS):
                _multiply_tile(
                    _get_address(quantized_rows, row * 2 * pair_count),
                    _get_address(panels, panel * 2 * pair_count * PANEL_COLUMNS),
                    _get_address(
                        panels,
                        ((panel + 1) * _CHUNK_ROWS + row)
                        * 2
                        * pair_count
                        * PANEL_COLUMNS
                        // _CHUNK_ROWS,
                    ),
                    _get_address(row_scales, row),
                    _get_address(scales, panel * PANEL_COLUMNS),
                    _get_address(bias, panel * PANEL_COLUMNS),
                    _get_address(out, (chunk_start + row) * stride + panel * PANEL_COLUMNS),
                    pair_count,
                    stride,
                )
