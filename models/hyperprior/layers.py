"""The layers and features of the lossy model's networks. A grid is (B, H, W, C)."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def apply_activation(values: Tensor) -> Tensor:
    """Apply the leaky ReLU that all the networks use to `values`."""
    return functional.leaky_relu(values, 0.03125)


def apply_softsign(values: Tensor) -> Tensor:
    """Bound `values` to ±4, with slope 1 at 0."""
    return values / (1 + 0.25 * values.abs())


def extract_features(values: Tensor) -> Tensor:
    """Concatenate the bounded `values` (in steps) and their magnitudes along the last axis."""
    bounded = apply_softsign(values)
    return torch.cat([bounded, bounded.abs()], -1)


def zero_initialize[Layer: nn.Module](layer: Layer) -> Layer:
    """Set every parameter of `layer` to zero, and return it."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class Conv(nn.Conv2d):
    """A padded 3×3 convolution from a grid (B, H, W, `inputs`) to (B, H, W, `outputs`)."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3, padding=1)

    def forward(self, grid: Tensor) -> Tensor:
        return super().forward(grid.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class Residual(nn.Module):
    """A residual block over (B, H, W, width)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.spread, self.mix = Conv(width, width), nn.Linear(width, width)

    def forward(self, grid: Tensor) -> Tensor:
        mixed: Tensor = self.mix(apply_activation(self.spread(grid)))
        return grid + mixed


def compute_neighbor_differences(grid: Tensor) -> Tensor:
    """Subtract each cell of `grid` from its eight neighbors: (B, H, W, C) to (B, H, W, 8 C)."""
    height, width = grid.shape[1:3]
    padded = torch.cat([grid[:, :1], grid, grid[:, -1:]], 1)
    padded = torch.cat([padded[:, :, :1], padded, padded[:, :, -1:]], 2)
    offsets = [(top, left) for top in range(3) for left in range(3) if (top, left) != (1, 1)]
    neighbors = torch.stack(
        [padded[:, row : row + height, column : column + width] for row, column in offsets], 3
    )
    return (neighbors - grid[:, :, :, None]).flatten(3)


def upsample_grid(grid: Tensor, factor: int) -> Tensor:
    """Upsample `grid` (B, H, W, factor² C) to (B, factor H, factor W, C) by pixel shuffle."""
    parts = grid.unflatten(3, (factor, factor, -1)).transpose(2, 3)
    return parts.flatten(3, 4).flatten(1, 2)
