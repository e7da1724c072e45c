"""Fast elementary functions, built from basic IEEE operations.

Each runs on vectors in a kernel and on float32 tensors in Python, with bitwise equal results.
"""

import math
from typing import Any

import numpy as np
from numba.extending import lower_builtin, type_callable

from bitfold.coding.kernels.jit import jit_inline
from bitfold.coding.kernels.simd import (
    FLOATS_IR,
    INTS_IR,
    VECTOR_WIDTH,
    Float32x16,
    float32x16,
    load,
)

LOG2_E = 1.4426950408889634
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127
_SQRT_2 = math.sqrt(2)
_ONE_HOT = np.eye(VECTOR_WIDTH + 1, VECTOR_WIDTH, dtype=np.float32)


def power_of_two(exponent: Float32x16) -> Float32x16:
    """Return 2ⁿ, where n is `exponent`, a float that holds an integer in [-126, 127]."""
    return ((exponent.int() + _EXPONENT_BIAS) << _MANTISSA_BITS).view(exponent.dtype)


def get_exponent(x: Float32x16) -> Float32x16:
    """Return ⌊log₂ x⌋ for a positive normal `x`."""
    return (x.frexp().exponent - 1).float()


for _function in (power_of_two, get_exponent):
    type_callable(_function)(lambda context: lambda x: float32x16 if x == float32x16 else None)


@lower_builtin(power_of_two, float32x16)
def _lower_power_of_two(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    biased = builder.add(
        builder.fptosi(values[0], INTS_IR), INTS_IR([_EXPONENT_BIAS] * VECTOR_WIDTH)
    )
    return builder.bitcast(builder.shl(biased, INTS_IR([_MANTISSA_BITS] * VECTOR_WIDTH)), FLOATS_IR)


@lower_builtin(get_exponent, float32x16)
def _lower_get_exponent(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    biased = builder.lshr(
        builder.bitcast(values[0], INTS_IR), INTS_IR([_MANTISSA_BITS] * VECTOR_WIDTH)
    )
    return builder.sitofp(builder.sub(biased, INTS_IR([_EXPONENT_BIAS] * VECTOR_WIDTH)), FLOATS_IR)


@jit_inline
def one_hot(position: int) -> Float32x16:
    """Return a vector with 1 at `position`, or all zeros if `position` is 16. Only for kernels."""
    return load(_ONE_HOT, position * VECTOR_WIDTH)


@jit_inline
def exp2(x: Float32x16) -> Float32x16:
    """2ˣ with relative error below 4e-6. x is clamped to [-60, 60], so no product is denormal."""
    x = x.clamp(-60.0, 60.0)
    exponent = x.round()
    f = x - exponent
    series = (((f * 0.0013333558 + 0.0096181291) * f + 0.055504109) * f + 0.24022651) * f
    return ((series + 0.69314718) * f + 1.0) * power_of_two(exponent)


@jit_inline
def exp(x: Float32x16) -> Float32x16:
    """eˣ, computed with `exp2`."""
    return exp2(x * LOG2_E)


@jit_inline
def log2(x: Float32x16) -> Float32x16:
    """log₂ x within 1e-5, for x in [2⁻¹²⁰, 2¹²⁰], by the series of artanh around 1."""
    exponent = get_exponent(x * _SQRT_2)
    mantissa = x * power_of_two(-exponent)
    z = (mantissa - 1.0) / (mantissa + 1.0)
    square = z * z
    return ((square * 0.59897 + 0.96147) * square + 2.8853913) * z + exponent


@jit_inline
def sigmoid(x: Float32x16) -> Float32x16:
    """1 / (1 + e⁻ˣ) with relative error below 1e-5, including in the lower tail."""
    odds = exp(x)
    return odds / (odds + 1.0)


@jit_inline
def tanh(x: Float32x16) -> Float32x16:
    """tanh x within 0.0013 and inside (-1, 1): a Padé approximant, for 8-bit activations."""
    x = x.clamp(-3.6, 3.6)
    square = x * x
    return ((square + 105.0) * square + 945.0) * x / ((square * 15.0 + 420.0) * square + 945.0)
