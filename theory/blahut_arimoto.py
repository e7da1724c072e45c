"""The Blahut–Arimoto iteration with momentum, for channel capacity and rate–distortion.

Both maximize a concave function of a distribution w by the update w ← w · exp(gain). Each step
gives a lower and an upper bound on the maximum, so for any step size the error is at most the gap
between the best bounds.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bitfold.errors import ConvergenceError
from bitfold.theory.checks import as_integer, as_positive

TOLERANCE_BITS = 1e-6
MAX_ITERATIONS = 100_000
LOG_FLOOR = -50.0  # The minimum log ratio to the largest weight, so that a weight can recover.


class Evaluation(NamedTuple):
    """The objective and its bound at one distribution, in nats."""

    value: float  # The objective.
    upper_bound: float  # An upper bound on the maximum.
    gains: np.ndarray  # The log of the classical update's factors.


@dataclass(frozen=True)
class Maximum:
    """The best distribution `weights` found. The true maximum is in [nats, nats + gap_nats]."""

    weights: np.ndarray
    nats: float
    gap_nats: float
    iterations: int


@dataclass(frozen=True, kw_only=True)
class Rate:
    """A rate computed by iteration.

    Attributes:
        bits: The rate, in bits per symbol.
        error_bits: An upper bound on the error of `bits`.
        iterations: The iteration count, which is 0 for a closed-form result.
        base: The logarithm base of `value`.
    """

    bits: float
    error_bits: float = 0.0
    iterations: int = 0
    base: float = 2

    @property
    def value(self) -> float:
        """The rate per symbol, in `base`."""
        return self.bits / math.log2(self.base)


def maximize(
    evaluate: Callable[[np.ndarray], Evaluation],
    size: int,
    tolerance_bits: float,
    max_iterations: int,
) -> Maximum:
    """Maximize a concave objective over probability distributions.

    Args:
        evaluate: Maps probabilities (size,) to the objective, its upper bound and the gains.
        size: The alphabet size.
        tolerance_bits: The gap between the bounds at which the iteration stops.
        max_iterations: The maximum number of calls to `evaluate`.

    Raises:
        InputError: `tolerance_bits` or `max_iterations` is not positive.
        ConvergenceError: The iteration limit was reached.
    """
    tolerance = as_positive(tolerance_bits, "tolerance") * math.log(2)
    best, value, upper_bound = np.empty(0), -math.inf, math.inf
    logits = previous_target = np.zeros(size)
    momentum_steps = 0
    for iteration in range(1, as_integer("max_iterations", max_iterations) + 1):
        weights = np.exp(logits)
        weights /= weights.sum()
        current = evaluate(weights)
        upper_bound = min(upper_bound, current.upper_bound)
        if current.value > value:
            best, value = weights, current.value
        if upper_bound - value <= tolerance:
            return Maximum(best, value, max(0.0, upper_bound - value), iteration)
        # Nesterov momentum, which restarts whenever it opposes the gradient.
        target = _clamp_logits(logits + current.gains)
        gradient = target - logits
        gradient -= weights @ gradient
        momentum_steps = (
            momentum_steps + 1 if (weights * gradient) @ (target - previous_target) >= 0 else 0
        )
        logits = _clamp_logits(
            target + momentum_steps / (momentum_steps + 3) * (target - previous_target)
        )
        previous_target = target
    raise ConvergenceError(
        f"Blahut–Arimoto is within {(upper_bound - value) / math.log(2):.2g} bits after"
        f" {max_iterations} iterations, not {tolerance_bits:g}: raise max_iterations or tolerance"
    )


def _clamp_logits(logits: np.ndarray) -> np.ndarray:
    return np.maximum(logits - logits.max(), LOG_FLOOR)
