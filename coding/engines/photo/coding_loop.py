"""The coding loop over an image, shared by the encoder and the decoder.

The kernel returns to Python when it needs a decoder's choices, space for more intervals, or the
output of the float trunk. Only the trunk runs on several threads: it is the only stage
whose computation outweighs the cost of moving its data between cores.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from bitfold.coding.coders.stream_codes import StreamDecoder
from bitfold.coding.engines.photo import context, heads, reconstruction, search, trunk
from bitfold.coding.kernels import spin_pool
from bitfold.coding.kernels.gemm_int8 import TILE_ROWS, has_vnni
from bitfold.coding.kernels.jit import (
    allocate_aligned_zeros,
    get_entry_point,
    jit_helper,
    jit_inline,
    kernel,
)

_MIN_BATCH_INTERVALS = 1 << 14  # Intervals passed to the coder per call, except the last.
_LANES_PER_THREAD = 64  # The minimum, in the longest wavefront.
_STEP, _CHANNEL, _PENDING, _STAGE, _INTERVALS = range(5)  # Indices into `cursor`.
_EXTRACT_FEATURES, _PREDICT, _COMPUTE_WEIGHTS, _NARROW = range(4)  # Stages.
# The kernel's return statuses. A positive status is the number of choices to decode.
_DONE, _NEEDS_NETWORK_OUTPUT, _BUFFER_FULL = 0, -1, -2


class Weights(NamedTuple):
    """A frozen photo model in the layout that the kernels read."""

    trunk: trunk.Trunk
    context_weights: np.ndarray
    head_weights: np.ndarray
    adaptation_rate: float
    network: trunk.Network | None = None  # If set, runs instead of `trunk`.


class _PhotoCodingState(NamedTuple):
    buffer: reconstruction.ReconstructionBuffer
    heads: heads.Heads
    search: search.SearchState
    trunk: trunk.Trunk
    activations: np.ndarray
    sums: np.ndarray
    image: np.ndarray  # uint8 (H, W, channels), or (0, 0, channels) in a decoder.
    intervals: np.ndarray  # int32 (3, n): starts, widths and flat sample indices.
    cursor: np.ndarray
    task_table: np.ndarray  # One round per wavefront, and one task per partition of its lanes.
    uses_kernel_trunk: bool


def encode_image(
    weights: Weights,
    image: np.ndarray,
    max_error: int,
    on_intervals: Callable[[np.ndarray, np.ndarray, np.ndarray], None],
    thread_count: int = 1,
) -> np.ndarray:
    """Compute the coding intervals of an image.

    Args:
        weights: The frozen model.
        image: uint8 (H, W, 1 or 3).
        max_error: The maximum absolute error per sample.
        on_intervals: Called for each batch with the starts, the widths and the samples' flat
            indices into `image`, each int32 (n,).
        thread_count: The maximum number of threads.

    Returns:
        The image that the decoder reconstructs, with the shape and dtype of `image`.
    """
    state = _create_state(weights, image.shape, max_error, np.array(image, order="C"), thread_count)
    with _run_with_workers(state, weights) as resume:
        status = _BUFFER_FULL
        while status != _DONE:
            status = resume()
            on_intervals(*state.intervals[:, : state.cursor[_INTERVALS]])
            state.cursor[_INTERVALS] = 0
    return reconstruction.extract_image(state.buffer, image.shape[2])


def decode_image(
    weights: Weights,
    shape: tuple[int, ...],
    max_error: int,
    decoder: StreamDecoder,
    thread_count: int,
) -> np.ndarray:
    """Decode a uint8 image of `shape` (H, W, 1 or 3) from `decoder`.

    The other arguments are those of `encode_image`.
    """
    state = _create_state(
        weights, shape, max_error, np.empty((0, 0, shape[2]), np.uint8), thread_count
    )
    rows, choices = state.search.weights, state.search.choices
    with _run_with_workers(state, weights) as resume:
        while choice_count := resume():
            choices[:choice_count] = decoder.decode_weights(rows[:choice_count])
    return reconstruction.extract_image(state.buffer, shape[2])


def _create_state(
    weights: Weights, shape: tuple[int, ...], max_error: int, image: np.ndarray, thread_count: int
) -> _PhotoCodingState:
    buffer = reconstruction.create_reconstruction_buffer(shape[0], shape[1], max_error)
    lane_count, max_width = len(buffer.features), weights.trunk.scales.shape[1]
    # With VNNI, the trunk takes no longer than moving its data to another core would.
    partition_count = (
        1 if has_vnni() else max(1, min(thread_count, lane_count // _LANES_PER_THREAD))
    )
    return _PhotoCodingState(
        buffer,
        heads.create_heads(
            weights.context_weights, weights.head_weights, weights.adaptation_rate, lane_count
        ),
        search.create_search_state(lane_count),
        weights.trunk,
        allocate_aligned_zeros((lane_count, max_width), np.uint8),
        allocate_aligned_zeros((lane_count, max_width), np.int32),
        image,
        np.empty((3, _MIN_BATCH_INTERVALS + lane_count), np.int32),
        np.zeros(5, np.int64),
        spin_pool.create_task_table(partition_count),
        weights.network is None,
    )


@contextlib.contextmanager
def _run_with_workers(state: _PhotoCodingState, weights: Weights) -> Iterator[Callable[[], int]]:
    """Start the workers, and yield a function that runs the kernel until it needs the coder."""
    advance = get_entry_point(_advance_state, state, 0)

    def resume_kernel() -> int:
        while (status := advance(state, 0)) == _NEEDS_NETWORK_OUTPUT:
            assert weights.network is not None
            lane_count = state.cursor[_PENDING]
            output = weights.network(state.buffer.features[:lane_count])
            state.heads.hidden[:lane_count] = output.reshape(state.heads.hidden[:lane_count].shape)
        return int(status)

    with spin_pool.start_workers(
        state.task_table,
        len(state.task_table) - 2,
        lambda thread_index: advance(state, thread_index),
    ):
        yield resume_kernel


@kernel
def _advance_state(state: _PhotoCodingState, thread_index: int) -> int:
    """On thread 0, run until the next return status. On other threads, run tasks until shutdown.

    For each wavefront, extract the features and run the trunk. Then, for each channel, predict the
    mixtures, search for the samples in rounds, and update the head.
    """
    cursor, buffer, mixtures = state.cursor, state.buffer, state.heads.mixtures
    round_index: Any = np.int64(0)  # With a literal, numba would compile the callees twice.
    while thread_index:
        round_index = spin_pool.wait_for_round(state.task_table, round_index)
        if round_index == spin_pool.SHUTDOWN:
            return _DONE
        _run_trunk_partitions(state, thread_index, round_index)
    while cursor[_STEP] < reconstruction.count_steps(buffer):
        step, channel, pending_count = cursor[_STEP], cursor[_CHANNEL], cursor[_PENDING]
        lane_count = reconstruction.get_wavefront(buffer, step)[1]
        if lane_count == 0:
            cursor[_STEP] += 1
        elif cursor[_STAGE] == _EXTRACT_FEATURES:
            context.extract_features(buffer, step)
            cursor[_STAGE], cursor[_PENDING] = _PREDICT, lane_count
            if not state.uses_kernel_trunk:
                return _NEEDS_NETWORK_OUTPUT
            spin_pool.start_round(state.task_table)
            _run_trunk_partitions(state, thread_index, state.task_table[0, 0])
            spin_pool.wait_for_tasks(state.task_table, len(state.task_table) - 1)
        elif cursor[_STAGE] == _PREDICT:
            context.compute_head_inputs(buffer, step, channel)
            heads.predict_mixtures(state.heads, buffer.head_inputs, channel, lane_count)
            search.start_search(state.search, buffer, mixtures, channel, lane_count)
            cursor[_STAGE], cursor[_PENDING] = _COMPUTE_WEIGHTS, lane_count
        elif cursor[_STAGE] == _COMPUTE_WEIGHTS:
            search.compute_bin_weights(
                state.search, mixtures, buffer.max_error, channel, pending_count
            )
            cursor[_STAGE] = _NARROW
            if state.image.size == 0:
                return pending_count
            _emit_intervals(state, step, channel, pending_count)
            if cursor[_INTERVALS] >= _MIN_BATCH_INTERVALS:
                return _BUFFER_FULL
        else:
            cursor[_STAGE] = _COMPUTE_WEIGHTS
            cursor[_PENDING] = search.narrow_intervals(state.search, buffer, channel, pending_count)
            if cursor[_PENDING] == 0:
                heads.update_heads(state.heads, buffer.head_inputs, channel, lane_count)
                cursor[_STAGE], cursor[_CHANNEL] = _PREDICT, channel + 1
            if cursor[_CHANNEL] == state.image.shape[2]:
                context.fill_gray_channels(buffer, step, state.image.shape[2])
                reconstruction.commit_wavefront(buffer, step)
                cursor[_STAGE], cursor[_CHANNEL], cursor[_STEP] = _EXTRACT_FEATURES, 0, step + 1
    return _DONE


@jit_helper
def _run_trunk_partitions(state: _PhotoCodingState, thread_index: int, round_index: int) -> None:
    """Run the trunk on a wavefront's unclaimed partitions, starting at `thread_index`."""
    features, hidden, partition_count = (
        state.buffer.features,
        state.heads.hidden,
        len(state.task_table) - 1,
    )
    for offset in range(partition_count):
        partition = (thread_index + offset) % partition_count
        if spin_pool.claim_task(state.task_table, round_index, partition):
            lane_count = state.cursor[_PENDING]
            partition_size = -(-lane_count // (partition_count * TILE_ROWS)) * TILE_ROWS
            start_lane, stop_lane = (
                partition * partition_size,
                min((partition + 1) * partition_size, lane_count),
            )
            trunk.run_trunk(
                state.trunk, features, state.activations, state.sums, hidden, start_lane, stop_lane
            )
            spin_pool.complete_task(state.task_table, round_index, partition)


@jit_inline
def _emit_intervals(state: _PhotoCodingState, step: int, channel: int, pending_count: int) -> None:
    image, intervals, offset = state.image, state.intervals, state.cursor[_INTERVALS]
    top_row = reconstruction.get_wavefront(state.buffer, step)[0]
    for row in range(pending_count):
        y = top_row + state.search.pending[row]
        x = step - 2 * y
        start, width = search.select_partition(
            state.search, state.buffer, row, np.int64(image[y, x, channel])
        )
        intervals[0, offset + row], intervals[1, offset + row] = start, width
        intervals[2, offset + row] = (y * image.shape[1] + x) * image.shape[2] + channel
    state.cursor[_INTERVALS] += pending_count
