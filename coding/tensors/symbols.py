"""`encode_symbols` and `decode_symbols`: a tensor to a self-contained blob, and back."""

import math
from collections.abc import Sequence
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from bitfold.coding.coders.lane_streams import LaneStreams
from bitfold.coding.exact.tensors import has_kernels
from bitfold.coding.kernels.jit import kernel
from bitfold.coding.tensors import cpu_digits, cpu_lanes
from bitfold.coding.tensors.arguments import coding_context, read_blob, read_shape, read_symbols
from bitfold.coding.tensors.arithmetic import LOG2_FRACTION_BITS
from bitfold.coding.tensors.blob_format import BlobHeader, read_header, read_streams, write_blob
from bitfold.coding.tensors.checksum import compute_checksum
from bitfold.coding.tensors.conversion import EntropyModel, convert_distribution
from bitfold.coding.tensors.cpu_digits import CPU
from bitfold.coding.tensors.levels import Intervals, collect_intervals, decode_levels
from bitfold.coding.tensors.partitions import estimate_cost
from bitfold.errors import DamagedFileError, InputError

MIN_LANE_BITS = 1 << 15  # A lane adds about 5 bytes to these 4,096.

# Lanes are a GPU's only parallelism. With fewer, or with few symbols, CPU kernels are faster.
MIN_DEVICE_LANES, MIN_DEVICE_SYMBOLS = 1 << 10, 1 << 22

# A stored shape decides an allocation, so a blob's size bounds the shape that it is trusted with.
_MAX_SYMBOLS_PER_BYTE, _MAX_FREE_SYMBOLS = 1 << 10, 1 << 22
_CHUNK_SIZE = 1 << 24


def encode_symbols(symbols: Tensor, distribution: Any, *, check: bool = True) -> bytes:
    """Compress an integer tensor to about its information content under `distribution`.

    Equal parameter bits give equal bytes on every machine and device. Compute the parameters under
    `bitfold.coding.exact.exact_mode` to get equal bits.

    Args:
        symbols: An integer or bool tensor of any shape, with values in the range of int32.
        distribution: One of `bitfold.models.distributions`, or torch's `Categorical`, `Bernoulli`,
            `Normal`, `Laplace` or `MixtureSameFamily`, on the device of `symbols`. Its batch shape
            must broadcast to their shape. A continuous one is discretized to unit bins.
        check: Whether to add a 4-byte checksum of the symbols.

    Returns:
        A blob for `decode_symbols`.

    Raises:
        InputError: An argument has the wrong type, shape or device, a parameter is NaN or out of
            range, or a symbol is outside the distribution's range.
    """
    with coding_context():
        model = convert_distribution(distribution)
        symbols = read_symbols(symbols, model)
        if _uses_device(model, symbols.numel() >= MIN_DEVICE_SYMBOLS):
            levels = collect_intervals(
                model, symbols, _import_device_lanes().find_intervals, model.device
            )
        else:
            symbols = symbols.cpu()
            levels = collect_intervals(model, symbols, cpu_digits.find_intervals, CPU)
        lane_count = _select_lane_count(levels)
        if _uses_device(model, lane_count >= MIN_DEVICE_LANES):
            streams = _import_device_lanes().encode_lanes(levels, lane_count, symbols.device)
        else:
            streams = cpu_lanes.encode_lanes(levels, lane_count)
        checksum = compute_checksum(symbols.view(-1)) if check else None
        shape = None if symbols.shape == model.shape else tuple(symbols.shape)
        return write_blob(BlobHeader(lane_count, checksum, shape), streams)


def decode_symbols(blob: bytes, distribution: Any, *, shape: Sequence[int] | None = None) -> Tensor:
    """Restore the tensor that `encode_symbols` compressed.

    Args:
        blob: What `encode_symbols` returned.
        distribution: The encoder's, with the same parameter bits, on any device.
        shape: The expected shape. It is required only if `distribution` was broadcast, and `blob`
            holds over 4 million symbols at more than 1,024 to a byte.

    Returns:
        The symbols as int64, in their original shape, on the device of `distribution`.

    Raises:
        InputError: An argument has the wrong type or shape, or a parameter is NaN or out of range.
        FormatError: `blob` is not from `encode_symbols`, or is of a newer version.
        DamagedFileError: `blob` is truncated or altered, or `distribution` is not the encoder's.
            Without a checksum, only truncation is always detected.
    """
    with coding_context():
        blob, model = read_blob(blob), convert_distribution(distribution)
        header, header_size = read_header(blob)
        shape = _resolve_shape(header, model, shape, len(blob))
        streams = read_streams(blob[header_size:], header.lane_count, math.prod(shape))
        symbols, is_consumed = _decode_streams(streams, model, shape)
        if not is_consumed or (
            header.checksum is not None and header.checksum != compute_checksum(symbols.view(-1))
        ):
            raise DamagedFileError(
                "blob does not decode under distribution: it is damaged, or the parameters differ "
                "from the encoder's (compute them under exact_mode on both sides)"
            )
        return symbols.to(model.device)


def _uses_device(model: EntropyModel, is_large: bool) -> bool:
    """Tensor operations run for large CUDA tensors, and on the CPU if that route is forced."""
    parameter = model.cdf[-1]
    return is_large if parameter.is_cuda else parameter.is_cpu and not has_kernels(parameter)


def _import_device_lanes() -> ModuleType:
    """Import on first use, since it loads torch's tracer."""
    from bitfold.coding.tensors import device_lanes

    return device_lanes


def _select_lane_count(levels: Sequence[Intervals]) -> int:
    """Return a power of two that depends on the intervals alone."""
    cost = 0
    for level in levels:
        if has_kernels(level.widths):
            cost += _sum_costs(level.widths.numpy())
        else:
            cost += sum(int(estimate_cost(part).sum()) for part in level.widths.split(_CHUNK_SIZE))
    max_count = min(
        (cost >> LOG2_FRACTION_BITS) // MIN_LANE_BITS, len(levels[0].widths) if levels else 0
    )
    return 1 << max(max_count.bit_length() - 1, 0)


@kernel
def _sum_costs(widths: np.ndarray) -> int:
    total = 0
    for index in range(len(widths)):
        total += estimate_cost(widths[index])
    return total


def _resolve_shape(
    header: BlobHeader, model: EntropyModel, shape: Sequence[int] | None, blob_size: int
) -> tuple[int, ...]:
    stored_shape = model.shape if header.shape is None else header.shape
    if shape is not None and read_shape(shape, model) != stored_shape:
        raise InputError(f"shape is {tuple(shape)}; expected {stored_shape}, the shape in blob")
    if shape is None and header.shape is not None:
        max_count = max(
            _MAX_FREE_SYMBOLS, _MAX_SYMBOLS_PER_BYTE * blob_size, math.prod(model.shape)
        )
        if math.prod(max(size, 1) for size in stored_shape) > max_count:
            raise DamagedFileError(
                f"blob has shape {stored_shape} in {blob_size:,} bytes; expected at most "
                f"{max_count:,} symbols, unless the argument shape confirms it"
            )
        try:
            read_shape(stored_shape, model)
        except InputError as error:
            raise DamagedFileError(f"blob does not fit distribution: its {error}") from None
    return stored_shape


def _decode_streams(
    streams: LaneStreams, model: EntropyModel, shape: tuple[int, ...]
) -> tuple[Tensor, bool]:
    """Return the symbols, and whether they used up every stream."""
    if _uses_device(model, len(streams.byte_counts) >= MIN_DEVICE_LANES):
        with _import_device_lanes().open_streams(streams, model.device) as (pop_level, lane_stacks):
            symbols = decode_levels(model, shape, pop_level, model.device)
            is_consumed = bool(lane_stacks.is_empty().all())
        return symbols.clone(), is_consumed  # Autograd rejects a tensor from inference mode.
    stacks = cpu_lanes.load_stacks(streams)
    symbols = decode_levels(model, shape, partial(cpu_lanes.pop_level, stacks), CPU)
    return symbols, bool(stacks.is_empty().all())
