"""Pretrained language models as byte codecs: `hf:NAME`, `hf:NAME@REVISION` or `hf:DIRECTORY`.

The frozen arrays are the published tensors, bit for bit, with the tokenizer and the probe's hash. A
payload is the token count, in three bytes, and then the tokens as `LaneCoder` or `ParallelCoder`
codes them.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from bitfold.coding import exact
from bitfold.coding.coders import ENCODERS, PARALLEL_ANS
from bitfold.coding.container import Header
from bitfold.coding.engine import EncodedBlock, Engine, Options, RateEstimate, StoredModel
from bitfold.coding.engines.autoregressive.forward_pass import ForwardPass
from bitfold.coding.engines.autoregressive.general import (
    ModuleNetwork,
    compute_probe_outputs,
    estimate_module_rate,
)
from bitfold.coding.engines.autoregressive.lane_coder import LaneCoder
from bitfold.coding.engines.frozen_modules import PROBE_ARRAY_NAME, compute_probe_digest
from bitfold.coding.engines.long_probe import create_probe_symbols, hash_outputs
from bitfold.coding.engines.parallel.payload import ParallelCoder
from bitfold.coding.engines.provenance import get_library_version
from bitfold.coding.exact.model_errors import wrap_model_errors
from bitfold.coding.exact.weights import prepare_for_coding
from bitfold.coding.kernels.fork_safety import ForkSafeLock
from bitfold.errors import DamagedFileError, MissingExtraError, ModelError
from bitfold.models.pretrained.library_versions import Arithmetic, select_arithmetic

try:
    import transformers

    from bitfold.coding.engines.pretrained.files import TOKENIZER, suppress_logging
    from bitfold.file_io.tokens import Vocabulary
    from bitfold.models.pretrained.model import (
        PretrainedModel,
        build_network_config,
        extend_cache,
        get_network_class,
    )
except ModuleNotFoundError as error:
    raise MissingExtraError("a pretrained language model", "lm") from error

LIBRARY_VERSION: str = transformers.__version__
_BLOCK_BYTES, _PARALLEL_BLOCK_BYTES, _COUNT_BYTES = 1 << 20, 1 << 22, 3
_PROBE = partial(compute_probe_outputs, step_count=4)

# Reading a model builds it for the probe. The file's first engine reuses that instance.
_BUILT_MODELS: WeakKeyDictionary[StoredModel, tuple[PretrainedModel, Vocabulary]] = (
    WeakKeyDictionary()
)


class MissingWeightsError(ModelError):
    """The weight files that were read do not cover the network."""


def add_probes[File: StoredModel](model_file: File, vocabulary: Vocabulary, name: str) -> File:
    """Build a model that was just read, and return a copy of its file with both probes.

    Args:
        model_file: The published arrays and arguments.
        vocabulary: The model's tokenizer.
        name: The model's name in error messages.

    Raises:
        MissingWeightsError: The arrays do not cover the network.
        ModelError: The network is not supported.
    """
    with wrap_model_errors(name):
        model = _build_model(model_file, "cpu", name)
        frozen = model_file.frozen | {PROBE_ARRAY_NAME: compute_probe_digest(model, _PROBE)}
    model_file = model_file.replace_fields(frozen=frozen, long_probe=_compute_long_probe(model))
    _BUILT_MODELS[model_file] = model, vocabulary
    return model_file


def _compute_long_probe(model: PretrainedModel) -> bytes:
    """Take five steps of one lane, the last at the end of the context.

    The cache between the steps is filled with copies, so the cost is that of the short probe.
    """

    def generate_logits() -> Iterator[torch.Tensor]:
        last_position, cache = model.context - 1, None
        positions = sorted({0, 1, last_position // 7, last_position // 3, last_position})
        symbols = create_probe_symbols(model, len(positions))
        for position, previous in zip(positions, symbols, strict=True):
            if cache is not None:
                extend_cache(cache, position)
            logits, cache = model.run_step(previous, cache, None)
            yield logits

    return hash_outputs(model.context, generate_logits())


def _build_model(model_file: StoredModel, device: str, name: str) -> PretrainedModel:
    """Let `transformers` map the tensors to layers, then load them into an exact instance."""
    config, published = model_file.arguments["config"], {}
    for array_name, array in model_file.frozen.items():
        dtype_name, slash, key = array_name.partition("/")
        if slash:
            published[key] = torch.from_numpy(array).view(getattr(torch, dtype_name))
    with suppress_logging():
        loaded, report = get_network_class(config).from_pretrained(
            None,
            config=build_network_config(config),
            state_dict=published,
            dtype=torch.float32,
            output_loading_info=True,
        )
        if report["missing_keys"]:
            raise MissingWeightsError(f"{name}: its weights lack {min(report['missing_keys'])}")
    return _build_with_weights(model_file.arguments, loaded, device)


def _build_with_weights(
    arguments: dict[str, Any], source: torch.nn.Module, device: str
) -> PretrainedModel:
    """Build a model with exact constants that shares the weights of the network `source`."""
    with suppress_logging(), exact.building_mode():
        model = PretrainedModel(**arguments)
    with torch.inference_mode():
        model.network.load_state_dict(source.state_dict(keep_vars=True), assign=True)
    restored: PretrainedModel = prepare_for_coding(model, device)
    return restored


class PretrainedEngine(Engine):
    """Codes bytes as the model's tokens."""

    coders = (*ENCODERS, PARALLEL_ANS)

    @classmethod
    def freeze(cls, model: Any) -> dict[str, np.ndarray]:
        raise ModelError(
            "a pretrained model is not exported: save it to a directory, and use hf:DIRECTORY"
        )

    def __init__(self, file: StoredModel, device: str) -> None:
        built = _BUILT_MODELS.pop(file, None)
        if built:
            model, self.vocabulary = built
        else:
            with wrap_model_errors(file.public_name):
                model = _build_model(file, "cpu", file.public_name)
            self.vocabulary = Vocabulary(file.frozen[TOKENIZER].tobytes(), model.tokens)
            if not np.array_equal(
                file.frozen[PROBE_ARRAY_NAME], compute_probe_digest(model, _PROBE)
            ) or file.long_probe != _compute_long_probe(model):
                raise ModelError(
                    f"the model changed: {file.public_name} gives other outputs here, under "
                    f"transformers {transformers.__version__}, than where it was read; use the "
                    "same version of transformers everywhere"
                )
        network = ModuleNetwork(model, "cpu", file.public_name)
        network.compute_lane_logits = ForwardPass(model, file.public_name).compute_logits
        self.model, self.lane_coder = model, LaneCoder(network)
        load_model = partial(_build_model, file, name=file.public_name)
        self.parallel_coder = ParallelCoder(network, device, load_model)
        self._model_file = file
        self._lock = ForkSafeLock()
        self._models = {Arithmetic(): model}  # They share their weights.
        self._identities: dict[Arithmetic, bytes] = {}

    def accepts_identity(self, header: Header) -> bool:
        """Return whether `header` has this model's identity under the writer's library version."""
        arithmetic = self._select_arithmetic(header.model_name)
        if arithmetic == Arithmetic():
            return False
        if arithmetic not in self._identities:
            frozen = self._model_file.frozen | {
                PROBE_ARRAY_NAME: compute_probe_digest(self._get_model(arithmetic), _PROBE)
            }
            self._identities[arithmetic] = self._model_file.replace_fields(frozen=frozen).identity
        return header.identity == self._identities[arithmetic]

    def encode(self, block: np.ndarray, options: Options) -> EncodedBlock:
        tokens = self.vocabulary.encode(block.tobytes())
        token_count = len(tokens).to_bytes(_COUNT_BYTES, "little")
        coder = self.parallel_coder if options.coder == PARALLEL_ANS else self.lane_coder
        return EncodedBlock(token_count + coder.encode(tokens, options))

    def decode(self, payload: bytes, shape: tuple[int, ...], options: Options) -> np.ndarray:
        token_count = int.from_bytes(payload[:_COUNT_BYTES], "little")
        if not 1 <= token_count <= shape[0]:
            raise DamagedFileError(
                f"its token count is {token_count:,}; expected 1 to {shape[0]:,}"
            )
        tokens = self._create_decoder(options).decode(payload[_COUNT_BYTES:], token_count, options)
        data = self.vocabulary.decode(tokens)
        if len(data) != shape[0]:
            raise DamagedFileError(f"the tokens give {len(data):,} bytes; expected {shape[0]:,}")
        return np.frombuffer(data, np.uint8)

    def estimate_rate(self, model: Any, block: np.ndarray, options: Options) -> RateEstimate:
        """Ignore `model`: outside `exact_mode`, the engine's model is the published float one."""
        tokens = self.vocabulary.encode(block.tobytes())
        estimate = estimate_module_rate(self.lane_coder, self.model, tokens, options)
        lengths = np.array([len(self.vocabulary.token_bytes[token]) for token in tokens.tolist()])
        return replace(estimate, symbol_bits=np.repeat(estimate.symbol_bits / lengths, lengths))

    def get_max_block_rows(self, row_shape: tuple[int, ...]) -> int:
        return _BLOCK_BYTES

    def get_coder_block_rows(self, row_shape: tuple[int, ...], coder: str) -> int:
        return _PARALLEL_BLOCK_BYTES if coder == PARALLEL_ANS else _BLOCK_BYTES

    def _select_arithmetic(self, writer_model_name: str) -> Arithmetic:
        model_type = self._model_file.arguments["config"]["model_type"]
        return select_arithmetic(get_library_version(writer_model_name), model_type)

    def _create_decoder(self, options: Options) -> LaneCoder | ParallelCoder:
        """Return a decoder with the arithmetic and the lane bound of the file's writer."""
        model = self._get_model(self._select_arithmetic(options.writer_model_name))
        network = ModuleNetwork(model, "cpu", self._model_file.public_name)
        if options.coder == PARALLEL_ANS:
            is_current = model is self.model
            return self.parallel_coder if is_current else ParallelCoder(network)
        # Only the first release wrote headers that name the model and have no probe.
        if options.writer_model_name and not options.writer_probe:
            network.max_lanes = model.released_max_lanes
        return LaneCoder(network)

    def _get_model(self, arithmetic: Arithmetic) -> PretrainedModel:
        with self._lock, wrap_model_errors(self._model_file.public_name):
            if arithmetic not in self._models:
                config = arithmetic.adjust_config(self._model_file.arguments["config"])
                arguments = self._model_file.arguments | {"config": config}
                model = _build_with_weights(arguments, self.model.network, "cpu")
                arithmetic.adjust_network(model.network)
                self._models[arithmetic] = model
            return self._models[arithmetic]
