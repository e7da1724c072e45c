"""Converts distributions to the coder's weights, with the same bits on every machine.

A row of weights consists of integers that sum to 2^24 minus its length, as `stream_codes` expects.
The loops are bounded only by the shapes, and give valid rows for any values.
"""

from typing import NamedTuple

import numpy as np

from bitfold.coding.coders.base import TOTAL_FREQUENCY
from bitfold.coding.kernels.elementary import HALF, ONE, ZERO, exp, ndtr, sigmoid
from bitfold.coding.kernels.jit import f32, jit_inline, kernel

_TILE_ROWS = 128  # Processed together, so that the inner loops vectorize and stay in the cache.
_LOG_SCALE_LIMIT = f32(30)
_MIN_MASS = 2.0**-100


class MixtureParameters(NamedTuple):
    """K components for each of n symbols, in symbol units. `first` and `last` get the tails."""

    masses: np.ndarray  # (K, n), in any proportion.
    means: np.ndarray
    log_scales: np.ndarray
    is_normal: bool  # Or else logistic.
    first: int
    last: int


def compute_softmax_weights(logits: np.ndarray, bin_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the masses exp(`logits` − max), (n, K), and proportional weights, (n, bin_count).

    If `bin_count` < K, the last bin has the mass of all the remaining columns.
    """
    assert 2 <= bin_count <= logits.shape[1]
    masses, weights = np.empty(logits.shape, f32), np.empty((len(logits), bin_count), f32)
    _fill_softmax_weights(
        _to_kernel_array(logits), masses, masses.reshape(-1), np.zeros(bin_count + 1), weights
    )
    return masses, weights


def compute_digit_weights(
    mixture: MixtureParameters, lower_bounds: np.ndarray, span: int, bin_count: int
) -> np.ndarray:
    """Return the weights (n, bin_count) of runs of `span` symbols from `lower_bounds` (n,)."""
    masses, means, log_scales = map(_to_kernel_array, mixture[:3])
    assert masses.shape == means.shape == log_scales.shape == (len(masses), len(lower_bounds))
    weights, scratch = (
        np.empty((len(lower_bounds), bin_count), f32),
        np.empty((bin_count + 3, _TILE_ROWS), f32),
    )
    _fill_digit_weights(
        masses, means, log_scales, *mixture[3:], lower_bounds, span, scratch, weights
    )
    return weights


def _to_kernel_array(array: np.ndarray) -> np.ndarray:
    """Convert `array` to the one type that the kernels are compiled for."""
    return np.require(array, f32, ["C", "W"])


@jit_inline
def _quantize_cumulative(cumulative: np.ndarray, weights: np.ndarray) -> None:
    """Write `weights` proportional to the increments of `cumulative`, or uniform if all are 0."""
    bin_count = len(weights)
    total_weight, start = TOTAL_FREQUENCY - bin_count, np.float64(cumulative[0])
    mass = np.float64(cumulative[bin_count]) - start
    scale, assigned = total_weight / mass, 0
    for index in range(1, bin_count):
        target = (
            (cumulative[index] - start) * scale
            if mass > _MIN_MASS
            else total_weight * index / bin_count
        )
        boundary = min(int(target), total_weight) if target > assigned else assigned
        weights[index - 1] = boundary - assigned
        assigned = boundary
    weights[bin_count - 1] = total_weight - assigned


@kernel
def _fill_softmax_weights(
    logits: np.ndarray,
    masses: np.ndarray,
    flat: np.ndarray,
    cumulative: np.ndarray,
    weights: np.ndarray,
) -> None:
    row_count, column_count = logits.shape
    for row in range(row_count):
        max_logit = logits[row, 0]
        for column in range(1, column_count):
            max_logit = max(max_logit, logits[row, column])
        for column in range(column_count):
            masses[row, column] = logits[row, column] - max_logit
    for index in range(len(flat)):
        flat[index] = exp(flat[index])
    bin_count = weights.shape[1]
    for row in range(row_count):
        total = 0.0
        for column in range(column_count):
            total += masses[row, column]
            cumulative[min(column + 1, bin_count)] = total
        _quantize_cumulative(cumulative, weights[row])


@kernel
def _fill_digit_weights(
    masses: np.ndarray,
    means: np.ndarray,
    log_scales: np.ndarray,
    is_normal: bool,
    first: int,
    last: int,
    lower_bounds: np.ndarray,
    span: int,
    scratch: np.ndarray,
    weights: np.ndarray,
) -> None:
    row_count, bin_count = weights.shape
    edges, slopes, cumulative = scratch[0], scratch[1], scratch[2:]
    for start in range(0, row_count, _TILE_ROWS):
        tile_row_count = min(_TILE_ROWS, row_count - start)
        for row in range(tile_row_count):
            edges[row] = f32(lower_bounds[start + row]) - HALF
        for index in range(bin_count + 1):
            for row in range(tile_row_count):
                cumulative[index, row] = ZERO
        for component in range(len(masses)):
            mass, mean = masses[component, start:], means[component, start:]
            log_scale = log_scales[component, start:]
            for row in range(tile_row_count):
                slopes[row] = exp(-min(max(log_scale[row], -_LOG_SCALE_LIMIT), _LOG_SCALE_LIMIT))
            for index in range(bin_count + 1):
                offset, sums = f32(index * span), cumulative[index]
                for row in range(tile_row_count):
                    edge = edges[row] + offset
                    distance = (edge - mean[row]) * slopes[row]
                    cdf = ndtr(distance) if is_normal else sigmoid(distance)
                    cdf = ZERO if edge < f32(first) else ONE if edge > f32(last) else cdf
                    sums[row] += mass[row] * cdf
        for row in range(tile_row_count):
            _quantize_cumulative(cumulative[:, row], weights[start + row])
