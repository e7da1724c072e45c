"""A key-value cache of a fixed size for a `transformers` network, so that its step can be traced.

Attention sees the whole cache, with the unused positions masked. Under `exact_mode` a masked key
changes no bit, so the logits equal those of a cache that grows.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer


class StaticState(NamedTuple):
    """The state of a batch of lanes. It starts as zeros.

    Attributes:
        position: int64 (1,), the number of tokens so far.
        layers: Each layer's keys and values, both (lanes, heads, positions, features).
    """

    position: Tensor
    layers: list[tuple[Tensor, Tensor]]

    @classmethod
    def allocate(cls, example: Any, lane_count: int, position_count: int) -> Self | None:
        """Return a state laid out like the cache `example`, or None if it holds anything else."""
        if not all(_is_full_attention(layer, position_count) for layer in example.layers):
            return None

        def allocate_like(x: Tensor) -> Tensor:
            return x.new_zeros(lane_count, x.shape[1], position_count, x.shape[3])

        layers = [(allocate_like(x.keys), allocate_like(x.values)) for x in example.layers]
        return cls(layers[0][0].new_zeros(1, dtype=torch.int64), layers)

    @contextmanager
    def open_cache(self) -> Iterator[Any]:
        """Yield the library's cache object for one step of the network at `position`."""
        cache = DynamicCache()
        cache.layers = [_StaticLayer(self.position, *layer) for layer in self.layers]
        indices = torch.arange(self.layers[0][0].shape[2], device=self.position.device)
        with _AttentionMask(indices <= self.position[:, None]):
            yield cache


def _is_full_attention(layer: Any, position_count: int) -> bool:
    if type(layer) is DynamicSlidingWindowLayer:
        return bool(layer.sliding_window >= position_count)
    is_plain = DynamicLayer is type(layer) or type(layer).__bases__ == (DynamicLayer,)
    return is_plain and layer.keys is not None and layer.keys.dim() == 4


class _StaticLayer(DynamicLayer):
    """To the library it looks empty, so the library builds no mask."""

    def __init__(self, position: Tensor, keys: Tensor, values: Tensor) -> None:
        super().__init__()
        self._position, self._keys, self._values = position, keys, values

    def update(self, keys: Tensor, values: Tensor, *_args: Any, **_kwargs: Any) -> Any:
        self._keys.index_copy_(2, self._position, keys)
        self._values.index_copy_(2, self._position, values)
        return self._keys, self._values


class _AttentionMask(TorchFunctionMode):
    """Sets the mask of attention itself. Given one, the library would copy every shared head."""

    def __init__(self, is_visible: Tensor) -> None:
        super().__init__()
        self._is_visible = is_visible

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is scaled_dot_product_attention:
            kwargs = kwargs | {"attn_mask": self._is_visible}
        return func(*args, **kwargs)
