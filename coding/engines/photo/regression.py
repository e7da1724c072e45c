"""Online weighted least squares: each band of rows periodically refits a linear predictor.

A sample is three vectors that hold 14 neighbors in 3 channels, a constant, and the pixel itself. A
band sums the samples' weighted outer products, with exponential decay as it moves right.
Eliminating the neighbors from that matrix gives the predictor's weights, and leaves the covariance
of the three channels' errors.
"""

from typing import NamedTuple

import numpy as np

from bitfold.coding.kernels.jit import allocate_aligned_zeros, f32, jit_helper, jit_inline
from bitfold.coding.kernels.simd import Float32x16, load, splat, store

SAMPLE_SIZE = 48
TARGET_OFFSET = 44  # Offset of the predicted pixel's three channels in a sample.
BAND_ROWS = 16
REFIT_INTERVAL = 3
DECAY = 0.93  # Per step.
ADJACENT_BAND_WEIGHT = 0.5  # Applied to the moments of the bands above and below.
RIDGE, RELATIVE_RIDGE = 1.5, 1e-4
_EPSILON = 1e-9  # Keeps decayed sums from becoming denormal.
_WEIGHT_LIMIT = 8.0

# The last vector of a band's fit: the coefficients between the channels' errors, then each
# channel's residual variance.
COUPLINGS, VARIANCES = 3 * SAMPLE_SIZE, 3 * SAMPLE_SIZE + 3
FIT_SIZE = 3 * SAMPLE_SIZE + 16


class Regression(NamedTuple):
    """The regression's state. Only the upper triangle of a symmetric matrix is updated."""

    samples: np.ndarray  # (lanes, SAMPLE_SIZE), of the current wavefront.
    weighted: np.ndarray  # The samples multiplied by their weights.
    moments: np.ndarray  # (bands + 2, SAMPLE_SIZE, SAMPLE_SIZE). The first and last band are zero.
    fits: np.ndarray  # (bands, FIT_SIZE): the weights of each channel, couplings and variances.
    scratch: np.ndarray  # (SAMPLE_SIZE, SAMPLE_SIZE)


def create_regression(height: int, lane_count: int) -> Regression:
    """Create a zeroed regression for `height` rows and wavefronts of up to `lane_count` lanes."""
    band_count = -(-height // BAND_ROWS)
    shapes = (
        (lane_count, SAMPLE_SIZE),
        (lane_count, SAMPLE_SIZE),
        (band_count + 2, SAMPLE_SIZE, SAMPLE_SIZE),
        (band_count, FIT_SIZE),
        (SAMPLE_SIZE, SAMPLE_SIZE),
    )
    return Regression(*(allocate_aligned_zeros(shape, f32) for shape in shapes))


@jit_helper
def update_regression(regression: Regression, step: int, top_row: int, lane_count: int) -> None:
    """Add the samples of wavefront `step`, which covers `lane_count` rows from `top_row`.

    Each active band is refitted every `REFIT_INTERVAL` steps.
    """
    first_band, last_band = top_row // BAND_ROWS, (top_row + lane_count - 1) // BAND_ROWS
    for band in range(first_band, last_band + 1):
        start, end = (
            max(band * BAND_ROWS - top_row, 0),
            min((band + 1) * BAND_ROWS - top_row, lane_count),
        )
        _accumulate_moments(regression, band, start, end)
    # The next band is fitted before its first sample, from the moments of the band above.
    for band in range(first_band, min(last_band + 2, len(regression.fits))):
        if (step + band) % REFIT_INTERVAL == 0:
            _eliminate_forward(regression, band)
            _substitute_backward(regression, band)


@jit_inline
def _accumulate_moments(regression: Regression, band: int, start: int, end: int) -> None:
    samples, weighted, moments = regression.samples, regression.weighted, regression.moments
    for row in range(16):
        upper = ((band + 1) * SAMPLE_SIZE + row) * SAMPLE_SIZE
        middle, lower = upper + 16 * SAMPLE_SIZE, upper + 32 * SAMPLE_SIZE
        aa = ab = ac = bb = bc = cc = splat(_EPSILON)
        for lane in range(start, end):
            offset = lane * SAMPLE_SIZE
            a, b, c = load(samples, offset), load(samples, offset + 16), load(samples, offset + 32)
            x, y, z = weighted[lane, row], weighted[lane, row + 16], weighted[lane, row + 32]
            aa, ab, ac = aa + a * x, ab + b * x, ac + c * x
            bb, bc, cc = bb + b * y, bc + c * y, cc + c * z
        _decay_and_add(moments, upper, aa)
        _decay_and_add(moments, upper + 16, ab)
        _decay_and_add(moments, upper + 32, ac)
        _decay_and_add(moments, middle + 16, bb)
        _decay_and_add(moments, middle + 32, bc)
        _decay_and_add(moments, lower + 32, cc)


@jit_inline
def _decay_and_add(moments: np.ndarray, offset: int, sums: Float32x16) -> None:
    store(moments, offset, load(moments, offset) * DECAY + sums)


@jit_inline
def _eliminate_forward(regression: Regression, band: int) -> None:
    """Run Gaussian elimination into `scratch`. Pivots are clamped to at least `RIDGE`."""
    moments, matrix = regression.moments, regression.scratch
    for row in range(SAMPLE_SIZE):
        for column in range(row & -16, SAMPLE_SIZE, 16):
            offset = ((band + 1) * SAMPLE_SIZE + row) * SAMPLE_SIZE + column
            adjacent_moments = load(moments, offset - SAMPLE_SIZE * SAMPLE_SIZE) + load(
                moments, offset + SAMPLE_SIZE * SAMPLE_SIZE
            )
            store(
                matrix,
                row * SAMPLE_SIZE + column,
                load(moments, offset) + adjacent_moments * ADJACENT_BAND_WEIGHT,
            )
        matrix[row, row] += matrix[row, row] * f32(RELATIVE_RIDGE) + f32(RIDGE)
    for pivot in range(TARGET_OFFSET + 3):
        if not matrix[pivot, pivot] > RIDGE:
            matrix[pivot, pivot] = RIDGE
        inverse, offset = f32(1) / matrix[pivot, pivot], pivot * SAMPLE_SIZE
        a, b = load(matrix, offset) * inverse, load(matrix, offset + 16) * inverse
        c = load(matrix, offset + 32) * inverse
        for row in range(pivot + 1, TARGET_OFFSET + 3):
            factor, row_offset = matrix[pivot, row], row * SAMPLE_SIZE
            if row < 16:
                store(matrix, row_offset, load(matrix, row_offset) - a * factor)
            if row < 32:
                store(matrix, row_offset + 16, load(matrix, row_offset + 16) - b * factor)
            store(matrix, row_offset + 32, load(matrix, row_offset + 32) - c * factor)


@jit_inline
def _substitute_backward(regression: Regression, band: int) -> None:
    """Back-substitute for all three channels at once. Each solution overwrites its matrix row."""
    matrix, fits = regression.scratch, regression.fits
    for channel in range(3):
        fits[band, VARIANCES + channel] = matrix[TARGET_OFFSET + channel, TARGET_OFFSET + channel]
    fits[band, COUPLINGS] = (
        matrix[TARGET_OFFSET, TARGET_OFFSET + 1] / matrix[TARGET_OFFSET, TARGET_OFFSET]
    )
    fits[band, COUPLINGS + 1] = (
        matrix[TARGET_OFFSET + 1, TARGET_OFFSET + 2] / matrix[TARGET_OFFSET + 1, TARGET_OFFSET + 1]
    )
    fits[band, COUPLINGS + 2] = (
        matrix[TARGET_OFFSET, TARGET_OFFSET + 2] / matrix[TARGET_OFFSET, TARGET_OFFSET]
    )
    store(
        fits, band * FIT_SIZE + COUPLINGS, load(fits, band * FIT_SIZE + COUPLINGS).clamp(-1e9, 1e9)
    )
    for row in range(TARGET_OFFSET - 1, -1, -1):
        weights = load(matrix, row * SAMPLE_SIZE + 32)
        for solved_row in range(TARGET_OFFSET - 1, row, -1):
            weights -= load(matrix, solved_row * SAMPLE_SIZE) * matrix[row, solved_row]
        weights /= matrix[row, row]
        store(matrix, row * SAMPLE_SIZE, weights.clamp(-_WEIGHT_LIMIT, _WEIGHT_LIMIT))
        for channel in range(3):
            fits[band, channel * SAMPLE_SIZE + row] = matrix[row, TARGET_OFFSET - 32 + channel]
