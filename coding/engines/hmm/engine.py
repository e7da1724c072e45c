"""Codes with a hidden Markov model: by its predictions, or by bits-back over its hidden path."""

from functools import cached_property
from typing import Any

import numpy as np

from bitfold.coding.coders.lanes import Lanes
from bitfold.coding.coders.stack import open_stack, serialize_stack
from bitfold.coding.coders.stream_codes import AnsEncoder, StreamDecoder
from bitfold.coding.engine import BLOCK_SYMBOLS, StoredModel
from bitfold.coding.engines.classical import ClassicalEngine
from bitfold.coding.engines.hmm.filtering import ForwardFilter, ProbabilityTables
from bitfold.coding.engines.hmm.hidden_path import HiddenPath, PathFrequencies
from bitfold.errors import ModelError
from bitfold.models.arguments import validate_state_count

# Bits-back needs initial bits to pop the first states. Each lane's last steps are therefore coded
# predictively, which puts message bits on the stack. Their number is part of the format.
TAIL_STEP_COUNT = 64
MAX_BLOCK_BELIEFS = 1 << 26  # Bits-back keeps a float32 for each state and symbol of a block.
MAX_BLOCK_PRODUCTS = 1 << 37  # Keeps any block to seconds.


class HiddenMarkovEngine(ClassicalEngine):
    """The engine of `HiddenMarkovModel`. Its frozen tables are probabilities in units of 2^-32."""

    coders = (*ClassicalEngine.coders, "bits_back")
    argument_names = ("states",)

    @classmethod
    def freeze(cls, model: Any) -> dict[str, np.ndarray]:
        from bitfold.coding.kernels.elementary import apply_to_array, exp

        frozen = {}
        for name, logits in model.state_dict().items():
            logits = np.ascontiguousarray(logits.float().numpy(force=True))
            if not np.isfinite(logits).all():
                raise ModelError(f"the model's {name} logits are not all finite")
            weights = apply_to_array(exp, logits - logits.max(axis=-1, keepdims=True))
            counts = (weights * 2.0**36).astype(np.int64)  # Integers, so that their sum is exact.
            units = np.rint(counts / counts.sum(axis=-1, keepdims=True) * 2.0**32)
            frozen[name] = units.clip(1, 2**32 - 1).astype(np.uint32)
        return frozen

    def load_weights(self, model_file: StoredModel) -> None:
        state_count = validate_state_count(model_file.arguments["states"], self.alphabet_size)
        shapes = {
            "initial": (state_count,),
            "transition": (state_count, state_count),
            "emission": (state_count, self.alphabet_size),
        }
        model_file.validate_tensor_specs(
            {name: (shape, np.uint32) for name, shape in shapes.items()}
        )
        if not all(table.all() for table in model_file.frozen.values()):
            raise ModelError("the model is damaged: it has a probability of zero")
        self._tables = ProbabilityTables.from_units(**model_file.frozen)

    def get_max_block_rows(self, row_shape: tuple[int, ...]) -> int:
        state_count = len(self._tables.transition)
        product_count = state_count * (state_count + self.alphabet_size)
        return min(
            BLOCK_SYMBOLS, MAX_BLOCK_BELIEFS // state_count, MAX_BLOCK_PRODUCTS // product_count
        )

    def create_predictor(self, lane_count: int) -> ForwardFilter:
        return ForwardFilter(self._tables, lane_count)

    def compute_model_bits(self, model: Any, lanes: Lanes, symbol_bits: np.ndarray) -> float:
        return float(
            sum(map(model.build_chain().information_content, lanes.split_lanes(lanes.symbols)))
        )

    def encode_lanes(self, lanes: Lanes, coder: str) -> bytes:
        if coder != "bits_back":
            return super().encode_lanes(lanes, coder)
        path, tail = self._create_path(lanes), AnsEncoder()
        path.filter_all_steps()
        lanes.code_symbols(path.filter, tail, first_step=len(path))
        stack = tail.build_stack()
        path.build_codec().push(stack, None)
        return serialize_stack(stack)

    def decode_lanes(self, payload: bytes, lanes: Lanes, coder: str) -> None:
        if coder != "bits_back":
            return super().decode_lanes(payload, lanes, coder)
        path, stack = self._create_path(lanes), open_stack(payload)
        path.build_codec().pop(stack)
        return lanes.code_symbols(path.filter, StreamDecoder(stack), first_step=len(path))

    def _create_path(self, lanes: Lanes) -> HiddenPath:
        step_count = max(0, len(lanes.symbols) - TAIL_STEP_COUNT) if self.alphabet_size > 1 else 0
        return HiddenPath(
            self._frequencies, self.create_predictor(lanes.lane_count), lanes.symbols[:step_count]
        )

    @cached_property
    def _frequencies(self) -> PathFrequencies:
        return PathFrequencies(self._tables, self.alphabet_size)
