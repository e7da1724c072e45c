"""The per-channel heads, which map the trunk's output to a logistic mixture and adapt online."""

from typing import NamedTuple

import numpy as np

from bitfold.coding.engines.photo.context import broadcast_channels
from bitfold.coding.kernels.jit import (
    allocate_aligned_zeros,
    copy_aligned,
    f32,
    jit_helper,
    jit_inline,
)
from bitfold.coding.kernels.simd import Float32x16, iota, load, splat, store
from bitfold.coding.kernels.simd_math import exp, sigmoid
from bitfold.models.photo import layout

# Offsets into a lane's mixture. Each field is a vector in which the three components repeat.
MIXTURE_WEIGHTS, MEANS, INVERSE_SCALES, MIXTURE_SIZE = 0, 16, 32, 48
_OUTPUT_LIMIT = 1e3  # Keeps the arithmetic finite for any weights.
_Z_LIMIT = 20.0  # The sigmoid's argument is clamped to this many scales from the mean.
_GRADIENT_LIMIT = 4.0
_MAGNITUDE_DECAY, _MAGNITUDE_FLOOR, _INITIAL_MAGNITUDE = 0.98, 1.0, 8.0
_NEIGHBOR_COMPONENT_MASK = (np.arange(16) % 3 == 2).astype(f32)
_OUTPUT_MASKS = (np.arange(16) // 3 == np.arange(5)[:, None]).astype(f32)


class Heads(NamedTuple):
    """The weights and buffers of the three heads. The last row of a head's weights is its bias."""

    context_weights: np.ndarray  # (3, CUES, head_width)
    weights: np.ndarray  # (3, head_width + 1, OUTPUTS)
    gradient_magnitudes: np.ndarray  # Same shape: each weight's mean absolute gradient.
    # (lanes, 3, head_width): the trunk's output, overwritten by the activations.
    hidden: np.ndarray
    outputs: np.ndarray  # (lanes, OUTPUTS), overwritten by the gradients.
    mixtures: np.ndarray  # (lanes, MIXTURE_SIZE)
    learning_rate: float


def create_heads(
    context_weights: np.ndarray, weights: np.ndarray, learning_rate: float, lane_count: int
) -> Heads:
    """Create heads for `lane_count` lanes from the trained `context_weights` and `weights`.

    `Heads` gives the shapes. `learning_rate` is the step size of `update_heads`.
    """
    return Heads(
        copy_aligned(context_weights),
        copy_aligned(weights),
        copy_aligned(np.full(weights.shape, _INITIAL_MAGNITUDE, f32)),
        allocate_aligned_zeros((lane_count, layout.CHANNELS, context_weights.shape[2]), f32),
        allocate_aligned_zeros((lane_count, layout.OUTPUTS), f32),
        allocate_aligned_zeros((lane_count, MIXTURE_SIZE), f32),
        float(learning_rate),
    )


@jit_helper
def predict_mixtures(heads: Heads, head_inputs: np.ndarray, channel: int, lane_count: int) -> None:
    """Compute `heads.mixtures` of `channel` for `lane_count` lanes from `head_inputs` (lanes, 3,
    ·).
    """
    hidden, weights, width = heads.hidden, heads.weights, heads.hidden.shape[2]
    for lane in range(lane_count):
        for unit in range(0, width, 16):
            offset = (lane * layout.CHANNELS + channel) * width + unit
            total = load(hidden, offset)
            for feature in range(layout.CONTEXT_FEATURES):
                column = load(
                    heads.context_weights,
                    (channel * layout.CONTEXT_FEATURES + feature) * width + unit,
                )
                total += column * head_inputs[lane, channel, feature]
            store(hidden, offset, total.clamp(0.0, layout.ACTIVATION_LIMIT))
    weight_offset = channel * (width + 1) * 16
    for lane in range(0, lane_count, 4):  # The buffers are padded to a multiple of 4 lanes.
        a = b = c = d = load(weights, weight_offset + width * 16)
        for unit in range(width):
            row = load(weights, weight_offset + unit * 16)
            a, b = a + row * hidden[lane, channel, unit], b + row * hidden[lane + 1, channel, unit]
            c += row * hidden[lane + 2, channel, unit]
            d += row * hidden[lane + 3, channel, unit]
        store(heads.outputs, lane * 16, a.clamp(-_OUTPUT_LIMIT, _OUTPUT_LIMIT))
        store(heads.outputs, lane * 16 + 16, b.clamp(-_OUTPUT_LIMIT, _OUTPUT_LIMIT))
        store(heads.outputs, lane * 16 + 32, c.clamp(-_OUTPUT_LIMIT, _OUTPUT_LIMIT))
        store(heads.outputs, lane * 16 + 48, d.clamp(-_OUTPUT_LIMIT, _OUTPUT_LIMIT))
    for lane in range(lane_count):
        _build_mixture(heads, head_inputs, channel, lane)


@jit_inline
def _build_mixture(heads: Heads, head_inputs: np.ndarray, channel: int, lane: int) -> None:
    outputs, mixtures, error_scale = (
        heads.outputs,
        heads.mixtures,
        head_inputs[lane, channel, layout.MEAN_ERROR],
    )
    max_logit = max(outputs[lane, 0], outputs[lane, 1], outputs[lane, 2])
    exponentials = exp(
        (broadcast_channels(outputs, lane, layout.LOGITS) - max_logit).clamp(-15.0, 0.0)
    )
    store(
        mixtures,
        lane * MIXTURE_SIZE + MIXTURE_WEIGHTS,
        exponentials / (exponentials * (iota() < 3)).sum(),
    )
    log_scales = broadcast_channels(outputs, lane, layout.LOG_SCALES)
    inverse_scales = (
        exp(-log_scales.clamp(-layout.LOG_SCALE_LIMIT, layout.LOG_SCALE_LIMIT)) / error_scale
    )
    store(mixtures, lane * MIXTURE_SIZE + INVERSE_SCALES, inverse_scales)
    neighbor_mask = load(_NEIGHBOR_COMPONENT_MASK, 0)
    means = neighbor_mask * head_inputs[lane, channel, layout.NEIGHBOR_PREDICTION]
    means += (1.0 - neighbor_mask) * head_inputs[lane, channel, layout.FITTED]
    means += broadcast_channels(outputs, lane, layout.SHIFTS) * error_scale
    means += (
        broadcast_channels(outputs, lane, layout.GAINS) * head_inputs[lane, channel, layout.ERRORS]
    )
    means += (
        broadcast_channels(outputs, lane, layout.GAINS + 3)
        * head_inputs[lane, channel, layout.ERRORS + 1]
    )
    store(mixtures, lane * MIXTURE_SIZE + MEANS, means)


@jit_inline
def compute_mixture_mean(mixtures: np.ndarray, lane: int) -> float:
    """Return Σₖ πₖ μₖ, the mean of row `lane` of `mixtures`."""
    terms = load(mixtures, lane * MIXTURE_SIZE + MIXTURE_WEIGHTS) * load(
        mixtures, lane * MIXTURE_SIZE + MEANS
    )
    return (terms * (iota() < 3)).sum()


@jit_inline
def compute_mixture_cdf(mixtures: np.ndarray, lane: int, x: Float32x16) -> Float32x16:
    """Return Σₖ πₖ σ((x − μₖ) / sₖ), the CDF at `x` of row `lane` of `mixtures`."""
    total = splat(0.0)
    for k in range(layout.COMPONENTS):
        z = (x - mixtures[lane, MEANS + k]) * mixtures[lane, INVERSE_SCALES + k]
        total += sigmoid(z.clamp(-_Z_LIMIT, _Z_LIMIT)) * mixtures[lane, MIXTURE_WEIGHTS + k]
    return total


@jit_helper
def update_heads(heads: Heads, head_inputs: np.ndarray, channel: int, lane_count: int) -> None:
    """Take one gradient ascent step on the log-likelihood of a wavefront's stored samples.

    The arguments are those of `predict_mixtures`.
    """
    hidden, gradients, width = heads.hidden, heads.outputs, heads.hidden.shape[2]
    weight_offset, total = channel * (width + 1) * 16, splat(0.0)
    for lane in range(lane_count):
        gradient = _compute_gradient(heads.mixtures, head_inputs, channel, lane)
        store(gradients, lane * 16, gradient)
        total += gradient
    _apply_gradient(heads, weight_offset + width * 16, total)
    for unit in range(0, width, 4):
        a = b = c = d = splat(0.0)
        for lane in range(lane_count):
            row = load(gradients, lane * 16)
            a, b = a + row * hidden[lane, channel, unit], b + row * hidden[lane, channel, unit + 1]
            c += row * hidden[lane, channel, unit + 2]
            d += row * hidden[lane, channel, unit + 3]
        _apply_gradient(heads, weight_offset + unit * 16, a)
        _apply_gradient(heads, weight_offset + unit * 16 + 16, b)
        _apply_gradient(heads, weight_offset + unit * 16 + 32, c)
        _apply_gradient(heads, weight_offset + unit * 16 + 48, d)


@jit_inline
def _compute_gradient(
    mixtures: np.ndarray, head_inputs: np.ndarray, channel: int, lane: int
) -> Float32x16:
    """Return the gradient of ln p with respect to a head's outputs."""
    mixture_weights, means = (
        load(mixtures, lane * MIXTURE_SIZE + MIXTURE_WEIGHTS),
        load(mixtures, lane * MIXTURE_SIZE + MEANS),
    )
    inverse_scales = load(mixtures, lane * MIXTURE_SIZE + INVERSE_SCALES)
    lower, bin_width = (
        head_inputs[lane, channel, layout.LOWER_EDGE],
        head_inputs[lane, channel, layout.BIN_WIDTH],
    )
    upper = lower + bin_width
    lower_z = (((f32(-1e9) if lower < 0 else lower) - means) * inverse_scales).clamp(
        -_Z_LIMIT, _Z_LIMIT
    )
    upper_z = (((f32(1e9) if upper > 255 else upper) - means) * inverse_scales).clamp(
        -_Z_LIMIT, _Z_LIMIT
    )
    lower_cdf, upper_cdf = sigmoid(lower_z), sigmoid(upper_z)
    mass = ((upper_cdf - lower_cdf) * mixture_weights * (iota() < 3)).sum()
    low_density, high_density = lower_cdf * (1.0 - lower_cdf), upper_cdf * (1.0 - upper_cdf)
    mean_derivatives = load(_OUTPUT_MASKS, 16) * head_inputs[lane, channel, layout.MEAN_ERROR]
    mean_derivatives += load(_OUTPUT_MASKS, 48) * head_inputs[lane, channel, layout.ERRORS]
    mean_derivatives += load(_OUTPUT_MASKS, 64) * head_inputs[lane, channel, layout.ERRORS + 1]
    mass_derivatives = load(_OUTPUT_MASKS, 0) * (upper_cdf - lower_cdf - mass)
    mass_derivatives += mean_derivatives * inverse_scales * (low_density - high_density)
    mass_derivatives += load(_OUTPUT_MASKS, 32) * (lower_z * low_density - upper_z * high_density)
    gradient = (
        mass_derivatives * mixture_weights / (mass + f32(layout.PROBABILITY_FLOOR) * bin_width)
    )
    # Round to integer multiples of 2⁻¹², so that no later product is denormal.
    return (gradient.clamp(-_GRADIENT_LIMIT, _GRADIENT_LIMIT) * 4096.0).round() * (1 / 4096)


@jit_inline
def _apply_gradient(heads: Heads, offset: int, gradient: Float32x16) -> None:
    """Apply an RMSprop-like update that uses the mean absolute gradient, to avoid a square root."""
    magnitude = abs(gradient) + _MAGNITUDE_FLOOR
    magnitude = load(heads.gradient_magnitudes, offset) * _MAGNITUDE_DECAY + magnitude * (
        1 - _MAGNITUDE_DECAY
    )
    store(heads.gradient_magnitudes, offset, magnitude)
    store(
        heads.weights,
        offset,
        load(heads.weights, offset) + gradient * heads.learning_rate / magnitude,
    )
