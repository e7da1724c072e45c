"""Average pooling and upsampling, as weighted taps summed in a fixed order along each dimension."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from bitfold.coding.exact import sums
from bitfold.coding.exact.convolutions import Sizes, broadcast_to_rank

type Scales = Sequence[float] | None
type Taps = tuple[np.ndarray, np.ndarray]  # Positions and weights, both (taps, outputs).


def _resample_dim(x: Tensor, dim: int, taps: Taps) -> Tensor:
    positions = torch.from_numpy(taps[0].astype(np.int64).clip(0, x.shape[dim] - 1)).to(x.device)
    weights = torch.from_numpy(taps[1]).to(x).view(*positions.shape, *[1] * (-dim - 1))
    result = x.index_select(dim, positions[0]) * weights[0]
    for position, weight in zip(positions[1:], weights[1:], strict=True):
        result += x.index_select(dim, position) * weight
    return result


def _compute_window_taps(starts: np.ndarray, stops: np.ndarray, divisors: np.ndarray) -> Taps:
    positions = starts + np.arange((stops - starts).max())[:, None]
    return positions, (positions < stops) / divisors


def average_pool(
    rank: int,
    x: Tensor,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """`torch.nn.functional.avg_pool{rank}d`. The arguments after `rank` are torch's."""
    settings = (broadcast_to_rank(values, rank) for values in (kernel, stride or kernel, padding))
    for dim, width, step, pad_width in zip(range(-rank, 0), *settings, strict=True):
        size = x.shape[dim]
        output_count = (size + 2 * pad_width - width + (step - 1) * ceil_mode) // step + 1
        starts = np.arange(output_count) * step - pad_width
        starts = starts[starts < size]
        stops = np.minimum(starts + width, size + pad_width)
        clipped_bounds = starts.clip(0), stops.clip(max=size)
        divisors = stops - starts if count_include_pad else clipped_bounds[1] - clipped_bounds[0]
        if divisor_override:
            divisors = np.full_like(divisors, divisor_override if dim == -1 else 1)
        x = _resample_dim(x, dim, _compute_window_taps(*clipped_bounds, divisors))
    return x


def adaptive_average_pool(x: Tensor, sizes: Sizes) -> Tensor:
    """`adaptive_avg_pool1d` to `adaptive_avg_pool3d`: pool the last axes of `x` to `sizes`."""
    if max(sizes) == 1:
        return sums.mean(x, range(-len(sizes), 0), keepdim=True)
    for dim, output_count in enumerate(sizes, -len(sizes)):
        edges = np.arange(output_count + 1) * x.shape[dim]
        starts, stops = edges[:-1] // output_count, -(-edges[1:] // output_count)
        x = _resample_dim(x, dim, _compute_window_taps(starts, stops, stops - starts))
    return x


def _compute_output_axes(
    x: Tensor, sizes: Sizes | None, scales: Scales
) -> list[tuple[int, int, float]]:
    """Return each resampled dimension, its output size, and the output spacing in input units."""
    input_sizes = x.shape[2:]
    if scales:
        output_axes = [
            (math.floor(n * scale), 1 / scale) for n, scale in zip(input_sizes, scales, strict=True)
        ]
    else:
        output_axes = [(size, n / size) for n, size in zip(input_sizes, sizes or (), strict=True)]
    return [(dim, *axis) for dim, axis in enumerate(output_axes, -len(input_sizes))]


def interpolate_nearest(offset: float, x: Tensor, sizes: Sizes | None, scales: Scales) -> Tensor:
    """Resample `x` (batch, channels, ...) to `sizes`, or by `scales`, with the nearest neighbor.

    `offset` is 0 for torch's mode "nearest", and 1/2 for "nearest-exact".
    """
    channels_last = not x.is_contiguous() and x.movedim(1, -1).is_contiguous()
    axes = _compute_output_axes(x, sizes, scales)
    x = x.movedim(1, -1) if channels_last else x
    for dim, size, distance in reversed(axes):
        dim -= channels_last
        source_coordinates = (np.arange(size, dtype=np.float32) + offset) * np.float32(distance)
        positions = torch.from_numpy(source_coordinates.astype(np.int64).clip(max=x.shape[dim] - 1))
        x = x.index_select(dim, positions.to(x.device))
    return x.movedim(-1, 1) if channels_last else x


def compute_linear_taps(source_coordinates: np.ndarray) -> Taps:
    """Return the two linear interpolation taps for each of `source_coordinates` (outputs,)."""
    left = np.floor(source_coordinates.clip(0))
    fraction = source_coordinates.clip(0) - left
    return np.stack([left, left + 1]), np.stack([1 - fraction, fraction])


def compute_cubic_taps(source_coordinates: np.ndarray) -> Taps:
    """Return the four taps of Keys' cubic, with torch's a = -3/4, for `source_coordinates`."""
    positions = np.floor(source_coordinates) + np.arange(-1, 3)[:, None]
    d = np.abs(source_coordinates - positions)
    near, far = (1.25 * d - 2.25) * d * d + 1, ((3.75 - 0.75 * d) * d - 6) * d + 3
    return positions, np.where(d <= 1, near, far)


def interpolate(
    compute_taps: Callable[[np.ndarray], Taps],
    x: Tensor,
    sizes: Sizes | None,
    align_corners: bool,
    scales: Scales,
) -> Tensor:
    """`torch.nn.functional.interpolate` in the linear and cubic modes.

    Args:
        compute_taps: `compute_linear_taps` or `compute_cubic_taps`.
        x: The input (batch, channels, ...).
        sizes: The spatial output sizes, if `scales` is None.
        align_corners: Whether the first and last samples of input and output coincide.
        scales: The scale factor of each spatial dimension, or None.
    """
    for dim, size, distance in _compute_output_axes(x, sizes, scales):
        if align_corners:
            source_coordinates = np.arange(size) * ((x.shape[dim] - 1) / max(size - 1, 1))
        else:
            source_coordinates = (np.arange(size) + 0.5) * distance - 0.5
        x = _resample_dim(x, dim, compute_taps(source_coordinates))
    return x
