"""The distributions that models return and coders take. Each is independent across its values.

Log-probabilities are in nats, one for each value, and are computed in float32 under autocast too.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional


class Distribution(Protocol):
    """The interface that training requires of a likelihood."""

    def log_prob(self, values: Tensor) -> Tensor:
        """Return the log-probability or log-density of each of `values` in nats, in their shape."""

    def sample(self) -> Tensor:
        """Return one sample of every value, from torch's global random generator."""


@dataclass(frozen=True)
class LocationScale(ABC):
    """A symmetric continuous distribution. `encode_symbols` discretizes it to unit bins.

    Args:
        mean: Any shape.
        log_scale: The natural logarithm of the scale. It broadcasts with `mean`.
    """

    mean: Tensor
    log_scale: Tensor

    @abstractmethod
    def log_prob(self, values: Tensor) -> Tensor:
        """Return the log-density of each value."""

    @abstractmethod
    def sample(self) -> Tensor:
        """Return float32 values that are differentiable in the parameters."""

    def log_mass(self, values: Tensor) -> Tensor:
        """Return the log-probability of the unit bin around each value: what coding it costs."""
        # The lower tail in float64 keeps both far values and wide distributions accurate.
        offset = -(values.double() - self.mean.double()).abs()
        slope = torch.exp(-self.log_scale.double())
        upper, lower = (self._compute_log_cdf((offset + edge) * slope) for edge in (0.5, -0.5))
        return (upper + torch.log(-torch.expm1(lower - upper))).float()

    @abstractmethod
    def _compute_log_cdf(self, z: Tensor) -> Tensor:
        """Return the log-CDF at mean 0 and scale 1."""

    def _standardize(self, values: Tensor) -> Tensor:
        return (values - self.mean.float()) * torch.exp(-self.log_scale.float())

    def _broadcast_parameters(self) -> tuple[Tensor, ...]:
        return tuple(torch.broadcast_tensors(self.mean.float(), self.log_scale.float()))


@dataclass(frozen=True)
class Normal(LocationScale):
    """A diagonal normal distribution, with the standard deviation exp(`log_scale`).

    A `LatentModel` codes its latents on a grid from −16 to 16, so keep them near unit scale.
    """

    def log_prob(self, values: Tensor) -> Tensor:
        distance, log_scale = self._standardize(values), self.log_scale.float()
        return -0.5 * distance.square() - log_scale - 0.5 * math.log(2 * math.pi)

    def sample(self) -> Tensor:
        mean, log_scale = self._broadcast_parameters()
        return mean + log_scale.exp() * torch.randn_like(mean)

    def kl_divergence(self, other: "Normal") -> Tensor:
        """Return KL(self ‖ `other`) for each value, in nats."""
        log_ratio = self.log_scale.float() - other.log_scale.float()
        distance = (self.mean.float() - other.mean.float()) * torch.exp(-other.log_scale.float())
        return 0.5 * (torch.exp(2 * log_ratio) + distance.square() - 1) - log_ratio

    def _compute_log_cdf(self, z: Tensor) -> Tensor:
        return torch.special.log_ndtr(z)


@dataclass(frozen=True)
class Logistic(LocationScale):
    """The CDF is σ((x − mean) / scale)."""

    def log_prob(self, values: Tensor) -> Tensor:
        z = self._standardize(values)
        return functional.logsigmoid(z) + functional.logsigmoid(-z) - self.log_scale.float()

    def sample(self) -> Tensor:
        mean, log_scale = self._broadcast_parameters()
        return mean + log_scale.exp() * torch.rand_like(mean).logit(2.0**-24)

    def _compute_log_cdf(self, z: Tensor) -> Tensor:
        return functional.logsigmoid(z)


@dataclass(frozen=True)
class Laplace(LocationScale):
    """The density is exp(−|x − mean| / scale) / (2 scale)."""

    def log_prob(self, values: Tensor) -> Tensor:
        return -self._standardize(values).abs() - self.log_scale.float() - math.log(2)

    def sample(self) -> Tensor:
        mean, log_scale = self._broadcast_parameters()
        first, second = (torch.empty_like(mean).exponential_() for _ in range(2))
        return mean + log_scale.exp() * (first - second)

    def _compute_log_cdf(self, z: Tensor) -> Tensor:
        return torch.where(z < 0, z - math.log(2), torch.log1p(-0.5 * torch.exp(-z.relu())))


@dataclass(frozen=True)
class Mixture:
    """A weighted sum of K continuous distributions of one family.

    Args:
        logits: (..., K), the unnormalized log-weights.
        components: A `Normal`, `Logistic` or `Laplace` whose parameters broadcast to (..., K).
    """

    logits: Tensor
    components: LocationScale

    def log_prob(self, values: Tensor) -> Tensor:
        """Return the log-density of each value."""
        return self._mix(self.components.log_prob(values[..., None]))

    def log_mass(self, values: Tensor) -> Tensor:
        """Return the log-probability of the unit bin around each value: what coding it costs."""
        return self._mix(self.components.log_mass(values[..., None]))

    def sample(self) -> Tensor:
        parameters = self.logits, self.components.mean, self.components.log_scale
        logits, mean, log_scale = torch.broadcast_tensors(*parameters)
        choice = Categorical(logits).sample()[..., None]
        mean, log_scale = (x.gather(-1, choice)[..., 0] for x in (mean, log_scale))
        return type(self.components)(mean, log_scale).sample()

    def _mix(self, log_probs: Tensor) -> Tensor:
        return (self.logits.float().log_softmax(-1) + log_probs).logsumexp(-1)


@dataclass(frozen=True)
class Bernoulli:
    """A distribution over the symbols 0 and 1."""

    logits: Tensor  # (...): log P(1) − log P(0)

    def log_prob(self, values: Tensor) -> Tensor:
        return functional.logsigmoid(self.logits.float() * (2 * values - 1))

    def sample(self) -> Tensor:
        return torch.bernoulli(self.logits.float().sigmoid()).long()


@dataclass(frozen=True)
class Categorical:
    """A distribution over unordered symbols, with one logit for each."""

    logits: Tensor  # (..., alphabet)

    def log_prob(self, values: Tensor) -> Tensor:
        return self.logits.float().log_softmax(-1).gather(-1, values.long()[..., None])[..., 0]

    def sample(self) -> Tensor:
        logits = self.logits.float()
        return (logits - torch.rand_like(logits).log().neg().log()).argmax(-1)  # Gumbel's trick.


@dataclass(frozen=True)
class LogisticMixture:
    """A mixture of point masses at the minimum and maximum level, and K discretized logistics.

    An interior level v has the probability Σₖ wₖ [σ((v + ½ − μₖ)/sₖ) − σ((v − ½ − μₖ)/sₖ)], and the
    two outermost interior levels include the tails. Means and scales are in levels.
    """

    logits: Tensor  # (..., 2 + K): of the level 0, of the top level, and of each logistic.
    means: Tensor  # (..., K)
    log_scales: Tensor  # (..., K)
    alphabet_size: int = 256  # At least 3.

    def log_prob(self, values: Tensor) -> Tensor:
        max_level, levels = self.alphabet_size - 1, values.flatten()
        # Sums vectorize with components on the first axis. The endpoints skip the logistics.
        log_weights = _move_components_first(self.logits).contiguous().log_softmax(0)
        interior_indices = ((levels > 0) & (levels < max_level)).nonzero()[:, 0]
        level = levels[interior_indices]
        means = _move_components_first(self.means).index_select(1, interior_indices)
        inverse_scales = (
            _move_components_first(self.log_scales).index_select(1, interior_indices).neg().exp()
        )
        standardized, has_below, has_above = (
            (level - means) * inverse_scales,
            level > 1,
            level < max_level - 1,
        )
        # σ(b) − σ(a) = σ(b) σ(−a) (1 − exp(a − b)), which is accurate far into either tail.
        log_masses = (
            functional.logsigmoid(standardized + 0.5 * inverse_scales) * has_above
            + functional.logsigmoid(0.5 * inverse_scales - standardized) * has_below
            + torch.log(-torch.expm1(-inverse_scales)) * (has_above & has_below)
        )
        interior_log_probs = (
            log_weights[2:].index_select(1, interior_indices) + log_masses
        ).logsumexp(0)
        endpoint_log_probs = torch.where(levels == 0, log_weights[0], log_weights[1])
        return endpoint_log_probs.index_copy(0, interior_indices, interior_log_probs).view(
            values.shape
        )

    def sample(self) -> Tensor:
        max_level, component = self.alphabet_size - 1, Categorical(self.logits).sample()
        means = self.means.float()
        samples = means + self.log_scales.float().exp() * torch.rand_like(means).logit(1e-6)
        level = samples.gather(-1, (component[..., None] - 2).clamp(min=0))[..., 0]
        return torch.where(
            component < 2, component * max_level, level.round().clamp(1, max_level - 1).long()
        )


def _move_components_first(parameters: Tensor) -> Tensor:
    return parameters.movedim(-1, 0).flatten(1).float()
