"""The frozen layers and lane-parallel threading that the fused CPU networks share."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from bitfold.coding.engine import Options, StoredModel
from bitfold.coding.engines.autoregressive.lane_coder import Step
from bitfold.coding.exact import matrices
from bitfold.coding.exact.matrices import ArraySpecs
from bitfold.coding.kernels.gemm_int16 import TILE_ROWS, Panels, Product
from bitfold.coding.kernels.parallel import parallel_for, partition_range
from bitfold.coding.kernels.rounding import Patches
from bitfold.models.autoregressive_config import CONTEXT, MAX_LANES

# Steps a subset of the lanes: reads their previous symbols, and writes their logits in place.
type Shard = Callable[[np.ndarray], None]


class Linear(NamedTuple):
    """An `nn.Linear`, ready for kernels."""

    panels: Panels
    bias: np.ndarray

    def bind_inputs(self, inputs: Patches, out: np.ndarray | None = None) -> Product:
        """Return this layer's product with `inputs`, which writes to `out` or to a new array."""
        out = self.panels.allocate_output(len(inputs.starts)) if out is None else out
        return Product.from_operands(inputs, self.panels, self.bias, out)


class WeightReader:
    """Reads the arrays of `model_file` by name. A wrong shape or dtype raises `ModelError`."""

    def __init__(self, model_file: StoredModel) -> None:
        self._model_file = model_file
        self._layout: dict[str, Any] = {}
        self.multiplication_count = 0  # Per symbol, over all linear layers.

    def read_matrix(self, name: str, row_count: int, column_count: int) -> np.ndarray:
        """Return the dequantized matrix `name`, float32 (row_count, column_count)."""
        self._validate_specs(matrices.get_array_specs(name, (row_count, column_count)))
        return matrices.dequantize_weights(name, self._model_file.frozen)

    def read_vector(self, name: str, size: int) -> np.ndarray:
        """Return the vector `name`, float32 (size,)."""
        self._validate_specs({name: ((size,), np.int32)})
        return self._model_file.frozen[name].view(np.float32).copy()

    def read_linear(self, name_template: str, input_size: int, output_size: int) -> Linear:
        """Return a linear layer. `name_template` has {} in place of "weight" and "bias"."""
        panels = Panels.from_weight(
            self.read_matrix(name_template.format("weight"), output_size, input_size)
        )
        self.multiplication_count += input_size * output_size
        return Linear(
            panels, panels.pad_bias(self.read_vector(name_template.format("bias"), output_size))
        )

    def validate_complete(self) -> None:
        """Raise `ModelError` if the file has arrays that were not read."""
        self._model_file.validate_tensor_specs(self._layout)

    def _validate_specs(self, layout: ArraySpecs) -> None:
        frozen = self._model_file.frozen
        self._model_file.replace_fields(
            frozen={name: frozen[name] for name in layout if name in frozen}
        ).validate_tensor_specs(layout)
        self._layout.update(layout)


class FusedNetwork(ABC):
    """A `Network` in CPU kernels. Lanes are independent, so each thread steps its own shard."""

    start_symbol = 0
    context = CONTEXT
    max_lanes = MAX_LANES
    compute_lane_logits: Any = None

    def __init__(self, model_file: StoredModel, weights: WeightReader, head: Linear) -> None:
        weights.validate_complete()
        self.name = f"the {model_file.family} model"
        self.domain, self.alphabet_size = (
            model_file.arguments["domain"],
            model_file.arguments["alphabet_size"],
        )
        self._head, self._multiplication_count = head, weights.multiplication_count

    @abstractmethod
    def create_shard(self, lane_count: int, logits: np.ndarray) -> Shard:
        """Start `lane_count` sequences, whose steps write to the first rows of `logits`."""

    @contextmanager
    def start_sequences(self, lane_count: int, options: Options) -> Iterator[Step]:
        logits, operation_count = (
            self._head.panels.allocate_output(lane_count),
            lane_count * self._multiplication_count // 128,
        )
        boundaries = [
            min(lane_count, end * TILE_ROWS)
            for end in partition_range(len(logits) // TILE_ROWS, operation_count)
        ]
        shards = [
            (
                self.create_shard(end_lane - first_lane, logits[first_lane:]),
                slice(first_lane, end_lane),
            )
            for first_lane, end_lane in itertools.pairwise(boundaries)
        ]

        def step_shards(previous: np.ndarray, start: int, stop: int) -> None:
            for shard, lane_slice in shards[start:stop]:
                shard(previous[lane_slice])

        def run_step(previous: np.ndarray) -> np.ndarray:
            parallel_for(step_shards, len(shards), operation_count, previous)
            return logits

        yield run_step
