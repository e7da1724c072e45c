"""GRU, LSTM and Elman RNN layers, with torch's order of gates and parameters."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from bitfold.coding.exact.products import linear
from bitfold.coding.exact.tensors import apply_elementwise, as_rows, has_kernels
from bitfold.coding.kernels import elementary, recurrent_cells
from bitfold.errors import ModelError

type State = tuple[Tensor, ...]  # The hidden state, then an LSTM's cell state.
# Maps the input gates, the hidden gates and the previous state to the next state.
type Update = Callable[[Tensor, Tensor, State], State]


def _update_gated_state(
    cell: recurrent_cells.Cell, input_gates: Tensor, hidden_gates: Tensor, state: State
) -> State:
    """Compute a GRU or LSTM update in float32. It reads only the last tensor of `state`."""
    previous_state = state[-1]
    if (
        input_gates.shape != hidden_gates.shape
        or input_gates.shape[:-1] != previous_state.shape[:-1]
    ):
        raise RuntimeError(
            f"state of shape {tuple(previous_state.shape)} does not match input gates of shape "
            f"{tuple(input_gates.shape)} and hidden gates of shape {tuple(hidden_gates.shape)}"
        )
    if input_gates.shape[-1] != cell.gate_count * previous_state.shape[-1]:
        raise RuntimeError(
            f"state has shape {tuple(previous_state.shape)}; "
            f"expected {input_gates.shape[-1] // cell.gate_count} features"
        )
    if has_kernels(input_gates):
        parts = [as_rows(previous_state).copy() for _ in state]
        cell.update_rows(as_rows(input_gates), as_rows(hidden_gates), parts[0], parts[-1])
        return tuple(
            torch.from_numpy(part).view(previous_state.shape).to(previous_state.dtype)
            for part in parts
        )
    from_input, from_hidden = (
        x.float().chunk(cell.gate_count, -1) for x in (input_gates, hidden_gates)
    )
    return tuple(
        part.to(previous_state.dtype)
        for part in cell.update_unit(from_input, from_hidden, previous_state.float())
    )


UPDATES: dict[str, Update] = {
    "gru": partial(_update_gated_state, recurrent_cells.CELLS["gru"]),
    "lstm": partial(_update_gated_state, recurrent_cells.CELLS["lstm"]),
    "rnn_tanh": lambda input_gates, hidden_gates, _state: (
        apply_elementwise(elementary.tanh, input_gates + hidden_gates),
    ),
    "rnn_relu": lambda input_gates, hidden_gates, _state: ((input_gates + hidden_gates).relu(),),
}


def _as_state(hidden: Tensor | Sequence[Tensor]) -> State:
    return (hidden,) if isinstance(hidden, Tensor) else tuple(hidden)


def run_cell(
    update: Update,
    x: Tensor,
    hidden: Tensor | Sequence[Tensor],
    input_weight: Tensor,
    hidden_weight: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> Tensor | State:
    """Run one step of a recurrent cell, and return the next state.

    `update` is a value of `UPDATES`. The other arguments are those of `torch.gru_cell` and
    `torch.lstm_cell`.
    """
    state = _as_state(hidden)
    hidden_gates = linear(state[0], hidden_weight, hidden_bias)
    state = update(linear(x, input_weight, input_bias), hidden_gates, state)
    return state if len(state) > 1 else state[0]


def _run_direction(
    update: Update,
    x: Tensor,
    state: State,
    weights: list[Tensor],
    has_biases: bool,
    is_reversed: bool,
) -> tuple[Tensor, State]:
    """Run one direction of one layer over `x` (time, batch, features)."""
    input_bias, hidden_bias = weights[2:4] if has_biases else (None, None)
    input_gates, outputs = linear(x, weights[0], input_bias).unbind(), []
    for gates in reversed(input_gates) if is_reversed else input_gates:
        state = update(gates, linear(state[0], weights[1], hidden_bias), state)
        if len(weights) % 2:  # An LSTM's projection.
            state = linear(state[0], weights[-1]), state[1]
        outputs.append(state[0])
    return torch.stack(outputs[::-1] if is_reversed else outputs), state


def run_layers(
    update: Update,
    x: Tensor,
    hidden: Tensor | Sequence[Tensor],
    parameters: list[Tensor],
    has_biases: bool,
    layer_count: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> State:
    """Run a stack of recurrent layers, and return the outputs followed by the final states.

    `update` is a value of `UPDATES`. The other arguments are those of `torch.gru` and `torch.lstm`.

    Raises:
        ModelError: If the input is a `PackedSequence`, or dropout is active.
    """
    if not isinstance(has_biases, bool):
        raise ModelError("a recurrent layer over a PackedSequence is not an exact operation")
    if training and dropout:
        raise ModelError("dropout in a recurrent layer is random while it is in training mode")
    x = x.transpose(0, 1) if batch_first else x
    direction_count = 1 + bidirectional
    weight_count = len(parameters) // (layer_count * direction_count)
    final_states = []
    for layer in range(layer_count):
        outputs = []
        for index in range(layer * direction_count, (layer + 1) * direction_count):
            state = tuple(part[index] for part in _as_state(hidden))
            weights = parameters[index * weight_count : (index + 1) * weight_count]
            output, state = _run_direction(
                update, x, state, weights, has_biases, index % direction_count == 1
            )
            outputs.append(output)
            final_states.append(state)
        x = torch.cat(outputs, -1) if bidirectional else outputs[0]
    return x.transpose(0, 1) if batch_first else x, *map(
        torch.stack, zip(*final_states, strict=True)
    )
