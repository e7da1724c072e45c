"""On models with a tractable posterior, bits-back costs −log₂ p(x) + KL(q ‖ posterior)."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bitfold.coding.coders.base import to_frequencies
from bitfold.coding.coders.bits_back import BitsBack, Layer
from bitfold.coding.coders.stack import (
    FrequencyCodec,
    count_stack_bits,
    open_stack,
    serialize_stack,
)
from bitfold.errors import DamagedFileError

PRIOR = np.array([0.5, 0.3, 0.2])
LIKELIHOOD = np.array([[0.7, 0.1, 0.1, 0.1], [0.1, 0.6, 0.2, 0.1], [0.05, 0.15, 0.3, 0.5]])
EVIDENCE = PRIOR @ LIKELIHOOD
POSTERIOR = (PRIOR[:, None] * LIKELIHOOD / EVIDENCE).T  # (x, z)
SYMBOL_COUNT = 20_000


def create_conditional_codec(probabilities):
    frequencies = to_frequencies(probabilities)
    return lambda condition: FrequencyCodec(frequencies[condition])


def create_one_layer_codec(posterior, symbol_count=SYMBOL_COUNT):
    prior = create_conditional_codec(PRIOR[None])(np.zeros(symbol_count, int))
    return BitsBack(
        [Layer(create_conditional_codec(posterior), create_conditional_codec(LIKELIHOOD))], prior
    )


def measure_net_bits(codec, symbols, initial_bytes=20_000):
    """Return the bits that pushing adds to a random stack, and assert that popping restores it."""
    initial = np.random.default_rng(1).bytes(initial_bytes) + b"\1"
    stack = open_stack(initial)
    initial_bits = count_stack_bits(stack)
    codec.push(stack, symbols)
    bits, stack = count_stack_bits(stack) - initial_bits, open_stack(serialize_stack(stack))
    np.testing.assert_array_equal(codec.pop(stack), symbols)
    assert serialize_stack(stack) == initial
    return bits


def sample_symbols(probabilities, symbol_count=SYMBOL_COUNT):
    return np.random.default_rng(0).choice(len(probabilities), symbol_count, p=probabilities)


def test_an_exact_posterior_costs_the_information_content():
    symbols = sample_symbols(EVIDENCE)
    information = -np.log2(EVIDENCE[symbols]).sum()
    assert measure_net_bits(create_one_layer_codec(POSTERIOR), symbols) == pytest.approx(
        information, abs=4
    )


@pytest.mark.parametrize("symbol", range(4))
def test_an_exact_posterior_costs_the_information_content_of_each_symbol(symbol):
    bits = measure_net_bits(create_one_layer_codec(POSTERIOR), np.full(SYMBOL_COUNT, symbol))
    assert bits == pytest.approx(-SYMBOL_COUNT * np.log2(EVIDENCE[symbol]), abs=4)


@pytest.mark.parametrize("approximate", [np.full((4, 3), 1 / 3), POSTERIOR[::-1]])
def test_an_approximate_posterior_adds_its_kl_divergence(approximate):
    symbols, log_ratio = sample_symbols(EVIDENCE), np.log2(approximate / POSTERIOR)
    divergence = (approximate * log_ratio).sum(1)
    standard_deviation = np.sqrt(
        ((approximate * log_ratio**2).sum(1) - divergence**2)[symbols].sum()
    )
    excess = (
        measure_net_bits(create_one_layer_codec(approximate), symbols)
        + np.log2(EVIDENCE[symbols]).sum()
    )
    assert excess == pytest.approx(divergence[symbols].sum(), abs=4 * standard_deviation)
    assert excess > 30 * standard_deviation


def test_a_long_chain_is_exact_on_the_initial_bits_of_two_layers():
    generator, marginal, layers = np.random.default_rng(2), PRIOR, []
    for _ in range(40):
        likelihood = generator.dirichlet(np.full(3, 4.0), 3)
        joint = marginal[:, None] * likelihood
        marginal = joint.sum(0)
        layers.insert(
            0,
            Layer(
                create_conditional_codec((joint / marginal).T), create_conditional_codec(likelihood)
            ),
        )
    symbols = sample_symbols(marginal, 1000)
    codec = BitsBack(layers, create_conditional_codec(PRIOR[None])(np.zeros(1000, int)))
    # Popping all layers before any push would need about 7,000 initial bytes.
    bits = measure_net_bits(codec, symbols, initial_bytes=400)
    assert bits == pytest.approx(-np.log2(marginal[symbols]).sum(), abs=4)


@given(st.lists(st.integers(0, 3), min_size=1, max_size=40), st.binary(max_size=9))
def test_an_underflowing_stack_round_trips(symbols, initial):
    initial, codec = initial.rstrip(b"\0"), create_one_layer_codec(POSTERIOR, len(symbols))
    stack = open_stack(initial)
    codec.push(stack, np.array(symbols))
    stack = open_stack(serialize_stack(stack))
    assert codec.pop(stack).tolist() == symbols
    assert serialize_stack(stack) == initial


def test_a_stack_cannot_end_in_a_zero_byte():
    with pytest.raises(DamagedFileError):
        open_stack(b"\1\0")
