"""The coding loop for one block, whose bytes are split into lanes that advance in lockstep."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from bitfold.coding.coders.lanes import Lanes
from bitfold.coding.engines.text import nibble_kernel
from bitfold.coding.engines.text.lstm import (
    ZERO_POINT,
    Network,
    allocate_accumulators,
    create_lstm_state,
)
from bitfold.coding.engines.text.mixer import create_mixer
from bitfold.coding.engines.text.nibble_kernel import ALL_STAGES, LOOKUP, MIX, NETWORK, KernelState
from bitfold.coding.engines.text.state import (
    GROUP_SIZE,
    HIGH,
    LOCAL_BITS,
    LOW,
    NEWLINE,
    create_tables,
)
from bitfold.coding.kernels import spin_pool
from bitfold.coding.kernels.jit import allocate_aligned_zeros, get_entry_point
from bitfold.models.text.config import NIBBLE, TextConfig

RING_SIZE = 512  # Rounds whose intervals fit in the encoder's ring buffer.
# The counts are prime, so that the copies of a repeated text start at different steps of their
# lanes, and a later copy can match an earlier one. Each count nearly fills its groups of 16 lanes.
_LANE_COUNTS = (1, 3, 7, 11, 31, 61, 127)
_LARGE_BLOCK_LANE_COUNT, _LARGE_BLOCK_BYTES = 251, 1_500_000
_MAX_BATCH_LANES, _MAX_BATCH_BYTES = 64, 1 << 16

# One network step outside the kernel. Maps int32 row indices (lane_count, ·) of the context and
# n-gram embeddings to float32 outputs (lane_count, OUTPUTS).
type NetworkStep = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Weights:
    """A frozen text model in the layout that the kernels read."""

    config: TextConfig
    network: Network
    mixer: np.ndarray


def select_lane_count(size: int) -> int:
    """Return the lane count for a block of `size` bytes.

    More lanes run faster but compress less, since each lane starts with an empty state.
    """
    if size >= _LARGE_BLOCK_BYTES:
        return _LARGE_BLOCK_LANE_COUNT
    return max(count for count in _LANE_COUNTS if count <= max(1, math.isqrt(size) // 8))


def split_into_lanes(block: np.ndarray, lane_count: int) -> np.ndarray:
    """Return the bytes of `block` as uint8 (step_count, lane_count), padded with zeros."""
    return Lanes.from_block(block, lane_count, 256).symbols.astype(np.uint8)


def join_lanes(table: np.ndarray, size: int) -> np.ndarray:
    """Invert `split_into_lanes`: map `table` (step_count, lane_count) of any dtype to (size,)."""
    return Lanes(size, table.shape[1], 256).join_lanes(table)


def batch_by_length(texts: Sequence[bytes]) -> Iterator[tuple[list[int], np.ndarray, np.ndarray]]:
    """Group non-empty `texts` of similar lengths into batches, with one lane per text.

    Yields:
        The batch's indices into `texts`, its bytes as uint8 (step_count, lane_count), and a mask
        (lane_count, step_count) that is False for padding.
    """
    remaining = sorted(range(len(texts)), key=lambda index: len(texts[index]))
    while remaining:
        step_count = len(texts[remaining[-1]])
        lane_count = max(1, min(_MAX_BATCH_LANES, _MAX_BATCH_BYTES // step_count, len(remaining)))
        indices = [remaining.pop() for _ in range(lane_count)]
        padded = b"".join(texts[index].ljust(step_count, b"\0") for index in indices)
        mask = np.arange(step_count) < np.array([[len(texts[index])] for index in indices])
        yield indices, split_into_lanes(np.frombuffer(padded, np.uint8), lane_count), mask


class TextCodingState:
    """The state of the coding loop. Nibbles are indexed from 0, two per step, and coded in order.

    Args:
        weights: The frozen model.
        lane_count: The number of lanes.
        step_count: The number of bytes per lane.
        known_bytes: uint8 (step_count, lane_count), from which the kernel reads the nibbles. If
            None, the caller sets `nibbles` after each round.
        thread_count: The maximum number of threads, including the calling thread.
        network_step: Runs the network instead of the kernel's implementation.
    """

    def __init__(
        self,
        weights: Weights,
        lane_count: int,
        step_count: int,
        known_bytes: np.ndarray | None = None,
        thread_count: int = 1,
        network_step: NetworkStep | None = None,
    ) -> None:
        config, tables = weights.config, create_tables(weights.config, lane_count, step_count)
        group_count = len(tables.lanes) // GROUP_SIZE
        self.config, self._network_step = config, network_step
        self.kernel_state = KernelState(
            lane_count,
            weights.network,
            create_lstm_state(config, group_count * GROUP_SIZE),
            tables,
            create_mixer(weights.mixer, group_count, config.adaptation),
            allocate_accumulators(config, min(thread_count, group_count)),
            spin_pool.create_task_table(group_count + len(config.counts) + 1),
            np.zeros((0, lane_count), np.uint8) if known_bytes is None else known_bytes,
            allocate_aligned_zeros(
                (2, 1 if known_bytes is None else RING_SIZE, group_count * GROUP_SIZE), np.int32
            ),
            allocate_aligned_zeros((lane_count, NIBBLE), np.float32),
        )
        self.lanes, self.nibbles = tables.lanes[:lane_count], tables.nibbles[:, :lane_count]
        self._run_rounds = get_entry_point(nibble_kernel.run_rounds, self.kernel_state, 0, 0, 0, 0)

    @contextlib.contextmanager
    def run_with_workers(self) -> Iterator[None]:
        """Run the worker threads within the context, which can be entered once per state."""
        worker_count = len(self.kernel_state.sums) - 1
        with spin_pool.start_workers(
            self.kernel_state.task_table,
            worker_count,
            lambda thread_index: self._run_rounds(self.kernel_state, thread_index, 0, 0, 0),
        ):
            yield

    def predict_nibbles(self, start: int, stop: int, stages: int = ALL_STAGES) -> None:
        """Run `stages`, a bit mask, for the nibble indices in `range(start, stop)`."""
        if self._network_step is None:
            self._run_rounds(self.kernel_state, 0, start, stop, stages)
            return
        for nibble_index in range(start, stop):
            if nibble_index % 2 == LOW:
                self._run_rounds(
                    self.kernel_state, 0, nibble_index, nibble_index + 1, stages & ~NETWORK
                )
                continue
            self._run_rounds(
                self.kernel_state, 0, nibble_index, nibble_index + 1, stages & ~(NETWORK | MIX)
            )
            self.kernel_state.lstm_state.outputs[: len(self.lanes)] = self._network_step(
                self.lanes["context_features"][:, : self.config.context_feature_count].astype(
                    np.int32
                ),
                self.lanes["ngrams"][:, : len(self.config.ngrams)].astype(np.int32),
            )
            self._run_rounds(self.kernel_state, 0, nibble_index, nibble_index + 1, MIX)

    def reset_lane(self, lane: int) -> None:
        """Reset `lane` to its initial state. The model must have only per-lane tables."""
        tables, lstm_state = self.kernel_state.tables, self.kernel_state.lstm_state
        tables.lanes[lane : lane + 1].view(np.uint8).fill(0)
        tables.entries[1:].reshape(-1, self.kernel_state.lane_count, 1 << LOCAL_BITS)[:, lane] = 0
        tables.nibbles[HIGH, lane], tables.nibbles[LOW, lane] = 0, NEWLINE
        lstm_state.activations[lane], lstm_state.cells[lane] = ZERO_POINT, 0

    def compute_byte_probabilities(self, step: int) -> np.ndarray:
        """Return the byte probabilities of `step` as float32 (lane_count, 256).

        The round of the step's high nibble must have run, and `known_bytes` must be None.
        """
        high_probabilities = self.lanes["probabilities"].copy()
        joint = np.empty((len(high_probabilities), NIBBLE, NIBBLE), np.float32)
        for value in range(NIBBLE):
            self.nibbles[HIGH] = value
            self.predict_nibbles(2 * step + LOW, 2 * step + LOW + 1, LOOKUP | NETWORK | MIX)
            np.multiply(
                self.lanes["probabilities"], high_probabilities[:, value, None], out=joint[:, value]
            )
        self.lanes["probabilities"] = high_probabilities
        return joint.reshape(len(high_probabilities), -1)
