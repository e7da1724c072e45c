"""The frozen LSTM: integer embeddings and products, with float32 arithmetic between them."""

from typing import Any, NamedTuple

import numpy as np

from bitfold.coding.engines.text.state import GROUP_SIZE
from bitfold.coding.kernels import gemm_int8
from bitfold.coding.kernels.gemm_int8 import multiply_row, multiply_rows
from bitfold.coding.kernels.jit import allocate_aligned_zeros, copy_aligned, jit_helper, jit_inline
from bitfold.coding.kernels.simd import VECTOR_WIDTH, Float32x16, load, splat, store
from bitfold.coding.kernels.simd_math import tanh
from bitfold.errors import ModelError
from bitfold.models.text.config import LOW_LOGITS, OUTPUTS, SETS, TextConfig

CONTEXT_UNIT, NGRAM_UNIT = 2.0**-10, 2.0**-6  # The value of the integer 1 in each embedding.
NGRAM_TO_CONTEXT_SCALE = NGRAM_UNIT / CONTEXT_UNIT
ACTIVATION_SCALE, ZERO_POINT = (
    127.0,
    128.0,
)  # An activation a in [-1, 1] is stored as round(127 a) + 128.
_MAX_QUANTIZATION_STEP = (
    15  # A hashed row is its quantization step times 4-bit integers from -8 to 7.
)
_MAX_FLOAT_WEIGHT = 2.0**20


class Layer(NamedTuple):
    """A linear layer on quantized activations: sums · scales + biases."""

    packed: np.ndarray
    scales: np.ndarray
    biases: np.ndarray


class Network(NamedTuple):
    """The network's weights in the layout that the kernels read."""

    context_embedding: np.ndarray  # int16 (rows, embedding)
    ngram_embedding: np.ndarray  # int8 (rows, embedding)
    lstm: Layer
    head: Layer
    context_feature_count: int  # Rows of the embedding that are summed per byte.
    ngram_count: int


class LSTMState(NamedTuple):
    """The network's state, with one row per lane."""

    activations: np.ndarray  # uint8 (lanes, embedding + hidden): the input, then the output.
    cells: np.ndarray  # float32 (lanes, hidden)
    outputs: np.ndarray  # float32 (lanes, OUTPUTS)


def quantize_weights(model: Any) -> dict[str, np.ndarray]:
    """Return the quantized weights of `model`, a `TextModel`, by tensor name."""
    float_weights = {
        name: value.float().numpy(force=True) for name, value in model.state_dict().items()
    }
    rows = float_weights["ngrams"] / np.float32(NGRAM_UNIT)
    quantization_steps = np.rint(np.abs(rows).max(axis=1) / np.float32(7.5)).clip(
        1, _MAX_QUANTIZATION_STEP
    )
    nibbles = (np.rint(rows / quantization_steps[:, None]).clip(-8, 7) + 8).astype(np.uint8)
    left, right = np.hsplit(nibbles, 2)
    frozen = {
        "cues": np.rint(float_weights["cues"] / np.float32(CONTEXT_UNIT))
        .clip(-32767, 32767)
        .astype(np.int16),
        "ngrams": left << 4 | right,
        "ngram_steps": quantization_steps.astype(np.uint8),
        "mixer": float_weights["mixer"],
        "lstm.biases": float_weights["lstm.bias_ih_l0"] + float_weights["lstm.bias_hh_l0"],
        "head.biases": float_weights["head.bias"],
    }
    lstm = np.hstack([float_weights["lstm.weight_ih_l0"], float_weights["lstm.weight_hh_l0"]])
    for name, weight in (("lstm", lstm), ("head", float_weights["head.weight"])):
        frozen[f"{name}.weights"], frozen[f"{name}.scales"] = gemm_int8.quantize_weights(weight)
    return frozen


def get_tensor_specs(config: TextConfig) -> dict[str, tuple[tuple[int, ...], str]]:
    """Return the shape and dtype of each array that `quantize_weights` returns for `config`."""
    specs: dict[str, tuple[tuple[int, ...], str]] = {
        "cues": ((config.context_row_count, config.embedding), "i2"),
        "ngrams": ((config.hashed_rows, config.embedding // 2), "u1"),
        "ngram_steps": ((config.hashed_rows,), "u1"),
        "mixer": ((2, config.expert_count, SETS, 2), "f4"),
    }
    for name, output_count in (("lstm", 4 * config.hidden), ("head", OUTPUTS)):
        specs[f"{name}.weights"] = ((output_count, config.embedding + config.hidden), "i1")
        specs[f"{name}.scales"] = specs[f"{name}.biases"] = ((output_count,), "f4")
    return specs


def build_network(config: TextConfig, frozen: dict[str, np.ndarray]) -> Network:
    """Convert the `frozen` weights, whose shapes must match `config`, to the kernels' layout.

    Raises:
        ModelError: A weight is NaN or out of range.
    """
    for name, array in frozen.items():
        limit = gemm_int8.WEIGHT_LIMIT if name.endswith("weights") else _MAX_FLOAT_WEIGHT
        if not -limit <= array.min().item() <= array.max().item() <= limit:
            raise ModelError(
                f"the model is damaged: tensor {name!r} has values from {array.min()} to "
                f"{array.max()}; expected values from {-limit} to {limit}"
            )

    def build_layer(name: str) -> Layer:
        weights, scales = (
            frozen[f"{name}.weights"],
            frozen[f"{name}.scales"] / np.float32(ACTIVATION_SCALE),
        )
        offsets = weights.sum(axis=1).astype(np.float32) * np.float32(ZERO_POINT) * scales
        return Layer(
            gemm_int8.pack_weights(weights),
            copy_aligned(scales),
            copy_aligned(frozen[f"{name}.biases"] - offsets),
        )

    ngram_embedding = allocate_aligned_zeros((config.hashed_rows, config.embedding), np.int8)
    left, right = np.hsplit(ngram_embedding, 2)
    left[...], right[...] = frozen["ngrams"] >> 4, frozen["ngrams"] & 15
    ngram_embedding -= 8
    ngram_embedding *= frozen["ngram_steps"].view(np.int8)[:, None]
    context_embedding = copy_aligned(frozen["cues"])
    return Network(
        context_embedding,
        ngram_embedding,
        build_layer("lstm"),
        build_layer("head"),
        config.context_feature_count,
        len(config.ngrams),
    )


def create_lstm_state(config: TextConfig, lane_count: int) -> LSTMState:
    """Return the initial state of `lane_count` lanes for `config`."""
    activations = allocate_aligned_zeros((lane_count, config.embedding + config.hidden), np.uint8)
    activations[...] = ZERO_POINT
    cells = allocate_aligned_zeros((lane_count, config.hidden), np.float32)
    return LSTMState(activations, cells, allocate_aligned_zeros((lane_count, OUTPUTS), np.float32))


def allocate_accumulators(config: TextConfig, thread_count: int) -> np.ndarray:
    """Allocate int32 accumulators for one group's matrix products in each of `thread_count`
    threads.
    """
    return allocate_aligned_zeros(
        (
            thread_count,
            GROUP_SIZE,
            max(4 * config.hidden, config.embedding, OUTPUTS) + VECTOR_WIDTH,
        ),
        np.int32,
    )


@jit_inline
def quantize_activation(value: Float32x16) -> Float32x16:
    """Quantize `value` in [-1, 1] to an integer in [1, 255]."""
    return (value * ACTIVATION_SCALE).round() + ZERO_POINT


@jit_inline
def compute_lstm_input(embedding_sum: Float32x16) -> Float32x16:
    """Return the quantized LSTM input for `embedding_sum`, which is in units of `CONTEXT_UNIT`."""
    return quantize_activation(tanh(embedding_sum * CONTEXT_UNIT))


@jit_inline
def approximate_sigmoid(x: Float32x16) -> Float32x16:
    """Return the logistic function of `x`, computed with the approximate `tanh`."""
    return tanh(x * 0.5) * 0.5 + 0.5


@jit_inline
def update_cell(
    cell: Float32x16, input_gate: Float32x16, forget_gate: Float32x16, candidate: Float32x16
) -> Float32x16:
    """Return `cell` updated with `candidate`, `input_gate` and `forget_gate`."""
    return forget_gate * cell + input_gate * candidate


@jit_inline
def compute_lstm_output(cell: Float32x16, output_gate: Float32x16) -> Float32x16:
    """Return the quantized LSTM output for `cell` and `output_gate`."""
    return quantize_activation(output_gate * tanh(cell))


@jit_inline
def _dequantize_sums(layer: Layer, sums: np.ndarray, column: int) -> Float32x16:
    return load(sums, column) * load(layer.scales, column) + load(layer.biases, column)


@jit_helper
def run_network(
    network: Network,
    lstm_state: LSTMState,
    lanes: np.ndarray,
    sums: np.ndarray,
    start_lane: int,
    stop_lane: int,
) -> None:
    """Advance one group by one step, and set all its outputs except the low-nibble logits.

    Args:
        network: The weights.
        lstm_state: The state of all lanes, updated in place.
        lanes: The `LANE_DTYPE` records of all lanes.
        sums: This thread's accumulators, int32 (GROUP_SIZE, ·).
        start_lane: The group's first lane.
        stop_lane: One past the group's last lane.
    """
    embedding_size, hidden_size, lstm = (
        network.context_embedding.shape[1],
        lstm_state.cells.shape[1],
        network.lstm,
    )
    activations, lane_count = lstm_state.activations[start_lane:], stop_lane - start_lane
    for row in range(lane_count):
        lane = lanes[start_lane + row]
        for column in range(0, embedding_size, 2 * VECTOR_WIDTH):
            context_sum = next_context_sum = ngram_sum = next_ngram_sum = splat(0.0)
            for n in range(network.context_feature_count):
                offset = lane.context_features[n] * embedding_size + column
                context_sum += load(network.context_embedding, offset)
                next_context_sum += load(network.context_embedding, offset + VECTOR_WIDTH)
            for n in range(network.ngram_count):
                offset = lane.ngrams[n] * embedding_size + column
                ngram_sum += load(network.ngram_embedding, offset)
                next_ngram_sum += load(network.ngram_embedding, offset + VECTOR_WIDTH)
            store(sums[row], column, context_sum + ngram_sum * NGRAM_TO_CONTEXT_SCALE)
            store(
                sums[row],
                column + VECTOR_WIDTH,
                next_context_sum + next_ngram_sum * NGRAM_TO_CONTEXT_SCALE,
            )
    # Short loops let the CPU overlap long chains of dependent operations.
    for row in range(lane_count):
        for column in range(0, embedding_size, VECTOR_WIDTH):
            store(activations[row], column, compute_lstm_input(load(sums[row], column)))

    multiply_rows(activations, lstm.packed, sums, 0, lane_count)
    for row in range(lane_count):
        gates, cells = sums[row].view(np.float32), lstm_state.cells[start_lane + row]
        for column in range(0, 4 * hidden_size, VECTOR_WIDTH):
            x = _dequantize_sums(lstm, sums[row], column)
            store(
                gates,
                column,
                tanh(x) if 2 * hidden_size <= column < 3 * hidden_size else approximate_sigmoid(x),
            )
        for unit in range(0, hidden_size, VECTOR_WIDTH):
            input_gate, forget_gate = load(gates, unit), load(gates, hidden_size + unit)
            candidate = load(gates, 2 * hidden_size + unit)
            store(cells, unit, update_cell(load(cells, unit), input_gate, forget_gate, candidate))
        for unit in range(0, hidden_size, VECTOR_WIDTH):
            output = compute_lstm_output(load(cells, unit), load(gates, 3 * hidden_size + unit))
            store(activations[row], embedding_size + unit, output)

    multiply_rows(
        activations, network.head.packed[: LOW_LOGITS // VECTOR_WIDTH], sums, 0, lane_count
    )
    for row in range(lane_count):
        for column in range(0, LOW_LOGITS, VECTOR_WIDTH):
            store(
                lstm_state.outputs[start_lane + row],
                column,
                _dequantize_sums(network.head, sums[row], column),
            )


@jit_helper
def run_low_head(
    head: Layer,
    lstm_state: LSTMState,
    high_nibbles: np.ndarray,
    sums: np.ndarray,
    start_lane: int,
    stop_lane: int,
) -> None:
    """Set each lane's low-nibble logits from `head`, conditional on its entry in `high_nibbles`.

    The other arguments are those of `run_network`.
    """
    for row in range(stop_lane - start_lane):
        column = LOW_LOGITS + high_nibbles[start_lane + row] * VECTOR_WIDTH
        multiply_row(
            lstm_state.activations[start_lane:], head.packed, sums, row, column // VECTOR_WIDTH
        )
        store(
            lstm_state.outputs[start_lane + row], column, _dequantize_sums(head, sums[row], column)
        )
