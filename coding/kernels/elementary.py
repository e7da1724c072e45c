"""Elementary functions of float32 values, built from operations that IEEE 754 defines exactly.

Each function takes a float32 scalar `x` inside a numba kernel, and a float32 tensor in Python.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from bitfold.coding.kernels.jit import f32, jit_inline, kernel
from bitfold.coding.kernels.parallel import parallel_for
from bitfold.coding.kernels.primitives import (
    ROUNDING_OFFSET,
    Real,
    divide,
    from_bits,
    rounded_sqrt,
    to_bits,
    to_float32,
    to_float64,
    where,
)

ZERO, HALF, ONE, TWO, INF, NAN = (f32(value) for value in (0, 0.5, 1, 2, math.inf, math.nan))
_LN2_HIGH = f32(0.693359375)  # Nine bits, so that its multiples are exact.
_LN2_LOW = f32(0.6931471805599453 - 0.693359375)
_EXP_RANGE = f32(-87), f32(88.37)  # The range in which 2^n is a normal number.
_SQRT_HALF_BITS = 0x3F3504F3

# Taylor coefficients, highest power first. Those of erfc are a least-squares fit.
_EXP_COEFFICIENTS = tuple(f32(1 / math.factorial(n)) for n in range(7, 1, -1))
_LOG_COEFFICIENTS = tuple(f32(2 / n) for n in range(9, 0, -2))
_SIN_COEFFICIENTS = tuple(f32((-1) ** n / math.factorial(2 * n + 1)) for n in range(6, -1, -1))
_ERF_COEFFICIENTS = tuple(
    f32(1.1283791670955126 * (-1) ** n / (math.factorial(n) * (2 * n + 1)))
    for n in range(6, -1, -1)
)
_ERFC_COEFFICIENTS = (
    *(f32(c) for c in (-0.0585471927, 0.0481174985, 0.0951407007, -0.102940609, -0.171847927)),
    *(f32(c) for c in (0.145736252, 0.558938512, 0.687161056, 0.510791376)),
)


def apply_to_array(function: Callable[[Real], Real], values: np.ndarray) -> np.ndarray:
    """Return `function` (of this module) applied to each item of C-ordered float32 `values`."""
    results = np.empty(values.shape, f32)
    value_count = values.size
    parallel_for(
        _compile_elementwise_kernel(function),
        value_count,
        value_count // 2,
        values.reshape(-1),
        results.reshape(-1),
    )
    return results


@cache
def _compile_elementwise_kernel(function: Callable[[Real], Real]) -> Any:
    def apply_to_range(values: np.ndarray, results: np.ndarray, start: int, stop: int) -> None:
        values, results = values[start:stop], results[start:stop]
        for index in range(len(values)):
            results[index] = function(values[index])

    apply_to_range.__qualname__ = f"apply_{function.__name__}"  # Part of the disk cache's key.
    return kernel(apply_to_range)


@jit_inline
def _evaluate_polynomial(x: Real, coefficients: Any) -> Real:
    total = x * coefficients[0] + coefficients[1]
    for coefficient in coefficients[2:]:
        total = total * x + coefficient
    return total


@jit_inline
def _decompose_exp(x: Real) -> tuple[Real, Real]:
    """Return 2^n and e^r - 1, where x = n ln 2 + r."""
    x = where(x < _EXP_RANGE[0], _EXP_RANGE[0], where(x > _EXP_RANGE[1], _EXP_RANGE[1], x))
    rounded = x * f32(1.4426950408889634) + ROUNDING_OFFSET
    n = rounded - ROUNDING_OFFSET
    r = (x - n * _LN2_HIGH) - n * _LN2_LOW
    return from_bits(((to_bits(rounded) + 127) & 255) << 23), r + r * r * _evaluate_polynomial(
        r, _EXP_COEFFICIENTS
    )


@jit_inline
def exp(x: Real) -> Real:
    """e^x: zero below -87, and infinite above 88.37."""
    power, expm1_r = _decompose_exp(x)
    return where(x < _EXP_RANGE[0], ZERO, where(x > _EXP_RANGE[1], INF, (expm1_r + ONE) * power))


@jit_inline
def expm1(x: Real) -> Real:
    """e^x - 1, accurate near zero."""
    power, expm1_r = _decompose_exp(x)
    return where(x > _EXP_RANGE[1], INF, expm1_r * power + (power - ONE))


@jit_inline
def _decompose_log(x: Real) -> tuple[Real, Real]:
    """Return n and ln m, where x = 2^n m and 1/√2 <= m < √2. ln m carries infinities and NaN."""
    is_subnormal = x < f32(2.0**-126)
    bit_pattern = to_bits(where(is_subnormal, x * f32(2.0**24), x))
    exponent = ((bit_pattern & 0x7FFFFFFF) - _SQRT_HALF_BITS) >> 23
    m = from_bits((bit_pattern & 0x7FFFFFFF) - exponent * (1 << 23))
    n = from_bits(exponent + 0x4B400000) - where(
        is_subnormal, ROUNDING_OFFSET + f32(24), ROUNDING_OFFSET
    )
    s = divide(m - ONE, m + ONE)
    special = where(x == ZERO, -INF, where(x < ZERO, NAN, x))
    return n, where(
        (x > ZERO) & (x < INF), s * _evaluate_polynomial(s * s, _LOG_COEFFICIENTS), special
    )


@jit_inline
def log(x: Real) -> Real:
    """The natural logarithm."""
    n, log_mantissa = _decompose_log(x)
    return n * _LN2_HIGH + (n * _LN2_LOW + log_mantissa)


@jit_inline
def log2(x: Real) -> Real:
    """The base-2 logarithm, exact at powers of two."""
    n, log_mantissa = _decompose_log(x)
    return n + log_mantissa * f32(1.4426950408889634)


@jit_inline
def log1p(x: Real) -> Real:
    """ln(1 + x), accurate near zero: the quotient undoes the rounding of 1 + x."""
    u = x + ONE
    return where((u == ONE) | (u == INF), x, log(u) * divide(x, u - ONE))


@jit_inline
def sqrt(x: Real) -> Real:
    """The square root, correctly rounded."""
    return rounded_sqrt(x)


@jit_inline
def rsqrt(x: Real) -> Real:
    """1 / √x."""
    return divide(ONE, rounded_sqrt(x))


@jit_inline
def sigmoid(x: Real) -> Real:
    """1 / (1 + e^-x), with full relative accuracy in the lower tail."""
    exp_negative = exp(-abs(x))
    return divide(where(x < ZERO, exp_negative, ONE), exp_negative + ONE)


@jit_inline
def tanh(x: Real) -> Real:
    """The hyperbolic tangent."""
    t = expm1(abs(x) * -TWO)
    return divide(where(x < ZERO, t, -t), t + TWO)


@jit_inline
def softplus(x: Real) -> Real:
    """ln(1 + e^x)."""
    return where(x < ZERO, ZERO, x) + log1p(exp(-abs(x)))


@jit_inline
def silu(x: Real) -> Real:
    """x sigmoid(x)."""
    return x * sigmoid(x)


@jit_inline
def elu(x: Real) -> Real:
    """x above zero, and e^x - 1 below."""
    return where(x > ZERO, x, expm1(x))


@jit_inline
def erfc(x: Real) -> Real:
    """1 - erf(x), with relative accuracy in the upper tail."""
    t = divide(TWO, abs(x) + TWO)
    tail = t * _evaluate_polynomial(t - HALF, _ERFC_COEFFICIENTS) * exp(-(x * x))
    return where(x < ZERO, -tail + TWO, tail)


@jit_inline
def erf(x: Real) -> Real:
    """The error function."""
    return where(abs(x) < HALF, x * _evaluate_polynomial(x * x, _ERF_COEFFICIENTS), -erfc(x) + ONE)


@jit_inline
def ndtr(x: Real) -> Real:
    """The standard normal distribution function."""
    return erfc(x * f32(-0.7071067811865476)) * HALF


@jit_inline
def gelu(x: Real) -> Real:
    """x Φ(x)."""
    return x * ndtr(x)


@jit_inline
def gelu_tanh(x: Real) -> Real:
    """The tanh approximation of `gelu`."""
    return x * sigmoid((x + x * x * x * f32(0.044715)) * f32(1.5957691216057308))


@jit_inline
def _compute_sine_of_turns(turns: Real) -> Real:
    """Return sin(2π turns). `turns` is float64, which preserves the fraction of a large angle."""
    fraction = turns - ((turns + 1.5 * 2.0**52) - 1.5 * 2.0**52)
    folded = where(
        fraction > 0.25, 0.5 - fraction, where(fraction < -0.25, -0.5 - fraction, fraction)
    )
    angle = to_float32(folded * 6.283185307179586)
    return angle * _evaluate_polynomial(angle * angle, _SIN_COEFFICIENTS)


@jit_inline
def sin(x: Real) -> Real:
    """The sine."""
    return _compute_sine_of_turns(to_float64(x) * 0.15915494309189535)


@jit_inline
def cos(x: Real) -> Real:
    """The cosine."""
    return _compute_sine_of_turns(to_float64(x) * 0.15915494309189535 + 0.25)
