"""Elementwise operations and ranges that torch may fuse or reorder, as separately rounded steps.

A function that names a torch function takes the same arguments.
"""

import math
from typing import Any

import torch
from torch import Tensor

from bitfold.coding.exact.tensors import apply_elementwise
from bitfold.coding.kernels import elementary
from bitfold.coding.kernels.primitives import as_tensor, divide

Operand = Any  # A tensor or a Python number.
_EXPONENT_BITS = 7


def add(a: Operand, b: Operand, alpha: float = 1) -> Tensor:
    """a + alpha b, never as a fused multiply-add."""
    return torch.add(a, b if alpha == 1 else b * alpha)


def subtract(a: Operand, b: Operand, alpha: float = 1) -> Tensor:
    """a - alpha b."""
    return torch.sub(a, b if alpha == 1 else b * alpha)


def multiply(a: Operand, b: Operand) -> Tensor:
    """a b. A complex product, as in some rotary embeddings, is computed from real products."""
    if all(x.is_complex() if isinstance(x, Tensor) else isinstance(x, complex) for x in (a, b)):
        return torch.complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)
    return torch.mul(a, b)


def polar(magnitude: Tensor, angle: Tensor) -> Tensor:
    """`torch.polar`."""
    return torch.complex(
        *(magnitude * apply_elementwise(f, angle) for f in (elementary.cos, elementary.sin))
    )


def div(a: Operand, b: Operand, *, rounding_mode: str | None = None) -> Tensor:
    """`torch.div`."""
    dtype = torch.result_type(a, b)
    if rounding_mode and not dtype.is_floating_point:
        return torch.div(a, b, rounding_mode=rounding_mode)
    dtype = dtype if dtype.is_floating_point else torch.float32
    result = divide(*(x.to(dtype) if isinstance(x, Tensor) else x for x in (a, b)))
    return getattr(result, rounding_mode)() if rounding_mode else result


def remainder(rounding_mode: str, a: Operand, b: Operand) -> Tensor:
    """`torch.remainder` if `rounding_mode` is "floor", and `torch.fmod` if it is "trunc"."""
    return a - div(a, b, rounding_mode=rounding_mode) * b


def round_decimals(x: Tensor, *, decimals: int = 0) -> Tensor:
    """`torch.round`."""
    factor = 10 ** abs(decimals)
    if decimals < 0:
        return divide(x, factor).round() * factor
    return divide((x * factor).round(), factor) if decimals else x.round()


def power(base: Operand, exponent: Operand) -> Tensor:
    """`torch.pow`. Integer exponents up to 127 use multiplication, and the others exp and log."""
    dtype = torch.result_type(base, exponent)
    if not dtype.is_floating_point:
        return torch.pow(base, exponent)
    reference = (base if isinstance(base, Tensor) else exponent).to(dtype)
    base = as_tensor(base, reference).to(dtype)
    if not isinstance(exponent, Tensor):
        if abs(exponent) == 0.5:
            return apply_elementwise(elementary.sqrt if exponent > 0 else elementary.rsqrt, base)
        if abs(exponent) in range(1, 9):
            result = base * base if abs(exponent) > 1 else base.clone()
            for _ in range(2, int(abs(exponent))):
                result *= base
            return result if exponent > 0 else divide(1, result)
    exponent = as_tensor(exponent, reference).to(dtype)
    magnitude = apply_elementwise(
        elementary.exp, exponent * apply_elementwise(elementary.log, base.abs())
    )
    half = exponent * 0.5
    sign = torch.where(half == half.floor(), 1, torch.where(exponent % 1 == 0, -1, math.nan))
    is_small_integer = (exponent == exponent.floor()) & (exponent.abs() < 1 << _EXPONENT_BITS)
    multiplied = _compute_integer_power(base, torch.where(is_small_integer, exponent, 0).long()).to(
        dtype
    )
    return torch.where(
        is_small_integer, multiplied, torch.where(base < 0, magnitude * sign, magnitude)
    )


def _compute_integer_power(base: Tensor, exponent: Tensor) -> Tensor:
    """Exponentiate by squaring in float64, so that 2.0 ** 13 is exactly 8192."""
    square, absolute_exponent = base.double(), exponent.abs()
    result = torch.ones_like(square)
    for bit in range(_EXPONENT_BITS):
        result = torch.where(absolute_exponent >> bit & 1 == 1, result * square, result)
        square = square * square
    return torch.where(exponent < 0, divide(1, result), result)


def softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    """`torch.nn.functional.softplus`. Above the default threshold it equals x in float32."""
    if beta == 1 and threshold >= 20:
        return apply_elementwise(elementary.softplus, x)
    return torch.where(
        x * beta > threshold, x, divide(apply_elementwise(elementary.softplus, x * beta), beta)
    )


def elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    """`torch.nn.functional.elu`, with the `scale` and `input_scale` that give SELU and CELU."""
    if alpha == scale == input_scale == 1:
        return apply_elementwise(elementary.elu, x)
    return (
        torch.where(x > 0, x, apply_elementwise(elementary.expm1, x * input_scale) * alpha) * scale
    )


def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    """`torch.nn.functional.gelu`."""
    return apply_elementwise(elementary.gelu_tanh if approximate == "tanh" else elementary.gelu, x)


def glu(x: Tensor, dim: int = -1) -> Tensor:
    """`torch.nn.functional.glu`."""
    values, gates = x.chunk(2, dim)
    return values * apply_elementwise(elementary.sigmoid, gates)


def hard_sigmoid(x: Tensor) -> Tensor:
    """`torch.nn.functional.hardsigmoid`."""
    return divide((x + 3).clamp(0, 6), 6)


def log_add_exp(a: Tensor, b: Tensor) -> Tensor:
    """`torch.logaddexp`."""
    negative_distance = torch.where(a == b, 0, -(a - b).abs())
    return torch.maximum(a, b) + apply_elementwise(elementary.softplus, negative_distance)


def logit(x: Tensor, eps: float | None = None) -> Tensor:
    """`torch.logit`."""
    x = x if eps is None else x.clamp(eps, 1 - eps)
    return apply_elementwise(elementary.log, x / (1 - x))


def _build_progression(
    start: float, step: float, value_count: int, options: dict[str, Any]
) -> Tensor:
    steps = torch.arange(value_count, dtype=torch.float64, device=options.get("device"))
    return (steps * step + start).to(options.get("dtype") or torch.float32)


def arange(*bounds: float, **options: Any) -> Tensor:
    """`torch.arange`."""
    if all(isinstance(bound, int) for bound in bounds):
        integers = torch.arange(*bounds, device=options.get("device"))
        return integers.to(options.get("dtype") or torch.int64)
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    return _build_progression(start, step, math.ceil((stop - start) / step), options)


def linspace(start: float, stop: float, value_count: int, **options: Any) -> Tensor:
    """`torch.linspace`."""
    return _build_progression(start, (stop - start) / max(value_count - 1, 1), value_count, options)
