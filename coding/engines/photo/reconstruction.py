"""The buffer that holds the reconstructed part of an image.

Step t codes the wavefront of pixels with x + 2y = t. At that step, row y − 2 is known up to x + 3,
row y − 1 up to x + 1, and row y up to x − 1.
"""

from typing import NamedTuple

import numpy as np

from bitfold.coding.engines.photo.regression import (
    SAMPLE_SIZE,
    TARGET_OFFSET,
    Regression,
    create_regression,
    update_regression,
)
from bitfold.coding.kernels.gemm_int8 import TILE_ROWS
from bitfold.coding.kernels.jit import allocate_aligned_zeros, f32, jit_helper, jit_inline
from bitfold.coding.kernels.simd import load, store
from bitfold.models.photo import layout

TOP_MARGIN, LEFT_MARGIN, RIGHT_MARGIN = 2, 4, 4  # Filled with copies of the nearest known pixel.
ERROR_DECAY = 0.92  # Per pixel, for the running mean of absolute errors.

# Offsets into a lane's scratch row. Most fields have three entries, one per channel.
# The logarithms of the first vector become features.
ERROR_SCALE, RUNNING_ERROR, VARIANCE, CONTRAST, SQUARED_BIN_WIDTH = 0, 3, 6, 9, 10
# The softsigns of the second vector become features.
MEDIAN_DIFFERENCE, CORRELATION, COUPLING, INTENSITY = 16, 19, 22, 25
LINEAR_PREDICTION, MEDIAN, BASE, ERROR, SCRATCH_SIZE = 32, 35, 38, 41, 48


class ReconstructionBuffer(NamedTuple):
    """The reconstructed pixels and per-lane buffers. A gray image fills all three channels."""

    pixels: np.ndarray  # float32 (H, W, 3) plus the margins and one row: the decoded values.
    errors: np.ndarray  # Same shape: the pixels minus their linear predictions.
    running_errors: np.ndarray  # (1 + H, 3): mean absolute error at each row's latest pixel.
    scratch: np.ndarray  # (lanes, SCRATCH_SIZE)
    features: np.ndarray  # uint8 (lanes, features)
    head_inputs: np.ndarray  # (lanes, 3, 16), indexed by the constants of `layout`.
    regression: Regression
    height: int
    width: int
    max_error: int


def create_reconstruction_buffer(height: int, width: int, max_error: int) -> ReconstructionBuffer:
    """Create the buffer for `height` × `width` pixels with an error of at most `max_error` per
    sample.
    """
    lane_count = -(-min(height, (width + 1) // 2) // TILE_ROWS) * TILE_ROWS
    shape = (TOP_MARGIN + height + 1, LEFT_MARGIN + width + RIGHT_MARGIN, 3)
    return ReconstructionBuffer(
        np.full(shape, 128, f32),
        np.full(shape, 8, f32),
        np.full((1 + height, 3), 2, f32),
        allocate_aligned_zeros((lane_count, SCRATCH_SIZE), f32),
        allocate_aligned_zeros((lane_count, layout.FEATURES), np.uint8),
        allocate_aligned_zeros((lane_count, layout.CHANNELS, layout.HEAD_INPUTS), f32),
        create_regression(height, lane_count),
        height,
        width,
        int(max_error),
    )


def extract_image(buffer: ReconstructionBuffer, channel_count: int) -> np.ndarray:
    """Return the completed image in `buffer` as uint8 (H, W, channel_count)."""
    return buffer.pixels[TOP_MARGIN:-1, LEFT_MARGIN:-RIGHT_MARGIN, :channel_count].astype(np.uint8)


@jit_inline
def count_steps(buffer: ReconstructionBuffer) -> int:
    """Return the number of wavefronts in the image of `buffer`."""
    return buffer.width + 2 * (buffer.height - 1)


@jit_inline
def get_wavefront(buffer: ReconstructionBuffer, step: int) -> tuple[int, int]:
    """Return the top row and the lane count of wavefront `step`, which has one lane per row.

    The lane count is 0 for odd steps of an image that is one pixel wide.
    """
    top_row = max(0, (step - buffer.width + 2) // 2)
    return top_row, min(buffer.height - 1, step // 2) + 1 - top_row


@jit_inline
def get_bin_range(buffer: ReconstructionBuffer, lane: int, channel: int) -> tuple[int, int]:
    """Return the value of the lowest bin and the bin count for the sample of `lane` and `channel`.

    One bin is centered on the sample's linear prediction.
    """
    if buffer.max_error == 0:
        return 0, 256
    max_error, center = (
        buffer.max_error,
        int(buffer.head_inputs[lane, channel, layout.FITTED] + f32(0.5)),
    )
    origin = (center + max_error) % (2 * max_error + 1) - max_error
    return origin, get_bin_index(buffer, origin, 255) + 1


@jit_inline
def get_bin_index(buffer: ReconstructionBuffer, origin: int, value: int | np.int64) -> int:
    """Return the index of the bin that contains `value`, where bin 0 is centered on `origin`."""
    if buffer.max_error == 0:
        return int(value)
    return (int(value) - origin + buffer.max_error) // (2 * buffer.max_error + 1)


@jit_inline
def store_sample(buffer: ReconstructionBuffer, lane: int, channel: int, value: int) -> None:
    """Store the bin value `value` as the sample of `lane` and `channel`.

    It is clamped to [0, 255], which can only reduce the error.
    """
    head_inputs, restored = buffer.head_inputs, f32(min(max(value, 0), 255))
    head_inputs[lane, channel, layout.LOWER_EDGE] = f32(value - buffer.max_error) - f32(0.5)
    head_inputs[lane, channel, layout.VALUE] = restored
    buffer.scratch[lane, ERROR + channel] = restored - head_inputs[lane, channel, layout.FITTED]


@jit_helper
def commit_wavefront(buffer: ReconstructionBuffer, step: int) -> None:
    """Write the stored samples of wavefront `step` to `buffer`, and update the regression."""
    top_row, lane_count = get_wavefront(buffer, step)
    scratch, samples, weighted = (
        buffer.scratch,
        buffer.regression.samples,
        buffer.regression.weighted,
    )
    for lane in range(lane_count):
        y, x = top_row + lane, step - 2 * (top_row + lane)
        for channel in range(3):
            value, error = (
                buffer.head_inputs[lane, channel, layout.VALUE],
                scratch[lane, ERROR + channel],
            )
            buffer.pixels[TOP_MARGIN + y, LEFT_MARGIN + x, channel] = value
            buffer.errors[TOP_MARGIN + y, LEFT_MARGIN + x, channel] = error
            decayed_error = f32(ERROR_DECAY) * scratch[lane, RUNNING_ERROR + channel]
            buffer.running_errors[y + 1, channel] = decayed_error + f32(1 - ERROR_DECAY) * (
                abs(error) + f32(2**-10)
            )
            samples[lane, TARGET_OFFSET + channel] = value - scratch[lane, BASE + channel]
        if y == 0 or x == 0 or x == buffer.width - 1:
            _fill_margins(buffer.pixels, y, x, buffer.width)
            _fill_margins(buffer.errors, y, x, buffer.width)
    for lane in range(lane_count):
        error_scale = (
            scratch[lane, ERROR_SCALE]
            + scratch[lane, ERROR_SCALE + 1]
            + scratch[lane, ERROR_SCALE + 2]
        )
        error_scale = error_scale * f32(1 / 3) + f32(0.5)
        for channel in range(3):
            error_scale += f32(0.1) * abs(scratch[lane, ERROR + channel])
        weight = f32(1) / (error_scale * error_scale)
        for offset in range(lane * SAMPLE_SIZE, (lane + 1) * SAMPLE_SIZE, 16):
            store(weighted, offset, load(samples, offset) * weight)
    if lane_count:
        update_regression(buffer.regression, step, top_row, lane_count)


@jit_helper
def _fill_margins(plane: np.ndarray, y: int, x: int, width: int) -> None:
    for channel in range(3):
        value = plane[TOP_MARGIN + y, LEFT_MARGIN + x, channel]
        for offset in range(1, 5):
            if y == 0:
                plane[0, LEFT_MARGIN + x + offset, channel] = plane[
                    1, LEFT_MARGIN + x + offset, channel
                ] = value
            if x == 0:
                plane[TOP_MARGIN + y, LEFT_MARGIN - offset, channel] = value
                plane[TOP_MARGIN + y + 1, LEFT_MARGIN - offset, channel] = value
            if x == width - 1:
                plane[TOP_MARGIN + y, LEFT_MARGIN + x + offset, channel] = value
