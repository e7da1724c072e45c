"""The work of `cpu_digits` and `cpu_lanes` in tensor operations, for CUDA.

A level is copied, a block at a time, into buffers of fixed shapes. The steps over those buffers are
traced and captured once, and later calls replay them for any number of symbols. They are fused only
under `BITFOLD_DEVICE_MODE=fused`, because the decoder's step takes minutes to compile.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from bitfold.coding.coders.base import PRECISION_BITS, TOTAL_FREQUENCY
from bitfold.coding.coders.lane_streams import LaneStreams
from bitfold.coding.coders.parallel_ans import LaneStacks
from bitfold.coding.device.acceleration import BoundStep, accelerate_checked, copy_tensors
from bitfold.coding.device.modes import DeviceMode, get_forced_mode
from bitfold.coding.tensors import partitions
from bitfold.coding.tensors.arithmetic import LOG2_FRACTION_BITS
from bitfold.coding.tensors.cdfs import select_rows
from bitfold.coding.tensors.levels import DecodeLevel, Intervals, Level

BLOCK_SIZE = 1 << 22  # Digits in the buffers.
_MAX_BLOCK_PARAMETERS = 1 << 26
_MIN_TRACED_COUNT = 1 << 18  # Fewer digits are coded eagerly.
_CACHE_SIZE = 6

_lock = threading.RLock()  # Calls share the cached buffers.


class _Block(NamedTuple):
    """Buffers with one entry for each digit of a block, and two int64 (1,) for stepping."""

    rows: Tensor
    symbols: Tensor
    starts: Tensor
    widths: Tensor
    has_next: Tensor
    offset: Tensor  # The index of the next step's first digit.
    digit_count: Tensor  # Entries from this index on are padding.


class _Program:
    """A step function and the buffers that it is bound to."""

    def __init__(self, function: Callable[..., None], arguments: Sequence[Any]) -> None:
        self.block: _Block = arguments[0]
        self.arguments = arguments
        self._function = function
        self._steps: dict[DeviceMode, BoundStep] = {}

    def run(self, step_count: int, mode: DeviceMode) -> None:
        if mode not in self._steps:
            self._steps[mode], _ = accelerate_checked(self._function, self.arguments, mode)
        step = self._steps[mode]
        for _ in range(step_count):
            step()


def find_intervals(level: Level) -> tuple[Intervals, Tensor]:
    """Return the intervals of `level`, and the indices of the symbols that have another digit."""
    starts, widths = level.symbols.new_empty(2, len(level.symbols), dtype=torch.int32)
    has_next = torch.empty_like(starts, dtype=torch.bool)
    with _use_device(starts.device):
        for program, part, count in _load_blocks(_find_step, level, None):
            program.run(1, _select_mode(level.symbols))
            block = program.block
            results = block.starts[:count], block.widths[:count], block.has_next[:count]
            copy_tensors((starts[part], widths[part], has_next[part]), results)
    return Intervals(starts, widths), has_next.nonzero()[:, 0]


def encode_lanes(levels: Sequence[Intervals], lane_count: int, device: torch.device) -> LaneStreams:
    """Return the streams from which a decoder pops `levels` in order."""
    with _use_device(device):
        stacks = _get_stacks(lane_count, _bound_lane_bits(levels, lane_count), device)
        stacks.clear()
        for starts, widths in reversed(levels):
            block_size = _get_block_size(len(starts), BLOCK_SIZE, lane_count)
            program = _get_program(_push_step, 0, block_size, None, device, _Identity(stacks))
            for start in reversed(range(0, len(starts), block_size)):
                block, count = program.block, min(block_size, len(starts) - start)
                block.starts[:count] = starts[start : start + count]
                block.widths[:count] = widths[start : start + count]
                step_count = -(-count // lane_count)
                block.digit_count.fill_(count)
                block.offset.fill_((step_count - 1) * lane_count)
                program.run(step_count, _select_mode(starts))
        return stacks.to_streams()


@contextmanager
def open_streams(
    streams: LaneStreams, device: torch.device
) -> Iterator[tuple[DecodeLevel, LaneStacks]]:
    """Load `streams` onto `device`. Yield a function that pops a level, and the stacks."""
    with _use_device(device):
        stacks = _get_stacks(len(streams.byte_counts), 8 * int(streams.byte_counts.max()), device)
        stacks.load_streams(streams)
        yield partial(_pop_level, stacks), stacks


def _pop_level(stacks: LaneStacks, level: Level) -> Tensor:
    has_next = torch.empty_like(level.symbols, dtype=torch.bool)
    for program, part, count in _load_blocks(_pop_step, level, stacks):
        program.run(-(-count // len(stacks.low)), _select_mode(level.symbols))
        level.symbols[part] = program.block.symbols[:count]
        has_next[part] = program.block.has_next[:count]
    return has_next.nonzero()[:, 0]


def _find_step(depth: int, block: _Block, cdf: Any) -> None:
    partition = partitions.get_partition(cdf, block.rows, block.symbols, depth)
    digits = partitions.find_digit(partition, block.symbols)
    starts, widths = partitions.compute_interval(cdf, block.rows, partition, digits, depth)
    has_next = partitions.has_next_digit(partition, digits)
    copy_tensors((block.starts, block.widths, block.has_next), (starts, widths, has_next))


def _push_step(_depth: int, block: _Block, stacks: LaneStacks) -> None:
    indices, is_active = _get_step_indices(block, stacks)
    starts, widths = block.starts[indices], block.widths[indices]
    stacks.push(torch.where(is_active, starts, 0), torch.where(is_active, widths, TOTAL_FREQUENCY))
    block.offset.sub_(len(indices))


def _pop_step(depth: int, block: _Block, cdf: Any, stacks: LaneStacks) -> None:
    indices, is_active = _get_step_indices(block, stacks)
    rows, quantiles = block.rows[indices], stacks.get_quantiles()
    partition = partitions.get_partition(cdf, rows, block.symbols[indices], depth)
    digits = torch.zeros_like(rows)
    for bit_index in range(partitions.DIGIT_BITS, -1, -1):
        candidates = digits + (1 << bit_index)
        boundaries = partitions.compute_boundary(cdf, rows, partition, candidates, depth)
        digits = torch.where(boundaries <= quantiles, candidates, digits)
    starts, widths = partitions.compute_interval(cdf, rows, partition, digits, depth)
    symbols = partitions.get_edge(partition, digits)
    has_next = partitions.has_next_digit(partition, digits)
    stacks.pop(torch.where(is_active, starts, 0), torch.where(is_active, widths, TOTAL_FREQUENCY))
    block.offset.add_(len(indices))
    block.symbols.index_copy_(0, indices, symbols)
    block.has_next.index_copy_(0, indices, has_next)


def _get_step_indices(block: _Block, stacks: LaneStacks) -> tuple[Tensor, Tensor]:
    """Indices wrap around, since preparing a step runs it past the end of a short block."""
    lanes = torch.arange(len(stacks.low), device=stacks.low.device)
    indices = block.offset % len(block.rows) + lanes
    return indices, indices < block.digit_count


def _load_blocks(
    function: Callable[..., None], level: Level, stacks: LaneStacks | None
) -> Iterator[tuple[_Program, slice, int]]:
    """Copy each block of `level` into a program's buffers. Yield its slice and its digit count."""
    cdf, total_count, device = level.cdf, len(level.symbols), level.symbols.device
    row_size = max(field[0].numel() for field in cdf if field is not getattr(cdf, "knots", None))
    lane_count = 1 if stacks is None else len(stacks.low)
    max_size = min(BLOCK_SIZE, _round_up(_MAX_BLOCK_PARAMETERS // row_size) // 2)
    block_size = _get_block_size(total_count, max_size, lane_count)
    is_shared = level.rows is not None and len(cdf[-1]) < block_size  # All rows fit at once.
    row_count = len(cdf[-1]) if is_shared else block_size
    layout: Any = (
        type(cdf),
        tuple(
            (field.shape if name == "knots" else (row_count, *field.shape[1:]), field.dtype)
            for name, field in zip(cdf._fields, cdf, strict=True)
        ),
    )
    program = _get_program(function, level.depth, block_size, layout, device, _Identity(stacks))
    block, buffers = program.arguments[:2]
    if is_shared:
        copy_tensors(buffers, cdf)
    for start in range(0, total_count, block_size):
        count = min(block_size, total_count - start)
        part = slice(start, start + count)
        rows = part if level.rows is None else level.rows[part]
        if is_shared:
            block.rows[:count] = rows
        else:
            copy_tensors(select_rows(buffers, slice(count)), select_rows(cdf, rows))
            torch.arange(count, out=block.rows[:count])
        block.rows[count:] = 0
        block.symbols[:count] = level.symbols[part]
        block.offset.zero_()
        block.digit_count.fill_(count)
        yield program, part, count


class _Identity:
    """A cache key that compares by identity, since tensors compare by element."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


@lru_cache(_CACHE_SIZE)
def _get_program(
    function: Callable[..., None],
    depth: int,
    block_size: int,
    layout: Any,
    device: torch.device,
    stacks: _Identity,
) -> _Program:
    def allocate(shape: Any, dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=device)

    dtypes = torch.int64, torch.int64, torch.int32, torch.int32, torch.bool
    buffers = [allocate(block_size, dtype) for dtype in dtypes]
    arguments: list[Any] = [_Block(*buffers, *(allocate(1, torch.int64) for _ in range(2)))]
    if layout is not None:
        cdf_type, fields = layout
        arguments.append(cdf_type(*(allocate(*field) for field in fields)))
    if stacks.value is not None:
        arguments.append(stacks.value)
    return _Program(partial(function, depth), arguments)


def _get_stacks(lane_count: int, bit_count: int, device: torch.device) -> LaneStacks:
    """The capacity also covers the few extra steps that preparing a program pushes."""
    return _allocate_stacks(lane_count, _round_up(bit_count // PRECISION_BITS + 16), device)


_allocate_stacks = lru_cache(2)(LaneStacks.allocate)


def _bound_lane_bits(levels: Sequence[Intervals], lane_count: int) -> int:
    """Return an upper bound on the bits of the longest lane. Rounding adds under 1/128 a digit."""
    costs: Any = 0
    for level in levels:
        for widths in level.widths.split(max(1, BLOCK_SIZE // lane_count) * lane_count):
            digit_costs = partitions.estimate_cost(widths) + (1 << LOG2_FRACTION_BITS - 7)
            costs += pad(digit_costs, (0, -len(widths) % lane_count)).view(-1, lane_count).sum(0)
    return int(costs.max()) >> LOG2_FRACTION_BITS if levels else 0


def _get_block_size(digit_count: int, max_size: int, lane_count: int) -> int:
    return -(-min(_round_up(digit_count), max_size) // lane_count) * lane_count


def _round_up(count: int) -> int:
    """Return the next power of two, so that calls of similar sizes share their programs."""
    return 1 << (count - 1).bit_length()


def _select_mode(digits: Tensor) -> DeviceMode:
    forced_mode = get_forced_mode()
    if forced_mode is not None:
        return forced_mode
    if digits.is_cpu or len(digits) < _MIN_TRACED_COUNT:
        return DeviceMode.EAGER
    return DeviceMode.TRACED


@contextmanager
def _use_device(device: torch.device) -> Iterator[None]:
    is_cuda = device.type == "cuda"
    with _lock, torch.inference_mode(), torch.cuda.device(device) if is_cuda else nullcontext():
        yield
        if is_cuda:  # The next caller may use the buffers from another stream.
            torch.cuda.current_stream().synchronize()
