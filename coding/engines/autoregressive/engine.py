"""The engine of `rnn`, `transformer` and users' own autoregressive models."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from bitfold.coding import exact
from bitfold.coding.coders import ENCODERS, PARALLEL_ANS
from bitfold.coding.container.fields import pack_varint
from bitfold.coding.engine import EncodedBlock, Engine, Options, Probes, RateEstimate, StoredModel
from bitfold.coding.engines.autoregressive.lane_coder import MAX_BLOCK_SYMBOLS, LaneCoder, Network
from bitfold.coding.engines.autoregressive.recurrent import RecurrentNetwork
from bitfold.coding.engines.autoregressive.transformer import TransformerNetwork
from bitfold.coding.engines.lane_counts import read_count
from bitfold.coding.engines.parallel.payload import ParallelCoder
from bitfold.errors import DamagedFileError
from bitfold.models.alignment import get_alignment

_PARALLEL_BLOCK_SYMBOLS = 1 << 24


class AutoregressiveEngine(Engine):
    """Writes the payload of `LaneCoder`. In version 2, the lanes' alignment precedes it.

    Only `parallel_ans`, whose payload `ParallelCoder` writes, uses a device. The other coders need
    the logits on the host at every step, so they run on the CPU.
    """

    max_payload_version = 2
    coders = (*ENCODERS, PARALLEL_ANS)
    # CPU kernels that give the general path's bits, without torch or per-operation dispatch.
    fused_network: ClassVar[type[RecurrentNetwork | TransformerNetwork] | None] = None

    @classmethod
    def freeze(cls, model: Any) -> dict[str, np.ndarray]:
        return exact.freeze(model)

    @classmethod
    def get_probes(cls) -> Probes:
        from bitfold.coding.engines.autoregressive.general import compute_probe_outputs
        from bitfold.coding.engines.long_probe import compute_autoregressive_probe

        return Probes(compute_probe_outputs, compute_autoregressive_probe)

    def __init__(self, file: StoredModel, device: str) -> None:
        network: Network
        if self.fused_network is not None:
            network = self.fused_network(file)
        else:
            from bitfold.coding.engines.autoregressive.general import ModuleNetwork

            model = self._load_module(file, "cpu")
            network = ModuleNetwork(model, "cpu", type(model).__name__)
            self.module, self.conditional = model, model.conditional
        self.domain, self.alphabet_size = network.domain, network.alphabet_size
        self.lane_coder = LaneCoder(network)
        self.parallel_coder = ParallelCoder(network, device, partial(self._load_module, file))

    @classmethod
    def _load_module(cls, file: StoredModel, device: str) -> Any:
        from bitfold.coding.engines.frozen_modules import load_module

        return load_module(file, device, cls.get_probes())

    def encode(self, block: np.ndarray, options: Options) -> EncodedBlock:
        if options.coder == PARALLEL_ANS:
            return EncodedBlock(self.parallel_coder.encode(block, options))
        prefix = pack_varint(options.alignment) if options.payload_version > 1 else b""
        return EncodedBlock(prefix + self.lane_coder.encode(block, options))

    def decode(self, payload: bytes, shape: tuple[int, ...], options: Options) -> np.ndarray:
        if options.coder == PARALLEL_ANS:
            return self.parallel_coder.decode(payload, shape[0], options)
        payload, options = self._read_alignment(payload, shape[0], options)
        return self.lane_coder.decode(payload, shape[0], options)

    def verify_sample(
        self, payload: bytes, block: np.ndarray, options: Options, symbol_count: int
    ) -> bool:
        if options.coder == PARALLEL_ANS:
            return self.parallel_coder.verify_sample(payload, block, options, symbol_count)
        payload, options = self._read_alignment(payload, len(block), options)
        return self.lane_coder.verify_sample(payload, block, options, symbol_count)

    def estimate_rate(self, model: Any, block: np.ndarray, options: Options) -> RateEstimate:
        from bitfold.coding.engines.autoregressive.general import estimate_module_rate

        return estimate_module_rate(self.lane_coder, model, block, options)

    def select_payload_version(self, shape: tuple[int, ...] | None, options: Options) -> int:
        if shape is None or options.coder == PARALLEL_ANS:
            return 1
        return 2 if self.select_alignment(shape) > 1 else 1

    def select_alignment(self, shape: tuple[int, ...], coder: str = "") -> int:
        """Return 1 where the blocks and lanes of version 1 already start at item boundaries."""
        size, max_size = math.prod(shape), self.get_max_block_rows(())
        alignment = get_alignment(shape, min(self.lane_coder.network.context, max_size))
        block_sizes = {min(size, max_size), size % max_size} - {0}
        is_aligned = all(
            self.lane_coder.is_aligned(block_size, alignment) for block_size in block_sizes
        )
        return 1 if is_aligned and coder != PARALLEL_ANS else alignment

    def get_max_block_rows(self, row_shape: tuple[int, ...]) -> int:
        return MAX_BLOCK_SYMBOLS

    def get_coder_block_rows(self, row_shape: tuple[int, ...], coder: str) -> int:
        return (
            _PARALLEL_BLOCK_SYMBOLS if coder == PARALLEL_ANS else self.get_max_block_rows(row_shape)
        )

    def _read_alignment(self, payload: bytes, size: int, options: Options) -> tuple[bytes, Options]:
        alignment = 1
        if options.payload_version > 1:
            max_alignment = min(size, self.lane_coder.network.context)
            alignment, payload = read_count(payload, "symbols in an item", 1, max_alignment)
        if size % alignment:
            raise DamagedFileError(
                f"its alignment is {alignment:,}; expected a divisor of its length, {size:,}"
            )
        return payload, replace(options, alignment=alignment)


class RecurrentEngine(AutoregressiveEngine):
    """The engine of `RecurrentModel`, with fused kernels on the CPU."""

    fused_network = RecurrentNetwork


class TransformerEngine(AutoregressiveEngine):
    """The engine of `TransformerModel`, with fused kernels on the CPU."""

    fused_network = TransformerNetwork
