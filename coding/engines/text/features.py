"""Records the table lookups of the coding loop for each byte, as features for training."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bitfold.coding.engines.text.coding_loop import TextCodingState, Weights
from bitfold.coding.engines.text.lstm import build_network, get_tensor_specs
from bitfold.coding.engines.text.nibble_kernel import (
    ALL_STAGES,
    LOOKUP,
    UPDATE_HISTORY,
    UPDATE_MIXER,
    UPDATE_TABLES,
)
from bitfold.coding.engines.text.state import HISTORY_PADDING, LANE_DTYPE
from bitfold.coding.engines.text.tensors import create_float_step_function
from bitfold.models.text.config import TextConfig

type Features = dict[str, np.ndarray]

# The lane's record field for each feature that has one entry per expert.
_EXPERT_FIELDS = {
    "evidence": "expert_logits",
    "sets": "weight_sets",
    "guesses": "predicted_nibbles",
}


class FeatureRecorder:
    """Runs the coding loop's table stages, which need `config` but no trained weights."""

    def __init__(self, config: TextConfig) -> None:
        zero_weights = {
            name: np.zeros(*layout) for name, layout in get_tensor_specs(config).items()
        }
        self._weights = Weights(config, build_network(config, zero_weights), zero_weights["mixer"])

    def record_windows(
        self,
        known_bytes: np.ndarray,
        starts: Sequence[int],
        window_length: int,
        freeze_tables: bool = False,
    ) -> Features:
        """Record the features of windows of `known_bytes`.

        Args:
            known_bytes: uint8 (step_count, lane_count).
            starts: The first step of each window, ascending by at least `window_length`.
            window_length: The number of steps per window.
            freeze_tables: Whether to skip table updates, so that the tables stay empty.

        Returns:
            Arrays (len(starts) * lane_count, window_length, ...) by name. `symbols` holds the
            bytes.
        """
        step_count, lane_count = known_bytes.shape
        config, state = (
            self._weights.config,
            TextCodingState(self._weights, lane_count, step_count, known_bytes),
        )
        advance = functools.partial(
            state.predict_nibbles,
            stages=UPDATE_HISTORY | LOOKUP | (0 if freeze_tables else UPDATE_TABLES),
        )
        source = state.lanes.view(np.uint8).reshape(lane_count, -1)
        snapshots = np.empty((lane_count, window_length, LANE_DTYPE.itemsize), np.uint8)
        recorded = snapshots.view(LANE_DTYPE)[..., 0]
        windows, next_step = [], 0
        for start in starts:
            advance(2 * next_step, 2 * start)
            next_step = start + window_length
            for step in range(start, next_step):
                advance(2 * step, 2 * step + 2)
                snapshots[:, step - start] = source
            window: Features = {
                "symbols": known_bytes[start:next_step].T.astype(np.int64),
                "cues": recorded["context_features"][..., : config.context_feature_count].astype(
                    np.int16
                ),
                "ngrams": recorded["ngrams"][..., : len(config.ngrams)].astype(np.int32),
            }
            for name, field in _EXPERT_FIELDS.items():
                window[name] = recorded[field][:, :, :, : config.expert_count].copy()
            windows.append(window)
        return concatenate_features(windows)

    def sample_text(self, model: Any, size: int) -> bytes:
        """Return `size - 1` bytes sampled from the float `model`, with an empty context."""
        weights = replace(self._weights, mixer=model.mixer.float().numpy(force=True))
        state, generator = (
            TextCodingState(weights, 1, size, network_step=create_float_step_function(model)),
            np.random.default_rng(0),
        )
        for nibble_index in range(2 * size):
            state.predict_nibbles(nibble_index, nibble_index + 1, ALL_STAGES & ~UPDATE_MIXER)
            cdf = np.cumsum(state.lanes["probabilities"][0])
            state.nibbles[nibble_index % 2] = np.searchsorted(cdf[:-1], generator.random())
        return state.kernel_state.tables.lane_bytes[0, HISTORY_PADDING + 1 :].tobytes()


def concatenate_features(parts: Sequence[Features]) -> Features:
    """Concatenate each feature of `parts` along the first axis."""
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
