"""Distortion measures, and the exponential tilt used for rates and ball probabilities."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bitfold.errors import ConvergenceError, InputError
from bitfold.theory import checks
from bitfold.theory.checks import Values

NAMED_DISTORTIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "hamming": lambda difference: difference != 0,
    "absolute": np.abs,
    "squared": np.square,
}
LEVEL_ROUNDING = 1e-12  # The relative tolerance between a level and the minimum distortion.
LOG_NEGLIGIBLE = -200.0
RATE_ERROR_NATS = 1e-13
MAX_STEPS = 1000
BISECTION_INTERVAL = 5  # Bisect at this interval of steps, in case Newton's method is slow.


def build_distortion_matrix(
    distortion: Values, source_size: int | None, code_size: int | None
) -> np.ndarray:
    """Return d[x, y], of shape (`source_size`, `code_size`), from a matrix or a name.

    An infinite entry forbids reproducing x as y. A named distortion is a function of x − y, and for
    it a size of None defaults to the other size.

    Raises:
        InputError: The name is unknown, or the matrix is negative or has the wrong shape.
    """
    if isinstance(distortion, str):
        if distortion not in NAMED_DISTORTIONS:
            choices = ", ".join(NAMED_DISTORTIONS)
            raise InputError(f"distortion must be a matrix or one of {choices}: not {distortion!r}")
        rows, columns = (
            np.arange(source_size or code_size or 0),
            np.arange(code_size or source_size or 0),
        )
        return np.asarray(NAMED_DISTORTIONS[distortion](rows[:, None] - columns), np.float64)
    matrix = checks.as_floats(distortion, "distortion", ndim=2)
    if matrix.min() < 0:
        raise InputError(f"distortion must not be negative, but holds {matrix.min():g}")
    for size, actual, name in zip((source_size, code_size), matrix.shape, ("p", "q"), strict=True):
        if size not in (None, actual):
            raise InputError(
                f"distortion has shape {matrix.shape}, but {name} has {size} entries:"
                " it needs a row for each of p and a column for each of q"
            )
    return matrix


def as_level(level: Values) -> float:
    """Convert the maximum mean distortion `level` to a float in [0, ∞), or raise `InputError`."""
    return float(checks.as_weights(level, "level", ndim=0))


def validate_squared(distortion: Any) -> None:
    """Raise `InputError` unless `distortion` is "squared", which a Gaussian requires."""
    if not (isinstance(distortion, str) and distortion == "squared"):
        actual = repr(distortion) if isinstance(distortion, str) else "a matrix"
        raise InputError(f'distortion must be "squared" for a Gaussian, not {actual}')


@dataclass(frozen=True)
class Tilt:
    """The channel W(y | x) = Q(y) kernel[x, y] / totals[x] whose mean distortion is the level.

    `kernel` has shape (source_size, code_size), and `totals` has shape (source_size,).
    """

    nats: float  # R(P, Q, D) = E KL(W(· | X) ‖ Q).
    # The objective at `slope`, slightly below its supremum.
    nats_at_slope: float
    slope: float
    kernel: np.ndarray
    totals: np.ndarray


class TiltSolver:
    """Computes R(P, Q, D) for any Q, given a source, a distortion matrix and a level.

    Each row's minimum distortion is unavoidable, so `excess` and `slack` are d and D after
    subtracting it. Every row of the kernel exp(slope · excess) then contains a 1, and no sum
    underflows. The kernel is cached between calls, since a similar Q needs no new slope.

    Args:
        p: The source probabilities, (source_size,), with no zeros.
        distortion: d[x, y], (source_size, code_size).
        level: The maximum mean distortion. `reachable` is False if no code attains it.
    """

    def __init__(self, p: np.ndarray, distortion: np.ndarray, level: float) -> None:
        row_minima = distortion.min(axis=1, keepdims=True)
        slack = level - float(p @ row_minima[:, 0])
        self.reachable = slack >= -LEVEL_ROUNDING * level
        # With no slack the slope is −∞, which allows only the minimum-distortion symbols.
        is_tight = slack <= LEVEL_ROUNDING * level
        self._allowed = np.isfinite(distortion) & (distortion == row_minima if is_tight else True)
        self.excess = np.subtract(
            distortion, row_minima, np.zeros(distortion.shape), where=self._allowed
        )
        self.p, self.slack = p, 0.0 if is_tight else slack
        self._max_excess = float(self.excess.max())
        self._moments = np.empty((3, *distortion.shape))  # The kernel × 1, excess and excess².
        self._set_slope(0.0, 0.0)

    def solve_tilt(self, q: np.ndarray, tolerance_nats: float = RATE_ERROR_NATS) -> Tilt:
        """Maximize the objective over slopes ≤ 0 to `tolerance_nats`, for `q` (code_size,) > 0.

        This is Newton's method on the log of the mean distortion, safeguarded by bisection. The
        next call overwrites the result's `kernel`.

        Raises:
            ConvergenceError: The search reached `MAX_STEPS`.
        """
        low, high = -math.inf, math.inf
        for step in range(1, MAX_STEPS):
            totals, first_moments, second_moments = self._moments @ q
            slope, means = self._slope, first_moments / totals
            mean, variance = (
                float(self.p @ means),
                float(self.p @ (second_moments / totals - means**2)),
            )
            residual = mean - self.slack
            low, high = (low, slope) if residual > 0 else (slope, high)
            # Bound the remaining increase: linearly over the bracket, quadratically near the root.
            objective_gap = abs(residual) * (min(high, 0) - low)
            effective_range = min(self._max_excess, 50 / -slope) if slope else self._max_excess
            # Newton's step barely changes the weights.
            if abs(residual) * effective_range < variance / 2:
                objective_gap = min(objective_gap, residual**2 / (2 * variance))
            if objective_gap <= tolerance_nats:
                nats = slope * self.slack - float(self.p @ np.log(totals))
                return Tilt(max(0.0, nats + objective_gap), nats, slope, self._moments[0], totals)
            # NaN is outside every bracket, which forces the fallback step.
            newton = math.nan
            if variance > 0 and mean > 0 and step % BISECTION_INTERVAL:
                newton = slope - math.log(mean / self.slack) * mean / variance
            floor = math.log(q.min()) + LOG_NEGLIGIBLE
            self._set_slope(_choose_bracketed_slope(newton, low, high, mean), floor)
        raise ConvergenceError(
            f"the search for the slope of R(P, Q, D) did not converge in {MAX_STEPS} steps"
        )

    def _set_slope(self, slope: float, log_floor: float) -> None:
        """Recompute the kernel for `slope`, clamping its log to `log_floor` to avoid denormals."""
        self._slope, (kernel, first_moments, second_moments) = slope, self._moments
        np.maximum(np.multiply(self.excess, slope, out=kernel), log_floor, out=kernel)
        np.multiply(np.exp(kernel, out=kernel), self._allowed, out=kernel)
        np.multiply(
            np.multiply(kernel, self.excess, out=first_moments), self.excess, out=second_moments
        )


def _choose_bracketed_slope(newton: float, low: float, high: float, mean: float) -> float:
    """Return `newton` if it is in (`low`, `high`), or else a slope that narrows the bracket."""
    if high == math.inf:
        return newton if newton < 0 else 0.0
    if low == -math.inf:
        lower_limit = 4 * high - 4 / mean
        return newton if lower_limit < newton < high else lower_limit
    return newton if low < newton < high else (low + high) / 2


def compute_gaussian_tilt(
    second_moment: float, variance: float, level: float
) -> tuple[float, float]:
    """Return (nats, r) for Q = N(μ, `variance` > 0), E (X − μ)² = `second_moment`, `level` > 0.

    The tilted Q has its variance divided by r = 1 − 2 · slope · variance, which solves level =
    variance / r + second_moment / r². r is below 1 if level exceeds the mean distortion.
    """
    precision_ratio = (variance + math.hypot(variance, 2 * math.sqrt(level * second_moment))) / (
        2 * level
    )
    relative_change = 1 / precision_ratio - 1
    return (
        math.log(precision_ratio) + relative_change + second_moment / variance * relative_change**2
    ) / 2, precision_ratio
