"""What the Markov and hidden Markov engines share: the choice of lanes, and the payload."""

import math
from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np

from bitfold.coding.coders import DECODERS, ENCODERS, SYMBOL_CODES
from bitfold.coding.coders.lanes import Lanes, Predictor
from bitfold.coding.coders.stream_codes import BitCounter
from bitfold.coding.container.fields import pack_varint
from bitfold.coding.engine import EncodedBlock, Engine, Options, RateEstimate, StoredModel
from bitfold.coding.engines.lane_counts import read_lane_count
from bitfold.errors import ConfigError
from bitfold.models.arguments import validate_domain

# A step's overhead equals a few dozen symbols, and a lane costs about a byte. Lanes are therefore
# short until their number amortizes the overhead.
_MIN_LANE_LENGTH, _TARGET_LANE_COUNT, _PREFERRED_LANE_LENGTH = 2048, 64, 8192
_MAX_LANES = 512
_MAX_WEIGHTS = 1 << 20  # Of all lanes in one step.


def choose_lane_count(size: int) -> int:
    """Return the preferred number of lanes for a block of `size` symbols."""
    return max(1, min(size // _MIN_LANE_LENGTH, _TARGET_LANE_COUNT), size // _PREFERRED_LANE_LENGTH)


class ClassicalEngine(Engine):
    """Codes with a `Predictor`, on the CPU whatever the device. A payload starts with its lanes."""

    coders = tuple(ENCODERS)
    # The constructor's arguments, apart from `alphabet_size` and `domain`.
    argument_names: ClassVar[tuple[str, ...]]

    def __init__(self, model_file: StoredModel, device: str) -> None:
        with model_file.wrap_argument_errors():
            if mismatched_names := model_file.arguments.keys() ^ {
                "alphabet_size",
                "domain",
                *self.argument_names,
            }:
                raise ConfigError(f"its argument {min(mismatched_names)!r} is missing or unknown")
            self.alphabet_size, self.domain = (
                model_file.arguments["alphabet_size"],
                model_file.arguments["domain"],
            )
            validate_domain(self.alphabet_size, self.domain)
            self.load_weights(model_file)
        self._max_lanes = min(_MAX_LANES, _MAX_WEIGHTS // self.alphabet_size)

    @abstractmethod
    def load_weights(self, model_file: StoredModel) -> None:
        """Validate and load the weights of `model_file`, or raise `ModelError`."""

    @abstractmethod
    def create_predictor(self, lane_count: int) -> Predictor:
        """Return the model's state at the start of a block, for `lane_count` lanes."""

    @abstractmethod
    def compute_model_bits(self, model: Any, lanes: Lanes, symbol_bits: np.ndarray) -> float:
        """Return the bits of `lanes` under the float `model`, given the frozen `symbol_bits`."""

    def encode(self, block: np.ndarray, options: Options) -> EncodedBlock:
        lanes = Lanes.from_block(block, self._get_lane_count(len(block)), self.alphabet_size)
        return EncodedBlock(pack_varint(lanes.lane_count) + self.encode_lanes(lanes, options.coder))

    def decode(self, payload: bytes, shape: tuple[int, ...], options: Options) -> np.ndarray:
        size = math.prod(shape)
        lane_count, payload = read_lane_count(
            payload, size, self._get_lane_count(size), self._max_lanes
        )
        lanes = Lanes(size, lane_count, self.alphabet_size)
        self.decode_lanes(payload, lanes, options.coder)
        return lanes.join_lanes(lanes.symbols)

    def encode_lanes(self, lanes: Lanes, coder: str) -> bytes:
        """Return the bytes of `lanes` under the coder named `coder`."""
        encoder = ENCODERS[coder]()
        lanes.code_symbols(
            self.create_predictor(lanes.lane_count), encoder, as_single_symbol=coder in SYMBOL_CODES
        )
        return encoder.finish()

    def decode_lanes(self, payload: bytes, lanes: Lanes, coder: str) -> None:
        """Fill `lanes` from `payload`, the result of `encode_lanes` with the same `coder`."""
        lanes.code_symbols(
            self.create_predictor(lanes.lane_count),
            DECODERS[coder](payload),
            as_single_symbol=coder in SYMBOL_CODES,
        )

    def estimate_rate(self, model: Any, block: np.ndarray, options: Options) -> RateEstimate:
        lanes, bit_counter = (
            Lanes.from_block(block, self._get_lane_count(len(block)), self.alphabet_size),
            BitCounter(),
        )
        probabilities = np.ones(lanes.symbols.shape)

        def record_probabilities(step: int, weights: np.ndarray) -> None:
            rows = np.arange(len(weights))
            symbol_weights = weights[rows, lanes.symbols[step, rows]]
            probabilities[step, rows] = symbol_weights / weights.sum(axis=1, dtype=np.float64)

        is_symbol_code = options.coder in SYMBOL_CODES
        lanes.code_symbols(
            self.create_predictor(lanes.lane_count),
            bit_counter,
            as_single_symbol=is_symbol_code,
            observer=record_probabilities,
        )
        symbol_bits = -np.log2(lanes.join_lanes(probabilities))
        model_bits = self.compute_model_bits(model, lanes, symbol_bits)
        return RateEstimate(model_bits, bit_counter.bits, symbol_bits=symbol_bits)

    def _get_lane_count(self, size: int) -> int:
        return min(choose_lane_count(size), self._max_lanes)
