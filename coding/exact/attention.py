"""`scaled_dot_product_attention`, in the order of operations that `kernels.attention` describes."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from bitfold.coding.exact import sums
from bitfold.coding.exact.tensors import as_array, has_kernels
from bitfold.coding.kernels import elementary
from bitfold.coding.kernels.attention import KEY_BLOCK_SIZE, attend_heads
from bitfold.coding.kernels.parallel import parallel_for
from bitfold.coding.kernels.simd import VECTOR_WIDTH
from bitfold.errors import ModelError


def _get_flat_view(x: Tensor) -> tuple[np.ndarray, int]:
    """Return the flat memory of `x` (heads, positions, D) and its head stride in elements.

    A slice of a KV cache is not copied.
    """
    if not x[0].is_contiguous():
        x = x.contiguous()
    span = (len(x) - 1) * x.stride(0) + x[0].numel()
    return x.as_strided((span,), (1,)).numpy(force=True), x.stride(0)


def _attend_with_kernel(queries: Tensor, keys: Tensor, values: Tensor, scores: Tensor) -> Tensor:
    """Attend with `queries` (heads, Q, D), `keys` and `values` (heads, S, D).

    `scores` is the additive mask (heads, Q, S).
    """
    output = np.empty((*queries.shape[:2], values.shape[2]), np.float32)
    arrays = (
        as_array(queries),
        *_get_flat_view(keys),
        *_get_flat_view(values),
        as_array(scores),
        output,
    )
    parallel_for(
        attend_heads, len(keys), scores.numel() * keys.shape[2] // 4, *arrays, keys.shape[1]
    )
    return torch.from_numpy(output)


def _attend_with_tensors(queries: Tensor, keys: Tensor, values: Tensor, scores: Tensor) -> Tensor:
    """Compute `_attend_with_kernel` with tensor operations, with a bitwise equal result."""
    pairs = zip(queries.split(VECTOR_WIDTH, -1), keys.split(VECTOR_WIDTH, -1), strict=True)
    products = (query[:, :, None] * key[:, None] for query, key in pairs)
    partial_sums = sum(products, start=next(products))
    while partial_sums.shape[-1] > 1:
        partial_sums = torch.add(*partial_sums.chunk(2, -1))
    scores = scores + partial_sums[..., 0]
    max_scores = scores.amax(-1, keepdim=True).clamp(min=torch.finfo(torch.float32).min)
    weights, key_count = elementary.exp(scores - max_scores), values.shape[1]
    block_sums = weights.new_zeros(
        *weights.shape[:2], math.ceil(key_count / KEY_BLOCK_SIZE), values.shape[2]
    )
    for offset in range(min(KEY_BLOCK_SIZE, key_count)):
        terms = (
            weights[:, :, offset::KEY_BLOCK_SIZE, None] * values[:, None, offset::KEY_BLOCK_SIZE]
        )
        block_sums[:, :, : terms.shape[2]] += terms
    output = sum(block_sums.unbind(2), start=block_sums.new_zeros(()))
    return output / sums.sum_last_dim(weights).clamp(min=1)


def _reshape_by_head(x: Tensor, head_shape: tuple[int, ...]) -> Tensor:
    """Return `x` as float32 (heads, rows, features), padded to a multiple of 16 features."""
    x = (
        x.float()
        if x.shape[-1] % VECTOR_WIDTH == 0
        else pad(x.float(), (0, -x.shape[-1] % VECTOR_WIDTH))
    )
    return x.expand(*head_shape, -1, -1).reshape(-1, *x.shape[-2:])


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, with the same arguments.

    A query whose keys are all masked produces zeros, as in torch.

    Raises:
        ModelError: If `dropout_p` is not zero.
        RuntimeError: If the shapes of `query`, `key` and `value` are incompatible.
    """
    if dropout_p:
        raise ModelError("scaled_dot_product_attention with dropout_p is random")
    query_count, key_count = query.shape[-2], key.shape[-2]
    if query.shape[-1] != key.shape[-1] or key_count != value.shape[-2] or not key.numel():
        shapes = ", ".join(str(tuple(x.shape)) for x in (query, key, value))
        raise RuntimeError(f"attention cannot take a query, key and value of shapes {shapes}")
    scaled = query.float() * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)
    if enable_gqa:  # Query heads that share a key head become rows of that head.
        scaled = scaled.unflatten(-3, (key.shape[-3], -1)).flatten(-3, -2)
    head_shape = np.broadcast_shapes(*(x.shape[:-2] for x in (scaled, key, value)))
    shape = (*head_shape[:-1], query.shape[-3]) if enable_gqa else head_shape

    scores = scaled.new_zeros(*shape, query_count, key_count)
    if is_causal:
        attn_mask = torch.ones(query_count, key_count, dtype=torch.bool, device=query.device).tril()
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        scores.masked_fill_(~attn_mask, -math.inf)
    elif attn_mask is not None:
        scores += attn_mask.float()
    implementation = _attend_with_kernel if has_kernels(query) else _attend_with_tensors
    queries, keys, values = (_reshape_by_head(x, head_shape) for x in (scaled, key, value))
    output = implementation(
        queries, keys, values, scores.view(math.prod(head_shape), -1, key_count)
    )
    return output[..., : value.shape[-1]].reshape(*shape, query_count, -1).to(query.dtype)
