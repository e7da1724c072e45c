"""Information measures estimated from samples.

The plug-in estimate from relative frequencies is biased: too low for entropy, and too high for
mutual information. A `correction` of "grassberger" or "miller-madow" removes most of that bias, and
"none" gives the plug-in estimate. Results are in `base`, so the default unit is bits.
"""

import math
from dataclasses import dataclass
from typing import Literal, Self, get_args

import numpy as np
from scipy.special import digamma, gammaln

from bitfold.errors import InputError
from bitfold.theory import checks
from bitfold.theory.checks import Values

type Correction = Literal["grassberger", "miller-madow", "none"]


@dataclass(frozen=True)
class Profile:
    """Counts of counts: `repeats[i]` different symbols were each seen `counts[i]` > 0 times."""

    counts: np.ndarray
    repeats: np.ndarray

    @classmethod
    def from_counts(cls, counts: np.ndarray) -> Self:
        """Return the profile of the symbol `counts`, an array of any shape."""
        return cls(*np.unique(counts[counts > 0], return_counts=True))

    @property
    def sample_count(self) -> int:
        """The total number of samples."""
        return int(self.counts @ self.repeats)

    @property
    def unseen_probability(self) -> float:
        """The Good–Turing estimate of the probability that the next symbol is new."""
        return int(self.repeats[self.counts == 1].sum()) / self.sample_count

    def entropy_nats(self, correction: Correction) -> float:
        """Return the entropy estimate ln n − Σ count · G(count) / n, in nats per symbol.

        `correction` selects G, which is ln for the plug-in estimate.

        Raises:
            InputError: `correction` is unknown.
        """
        if correction not in get_args(Correction.__value__):
            choices = ", ".join(get_args(Correction.__value__))
            raise InputError(f"correction must be one of {choices}, not {correction!r}")
        counts, samples = self.counts.astype(np.float64), self.sample_count
        logs, log_samples = np.log(counts), math.log(samples)
        if correction == "grassberger":
            # Using G(n) for ln n too makes the estimate exactly 0 for a single symbol.
            logs, log_samples = _grassberger(counts), float(_grassberger(np.float64(samples)))
        nats = float((self.repeats * counts) @ (log_samples - logs)) / samples
        if correction == "miller-madow":
            nats += (int(self.repeats.sum()) - 1) / (2 * samples)
        return nats


def _grassberger(counts: Values) -> Values:
    return math.log(2) + digamma(counts // 2 + 0.5)


def entropy_from_counts(
    counts: Values, base: float = 2, *, correction: Correction = "grassberger"
) -> float:
    """Estimate entropy in `base` from integer `counts` of any shape, with the bias `correction`.

    Raises:
        InputError: A count is negative or fractional, all are 0, or `base` or `correction` is
            invalid.
    """
    array = checks.as_weights(counts, "counts")
    if (array % 1).any():
        raise InputError(f"counts must be integers, but holds {array[array % 1 != 0][0]:g}")
    if not array.any():
        raise InputError("counts sum to 0, but must have a positive sum")
    return Profile.from_counts(array).entropy_nats(correction) / checks.get_nats_per_unit(base)


def estimate_entropy(
    samples: Values, base: float = 2, *, correction: Correction = "grassberger"
) -> float:
    """Estimate H(X) in `base` from independent `samples`, with the bias `correction`.

    `samples` contains numbers or strings, with shape (n,), or (n, d) for vector symbols.

    Raises:
        InputError: `samples` is empty or ragged, or `base` or `correction` is invalid.
    """
    counts = np.bincount(_assign_labels(samples, "samples"))
    return entropy_from_counts(counts, base, correction=correction)


def estimate_conditional_entropy(
    x: Values, y: Values, base: float = 2, *, correction: Correction = "grassberger"
) -> float:
    """Estimate H(Y | X) from the paired samples `x` and `y`, with `estimate_entropy`'s options.

    Raises:
        InputError: An argument is invalid, or `x` and `y` differ in length.
    """
    first, second = _assign_labels(x, "x"), _assign_labels(y, "y")
    checks.validate_same_shape(x=first, y=second)
    pairs = first * len(second) + second
    joint, marginal = (estimate_entropy(s, base, correction=correction) for s in (pairs, first))
    return joint - marginal


def estimate_mutual_information(
    x: Values, y: Values, base: float = 2, *, correction: Correction = "grassberger"
) -> float:
    """Estimate I(X; Y), with the arguments and errors of `estimate_conditional_entropy`.

    The estimate is nearly unbiased, so it can be slightly negative.
    """
    conditional = estimate_conditional_entropy(x, y, base, correction=correction)
    return estimate_entropy(y, base, correction=correction) - conditional


def estimate_kl_divergence(x: Values, y: Values, base: float = 2) -> float:
    """Estimate KL(p ‖ q) in `base` from discrete samples `x` (n, …) of p and `y` (m, …) of q.

    Harmonic numbers replace logs: E[H(m) − H(count)] tends to −ln q exponentially fast in m. The
    estimate is finite even if `y` lacks a symbol of `x`.

    Raises:
        InputError: An argument is invalid, or a sample of `x` and one of `y` differ in shape.
    """
    first, second = _as_discrete(x, "x"), _as_discrete(y, "y")
    checks.validate_same_shape(**{"a sample of x": first[0], "a sample of y": second[0]})
    labels = _assign_labels(np.concatenate([first, second]), "x and y")
    x_counts, y_counts = (
        np.bincount(s, minlength=len(labels)) for s in np.split(labels, [len(first)])
    )
    is_observed = x_counts > 0
    cross_entropy_terms = digamma(len(second) + 1) - digamma(y_counts[is_observed] + 1)
    entropy_terms = digamma(len(first)) - digamma(x_counts[is_observed])
    return (
        float(x_counts[is_observed] @ (cross_entropy_terms - entropy_terms))
        / len(first)
        / checks.get_nats_per_unit(base)
    )


def estimate_differential_entropy(
    samples: Values, base: float = 2, *, neighbours: int = 3
) -> float:
    """Estimate h(X) in `base` with the Kozachenko–Leonenko nearest-neighbor estimator.

    Args:
        samples: Real numbers (n,) or vectors (n, d).
        base: The logarithm base.
        neighbours: The rank k of the neighbor whose distance is used.

    Raises:
        InputError: An argument is invalid, n ≤ k, or a sample occurs more than k times.
    """
    from scipy.spatial import KDTree

    points = checks.as_finite(samples, "samples")
    if points.ndim == 0 or len(points) <= checks.as_integer("neighbours", neighbours):
        raise InputError(
            f"samples must have more than neighbours={neighbours} rows,"
            f" but has shape {points.shape}"
        )
    points = points.reshape(len(points), -1)
    radii = KDTree(points).query(points, [neighbours + 1])[0]
    if not radii.all():
        raise InputError(
            f"samples repeat a value more than neighbours={neighbours} times, so they have no"
            " density: use estimate_entropy"
        )
    count, dimensions = points.shape
    log_unit_ball = dimensions / 2 * math.log(math.pi) - gammaln(dimensions / 2 + 1)
    nats = digamma(count) - digamma(neighbours) + log_unit_ball + dimensions * np.log(radii).mean()
    return float(nats) / checks.get_nats_per_unit(base)


def _as_discrete(samples: Values, name: str) -> np.ndarray:
    array = checks.as_numpy(list(samples) if isinstance(samples, str) else samples, name)
    if array.dtype.kind == "O":  # pandas stores strings with the object dtype.
        array = checks.as_numpy(array.tolist(), name)
    if array.ndim == 0 or array.dtype.kind == "O":
        raise InputError(
            f"{name} must be a sequence of numbers or strings, or of rows of them,"
            f" but has shape {array.shape} and dtype {array.dtype}"
        )
    return checks.as_floats(array, name) if array.dtype.kind == "f" else array


def _assign_labels(samples: Values, name: str) -> np.ndarray:
    """Return a label in [0, n) for each of the n `samples`. Equal samples have equal labels."""
    array = _as_discrete(samples, name)
    return np.unique(array, return_inverse=True, axis=0 if array.ndim > 1 else None)[1].ravel()
