import math
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy import special, stats

from bitfold import BitfoldError, theory
from bitfold.theory import (
    Box,
    Family,
    Gaussian,
    NestedFamilies,
    PreferredSet,
    balls,
    lmdl,
    lossy_log_likelihood,
    mall,
    slmdl,
    small,
)


def fit_all_estimators(x, family, distortion, level, penalty):
    problem = x, family, distortion, level
    fits = mall(*problem), small(*problem), lmdl(*problem, penalty), slmdl(*problem, penalty)
    return [fit.theta for fit in fits]


@given(st.integers(0, 2**32), st.sampled_from([[0, 1, 2, 3], [0, 0.5, 1.5], [0, 1, 40, math.inf]]))
def test_balls_equal_brute_force(seed, distances):
    generator = np.random.default_rng(seed)
    x, q = generator.integers(2, size=5), generator.dirichlet([0.2] * 3)
    distortion, radius = generator.choice(distances, (2, 3)), generator.choice([0, 2, 5, 7, 39, 79])
    words = np.array(list(product(range(3), repeat=5)))
    ball_probability = q[words[distortion[x, words].sum(axis=1) <= radius]].prod(axis=1).sum()
    nats = lossy_log_likelihood(x, q, distortion, radius / 5, math.e)
    assert nats == approx(math.log(ball_probability) if ball_probability else -math.inf, abs=1e-8)
    (estimate,) = balls.BallEstimator(q, 2 * distortion).estimate_log_probabilities(
        x[None], 2 * radius
    )
    assert (estimate == -math.inf) == (not ball_probability)


def test_a_wide_gap_below_the_radius():
    # The ball's edge is far from every sum that can occur.
    bits = lossy_log_likelihood([0, 0], [1e-30, 1e-30, 1], [[0, 1, 1000]], 1999 / 2, base=10)
    assert bits == approx(math.log10(4e-30))


@pytest.mark.parametrize("n", [50, 100_000])
def test_long_hamming_balls_equal_the_binomial_tail(n):
    tail = special.logsumexp(stats.binom.logpmf(np.arange(n // 10 + 1), n, 0.5))
    x = np.arange(n) % 10 < 3
    assert lossy_log_likelihood(x, [0.5, 0.5], "hamming", 0.1, math.e) == approx(tail, abs=1e-6)


@pytest.mark.parametrize("n", [1, 2, 7, 100])
@pytest.mark.parametrize("level", [0.05, 1, 5])
def test_short_gaussian_balls_equal_scipy(n, level):
    x = np.random.default_rng(n).normal(size=n)
    expected = stats.ncx2.logcdf(n * level / 2, n, np.sum((x - 0.3) ** 2) / 2)
    assert lossy_log_likelihood(x, Gaussian(0.3, 2), "squared", level, math.e) == approx(expected)


def test_long_gaussian_balls_do_not_underflow(monkeypatch):
    n, q = 100_000, Gaussian(0, 0.95)
    x = np.resize([1, -1], n)
    nats = lossy_log_likelihood(x, q, "squared", 0.05, math.e)
    # Bahadur and Rao: the ball is exp(−n R) / (|slope| σ √(2π n)), where the slope is −1 / 2D.
    sigma = math.sqrt(2 * 0.0475**2 + 4 * 0.0475 * 0.05**2)
    expected = -n * math.log(20) / 2 - math.log(10 * sigma * math.sqrt(2 * math.pi * n))
    assert nats == approx(expected, abs=1e-4)
    monkeypatch.setattr(balls, "MAX_SERIES_PEAK", 0)
    assert lossy_log_likelihood(x, q, "squared", 0.05, math.e) == approx(nats, abs=1e-5)


@pytest.mark.parametrize("variance", [1e-20, 1e-9, 1e-3, 1e20])
def test_extreme_variances_match_an_interval(variance):
    deviation = math.sqrt(variance)
    near, far = special.log_ndtr([-0.5 / deviation, -1.5 / deviation])
    expected = near + math.log(-math.expm1(far - near))
    nats = lossy_log_likelihood([1], Gaussian(0, variance), "squared", 0.25, math.e)
    assert nats == approx(expected)


def test_only_penalized_estimators_select_preferred_variance():
    generator, problem = np.random.default_rng(0), (Family.gaussian_variance(), "squared", 0.05)
    samples = generator.normal(size=(40, 10_000))
    thetas = np.array([fit_all_estimators(x, *problem, PreferredSet(0.95)) for x in samples])
    assert thetas.mean(axis=0) == approx([0.95] * 4, abs=0.01)
    assert thetas[:, 1] == approx((samples**2).mean(axis=1) - 0.05, abs=1e-6)
    selected_fraction = (thetas == 0.95).mean(axis=0)
    assert selected_fraction[:2].max() == 0
    assert selected_fraction[2:].min() >= 0.95
    for x in samples[:5] * math.sqrt(1.5):
        assert fit_all_estimators(x, *problem, PreferredSet(0.95)) == approx([1.45] * 4, abs=0.08)


def test_only_penalized_estimators_select_smallest_family():
    # Q* = (P − D/2) / (1 − 3D/2) has equal last two entries, as the middle family has.
    penalty = NestedFamilies([1 / 3, 0.5], Box([0, 0.5], [1, 0.5]))
    generator = np.random.default_rng(0)
    for x in generator.choice(3, (4, 5000), p=[0.5, 0.25, 0.25]):
        thetas = fit_all_estimators(x, Family.categorical(3), "hamming", 0.1, penalty)
        assert [penalty.complexity(theta) for theta in thetas] == [3, 3, 2, 2]
        best = theory.rate_distortion(np.bincount(x) / len(x), "hamming", 0.1).coding_distribution
        assert Family.categorical(3).member(thetas[1]) == approx(best, abs=1e-4)


def test_any_penalty_in_any_base():
    x = np.arange(1000) % 10 < 3
    problem = x, Family.bernoulli(), "hamming", 0.1
    assert small(*problem).theta == approx(0.25, abs=1e-6)
    in_bits = slmdl(*problem, lambda theta, n: n * theta)
    in_nats = slmdl(*problem, lambda theta, n: n * theta * math.log(2), math.e)
    assert in_bits.theta < 0.2
    assert in_nats.theta == approx(in_bits.theta, abs=1e-6)
    assert in_nats.cost == approx(in_bits.cost * math.log(2))
    assert lmdl(*problem, PreferredSet(0.9), base=10).penalty == approx(1.5)
    assert slmdl(*problem, PreferredSet(Box(0.26, 0.5))).theta == 0.26
    ridge = slmdl(x, Family.gaussian(), "squared", 0.1, lambda theta, n: 1e9 * theta[0] ** 2)
    assert ridge.theta == approx([0, 0.2], abs=1e-3)


@pytest.mark.parametrize("scale", [1e-4, 1, 1e6])
def test_mean_and_variance_at_any_scale(scale):
    x = np.random.default_rng(0).normal(5, 1, 2000) * scale
    for estimator in small, mall:
        fit = estimator(x, Family.gaussian(), "squared", 0.3 * scale**2).distribution
        assert (fit.mean, fit.variance) == approx((x.mean(), x.var() - 0.3 * scale**2), rel=3e-3)


def test_many_parameters():
    x = np.random.default_rng(0).integers(24, size=5000)
    best = theory.rate_distortion(np.bincount(x) / len(x), "squared", 4)
    assert small(x, Family.categorical(24), "squared", 4).cost == approx(
        len(x) * best.bits, abs=0.01
    )


def test_optimum_on_family_boundary():
    x = np.repeat(np.arange(6), [400, 300, 200, 90, 10, 0])
    best = theory.rate_distortion(np.bincount(x, minlength=6) / 1000, "hamming", 0.2)
    assert small(x, Family.categorical(6), "hamming", 0.2).cost == approx(
        1000 * best.bits, abs=0.01
    )
    assert mall([0.1, -0.1], Family.gaussian_variance(), "squared", 0.5).theta == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: lossy_log_likelihood([2], [0.5, 0.5], "hamming", 0.1),
            "x must hold integers.*holds 2",
        ),
        (
            lambda: lossy_log_likelihood([0], [1], [[math.pi]], 4),
            "distortion must contain int.*3.14",
        ),
        (lambda: mall([], Family.bernoulli(), "hamming", 0.1), "x is empty"),
        (lambda: small([0], Family.bernoulli(), [[1, 2]], 0.5), "no code"),
        (lambda: slmdl([0], Family.bernoulli(), "hamming", 0, PreferredSet(2)), "outside"),
        (lambda: NestedFamilies(Box(0, 1), 0.5), "families must be nested"),
        (lambda: Box(1, 0), "low ≤ high"),
    ],
)
def test_invalid_input_error_names_the_parameter(call, message):
    with pytest.raises(BitfoldError, match=message):
        call()
