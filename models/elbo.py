"""Bounds on −log₂ p(x) under a latent variable model, from seeded samples of its latents."""

import math

import numpy as np
import torch
from torch import Tensor

from bitfold.models.base import BITS_PER_NAT
from bitfold.models.latent import ElboTerms, LatentModel

_BATCH_SYMBOLS = 1 << 15


@torch.no_grad()
def sample_elbo_terms(
    model: LatentModel,
    items: np.ndarray,
    side_information: np.ndarray | None,
    sample_count: int,
    analytic: bool = True,
) -> ElboTerms:
    """Sample the ELBO terms of `items` with a fixed seed.

    Args:
        model: The model, on the CPU.
        items: The items, along the first axis.
        side_information: One entry for each item, or None.
        sample_count: The number of latent samples for each item.
        analytic: Whether to compute the top layer's KL in closed form.

    Returns:
        Float64 terms in bits, of shapes (samples, items) and (layers, samples, items).
    """
    batch_size, parts = max(1, _BATCH_SYMBOLS // items[0].size), []
    order = np.tile(np.arange(len(items)), sample_count)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        for start in range(0, len(order), batch_size):
            rows = order[start : start + batch_size]
            side_tensor = None if side_information is None else to_tensor(side_information[rows])
            parts.append(
                model.compute_elbo_terms(to_tensor(items[rows]), side_tensor, analytic=analytic)
            )
    return ElboTerms(
        torch.cat([part.reconstruction for part in parts]).double().view(sample_count, -1),
        torch.cat([part.kl for part in parts], dim=1).double().unflatten(1, (sample_count, -1)),
    )


def compute_importance_weighted_bits(total_bits: Tensor) -> Tensor:
    """Return the importance-weighted bound on −log₂ p(x) for each item, in bits.

    With one sample its expectation is the negative ELBO. With more it converges to −log₂ p(x).

    Args:
        total_bits: −log₂ (p(x, z) / q(z|x)) for samples of z, of shape (samples, items).
    """
    return math.log2(len(total_bits)) - (-total_bits / BITS_PER_NAT).logsumexp(0) * BITS_PER_NAT


def to_tensor(array: np.ndarray) -> Tensor:
    """Convert `array` to a model input: float32 if it is floating point, or else int64."""
    return torch.from_numpy(array.astype(np.float32 if array.dtype.kind == "f" else np.int64))
