"""A small transformer with rotary positions and a key-value cache, written as a user's model is.

Each position attends to the last `window` alone. So the cache is a ring of that size, and a lane
can be far longer than a training sequence.

Files depend on the order of the operations in `step`, which the engine repeats in a kernel.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from bitfold.models.autoregressive import AutoregressiveModel
from bitfold.models.autoregressive_config import ROTARY_BASE, TransformerConfig


def apply_rotary_embedding(x: Tensor, rotary_table: Tensor) -> Tensor:
    """Rotate feature pairs of `x` by the cosines and sines in `rotary_table` (2, length, D/2)."""
    (a, b), (cos, sin) = x.chunk(2, -1), rotary_table
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


class Block(nn.Module):
    """Self-attention, then a feed-forward layer, each added to the residual stream.

    Args:
        width: The number of features in the residual stream.
        heads: The number of attention heads, each of D = `width` / `heads` features.
        dropout: The dropout probability in training.
    """

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Sequential(nn.Linear(width, width), nn.Dropout(dropout))
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.ReLU(),
            nn.Linear(4 * width, width),
            nn.Dropout(dropout),
        )

    def forward(self, x: Tensor, rotary_table: Tensor, attention_mask: Tensor) -> Tensor:
        """Transform all positions of `x` (batch, length, width).

        `rotary_table` is (2, length, D/2). `attention_mask` (length, length) is true where a query
        may attend to a key.
        """
        return self._apply_output_layers(
            x, scaled_dot_product_attention(*self._project_qkv(x, rotary_table), attention_mask)
        )

    def step(self, x: Tensor, rotary_table: Tensor, cache: Tensor, position: Tensor) -> Tensor:
        """Transform `x` (batch, 1, width) at `position` (1,), with its `rotary_table` (2, 1, D/2).

        Its key and value overwrite the oldest entry of `cache` (batch, 2, heads, window, D).
        """
        query, key, value = self._project_qkv(x, rotary_table)
        cache.index_copy_(3, position % cache.shape[3], torch.stack([key, value], 1))
        attention_mask = torch.arange(cache.shape[3], device=x.device) <= position[:, None]
        keys, values = cache.unbind(1)
        return self._apply_output_layers(
            x, scaled_dot_product_attention(query, keys, values, attention_mask)
        )

    def _project_qkv(self, x: Tensor, rotary_table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        parts = self.project(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        query, key = apply_rotary_embedding(parts[:2], rotary_table.to(parts.dtype))
        return query, key, parts[2]

    def _apply_output_layers(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class TransformerModel(AutoregressiveModel):
    """A decoder-only transformer with sliding-window attention.

    Args:
        alphabet_size: The number of distinct symbols.
        domain: "bytes" for any file, which requires 256 symbols, or "sequence" for integer arrays.
        width: The number of features in the residual stream, a multiple of 2 × `heads`.
        depth: The number of blocks.
        heads: The number of attention heads in each block.
        window: The number of positions that each position attends to, including itself.
        dropout: The dropout probability in training, in [0, 1).

    Raises:
        ConfigError: An argument is outside its limits.
    """

    turns: Tensor

    def __init__(
        self,
        alphabet_size: int = 256,
        domain: str = "bytes",
        width: int = 128,
        depth: int = 3,
        heads: int = 4,
        window: int = 64,
        dropout: float = 0.0,
    ) -> None:
        super().__init__(alphabet_size, domain)
        config = TransformerConfig(alphabet_size, domain, depth, dropout, width, heads, window)
        self.window, self.max_lanes = window, config.max_lanes
        self.cache_shape = 2, heads, window, config.head_width
        self.embed = nn.Embedding(alphabet_size, width)
        self.blocks = nn.ModuleList(Block(width, heads, dropout) for _ in range(depth))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, alphabet_size))
        frequencies = ROTARY_BASE ** -(torch.arange(0, config.head_width, 2) / config.head_width)
        angles = torch.arange(self.context)[:, None] * frequencies
        self.register_buffer("turns", torch.stack([angles.cos(), angles.sin()]), persistent=False)

    def forward(self, previous: Tensor) -> Tensor:
        length, x = previous.shape[1], self.embed(previous)
        attention_mask = torch.ones(length, length, dtype=torch.bool, device=x.device)
        attention_mask = attention_mask.tril().triu(1 - self.window)
        for block in self.blocks:
            x = block(x, self.turns[:, :length], attention_mask)
        return self.head(x)

    def step(self, previous: Tensor, state: Any, *_given: Tensor) -> tuple[Tensor, Any]:
        x = self.embed(previous[:, None])
        # The state is all tensors, of fixed shapes, so that a GPU can replay a step as a graph.
        positions, caches = state or (
            torch.zeros_like(previous),
            [x.new_zeros(len(x), *self.cache_shape) for _ in self.blocks],
        )
        position = positions[:1]
        for block, cache in zip(self.blocks, caches, strict=True):
            x = block.step(x, self.turns[:, position], cache, position)  # type: ignore[operator]
        return self.head(x[:, 0]), (positions + 1, caches)
