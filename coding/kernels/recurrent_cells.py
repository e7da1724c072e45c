"""GRU and LSTM cells, with torch's gate order.

A unit update takes the gate pre-activations from the input, those from the hidden state, and the
previous state. These are scalars in a kernel, and tensors in Python.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bitfold.coding.kernels.elementary import sigmoid, tanh
from bitfold.coding.kernels.jit import jit_inline, kernel
from bitfold.coding.kernels.primitives import Real

type Gates = tuple[Real, ...]


@jit_inline
def _update_gru_unit(input_gates: Gates, hidden_gates: Gates, hidden: Real) -> tuple[Real]:
    """Return h' = n + z (h - n), where n = tanh(input_gates[2] + r hidden_gates[2])."""
    candidate = tanh(input_gates[2] + sigmoid(input_gates[0] + hidden_gates[0]) * hidden_gates[2])
    return (candidate + sigmoid(input_gates[1] + hidden_gates[1]) * (hidden - candidate),)


@jit_inline
def _update_lstm_unit(
    input_gates: Gates, hidden_gates: Gates, cell_state: Real
) -> tuple[Real, Real]:
    """Return h' = o tanh c' and c' = f c + i g."""
    gated_candidate = sigmoid(input_gates[0] + hidden_gates[0]) * tanh(
        input_gates[2] + hidden_gates[2]
    )
    cell_state = sigmoid(input_gates[1] + hidden_gates[1]) * cell_state + gated_candidate
    return sigmoid(input_gates[3] + hidden_gates[3]) * tanh(cell_state), cell_state


@kernel
def _update_gru_rows(
    input_gates: np.ndarray, hidden_gates: np.ndarray, hidden: np.ndarray, _: np.ndarray
) -> None:
    width = hidden.shape[1]
    for row in range(len(hidden)):
        x, h, state = (
            _split_three_gates(input_gates[row], width),
            _split_three_gates(hidden_gates[row], width),
            hidden[row],
        )
        for index in range(width):
            gates = (x[0][index], x[1][index], x[2][index]), (h[0][index], h[1][index], h[2][index])
            state[index] = _update_gru_unit(gates[0], gates[1], state[index])[0]


@kernel
def _update_lstm_rows(
    input_gates: np.ndarray, hidden_gates: np.ndarray, hidden: np.ndarray, cell_state: np.ndarray
) -> None:
    width = hidden.shape[1]
    for row in range(len(hidden)):
        x, h = (
            _split_four_gates(input_gates[row], width),
            _split_four_gates(hidden_gates[row], width),
        )
        hidden_row, cell_row = hidden[row], cell_state[row]
        for index in range(width):
            hidden_row[index], cell_row[index] = _update_lstm_unit(
                (x[0][index], x[1][index], x[2][index], x[3][index]),
                (h[0][index], h[1][index], h[2][index], h[3][index]),
                cell_row[index],
            )


@jit_inline
def _split_three_gates(gates: np.ndarray, width: int) -> tuple[np.ndarray, ...]:
    """Return a view per gate. Indexing from 0 lets numba omit the test for negative indices."""
    return gates, gates[width:], gates[2 * width :]


@jit_inline
def _split_four_gates(gates: np.ndarray, width: int) -> tuple[np.ndarray, ...]:
    return gates, gates[width:], gates[2 * width :], gates[3 * width :]


class Cell(NamedTuple):
    """A cell type: its number of gates, and its update functions for one unit and for a batch."""

    gate_count: int
    update_unit: Callable[[Gates, Gates, Real], tuple[Real, ...]]
    # Takes the input and hidden gates (rows, at least gate_count × width), then the hidden state
    # and an LSTM's cell state (rows, width), which it updates in place.
    update_rows: Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray], None]


CELLS = {
    "gru": Cell(3, _update_gru_unit, _update_gru_rows),
    "lstm": Cell(4, _update_lstm_unit, _update_lstm_rows),
}
