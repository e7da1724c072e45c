"""An unmodified causal language model of the `transformers` library, over its tokens."""

from contextlib import suppress
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from bitfold.common.signatures import get_signature
from bitfold.errors import ModelError
from bitfold.models.autoregressive import AutoregressiveModel
from bitfold.models.base import get_model_device
from bitfold.models.pretrained.static_cache import StaticState

# Longer lanes compress slightly better, but need more memory and time per step. Files store their
# lane layout: raising these three limits keeps old files decodable; lowering them does not.
CONTEXT = 512
_MAX_LANES, _CACHE_FLOATS = 64, 1 << 29
_ESCAPE_GAP = 14  # An escape's logit is this far below the largest: about 20 bits.


def get_network_class(config: dict[str, Any]) -> Any:
    """Return the `transformers` class for `config`, the contents of a `config.json`.

    Raises:
        ModelError: The model type is not a built-in causal language model, or is quantized.
    """
    model_type = config.get("model_type")
    is_known = isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING
    if (
        not is_known
        or transformers.CONFIG_MAPPING[model_type] not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    ):
        raise ModelError(
            f"transformers has no causal language model of type {model_type!r}, and bitfold runs "
            "no code that comes with a model"
        )
    if config.get("quantization_config"):
        raise ModelError("quantized models are not supported: use the float original")
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[model_type]]


def build_network_config(config: dict[str, Any]) -> Any:
    """Build the library's config from `config`, without keys that could name code or files."""

    def remove_unsafe_keys(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {
            key: remove_unsafe_keys(item)
            for key, item in value.items()
            if not key.startswith("_") and not key.endswith(("implementation", "_weights", "_map"))
        }

    model_class = get_network_class(config)
    attention = "sdpa" if model_class._supports_sdpa else "eager"
    return model_class.config_class.from_dict(
        remove_unsafe_keys(config), attn_implementation=attention
    )


class _PreallocatedLayer(DynamicLayer):
    """A layer's key-value cache that is updated in place, without the library's copy per step."""

    def update(self, keys: Tensor, values: Tensor, *_args: Any, **_kwargs: Any) -> Any:
        start = self.get_seq_length()
        if not start:
            self.lazy_initialization(keys, values)
            self._buffers = [x.new_empty(*x.shape[:2], CONTEXT, x.shape[3]) for x in (keys, values)]
        stop = start + keys.shape[2]
        for buffer, new_entries in zip(self._buffers, (keys, values), strict=True):
            buffer[:, :, start:stop] = new_entries
        self.keys, self.values = (buffer[:, :, :stop] for buffer in self._buffers)
        return self.keys, self.values


def _compute_max_lanes(floats_per_lane: int) -> int:
    return max(1, min(_MAX_LANES, _CACHE_FLOATS // floats_per_lane))


def extend_cache(cache: Any, length: int) -> None:
    """Repeat the keys and values of each attention layer of `cache` until it has `length` tokens.

    This puts a network at a late position without the steps that lead there.

    Args:
        cache: The state from `PretrainedModel.step`. It is changed in place.
        length: The new number of tokens, at most `CONTEXT`. A longer layer is left as it is.
    """
    for layer in cache.layers:
        if getattr(layer, "keys", None) is None or layer.get_seq_length() >= length:
            continue
        count = length - layer.get_seq_length()
        repeat_count = -(-count // layer.keys.shape[2])
        layer.update(
            *(torch.cat([x] * repeat_count, 2)[:, :, :count] for x in (layer.keys, layer.values))
        )


class PretrainedModel(AutoregressiveModel):
    """Wraps a `transformers` network. Its symbols are the tokens, followed by the escape symbols.

    Args:
        config: The contents of the network's `config.json`.
        escapes: The number of extra symbols, for bytes that have no token.

    Raises:
        ModelError: The network is not a built-in, unquantized causal language model with a
            key-value cache.
    """

    def __init__(self, config: dict[str, Any], escapes: int) -> None:
        super().__init__()
        network_config = build_network_config(config)
        self.network = get_network_class(config)(network_config)
        keywords = get_signature(self.network.forward).parameters  # transformers renamed it.
        self._cache_keyword = "cache" if "cache" in keywords else "past_key_values"
        if self._cache_keyword not in keywords:
            raise ModelError("only models with a key-value cache are supported")
        self.tokens, self.escapes = network_config.vocab_size, escapes
        self.alphabet_size = self.tokens + escapes
        self.context = min(CONTEXT, getattr(network_config, "max_position_embeddings", CONTEXT))
        special_tokens = (
            getattr(network_config, "bos_token_id", None),
            getattr(network_config, "eos_token_id", None),
        )
        self.start_symbol = next(
            (
                token
                for token in special_tokens
                if isinstance(token, int) and 0 <= token < self.tokens
            ),
            0,
        )
        heads = getattr(network_config, "num_attention_heads", 1)
        head_count = getattr(network_config, "num_key_value_heads", None) or heads
        vector_count = (
            2 * network_config.num_hidden_layers * self.context * head_count
        )  # In each lane.
        default_head_dim = network_config.hidden_size // heads
        head_dim = default_head_dim
        with suppress(AttributeError, RuntimeError):  # It is absent, or differs between layers.
            head_dim = network_config.head_dim or default_head_dim
        self.max_lanes = _compute_max_lanes(vector_count * head_dim)
        # The first release ignored `head_dim`, and the lanes of its files obey this bound.
        self.released_max_lanes = _compute_max_lanes(vector_count * default_head_dim)

    def forward(self, previous: Tensor, cache: Any = None, **inputs: Tensor) -> Tensor:
        """Return the logits that follow `previous` (batch, length), and update `cache` if set."""
        tokens = previous.masked_fill(previous >= self.tokens, self.start_symbol)
        options = {self._cache_keyword: cache, "use_cache": cache is not None}
        logits: Tensor = self.network(tokens, **options, **inputs).logits
        if not self.escapes:
            return logits
        escape = logits.amax(-1, keepdim=True) - _ESCAPE_GAP
        return torch.cat([logits, escape.expand(-1, -1, self.escapes)], -1)

    def step(self, previous: Tensor, state: Any, *_given: Tensor) -> tuple[Tensor, Any]:
        if isinstance(state, StaticState):
            with state.open_cache() as cache:
                logits = self(previous[:, None], cache, position_ids=state.position[None])
            return logits[:, 0], state._replace(position=state.position + 1)
        if state is None:
            state = DynamicCache(config=self.network.config)
            state.layers = [
                _PreallocatedLayer() if type(layer) is DynamicLayer else layer
                for layer in state.layers
            ]
        return self(previous[:, None], state)[:, 0], state

    def create_static_state(self, lane_count: int, step_count: int) -> StaticState | None:
        """Return a state for `step` that can be traced, or None if the network allows none."""
        _, cache = self.step(torch.zeros(1, dtype=torch.int64, device=get_model_device(self)), None)
        return StaticState.allocate(cache, lane_count, step_count)
