"""Quantization of the lossy model's latents to symbols, and the rate of those symbols.

Latents are in units of the quantizer step. A symbol is the integer offset k from a predicted mean.
"""

import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

LOGIT_LIMIT = 12.0
LOG_SCALE_RANGE = (-2.0, 8.0)

# The weight of a squared step of error. Theory gives 6 at high rates; low rates need more.
ERROR_NATS = 8.0


class Prediction(NamedTuple):
    """A distribution over mean + k. Given that k is not 0, it is a discretized logistic."""

    mean: Tensor
    logit: Tensor  # The log odds of k ≠ 0.
    log_scale: Tensor  # The natural log of the logistic's scale, in steps.


def compute_tail_nats(magnitudes: Tensor, log_scale: Tensor) -> Tensor:
    """Return −ln P(|k| = `magnitudes` | k ≠ 0) under a logistic with `log_scale`, elementwise."""
    width = torch.exp(-log_scale)
    lower = (magnitudes - 0.5) * width
    bin_nats = functional.softplus(lower) + functional.softplus(-lower - width)
    return bin_nats - torch.log(-torch.expm1(-width)) - functional.softplus(width / 2)


def compute_symbol_nats(symbols: Tensor, logit: Tensor, log_scale: Tensor) -> Tensor:
    """Return −ln P(k) for each of `symbols`, under the `logit` and `log_scale` of a `Prediction`.

    All tensors are 1-D and of one length. The tail term is computed only for nonzero symbols.
    """
    nonzero_indices = symbols.detach().nonzero().squeeze(1)
    nonzero_nats = (
        compute_tail_nats(symbols[nonzero_indices].abs(), log_scale[nonzero_indices])
        + math.log(2)
        - logit[nonzero_indices]
    )
    return functional.softplus(logit).index_add(0, nonzero_indices, nonzero_nats)


def choose_symbols(latents: Tensor, prediction: Prediction) -> Tensor:
    """Return the integer k, as a float, that minimizes rate plus distortion for each of `latents`.

    The objective is ERROR_NATS × (latent − mean − k)² − ln P(k) under `prediction`. The tail's cost
    and slope are approximated from the log scale, accurately near the decision boundaries.
    """
    residual = latents - prediction.mean
    slope = 0.65 * torch.exp(-1.25 * prediction.log_scale.clamp(min=-1.75))
    adjusted_residual = residual.abs() - slope * (0.5 / ERROR_NATS)
    magnitude = adjusted_residual.round().clamp(min=1)
    saved_nats = (
        magnitude * (2 * adjusted_residual - magnitude) * ERROR_NATS + slope + prediction.logit
    )
    is_nonzero = saved_nats > (0.87 * prediction.log_scale + 1.39).clamp(min=0.69)
    return magnitude * residual.sign() * is_nonzero


class Quantized(NamedTuple):
    """The quantized latents of one channel group on one parity. Each tensor is (N, C)."""

    symbols: Tensor  # k
    magnitudes: Tensor  # |k|
    values: Tensor  # mean + k

    @classmethod
    def from_symbols(cls, symbols: Tensor, prediction: Prediction) -> "Quantized":
        """Dequantize `symbols` by adding the mean of `prediction`."""
        return cls(symbols, symbols.abs(), symbols + prediction.mean)


class Quantizer(Protocol):
    """An encoder, a decoder, or the differentiable substitute that training uses."""

    def __call__(self, latents: Tensor | None, prediction: Prediction) -> Quantized:
        """Return the symbols of one stage under `prediction`. `latents` is None when decoding."""


class TrainingQuantizer:
    """A `Quantizer` that selects the encoder's symbols and accumulates their rate.

    Gradients pass straight through to the latents, and a commitment term cancels the part that is
    due to rounding alone, as in a VQ-VAE. A mean is trained by the distortion where it is the
    decoded value, and by the rate elsewhere.
    """

    def __init__(self) -> None:
        self.stages: list[tuple[Tensor, Prediction]] = []
        self.commitment: Tensor | float = 0.0

    def __call__(self, latents: Tensor | None, prediction: Prediction) -> Quantized:
        assert latents is not None
        with torch.no_grad():
            symbols = choose_symbols(latents, prediction)
            rounded = symbols + prediction.mean
        symbols = torch.where(symbols == 0, 0, rounded - prediction.mean)
        error = latents - rounded
        self.commitment = self.commitment + (error * error).sum()
        self.stages.append((symbols, prediction))
        integers, straight_through = symbols.detach().round(), latents - latents.detach()
        direction = (latents.detach() - prediction.mean.detach()).sign()
        return Quantized(
            integers,
            integers.abs() + direction * straight_through,
            symbols + prediction.mean + straight_through,
        )

    def compute_nats(self) -> Tensor:
        """Return −ln P(k) of each symbol quantized so far, as a 1-D tensor in coding order."""
        columns = zip(*((k, p.logit, p.log_scale) for k, p in self.stages), strict=True)
        return compute_symbol_nats(
            *(torch.cat([part.flatten() for part in parts]) for parts in columns)
        )
