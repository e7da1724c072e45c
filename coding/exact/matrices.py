"""The general path's storage format for weight matrices: int16, with a power-of-two row scale."""

from collections.abc import Mapping
from typing import Any

import numpy as np

type ArraySpecs = Mapping[str, tuple[tuple[int, ...], Any]]  # A shape and a dtype, by name.

_EXPONENT_SUFFIX = ":exponent"
_MIN_EXPONENT, _MAX_EXPONENT = -100, 113  # Every weight is then zero or a normal float32.


def get_array_specs(name: str, shape: tuple[int, ...]) -> ArraySpecs:
    """Return the shapes and dtypes that `quantize_weights` gives for weight `name` of `shape`."""
    return {name: (shape, np.int16), name + _EXPONENT_SUFFIX: (shape[:1], np.int8)}


def quantize_weights(name: str, values: np.ndarray) -> dict[str, np.ndarray]:
    """Quantize the finite float32 `values` of shape (rows, ...), with at least two dimensions.

    Returns:
        The int16 values under the key `name`, and the int8 exponents (rows,) under `name:exponent`.
    """
    rows = values.reshape(len(values), -1)
    exponents = np.maximum(np.frexp(np.abs(rows).max(axis=1))[1] - 15, _MIN_EXPONENT)
    integers = np.rint(np.ldexp(rows, -exponents[:, None])).clip(-32767, 32767)
    return {
        name: integers.astype(np.int16, order="C").reshape(values.shape),
        name + _EXPONENT_SUFFIX: exponents.astype(np.int8),
    }


def dequantize_weights(name: str, frozen: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return the weight `name` of `frozen`, from `quantize_weights`, as float32 (rows, columns)."""
    exponents = frozen[name + _EXPONENT_SUFFIX].astype(np.int32).clip(_MIN_EXPONENT, _MAX_EXPONENT)
    rows: np.ndarray = frozen[name].reshape(len(exponents), -1)
    return rows * np.ldexp(np.float32(1), exponents)[:, None]
