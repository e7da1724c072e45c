"""Computes a wavefront's trunk features and head inputs from the reconstruction buffer.

Channels are interleaved, so each of the three neighbor windows is one vector: row y − 2 from x − 2
to x + 2, row y − 1 from x − 3 to x + 1, and the four pixels to the left.
"""

import numpy as np

from bitfold.coding.engines.photo.reconstruction import (
    BASE,
    CONTRAST,
    CORRELATION,
    COUPLING,
    ERROR,
    ERROR_SCALE,
    INTENSITY,
    LEFT_MARGIN,
    LINEAR_PREDICTION,
    MEDIAN,
    MEDIAN_DIFFERENCE,
    RUNNING_ERROR,
    SCRATCH_SIZE,
    SQUARED_BIN_WIDTH,
    TOP_MARGIN,
    VARIANCE,
    ReconstructionBuffer,
    get_wavefront,
    store_sample,
)
from bitfold.coding.engines.photo.regression import (
    BAND_ROWS,
    COUPLINGS,
    FIT_SIZE,
    SAMPLE_SIZE,
    VARIANCES,
)
from bitfold.coding.kernels.jit import f32, jit_helper, jit_inline
from bitfold.coding.kernels.simd import Float32x16, iota, load, splat, store
from bitfold.coding.kernels.simd_math import log2
from bitfold.models.photo import layout

MIN_ERROR_SCALE = 0.15  # In bin widths.
_CHANNEL_MASKS = np.array([[i < 15 and i % 3 == c for i in range(16)] for c in range(3)], f32)
# The weight of each neighbor's error, in units of 1/64.
_NEIGHBOR_WEIGHTS = np.array(
    [[*np.repeat(row, 3), 0] for row in ((2, 3, 5, 3, 2), (1, 3, 7, 11, 7), (1, 2, 5, 12, 0))], f32
) / f32(64)


@jit_inline
def broadcast_channels(array: np.ndarray, lane: int, offset: int) -> Float32x16:
    """Tile `array[lane, offset : offset + 3]`, one value per channel, across a window vector."""
    red, green = load(_CHANNEL_MASKS, 0), load(_CHANNEL_MASKS, 16)
    blue = load(_CHANNEL_MASKS, 32)
    return (
        red * array[lane, offset] + green * array[lane, offset + 1] + blue * array[lane, offset + 2]
    )


@jit_inline
def _load_windows(
    plane: np.ndarray, center: int, stride: int
) -> tuple[Float32x16, Float32x16, Float32x16]:
    """Load the three neighbor windows of `plane.flat[center]`.

    The last entry of each window and the entries of the pixel itself are invalid.
    """
    return (
        load(plane, center - 2 * stride - 6),
        load(plane, center - stride - 9),
        load(plane, center - 12),
    )


@jit_inline
def _weight_neighbors(a: Float32x16, b: Float32x16, c: Float32x16) -> Float32x16:
    return (
        a * load(_NEIGHBOR_WEIGHTS, 0)
        + b * load(_NEIGHBOR_WEIGHTS, 16)
        + c * load(_NEIGHBOR_WEIGHTS, 32)
    )


@jit_inline
def _sum_channel(vector: Float32x16, channel: int) -> float:
    return (vector * load(_CHANNEL_MASKS, 16 * channel)).sum()


@jit_inline
def _store_softsign(features: np.ndarray, offset: int, x: Float32x16, scale: Float32x16) -> None:
    """Store x / (|x| + scale) as a byte, which has fine steps near zero and an unbounded input
    range.
    """
    store(features, offset, x * 127.0 / (abs(x) + scale) + 128.5)


@jit_helper
def extract_features(buffer: ReconstructionBuffer, step: int) -> None:
    """Compute `buffer.features` for the wavefront of `step`."""
    top_row, lane_count = get_wavefront(buffer, step)
    for lane in range(lane_count):
        _predict_pixel(buffer, lane, top_row + lane, step - 2 * (top_row + lane))
    for lane in range(lane_count):
        _measure_errors(buffer, lane, top_row + lane, step - 2 * (top_row + lane))
    for lane in range(lane_count):
        _write_features(buffer, lane, top_row + lane, step - 2 * (top_row + lane))


@jit_inline
def _predict_pixel(buffer: ReconstructionBuffer, lane: int, y: int, x: int) -> None:
    """Predict a pixel from its neighbors, relative to the mean of its west and north neighbors."""
    pixels, scratch, samples = buffer.pixels, buffer.scratch, buffer.regression.samples
    fits, band, stride = buffer.regression.fits, y // BAND_ROWS, 3 * pixels.shape[1]
    row, column = TOP_MARGIN + y, LEFT_MARGIN + x
    for channel in range(3):
        west, north = pixels[row, column - 1, channel], pixels[row - 1, column, channel]
        planar_prediction = west + north - pixels[row - 1, column - 1, channel]
        scratch[lane, MEDIAN + channel] = max(
            min(west, north), min(max(west, north), planar_prediction)
        )
        scratch[lane, BASE + channel] = (west + north) * f32(0.5)
    base, valid_mask = broadcast_channels(scratch, lane, BASE), iota() < 15
    a, b, c = _load_windows(pixels, row * stride + 3 * column, stride)
    a, b, c = (
        (a - base) * valid_mask + (iota() == 15),
        (b - base) * valid_mask,
        (c - base) * (iota() < 12),
    )
    store(samples, lane * SAMPLE_SIZE, a)
    store(samples, lane * SAMPLE_SIZE + 16, b)
    store(samples, lane * SAMPLE_SIZE + 32, c)
    for channel in range(3):
        offset = band * FIT_SIZE + channel * SAMPLE_SIZE
        terms = a * load(fits, offset) + b * load(fits, offset + 16) + c * load(fits, offset + 32)
        scratch[lane, LINEAR_PREDICTION + channel] = scratch[lane, BASE + channel] + terms.sum()
        scratch[lane, COUPLING + channel] = fits[band, COUPLINGS + channel]
        scratch[lane, VARIANCE + channel] = fits[band, VARIANCES + channel] * f32(1 / 256)
    scratch[lane, CONTRAST] = _weight_neighbors(abs(a), abs(b), abs(c)).sum() * f32(1 / 3) + f32(
        0.5
    )


@jit_inline
def _measure_errors(buffer: ReconstructionBuffer, lane: int, y: int, x: int) -> None:
    """Compute the magnitude of the neighbors' errors, and their correlations between channels."""
    scratch, running_errors, stride = (
        buffer.scratch,
        buffer.running_errors,
        3 * buffer.errors.shape[1],
    )
    center, bin_width = (
        (TOP_MARGIN + y) * stride + 3 * (LEFT_MARGIN + x),
        f32(2 * buffer.max_error + 1),
    )
    a, b, c = _load_windows(buffer.errors, center, stride)
    absolute_errors, floor = (
        _weight_neighbors(abs(a), abs(b), abs(c)),
        f32(MIN_ERROR_SCALE) * bin_width,
    )
    for channel in range(3):
        scratch[lane, ERROR_SCALE + channel] = error_scale = (
            _sum_channel(absolute_errors, channel) + floor
        )
        scratch[lane, RUNNING_ERROR + channel] = (
            running_errors[y, channel] + running_errors[y + 1, channel]
        ) * f32(0.5)
        linear_prediction = scratch[lane, LINEAR_PREDICTION + channel]
        scratch[lane, MEDIAN_DIFFERENCE + channel] = (
            scratch[lane, MEDIAN + channel] - linear_prediction
        ) / (error_scale + error_scale)
        scratch[lane, INTENSITY + channel] = (linear_prediction - f32(128)) * f32(1 / 96)
    scratch[lane, SQUARED_BIN_WIDTH] = bin_width * bin_width
    red, green, blue = (
        scratch[lane, ERROR_SCALE],
        scratch[lane, ERROR_SCALE + 1],
        scratch[lane, ERROR_SCALE + 2],
    )
    d, e, f = _load_windows(buffer.errors, center + 1, stride)
    products = _weight_neighbors(a * d, b * e, c * f)
    scratch[lane, CORRELATION] = _sum_channel(products, 0) / (red * green)
    scratch[lane, CORRELATION + 1] = _sum_channel(products, 1) / (green * blue)
    d, e, f = _load_windows(buffer.errors, center + 2, stride)
    scratch[lane, CORRELATION + 2] = _sum_channel(_weight_neighbors(a * d, b * e, c * f), 0) / (
        red * blue
    )


@jit_inline
def _write_features(buffer: ReconstructionBuffer, lane: int, y: int, x: int) -> None:
    scratch, features, stride = buffer.scratch, buffer.features, 3 * buffer.pixels.shape[1]
    center, offset = (TOP_MARGIN + y) * stride + 3 * (LEFT_MARGIN + x), lane * layout.FEATURES
    above_mask, left_mask = iota() < 15, iota() < 12
    a, b, c = _load_windows(buffer.pixels, center, stride)
    linear_prediction, scale = (
        broadcast_channels(scratch, lane, LINEAR_PREDICTION),
        splat(scratch[lane, CONTRAST]) * 2.0,
    )
    _store_softsign(features, offset, (a - linear_prediction) * above_mask, scale)
    _store_softsign(features, offset + 16, (b - linear_prediction) * above_mask, scale)
    _store_softsign(features, offset + 32, (c - linear_prediction) * left_mask, scale)
    a, b, c = _load_windows(buffer.errors, center, stride)
    scale = broadcast_channels(scratch, lane, ERROR_SCALE) * 2.0 + (iota() == 15)
    _store_softsign(features, offset + 48, a * above_mask, scale)
    _store_softsign(features, offset + 64, b * above_mask, scale)
    _store_softsign(features, offset + 80, c * left_mask, scale)
    logarithms = log2(load(scratch, lane * SCRATCH_SIZE) + 0.03125) * (
        iota() < SQUARED_BIN_WIDTH + 1
    )
    store(features, offset + 96, (logarithms * 24.0 + 128.5).clamp(0.0, 255.0))
    _store_softsign(features, offset + 112, load(scratch, lane * SCRATCH_SIZE + 16), splat(1.0))


@jit_helper
def compute_head_inputs(buffer: ReconstructionBuffer, step: int, channel: int) -> None:
    """Compute `buffer.head_inputs` of `channel` for the wavefront of `step`.

    The samples of earlier channels must be stored. `store_sample` sets the last two entries.
    """
    top_row, lane_count = get_wavefront(buffer, step)
    scratch, head_inputs = buffer.scratch, buffer.head_inputs
    for lane in range(lane_count):
        linear_prediction, error_scale = (
            scratch[lane, LINEAR_PREDICTION + channel],
            scratch[lane, ERROR_SCALE + channel],
        )
        for lag in range(2):
            error = normalized_error = f32(0)
            if lag < channel:
                error = scratch[lane, ERROR + channel - 1 - lag]
                normalized_error = error / (
                    abs(error) + f32(2) * scratch[lane, ERROR_SCALE + channel - 1 - lag]
                )
                linear_prediction += error * scratch[lane, COUPLING + channel - 1 + lag]
            head_inputs[lane, channel, layout.ERRORS + lag] = error * f32(0.25)
            head_inputs[lane, channel, lag] = f32(2) * normalized_error
            head_inputs[lane, channel, 2 + lag] = f32(3) * abs(normalized_error)
        linear_prediction = min(max(linear_prediction, f32(0)), f32(255))
        neighbor_prediction, distance = _predict_from_best_neighbor(
            buffer, lane, top_row + lane, step - 2 * (top_row + lane), channel
        )
        difference = (neighbor_prediction - linear_prediction) / (
            abs(neighbor_prediction - linear_prediction) + error_scale
        )
        head_inputs[lane, channel, 4] = difference
        head_inputs[lane, channel, 5] = abs(difference)
        head_inputs[lane, channel, 6] = f32(1) / (f32(1) + distance)
        is_clipped = (
            channel > 0 and abs(head_inputs[lane, channel - 1, layout.VALUE] - f32(127.5)) > 127
        )
        head_inputs[lane, channel, 7] = is_clipped
        head_inputs[lane, channel, layout.FITTED] = linear_prediction
        head_inputs[lane, channel, layout.NEIGHBOR_PREDICTION] = neighbor_prediction
        head_inputs[lane, channel, layout.MEAN_ERROR] = error_scale
        head_inputs[lane, channel, layout.BIN_WIDTH] = 2 * buffer.max_error + 1


@jit_inline
def _predict_from_best_neighbor(
    buffer: ReconstructionBuffer, lane: int, y: int, x: int, channel: int
) -> tuple[float, float]:
    """Return the prediction of the best candidate, and its error in the earlier channels.

    The candidates are the median predictor and the west, north and north-east pixels. The best has
    the least error in the earlier channels, which detects repeated colors.
    """
    scratch, head_inputs, pixels = buffer.scratch, buffer.head_inputs, buffer.pixels
    neighbor_prediction = scratch[lane, MEDIAN + channel]
    if channel == 0:
        return neighbor_prediction, f32(0)
    first_value, previous_value = (
        head_inputs[lane, 0, layout.VALUE],
        head_inputs[lane, channel - 1, layout.VALUE],
    )
    offset = previous_value - scratch[lane, MEDIAN + channel - 1]
    neighbor_prediction, min_distance = (
        neighbor_prediction + offset,
        abs(offset) + abs(first_value - scratch[lane, MEDIAN]),
    )
    for neighbor in range(3):
        row, column = TOP_MARGIN + y - (neighbor > 0), LEFT_MARGIN + x - 1 + neighbor
        offset = previous_value - pixels[row, column, channel - 1]
        distance = abs(offset) + abs(first_value - pixels[row, column, 0])
        candidate = pixels[row, column, channel] + offset
        neighbor_prediction, min_distance = (
            (candidate if distance < min_distance else neighbor_prediction),
            min(distance, min_distance),
        )
    return neighbor_prediction, min_distance


@jit_helper
def fill_gray_channels(buffer: ReconstructionBuffer, step: int, channel_count: int) -> None:
    """Copy channel 0 to the channels from `channel_count` on, for the wavefront of `step`."""
    lane_count = get_wavefront(buffer, step)[1]
    for channel in range(channel_count, 3):
        compute_head_inputs(buffer, step, channel)
        for lane in range(lane_count):
            store_sample(buffer, lane, channel, int(buffer.head_inputs[lane, 0, layout.VALUE]))
