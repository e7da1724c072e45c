"""The code length of a string under a lossy code (Madiman, Harrison and Kontoyiannis).

A lossy code is a distribution Q. The code length of x is about −log Q(B(x, D)), where B is the ball
of strings within mean distortion D of x.
"""

from functools import cached_property

import numpy as np

from bitfold.theory import balls, checks
from bitfold.theory.checks import Values
from bitfold.theory.continuous import Gaussian, summarize_samples
from bitfold.theory.distortion import as_level, build_distortion_matrix, validate_squared
from bitfold.theory.rates import compute_finite_rate_nats, compute_gaussian_rate_nats


class GaussianCost:
    """The code length of the real numbers `x` under any Gaussian code, at mean distortion `level`.

    Raises:
        InputError: `x` is empty or not finite, `distortion` is not "squared", or `level` is
            invalid.
    """

    def __init__(self, x: Values, distortion: Values, level: float) -> None:
        validate_squared(distortion)
        self.length, self.sample = summarize_samples(x, "x")
        self.level = as_level(level)

    def compute_exact_nats(self, q: Gaussian) -> float:
        """Return −ln Q(B(x, D)) for the code `q`."""
        return -balls.compute_gaussian_log_ball(self.length, self.sample, q, self.level)

    def approximate_nats(self, q: Gaussian) -> float:
        """Return n · R(empirical P, Q, D) in nats for `q`, the first-order code length."""
        return self.length * compute_gaussian_rate_nats(self.sample, q, self.level)


class FiniteCost:
    """The code length of the symbols `x` under any code with `code_size` reproduction symbols.

    `distortion` and `level` are as in `lossy_log_likelihood`. The constructor and the methods raise
    `InputError` for an invalid argument.
    """

    def __init__(self, x: Values, distortion: Values, level: float, code_size: int) -> None:
        self.matrix = build_distortion_matrix(distortion, None, code_size)
        symbols = checks.as_symbols(x, "x", len(self.matrix))
        self.length, self.counts = len(symbols), np.bincount(symbols, minlength=len(self.matrix))
        self.level = as_level(level)

    def compute_exact_nats(self, q: Values) -> float:
        """Return −ln Q(B(x, D)) for the probabilities `q`, (code_size,)."""
        integer_distortions, unit = self._integer_distortions
        radius = balls.compute_ball_radius(self.length, self.level, unit)
        return -balls.compute_finite_log_ball(
            self.counts, self._validate_code(q), integer_distortions, radius
        )

    def approximate_nats(self, q: Values) -> float:
        """Return the first-order code length n · R(empirical P, Q, D) in nats, for `q`."""
        source = self.counts / self.length
        return self.length * compute_finite_rate_nats(
            source, self._validate_code(q), self.matrix, self.level
        )

    @cached_property
    def _integer_distortions(self) -> tuple[np.ndarray, float]:
        return balls.scale_distortions_to_integers(self.matrix)

    def _validate_code(self, q: Values) -> np.ndarray:
        code = checks.as_probabilities(q, "q", ndim=1)
        checks.validate_same_shape(**{"q": code, "a row of distortion": self.matrix[0]})
        return code


def build_cost(x: Values, q: Values, distortion: Values, level: float) -> GaussianCost | FiniteCost:
    """Return the cost model of `x` at `distortion` and `level`, for codes of the type of `q`."""
    if isinstance(q, Gaussian):
        return GaussianCost(x, distortion, level)
    return FiniteCost(x, distortion, level, len(checks.as_probabilities(q, "q", ndim=1)))


def lossy_log_likelihood(
    x: Values, q: Values | Gaussian, distortion: Values, level: float, base: float = 2
) -> float:
    """Return log Q(B(x, D)), exactly and without underflow. It is −∞ if the ball has no mass.

    Args:
        x: The string: integer symbols, or real numbers if `q` is a `Gaussian`.
        q: The code: probabilities (code_size,), or a `Gaussian`.
        distortion: A matrix (source_size, code_size), or "hamming", "absolute" or "squared". A
            `Gaussian` requires "squared".
        level: The maximum mean distortion D.
        base: The logarithm base.

    Raises:
        InputError: An argument is invalid, or `distortion` is too fine-grained for an exact result.
    """
    return -build_cost(x, q, distortion, level).compute_exact_nats(q) / checks.get_nats_per_unit(
        base
    )
