"""`RecurrentModel.step` as CPU kernels, bit-identical to the general path."""

import numpy as np

from bitfold.coding.engine import StoredModel
from bitfold.coding.engines.autoregressive.fused import FusedNetwork, Shard, WeightReader
from bitfold.coding.kernels.gemm_int16 import compute_product
from bitfold.coding.kernels.recurrent_cells import CELLS
from bitfold.coding.kernels.rounding import Patches
from bitfold.models.autoregressive_config import RecurrentConfig


class RecurrentNetwork(FusedNetwork):
    """The fused `Network` of the family `rnn`."""

    def __init__(self, model_file: StoredModel) -> None:
        with model_file.wrap_argument_errors():
            config = RecurrentConfig(**model_file.arguments)
        weights, self._cell, self._width = (
            WeightReader(model_file),
            CELLS[config.cell],
            config.width,
        )
        gate_width = self._cell.gate_count * config.width
        self._embed = weights.read_matrix("embed.weight", config.alphabet_size, config.embedding)
        self._layers = [
            (
                weights.read_linear(f"rnn.{{}}_ih_l{layer}", input_size, gate_width),
                weights.read_linear(f"rnn.{{}}_hh_l{layer}", config.width, gate_width),
            )
            for layer, input_size in enumerate(
                [config.embedding, *[config.width] * (config.depth - 1)]
            )
        ]
        super().__init__(
            model_file, weights, weights.read_linear("head.{}", config.width, self._embed.shape[0])
        )

    def create_shard(self, lane_count: int, logits: np.ndarray) -> Shard:
        embedded = np.empty((lane_count, self._embed.shape[1]), np.float32)
        layer_input, layers = Patches.from_rows(embedded), []
        for input_layer, hidden_layer in self._layers:
            hidden, cell_state = np.zeros((2, lane_count, self._width), np.float32)
            hidden_patches = Patches.from_rows(hidden)
            layers.append(
                (
                    input_layer.bind_inputs(layer_input),
                    hidden_layer.bind_inputs(hidden_patches),
                    hidden,
                    cell_state,
                )
            )
            layer_input = hidden_patches
        head = self._head.bind_inputs(layer_input, logits)

        def run_step(previous: np.ndarray) -> None:
            embedded[:] = self._embed[previous]
            for input_product, hidden_product, hidden, cell_state in layers:
                compute_product(input_product)
                compute_product(hidden_product)
                self._cell.update_rows(input_product.out, hidden_product.out, hidden, cell_state)
            compute_product(head)

        return run_step
