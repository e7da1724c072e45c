"""ln Q(B(x, D)): the probability that a word from Q is within mean distortion D of x.

It decays like exp(−n R), far below the smallest float. So the discrete and Gaussian algorithms sum
only where the ball's mass is concentrated, and keep the remaining factor as a log.
"""

import math
from fractions import Fraction

import numpy as np
from scipy import fft
from scipy.special import chndtr, erfcx, gammaln, log_ndtr, logsumexp, xlogy

from bitfold.errors import InputError
from bitfold.theory.continuous import Gaussian
from bitfold.theory.distortion import (
    LEVEL_ROUNDING,
    LOG_NEGLIGIBLE,
    TiltSolver,
    compute_gaussian_tilt,
)

MAX_DENOMINATOR = 1000
MAX_POINTS = 1 << 24  # The maximum size of one Fourier transform.
MAX_DIRECT_TERMS = 1 << 28
FFT_NOISE_FLOOR = 1e-6  # A smaller sum of the transform's values may be its rounding error.
NEGLIGIBLE = 1e-22  # The cutoff for the tilted distribution and for its transform.
# At MAX_SLOPE only the nearest symbols have weight; MIN_SLOPE barely tilts the widest row.
MAX_SLOPE, MIN_SLOPE, SLOPE_RATIO = 40.0, 0.01, 1.25
MAX_SERIES_PEAK = 1e7  # Above this, the saddle point is more accurate than the series.


def scale_distortions_to_integers(distortion: np.ndarray) -> tuple[np.ndarray, float]:
    """Return `distortion` scaled to coprime integers, and the distortion of one unit.

    Raises:
        InputError: The entries have no common denominator up to `MAX_DENOMINATOR`.
    """
    denominator = 1
    for value in np.unique(distortion[np.isfinite(distortion)]).tolist():
        fraction = Fraction(value).limit_denominator(MAX_DENOMINATOR)
        denominator = math.lcm(denominator, fraction.denominator)
        if denominator > MAX_DENOMINATOR or not math.isclose(fraction, value) or value > 2**40:
            raise InputError(
                "distortion must contain integers up to 2⁴⁰, or fractions with a common"
                f" denominator up to {MAX_DENOMINATOR}, but contains {value:g}: round it"
            )
    integer_distortions = np.rint(distortion * denominator)
    factor = (
        int(np.gcd.reduce(integer_distortions[np.isfinite(integer_distortions)].astype(np.int64)))
        or 1
    )
    return integer_distortions / factor, factor / denominator


def compute_ball_radius(length: int, level: float, unit: float) -> int:
    """Return ⌊`length` · `level` / `unit`⌋, with a tolerance for floating-point rounding.

    This is the maximum total distortion of `length` symbols at mean distortion `level`, in the
    `unit` that `scale_distortions_to_integers` returns.
    """
    return math.floor(min(length * level / unit * (1 + LEVEL_ROUNDING), 2**62))


class BallEstimator:
    """Estimates `compute_finite_log_ball` for many strings, in linear time.

    Chernoff's bound exp(−λ · radius) · Π E exp(λ d(x_i, Y)) is minimized over a geometric grid of
    slopes λ < 0, and multiplied by Bahadur and Rao's factor for the variance at that slope.

    Args:
        q: The reproduction probabilities, (code_size,).
        integer_distortions: d[x, y] in integer units, (source_size, code_size).
    """

    def __init__(self, q: np.ndarray, integer_distortions: np.ndarray) -> None:
        integer_distortions, q = integer_distortions[:, q > 0], q[q > 0]
        self._row_minima = integer_distortions.min(axis=1)
        allowed = np.isfinite(integer_distortions)
        excess = np.subtract(
            integer_distortions,
            self._row_minima[:, None],
            np.zeros(integer_distortions.shape),
            where=allowed,
        )
        # Avoids a total of 0 in unreachable rows.
        allowed |= np.isinf(self._row_minima)[:, None]
        slope_count = math.log(MAX_SLOPE / MIN_SLOPE * excess.max(initial=1), SLOPE_RATIO)
        self._slopes = -MAX_SLOPE / SLOPE_RATIO ** np.arange(slope_count)
        self._log_totals, self._variances = np.empty(
            (2, len(self._slopes), len(integer_distortions))
        )
        for slope_index, slope in enumerate(self._slopes):
            kernel = np.exp(np.maximum(slope * excess, LOG_NEGLIGIBLE)) * allowed
            totals, first_moments, second_moments = (
                kernel * excess**power @ q for power in range(3)
            )
            self._log_totals[slope_index] = np.log(totals)
            self._variances[slope_index] = (
                second_moments / totals - (first_moments / totals) ** 2
            ).clip(0)

    def estimate_log_probabilities(self, strings: np.ndarray, radius: int) -> np.ndarray:
        """Estimate ln Q(B) for `strings` (count, length) at the total distortion `radius`.

        Returns:
            An array (count,), which is −∞ exactly where Q(B) is 0.
        """
        slack = radius - self._row_minima[strings].sum(axis=1)
        bounds, best = np.full(len(strings), math.inf), np.zeros(len(strings), np.intp)
        for slope_index, slope in enumerate(self._slopes):
            bound = self._log_totals[slope_index][strings].sum(axis=1) - slope * slack.clip(0)
            best[bound < bounds], bounds = slope_index, np.minimum(bound, bounds)
        deviations = np.sqrt(self._variances[best[:, None], strings].sum(axis=1))
        factors = erfcx(-np.expm1(self._slopes[best]) * deviations / math.sqrt(2)) / 2
        return np.where(slack < 0, -math.inf, np.minimum(bounds, 0) + np.log(factors))


def compute_finite_log_ball(
    counts: np.ndarray, q: np.ndarray, integer_distortions: np.ndarray, radius: int
) -> float:
    """Return ln P(Σ d(x_i, Y_i) ≤ `radius`) for independent Y_i from `q`.

    Args:
        counts: The count of each symbol in x, (source_size,).
        q: The reproduction probabilities, (code_size,).
        integer_distortions: d[x, y] in integer units, (source_size, code_size).
        radius: The maximum total distortion, in the same units.

    Raises:
        InputError: The convolution exceeds `MAX_POINTS` or `MAX_DIRECT_TERMS`.
    """
    integer_distortions, counts, q = (
        integer_distortions[counts > 0][:, q > 0],
        counts[counts > 0],
        q[q > 0],
    )
    row_minima = integer_distortions.min(axis=1, keepdims=True)
    if counts @ row_minima[:, 0] > radius:
        return -math.inf
    radius -= int(counts @ row_minima[:, 0])
    excess = np.where(
        integer_distortions - row_minima > radius, math.inf, integer_distortions - row_minima
    )

    # Tilt Q until the sum's mean is the radius, so that the mass is concentrated near the radius.
    length = int(counts.sum())
    budget = TiltSolver(counts / length, excess, radius / length)
    tilt, steps = budget.solve_tilt(q), budget.excess.astype(np.int64)
    if counts @ steps.max(axis=1).astype(np.float64) <= radius:
        return -length * tilt.nats
    sums, probabilities = _compute_sum_distribution(
        counts, steps, q * tilt.kernel / tilt.totals[:, None]
    )
    is_in_ball = sums <= radius
    tilted_mass = float(
        probabilities[is_in_ball] @ np.exp(tilt.slope * (radius - sums[is_in_ball]))
    )
    if tilted_mass < FFT_NOISE_FLOOR:
        return _compute_direct_log_ball(counts, q, excess, radius)
    return min(0.0, math.log(tilted_mass) - length * tilt.nats)


def _compute_sum_distribution(
    counts: np.ndarray, steps: np.ndarray, probabilities: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The likely values of a sum with `counts[a]` terms from row a, and their probabilities.

    The convolution is circular, over a window that by Bernstein's inequality misses under e⁻⁴⁰.
    """
    steps = np.where(probabilities * counts.sum() < NEGLIGIBLE, 0, steps)
    means = np.vecdot(probabilities, steps)
    variance = counts @ np.vecdot(probabilities, (steps - means[:, None]) ** 2)
    center, half_width = counts @ means, 9 * math.sqrt(variance) + 27 * int(steps.max())
    first = max(0, math.floor(center - half_width))
    last = math.ceil(min(center + half_width, counts @ steps.max(axis=1).astype(np.float64)))
    if last - first >= MAX_POINTS:
        raise InputError(
            f"distortion needs {last - first + 1:,} FFT points, over the limit of {MAX_POINTS:,}:"
            " round it more coarsely"
        )
    size = fft.next_fast_len(last - first + 1, real=True)
    # A long sum has few significant frequencies after the first rows. Evaluate those directly.
    active_frequencies, product = np.arange(size // 2 + 1), np.ones(size // 2 + 1, np.complex128)
    for count, row, weights in zip(counts, steps, probabilities, strict=True):
        if len(active_frequencies) * len(row) < size:
            product *= (
                np.exp(np.outer(active_frequencies, row) % size * (-2j * math.pi / size)) @ weights
            ) ** count
        else:
            product *= fft.rfft(np.bincount(row % size, weights, size))[active_frequencies] ** count
        is_significant = np.abs(product) > NEGLIGIBLE
        active_frequencies, product = active_frequencies[is_significant], product[is_significant]
    spectrum = np.zeros(size // 2 + 1, np.complex128)
    spectrum[active_frequencies] = product
    sums = np.arange(first, last + 1)
    return sums, fft.irfft(spectrum, size)[sums % size]


def _compute_direct_log_ball(
    counts: np.ndarray, q: np.ndarray, excess: np.ndarray, radius: int
) -> float:
    """Convolve term by term in the log domain, for sums with wide gaps below `radius`."""
    term_count = counts.sum() * len(q) * (radius + 1.0)
    if term_count > MAX_DIRECT_TERMS:
        raise InputError(
            f"distortion needs {term_count:,.0f} convolution terms, over the limit of"
            f" {MAX_DIRECT_TERMS:,}: round it more coarsely"
        )
    logs = np.where(np.arange(radius + 1) == 0, 0, -math.inf)
    for row in np.repeat(excess, counts, axis=0):
        previous_logs, logs = logs, np.full_like(logs, -math.inf)
        for step, probability in zip(row, q, strict=True):
            if step <= radius:
                tail = logs[int(step) :]
                np.logaddexp(tail, previous_logs[: len(tail)] + math.log(probability), out=tail)
    return float(logsumexp(logs))


def compute_gaussian_log_ball(length: int, sample: Gaussian, q: Gaussian, level: float) -> float:
    """Return ln P(Σ (x_i − Y_i)² ≤ `length` · `level`) for independent Y_i from `q`.

    x has `length` elements, with the mean and variance of `sample`. The probability is a noncentral
    chi-square distribution function. With π(k; μ) = e^−μ μ^k / k!, it equals Σ_m π(n/2 + m; edge)
    Σ_{j ≤ m} π(j; offset), whose significant terms are near one peak.
    """
    second_moment = sample.second_moment_about(q.mean)
    if not q.variance:
        return 0.0 if second_moment <= level else -math.inf
    if not level:
        return -math.inf
    half = length / 2
    edge, offset = half * level / q.variance, half * second_moment / q.variance
    nats, precision_ratio = compute_gaussian_tilt(second_moment, q.variance, level)
    peak = offset / precision_ratio
    if max(peak, min(offset, edge)) > MAX_SERIES_PEAK:
        return _approximate_saddle_log_ball(
            length, nats, precision_ratio, second_moment / q.variance
        )
    if precision_ratio <= 1:  # The ball contains about half of the mass or more.
        return 0.0 if length * nats > 750 else math.log(chndtr(2 * edge, length, 2 * offset))
    half_width = 12 * math.sqrt(half + peak) + 50
    terms = np.arange(max(0, math.floor(peak - half_width)), peak + half_width)
    log_cdf = np.logaddexp.accumulate(_log_poisson(terms, offset))
    return float(np.logaddexp.reduce(_log_poisson(half + terms, edge) + log_cdf))


def _log_poisson(k: np.ndarray, mean: float) -> np.ndarray:
    return xlogy(k, mean) - mean - gammaln(k + 1)


def _approximate_saddle_log_ball(
    length: int, nats: float, precision_ratio: float, ratio: float
) -> float:
    """Barndorff-Nielsen's formula, whose relative error is about 1 / peak."""
    root = math.copysign(math.sqrt(2 * length * max(nats, 0)), 1 - precision_ratio)
    score = (1 / precision_ratio - 1) * math.sqrt(length * (0.5 + ratio / precision_ratio))
    return float(log_ndtr(root + math.log(score / root) / root if abs(root) > 1e-3 else root))
