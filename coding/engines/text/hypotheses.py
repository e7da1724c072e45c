"""Alternative continuations of a text under the text model, for noisy-channel decoding."""

import numpy as np

from bitfold.coding.engines.text.coding_loop import TextCodingState, Weights
from bitfold.coding.engines.text.nibble_kernel import (
    LOOKUP,
    MIX,
    NETWORK,
    UPDATE_HISTORY,
    KernelState,
)
from bitfold.coding.engines.text.state import HIGH, HISTORY_PADDING, LOW

_CONTEXT_BYTES = 1 << 16
_EXTRA_STEP_CAPACITY = 1024


class TextHypotheses:
    """Continuations of `context` under `weights`, with one lane per hypothesis.

    The tables and the mixer are updated only on the last 64 KiB of `context`.
    """

    def __init__(self, weights: Weights, context: bytes) -> None:
        known_bytes = np.frombuffer(context[-_CONTEXT_BYTES:] + b"\0", np.uint8)[:, None].copy()
        self._weights, self._step, self._hypothesis_count = weights, len(known_bytes) - 1, 1
        self._state = TextCodingState(weights, 1, len(known_bytes), known_bytes)
        self._state.predict_nibbles(0, 2 * self._step + 1)
        self._context_state = self._state.kernel_state
        self._gather_lanes(np.zeros(1, np.int64))

    def log_probabilities(self) -> np.ndarray:
        """See `Hypotheses.log_probabilities`."""
        return np.log(
            self._state.compute_byte_probabilities(self._step)[: self._hypothesis_count],
            dtype=np.float64,
        )

    def extend(self, parents: np.ndarray, symbols: np.ndarray) -> None:
        """See `Hypotheses.extend`."""
        self._step += 1
        self._gather_lanes(parents)
        self._state.nibbles[[HIGH, LOW], : self._hypothesis_count] = np.divmod(
            symbols.astype(np.uint8), 16
        )
        self._state.predict_nibbles(
            2 * self._step, 2 * self._step + 1, UPDATE_HISTORY | LOOKUP | NETWORK | MIX
        )

    def _gather_lanes(self, parents: np.ndarray) -> None:
        """Copy lane `parents[i]` to lane i, reallocating the state if it is full."""
        old_state, self._hypothesis_count = self._state.kernel_state, len(parents)
        used_bytes = HISTORY_PADDING + self._step + 1
        if (
            len(old_state.known_bytes)
            or len(parents) > old_state.lane_count
            or used_bytes > old_state.tables.lane_bytes.shape[1]
        ):
            self._state = self._create_read_only_state(
                max(len(parents), old_state.lane_count), self._step + _EXTRA_STEP_CAPACITY
            )
        new_state, rows = (
            self._state.kernel_state,
            np.resize(parents, self._state.kernel_state.lane_count),
        )
        used_bytes = min(used_bytes, old_state.tables.lane_bytes.shape[1])
        new_state.tables.lane_bytes[: len(rows), :used_bytes] = old_state.tables.lane_bytes[
            rows, :used_bytes
        ]
        for target, source in zip(
            _get_lane_arrays(new_state), _get_lane_arrays(old_state), strict=True
        ):
            target[: len(rows)] = source[rows]

    def _create_read_only_state(self, lane_count: int, step_count: int) -> TextCodingState:
        """Create a state whose lanes share the context's tables. Its matches point into lane 0."""
        state, context_tables = (
            TextCodingState(self._weights, lane_count, step_count),
            self._context_state.tables,
        )
        matches = context_tables.matches.copy()
        matches["per_lane"] = 0
        tables = state.kernel_state.tables._replace(
            counts=context_tables.counts,
            slots=context_tables.slots,
            matches=matches,
            entries=context_tables.entries,
        )
        state.kernel_state = state.kernel_state._replace(tables=tables)
        state.kernel_state.mixer.weights[...] = self._context_state.mixer.weights
        state.kernel_state.mixer.gate_corrections[...] = self._context_state.mixer.gate_corrections
        return state


def _get_lane_arrays(kernel_state: KernelState) -> list[np.ndarray]:
    """Return the per-lane state, except the bytes, as unstructured rows for fast copying."""
    return [kernel_state.tables.lanes[:, None].view(np.uint8), *kernel_state.lstm_state]
