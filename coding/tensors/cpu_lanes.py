"""CPU kernels that push and pop a level on ANS stacks. Its digit i uses lane i mod lane_count."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from bitfold.coding.coders.ans_arithmetic import QUANTILE_MASK
from bitfold.coding.coders.base import PRECISION_BITS
from bitfold.coding.coders.lane_streams import LaneStreams, get_word_capacity
from bitfold.coding.coders.parallel_ans_kernels import ArrayStacks, pop_lane
from bitfold.coding.kernels.jit import kernel
from bitfold.coding.kernels.parallel import parallel_for
from bitfold.coding.tensors.cpu_digits import (
    WORK_PER_DIGIT,
    LevelArrays,
    decode_digit,
    get_arrays,
    get_unfinished_indices,
)
from bitfold.coding.tensors.levels import Intervals, Level

_GROUP_SIZE = 32  # Lanes that stay on one thread, so that threads share few cache lines.


def allocate_stacks(lane_count: int, word_capacity: int) -> ArrayStacks:
    """Return empty stacks."""
    high, low, word_counts = np.zeros((3, lane_count), np.int64)
    return ArrayStacks(high, low, word_counts, np.empty((lane_count, word_capacity), "<u4"))


def encode_lanes(levels: Sequence[Intervals], lane_count: int) -> LaneStreams:
    """Return the streams from which a decoder pops `levels` in order."""
    step_count = sum(-(-len(level.starts) // lane_count) for level in levels)
    stacks = allocate_stacks(lane_count, get_word_capacity(step_count))
    push_levels(stacks, levels)
    byte_counts = np.empty(lane_count, np.int64)
    data = np.empty(4 * (stacks.word_counts.sum() + 2 * lane_count), np.uint8)
    return LaneStreams(data[: _write_streams(stacks, data, byte_counts)], byte_counts)


def load_stacks(streams: LaneStreams) -> ArrayStacks:
    """Return the stacks that hold `streams`."""
    stacks = allocate_stacks(len(streams.byte_counts), streams.byte_counts.max() // 4 + 3)
    _read_streams(stacks, streams.data, streams.byte_counts)
    return stacks


def push_levels(stacks: ArrayStacks, levels: Sequence[Intervals]) -> None:
    """Push `levels`, last digit first. The caller ensures that `stacks` has the capacity."""
    for level in reversed(levels):
        starts, widths = level.starts.numpy(force=True), level.widths.numpy(force=True)
        parallel_for(
            _push_intervals, _count_groups(stacks), len(starts) * 2, stacks, starts, widths
        )


def pop_level(stacks: ArrayStacks, level: Level) -> Tensor:
    """Pop one digit of each symbol. Return the indices of those that have another."""
    arrays = get_arrays(level)
    parallel_for(
        _pop_digits, _count_groups(stacks), len(level.symbols) * WORK_PER_DIGIT, stacks, arrays
    )
    return get_unfinished_indices(arrays)


def _count_groups(stacks: ArrayStacks) -> int:
    return -(-len(stacks.low) // _GROUP_SIZE)


@kernel
def _push_intervals(
    stacks: ArrayStacks, starts: np.ndarray, widths: np.ndarray, first_group: int, stop_group: int
) -> None:
    lane_count = len(stacks.low)
    stop_lane = min(stop_group * _GROUP_SIZE, lane_count)
    for offset in range((len(starts) - 1) // lane_count * lane_count, -1, -lane_count):
        for lane in range(first_group * _GROUP_SIZE, min(stop_lane, len(starts) - offset)):
            # `push_interval` with one unsigned division in place of two signed ones.
            state = np.uint64(stacks.high[lane] << 32 | stacks.low[lane])
            start, width = np.uint64(starts[offset + lane]), np.uint64(widths[offset + lane])
            if state >> np.uint64(64 - PRECISION_BITS) >= width:
                stacks.words[lane, stacks.word_counts[lane]] = stacks.low[lane]
                stacks.word_counts[lane] += 1
                state >>= np.uint64(32)
            state = (state // width << np.uint64(PRECISION_BITS)) + state % width + start
            stacks.high[lane], stacks.low[lane] = state >> np.uint64(32), np.uint32(state)


@kernel
def _pop_digits(
    stacks: ArrayStacks, arrays: LevelArrays, first_group: int, stop_group: int
) -> None:
    lane_count, count = len(stacks.low), len(arrays[3])
    stop_lane = min(stop_group * _GROUP_SIZE, lane_count)
    for offset in range(0, count, lane_count):
        for lane in range(first_group * _GROUP_SIZE, min(stop_lane, count - offset)):
            start, width = decode_digit(arrays, offset + lane, stacks.low[lane] & QUANTILE_MASK)
            pop_lane(stacks, lane, start, width)


@kernel
def _write_streams(stacks: ArrayStacks, data: np.ndarray, byte_counts: np.ndarray) -> int:
    end = 0
    for lane in range(len(byte_counts)):
        start, words, word_count = end, stacks.words[lane], stacks.word_counts[lane]
        words[word_count], words[word_count + 1] = stacks.low[lane], stacks.high[lane]
        for index in range(word_count + 2):
            for shift in range(0, 32, 8):
                data[end] = words[index] >> shift & 255
                end += 1
        while end > start and data[end - 1] == 0:
            end -= 1
        byte_counts[lane] = end - start
    return end


@kernel
def _read_streams(stacks: ArrayStacks, data: np.ndarray, byte_counts: np.ndarray) -> None:
    start = 0
    for lane in range(len(byte_counts)):
        words, word_count = stacks.words[lane], max((byte_counts[lane] + 3) // 4, 2)
        words[:word_count] = 0
        for index in range(byte_counts[lane]):
            words[index >> 2] |= np.int64(data[start + index]) << 8 * (index & 3)
        stacks.low[lane], stacks.high[lane] = words[word_count - 2], words[word_count - 1]
        stacks.word_counts[lane] = word_count - 2
        start += byte_counts[lane]
