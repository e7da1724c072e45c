"""The tables of exact operations, keyed by dispatcher name. All other operations are rejected."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bitfold.coding.exact import (
    arithmetic,
    attention,
    convolutions,
    normalisation,
    products,
    recurrent,
    resampling,
    sums,
)
from bitfold.coding.exact.tensors import apply_elementwise
from bitfold.coding.kernels import elementary
from bitfold.errors import ModelError

aten = torch.ops.aten

_VIEWS = """
    alias as_strided atleast_1d atleast_2d atleast_3d broadcast_tensors broadcast_to chunk
    contiguous detach diagonal expand expand_as flatten imag lift_fresh meshgrid moveaxis movedim mT
    narrow numpy_T permute ravel real reshape reshape_as resolve_conj resolve_neg select set slice
    split split_with_sizes squeeze swapaxes swapdims t tensor_split transpose unbind unflatten
    unfold unsafe_chunk unsqueeze view_as view_as_complex view_as_real
"""
_COPIES = """
    _to_copy cat channel_shuffle clone complex concat concatenate constant_pad_nd copy diag
    diag_embed embedding flip gather hstack im2col index index_copy index_fill index_select
    masked_fill masked_scatter masked_select one_hot pad pixel_shuffle pixel_unshuffle repeat
    repeat_interleave roll rot90 stack take take_along_dim tile to tril triu type_as vstack where
"""
_CONSTANTS = """
    eye fill full full_like new_full new_ones new_zeros ones ones_like scalar_tensor tril_indices
    triu_indices zero zeros zeros_like
"""
_COMPARISONS = """
    adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d all amax amin aminmax any argmax
    argmin bucketize clamp clamp_max clamp_min clip count_nonzero eq equal ge gt hardtanh
    is_nonzero isfinite isin isinf isnan isneginf isposinf le lt max max_pool1d max_pool2d
    max_pool3d maximum min minimum nan_to_num ne nonzero nonzero_numpy relu relu6 result_type
    searchsorted sign threshold
"""
_LOGIC = """
    __and__ __iand__ __ilshift__ __ior__ __irshift__ __ixor__ __lshift__ __or__ __rshift__ __xor__
    bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor
    logical_and logical_not logical_or logical_xor
"""
_SINGLE_ROUNDING = "abs ceil diff floor frac leaky_relu neg outer prelu square trunc"

# torch's kernels for these only move, compare or round once, so they are already exact.
DATA_MOVEMENT = frozenset(f"{_VIEWS} {_COPIES} {_CONSTANTS}".split())
NATIVE = DATA_MOVEMENT | frozenset(f"{_COMPARISONS} {_LOGIC} {_SINGLE_ROUNDING}".split())

# Exact on integers. On floats, the order of accumulation depends on threads or instruction set.
INTEGER_ONLY = frozenset({"bincount", "cumprod", "index_add", "prod", "scatter_add"})

_FUNCTIONS = "cos erf erfc exp expm1 log log1p log2 rsqrt sigmoid silu sin sqrt tanh"


def _dropout(x: Tensor, probability: float, training: bool) -> Tensor:
    if training and probability:
        raise ModelError("dropout is random while it is in training mode")
    return x


def _item(x: Tensor) -> Any:
    if x.is_floating_point():
        raise ModelError("item() or float() takes a float out of torch, where it is not exact")
    return x.item()


def _index_put(x: Tensor, indices: Any, values: Tensor, accumulate: bool = False) -> Tensor:
    if accumulate and x.is_floating_point():
        raise ModelError("index_put with accumulate=True is not an exact operation on floats")
    return aten.index_put_(x, indices, values, accumulate)


def _scatter(x: Tensor, dim: int, index: Tensor, source: Any, *, reduce: Any = None) -> Tensor:
    if reduce:
        raise ModelError("scatter with reduce= is not an exact operation")
    return x.scatter_(dim, index, source)


def _sort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: Any = True) -> Any:
    """Always sort stably, so that ties have the same order on every device."""
    return torch.sort(x, stable=True, dim=dim, descending=descending)


def _top_k(x: Tensor, k: int, dim: int = -1, largest: bool = True, _sorted: bool = True) -> Any:
    return tuple(output.narrow(dim, 0, k) for output in _sort(x, dim, largest))


def _view(x: Tensor, shape: Any) -> Tensor:
    """Reshape if needed, since an exact operation's result may have other strides than torch's."""
    return x.view(shape) if isinstance(shape, torch.dtype) else x.reshape(shape)


def _wrap_zero_fill(allocate: Any) -> Callable[..., Tensor]:
    """Wrap `allocate` to return zeros, since uninitialized memory differs between runs."""
    return lambda *args, **kwargs: allocate(*args, **kwargs).zero_()


def _build_spatial_operations(rank: int, linear_mode: str) -> dict[str, Callable[..., Any]]:
    return {
        f"conv{rank}d": convolutions.convolve,
        f"conv_transpose{rank}d": convolutions.convolve_transposed,
        f"avg_pool{rank}d": partial(resampling.average_pool, rank),
        f"adaptive_avg_pool{rank}d": resampling.adaptive_average_pool,
        f"upsample_nearest{rank}d": partial(resampling.interpolate_nearest, 0),
        f"_upsample_nearest_exact{rank}d": partial(resampling.interpolate_nearest, 0.5),
        f"upsample_{linear_mode}{rank}d": partial(
            resampling.interpolate, resampling.compute_linear_taps
        ),
    }


REPLACED: dict[str, Callable[..., Any]] = {
    # Arithmetic.
    "add": arithmetic.add,
    "sub": arithmetic.subtract,
    "rsub": lambda a, b, alpha=1: arithmetic.subtract(b, a, alpha),
    "mul": arithmetic.multiply,
    "polar": arithmetic.polar,
    "div": arithmetic.div,
    "floor_divide": partial(arithmetic.div, rounding_mode="floor"),
    "reciprocal": partial(arithmetic.div, 1),
    "remainder": partial(arithmetic.remainder, "floor"),
    "fmod": partial(arithmetic.remainder, "trunc"),
    "round": arithmetic.round_decimals,
    "pow": arithmetic.power,
    "lerp": lambda start, end, weight: start + (end - start) * weight,
    "addcmul": lambda x, a, b, value=1: arithmetic.add(x, a * b, value),
    "addcdiv": lambda x, a, b, value=1: arithmetic.add(x, arithmetic.div(a, b), value),
    "arange": arithmetic.arange,
    "linspace": arithmetic.linspace,
    # Functions and activations.
    **{name: partial(apply_elementwise, getattr(elementary, name)) for name in _FUNCTIONS.split()},
    "special_ndtr": partial(apply_elementwise, elementary.ndtr),
    "log10": lambda x: apply_elementwise(elementary.log, x) * 0.4342944819032518,
    "exp2": partial(arithmetic.power, 2.0),
    "softplus": arithmetic.softplus,
    "log_sigmoid": lambda x: -apply_elementwise(elementary.softplus, -x),
    "logaddexp": arithmetic.log_add_exp,
    "logit": arithmetic.logit,
    "gelu": arithmetic.gelu,
    "elu": arithmetic.elu,
    "celu": lambda x, alpha=1: arithmetic.elu(x, alpha, 1, 1 / alpha),
    "selu": lambda x: arithmetic.elu(x, 1.6732632423543772, 1.0507009873554805),
    "mish": lambda x: (
        x * apply_elementwise(elementary.tanh, apply_elementwise(elementary.softplus, x))
    ),
    "glu": arithmetic.glu,
    "hardsigmoid": arithmetic.hard_sigmoid,
    "hardswish": lambda x: x * arithmetic.hard_sigmoid(x),
    # Reductions and normalization.
    "sum": sums.reduce_sum,
    "mean": sums.mean,
    "cumsum": sums.cumsum,
    "var": normalisation.variance,
    "std": lambda *args, **kwargs: apply_elementwise(
        elementary.sqrt, normalisation.variance(*args, **kwargs)
    ),
    "linalg_vector_norm": normalisation.vector_norm,
    "softmax": normalisation.softmax,
    "log_softmax": normalisation.log_softmax,
    "logsumexp": normalisation.log_sum_exp,
    "layer_norm": normalisation.layer_norm,
    "rms_norm": normalisation.rms_norm,
    "group_norm": normalisation.group_norm,
    "batch_norm": normalisation.batch_norm,
    "instance_norm": partial(normalisation.batch_norm, per_instance=True),
    "_weight_norm": normalisation.weight_norm,
    # Products.
    "linear": products.linear,
    **dict.fromkeys(("matmul", "mm", "bmm", "mv", "dot"), products.matmul),
    **dict.fromkeys(("addmm", "baddbmm"), products.add_product),
    "einsum": products.einsum,
    "scaled_dot_product_attention": attention.scaled_dot_product_attention,
    **{
        name + suffix: partial(run, recurrent.UPDATES[name])
        for name in recurrent.UPDATES
        for suffix, run in (("", recurrent.run_layers), ("_cell", recurrent.run_cell))
    },
    # Convolutions and resampling.
    **_build_spatial_operations(1, "linear"),
    **_build_spatial_operations(2, "bilinear"),
    **_build_spatial_operations(3, "trilinear"),
    "upsample_bicubic2d": partial(resampling.interpolate, resampling.compute_cubic_taps),
    # Exact under a condition, or with deterministic ties and zero-filled allocations.
    **dict.fromkeys(("dropout", "feature_dropout", "alpha_dropout"), _dropout),
    "item": _item,
    "view": _view,
    "index_put_": _index_put,
    "index_put": lambda x, *args: _index_put(x.clone(), *args),
    "scatter_": _scatter,
    "scatter": lambda x, *args, **kwargs: _scatter(x.clone(), *args, **kwargs),
    "sort": _sort,
    "argsort": lambda *args, **kwargs: _sort(*args, **kwargs)[1],
    "topk": _top_k,
    **{name: _wrap_zero_fill(getattr(aten, name)) for name in ("empty", "empty_like", "new_empty")},
}


def _binary_cross_entropy(
    logits: Tensor, target: Tensor, weight: Any = None, pos_weight: Any = None, reduction: int = 1
) -> Tensor:
    if weight is not None or pos_weight is not None or reduction:
        raise ModelError(
            "binary_cross_entropy_with_logits is exact only with reduction='none' and no weights"
        )
    zero_cost, one_cost = (apply_elementwise(elementary.softplus, x) for x in (logits, -logits))
    return (1 - target) * zero_cost + target * one_cost


# Exact in the form that torch.distributions calls them.
DISTRIBUTION_OPERATIONS = {"binary_cross_entropy_with_logits": _binary_cross_entropy}

# Alternative names of the same operations.
ALIASES = {
    "_has_compatible_shallow_copy_type": "equal",  # `weight.data = ...` calls it to compare types.
    "_is_all_true": "all",  # How torch.distributions validates arguments.
    "_local_scalar_dense": "item",
    "divide": "div",
    "multiply": "mul",
    "special_erf": "erf",
    "special_erfc": "erfc",
    "special_expit": "sigmoid",
    "subtract": "sub",
    "true_divide": "div",
    "vdot": "dot",
}
