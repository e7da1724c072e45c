"""Sums that are independent of the order of addition, because they accumulate in fixed point.

The largest magnitude in a row sets its scale. A function that names a torch function takes the same
arguments.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from bitfold.coding.exact.tensors import as_rows, has_kernels
from bitfold.coding.kernels.primitives import divide
from bitfold.coding.kernels.row_reductions import MAX_TERMS, compute_fixed_point_scale, sum_rows
from bitfold.errors import ModelError

type Dims = int | Sequence[int] | None


def _as_integers(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the finite values as integers, each row's float64 scale, and the non-finite values."""
    if x.shape[-1] > MAX_TERMS:
        raise ModelError(f"an exact sum takes at most {MAX_TERMS:,} terms, not {x.shape[-1]:,}")
    finite = torch.where(x.isfinite(), x, 0)
    scale = compute_fixed_point_scale(finite.abs().amax(-1, keepdim=True).float())
    return (finite * scale).long(), scale.double(), x - finite


def has_row_kernels(x: Tensor) -> bool:
    """Return whether the kernels of `kernels.row_reductions` support the rows of `x`."""
    return has_kernels(x) and x.dtype == torch.float32 and 0 < x.shape[-1] <= MAX_TERMS


def sum_last_dim(x: Tensor) -> Tensor:
    """Return the sums (..., 1) of the float tensor `x` (..., K).

    Raises:
        ModelError: If K exceeds `MAX_TERMS`.
    """
    shape = (*x.shape[:-1], 1)
    if x.numel() == 0:
        return x.new_zeros(shape)
    if has_row_kernels(x):
        return torch.from_numpy(sum_rows(as_rows(x))).view(shape)
    integers, scale, nonfinite = _as_integers(x)
    finite = (integers.sum(-1, keepdim=True).double() / scale).to(x.dtype)
    return finite + nonfinite.sum(-1, keepdim=True)


def cumsum(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    """`torch.cumsum`. The result is non-decreasing if the terms are non-negative."""
    x = x if dtype is None else x.to(dtype)
    if not x.is_floating_point() or x.numel() < 2:
        return x.cumsum(dim, dtype=dtype)
    integers, scale, nonfinite = _as_integers(x.movedim(dim, -1))
    totals = (integers.cumsum(-1).double() / scale).to(x.dtype) + nonfinite.cumsum(-1)
    return totals.movedim(-1, dim).contiguous()


def resolve_dims(x: Tensor, dim: Dims) -> list[int]:
    """Return the dimensions of `x` that a reduction over `dim` covers, in ascending order."""
    if isinstance(dim, int):
        dim = [dim]
    return sorted(axis % x.dim() for axis in dim) if dim and x.dim() else list(range(x.dim()))


def count_reduced_elements(x: Tensor, dim: Dims) -> int:
    """Return the number of elements of `x` per output element of a reduction over `dim`."""
    return math.prod(x.shape[axis] for axis in resolve_dims(x, dim))


def reduce_sum(
    x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    """`torch.sum`."""
    x = x if dtype is None else x.to(dtype)
    dims = resolve_dims(x, dim)
    if not x.is_floating_point():
        return x.sum(dims, keepdim, dtype=dtype)
    if dims == [x.dim() - 1] and keepdim:
        return sum_last_dim(x)
    other_dims = [axis for axis in range(x.dim()) if axis not in dims]
    output_shape = [x.shape[axis] for axis in other_dims]
    sums = sum_last_dim(
        x.permute(other_dims + dims).reshape(*output_shape, count_reduced_elements(x, dims))
    )
    keepdim_shape = [1 if axis in dims else size for axis, size in enumerate(x.shape)]
    return sums.reshape(keepdim_shape if keepdim else output_shape)


def mean(
    x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    """`torch.mean`."""
    return divide(reduce_sum(x, dim, keepdim, dtype=dtype), count_reduced_elements(x, dim))
