"""The streams of `parallel_ans`, written and read by CPU kernels that need no torch."""

from typing import NamedTuple, Self

import numpy as np

from bitfold.coding.coders.ans_arithmetic import pop_interval, push_interval
from bitfold.coding.coders.lane_streams import LaneStreams, get_word_capacity
from bitfold.coding.kernels.jit import jit_inline, kernel


def encode_lanes(starts: np.ndarray, widths: np.ndarray) -> LaneStreams:
    """Return the streams from which a decoder pops these intervals, first row first.

    Args:
        starts: C-ordered int32 (intervals, lanes), at least 0.
        widths: The same, from 1 to `TOTAL_FREQUENCY - starts`. `TOTAL_FREQUENCY` skips an interval.
    """
    interval_count, lane_count = starts.shape
    words = np.zeros((lane_count, get_word_capacity(interval_count)), "<u4")
    byte_counts = np.empty(lane_count, np.int64)
    _push_lanes(starts, widths, words, byte_counts)
    rows = words.view(np.uint8)[:, : byte_counts.max()]
    return LaneStreams(rows[np.arange(rows.shape[1]) < byte_counts[:, None]], byte_counts)


@kernel
def _push_lanes(
    starts: np.ndarray, widths: np.ndarray, words: np.ndarray, byte_counts: np.ndarray
) -> None:
    for lane in range(len(words)):
        high = low = word_count = np.int64(0)
        for index in range(len(starts) - 1, -1, -1):
            words[lane, word_count] = low
            start, width = np.int64(starts[index, lane]), np.int64(widths[index, lane])
            high, low, emits_word = push_interval(high, low, start, width)
            word_count += emits_word
        words[lane, word_count], words[lane, word_count + 1] = low, high
        byte_counts[lane], top_word = 4 * (word_count + (high > 0)), high if high else low
        for shift in range(0, 32, 8):
            byte_counts[lane] += top_word >> shift > 0


class ArrayStacks(NamedTuple):
    """A decoder's `LaneStacks` as arrays. A lane's quantile is `low[lane] & QUANTILE_MASK`."""

    high: np.ndarray
    low: np.ndarray
    word_counts: np.ndarray
    words: np.ndarray  # uint32 (lanes, capacity)

    @classmethod
    def from_streams(cls, streams: LaneStreams) -> Self:
        """Return the stacks that hold `streams`."""
        word_counts = (streams.byte_counts + 3) // 4
        words = np.zeros((len(word_counts), word_counts.max() + 1), "<u4")
        rows = words.view(np.uint8)
        rows[np.arange(rows.shape[1]) < streams.byte_counts[:, None]] = streams.data
        limbs = []
        for min_word_count in (2, 1):
            reads_word = word_counts >= min_word_count
            top_words = words[np.arange(len(words)), word_counts - 1].astype(np.int64)
            limbs.append(top_words * reads_word)
            word_counts -= reads_word
        return cls(limbs[0], limbs[1], word_counts, words)

    def is_empty(self) -> np.ndarray:
        """Return bool (lanes,). After a lane's last pop, False means that it is damaged."""
        result: np.ndarray = (self.high | self.low | self.word_counts) == 0
        return result


@jit_inline
def pop_lane(stacks: ArrayStacks, lane: int, start: int, width: int) -> None:
    """In a kernel: pop the interval that holds the quantile of `lane`."""
    word_count = stacks.word_counts[lane]
    top_word = np.int64(stacks.words[lane, max(word_count - 1, 0)])
    stacks.high[lane], stacks.low[lane], reads_word = pop_interval(
        stacks.high[lane], stacks.low[lane], start, width, top_word, word_count > 0
    )
    stacks.word_counts[lane] = word_count - reads_word
