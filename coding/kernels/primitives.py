"""The primitives, besides `+ - *` and comparisons, from which exact functions are built.

Each runs on tensors when Python calls it, and on scalars when numba compiles it, with bitwise equal
results. One definition of a function therefore serves as a fused CPU loop and as tensor code for
CUDA.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic, overload

from bitfold.coding.kernels.jit import f32

Real = Any  # A float32 tensor or, inside a kernel, a float32 scalar.

# Adding this to a float32 below 2^22 rounds it to an integer, stored in the low mantissa bits.
ROUNDING_OFFSET = f32(1.5 * 2**23)


def _import_torch() -> Any:
    """Import torch lazily. Every caller already has a tensor, so torch is loaded."""
    import torch

    return torch


def as_tensor(value: Any, reference: Real) -> Real:
    """Return the number or tensor `value` as a tensor that can be combined with `reference`.

    A number takes the device and dtype of `reference`, and a 0-dimensional tensor its device.
    """
    if _import_torch().is_tensor(value):
        return value.to(reference.device) if value.dim() == 0 else value
    return reference.new_full((), float(value))


def where(condition: Real, if_true: Real, if_false: Real) -> Real:
    """Return `if_true` where `condition` holds, and `if_false` elsewhere."""
    return _import_torch().where(condition, if_true, if_false)


@overload(where, jit_options={"forceinline": True})
def _overload_where(condition: Any, if_true: Any, if_false: Any) -> Any:
    def select(condition: Any, if_true: Any, if_false: Any) -> Any:
        return if_true if condition else if_false

    return select


def divide(a: Real, b: Real) -> Real:
    """Return a / b by true division. With a Python number, torch may multiply by a reciprocal."""
    if _import_torch().is_tensor(a):
        return a / as_tensor(b, a)
    return as_tensor(a, b) / b


@overload(divide, jit_options={"forceinline": True, "error_model": "numpy"})
def _overload_divide(a: Any, b: Any) -> Any:
    def divide_scalars(a: Any, b: Any) -> Any:
        return a / b

    return divide_scalars


def rounded_sqrt(x: Real) -> Real:
    """Return the correctly rounded square root of the float32 `x`.

    No root of a float32 lies within four float64 ulps of the midpoint of two float32 values, so the
    last-bit errors of a float64 library do not affect the rounding.
    """
    return x.double().sqrt().float()


@overload(rounded_sqrt, jit_options={"forceinline": True, "error_model": "numpy"})
def _overload_sqrt(x: Any) -> Any:
    def compute_sqrt(x: Any) -> Any:
        return np.sqrt(x)

    return compute_sqrt


def _register_conversion(tensor_function: Any, source: Any, target: Any, instruction: str) -> Any:
    """Overload `tensor_function` in numba as the cast `instruction` from `source` to `target`."""

    @intrinsic
    def cast(_context: Any, _value: Any) -> Any:
        def emit_ir(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            return getattr(builder, instruction)(arguments[0], context.get_value_type(target))

        return target(source), emit_ir

    def convert_scalar(x: Any) -> Any:
        return cast(source(x))

    def get_implementation(x: Any) -> Any:
        return convert_scalar

    overload(tensor_function, jit_options={"forceinline": True})(get_implementation)


def to_bits(x: Real) -> Real:
    """Return the int32 with the bit pattern of the float32 `x`."""
    return x.view(_import_torch().int32)


def from_bits(x: Real) -> Real:
    """Return the float32 with the bit pattern of the int32 `x`."""
    return x.view(_import_torch().float32)


def to_float64(x: Real) -> Real:
    """Convert the float32 `x` to float64."""
    return x.double()


def to_float32(x: Real) -> Real:
    """Round the float64 `x` to the nearest float32."""
    return x.float()


_register_conversion(to_bits, types.float32, types.int32, "bitcast")
_register_conversion(from_bits, types.int32, types.float32, "bitcast")
_register_conversion(to_float64, types.float32, types.float64, "fpext")
_register_conversion(to_float32, types.float64, types.float32, "fptrunc")
