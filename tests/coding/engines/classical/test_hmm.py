import contextlib
import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from bitfold.coding.codec import Codec
from bitfold.coding.engines.hmm import HiddenMarkovEngine
from bitfold.coding.store.model_file import ModelFile
from bitfold.errors import ConfigError, DamagedFileError, InputError, ModelError
from bitfold.file_io.datasets.synthetic import make_source
from bitfold.models.base import Batch
from bitfold.models.hmm import HiddenMarkovModel


def build_random_model(states, size, sharpness=2):
    torch.manual_seed(0)
    model = HiddenMarkovModel(states, size, "sequence")
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=sharpness)
    return model


def draw_sample(model, length):
    chain = model.build_chain()
    source = make_source("hmm", transition=chain.transition, emission=chain.likelihoods.T)
    return source.sample(length, np.random.default_rng(0))


def test_inference_equals_brute_force():
    model, symbols = build_random_model(3, 4), [0, 3, 3, 1, 2]
    paths = torch.tensor(list(itertools.product(range(3), repeat=5)))
    joint = (
        model.initial.log_softmax(-1)[paths[:, 0]]
        + model.transition.log_softmax(-1)[paths[:, :-1], paths[:, 1:]].sum(1)
        + model.emission.log_softmax(-1)[paths, torch.tensor(symbols)].sum(1)
    )
    bits = -joint.logsumexp(0) / math.log(2)
    posteriors = (joint.softmax(0)[:, None, None] * torch.eye(3)[paths]).sum(0)
    assert model.information_content(symbols) == pytest.approx(bits.item())
    assert np.allclose(model.posteriors(symbols), posteriors.detach(), atol=1e-6)
    assert model.viterbi(symbols).tolist() == paths[joint.argmax()].tolist()
    loss = model.loss(Batch(torch.tensor([symbols] * 2))).bits
    assert loss.item() == pytest.approx(2 * bits.item())
    gradients = [torch.autograd.grad(x, list(model.parameters())) for x in (loss, 2 * bits)]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)
    following = model.hypotheses(bytes(symbols[:-1])).log_probabilities()[0, symbols[-1]]
    shorter = model.information_content(symbols[:-1])
    assert shorter - following / math.log(2) == pytest.approx(bits.item())


def test_ten_million_symbols_do_not_underflow():
    model, period = build_random_model(2, 3), np.array([0, 1, 2, 2], np.uint8)
    step = np.diff([model.information_content(np.tile(period, n)) for n in (1000, 1001)])[0]
    long = np.tile(period, 2_500_000)
    assert model.information_content(long) == pytest.approx(2_500_000 * step, rel=1e-5)
    assert np.allclose(model.posteriors(long[:100_000]).sum(axis=1), 1)


def test_the_start_is_already_near_a_small_source():
    source = make_source("hmm", states=4, concentration=0.15, seed=3)
    symbols = source.sample(20_000, np.random.default_rng(0))
    model = build_random_model(4, 8)
    model.prepare([Batch(torch.from_numpy(symbols.astype(np.int64)))])
    expected = source.information_content(symbols)
    assert model.information_content(symbols) == pytest.approx(expected, rel=0.005)


@pytest.mark.parametrize("coder", ["range", "ans", "bits_back"])
@pytest.mark.parametrize(("states", "size"), [(5, 3), (20, 300)])
def test_predictions_and_bits_back_reach_the_information_content(check_coding, coder, states, size):
    model = build_random_model(states, size)
    symbols = draw_sample(model, 1500)
    payload, estimate = check_coding(model, symbols, coder)
    bits = model.information_content(symbols)
    assert estimate.model_bits == pytest.approx(bits)
    assert estimate.rounded_bits == pytest.approx(bits, rel=1e-4)
    assert bits - 32 < 8 * len(payload) < bits + 64


@pytest.mark.usefixtures("short_lanes")
@pytest.mark.parametrize("coder", HiddenMarkovEngine.coders)
@pytest.mark.parametrize(("states", "size", "sharpness"), [(1, 1, 1), (1, 2, 1), (2, 17, 60)])
def test_unlikely_symbols_round_trip_in_uneven_lanes(check_coding, coder, states, size, sharpness):
    model = build_random_model(states, size, sharpness)
    check_coding(model, np.random.default_rng(0).integers(size, size=1003), coder)
    check_coding(model, draw_sample(model, 200), coder)  # So cheap that the stack can run dry.
    check_coding(model, [size - 1], coder)


def test_bad_input_is_named():
    with pytest.raises(InputError, match="found 4 at position 1"):
        build_random_model(2, 4).viterbi([0, 4])
    with pytest.raises(ConfigError, match="states"):
        HiddenMarkovModel(states=0)
    assert build_random_model(2, 4).posteriors([]).shape == (0, 2)


def test_malformed_models_and_payloads_do_not_crash():
    file, random = ModelFile.from_model(build_random_model(3, 17)), np.random.default_rng(0)
    for malformed in [
        replace(file, arguments=file.arguments | {"states": 1 << 30}),
        replace(file, arguments=file.arguments | {"alphabet_size": 18}),
        replace(file, frozen=file.frozen | {"initial": np.zeros(3, np.uint32)}),
    ]:
        with pytest.raises(ModelError):
            Codec(malformed)
    codec = Codec(file)
    for coder, size in itertools.product(codec.engine.coders, [0, 4, 64]):
        for payload in (b"\1" + random.bytes(size), b"\2" + b"\xff" * size):
            with contextlib.suppress(DamagedFileError):
                assert codec.engine.decode(payload, (99,), codec.options(coder=coder)).max() < 17
