"""Convolutions of any rank. Each patch is quantized separately, as a row of a matrix product.

An output therefore depends only on its patch, and tiling an image changes no bit of the result. The
computation is channels-last, and a result has the memory layout of its input.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from bitfold.coding.exact.products import QuantizedMatrix, get_prepared_weight
from bitfold.coding.exact.tensors import as_array, has_kernels
from bitfold.coding.kernels.rounding import Patches

type Sizes = Sequence[int]


def broadcast_to_rank(values: Sizes, rank: int) -> tuple[int, ...]:
    """Return `values` as a tuple of length `rank`, repeating a single value."""
    return tuple(values) * (rank // len(values))


def _restore_layout(x: Tensor, result: Tensor) -> Tensor:
    """Move the channels of `result` to dimension 1, with the dtype and memory layout of `x`."""
    result = result.to(x.dtype)
    if not x.is_contiguous() and x.movedim(1, -1).is_contiguous():
        return result.contiguous().movedim(-1, 1)
    return result.movedim(-1, 1).contiguous()


def _iterate_tap_slices(
    kernel: Sizes, stride: Sizes, dilation: Sizes, counts: Sizes
) -> Iterator[tuple]:
    """Yield, for each tap of `kernel` in raster order, the slices of the padded input it reads."""
    for tap in itertools.product(*map(range, kernel)):
        axis_parameters = zip(tap, stride, dilation, counts, strict=True)
        yield (
            slice(None),
            *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, s, d, n in axis_parameters),
        )


@lru_cache(maxsize=64)
def _compute_grid_offsets(counts: tuple[int, ...], strides: tuple[int, ...]) -> np.ndarray:
    """Return the flat offsets of a strided grid, in raster order."""
    offsets = np.zeros(1, np.int64)
    for count, stride in zip(counts, strides, strict=True):
        offsets = (offsets[:, None] + np.arange(count) * stride).reshape(-1)
    return offsets


def _multiply_patches(
    x: Tensor,
    matrix: QuantizedMatrix,
    bias: Tensor | None,
    geometry: tuple[Sizes, Sizes, Sizes, Sizes],
) -> Tensor:
    """Return the product of `matrix` with every patch of the padded, channels-last `x`."""
    kernel, stride, dilation, counts = geometry
    if not has_kernels(x):
        return matrix.multiply_rows(
            torch.cat([x[tap] for tap in _iterate_tap_slices(*geometry)], -1), bias
        )
    item_stride, *pitch = (math.prod(x.shape[dim + 1 :]) for dim in range(x.dim() - 1))
    starts = _compute_grid_offsets(
        (len(x), *counts), (item_stride, *(p * s for p, s in zip(pitch, stride, strict=True)))
    )
    outer_rank = len(kernel) - (dilation[-1] == 1)  # Without dilation, a patch row is one run.
    tap_strides = tuple(p * d for p, d in zip(pitch, dilation, strict=True))
    offsets = _compute_grid_offsets(tuple(kernel[:outer_rank]), tap_strides[:outer_rank])
    patches = Patches(as_array(x).reshape(-1), starts, offsets, matrix.depth // len(offsets))
    return matrix.multiply_patches(patches, bias).unflatten(0, (len(x), *counts))


def _validate_channels(x: Tensor, expected: int) -> None:
    if x.shape[1] != expected:
        raise RuntimeError(
            f"convolution input has shape {tuple(x.shape)}; expected {expected} channels"
        )


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = (1,),
    padding: Sizes | str = (0,),
    dilation: Sizes = (1,),
    groups: int = 1,
) -> Tensor:
    """`conv1d`, `conv2d` and `conv3d` of `torch.nn.functional`, with the same arguments.

    Raises:
        RuntimeError: If the shape of `x` is incompatible with `weight`.
    """
    if x.dim() < weight.dim():
        return convolve(x[None], weight, bias, stride, padding, dilation, groups)[0]
    _validate_channels(x, weight.shape[1] * groups)
    kernel, rank = weight.shape[2:], weight.dim() - 2
    stride, dilation = broadcast_to_rank(stride, rank), broadcast_to_rank(dilation, rank)
    extents = [d * (k - 1) for k, d in zip(kernel, dilation, strict=True)]
    if isinstance(padding, str):
        pad_widths = [(r // 2, r - r // 2) if padding == "same" else (0, 0) for r in extents]
    else:
        pad_widths = [(p, p) for p in broadcast_to_rank(padding, rank)]
    padded = x.float().movedim(1, -1)
    if any(map(any, pad_widths)):
        padded = pad(padded, (0, 0, *itertools.chain(*reversed(pad_widths))))
    axis_parameters = zip(padded.shape[1:-1], extents, stride, strict=True)
    counts = [(size - 1 - r) // s + 1 for size, r, s in axis_parameters]
    if min(counts) < 1 or min(*stride, *dilation) < 1:
        raise RuntimeError(f"a kernel of {tuple(kernel)} does not fit shape {tuple(x.shape)}")
    geometry = kernel, stride, dilation, counts

    if groups > 1 and weight.shape[1] == 1:  # Depthwise: a few float products, added in order.
        padded = padded.repeat_interleave(len(weight) // groups, -1)
        result = padded.new_zeros(()) if bias is None else bias.float()
        for tap, factors in zip(_iterate_tap_slices(*geometry), weight.flatten(1).mT, strict=True):
            result = result + padded[tap] * factors.float()
        return _restore_layout(x, result)

    matrices = get_prepared_weight(
        weight,
        ("convolve", groups),
        lambda: [QuantizedMatrix(part) for part in weight.movedim(1, -1).flatten(1).chunk(groups)],
    )
    biases = [None] * groups if bias is None else bias.chunk(groups)
    group_operands = zip(padded.chunk(groups, -1), matrices, biases, strict=True)
    results = [_multiply_patches(*operands, geometry) for operands in group_operands]
    return _restore_layout(x, torch.cat(results, -1) if groups > 1 else results[0])


def convolve_transposed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = (1,),
    padding: Sizes = (0,),
    output_padding: Sizes = (0,),
    groups: int = 1,
    dilation: Sizes = (1,),
) -> Tensor:
    """`conv_transpose1d` to `conv_transpose3d` of `torch.nn.functional`, with the same arguments.

    Each input position produces a patch, and the patches are accumulated in tap order.

    Raises:
        RuntimeError: If the channel count of `x` does not match `weight`.
    """
    settings = stride, padding, output_padding, groups, dilation
    if x.dim() < weight.dim():
        return convolve_transposed(x[None], weight, bias, *settings)[0]
    _validate_channels(x, len(weight))
    kernel, counts, rank = weight.shape[2:], x.shape[2:], weight.dim() - 2
    stride, padding, output_pad_widths, dilation = (
        broadcast_to_rank(values, rank) for values in (stride, padding, output_padding, dilation)
    )
    matrices = get_prepared_weight(
        weight,
        ("convolve_transposed", groups),
        lambda: [
            QuantizedMatrix(part.movedim(1, -1).flatten(1).mT) for part in weight.chunk(groups)
        ],
    )
    group_operands = zip(matrices, x.float().movedim(1, -1).chunk(groups, -1), strict=True)
    parts = [
        matrix.multiply_rows(part).unflatten(-1, (-1, weight.shape[1]))
        for matrix, part in group_operands
    ]
    patches = torch.cat(parts, -1) if groups > 1 else parts[0]  # (batch, *counts, taps, channels)

    axis_parameters = zip(counts, stride, dilation, kernel, output_pad_widths, strict=True)
    sizes = [(n - 1) * s + d * (k - 1) + 1 + e for n, s, d, k, e in axis_parameters]
    result = patches.new_zeros(len(x), *sizes, patches.shape[-1])
    if bias is not None:
        result += bias.float()
    for index, tap in enumerate(_iterate_tap_slices(kernel, stride, dilation, counts)):
        result[tap].add_(patches[..., index, :])
    crop_slices = (slice(p, size - p) for p, size in zip(padding, sizes, strict=True))
    return _restore_layout(x, result[(slice(None), *crop_slices)])
