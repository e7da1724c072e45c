"""Attention in float32, with a fixed order for every sum, so that keys need no quantization.

A score accumulates its products in 16 partial sums, feature d in sum d mod 16, and then reduces
them by repeated halving. The output accumulates the weighted values of each block of 32 keys
sequentially, and then adds the block sums sequentially. Masked keys add zeros, so the result is
bitwise independent of padding and of later positions.
"""

from typing import Any

import numpy as np
from numba.extending import intrinsic

from bitfold.coding.kernels.elementary import ONE
from bitfold.coding.kernels.jit import jit_inline, kernel
from bitfold.coding.kernels.row_reductions import exponentiate_row, sum_row
from bitfold.coding.kernels.simd import (
    INTS_IR,
    VECTOR_WIDTH,
    Float32x16,
    load,
    prefetch,
    splat,
    store,
)

KEY_BLOCK_SIZE = 32


@kernel
def attend_heads(
    queries: np.ndarray,
    keys: np.ndarray,
    key_pitch: int,
    values: np.ndarray,
    value_pitch: int,
    scores: np.ndarray,
    output: np.ndarray,
    position_count: int,
    start: int,
    stop: int,
) -> None:
    """Compute output[h] = softmax(queries[h] · keys[h] + scores[h]) @ values[h] for each head h.

    A query whose keys are all masked produces zeros. All arrays are float32.

    Args:
        queries: Shape (heads, Q, features), with `features` a multiple of `VECTOR_WIDTH`.
        keys: A flat array, in which the keys of head h start at `h * key_pitch`.
        key_pitch: The stride between heads in `keys`, in elements.
        values: A flat array, in which the values of head h start at `h * value_pitch`.
        value_pitch: The stride between heads in `values`, in elements.
        scores: The additive mask (heads, Q, at least `position_count`). It is overwritten.
        output: Receives the result (heads, Q, value features), padded like `queries`.
        position_count: The number of keys per head.
        start: The first head to compute.
        stop: The end of the range of heads, exclusive.
    """
    for head in range(start, stop):
        # Each pass prefetches the next one's input, since the KV cache exceeds the CPU cache.
        key_offset, value_offset = head * key_pitch, head * value_pitch
        _add_scores(
            queries[head], keys, key_offset, scores[head], position_count, values, value_offset
        )
        for row in range(queries.shape[1]):
            weights = scores[head, row, :position_count]
            exponentiate_row(weights)
            _average_values(
                weights, values, value_offset, output[head, row], keys, key_offset + key_pitch
            )


@jit_inline
def _add_scores(
    queries: np.ndarray,
    keys: np.ndarray,
    base_offset: int,
    scores: np.ndarray,
    position_count: int,
    prefetch_array: np.ndarray,
    prefetch_offset: int,
) -> None:
    (row_count, depth), vector_end = queries.shape, position_count - position_count % VECTOR_WIDTH
    for row in range(row_count):
        query, out = queries[row], scores[row]
        for position in range(0, vector_end, VECTOR_WIDTH):
            offset = position * depth
            for line_offset in range(0, VECTOR_WIDTH * depth, VECTOR_WIDTH):
                prefetch(prefetch_array, prefetch_offset + offset + line_offset)
            low = _compute_eight_scores(query, keys, base_offset + offset)
            high = _compute_eight_scores(query, keys, base_offset + offset + 8 * depth)
            store(out, position, load(out, position) + _fold_1(low, high))
        for position in range(vector_end, position_count):
            partial_sums = load(query, 0) * load(keys, base_offset + position * depth)
            for feature in range(VECTOR_WIDTH, depth, VECTOR_WIDTH):
                partial_sums += load(query, feature) * load(
                    keys, base_offset + position * depth + feature
                )
            out[position] += partial_sums.sum()


def _create_fold_intrinsic(half: int) -> Any:
    """Return an intrinsic that halves each group of 2 × `half` partial sums in two vectors.

    It concatenates the results, so sixteen scores share the additions of `sum`, in the same order.
    """
    low_lanes = [lane for lane in range(2 * VECTOR_WIDTH) if lane % (2 * half) < half]

    def emit_ir(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        masks = (INTS_IR([lane + shift for lane in low_lanes]) for shift in (0, half))
        return builder.fadd(*(builder.shuffle_vector(*values, mask) for mask in masks))

    return intrinsic(lambda _typing, first, second: (first(first, second), emit_ir))


_fold_8, _fold_4, _fold_2, _fold_1 = map(_create_fold_intrinsic, (8, 4, 2, 1))


@jit_inline
def _compute_eight_scores(query: np.ndarray, keys: np.ndarray, offset: int) -> Float32x16:
    """Return two partial sums for each of the eight keys at `offset`."""
    return _fold_2(
        _compute_four_scores(query, keys, offset),
        _compute_four_scores(query, keys, offset + 4 * len(query)),
    )


@jit_inline
def _compute_four_scores(query: np.ndarray, keys: np.ndarray, offset: int) -> Float32x16:
    """Return four partial sums for each of the four keys at `offset`."""
    depth, query_vector = len(query), load(query, 0)
    a, b = query_vector * load(keys, offset), query_vector * load(keys, offset + depth)
    c, d = (
        query_vector * load(keys, offset + 2 * depth),
        query_vector * load(keys, offset + 3 * depth),
    )
    for feature in range(VECTOR_WIDTH, depth, VECTOR_WIDTH):
        query_vector, key_offset = load(query, feature), offset + feature
        a, b = (
            a + query_vector * load(keys, key_offset),
            b + query_vector * load(keys, key_offset + depth),
        )
        c, d = (
            c + query_vector * load(keys, key_offset + 2 * depth),
            d + query_vector * load(keys, key_offset + 3 * depth),
        )
    return _fold_4(_fold_8(a, b), _fold_8(c, d))


@jit_inline
def _average_values(
    weights: np.ndarray,
    values: np.ndarray,
    base_offset: int,
    output: np.ndarray,
    prefetch_array: np.ndarray,
    prefetch_offset: int,
) -> None:
    depth, total = len(output), sum_row(weights)
    for feature in range(0, depth, VECTOR_WIDTH):
        weighted_sum = splat(0)
        for block_start in range(0, len(weights), KEY_BLOCK_SIZE):
            block_sum = splat(0)
            for position in range(block_start, min(block_start + KEY_BLOCK_SIZE, len(weights))):
                value_offset = position * depth + feature
                prefetch(prefetch_array, prefetch_offset + value_offset)
                block_sum += load(values, base_offset + value_offset) * weights[np.uint64(position)]
            weighted_sum += block_sum
        store(output, feature, weighted_sum / (ONE if total < ONE else total))
