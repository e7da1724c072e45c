"""Minimization over a box of parameters, each of which may be unbounded or fixed."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import optimize

from bitfold.errors import ConvergenceError
from bitfold.theory.checks import Values
from bitfold.theory.families import Box

MAX_LOG_DISTANCE = 60.0  # An unbounded coordinate is searched as far as e^±60.
GRID_POINTS = 25
PRECISION = 1e-9
# Replaces ∞, which the optimizers would turn into NaN.
MAX_COST = 1e100


class Parameterization:
    """Maps the free parameters of `box` to bounded search coordinates.

    The map is linear for a finite interval, and logarithmic towards an infinite bound.
    """

    def __init__(self, box: Box) -> None:
        self.box = box
        self.free = np.flatnonzero(box.low < box.high)
        self.intervals = [(box.low.flat[i], box.high.flat[i]) for i in self.free]
        self.bounds = [
            (0, 1) if b - a < math.inf else (-MAX_LOG_DISTANCE, MAX_LOG_DISTANCE)
            for a, b in self.intervals
        ]

    def to_theta(self, point: Values) -> Any:
        """Return θ, shaped like the box's bounds, for `point`: a coordinate per free parameter."""
        theta = self.box.low.copy()
        for index, (low, high), t in zip(self.free, self.intervals, point, strict=True):
            if high - low < math.inf:
                theta.flat[index] = min(high, max(low, low * (1 - t) + high * t))
            elif low == -high:
                theta.flat[index] = math.sinh(t)
            else:
                distance = math.exp(t) if t > -MAX_LOG_DISTANCE else 0.0
                theta.flat[index] = low + distance if high == math.inf else high - distance
        return theta if theta.ndim else float(theta)

    def to_point(self, theta: Values) -> np.ndarray:
        """Return the search coordinates of `theta`, one per free parameter, clipped to `bounds`."""
        point = []
        for (low, high), value in zip(self.intervals, np.ravel(theta)[self.free], strict=True):
            if high - low < math.inf:
                point.append((value - low) / (high - low))
            elif low == -high:
                point.append(math.asinh(value))
            else:
                distance = value - low if high == math.inf else high - value
                point.append(math.log(distance) if distance > 0 else -MAX_LOG_DISTANCE)
        return np.clip(point, *np.transpose(self.bounds))

    def get_center(self) -> np.ndarray:
        """Return the search coordinates of the midpoint of `bounds`."""
        return np.mean(np.reshape(self.bounds, (-1, 2)), axis=1)


def minimize(cost: Callable[[Any], float], box: Box, initial_theta: Values, smooth: bool) -> Any:
    """Return the θ in `box` that minimizes `cost`.

    One free parameter is found by grid search and refinement. Several are found by local descent,
    with `initial_theta` as a candidate start; unless `smooth`, Nelder–Mead refines the result.

    Raises:
        ConvergenceError: The optimizer did not converge.
    """
    parameterization = Parameterization(box)

    def evaluate_cost(point: Values) -> float:
        return min(cost(parameterization.to_theta(point)), MAX_COST)

    if len(parameterization.free) == 0:
        return parameterization.to_theta([])
    if len(parameterization.free) == 1:
        return parameterization.to_theta(
            [_search_grid(lambda t: evaluate_cost([t]), *parameterization.bounds[0])]
        )
    starts = (
        [parameterization.get_center()]
        if initial_theta is None
        else [parameterization.to_point(initial_theta), parameterization.get_center()]
    )
    if initial_theta is None:
        low, high = np.transpose(parameterization.bounds)
        starts.extend(np.random.default_rng(0).uniform(low, high, (GRID_POINTS, len(low))))
    return parameterization.to_theta(
        _minimize_locally(
            evaluate_cost, min(starts, key=evaluate_cost), parameterization.bounds, smooth
        )
    )


def _search_grid(cost: Callable[[float], float], low: float, high: float) -> float:
    grid = np.linspace(low, high, GRID_POINTS)
    costs = [cost(t) for t in grid]
    best = int(np.argmin(costs))
    bracket = grid[max(best - 1, 0)], grid[min(best + 1, GRID_POINTS - 1)]
    result = optimize.minimize_scalar(cost, bounds=bracket, options={"xatol": PRECISION})
    _validate_result(result)
    return float(result.x if result.fun < costs[best] else grid[best])


def _minimize_locally(
    cost: Callable[[np.ndarray], float], start: np.ndarray, bounds: list[Any], smooth: bool
) -> np.ndarray:
    """Run L-BFGS-B from `start`, then Nelder–Mead unless `cost` is `smooth` and it converged."""

    # The line search interpolates, and would stall on infinite costs.
    cost_limit = 2 * abs(cost(start)) + 1
    options = {"ftol": PRECISION**1.5, "gtol": 1e-7}
    result = optimize.minimize(
        lambda point: min(cost(point), cost_limit),
        start,
        jac="3-point",
        bounds=bounds,
        options=options,
    )
    if not (smooth and result.success):
        options = {"xatol": 1e-6, "fatol": PRECISION, "maxfev": 1000 * len(start), "adaptive": True}
        result = optimize.minimize(
            cost, result.x, method="Nelder-Mead", bounds=bounds, options=options
        )
    _validate_result(result)
    return result.x


def _validate_result(result: optimize.OptimizeResult) -> None:
    if not result.success:
        raise ConvergenceError(f"the search for θ did not converge: {result.message}")
