"""The network's int8 trunk, which runs once per pixel in a kernel."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from bitfold.coding.kernels import gemm_int8
from bitfold.coding.kernels.jit import allocate_aligned_zeros, jit_helper
from bitfold.coding.kernels.simd import load, store
from bitfold.models.photo import layout

# Maps uint8 features (lanes, features) to float32 (lanes, 3 * head_width).
type Network = Callable[[np.ndarray], np.ndarray]
_ACTIVATION_SCALE = 255 / layout.ACTIVATION_LIMIT  # Quantization levels per unit of activation.


class Trunk(NamedTuple):
    """All layers, padded to the largest. Each maps uint8 inputs to sums * scale + bias."""

    sizes: np.ndarray  # int64 (layers, 2): input and output counts.
    weights: np.ndarray  # int8 (layers, ...), each in the layout of `gemm_int8.pack`.
    scales: np.ndarray  # (layers, outputs)
    biases: np.ndarray


def quantize_layer(
    weight: np.ndarray, bias: np.ndarray, is_first: bool, is_last: bool
) -> dict[str, Any]:
    """Quantize a float linear layer.

    Args:
        weight: (outputs, inputs).
        bias: (outputs,).
        is_first: Whether the inputs are features, whose zero point is 128.
        is_last: Whether the outputs are floats instead of quantized activations.

    Returns:
        The int8 `weight`, and the float32 `scale` and `bias` of each output.
    """
    integers, scales = gemm_int8.quantize_weights(weight)
    input_scale, zero_point = (layout.FEATURE_UNIT, 128) if is_first else (_ACTIVATION_SCALE, 0)
    output_scale = 1.0 if is_last else _ACTIVATION_SCALE
    scale = scales.astype(np.float64) * (output_scale / input_scale)
    offset = bias.astype(np.float64) * output_scale - scale * (
        zero_point * integers.sum(1, np.int64)
    )
    return {"weight": integers, "scale": scale.astype("f4"), "bias": offset.astype("f4")}


def build_trunk(layers: list[Mapping[str, np.ndarray]]) -> Trunk:
    """Pack `layers`, the results of `quantize_layer`, for the kernel."""
    sizes = np.array([layer["weight"].shape[::-1] for layer in layers], np.int64)
    input_count, output_count = sizes.max(axis=0)
    trunk = Trunk(
        sizes,
        allocate_aligned_zeros(
            (
                len(layers),
                output_count // 16,
                input_count // gemm_int8.DOT_DEPTH,
                16 * gemm_int8.DOT_DEPTH,
            ),
            np.int8,
        ),
        allocate_aligned_zeros((len(layers), output_count), np.float32),
        allocate_aligned_zeros((len(layers), output_count), np.float32),
    )
    for index, layer in enumerate(layers):
        packed = gemm_int8.pack_weights(layer["weight"])
        trunk.weights[index, : packed.shape[0], : packed.shape[1]] = packed
        trunk.scales[index, : sizes[index, 1]] = layer["scale"]
        trunk.biases[index, : sizes[index, 1]] = layer["bias"]
    return trunk


@jit_helper
def run_trunk(
    trunk: Trunk,
    features: np.ndarray,
    activations: np.ndarray,
    sums: np.ndarray,
    result: np.ndarray,
    start_lane: int,
    stop_lane: int,
) -> None:
    """Run `trunk` for a range of lanes.

    Args:
        trunk: The weights.
        features: The input, uint8 (lanes, features).
        activations: Scratch space, uint8 (lanes, maximum output count).
        sums: Scratch space, int32 of the same shape.
        result: The output, float32 (lanes, 3, head_width).
        start_lane: The first lane, a multiple of 4.
        stop_lane: One past the last lane.
    """
    stride, layer_count = sums.shape[1], len(trunk.sizes)
    for layer in range(layer_count):
        input_count, output_count = trunk.sizes[layer, 0], trunk.sizes[layer, 1]
        weights = trunk.weights[layer, : output_count // 16, : input_count // gemm_int8.DOT_DEPTH]
        gemm_int8.multiply_rows(
            activations if layer else features, weights, sums, start_lane, stop_lane - start_lane
        )
        for lane in range(start_lane, stop_lane):
            for unit in range(0, output_count, 16):
                # A sum is under 1024 * 255 * 63 < 2²⁴, so it is exact in float32.
                value = load(sums, lane * stride + unit) * load(trunk.scales, layer * stride + unit)
                value += load(trunk.biases, layer * stride + unit)
                if layer == layer_count - 1:
                    store(result, lane * output_count + unit, value)
                else:
                    store(activations, lane * stride + unit, value.clamp(0.0, 255.0).round())
