"""Encodes and decodes blocks of bytes with the text model."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from bitfold.coding.coders import DECODERS, ENCODERS
from bitfold.coding.coders.base import PRECISION_BITS, Coder, to_frequencies
from bitfold.coding.coders.stream_codes import IntervalEncoder, StreamDecoder
from bitfold.coding.container.fields import pack_varint
from bitfold.coding.engine import EncodedBlock, Engine, Options, RateEstimate, StoredModel
from bitfold.coding.engines.lane_counts import read_lane_count
from bitfold.coding.engines.text import lstm
from bitfold.coding.engines.text.coding_loop import (
    RING_SIZE,
    TextCodingState,
    Weights,
    join_lanes,
    select_lane_count,
    split_into_lanes,
)
from bitfold.coding.engines.text.hypotheses import TextHypotheses
from bitfold.coding.engines.text.state import HIGH, LOW
from bitfold.models.text.config import TextConfig

_MAX_LANES = 1024


def load_weights(model_file: StoredModel, arguments: dict[str, Any]) -> Weights:
    """Validate and load the weights of the untrusted `model_file` for `TextModel` `arguments`.

    Raises:
        ModelError: `arguments` is invalid, or a tensor has the wrong shape, dtype or range.
    """
    with model_file.wrap_argument_errors():
        config = TextConfig(**arguments)
    model_file.validate_tensor_specs(lstm.get_tensor_specs(config))
    return Weights(
        config, lstm.build_network(config, model_file.frozen), model_file.frozen["mixer"]
    )


class TextEngine(Engine):
    """The engine of the text model.

    A stream coder codes each step as the high nibbles of all lanes, then their low nibbles. A
    symbol coder codes complete bytes, which takes 16 predictions of the low nibble per byte.

    The engine runs on the CPU for every `device`: each step reads and updates tables on the host.
    """

    coders = tuple(ENCODERS)

    @classmethod
    def freeze(cls, model: Any) -> dict[str, np.ndarray]:
        return lstm.quantize_weights(model)

    def __init__(self, model_file: StoredModel, device: str) -> None:
        self.weights = load_weights(model_file, model_file.arguments)

    def encode(self, block: np.ndarray, options: Options) -> EncodedBlock:
        encoder, grid = (
            ENCODERS[options.coder](),
            split_into_lanes(block, select_lane_count(len(block))),
        )
        if isinstance(encoder, IntervalEncoder):
            state = self._create_state(grid.shape, options, grid)
            for starts, widths in _iterate_intervals(state, len(block)):
                encoder.code_intervals(starts, widths)
        else:
            _code_bytes(self._create_state(grid.shape, options), encoder, grid, len(block))
        return EncodedBlock(pack_varint(grid.shape[1]) + encoder.finish())

    def decode(self, payload: bytes, shape: tuple[int, ...], options: Options) -> np.ndarray:
        size = shape[0]
        lane_count, payload = read_lane_count(payload, size, select_lane_count(size), _MAX_LANES)
        decoder = DECODERS[options.coder](payload)
        grid = np.zeros((math.ceil(size / lane_count), lane_count), np.uint8)
        if isinstance(decoder, StreamDecoder):
            _decode_nibbles(self._create_state(grid.shape, options), decoder, grid, size)
        else:
            _code_bytes(self._create_state(grid.shape, options), decoder, grid, size)
        return join_lanes(grid, size)

    def estimate_rate(self, model: Any, block: np.ndarray, options: Options) -> RateEstimate:
        from bitfold.coding.engines.text.tensors import create_float_step_function

        grid = split_into_lanes(block, select_lane_count(len(block)))
        frozen_bits = compute_byte_bits(self._create_state(grid.shape, options, grid), len(block))
        state = TextCodingState(
            self.weights,
            grid.shape[1],
            len(grid),
            grid,
            network_step=create_float_step_function(model),
        )
        float_bits = compute_byte_bits(state, len(block))
        return RateEstimate(
            float(float_bits.sum(dtype=np.float64)),
            float(frozen_bits.sum(dtype=np.float64)),
            symbol_bits=frozen_bits,
        )

    def hypotheses(self, context: bytes) -> TextHypotheses:
        """See `Searchable.hypotheses`. The hypotheses use the frozen weights."""
        return TextHypotheses(self.weights, context)

    def _create_state(
        self, shape: tuple[int, ...], options: Options, known_bytes: np.ndarray | None = None
    ) -> TextCodingState:
        step_count, lane_count = shape
        return TextCodingState(self.weights, lane_count, step_count, known_bytes, options.threads)


def _iterate_intervals(state: TextCodingState, size: int) -> Iterator[np.ndarray]:
    """Yield the interval starts and widths (2, n) of the known nibbles in coding order."""
    step_count, lane_count = state.kernel_state.known_bytes.shape
    ring, last_step_lane_count = (
        state.kernel_state.intervals[:, :, :lane_count],
        size - (step_count - 1) * lane_count,
    )
    with state.run_with_workers():
        for start in range(0, 2 * step_count, RING_SIZE):
            round_count = min(RING_SIZE, 2 * step_count - start)
            state.predict_nibbles(start, start + round_count)
            full_round_count = round_count - 2 * (start + round_count == 2 * step_count)
            if full_round_count:
                yield ring[:, :full_round_count].reshape(2, -1)
    yield ring[:, full_round_count:round_count, :last_step_lane_count].reshape(2, -1)


def _decode_nibbles(
    state: TextCodingState, decoder: StreamDecoder, grid: np.ndarray, size: int
) -> None:
    weights, nibbles = state.kernel_state.decoder_weights, state.nibbles
    decoded_nibbles = np.zeros((2 * len(grid), grid.shape[1]), np.uint8)
    last_high_index = len(decoded_nibbles) - 2
    with state.run_with_workers():
        for nibble_index in range(last_high_index):
            state.predict_nibbles(nibble_index, nibble_index + 1)
            decoded_nibbles[nibble_index] = nibbles[nibble_index & 1] = decoder.decode_weights(
                weights
            )
        active_count = size - (len(grid) - 1) * grid.shape[1]
        for half in (HIGH, LOW):
            state.predict_nibbles(last_high_index + half, last_high_index + half + 1)
            decoded = decoder.decode_weights(weights[:active_count])
            decoded_nibbles[last_high_index + half, :active_count] = nibbles[
                half, :active_count
            ] = decoded
    grid[...] = decoded_nibbles[HIGH::2] << 4 | decoded_nibbles[LOW::2]


def _code_bytes(state: TextCodingState, coder: Coder, grid: np.ndarray, size: int) -> None:
    with state.run_with_workers():
        for step, row in enumerate(grid):
            state.predict_nibbles(2 * step, 2 * step + 1)
            symbols, active_count = row.astype(np.int32), size - step * len(row)
            coder.code(
                to_frequencies(state.compute_byte_probabilities(step)[:active_count]),
                symbols[:active_count],
            )
            row[...], state.nibbles[HIGH] = symbols, symbols >> 4
            state.predict_nibbles(2 * step + 1, 2 * step + 2)
            state.nibbles[LOW] = symbols & 15


def compute_byte_bits(state: TextCodingState, size: int) -> np.ndarray:
    """Return the bits of each known byte of `state`, as float32 (size,) in block order."""
    chunks = [
        PRECISION_BITS - np.log2(widths, dtype=np.float32)
        for _, widths in _iterate_intervals(state, size)
    ]
    bits = np.zeros(state.kernel_state.known_bytes.shape, np.float32)
    last_step_bits = chunks.pop().reshape(2, -1).sum(axis=0)
    bits[-1, : len(last_step_bits)] = last_step_bits
    if chunks:
        bits[:-1] = np.concatenate(chunks).reshape(-1, 2, state.kernel_state.lane_count).sum(axis=1)
    return join_lanes(bits, size)
