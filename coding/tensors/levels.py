"""The order of digits: every symbol's first digit, then all second digits, then all third ones."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from bitfold.coding.tensors.cdfs import Cdf, map_fields
from bitfold.coding.tensors.conversion import EntropyModel
from bitfold.coding.tensors.partitions import LEVEL_COUNT


class Level(NamedTuple):
    """The symbols that have a digit at one level.

    Attributes:
        depth: 0 for first digits.
        cdf: The distributions.
        rows: int64 (count,), each symbol's row of `cdf`. None if that is the symbol's index.
        symbols: int64 (count,). A decoder stores the lowest symbol that has the digits so far.
    """

    depth: int
    cdf: Cdf
    rows: Tensor | None
    symbols: Tensor


class Intervals(NamedTuple):
    """The intervals of one level: int32 `starts` and `widths` (count,)."""

    starts: Tensor
    widths: Tensor


# Both also return the int64 indices of the symbols that have another digit.
type FindIntervals = Callable[[Level], tuple[Intervals, Tensor]]
type DecodeLevel = Callable[[Level], Tensor]


def collect_intervals(
    model: EntropyModel, symbols: Tensor, find_intervals: FindIntervals, device: torch.device
) -> list[Intervals]:
    """Return the intervals of validated `symbols` in decoding order, computed on `device`."""
    level = _create_first_level(model, symbols.to(device))
    levels = []
    while len(level.symbols):
        intervals, indices = find_intervals(level)
        levels.append(intervals)
        if not len(indices):
            break
        level = _create_next_level(level, indices)
    return levels


def decode_levels(
    model: EntropyModel, shape: tuple[int, ...], decode_level: DecodeLevel, device: torch.device
) -> Tensor:
    """Return int64 symbols of `shape`, decoded on `device`."""
    symbols = torch.empty(shape, dtype=torch.int64, device=device)
    if symbols.numel():
        _decode_from(_create_first_level(model, symbols), decode_level)
    return symbols


def _decode_from(level: Level, decode_level: DecodeLevel) -> None:
    indices = decode_level(level)
    if len(indices):
        next_level = _create_next_level(level, indices)
        _decode_from(next_level, decode_level)
        level.symbols[indices] = next_level.symbols


def _create_first_level(model: EntropyModel, symbols: Tensor) -> Level:
    rows, row_count, device = None, math.prod(model.shape), symbols.device
    if row_count != symbols.numel():
        rows = torch.arange(row_count, device=device).view(model.shape).expand(symbols.shape)
        rows = rows.contiguous().view(-1)
    return Level(0, map_fields(lambda field: field.to(device), model.cdf), rows, symbols.view(-1))


def _create_next_level(level: Level, indices: Tensor) -> Level:
    assert level.depth + 1 < LEVEL_COUNT
    rows = indices if level.rows is None else level.rows[indices]
    return Level(level.depth + 1, level.cdf, rows, level.symbols[indices])
