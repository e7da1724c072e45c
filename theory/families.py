"""Parametric families of lossy codes, sets of their parameters, and penalties on those."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bitfold.errors import InputError
from bitfold.theory import checks
from bitfold.theory.checks import Values
from bitfold.theory.continuous import Gaussian, summarize_samples
from bitfold.theory.distortion import build_distortion_matrix
from bitfold.theory.rates import rate_distortion

GUESS_FLOOR = 1e-12  # Keeps the remaining mass positive for every symbol.


class Box:
    """The set of parameters θ with `low` ≤ θ ≤ `high`, for scalars or vectors of one length.

    A bound may be infinite. Equal bounds fix a coordinate.

    Raises:
        InputError: The bounds differ in shape or have more than one dimension, or the set is empty.
    """

    def __init__(self, low: Values, high: Values) -> None:
        self.low, self.high = checks.as_floats(low, "low"), checks.as_floats(high, "high")
        checks.validate_same_shape(low=self.low, high=self.high)
        empty = (self.low > self.high) | (self.low == math.inf) | (self.high == -math.inf)
        if self.low.ndim > 1 or empty.any():
            raise InputError(
                f"low and high must be numbers or vectors, with low ≤ high, not {self!r}"
            )

    def __contains__(self, theta: Values) -> bool:
        return self.contains_box(Box(theta, theta))

    def __repr__(self) -> str:
        return f"Box({self.low.tolist()}, {self.high.tolist()})"

    def contains_box(self, other: "Box") -> bool:
        """Return whether `other` is a subset. Raise `InputError` if the shapes differ."""
        checks.validate_same_shape(**{"θ": other.low, "the set of parameters": self.low})
        return bool((self.low <= other.low).all() and (other.high <= self.high).all())


def as_box(region: Box | Values) -> Box:
    """Return `region` if it is a `Box`, or else the box that contains only the point `region`."""
    return region if isinstance(region, Box) else Box(region, region)


@dataclass(frozen=True)
class Family:
    """A parametric family of lossy codes Q_θ.

    Attributes:
        member: Maps θ to Q_θ, which is a probability vector or a `Gaussian`.
        bounds: The valid parameters θ.
        guess: Maps (x, distortion, level) to an initial θ for a multidimensional search.

    Raises:
        InputError: `member` is not callable, or `bounds` is not a `Box`.
    """

    member: Callable[[Any], Any]
    bounds: Box
    guess: Callable[[Values, Values, float], Values] | None = None

    def __post_init__(self) -> None:
        if not callable(self.member) or not isinstance(self.bounds, Box):
            raise InputError(
                "member must be callable and bounds must be a Box, not a"
                f" {type(self.member).__name__} and a {type(self.bounds).__name__}"
            )

    @classmethod
    def bernoulli(cls) -> "Family":
        """Return the family of binary codes, with θ = Q(1) in [0, 1]."""
        return cls(lambda theta: np.array([1 - theta, theta]), Box(0, 1))

    @classmethod
    def categorical(cls, size: int) -> "Family":
        """Return the family of all distributions on `size` symbols, with θ of shape (size − 1,).

        The stick-breaking parameters are θ[i] = Q(i) / Σ_{j ≥ i} Q(j). If θ[i] = 1 / (size − i) for
        all i ≥ k, then the symbols from k on are equally likely.

        Raises:
            InputError: `size` is not an integer of at least 2.
        """
        parameter_count = checks.as_integer("size", size, minimum=2) - 1

        def member(theta: np.ndarray) -> np.ndarray:
            return np.append(theta, 1) * np.append(1, np.cumprod(1 - np.asarray(theta)))

        def guess(x: Values, distortion: Values, level: float) -> np.ndarray:
            matrix = build_distortion_matrix(distortion, None, size)
            counts = np.bincount(checks.as_symbols(x, "x", len(matrix)), minlength=len(matrix))
            best = rate_distortion(checks.normalize(counts), matrix, level).coding_distribution
            weights = np.ones(size) if best is None else best + GUESS_FLOOR
            return (weights / np.cumsum(weights[::-1])[::-1])[:-1]

        return cls(member, Box(np.zeros(parameter_count), np.ones(parameter_count)), guess)

    @classmethod
    def gaussian_variance(cls, mean: float = 0.0) -> "Family":
        """Return the family Q_θ = N(`mean`, θ), with the variance θ ≥ 0."""
        return cls(lambda theta: Gaussian(mean, theta), Box(0, math.inf))

    @classmethod
    def gaussian(cls) -> "Family":
        """Return the family Q_θ = N(θ[0], θ[1]), with any mean and any variance ≥ 0."""

        def guess(x: Values, distortion: Values, level: float) -> list[float]:
            _, sample = summarize_samples(x, "x")
            return [sample.mean, max(0.0, sample.variance - level)]

        return cls(lambda theta: Gaussian(*theta), Box([-math.inf, 0], [math.inf] * 2), guess)


class StepPenalty:
    """A penalty `complexity`(θ) · log n that is piecewise constant in θ.

    Calling it with `theta`, the string length `n` and `base` returns the penalty in `base`. The
    estimators search each of `regions` separately.
    """

    regions: list[Box]

    def __call__(self, theta: Values, n: int, base: float = 2) -> float:
        return self.complexity(theta) * math.log(n) / checks.get_nats_per_unit(base)

    def complexity(self, theta: Values) -> float:
        """Return the coefficient of log n in the penalty of `theta`."""
        raise NotImplementedError


class PreferredSet(StepPenalty):
    """A penalty of 0 on the union of `preferred` points and boxes, and ½ log n elsewhere.

    Raises:
        InputError: `preferred` is empty or contains an invalid point.
    """

    def __init__(self, *preferred: Box | Values) -> None:
        if not preferred:
            raise InputError("preferred is empty")
        self.regions = [as_box(region) for region in preferred]

    def complexity(self, theta: Values) -> float:
        return 0.0 if any(theta in region for region in self.regions) else 0.5


class NestedFamilies(StepPenalty):
    """The penalty k(θ) log n, where k is the complexity of the smallest family that contains θ.

    Args:
        *families: Nested points or boxes, smallest first.
        complexities: One non-decreasing value per family, by default 1, 2, …. A θ outside all
            families has the last complexity plus 1.

    Raises:
        InputError: `families` is empty or not nested, or `complexities` is invalid.
    """

    def __init__(
        self, *families: Box | Values, complexities: Sequence[float] | None = None
    ) -> None:
        if not families:
            raise InputError("families is empty")
        self.regions = [as_box(family) for family in families]
        if not all(map(Box.contains_box, self.regions[1:], self.regions)):
            raise InputError(
                f"families must be nested, with the smallest first, not {self.regions}"
            )
        values = range(1, len(families) + 1) if complexities is None else complexities
        self.complexities = checks.as_finite(values, "complexities", ndim=1)
        if len(self.complexities) != len(families) or (np.diff(self.complexities) < 0).any():
            raise InputError(
                f"complexities must be {len(families)} non-decreasing numbers, one per family,"
                f" not {self.complexities.tolist()}"
            )

    def complexity(self, theta: Values) -> float:
        for region, complexity in zip(self.regions, self.complexities, strict=True):
            if theta in region:
                return float(complexity)
        return float(self.complexities[-1]) + 1
