"""The networks inside the built-in VAEs. Images and feature maps are (batch, H, W, channels)."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

PATCH = 4  # A convolutional network has one latent position for each PATCH × PATCH pixels.


class Perceptron(nn.Module):
    """Linear layers with ReLU6 between them, from (`sizes[0]`, N) to (`sizes[-1]`, N).

    On a CPU, the bfloat16 gradient of ReLU6 is many times faster than that of ReLU.
    """

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(itertools.starmap(nn.Linear, itertools.pairwise(sizes)))

    def forward(self, columns: Tensor) -> Tensor:
        layer: Any
        for index, layer in enumerate(self.layers):
            columns = functional.relu6(columns) if index else columns
            if self.training:  # The same product, in a layout that trains narrow layers faster.
                columns = torch.addmm(layer.bias[:, None], layer.weight, columns)
            else:
                columns = layer(columns.T).T
        return columns


class Residual(nn.Module):
    """The layer `first`, `depth` residual layers built by `middle`, and the layer `last`."""

    def __init__(
        self, first: nn.Module, middle: Callable[[], nn.Module], last: nn.Module, depth: int
    ) -> None:
        super().__init__()
        self.first, self.last = first, last
        self.middle = nn.ModuleList(middle() for _ in range(depth))

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = self.first(inputs)
        for layer in self.middle:
            hidden = hidden + layer(functional.silu(hidden))
        outputs: Tensor = self.last(functional.silu(hidden))
        return outputs


class Dense(Residual):
    """A fully connected network from (batch, *`inputs`) to (batch, *`outputs`).

    It has `depth` residual layers of `width` units.
    """

    def __init__(
        self, inputs: Sequence[int], outputs: Sequence[int], width: int, depth: int
    ) -> None:
        first, last = nn.Linear(math.prod(inputs), width), nn.Linear(width, math.prod(outputs))
        super().__init__(first, lambda: nn.Linear(width, width), last, depth)
        self.output_shape = tuple(outputs)

    def forward(self, inputs: Tensor) -> Tensor:
        return super().forward(inputs.flatten(1)).unflatten(1, self.output_shape)


class _Convolutional(Residual):
    def __init__(self, inputs: int, outputs: int, width: int, depth: int) -> None:
        first, last = nn.Conv2d(inputs, width, 3, padding=1), nn.Conv2d(width, outputs, 1)
        super().__init__(first, lambda: nn.Conv2d(width, width, 3, padding=1), last, depth)


class ConvEncoder(_Convolutional):
    """Maps pixels of shape `inputs` (H, W, C) to patches of shape `outputs` (rows, columns, C′).

    It has `depth` residual layers of `width` channels. H and W are zero-padded to multiples of
    `PATCH`.
    """

    def __init__(
        self, inputs: Sequence[int], outputs: Sequence[int], width: int, depth: int
    ) -> None:
        super().__init__(inputs[2] * PATCH**2, outputs[2], width, depth)

    def forward(self, inputs: Tensor) -> Tensor:
        height, width = inputs.shape[1:3]
        padded = functional.pad(inputs, (0, 0, 0, -width % PATCH, 0, -height % PATCH))
        patches = padded.unflatten(2, (-1, PATCH)).unflatten(1, (-1, PATCH)).transpose(2, 3)
        return super().forward(patches.flatten(3).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class ConvDecoder(_Convolutional):
    """Maps patches of shape `inputs` (rows, columns, C′) to pixels of shape `outputs` (H, W, C).

    It has `depth` residual layers of `width` channels.
    """

    def __init__(
        self, inputs: Sequence[int], outputs: Sequence[int], width: int, depth: int
    ) -> None:
        super().__init__(inputs[2], outputs[2] * PATCH**2, width, depth)
        self.height, self.width = outputs[:2]

    def forward(self, inputs: Tensor) -> Tensor:
        patches = super().forward(inputs.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        pixels = (
            patches.unflatten(3, (PATCH, PATCH, -1)).transpose(2, 3).flatten(3, 4).flatten(1, 2)
        )
        return pixels[:, : self.height, : self.width]
