import contextlib
import math
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bitfold.coding.codec import Codec
from bitfold.coding.coders import ENCODERS
from bitfold.coding.store.model_file import ModelFile
from bitfold.errors import ConfigError, DamagedFileError, InputError, ModelError
from bitfold.file_io.datasets.synthetic import make_source
from bitfold.models.base import Batch
from bitfold.models.markov import ngrams
from bitfold.models.markov.model import MarkovModel


def draw_symbols(source, length, seed=0):
    return source.sample(length, np.random.default_rng(seed))


def draw_skewed(size, length, seed=0):
    return np.random.default_rng(seed).zipf(1.5, length) * 7 % size


class Reference:
    """The model's formula on dictionaries."""

    def __init__(self, model, training):
        self.size, self.alphas = model.alphabet_size, model.concentrations.tolist()
        self.order, self.counts = model.order, defaultdict(Counter)
        ring = np.resize(training, len(training) + self.order).tolist()
        for offset in range(len(training)):
            self.learn(tuple(ring[offset : offset + self.order]), ring[offset + self.order])

    def learn(self, context, symbol):
        self.counts[context][symbol] += 1
        if context and self.counts[context][symbol] == 1:
            self.learn(context[1:], symbol)

    def get_probability(self, context, symbol):
        shorter = self.get_probability(context[1:], symbol) if context else 1 / self.size
        counts, alpha = self.counts[context], self.alphas[len(context)]
        return (counts[symbol] + alpha * shorter) / (counts.total() + alpha)

    def compute_bits(self, symbols, adaptive=False):
        for offset, symbol in enumerate(symbols):
            context = tuple(symbols[max(0, offset - self.order) : offset])
            yield -math.log2(self.get_probability(context, symbol))
            if adaptive:
                self.learn(context, symbol)


@given(
    st.lists(st.lists(st.sampled_from([0, 1, 2]), max_size=12), min_size=1, max_size=4),
    st.sampled_from([3, 256, 65536]),
    st.integers(1, 10),
)
def test_ngrams_are_those_of_the_ring(chunks, size, length):
    chunks = [np.array(chunk, np.int64) * (size - 1) // 2 for chunk in chunks]
    full = np.concatenate(chunks)
    ring, grams = np.resize(full, len(full) + length).tolist(), [()]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ngrams, "_SORT_BYTES", 40)
        levels = ngrams.count_ngrams(chunks, size, length)
    for n, level in enumerate(levels, 1):
        grams = [(*grams[c], s) for c, s in zip(level.contexts, level.symbols, strict=True)]
        expected = Counter(tuple(ring[offset : offset + n]) for offset in range(len(full)))
        assert list(zip(grams, level.counts, strict=True)) == sorted(expected.items())


@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize(("size", "order"), [(2, 5), (40, 0), (40, 2), (256, 9), (65536, 4)])
def test_coder_and_float_model_follow_the_formula(fit, check_coding, size, order, adaptive):
    training, symbols = draw_skewed(size, 300), draw_skewed(size, 400, seed=1).tolist()
    model = fit(training, size, order=order, adaptive=adaptive, concentration=3)
    frozen = sum(Reference(model, training).compute_bits(symbols))
    assert model.loss(Batch(torch.tensor([symbols]))).bits == pytest.approx(frozen)
    expected = list(Reference(model, training).compute_bits(symbols, adaptive))
    payload, estimate = check_coding(model, symbols)
    assert estimate.symbol_bits == pytest.approx(expected, abs=1e-4)
    assert 8 * len(payload) < estimate.model_bits * 1.001 + 64


def test_hypotheses_follow_the_formula(fit):
    training = draw_skewed(9, 200)
    model = fit(training, 9, order=2, concentration=2)
    hypotheses, reference = model.hypotheses(bytes([1, 7, 5])), Reference(model, training)
    hypotheses.extend(np.array([0, 0, 0]), np.array([7, 5, 0]))
    expected = [[reference.get_probability((5, last), s) for s in range(9)] for last in (7, 5, 0)]
    assert np.allclose(np.exp(hypotheses.log_probabilities()), expected)


def test_the_evidence_of_order_zero_is_the_product_of_its_predictions(fit):
    symbols, seen, bits = draw_skewed(5, 100), Counter(), 0
    for offset, symbol in enumerate(symbols):
        bits -= math.log2((seen[symbol] + 2 / 5) / (offset + 2))
        seen[symbol] += 1
    assert fit(symbols, 5, order=0, concentration=2).evidence[0].bits == pytest.approx(bits)


@pytest.mark.parametrize("order", range(4))
@pytest.mark.parametrize(("size", "concentration"), [(4, 0.5), (6, 10)])
def test_auto_finds_the_order_and_the_rate_of_a_source(fit, order, size, concentration):
    source = make_source("markov", alphabet_size=size, order=order, concentration=concentration)
    model, test = (
        fit(draw_symbols(source, 100_000), size, max_order=6),
        draw_symbols(source, 30_000, seed=1),
    )
    assert model.order == model.arguments["order"] == order
    bits = model.loss(Batch(torch.from_numpy(test.astype(np.int64))[None])).bits
    assert bits == pytest.approx(source.information_content(test), rel=0.005)


@pytest.mark.parametrize("size", [2, 4, 256])
def test_auto_finds_no_order_in_noise(fit, size):
    assert fit(np.random.default_rng(0).integers(size, size=60_000), size).order == 0


def test_auto_finds_no_order_in_a_shuffle_of_a_wide_alphabet(fit):
    assert fit(np.random.default_rng(0).permutation(65536), 65536).order == 0


@pytest.mark.usefixtures("short_lanes")
@pytest.mark.parametrize("coder", ENCODERS)
@pytest.mark.parametrize("adaptive", [False, True])
def test_what_training_never_saw_round_trips_in_uneven_lanes(fit, check_coding, coder, adaptive):
    model = fit([1, 2, 3] * 20, 300, order=2, adaptive=adaptive)
    check_coding(model, draw_skewed(300, 1003), coder)
    check_coding(model, [299], coder)
    assert check_coding(fit([0] * 5, 1, adaptive=adaptive), [0] * 99, coder)[0] == b"\1"


def test_an_untrained_model_learns_while_coding_until_its_memory_is_full(check_coding, monkeypatch):
    model = MarkovModel(order=2, adaptive=True, alphabet_size=50, domain="sequence")
    symbols = np.tile(np.random.default_rng(0).integers(50, size=100), 10)
    large_model = check_coding(model, symbols)[1].model_bits
    monkeypatch.setattr("bitfold.coding.engines.markov.context_tree.MAX_LEARNED_NGRAMS", 60)
    full = check_coding(model, symbols)[1]
    assert large_model < 2000 < full.model_bits
    assert (full.symbol_bits[-100:] == full.symbol_bits[-200:-100]).all()


def test_bad_input_is_named(fit):
    codec = Codec(ModelFile.from_model(fit([0, 1, 2], 3)))
    with pytest.raises(InputError, match="found 3 at position 2"):
        codec.compress(np.array([0, 1, 3]))
    with pytest.raises(ConfigError, match="range, ans, huffman, shannon"):
        codec.compress(np.array([0]), coder="bits_back")
    for name, value in [("order", -1), ("order", "best"), ("concentration", 0), ("adaptive", 2)]:
        with pytest.raises(ConfigError, match=name):
            MarkovModel(**{name: value})


def test_malformed_models_and_payloads_do_not_crash(fit):
    file = ModelFile.from_model(fit(draw_skewed(20, 60), 20, order=2, adaptive=True))
    random, rejected = np.random.default_rng(0), 0
    for _ in range(200):
        frozen = {name: array.copy() for name, array in file.frozen.items()}
        raw = frozen[random.choice(list(frozen))].view(np.uint8)
        raw[random.integers(len(raw))] ^= 1 << random.integers(8)
        try:
            codec = Codec(replace(file, frozen=frozen))
        except ModelError:
            rejected += 1
            continue
        options = codec.options(coder=random.choice(codec.engine.coders))
        with contextlib.suppress(DamagedFileError):
            assert codec.engine.decode(b"\2" + random.bytes(32), (30,), options).max() < 20
    assert 50 < rejected < 200
    for malformed in [
        {"sizes": [1 << 40]},
        {"sizes": None},
        {"adaptive": 1},
        {"of_a_later_release": 1},
        {"alphabet_size": 3},
        {"domain": "image"},
    ]:
        with pytest.raises(ModelError):
            Codec(replace(file, arguments=file.arguments | malformed))
