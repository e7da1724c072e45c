"""One step of constriction's `AnsCoder`, for int64 tensors in Python and for scalars in a kernel.

torch has no uint64 arithmetic, so the 64-bit state is two limbs, `high` and `low`, each below 2^32.
The interval [0, `TOTAL_FREQUENCY`) changes no state, and pads a lane that has ended.
"""

from typing import Any

from bitfold.coding.coders.base import TOTAL_FREQUENCY
from bitfold.coding.kernels.jit import jit_inline
from bitfold.coding.kernels.primitives import where

Integer = Any  # An int64 tensor or, inside a kernel, an int64 scalar.

WORD_MASK = (1 << 32) - 1
QUANTILE_MASK = TOTAL_FREQUENCY - 1


@jit_inline
def push_interval(
    high: Integer, low: Integer, start: Integer, width: Integer
) -> tuple[Integer, Integer, Integer]:
    """Return the new `high` and `low`, and whether the old `low` goes to the stack's words."""
    emits_word = (high >> 8) >= width
    high, low = where(emits_word, 0, high), where(emits_word, high, low)
    upper = (high << 16) | (low >> 16)
    upper_quotient = upper // width
    lower = ((upper - upper_quotient * width) << 16) | (low & 0xFFFF)
    lower_quotient = lower // width
    quotient = (upper_quotient << 16) + lower_quotient
    quantile = lower - lower_quotient * width + start
    return quotient >> 8, ((quotient & 255) << 24) | quantile, emits_word


@jit_inline
def pop_interval(
    high: Integer, low: Integer, start: Integer, width: Integer, top_word: Integer, has_word: Any
) -> tuple[Integer, Integer, Integer]:
    """Return the new `high` and `low`, and whether they took `top_word` off the stack's words.

    The interval must hold the quantile `low & QUANTILE_MASK`.
    """
    upper = high * width
    lower = (low >> 24) * width + (low & QUANTILE_MASK) - start + ((upper & QUANTILE_MASK) << 8)
    high, low = (upper >> 24) + (lower >> 32), lower & WORD_MASK
    reads_word = (high == 0) & has_word
    return where(reads_word, low, high), where(reads_word, top_word, low), reads_word
