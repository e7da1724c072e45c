"""Choosing a lossy code from a family: the estimators of Madiman, Harrison and Kontoyiannis."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bitfold.errors import InputError
from bitfold.theory import checks
from bitfold.theory.checks import Values
from bitfold.theory.families import Box, Family, StepPenalty, as_box
from bitfold.theory.lossy_likelihood import build_cost
from bitfold.theory.search import Parameterization, minimize

type Penalty = Callable[[Any, int], float]


@dataclass(frozen=True)
class LossyFit:
    """The result of a lossy estimator.

    Attributes:
        theta: The selected parameters, as a float or a vector.
        distribution: The code Q_θ: probabilities, or a `Gaussian`.
        cost: The code length of the entire string, in the estimator's `base`.
        penalty: The penalty of `theta`, in the same unit.
    """

    theta: Any
    distribution: Any
    cost: float
    penalty: float


def mall(x: Values, family: Family, distortion: Values, level: float, base: float = 2) -> LossyFit:
    """Fit by maximum lossy likelihood: find the θ that minimizes −log Q_θ(B(x, D)).

    Args:
        x: The string: integer symbols, or real numbers for a Gaussian family.
        family: The candidate codes Q_θ.
        distortion: A matrix d[x, y], or "hamming", "absolute" or "squared".
        level: The maximum mean distortion D.
        base: The logarithm base of the result's `cost` and `penalty`.

    Raises:
        InputError: An argument is invalid, or no evaluated code attains `level`.
        ConvergenceError: The optimizer did not converge.
    """
    return _fit_code(x, family, distortion, level, None, base, exact=True)


def small(x: Values, family: Family, distortion: Values, level: float, base: float = 2) -> LossyFit:
    """Find the θ that minimizes n · R(empirical P, Q_θ, D), the first-order cost of `mall`.

    The arguments and errors are those of `mall`.
    """
    return _fit_code(x, family, distortion, level, None, base, exact=False)


def lmdl(
    x: Values, family: Family, distortion: Values, level: float, penalty: Penalty, base: float = 2
) -> LossyFit:
    """Fit by lossy minimum description length: minimize `mall`'s cost plus `penalty(θ, n)`.

    `penalty` receives θ and the length of `x`, and returns a code length in `base`. The other
    arguments and the errors are those of `mall`.

    A numerical search cannot find an isolated minimum. A penalty that has such minima lists them,
    as points or boxes, in an attribute `regions`; the built-in penalties do.
    """
    return _fit_code(x, family, distortion, level, penalty, base, exact=True)


def slmdl(
    x: Values, family: Family, distortion: Values, level: float, penalty: Penalty, base: float = 2
) -> LossyFit:
    """Minimize `small`'s cost plus `penalty(θ, n)`, with the arguments and errors of `lmdl`."""
    return _fit_code(x, family, distortion, level, penalty, base, exact=False)


def _fit_code(
    x: Values,
    family: Family,
    distortion: Values,
    level: float,
    penalty: Penalty | None,
    base: float,
    exact: bool,
) -> LossyFit:
    if not isinstance(family, Family):
        raise InputError(f"family must be a Family, not a {type(family).__name__}")
    if not (penalty is None or callable(penalty)):
        raise InputError(f"penalty must be a function of θ and n, not a {type(penalty).__name__}")
    unit, chart = checks.get_nats_per_unit(base), Parameterization(family.bounds)
    cost_model = build_cost(x, family.member(chart.to_theta(chart.get_center())), distortion, level)
    compute_nats = cost_model.compute_exact_nats if exact else cost_model.approximate_nats
    guess = family.guess(x, distortion, cost_model.level) if family.guess else None

    def compute_cost(theta: Any) -> float:
        return compute_nats(family.member(theta)) / unit

    def compute_penalty(theta: Any) -> float:
        if penalty is None:
            return 0.0
        if isinstance(penalty, StepPenalty):
            return penalty(theta, cost_model.length, base)
        return float(checks.as_floats(penalty(theta, cost_model.length), "penalty", ndim=0))

    # A step penalty is constant within each region, so only the cost is minimized there.
    is_piecewise_constant = penalty is None or isinstance(penalty, StepPenalty)

    def compute_objective(theta: Any) -> float:
        return (
            compute_cost(theta) + (0 if is_piecewise_constant else compute_penalty(theta))
        ) / cost_model.length

    fits = []
    for region in _list_search_regions(penalty, family.bounds):
        theta = minimize(compute_objective, region, guess, smooth=is_piecewise_constant)
        fits.append(
            LossyFit(theta, family.member(theta), compute_cost(theta), compute_penalty(theta))
        )
    best = min(fits, key=lambda fit: fit.cost + fit.penalty)
    if best.cost + best.penalty == math.inf:
        raise InputError(f"no code evaluated in family reproduces x within level {level:g}")
    return best


def _list_search_regions(penalty: Penalty | None, bounds: Box) -> list[Box]:
    """Return the regions of `penalty` clipped to `bounds`, ending with all of `bounds`."""
    regions = []
    for region in map(as_box, getattr(penalty, "regions", ())):
        checks.validate_same_shape(**{"the penalty's θ": region.low, "the family's θ": bounds.low})
        low, high = np.maximum(region.low, bounds.low), np.minimum(region.high, bounds.high)
        if (low > high).any():
            raise InputError(f"penalty has the region {region}, outside the family's {bounds}")
        regions.append(Box(low, high))
    return regions if regions and regions[-1].contains_box(bounds) else [*regions, bounds]
