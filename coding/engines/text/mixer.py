"""Mixes the experts' predictions into a nibble's probabilities, with weights that adapt online.

    logits = Σ ((1 + gain) · gate + shift + weight[set]) · expert_logits
               + bias[set] · one_hot(predicted_nibble)

`gain` and `shift` start at 0, where this equals the trained model. `gain`, `shift`, `weight` and
`bias` follow the gradient of the log-likelihood after each nibble. Each group of lanes has separate
weights.
"""

from typing import NamedTuple

import numpy as np

from bitfold.coding.coders.base import TOTAL_FREQUENCY
from bitfold.coding.engines.text.state import GROUP_SIZE, HIGH, Tables
from bitfold.coding.kernels.jit import (
    allocate_aligned_zeros,
    copy_aligned,
    f32,
    jit_helper,
    jit_inline,
)
from bitfold.coding.kernels.simd import Float32x16, load, splat, store
from bitfold.coding.kernels.simd_math import exp, one_hot
from bitfold.models.text.config import EVIDENCE_UNIT, GATES, LOW_LOGITS, MAX_EXPERTS, NIBBLE

_FREQUENCY_SCALE = (
    TOTAL_FREQUENCY - 64
)  # Reserves 64 for the minimum frequency of 1 and float32 rounding.

# Learning rates as multiples of the model's `adaptation`, which decays from 7 times its value.
_WEIGHT_RATE, _BIAS_RATE, _SHIFT_RATE = f32(0.5), f32(3.0), f32(0.15)
_INITIAL_RATE_GAIN, _RATE_DECAY_STEPS = 6.0, 100.0
# The drift, |gain|² + |shift|², measures how far a block is from the training distribution. At low
# drift, updates add more noise than they remove, so the weight sets use a lower learning rate and
# most updates are skipped.
_DRIFT_THRESHOLD, _WARMUP_STEPS, _LOW_DRIFT_UPDATE_INTERVAL = f32(0.15), 256, 5


class Mixer(NamedTuple):
    """The mixing weights of all groups."""

    weights: np.ndarray  # float32 (groups, 2, experts, SETS, 2): weight and bias.
    gate_corrections: np.ndarray  # float32 (groups, 2, 2, MAX_EXPERTS): gain and shift.
    learning_rate: float


def create_mixer(trained_weights: np.ndarray, group_count: int, learning_rate: float) -> Mixer:
    """Create a mixer with `learning_rate` and `group_count` copies of `trained_weights`."""
    weights = copy_aligned(np.broadcast_to(trained_weights, (group_count, *trained_weights.shape)))
    return Mixer(
        weights,
        allocate_aligned_zeros((group_count, 2, 2, MAX_EXPERTS), np.float32),
        float(learning_rate),
    )


@jit_inline
def _load_network_logits(outputs: np.ndarray, half: int, high_nibble: int) -> Float32x16:
    return load(outputs, 0 if half == HIGH else LOW_LOGITS + high_nibble * NIBBLE)


@jit_inline
def compute_nibble_frequencies(probabilities: Float32x16) -> Float32x16:
    """Quantize 16 `probabilities` to integers of at least 1 that sum to `TOTAL`.

    The rounding remainder is added to the first frequency.
    """
    frequencies = (probabilities * _FREQUENCY_SCALE).floor() + 1.0
    return frequencies + one_hot(0) * (f32(TOTAL_FREQUENCY) - frequencies.sum())


@jit_helper
def mix_experts(
    mixer: Mixer, tables: Tables, outputs: np.ndarray, start_lane: int, stop_lane: int, half: int
) -> None:
    """Set the probabilities of one group's lanes. They are finite and positive for any weights.

    Args:
        mixer: The mixing weights.
        tables: The tables, whose lanes hold the experts' logits and receive the probabilities.
        outputs: The network's outputs, float32 (lane_count, OUTPUTS).
        start_lane: The group's first lane.
        stop_lane: One past the group's last lane.
        half: `HIGH` or `LOW`, the nibble of the byte.
    """
    weights, corrections = (
        mixer.weights[start_lane // GROUP_SIZE, half],
        mixer.gate_corrections[start_lane // GROUP_SIZE, half],
    )
    gain, shift = load(corrections, 0) + 1.0, load(corrections, MAX_EXPERTS)
    for index in range(start_lane, stop_lane):
        lane = tables.lanes[index]
        gates, sets, predicted = (
            lane.probabilities,
            lane.weight_sets[half],
            lane.predicted_nibbles[half],
        )
        store(gates, 0, load(outputs[index], GATES + half * MAX_EXPERTS) * gain + shift)
        network_logits = _load_network_logits(outputs[index], half, tables.nibbles[HIGH, index])
        weighted_sum = biases = splat(0.0)
        for expert in range(1, len(weights)):
            expert_logits = load(lane.expert_logits[half], expert * NIBBLE)
            weighted_sum += expert_logits * (gates[expert] + weights[expert, sets[expert], 0])
            biases += one_hot(predicted[expert]) * weights[expert, sets[expert], 1]
        logits = (
            network_logits * (gates[0] + weights[0, sets[0], 0])
            + weighted_sum * EVIDENCE_UNIT
            + biases
        )
        store(lane.probabilities, 0, logits)
    # Short loops let the CPU overlap the lanes' long chains of dependent operations.
    for lane in tables.lanes[start_lane:stop_lane]:
        logits = load(lane.probabilities, 0)
        store(lane.probabilities, 0, (logits - logits.max()).clamp(-30.0, 0.0))
    for lane in tables.lanes[start_lane:stop_lane]:
        store(lane.probabilities, 0, exp(load(lane.probabilities, 0)))
    for lane in tables.lanes[start_lane:stop_lane]:
        exponentials = load(lane.probabilities, 0)
        store(lane.probabilities, 0, exponentials / exponentials.sum())


@jit_helper
def update_mixer(
    mixer: Mixer, tables: Tables, outputs: np.ndarray, start_lane: int, stop_lane: int, half: int
) -> None:
    """Take one gradient ascent step per lane on the nibble that it last coded.

    The arguments are those of `mix_experts`.
    """
    weights, corrections = (
        mixer.weights[start_lane // GROUP_SIZE, half],
        mixer.gate_corrections[start_lane // GROUP_SIZE, half],
    )
    gain, shift = load(corrections, 0), load(corrections, MAX_EXPERTS)
    drift, step_count = (gain * gain + shift * shift).sum(), tables.lanes[start_lane].length
    if (
        drift < _DRIFT_THRESHOLD
        and step_count > _WARMUP_STEPS
        and step_count % _LOW_DRIFT_UPDATE_INTERVAL
    ):
        return
    learning_rate = f32(
        mixer.learning_rate * (1.0 + _INITIAL_RATE_GAIN / (1.0 + step_count / _RATE_DECAY_STEPS))
    )
    rate_scale = drift if drift < 1 else f32(1)
    weight_rate, bias_rate = _WEIGHT_RATE * rate_scale, _BIAS_RATE * rate_scale
    gain_update = shift_update = splat(0.0)
    for index in range(start_lane, stop_lane):
        lane = tables.lanes[index]
        sets, predicted = lane.weight_sets[half], lane.predicted_nibbles[half]
        errors = lane.probabilities  # The buffer is reused for the gradient of the logits.
        error = (one_hot(tables.nibbles[half, index]) - load(errors, 0)) * learning_rate
        store(errors, 0, error)
        gradient = (
            error * _load_network_logits(outputs[index], half, tables.nibbles[HIGH, index])
        ).sum()
        weights[0, sets[0], 0] += gradient * weight_rate
        gradients = one_hot(0) * gradient
        error *= EVIDENCE_UNIT
        for expert in range(1, len(weights)):
            gradient = (error * load(lane.expert_logits[half], expert * NIBBLE)).sum()
            gradients += one_hot(expert) * gradient
            set_index, predicted_nibble = sets[expert], predicted[expert]
            weights[expert, set_index, 0] += gradient * weight_rate
            weights[expert, set_index, 1] += (
                errors[predicted_nibble & 15] * f32(predicted_nibble < NIBBLE) * bias_rate
            )
        gain_update += gradients * load(outputs[index], GATES + half * MAX_EXPERTS)
        shift_update += gradients
    store(corrections, 0, gain + gain_update)
    store(corrections, MAX_EXPERTS, shift + shift_update * _SHIFT_RATE)
