"""One ANS stack for each lane, in tensor operations on any device.

Each lane's words equal those of constriction's `AnsCoder`. `push`, `get_quantiles` and `pop` have
static shapes, update their tensors in place and never synchronize with the host, so they can be
traced and replayed as a CUDA graph. `parallel_ans_kernels` gives the same streams without torch.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from bitfold.coding.coders.ans_arithmetic import (
    QUANTILE_MASK,
    WORD_MASK,
    pop_interval,
    push_interval,
)
from bitfold.coding.coders.lane_streams import LaneStreams, get_word_capacity


class LaneStacks(NamedTuple):
    """The stacks of a batch of lanes. Last in, first out: push a lane's last symbol first.

    Attributes:
        high: int64 (lanes,), the upper 32 bits of each state.
        low: int64 (lanes,), the lower 32 bits.
        word_counts: int64 (lanes,), how many words lie below each state.
        words: int32 (lanes, capacity), their bit patterns, bottom first.
    """

    high: Tensor
    low: Tensor
    word_counts: Tensor
    words: Tensor

    @classmethod
    def allocate(cls, lane_count: int, interval_count: int, device: torch.device | str) -> Self:
        """Return empty stacks, each of which can hold `interval_count` intervals."""
        high, low, word_counts = (
            torch.zeros(lane_count, dtype=torch.int64, device=device) for _ in range(3)
        )
        words = high.new_zeros(lane_count, get_word_capacity(interval_count), dtype=torch.int32)
        return cls(high, low, word_counts, words)

    def clear(self) -> None:
        """Empty every stack."""
        for tensor in self:
            tensor.zero_()

    def push(self, starts: Tensor, widths: Tensor) -> None:
        """Push one interval of [0, `TOTAL_FREQUENCY`) on each stack.

        Args:
            starts: Integer (lanes,), at least 0.
            widths: Integer (lanes,), from 1 to `TOTAL_FREQUENCY - starts`. The full interval
                skips a lane.
        """
        high, low, emits_word = push_interval(self.high, self.low, starts.long(), widths.long())
        self.words.scatter_(1, self.word_counts[:, None], self.low.int()[:, None])
        self._update(high, low, self.word_counts + emits_word.long())

    def get_quantiles(self) -> Tensor:
        """Return int64 (lanes,): a point of the interval that is on top of each stack."""
        return self.low & QUANTILE_MASK

    def pop(self, starts: Tensor, widths: Tensor) -> None:
        """Undo `push`. Each interval must hold its lane's value of `get_quantiles`."""
        high, low, reads_word = pop_interval(
            self.high,
            self.low,
            starts.long(),
            widths.long(),
            self._get_top_words(),
            self.word_counts > 0,
        )
        self._update(high, low, self.word_counts - reads_word.long())

    def is_empty(self) -> Tensor:
        """Return bool (lanes,). After a lane's last `pop`, False means that it is damaged."""
        return (self.high | self.low | self.word_counts) == 0

    def to_streams(self) -> LaneStreams:
        """Copy the streams, and nothing else, to the host. The stacks keep their contents."""
        for offset, limb in enumerate((self.low, self.high)):
            self.words.scatter_(1, self.word_counts[:, None] + offset, limb.int()[:, None])
        shifts = torch.arange(0, 32, 8, device=self.low.device)
        top_word = torch.where(self.high > 0, self.high, self.low)
        byte_counts = 4 * (self.word_counts + (self.high > 0))
        byte_counts += (top_word[:, None] >> shifts > 0).sum(1)
        rows, is_used = self._select_bytes(byte_counts)
        return LaneStreams(rows[is_used].numpy(force=True), byte_counts.numpy(force=True))

    def load_streams(self, streams: LaneStreams) -> None:
        """Replace the contents of the first stacks by `streams`, and empty the others.

        No stream may exceed the capacity; `parse_streams` checks that.
        """
        self.clear()
        byte_counts = torch.zeros_like(self.word_counts)
        byte_counts[: len(streams.byte_counts)] = torch.tensor(streams.byte_counts)
        rows, is_used = self._select_bytes(byte_counts)
        rows[is_used] = torch.tensor(streams.data, device=rows.device)
        self.word_counts.copy_((byte_counts + 3) // 4)
        for limb, min_word_count in ((self.high, 2), (self.low, 1)):
            reads_word = self.word_counts >= min_word_count
            limb.copy_(torch.where(reads_word, self._get_top_words(), 0))
            self.word_counts.sub_(reads_word.long())

    def _select_bytes(self, byte_counts: Tensor) -> tuple[Tensor, Tensor]:
        """Return a uint8 view of `words` up to the longest stream, and a mask of the streams."""
        rows = self.words.view(torch.uint8)[:, : int(byte_counts.max())]
        return rows, torch.arange(rows.shape[1], device=rows.device) < byte_counts[:, None]

    def _get_top_words(self) -> Tensor:
        indices = (self.word_counts - 1).clamp(min=0)
        return self.words.gather(1, indices[:, None])[:, 0].long() & WORD_MASK

    def _update(self, high: Tensor, low: Tensor, word_counts: Tensor) -> None:
        self.high.copy_(high)
        self.low.copy_(low)
        self.word_counts.copy_(word_counts)
