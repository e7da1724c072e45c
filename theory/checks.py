"""Conversion and validation of lists, arrays and tensors.

Each function raises `InputError` for invalid `values`, with the argument's `name` in the message.
`ndim` is the required number of dimensions, or None for any. An `axis` of None means all axes.
"""

import functools
import itertools
import math
import reprlib
import sys
from typing import Any

import numpy as np

from bitfold.common.validation import validate_integer
from bitfold.errors import InputError

Values = Any  # A number, a nested list, a numpy array or a tensor.
type Axis = int | tuple[int, ...] | None

SUM_TOLERANCE = 1e-5


def is_tensor(values: Values) -> bool:
    """Return whether `values` is a tensor, without importing torch."""
    return "torch" in sys.modules and isinstance(values, sys.modules["torch"].Tensor)


def as_numpy(values: Values, name: str) -> np.ndarray:
    """Convert `values` to a non-empty array of any dtype, detached from autograd."""
    if is_tensor(values):
        values = values.detach().cpu()
        values = values.double() if values.is_floating_point() else values
    elif isinstance(values, bytes | bytearray):
        values = np.frombuffer(values, np.uint8)
    try:
        array = np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name} must be a rectangular array") from error
    if not array.size:
        raise InputError(f"{name} is empty")
    return array


def as_floats(values: Values, name: str, ndim: int | None = None) -> np.ndarray:
    """Convert `values` to a float64 array of `ndim` dimensions. NaN raises `InputError`."""
    array = as_numpy(values, name)
    try:
        if array.dtype.kind not in "biufO":  # Objects may be Fractions.
            raise TypeError(array.dtype)
        array = array.astype(np.float64, copy=False)
    except (ValueError, TypeError) as error:
        raise InputError(f"{name} must hold real numbers, but has dtype {array.dtype}") from error
    if ndim is not None and array.ndim != ndim:
        raise InputError(f"{name} must be {ndim}-dimensional, but has shape {array.shape}")
    if np.isnan(array).any():
        raise InputError(f"{name} holds NaN")
    return array


def as_finite(values: Values, name: str, ndim: int | None = None) -> np.ndarray:
    """Convert `values` like `as_floats`, and also raise `InputError` for an infinity."""
    array = as_floats(values, name, ndim)
    if np.isinf(array).any():
        raise InputError(f"{name} must be finite, but holds {array[np.isinf(array)][0]}")
    return array


def as_weights(values: Values, name: str, ndim: int | None = None) -> np.ndarray:
    """Convert `values` like `as_finite`, and also raise `InputError` for a negative entry."""
    array = as_finite(values, name, ndim)
    if array.min() < 0:
        raise InputError(f"{name} must not be negative, but holds {array.min():g}")
    return array


def as_probabilities(
    values: Values, name: str, ndim: int | None = None, axis: Axis = None
) -> np.ndarray:
    """Convert `values` like `as_weights`, and rescale them to remove rounding error.

    Raises:
        InputError: An entry is invalid, or a sum along `axis` is not 1 within `get_sum_tolerance`.
    """
    array = as_weights(values, name, ndim)
    return np.asarray(array / validate_sums(array, name, axis, get_sum_tolerance(values)))


def normalize(counts: Values, axis: Axis = None) -> Values:
    """Divide the non-negative `counts` by their sum along `axis`, or over all axes if None.

    Returns:
        Probabilities of the same shape: a tensor for a tensor, or else a float64 array.

    Raises:
        InputError: A count is negative or not finite, a sum is 0, or `axis` is out of range.
    """
    array = as_weights(counts, "counts")
    if not _compute_sums(array, "counts", axis).all():
        raise InputError("counts sum to 0, but must have a positive sum")
    counts = counts if is_tensor(counts) else array
    return counts / counts.sum(axis=axis, keepdims=True)


def _compute_sums(array: np.ndarray, name: str, axis: Axis) -> np.ndarray:
    try:
        return np.asarray(array.sum(axis=axis, keepdims=True))
    except (ValueError, TypeError) as error:
        raise InputError(f"axis {axis} is invalid for {name}, of shape {array.shape}") from error


def validate_sums(array: np.ndarray, name: str, axis: Axis, tolerance: float) -> np.ndarray:
    """Return the sums of `array` along `axis`, with the summed axes kept at length 1.

    Raises:
        InputError: A sum differs from 1 by more than `tolerance`, or `axis` is out of range.
    """
    sums = _compute_sums(array, name, axis)
    worst_sum = sums.flat[np.abs(sums - 1).argmax()]
    if abs(worst_sum - 1) > tolerance:
        axis_text = "" if axis is None else f" along axis {axis}"
        raise InputError(
            f"{name} must sum to 1{axis_text}, but sums to {worst_sum:.7g};"
            " for counts, use normalize()"
        )
    return sums


def get_sum_tolerance(values: Values) -> float:
    """Return the allowed deviation of a sum from 1, which is larger for float16 `values`."""
    dtype = str(getattr(values, "dtype", ""))
    return 0.02 if dtype.endswith("float16") else SUM_TOLERANCE


def as_symbols(values: Values, name: str, alphabet_size: int) -> np.ndarray:
    """Flatten `values` to int64. Raise `InputError` unless they are in range(`alphabet_size`)."""
    array = as_finite(values, name).ravel()
    invalid = array[(array % 1 != 0) | (array < 0) | (array >= alphabet_size)]
    if invalid.size:
        raise InputError(
            f"{name} must hold integers from 0 to {alphabet_size - 1}, but holds {invalid[0]:g}"
        )
    return array.astype(np.int64)


def as_number(value: Values, name: str) -> float:
    """Convert `value` to a float. Raise `InputError` unless it is a finite scalar."""
    return float(as_finite(value, name, ndim=0))


def as_positive(value: Values, name: str) -> float:
    """Convert `value` to a float. Raise `InputError` unless it is a finite positive scalar."""
    number = as_number(value, name)
    if number <= 0:
        raise InputError(f"{name} must be above 0, not {number:g}")
    return number


as_integer = functools.partial(validate_integer, error_type=InputError)


def validate_same_shape(**arrays: Any) -> None:
    """Raise `InputError` if the `arrays` differ in shape."""
    shapes = {name: tuple(array.shape) for name, array in arrays.items()}
    if len(set(shapes.values())) > 1:
        description = " but ".join(f"{name} has shape {shape}" for name, shape in shapes.items())
        raise InputError(f"shapes must match: {description}")


def validate_same_outcomes(**tables: Values) -> None:
    """Raise `InputError` if the `Distribution`s among `tables` have different outcomes."""
    named_outcomes = [
        (name, list(table.variables.values()))
        for name, table in tables.items()
        if isinstance(getattr(table, "variables", None), dict)
    ]
    for (name, values), (other_name, other_values) in itertools.pairwise(named_outcomes):
        if values != other_values:
            raise InputError(
                f"{name} and {other_name} must have the same values in the same order,"
                f" but {name} has {reprlib.repr(values)}"
                f" and {other_name} has {reprlib.repr(other_values)}"
            )


def as_base(base: float) -> float:
    """Convert the logarithm `base` to a float. Raise `InputError` unless it is in (1, ∞)."""
    number = as_number(base, "base")
    if number <= 1:
        raise InputError(f"base must be above 1, not {number:g}")
    return number


def get_nats_per_unit(base: float) -> float:
    """Return ln(`base`), the divisor that converts nats to `base`, after applying `as_base`."""
    return math.log(as_base(base))


def safe_log(weights: np.ndarray) -> np.ndarray:
    """Return the natural log of the non-negative `weights`, with −∞ and no warning at 0."""
    with np.errstate(divide="ignore"):
        logs: np.ndarray = np.log(weights)
    return logs
