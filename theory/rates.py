"""The rate–distortion function R(D), and the rate R(P, Q, D) of a code built from any Q."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bitfold.errors import InputError
from bitfold.theory import checks
from bitfold.theory.blahut_arimoto import MAX_ITERATIONS, TOLERANCE_BITS, Evaluation, Rate, maximize
from bitfold.theory.checks import Values
from bitfold.theory.continuous import Gaussian
from bitfold.theory.distortion import (
    RATE_ERROR_NATS,
    TiltSolver,
    as_level,
    build_distortion_matrix,
    compute_gaussian_tilt,
    validate_squared,
)


@dataclass(frozen=True)
class RateDistortion(Rate):
    """R(D) in bits per symbol, at most `error_bits` above the true value.

    `coding_distribution` achieves `bits`. If no code attains the level, `bits` is infinite and
    `coding_distribution` is None.
    """

    coding_distribution: Any  # Q*: probabilities, a `Gaussian`, or None.


def rate_distortion(
    p: Values | Gaussian,
    distortion: Values,
    level: float,
    base: float = 2,
    *,
    tolerance: float = TOLERANCE_BITS,
    max_iterations: int = MAX_ITERATIONS,
) -> RateDistortion:
    """Compute R(D) = min over Q of R(P, Q, D).

    Args:
        p: The source: probabilities, or a `Gaussian`.
        distortion: A matrix d[x, y], or "hamming", "absolute" or "squared".
        level: The maximum mean distortion D.
        base: The logarithm base of the result's `value`.
        tolerance: The maximum error, in bits.
        max_iterations: The iteration limit.

    Raises:
        InputError: An argument is invalid.
        ConvergenceError: The iteration limit was reached.
    """
    level, base = as_level(level), checks.as_base(base)
    if isinstance(p, Gaussian):
        validate_squared(distortion)
        return replace(_compute_gaussian_optimum(p, level), base=base)
    source = checks.as_probabilities(p, "p", ndim=1)
    matrix = build_distortion_matrix(distortion, len(source), None)[source > 0]
    optimum = _compute_finite_optimum(source[source > 0], matrix, level, tolerance, max_iterations)
    return replace(optimum, base=base)


def _compute_gaussian_optimum(p: Gaussian, level: float) -> RateDistortion:
    if level >= p.variance:
        return RateDistortion(Gaussian(p.mean, 0), bits=0.0)
    if not level:
        return RateDistortion(None, bits=math.inf)
    best_code = Gaussian(p.mean, p.variance - level)
    return RateDistortion(best_code, bits=math.log2(p.variance / level) / 2)


def _compute_finite_optimum(
    source: np.ndarray, matrix: np.ndarray, level: float, tolerance: float, max_iterations: int
) -> RateDistortion:
    constant_costs = source @ matrix
    if constant_costs.min() <= level:
        is_best = np.arange(len(constant_costs)) == constant_costs.argmin()
        return RateDistortion(is_best.astype(np.float64), bits=0.0)
    solver = TiltSolver(source, matrix, level)
    if not solver.reachable:
        return RateDistortion(None, bits=math.inf)

    gap_nats = 1e-3

    def evaluate_code(q: np.ndarray) -> Evaluation:
        nonlocal gap_nats
        # At any slope the objective is convex in Q; Blahut's bound is the minimum of its tangent.
        # A slope that is off by ε loses ε² of the objective, but ε of that bound.
        tilt = solver.solve_tilt(q, max(gap_nats**2, RATE_ERROR_NATS / 1000))
        gains = checks.safe_log(source / tilt.totals @ tilt.kernel)
        gap_nats = min(gap_nats, float(gains.max()))
        return Evaluation(-tilt.nats, min(0.0, float(gains.max()) - tilt.nats_at_slope), gains)

    best = maximize(evaluate_code, matrix.shape[1], tolerance, max_iterations)
    nats = solver.solve_tilt(best.weights).nats
    error_nats = max(0.0, nats + best.nats + best.gap_nats)
    return RateDistortion(
        best.weights,
        bits=nats / math.log(2),
        error_bits=error_nats / math.log(2),
        iterations=best.iterations,
    )


def lossy_rate(
    p: Values | Gaussian, q: Values | Gaussian, distortion: Values, level: float, base: float = 2
) -> float:
    """Return R(P, Q, D) = sup over λ ≤ 0 of [λD − E_P log₂ E_Q 2^(λ d(X, Y))], per symbol.

    Args:
        p: The source: probabilities (source_size,), or a `Gaussian`.
        q: The code: probabilities (code_size,), or a `Gaussian` if `p` is one.
        distortion: A matrix (source_size, code_size), or "hamming", "absolute" or "squared".
        level: The maximum mean distortion D. The rate is infinite if `q` cannot attain it.
        base: The logarithm base of the result.

    Raises:
        InputError: An argument is invalid.
        ConvergenceError: The search for λ did not converge.
    """
    level, unit = as_level(level), checks.get_nats_per_unit(base)
    if isinstance(p, Gaussian) != isinstance(q, Gaussian):
        raise InputError(
            "p and q must both be Gaussians, or both be probabilities,"
            f" not a {type(p).__name__} and a {type(q).__name__}"
        )
    if isinstance(p, Gaussian):
        validate_squared(distortion)
        return compute_gaussian_rate_nats(p, q, level) / unit
    source = checks.as_probabilities(p, "p", ndim=1)
    code = checks.as_probabilities(q, "q", ndim=1)
    matrix = build_distortion_matrix(distortion, len(source), len(code))
    return compute_finite_rate_nats(source, code, matrix, level) / unit


def compute_finite_rate_nats(
    p: np.ndarray, q: np.ndarray, distortion: np.ndarray, level: float
) -> float:
    """Return `lossy_rate` in nats, for the already validated `p`, `q`, `distortion` and `level`."""
    solver = TiltSolver(p[p > 0], distortion[p > 0][:, q > 0], level)
    return solver.solve_tilt(q[q > 0]).nats if solver.reachable else math.inf


def compute_gaussian_rate_nats(p: Gaussian, q: Gaussian, level: float) -> float:
    """Return `lossy_rate` in nats for the Gaussians `p` and `q`, at mean squared error `level`.

    The result is the same for any source with the mean and variance of `p`.
    """
    second_moment = p.second_moment_about(q.mean)
    if second_moment + q.variance <= level:
        return 0.0
    return (
        compute_gaussian_tilt(second_moment, q.variance, level)[0]
        if q.variance and level
        else math.inf
    )
