"""Softmax, moments and normalization layers, built from exact sums and elementary functions.

A function that names a torch function takes the same arguments.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from bitfold.coding.exact import sums
from bitfold.coding.exact.sums import Dims
from bitfold.coding.exact.tensors import apply_elementwise, as_rows
from bitfold.coding.kernels import elementary
from bitfold.coding.kernels.primitives import divide
from bitfold.coding.kernels.row_reductions import normalize_rows
from bitfold.errors import ModelError


def softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """`torch.softmax`."""
    x = x.to(dtype or x.dtype)
    weights = apply_elementwise(elementary.exp, x - x.amax(dim, keepdim=True))
    return weights.div_(sums.reduce_sum(weights, dim, keepdim=True))


def log_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """`torch.log_softmax`."""
    x = x.to(dtype or x.dtype)
    shifted = x - x.amax(dim, keepdim=True)
    total = sums.reduce_sum(apply_elementwise(elementary.exp, shifted), dim, keepdim=True)
    return shifted.sub_(apply_elementwise(elementary.log, total))


def log_sum_exp(x: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    """`torch.logsumexp`."""
    dims = sums.resolve_dims(x, dim)
    shift = x.amax(dims, keepdim=True).nan_to_num(0, 0, 0)
    total = sums.reduce_sum(apply_elementwise(elementary.exp, x - shift), dims, keepdim=True)
    result = apply_elementwise(elementary.log, total) + shift
    return result if keepdim else result.squeeze(dims)


def variance(
    x: Tensor,
    dim: Dims | bool = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """`torch.var`, in each of its three signatures."""
    dims, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
    centered = x - sums.mean(x, dims, keepdim=True)
    degrees_of_freedom = sums.count_reduced_elements(x, dims) - (
        unbiased if correction is None else correction
    )
    return divide(sums.reduce_sum(centered * centered, dims, keepdim), degrees_of_freedom)


def vector_norm(
    x: Tensor,
    order: float | None = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`torch.linalg.vector_norm`. It raises `ModelError` unless `order` is 1, 2 or infinity."""
    x = x.to(dtype or x.dtype)
    if order in (2, None):
        return apply_elementwise(elementary.sqrt, sums.reduce_sum(x * x, dim, keepdim))
    if order == 1:
        return sums.reduce_sum(x.abs(), dim, keepdim)
    if order == torch.inf:
        return x.abs().amax(sums.resolve_dims(x, dim), keepdim)
    raise ModelError(f"vector_norm of order {order} is not an exact operation: use 1, 2 or inf")


def weight_norm(direction: Tensor, magnitude: Tensor, dim: int = 0) -> Tensor:
    """Return `direction` scaled to norm `magnitude` per index of `dim`: `torch._weight_norm`."""
    other_dims = [axis for axis in range(direction.dim()) if axis != dim]
    return direction * (magnitude / vector_norm(direction, 2, other_dims, keepdim=True))


def _apply_affine(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, trailing_dim_count: int = 0
) -> Tensor:
    """Scale and shift `x` in place, broadcasting over its last `trailing_dim_count` dimensions."""
    broadcast_index = (..., *[None] * trailing_dim_count)
    if weight is not None:
        x *= weight[broadcast_index]
    return x if bias is None else x.add_(bias[broadcast_index])


def _normalize_last_dim(rows: Tensor, eps: float, *, subtract_mean: bool) -> Tensor:
    """Scale each row to a mean square of 1, after subtracting its mean if `subtract_mean`."""
    if sums.has_row_kernels(rows):
        return torch.from_numpy(normalize_rows(as_rows(rows), eps, subtract_mean))
    if subtract_mean:
        rows = rows - divide(sums.sum_last_dim(rows), rows.shape[-1])
    mean_square = divide(sums.sum_last_dim(rows * rows), rows.shape[-1])
    return rows * apply_elementwise(elementary.rsqrt, mean_square + eps)


def rms_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """`torch.nn.functional.rms_norm`."""
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    rows = _normalize_last_dim(x.flatten(-len(shape)), eps, subtract_mean=False)
    return _apply_affine(rows.reshape(x.shape), weight, None)


def layer_norm(
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    _cudnn: bool = True,
) -> Tensor:
    """`torch.nn.functional.layer_norm`."""
    rows = _normalize_last_dim(x.flatten(-len(shape)), eps, subtract_mean=True)
    return _apply_affine(rows.reshape(x.shape), weight, bias)


def group_norm(
    x: Tensor,
    group_count: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    _cudnn: bool = True,
) -> Tensor:
    """`torch.nn.functional.group_norm`."""
    rows = _normalize_last_dim(
        x.unflatten(1, (group_count, -1)).flatten(2), eps, subtract_mean=True
    )
    return _apply_affine(rows.reshape(x.shape), weight, bias, x.dim() - 2)


def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    use_input_statistics: bool,
    _momentum: float,
    eps: float,
    _cudnn: bool,
    *,
    per_instance: bool = False,
) -> Tensor:
    """`torch.batch_norm`, or `torch.instance_norm` if `per_instance`.

    Raises:
        ModelError: If the result would depend on the statistics of the batch.
    """
    if use_input_statistics and per_instance:
        return group_norm(x, x.shape[1], weight, bias, eps)
    if use_input_statistics or running_mean is None or running_var is None:
        raise ModelError(
            "batch_norm without running statistics is not an exact operation: "
            "it makes each item depend on the rest of its batch"
        )
    broadcast_index = (..., *[None] * (x.dim() - 2))
    scale = apply_elementwise(elementary.rsqrt, running_var + eps)
    return _apply_affine(
        (x - running_mean[broadcast_index]) * scale[broadcast_index], weight, bias, x.dim() - 2
    )
