import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy import optimize, special

from bitfold import BitfoldError, theory
from bitfold.errors import ConvergenceError
from bitfold.theory import Gaussian, channel_capacity, lossy_rate, normalize, rate_distortion

seeds = st.integers(0, 2**32)
Z_CHANNEL = [[1, 0], [0.5, 0.5]]


def test_known_capacities():
    assert channel_capacity([[0.9, 0.1], [0.1, 0.9]]).bits == approx(0.5310, abs=5e-5)
    z = channel_capacity(Z_CHANNEL)
    assert z.bits == approx(0.3219, abs=5e-5)
    assert z.input_distribution == approx([0.6, 0.4], abs=1e-4)
    approximate = channel_capacity(Z_CHANNEL, tolerance=0.03)
    assert approximate.bits < math.log2(1.25) < approximate.bits + approximate.error_bits
    assert channel_capacity([[0.3, 0.7, 0]] * 2).bits == approx(0)


@given(seeds)
def test_capacity_is_achieved_and_is_upper_bound(seed):
    generator = np.random.default_rng(seed)
    channel = generator.dirichlet([0.2] * 4, size=6)
    capacity = channel_capacity(channel)
    best, other = capacity.input_distribution, generator.dirichlet([1] * 6)
    assert theory.mutual_information(best[:, None] * channel) == approx(capacity.bits)
    assert theory.mutual_information(other[:, None] * channel) <= capacity.bits + 1e-6


def test_known_rates():
    bernoulli = rate_distortion([0.7, 0.3], [[0, 1], [1, 0]], 0.1)
    assert bernoulli.bits == approx(0.4123, abs=5e-5)
    assert bernoulli.coding_distribution == approx([0.75, 0.25], abs=5e-5)
    normal = rate_distortion(Gaussian(), "squared", 0.05)
    assert normal.bits == approx(2.1610, abs=5e-5)
    assert normal.coding_distribution == Gaussian(0, 0.95)
    assert lossy_rate(Gaussian(), Gaussian(0, 0.95), "squared", 0.05) == approx(normal.bits)


def test_rates_support_any_base():
    assert channel_capacity(np.eye(3), base=3).value == approx(1)
    assert rate_distortion([0.25] * 4, "hamming", 0, base=4).value == approx(1)
    normal = rate_distortion(Gaussian(), "squared", 0.25, base=math.e)
    assert (normal.value, normal.bits) == approx((math.log(2), 1))


def test_rate_distortion_curve_endpoints():
    p = [0.7, 0.3, 0]
    assert rate_distortion(p, "hamming", 0).bits == approx(theory.entropy(p))
    assert rate_distortion(p, "hamming", 0.3).bits == 0
    assert rate_distortion(p, 2 - np.eye(3), 0.9).bits == math.inf
    assert lossy_rate(p, [0.5, 0.5, 0], "hamming", 0) == approx(1)
    assert lossy_rate(p, [1, 0, 0], "hamming", 0.2) == math.inf
    assert lossy_rate(p, [1, 1e-300, 0], "hamming", 0.1, base=10) == approx(60, abs=0.1)
    assert rate_distortion(Gaussian(), "squared", 0).bits == math.inf
    assert lossy_rate(Gaussian(), Gaussian(), "squared", 2) == 0


def test_erasure_distortion_has_linear_curve():
    erasure = [[0, 1, math.inf], [math.inf, 1, 0]]
    for level in 0, 0.25, 0.9:
        assert rate_distortion([0.5, 0.5], erasure, level).bits == approx(1 - level, abs=1e-6)


@given(seeds)
def test_lossy_rate_equals_supremum_and_is_minimal_at_optimum(seed):
    generator = np.random.default_rng(seed)
    p, q = generator.dirichlet([1] * 4), generator.dirichlet([0.5] * 5)
    scale = 10.0 ** generator.integers(-9, 9)
    distortion = generator.random((4, 5))
    level = p @ distortion.min(axis=1) + generator.uniform(0.01, 0.2)

    def compute_objective(slope):
        return p @ special.logsumexp(slope * distortion, b=q, axis=1) - slope * level

    nats = -optimize.minimize_scalar(
        compute_objective, bounds=(-1e4, 0), options={"xatol": 1e-10}
    ).fun
    bits = lossy_rate(p, q, distortion * scale, level * scale)
    assert bits == approx(nats / math.log(2), abs=1e-8)
    best = rate_distortion(p, distortion * scale, level * scale)
    assert best.bits <= bits + 1e-6
    assert lossy_rate(p, best.coding_distribution, distortion, level) == approx(best.bits, abs=1e-9)


@given(seeds, st.sampled_from([0, 1e-9, 1e-3, 0.3, 0.999]))
def test_skewed_sources_and_distortions_converge(seed, fraction):
    generator = np.random.default_rng(seed)
    p, distortion = generator.dirichlet([0.05] * 5), generator.lognormal(0, 6, (5, 6))
    minimum, maximum = p @ distortion.min(axis=1), (p @ distortion).min()
    best = rate_distortion(
        p, distortion, minimum + fraction * (maximum - minimum), max_iterations=10_000
    )
    assert 0 <= best.bits <= theory.entropy(p) + 1e-6
    assert best.error_bits <= 1.01e-6


def test_gaussian_formulas_match_a_fine_grid():
    points = np.linspace(-8, 8, 65)
    p, q = normalize(np.exp(-(points**2) / 2)), normalize(np.exp(-((points - 0.5) ** 2) / 4))
    squared = (points[:, None] - points) ** 2
    formula = lossy_rate(Gaussian(), Gaussian(0.5, 2), "squared", 0.25)
    assert lossy_rate(p, q, squared, 0.25) == approx(formula, abs=1e-5)
    assert rate_distortion(p, squared, 0.25, tolerance=1e-4).bits == approx(1, abs=1e-4)


def test_iteration_limit_raises():
    with pytest.raises(ConvergenceError, match="after 2 iterations"):
        channel_capacity(Z_CHANNEL, max_iterations=2)
    with pytest.raises(ConvergenceError, match="after 2 iterations"):
        rate_distortion([0.7, 0.3], "hamming", 0.1, max_iterations=2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: channel_capacity([[1, 0.5], [0, 0.5]]), "channel must sum to 1 along axis 1"),
        (lambda: channel_capacity(Z_CHANNEL, tolerance=0), "tolerance"),
        (lambda: rate_distortion([1], [[0, 1], [1, 0]], 0.1), "distortion has shape"),
        (lambda: channel_capacity(Z_CHANNEL, base=1), "base must be above 1"),
        (lambda: rate_distortion([1], "cubic", 0.1), "distortion must be a matrix or one of"),
        (lambda: rate_distortion([1], "hamming", -1), "level must not be negative"),
        (lambda: rate_distortion(Gaussian(), "hamming", 0.1), 'distortion must be "squared"'),
        (lambda: lossy_rate(Gaussian(), [1], "squared", 0.1), "p and q must both"),
        (lambda: Gaussian(0, -1), "variance"),
    ],
)
def test_invalid_input_error_names_the_parameter(call, message):
    with pytest.raises(BitfoldError, match=message):
        call()
