"""Conjugate priors: distributions over parameters whose posteriors are in the same family."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import stats
from scipy.special import digamma, gammaln

from bitfold.errors import InputError
from bitfold.theory import checks
from bitfold.theory.checks import Values
from bitfold.theory.continuous import Gaussian, kl_nats, summarize_samples
from bitfold.theory.dirichlet import dirichlet_log_evidence


class Prior(ABC):
    """An immutable distribution over the parameters of a model.

    `data` is one observation, or a sequence of independent observations. A method raises
    `InputError` if `data` is empty, not finite, or outside the model's alphabet.
    """

    @abstractmethod
    def update(self, data: Values) -> Self:
        """Return the posterior given `data`."""

    @abstractmethod
    def mode(self) -> Any:
        """Return the most probable parameters, which for a posterior are the MAP estimate.

        Raises:
            InputError: The mode is not unique.
        """

    @abstractmethod
    def predictive(self) -> Any:
        """Return the next observation's distribution: probabilities, or a scipy distribution."""

    @abstractmethod
    def compute_evidence_nats(self, data: Values) -> float:
        """Return ln p(`data`), with the parameters integrated out."""

    @abstractmethod
    def kl_nats(self, other: Self) -> float:
        """Return KL(self ‖ `other`) in nats, for `other` of the same type and dimension."""

    def updates(self, data: Values) -> Iterator[Self]:
        """Yield the posterior after each successive observation in `data`."""
        posterior = self
        for datum in checks.as_finite(data, "data").ravel():
            posterior = posterior.update(datum)
            yield posterior

    def _validate_fields(self, **validators: Any) -> None:
        for name, validator in validators.items():
            object.__setattr__(self, name, validator(getattr(self, name), name))


@dataclass(frozen=True)
class DirichletPrior(Prior):
    """A prior on categorical probabilities. An observation is a symbol in [0, K).

    Attributes:
        concentration: The pseudocount of each of the K symbols.

    Raises:
        InputError: `concentration` is not a vector of finite positive numbers.
    """

    concentration: tuple[float, ...]

    def __post_init__(self) -> None:
        array = checks.as_finite(self.concentration, "concentration", ndim=1)
        checks.as_positive(array.min(), "concentration")
        object.__setattr__(self, "concentration", tuple(array.tolist()))

    def update(self, data: Values) -> Self:
        return replace(self, concentration=tuple(self._count_symbols(data) + self.concentration))

    def mode(self) -> np.ndarray:
        excess = np.subtract(self.concentration, 1)
        if excess.min() < 0 or not excess.any():
            raise InputError(
                "the prior has no unique mode: concentration must be at least 1 and not all 1,"
                f" but ranges from {min(self.concentration):g} to {max(self.concentration):g}"
            )
        return checks.normalize(excess)

    def predictive(self) -> np.ndarray:
        return checks.normalize(self.concentration)

    def compute_evidence_nats(self, data: Values) -> float:
        return dirichlet_log_evidence(self._count_symbols(data), np.array(self.concentration))

    def kl_nats(self, other: Self) -> float:
        self_concentration, other_concentration = (
            np.array(self.concentration),
            np.array(other.concentration),
        )
        checks.validate_same_shape(posterior=self_concentration, prior=other_concentration)
        expected_logs = digamma(self_concentration) - digamma(self_concentration.sum())
        difference = self_concentration - other_concentration
        return float(difference @ expected_logs) - dirichlet_log_evidence(
            difference, other_concentration
        )

    def _count_symbols(self, data: Values) -> np.ndarray:
        size = len(self.concentration)
        return np.bincount(checks.as_symbols(data, "data", size), minlength=size)


@dataclass(frozen=True)
class BetaPrior(Prior):
    """The prior Beta(`successes`, `failures`) on a binomial success probability.

    An observation is the number of successes in `trials` trials.

    Raises:
        InputError: A parameter is not finite and positive, or `trials` is not an integer.
    """

    successes: float = 1.0
    failures: float = 1.0
    trials: int = 1

    def __post_init__(self) -> None:
        positive = checks.as_positive
        self._validate_fields(
            successes=positive,
            failures=positive,
            trials=lambda value, name: checks.as_integer(name, value),
        )

    def update(self, data: Values) -> Self:
        success_count, failure_count = self._count_outcomes(data).sum(axis=1)
        return replace(
            self, successes=self.successes + success_count, failures=self.failures + failure_count
        )

    def mode(self) -> float:
        return float(self._to_dirichlet().mode()[0])

    def predictive(self) -> np.ndarray:
        outcomes = np.arange(self.trials + 1)
        return stats.betabinom.pmf(outcomes, self.trials, self.successes, self.failures)

    def compute_evidence_nats(self, data: Values) -> float:
        outcomes = self._count_outcomes(data)
        orderings = (gammaln(self.trials + 1) - gammaln(outcomes + 1).sum(axis=0)).sum()
        concentration = np.array([self.successes, self.failures])
        return float(orderings) + dirichlet_log_evidence(outcomes.sum(axis=1), concentration)

    def kl_nats(self, other: Self) -> float:
        return self._to_dirichlet().kl_nats(other._to_dirichlet())

    def _count_outcomes(self, data: Values) -> np.ndarray:
        success_count = checks.as_symbols(data, "data", self.trials + 1)
        return np.stack([success_count, self.trials - success_count])

    def _to_dirichlet(self) -> DirichletPrior:
        return DirichletPrior((self.successes, self.failures))


@dataclass(frozen=True)
class NormalPrior(Prior):
    """The prior N(`mean`, `variance`) on the mean of a Gaussian with known `noise_variance`.

    Raises:
        InputError: A parameter is not finite, or a variance is not positive.
    """

    mean: float = 0.0
    variance: float = 1.0
    noise_variance: float = 1.0

    def __post_init__(self) -> None:
        positive = checks.as_positive
        self._validate_fields(mean=checks.as_number, variance=positive, noise_variance=positive)

    def update(self, data: Values) -> Self:
        count, sample = summarize_samples(data, "data")
        variance = 1 / (1 / self.variance + count / self.noise_variance)
        gain = variance * count / self.noise_variance
        return replace(self, mean=self.mean + gain * (sample.mean - self.mean), variance=variance)

    def mode(self) -> Gaussian:
        return Gaussian(self.mean, self.noise_variance)

    def predictive(self) -> Any:
        return stats.norm(self.mean, math.sqrt(self.variance + self.noise_variance))

    def compute_evidence_nats(self, data: Values) -> float:
        count, sample = summarize_samples(data, "data")
        noise, total_variance = self.noise_variance, self.noise_variance + count * self.variance
        normalized_error = sample.variance / noise + (sample.mean - self.mean) ** 2 / total_variance
        return (
            -(
                count * (math.log(math.tau * noise) + normalized_error)
                + math.log(total_variance / noise)
            )
            / 2
        )

    def kl_nats(self, other: Self) -> float:
        return kl_nats(Gaussian(self.mean, self.variance), Gaussian(other.mean, other.variance))


@dataclass(frozen=True)
class NormalInverseGammaPrior(Prior):
    """A prior on the mean μ and the variance σ² of a Gaussian.

    σ² ~ InverseGamma(`shape`, `scale`), and μ ~ N(`mean`, σ² / `strength`).

    Raises:
        InputError: A parameter is not finite, or one other than `mean` is not positive.
    """

    mean: float = 0.0
    strength: float = 1.0
    shape: float = 1.0
    scale: float = 1.0

    def __post_init__(self) -> None:
        positive = checks.as_positive
        self._validate_fields(
            mean=checks.as_number, strength=positive, shape=positive, scale=positive
        )

    def update(self, data: Values) -> Self:
        count, sample = summarize_samples(data, "data")
        strength, shift = self.strength + count, sample.mean - self.mean
        return replace(
            self,
            mean=self.mean + count / strength * shift,
            strength=strength,
            shape=self.shape + count / 2,
            scale=self.scale + count / 2 * (sample.variance + self.strength / strength * shift**2),
        )

    def mode(self) -> Gaussian:
        return Gaussian(self.mean, self.scale / (self.shape + 1.5))

    def predictive(self) -> Any:
        total_variance = self.scale / self.shape * (1 + 1 / self.strength)
        return stats.t(2 * self.shape, self.mean, math.sqrt(total_variance))

    def compute_evidence_nats(self, data: Values) -> float:
        count, _ = summarize_samples(data, "data")
        log_ratio = self.update(data)._compute_log_normalizer() - self._compute_log_normalizer()
        return log_ratio - count / 2 * math.log(math.tau)

    def kl_nats(self, other: Self) -> float:
        precision = self.shape / self.scale
        log_precision = digamma(self.shape) - math.log(self.scale)
        offset = (self.mean - other.mean) ** 2
        expected_log_ratio = (
            (self.shape - other.shape) * log_precision
            - (self.scale - other.scale - other.strength * offset / 2) * precision
            + (other.strength / self.strength - 1) / 2
        )
        return (
            float(expected_log_ratio)
            + other._compute_log_normalizer()
            - self._compute_log_normalizer()
        )

    def _compute_log_normalizer(self) -> float:
        gamma_part = math.lgamma(self.shape) - self.shape * math.log(self.scale)
        return gamma_part - math.log(self.strength) / 2
