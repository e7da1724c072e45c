"""The intervals that `logit_kernels` defines, in tensor operations with static shapes."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from bitfold.coding.coders.base import TOTAL_FREQUENCY
from bitfold.coding.coders.logit_kernels import (
    RADIX,
    WEIGHT_SCALE,
    compute_boundary,
    compute_multiplier,
)
from bitfold.coding.coders.parallel_ans import LaneStacks
from bitfold.coding.kernels.elementary import exp


def compute_weights(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return int32 weights (lanes, alphabet_size) for float32 `logits`, and which lanes are valid.

    A lane is invalid if it holds NaN or +inf, or has no finite value. Its weights are arbitrary.
    """
    largest = logits.amax(1, keepdim=True)
    exponentials = exp(logits - largest)
    weights = (torch.where(exponentials >= 0, exponentials, 0) * WEIGHT_SCALE).int() + 1
    return weights, largest[:, 0].isfinite()


def find_intervals(weights: Tensor, symbols: Tensor, is_active: Tensor) -> tuple[Tensor, Tensor]:
    """Return the int64 starts and widths (digits, lanes) of `symbols`. Inactive lanes skip."""
    if weights.shape[1] <= RADIX:
        intervals = [_find_interval(weights, symbols, is_active)]
    else:
        grid, rows = _split_rows(weights), symbols // RADIX
        intervals = [
            _find_interval(grid.sum(2), rows, is_active),
            _find_interval(_select_rows(grid, rows), symbols % RADIX, is_active),
        ]
    starts, widths = zip(*intervals, strict=True)
    return torch.stack(starts), torch.stack(widths)


def pop_symbols(weights: Tensor, stacks: LaneStacks, is_active: Tensor) -> Tensor:
    """Pop int64 symbols (lanes,). Inactive lanes and damaged stacks give arbitrary valid ones."""
    if weights.shape[1] <= RADIX:
        return _pop_digits(weights, stacks, is_active)
    grid = _split_rows(weights)
    rows = _pop_digits(grid.sum(2), stacks, is_active)
    columns = _pop_digits(_select_rows(grid, rows), stacks, is_active)
    return (rows * RADIX + columns).clamp(max=weights.shape[1] - 1)


def _split_rows(weights: Tensor) -> Tensor:
    return pad(weights, (0, -weights.shape[1] % RADIX)).view(len(weights), -1, RADIX)


def _select_rows(grid: Tensor, rows: Tensor) -> Tensor:
    return grid.gather(1, rows[:, None, None].expand(-1, 1, RADIX))[:, 0]


def _find_interval(weights: Tensor, indices: Tensor, is_active: Tensor) -> tuple[Tensor, Tensor]:
    bin_count = weights.shape[1]
    multipliers, bins = _get_multipliers(weights), torch.arange(bin_count, device=weights.device)
    starts, stops = (
        compute_boundary((weights * (bins < ends[:, None])).sum(1), multipliers, ends, bin_count)
        for ends in (indices, indices + 1)
    )
    return torch.where(is_active, starts, 0), torch.where(
        is_active, stops - starts, TOTAL_FREQUENCY
    )


def _pop_digits(weights: Tensor, stacks: LaneStacks, is_active: Tensor) -> Tensor:
    bin_count = weights.shape[1]
    ends = torch.arange(1, bin_count + 1, device=weights.device)
    stops = compute_boundary(weights.cumsum(1), _get_multipliers(weights)[:, None], ends, bin_count)
    is_below = stops <= stacks.get_quantiles()[:, None]
    starts = torch.where(is_below, stops, 0).amax(1)
    widths = torch.where(is_below, TOTAL_FREQUENCY, stops).amin(1) - starts
    digits = is_below.sum(1)
    stacks.pop(torch.where(is_active, starts, 0), torch.where(is_active, widths, TOTAL_FREQUENCY))
    return digits


def _get_multipliers(weights: Tensor) -> Tensor:
    multipliers: Tensor = compute_multiplier(weights.sum(1), weights.shape[1])
    return multipliers
