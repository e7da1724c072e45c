"""Conversions and clamping that give the same bits on tensors in Python and scalars in a kernel."""

from typing import Any

import numpy as np
from numba.extending import overload

from bitfold.coding.kernels.jit import jit_inline
from bitfold.coding.kernels.primitives import to_bits, to_float32, where

Integer = Any  # An int64 tensor or, inside a kernel, an int64 scalar.
Float = Any  # The same for float64.

LOG2_FRACTION_BITS = 23


def to_float(x: Any) -> Float:
    """Convert to float64."""
    return x.double()


@overload(to_float, jit_options={"forceinline": True})
def _to_float(x: Any) -> Any:
    def convert(x: Any) -> Any:
        return np.float64(x)

    return convert


def to_integer(x: Any) -> Integer:
    """Convert to int64, rounding toward zero. `x` must be in range."""
    return x.long()


@overload(to_integer, jit_options={"forceinline": True})
def _to_integer(x: Any) -> Any:
    def convert(x: Any) -> Any:
        return np.int64(x)

    return convert


@jit_inline
def clamp(x: Any, minimum: Any, maximum: Any) -> Any:
    """Limit `x` to [`minimum`, `maximum`]. NaN becomes `minimum`."""
    x = where(x > minimum, x, minimum)
    return where(x < maximum, x, maximum)


@jit_inline
def approximate_log2(x: Integer) -> Integer:
    """Return log2 of 1 <= `x` <= 2^24 in fixed point, linear between powers of two."""
    return to_integer(to_bits(to_float32(to_float(x)))) - (127 << LOG2_FRACTION_BITS)
