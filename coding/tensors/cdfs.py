"""Cumulative distribution functions of integers, with one row of parameters for each distribution.

The fields are tensors in Python and arrays in a kernel. Every `compute_cdf` lies in [0, 1] and
never decreases, after rounding too: it is made of IEEE 754 operations that are each monotonic.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numba.extending import overload
from torch import Tensor

from bitfold.coding.coders.base import TOTAL_FREQUENCY
from bitfold.coding.kernels import elementary
from bitfold.coding.kernels.jit import jit_inline
from bitfold.coding.kernels.primitives import where
from bitfold.coding.tensors.arithmetic import Float, Integer, clamp, to_float, to_integer

MIN_SYMBOL, MAX_SYMBOL = -(1 << 31), (1 << 31) - 1
WEIGHT_TOTAL = 1 << 30

_KNOTS_PER_UNIT = 64.0
_LAST_KNOT = 4096.0  # The knots span 32 scales to each side of the mean.
_MIN_SCALE = 2.0**-100
_WINDOW_MARGIN, _WINDOW_SCALES = 128.0, 16.0
_LOWER_TAILS: dict[str, Callable[[Tensor], Tensor]] = {
    "normal": elementary.ndtr,
    "logistic": elementary.sigmoid,
    "laplace": lambda z: elementary.exp(z) * 0.5,
}

# The symbols are [low, high). Those of [first, last) get bins, and each tail shares one.
type Window = tuple[Integer, Integer, Integer, Integer]  # low, first, last, high


@cache
def build_knots(family: str, device: torch.device) -> Tensor:
    """Return float64 (2, 4098): a family's standard CDF, and its approximate inverse.

    The CDF's values are multiples of 2^-50, so their differences are exact. The inverse only
    starts searches, and decides no bit. The last column is padding.
    """
    points = (np.arange(_LAST_KNOT + 2) - _LAST_KNOT / 2) / _KNOTS_PER_UNIT
    tail = _LOWER_TAILS[family](torch.from_numpy(points[points < 0]).float()).double().numpy()
    tail = np.floor(tail * 2.0**50) * 2.0**-50
    tail[0] = 0
    values = np.concatenate([tail, [0.5], 1 - tail[::-1], [1]])
    probabilities = (np.arange(_LAST_KNOT + 2) / _LAST_KNOT).clip(2.0**-14, 1 - 2.0**-14)
    return torch.from_numpy(np.stack([values, np.interp(probabilities, values, points)])).to(device)


@jit_inline
def _interpolate(knots: Any, position: Float) -> Float:
    index = to_integer(position)
    left = knots[index]
    return left + (position - to_float(index)) * (knots[index + 1] - left)


@jit_inline
def _compute_component_cdf(knots: Any, mean: Any, scale: Any, x: Integer) -> Float:
    scale = to_float(scale)
    z = (to_float(x) - 0.5 - to_float(mean)) / where(scale > _MIN_SCALE, scale, _MIN_SCALE)
    return _interpolate(knots[0], clamp(z * _KNOTS_PER_UNIT + _LAST_KNOT / 2, 0.0, _LAST_KNOT))


@jit_inline
def _get_component_window(mean: Any, scale: Any) -> tuple[Integer, Integer]:
    radius = to_float(scale) * _WINDOW_SCALES + _WINDOW_MARGIN
    first = clamp(to_float(mean) - radius, MIN_SYMBOL + 1.0, MAX_SYMBOL + 0.0)
    last = clamp(to_float(mean) + radius, MIN_SYMBOL + 1.0, MAX_SYMBOL + 0.0)
    return to_integer(first), to_integer(last)


@jit_inline
def _sum_components(cdf: Any, row: Integer, x: Integer, offset: int) -> Float:
    """Weights start at column `offset`. The sum is in units of 1 / `WEIGHT_TOTAL`."""
    total = to_float(x * 0)
    for index in range(cdf.means.shape[1]):
        weight = cdf.cumulative[row, offset + index + 1] - cdf.cumulative[row, offset + index]
        mean, scale = cdf.means[row, index], cdf.scales[row, index]
        total = total + to_float(weight) * _compute_component_cdf(cdf.knots, mean, scale, x)
    return total


@jit_inline
def _compute_mixture_mean(cdf: Any, row: Integer, offset: int) -> Float:
    total = 0.0
    for index in range(cdf.means.shape[1]):
        weight = cdf.cumulative[row, offset + index + 1] - cdf.cumulative[row, offset + index]
        total += weight * cdf.means[row, index]
    return total / WEIGHT_TOTAL


class LocationScaleCdf(NamedTuple):
    """A normal, logistic or Laplace distribution, discretized to unit bins."""

    knots: Any  # From `build_knots`. The only field of any CDF that has no rows.
    means: Any  # float32 or float64 (rows,)
    scales: Any  # float32 (rows,)

    def compute_cdf(self, row: Integer, x: Integer) -> Float:
        return _compute_component_cdf(self.knots, self.means[row], self.scales[row], x)

    def get_window(self, row: Integer) -> Window:
        first, last = _get_component_window(self.means[row], self.scales[row])
        return MIN_SYMBOL, first, last, MAX_SYMBOL + 1

    def estimate_symbol(self, row: Integer, quantile: Integer) -> Float:
        z = _interpolate(self.knots[1], quantile * (_LAST_KNOT / TOTAL_FREQUENCY))
        return self.means[row] + z * self.scales[row]


class MixtureCdf(NamedTuple):
    """A weighted sum of distributions of one family, discretized to unit bins."""

    knots: Any
    means: Any  # (rows, components)
    scales: Any  # (rows, components)
    cumulative: Any  # int32 (rows, components + 1): sums of weights, from 0 to `WEIGHT_TOTAL`.

    def compute_cdf(self, row: Integer, x: Integer) -> Float:
        return _sum_components(self, row, x, 0) * (1 / WEIGHT_TOTAL)

    def get_window(self, row: Integer) -> Window:
        first, last = _get_component_window(self.means[row, 0], self.scales[row, 0])
        for index in range(1, self.means.shape[1]):
            start, stop = _get_component_window(self.means[row, index], self.scales[row, index])
            first, last = where(start < first, start, first), where(stop > last, stop, last)
        return MIN_SYMBOL, first, last, MAX_SYMBOL + 1

    def estimate_symbol(self, row: Integer, quantile: Integer) -> Float:
        return _compute_mixture_mean(self, row, 0)


class PixelCdf(NamedTuple):
    """A `LogisticMixture`: two point masses at the ends, and logistics for the levels between."""

    knots: Any
    means: Any  # (rows, components)
    scales: Any  # (rows, components)
    cumulative: Any  # int32 (rows, components + 3). The point masses come first.
    top_levels: Any  # int64 (rows,)

    def compute_cdf(self, row: Integer, x: Integer) -> Float:
        top_level, inner_weight = self.top_levels[row], WEIGHT_TOTAL - self.cumulative[row, 2]
        inner = where(x < top_level, _sum_components(self, row, x, 2), to_float(inner_weight))
        total = to_float(self.cumulative[row, 1]) + where(x > 1, inner, 0.0)
        return where(x > top_level, 1.0, where(x > 0, total * (1 / WEIGHT_TOTAL), 0.0))

    def get_window(self, row: Integer) -> Window:
        return 0, 1, self.top_levels[row], self.top_levels[row] + 1

    def estimate_symbol(self, row: Integer, quantile: Integer) -> Float:
        return _compute_mixture_mean(self, row, 2)


class CategoricalCdf(NamedTuple):
    """Symbols from 0, with a weight for each."""

    cumulative: Any  # int32 (rows, alphabet_size + 1)

    def compute_cdf(self, row: Integer, x: Integer) -> Float:
        return to_float(self.cumulative[row, x]) * (1 / WEIGHT_TOTAL)

    def get_window(self, row: Integer) -> Window:
        alphabet_size = row * 0 + (self.cumulative.shape[1] - 1)
        return 0, 1, alphabet_size - 1, alphabet_size

    def estimate_symbol(self, row: Integer, quantile: Integer) -> Float:
        return quantile * (self.cumulative.shape[1] / TOTAL_FREQUENCY)


type Cdf = LocationScaleCdf | MixtureCdf | PixelCdf | CategoricalCdf


def map_fields(function: Callable[[Any], Any], cdf: Cdf) -> Cdf:
    """Return `cdf` with `function` applied to each field."""
    return type(cdf)(*map(function, cdf))


def select_rows(cdf: Cdf, rows: Tensor | slice) -> Cdf:
    """Return the CDF of these rows."""
    fields = zip(cdf._fields, cdf, strict=True)
    return type(cdf)(*(field if name == "knots" else field[rows] for name, field in fields))


# numba cannot call a named tuple's methods, so these functions select them by the tuple's class.


def compute_cdf(self: Cdf, row: Integer, x: Integer) -> Float:
    """Return the probability of a symbol below `x`, for low <= `x` <= high of the window."""
    return self.compute_cdf(row, x)


def get_window(self: Cdf, row: Integer) -> Window:
    """Return the range of symbols, and the part of it that holds nearly all the probability."""
    return self.get_window(row)


def estimate_symbol(self: Cdf, row: Integer, quantile: Integer) -> Float:
    """In a kernel: return where to start searching for the symbol at `quantile`."""
    return self.estimate_symbol(row, quantile)


_OPTIONS = {"forceinline": True, "error_model": "numpy", "_nrt": False}


@overload(compute_cdf, jit_options=_OPTIONS, strict=False)
def _select_compute_cdf(self: Any, row: Any, x: Any) -> Any:
    return self.instance_class.compute_cdf


@overload(get_window, jit_options=_OPTIONS, strict=False)
def _select_get_window(self: Any, row: Any) -> Any:
    return self.instance_class.get_window


@overload(estimate_symbol, jit_options=_OPTIONS, strict=False)
def _select_estimate_symbol(self: Any, row: Any, quantile: Any) -> Any:
    return self.instance_class.estimate_symbol
