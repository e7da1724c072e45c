"""Produces training examples with the coding loop. No feature depends on the network."""

import numpy as np

from bitfold.coding.engines.photo.context import (
    compute_head_inputs,
    extract_features,
    fill_gray_channels,
)
from bitfold.coding.engines.photo.reconstruction import (
    ReconstructionBuffer,
    commit_wavefront,
    count_steps,
    get_bin_index,
    get_bin_range,
    get_wavefront,
    store_sample,
)
from bitfold.coding.kernels.jit import kernel
from bitfold.coding.kernels.simd import load, store
from bitfold.models.photo import layout


@kernel
def record_features(
    buffer: ReconstructionBuffer,
    image: np.ndarray,
    row_indices: np.ndarray,
    features: np.ndarray,
    head_inputs: np.ndarray,
) -> None:
    """Record the trunk features and head inputs of an image's pixels.

    Args:
        buffer: A new reconstruction buffer of the image's size.
        image: uint8 (H, W, 1 or 3).
        row_indices: int32 (H, W), the output row of each pixel. A negative index skips the pixel.
        features: The output for the trunk features, uint8 (rows, 128).
        head_inputs: The output for the head inputs, float32 (rows, 3, 16).
    """
    for step in range(count_steps(buffer)):
        top_row, lane_count = get_wavefront(buffer, step)
        extract_features(buffer, step)
        for channel in range(image.shape[2]):
            compute_head_inputs(buffer, step, channel)
            for lane in range(lane_count):
                origin, _ = get_bin_range(buffer, lane, channel)
                value = np.int64(image[top_row + lane, step - 2 * (top_row + lane), channel])
                center = origin + get_bin_index(buffer, origin, value) * (2 * buffer.max_error + 1)
                store_sample(buffer, lane, channel, center)
        fill_gray_channels(buffer, step, image.shape[2])
        commit_wavefront(buffer, step)
        for lane in range(lane_count):
            row_index = row_indices[top_row + lane, step - 2 * (top_row + lane)]
            if row_index >= 0:
                for offset in range(0, layout.FEATURES, 16):
                    vector = load(buffer.features, lane * layout.FEATURES + offset)
                    store(features, row_index * layout.FEATURES + offset, vector)
                for offset in range(0, 3 * layout.HEAD_INPUTS, 16):
                    vector = load(buffer.head_inputs, lane * 3 * layout.HEAD_INPUTS + offset)
                    store(head_inputs, row_index * 3 * layout.HEAD_INPUTS + offset, vector)
