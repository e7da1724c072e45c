"""The forward algorithm in float32, in a fixed order of operations, for many lanes at once.

Table entries are at least 2^-32, and no value is a product of over three, so none is denormal.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bitfold.coding.coders.digits import get_grid_shape
from bitfold.coding.kernels.jit import allocate_aligned_zeros, jit_inline, kernel
from bitfold.coding.kernels.simd import VECTOR_WIDTH, load, splat, store


@dataclass(frozen=True)
class ProbabilityTables:
    """Probabilities whose rows are zero-padded to full vectors, or to the digit grid."""

    initial: np.ndarray  # (padded states,)
    transition: np.ndarray  # (states, padded states)
    emission: np.ndarray  # (states, rows × columns)
    likelihoods: np.ndarray  # (alphabet, padded states): `emission`, transposed.

    @classmethod
    def from_units(cls, initial: np.ndarray, transition: np.ndarray, emission: np.ndarray) -> Self:
        """Build the tables from the frozen arrays, which are in units of 2^-32."""
        row_count, column_count = get_grid_shape(emission.shape[1])
        padded_state_count = -(-len(initial) // VECTOR_WIDTH) * VECTOR_WIDTH

        def build_padded_table(units: np.ndarray, width: int) -> np.ndarray:
            table = allocate_aligned_zeros((*units.shape[:-1], width), np.float32)
            table[..., : units.shape[-1]] = units * 2.0**-32
            return table

        return cls(
            build_padded_table(initial, padded_state_count),
            build_padded_table(transition, padded_state_count),
            build_padded_table(emission, row_count * column_count),
            build_padded_table(emission.T, padded_state_count),
        )


class ForwardFilter:
    """A `Predictor` that runs the forward algorithm in `lane_count` lanes."""

    def __init__(self, tables: ProbabilityTables, lane_count: int) -> None:
        self._tables = tables
        self._predicted = allocate_aligned_zeros(
            (lane_count, len(tables.initial)), np.float32
        )  # p(z_t | x_<t)
        self._predicted[:] = tables.initial
        self.beliefs = allocate_aligned_zeros(self._predicted.shape, np.float32)  # p(z_t | x_≤t)

    def predict_weights(self, weights: np.ndarray) -> None:
        _multiply_table(self._predicted, self._tables.emission, weights.reshape(len(weights), -1))

    def advance(self, symbols: np.ndarray) -> None:
        _update_beliefs(self._predicted, self._tables.likelihoods, symbols, self.beliefs)
        _multiply_table(self.beliefs, self._tables.transition, self._predicted[: len(symbols)])


@kernel
def _update_beliefs(
    predicted: np.ndarray, likelihoods: np.ndarray, symbols: np.ndarray, beliefs: np.ndarray
) -> None:
    """Apply Bayes' rule: `beliefs` ∝ `predicted` × the likelihood of each lane's symbol."""
    padded_state_count = predicted.shape[1]
    for lane in range(len(symbols)):
        row, likelihood, total = (
            lane * padded_state_count,
            symbols[lane] * padded_state_count,
            splat(0),
        )
        for offset in range(0, padded_state_count, VECTOR_WIDTH):
            joint = load(predicted, row + offset) * load(likelihoods, likelihood + offset)
            store(beliefs, row + offset, joint)
            total += joint
        scale = np.float32(1) / total.sum()
        for offset in range(row, row + padded_state_count, VECTOR_WIDTH):
            store(beliefs, offset, load(beliefs, offset) * scale)


@kernel
def _multiply_table(probabilities: np.ndarray, table: np.ndarray, output: np.ndarray) -> None:
    """Write `probabilities` @ `table` to `output`, summing from the first state to the last."""
    last = len(output) - 1
    for first in range(
        0, len(output), 4
    ):  # Four lanes share each load; spare ones repeat the last.
        lanes = first, min(first + 1, last), min(first + 2, last), min(first + 3, last)
        for offset in range(0, table.shape[1], VECTOR_WIDTH):
            _multiply_four_lanes(probabilities, table, output, lanes, offset)


@jit_inline
def _multiply_four_lanes(
    probabilities: np.ndarray,
    table: np.ndarray,
    output: np.ndarray,
    lanes: tuple[int, ...],
    offset: int,
) -> None:
    width, sums = table.shape[1], (splat(0), splat(0), splat(0), splat(0))
    for state in range(len(table)):
        row = load(table, state * width + offset)
        sums = (
            sums[0] + row * probabilities[lanes[0], state],
            sums[1] + row * probabilities[lanes[1], state],
            sums[2] + row * probabilities[lanes[2], state],
            sums[3] + row * probabilities[lanes[3], state],
        )
    for index in range(4):
        store(output, lanes[index] * width + offset, sums[index])
