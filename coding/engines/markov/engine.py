"""Codes with a static or an adaptive Markov model."""

from typing import Any

import numpy as np

from bitfold.coding.coders.lanes import Lanes
from bitfold.coding.engine import BLOCK_SYMBOLS, StoredModel
from bitfold.coding.engines.classical import ClassicalEngine
from bitfold.coding.engines.markov.context_tree import ContextTree, TreePredictor
from bitfold.errors import ModelError
from bitfold.models.arguments import validate_boolean
from bitfold.models.markov import ngrams

MAX_BLOCK_WEIGHTS = 1 << 35  # Symbols × alphabet, which keeps any block to seconds.


class MarkovEngine(ClassicalEngine):
    """The engine of `MarkovModel`. Its counts are integers, so freezing rounds nothing."""

    argument_names = ("order", "max_order", "concentration", "adaptive", "sizes")

    @classmethod
    def freeze(cls, model: Any) -> dict[str, np.ndarray]:
        frozen = {name: buffer.numpy(force=True) for name, buffer in model.named_buffers()}
        counts = frozen["counts"].astype(np.uint32)
        return frozen | {"counts": counts.astype(np.min_scalar_type(counts.max(initial=0)))}

    @classmethod
    def count_parameters(cls, file: StoredModel) -> int:
        return int(sum(file.arguments["sizes"]))  # A count for each n-gram.

    def load_weights(self, model_file: StoredModel) -> None:
        sizes, adaptive = model_file.arguments["sizes"], model_file.arguments["adaptive"]
        validate_boolean("adaptive", adaptive)
        ngrams.validate_sizes(sizes)
        counts = model_file.frozen.get("counts", np.zeros(0))
        model_file.validate_tensor_specs(
            {
                "symbols": ((sum(sizes),), np.min_scalar_type(self.alphabet_size - 1)),
                "opens": ((-(-sum(sizes) // 8),), np.uint8),
                "counts": ((sizes[-1],), counts.dtype if counts.dtype.char in "BH" else np.uint32),
                "concentrations": ((len(sizes),), np.float32),
            }
        )
        symbols, alphas = model_file.frozen["symbols"], model_file.frozen["concentrations"]
        levels, links = ngrams.from_arrays(sizes, symbols, model_file.frozen["opens"], counts)
        if (
            int(symbols.max(initial=0)) >= self.alphabet_size
            or (alphas != alphas.clip(*ngrams.CONCENTRATION_RANGE)).any()
            or not all(level.counts.all() for level in levels)
            or levels[-1].totals.max(initial=0) > ngrams.MAX_TOTAL
        ):
            raise ModelError("the model is damaged: a symbol, count or prior is out of range")
        self._tree = ContextTree.build(levels, links, alphas, self.alphabet_size, adaptive)

    def get_max_block_rows(self, row_shape: tuple[int, ...]) -> int:
        return min(BLOCK_SYMBOLS, MAX_BLOCK_WEIGHTS // self.alphabet_size)

    def create_predictor(self, lane_count: int) -> TreePredictor:
        return TreePredictor(self._tree, lane_count)

    def compute_model_bits(self, model: Any, lanes: Lanes, symbol_bits: np.ndarray) -> float:
        return float(symbol_bits.sum())
