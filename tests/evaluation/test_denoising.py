from itertools import product

import numpy as np
import pytest
import torch
from support import generate_prose

import bitfold
from bitfold import BitfoldError
from bitfold.evaluation.denoising import denoise, letter_channel
from bitfold.models.base import Batch
from bitfold.models.markov.model import MarkovModel
from bitfold.theory import transmit


def to_batch(data):
    return Batch(torch.tensor([list(data)]))


def fit_markov_model(data, order, **options):
    model = MarkovModel(order, **options)
    model.prepare([to_batch(data)])
    return model


def count_errors(actual, clean):
    return sum(a != b for a, b in zip(actual, clean, strict=True))


class OrderlessModel:
    """Wraps a model without its `order`, so that the search does not merge hypotheses."""

    def __init__(self, model):
        self.hypotheses = model.hypotheses


@pytest.mark.parametrize("order", [0, 1, 2, 3])
def test_low_orders_are_decoded_exactly(order):
    generator = np.random.default_rng(order)
    model = fit_markov_model(generator.integers(3, size=40), order, concentration=0.5)
    channel, noisy = generator.dirichlet([3] * 3, size=3), generator.integers(3, size=5)
    costs = {
        bytes(text): model.loss(to_batch(text)).bits.item() - np.log2(channel[text, noisy]).sum()
        for text in product(range(3), repeat=5)
    }
    for prior, width in (model, None), (OrderlessModel(model), 3**5):
        result = denoise(prior, bytes(noisy.tolist()), channel, width)
        assert result.exact
        assert result.bits == pytest.approx(min(costs.values()))
        assert result.bits == pytest.approx(costs[result.data])


def test_beam_search_corrects_long_text_with_and_without_merging():
    model, clean, channel = (
        fit_markov_model(generate_prose(30_000), 3),
        generate_prose(1300, seed=1),
        letter_channel(0.05),
    )
    noisy = transmit(clean, channel)
    assert 30 < count_errors(noisy, clean) < 70
    for prior in model, OrderlessModel(model):
        result = denoise(prior, noisy, channel, beam_width=8)
        assert not result.exact
        assert count_errors(result.data, clean) < count_errors(noisy, clean) * 0.4
        channel_bits = -np.log2(channel[list(result.data), list(noisy)]).sum()
        assert result.bits == pytest.approx(model.loss(to_batch(result.data)).bits + channel_bits)


def test_invalid_argument_is_named_in_the_error():
    model = fit_markov_model(b"abc", 1)
    assert denoise(model, b"", np.eye(256)).data == b""
    for arguments, message in [
        ((model, "text", np.eye(256)), "noisy must be bytes"),
        ((model, b"a", np.eye(2)), "noisy contains the byte 97"),
        ((model, b"a", np.eye(300)), "channel has 300 rows"),
        ((model, b"a", np.eye(256), 0), "beam_width"),
        ((torch.nn.Identity(), b"a", np.eye(256)), "model must predict bytes"),
    ]:
        with pytest.raises(BitfoldError, match=message):
            denoise(*arguments)


@pytest.mark.parametrize("experiment", ["gru", "text"])
def test_codec_is_accepted_as_the_prior(tiny_model, experiment):
    # The channel maps both "l" and "z" to "#". Noise starts after 1,100 bytes of clean context.
    codec, clean = bitfold.load(tiny_model(experiment)), generate_prose(1200, seed=1)
    channel = np.eye(256)
    for letter in b"lz":
        channel[letter, [letter, ord("#")]] = 0.5
    noisy = clean[:1100] + clean[1100:].replace(b"l", b"#")
    assert noisy != clean
    assert denoise(codec, noisy, channel, beam_width=2).data == clean
