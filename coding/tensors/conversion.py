"""Validates a distribution of bitfold's or torch's, and converts it to a CDF with exact bits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bitfold.coding.exact.tensors import apply_elementwise
from bitfold.coding.kernels.elementary import exp
from bitfold.coding.tensors import cdfs
from bitfold.coding.tensors.cdfs import MAX_SYMBOL, MIN_SYMBOL, WEIGHT_TOTAL, Cdf, build_knots
from bitfold.errors import InputError
from bitfold.models import distributions
from bitfold.models.torch_private import get_given_parameter

MAX_ALPHABET_SIZE = 1 << 24
_FAMILIES = {
    distributions.Normal: "normal",
    distributions.Logistic: "logistic",
    distributions.Laplace: "laplace",
    torch.distributions.Normal: "normal",
    torch.distributions.Laplace: "laplace",
}
_CPU_CHUNK_SIZE, _DEVICE_CHUNK_SIZE = 1 << 18, 1 << 24  # Weights that are converted at once.


@dataclass(frozen=True)
class EntropyModel:
    """A validated distribution.

    Attributes:
        cdf: Has one row for each element of `shape`, in C order.
        shape: The batch shape.
        symbol_range: The lowest and the highest symbol.
    """

    cdf: Cdf
    shape: tuple[int, ...]
    symbol_range: tuple[int, int] = MIN_SYMBOL, MAX_SYMBOL

    @property
    def device(self) -> torch.device:
        """The device of the parameters."""
        device: torch.device = self.cdf[-1].device
        return device


def convert_distribution(distribution: Any) -> EntropyModel:
    """Return the entropy model of `distribution`.

    Raises:
        InputError: The type is not supported, a parameter is out of range, or the parameters'
            shapes or devices do not match.
    """
    match distribution:
        case _ if isinstance(distribution, tuple(_FAMILIES)):
            family, means, scales = _read_components(distribution, "distribution")
            shape, fields = _flatten_batch({"means": means, "scales": scales}, 0)
            knots = build_knots(family, fields[0].device)
            return EntropyModel(cdfs.LocationScaleCdf(knots, *fields), shape)
        case distributions.Mixture():
            cumulative = _accumulate(distribution.logits, "distribution", "logits")
            return _convert_mixture(cumulative, distribution.components, "distribution.components")
        case torch.distributions.MixtureSameFamily():
            name, weights = get_given_parameter(distribution.mixture_distribution)
            cumulative = _accumulate(weights, "distribution.mixture_distribution", name)
            components = distribution.component_distribution
            return _convert_mixture(cumulative, components, "distribution.component_distribution")
        case distributions.LogisticMixture():
            return _convert_logistic_mixture(distribution)
        case distributions.Categorical():
            return _convert_categorical("logits", distribution.logits)
        case torch.distributions.Categorical():
            return _convert_categorical(*get_given_parameter(distribution))
        case distributions.Bernoulli():
            return _convert_bernoulli("logits", distribution.logits)
        case torch.distributions.Bernoulli():
            return _convert_bernoulli(*get_given_parameter(distribution))
        case torch.distributions.Independent():
            return convert_distribution(distribution.base_dist)
    raise InputError(
        f"distribution is a {type(distribution).__name__}; expected one of "
        "bitfold.models.distributions, or torch's Categorical, Bernoulli, Normal, Laplace or "
        "MixtureSameFamily"
    )


def _read_parameter(
    value: Any, name: str, minimum: float, maximum: float, expectation: str
) -> Tensor:
    """Return `value` as float32 or float64, if it is a tensor within the closed range."""
    if not isinstance(value, Tensor) or value.is_complex() or value.is_meta or value.is_sparse:
        actual = value.type() if isinstance(value, Tensor) else type(value).__name__
        raise InputError(f"{name} is a {actual}; expected a dense tensor of real numbers")
    value = value.detach() if value.requires_grad else value
    value = value if value.dtype in (torch.float32, torch.float64) else value.float()
    for extreme in map(float, value.aminmax() if value.numel() else ()):
        if not minimum <= extreme <= maximum:
            raise InputError(f"{name} contains {extreme:g}; expected {expectation}")
    return value


def _read_finite(value: Any, name: str) -> Tensor:
    largest = torch.finfo(torch.float64).max
    return _read_parameter(value, name, -largest, largest, "finite values")


def _read_components(distribution: Any, name: str) -> tuple[str, Tensor, Tensor]:
    """Return the family, the means and the float32 scales."""
    family = next((_FAMILIES[cls] for cls in type(distribution).__mro__ if cls in _FAMILIES), None)
    if family is None:
        actual = type(distribution).__name__
        raise InputError(f"{name} is a {actual}; expected a Normal, Logistic or Laplace")
    if isinstance(distribution, torch.distributions.Distribution):
        limits = math.ulp(0), torch.finfo(torch.float64).max
        scales = _read_parameter(distribution.scale, f"{name}.scale", *limits, "finite values > 0")  # type: ignore[attr-defined]
        return family, _read_finite(distribution.loc, f"{name}.loc"), scales.float()  # type: ignore[attr-defined]
    means = _read_finite(distribution.mean, f"{name}.mean")
    return family, means, _read_log_scales(distribution.log_scale, f"{name}.log_scale")


def _read_log_scales(value: Any, name: str) -> Tensor:
    return apply_elementwise(exp, _read_finite(value, name).float())


def _accumulate(value: Any, owner: str, parameter: str) -> Tensor:
    """Return int32 (..., K + 1), the cumulative weights of "logits" or "probs" (..., K)."""
    name, largest, is_logits = (
        f"{owner}.{parameter}",
        torch.finfo(torch.float32).max,
        parameter == "logits",
    )
    if is_logits:
        value = _read_parameter(value, name, -math.inf, largest, "finite values or -inf")
    else:
        value = _read_parameter(value, name, 0, largest, "finite values >= 0")
    if not value.dim() or not 1 <= value.shape[-1] <= MAX_ALPHABET_SIZE:
        raise InputError(
            f"{name} has shape {tuple(value.shape)}; expected a last dimension from 1 to "
            f"{MAX_ALPHABET_SIZE:,}"
        )
    rows = value.float().reshape(-1, value.shape[-1])
    peaks = rows.amax(1, keepdim=True)
    if (peaks == (-math.inf if is_logits else 0)).any():
        raise InputError(f"{name} has a row with zero total probability; expected a positive total")
    cumulative = rows.new_zeros(len(rows), rows.shape[1] + 1, dtype=torch.int32)
    row_count = max(1, (_CPU_CHUNK_SIZE if rows.is_cpu else _DEVICE_CHUNK_SIZE) // rows.shape[1])
    for start in range(0, len(rows), row_count):
        chunk = slice(start, start + row_count)
        ratios = (
            apply_elementwise(exp, rows[chunk] - peaks[chunk])
            if is_logits
            else rows[chunk] / peaks[chunk]
        )
        sums = (ratios * 2.0**36).long().cumsum(1).double()  # At most 2^60.
        cumulative[chunk, 1:] = (sums / sums[:, -1:]).mul_(WEIGHT_TOTAL)
    return cumulative.view(*value.shape[:-1], rows.shape[1] + 1)


def _broadcast_shapes(parameters: dict[str, Tensor], shapes: Sequence[Any]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        actual = " and ".join(
            f"{name} {tuple(x)}" for name, x in zip(parameters, shapes, strict=True)
        )
        raise InputError(f"distribution has {actual}; expected shapes that broadcast") from None


def _flatten_batch(
    parameters: dict[str, Tensor], event_rank: int
) -> tuple[tuple[int, ...], list[Tensor]]:
    """Broadcast all but the last `event_rank` dimensions, and join them into contiguous rows."""
    tensors = parameters.values()
    if not event_rank and len({(x.shape, x.device) for x in tensors}) == 1:  # The usual case.
        return tuple(next(iter(tensors)).shape), [x.contiguous().view(-1) for x in tensors]
    # As in torch, a CPU scalar goes with any device.
    devices = {x.device for x in tensors if x.dim() or not x.is_cpu} or {torch.device("cpu")}
    if len(devices) > 1:
        actual = " and ".join(f"{name} on {x.device}" for name, x in parameters.items())
        raise InputError(f"distribution has {actual}; expected one device")
    (device,) = devices
    shape = _broadcast_shapes(parameters, [x.shape[: x.dim() - event_rank] for x in tensors])
    fields = []
    for x in tensors:
        event_shape = tuple(x.shape[x.dim() - event_rank :])
        expanded = x.to(device).expand(shape + event_shape)
        fields.append(expanded.contiguous().view(math.prod(shape), *event_shape))
    return shape, fields


def _flatten_mixture(
    means: Tensor, scales: Tensor, cumulative: Tensor, component_count: int
) -> tuple[tuple[int, ...], list[Tensor]]:
    parameters = {"means": means, "scales": scales}
    for name, x in parameters.items():
        if component_count < 1 or x.shape[-1:] not in ((), (1,), (component_count,)):
            raise InputError(
                f"distribution has {name} of shape {tuple(x.shape)} and weights for "
                f"{max(component_count, 0)} components; expected the same positive number"
            )
        x = x if x.dim() else x.to(cumulative.device)
        parameters[name] = x.expand(*x.shape[:-1], component_count)
    return _flatten_batch(parameters | {"weights": cumulative}, 1)


def _convert_mixture(cumulative: Tensor, components: Any, name: str) -> EntropyModel:
    family, means, scales = _read_components(components, name)
    shape, fields = _flatten_mixture(means, scales, cumulative, cumulative.shape[-1] - 1)
    return EntropyModel(cdfs.MixtureCdf(build_knots(family, cumulative.device), *fields), shape)


def _convert_logistic_mixture(distribution: distributions.LogisticMixture) -> EntropyModel:
    alphabet_size = distribution.alphabet_size
    if not isinstance(alphabet_size, int) or not 3 <= alphabet_size <= MAX_ALPHABET_SIZE:
        raise InputError(
            f"distribution.alphabet_size is {alphabet_size!r}; expected an integer from 3 to "
            f"{MAX_ALPHABET_SIZE:,}"
        )
    weights = _accumulate(distribution.logits, "distribution", "logits")
    means = _read_finite(distribution.means, "distribution.means")
    scales = _read_log_scales(distribution.log_scales, "distribution.log_scales")
    shape, (means, scales, weights) = _flatten_mixture(
        means, scales, weights, weights.shape[-1] - 3
    )
    top_levels = weights.new_full((len(weights),), alphabet_size - 1, dtype=torch.int64)
    cdf = cdfs.PixelCdf(build_knots("logistic", weights.device), means, scales, weights, top_levels)
    return EntropyModel(cdf, shape, (0, alphabet_size - 1))


def _convert_categorical(parameter: str, value: Any) -> EntropyModel:
    cumulative = _accumulate(value, "distribution", parameter)
    cdf = cdfs.CategoricalCdf(cumulative.view(-1, cumulative.shape[-1]))
    return EntropyModel(cdf, tuple(cumulative.shape[:-1]), (0, cumulative.shape[-1] - 2))


def _convert_bernoulli(parameter: str, value: Any) -> EntropyModel:
    name = f"distribution.{parameter}"
    if parameter == "probs":
        value = _read_parameter(value, name, 0, 1, "values from 0 to 1").float()
        return _convert_categorical(parameter, torch.stack([1 - value, value], -1))
    value = _read_parameter(value, name, -math.inf, math.inf, "no NaN").float()
    return _convert_categorical(parameter, torch.stack([-value, value], -1).clamp(max=0))
