"""Each distribution is normalised, and its codec charges what its float form says."""

import numpy as np
import pytest
import torch

from bitfold.coding.coders.stack import count_stack_bits, open_stack, serialize_stack
from bitfold.coding.engines.latent.codecs import LatentGrid, build_normal_codec, build_symbol_codec
from bitfold.coding.engines.latent.schedule import COARSE_GRIDS, FINE_GRID
from bitfold.models.base import BITS_PER_NAT
from bitfold.models.distributions import Bernoulli, Categorical, LogisticMixture, Normal

DISTRIBUTION_NAMES = [
    ("bernoulli", 2),
    ("categorical", 5),
    *(("mixture", n) for n in (3, 4, 17, 256, 5000)),
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def create_distribution(kind, size, count, spread=1.0, copies=1):
    def noise(*shape):
        return (spread * torch.randn(count, *shape)).repeat_interleave(copies, 0)

    if kind == "bernoulli":
        return Bernoulli(noise())
    if kind == "categorical":
        return Categorical(noise(size))
    return LogisticMixture(
        noise(5), size * (0.5 + noise(3) / 3), noise(3) + np.log(size / 30), size
    )


def measure_bits(codec, symbols):
    stack = open_stack(b"\1\0\0\0\1")
    codec.push(stack, symbols.astype(np.int32))
    bits = count_stack_bits(stack) - 32
    np.testing.assert_array_equal(codec.pop(stack), symbols)
    assert serialize_stack(stack) == b"\1\0\0\0\1"
    return bits


@pytest.mark.parametrize(("kind", "size"), DISTRIBUTION_NAMES)
def test_probabilities_sum_to_one(kind, size):
    log_probs = create_distribution(kind, size, 6, copies=size).log_prob(
        torch.arange(size).repeat(6)
    )
    np.testing.assert_allclose(log_probs.exp().view(6, size).sum(1), 1, atol=2e-4)


@pytest.mark.parametrize(("kind", "size"), DISTRIBUTION_NAMES[:5])
def test_samples_follow_the_probabilities(kind, size):
    counts = create_distribution(kind, size, 1, copies=20_000).sample().bincount(minlength=size)
    torch.manual_seed(0)
    expected = create_distribution(kind, size, 1, copies=size).log_prob(torch.arange(size)).exp()
    np.testing.assert_allclose(counts / 20_000, expected, atol=0.015)


@pytest.mark.parametrize(("kind", "size"), DISTRIBUTION_NAMES)
def test_the_codec_charges_the_information_content(kind, size):
    distribution = create_distribution(kind, size, 3000)
    symbols = distribution.sample()
    estimate = -float(distribution.log_prob(symbols).sum()) * BITS_PER_NAT
    bits = measure_bits(build_symbol_codec(distribution, (3000,), size), symbols.numpy())
    assert bits == pytest.approx(estimate, abs=3)


@pytest.mark.parametrize(("kind", "size"), DISTRIBUTION_NAMES)
@pytest.mark.parametrize("spread", [30, 1e30])
def test_symbols_of_no_probability_round_trip(kind, size, spread):
    codec = build_symbol_codec(create_distribution(kind, size, 300, spread), (300,), size)
    assert measure_bits(codec, np.random.default_rng(0).integers(size, size=300)) <= 300 * 24 * 5


def test_far_tails_have_finite_costs_and_gradients():
    means = torch.tensor([[-1e4], [1e4]], requires_grad=True)
    mixture = LogisticMixture(torch.zeros(2, 3), means, torch.full((2, 1), -4.0))
    mixture.log_prob(torch.tensor([200, 7])).sum().backward()
    assert means.grad[0] > 0 > means.grad[1]
    assert means.grad.isfinite().all()


def test_popping_a_normal_samples_it_and_takes_its_entropy():
    normal = Normal(torch.tensor(1.5), torch.tensor(-1.0))
    stack = open_stack(np.random.default_rng(0).bytes(8000) + b"\1")
    before = count_stack_bits(stack)
    values = FINE_GRID.to_values(build_normal_codec(normal, (5000,), FINE_GRID).pop(stack))
    assert (values.mean(), values.std()) == pytest.approx((1.5, np.exp(-1)), abs=0.02)
    nats = -normal.log_prob(torch.from_numpy(values)) - np.log(FINE_GRID.step)
    assert before - count_stack_bits(stack) == pytest.approx(
        float(nats.sum()) * BITS_PER_NAT, abs=3
    )


@pytest.mark.parametrize("grid", [FINE_GRID, *COARSE_GRIDS])
def test_any_pop_from_an_extreme_normal_is_undone(grid: LatentGrid):
    normal = Normal(torch.randn(200) ** 9, 20 * torch.randn(200))
    codec, initial = (
        build_normal_codec(normal, (200,), grid),
        b"\xff" * 40 + bytes(40) + b"\xff" * 40,
    )
    stack = open_stack(initial)
    symbols = codec.pop(stack)
    assert 0 <= symbols.min() <= symbols.max() < grid.size
    codec.push(stack, symbols)
    assert serialize_stack(stack) == initial


def test_the_divergence_of_normals_is_torchs():
    a, b = Normal(torch.randn(9), torch.randn(9)), Normal(torch.randn(9), torch.randn(9))
    reference = [
        torch.distributions.Normal(element.mean, element.log_scale.exp()) for element in (a, b)
    ]
    torch.testing.assert_close(a.kl_divergence(b), torch.distributions.kl_divergence(*reference))
