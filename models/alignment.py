"""The boundaries at which an autoregressive model's sequences start, in coding and in training."""

import itertools
import operator
from collections.abc import Sequence


def get_alignment(shape: Sequence[int], max_length: int) -> int:
    """Return the size of the largest subarray (an item, a row, a pixel) that fits in a sequence.

    Args:
        shape: The shape of an array that is read in raster order.
        max_length: The maximum length of a sequence, in symbols.

    Returns:
        The largest product of trailing dimensions of `shape` in [1, `max_length`], or else 1.
    """
    sizes = itertools.accumulate(reversed(shape), operator.mul, initial=1)
    return max(size for size in sizes if size <= max(1, max_length))
