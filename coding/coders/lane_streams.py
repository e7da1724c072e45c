"""The finished ANS streams of many lanes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from bitfold.coding.coders.base import PRECISION_BITS


def get_word_capacity(interval_count: int) -> int:
    """Return an upper bound on the 32-bit words of a stack that holds this many intervals.

    An interval costs at most `PRECISION_BITS` bits, and rounding adds less than 1/128 bit to it.
    """
    return (interval_count * PRECISION_BITS + interval_count // 128) // 32 + 3


@dataclass(frozen=True)
class LaneStreams:
    """Each lane's stream: the words of an `AnsCoder`, little-endian, less trailing zero bytes.

    Attributes:
        data: uint8 (total bytes,), the streams in the order of the lanes.
        byte_counts: int64 (lanes,), the length of each.
    """

    data: np.ndarray
    byte_counts: np.ndarray

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Return the lanes of all `parts`, in order."""
        data = np.concatenate([part.data for part in parts])
        return cls(data, np.concatenate([part.byte_counts for part in parts]))

    def slice_lanes(self, start: int, stop: int) -> Self:
        """Return a view of the lanes from `start` up to `stop`."""
        offset, byte_counts = self.byte_counts[:start].sum(), self.byte_counts[start:stop]
        return type(self)(self.data[offset : offset + byte_counts.sum()], byte_counts)
