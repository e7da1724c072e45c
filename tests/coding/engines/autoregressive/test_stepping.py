"""The engine of autoregressive models: lanes, alphabets, coders and forged payloads."""

import contextvars
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, strategies

import bitfold
from bitfold.coding.codec import Codec
from bitfold.coding.coders import ENCODERS, SYMBOL_CODES
from bitfold.coding.container.fields import pack_varint
from bitfold.coding.engine import PROGRESS_CALLBACK, Options
from bitfold.coding.engines.autoregressive.fused import FusedNetwork
from bitfold.coding.engines.autoregressive.general import ModuleNetwork
from bitfold.coding.engines.autoregressive.lane_coder import LaneCoder
from bitfold.coding.engines.frozen_modules import load_module
from bitfold.coding.kernels import parallel
from bitfold.coding.store.model_file import ModelFile
from bitfold.errors import ConfigError, DamagedFileError, ModelError
from bitfold.models.rnn import RecurrentModel
from bitfold.models.transformer import TransformerModel


@pytest.fixture(autouse=True)
def _short_lanes(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(FusedNetwork, "context", 16)
    monkeypatch.setattr(FusedNetwork, "max_lanes", 5)


def build_small_rnn(alphabet_size=256):
    return RecurrentModel(alphabet_size, "sequence", embedding=4, width=8).eval()


def create_engine(model, device="cpu"):
    return Codec(ModelFile.from_model(model), device).engine


def create_general_lane_coder(model):
    """The same weights, run by the general path."""
    file = ModelFile.from_model(model)
    return LaneCoder(ModuleNetwork(load_module(file, "cpu"), "cpu", "general"))


@given(*(strategies.integers(1, maximum) for maximum in (2000, 300, 40)))
def test_lanes_cover_a_block_within_the_models_limits(size, context, max_lanes):
    network = SimpleNamespace(name="", alphabet_size=size, context=context, max_lanes=max_lanes)
    groups = LaneCoder(network).split_into_groups(np.arange(size))
    assert [x for lanes in groups for x in lanes.join_lanes(lanes.symbols)] == list(range(size))
    assert all(np.less_equal(lanes.symbols.shape, (context, max_lanes)).all() for lanes in groups)


@pytest.mark.parametrize(
    "build",
    [
        lambda: RecurrentModel(37, "sequence", embedding=5, width=19, depth=2),
        lambda: RecurrentModel(cell="lstm", embedding=16, width=35, depth=2),
        lambda: TransformerModel(37, "sequence", width=18, depth=2, heads=3, window=3),
        lambda: TransformerModel(width=64, depth=1, heads=2, window=35),
    ],
)
def test_kernels_give_the_general_paths_logits_on_any_number_of_threads(build, monkeypatch):
    monkeypatch.setattr(parallel, "_MIN_OPERATIONS_PER_THREAD", 1)
    model, options = build(), Options("range")
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.4)
    symbols = np.random.default_rng(0).integers(model.alphabet_size, size=(40, 19))

    def logits(lane_coder, count):
        with (
            parallel.use_kernel_threads(count),
            lane_coder.network.start_sequences(19, options) as step,
        ):
            return [step(element)[:19, : model.alphabet_size].copy() for element in symbols]

    expected, fused = logits(create_general_lane_coder(model), 1), create_engine(model).lane_coder
    for count in (1, 3):
        np.testing.assert_array_equal(logits(fused, count), expected)


def test_a_payload_decodes_after_the_limits_on_lanes_were_raised(monkeypatch):
    model, block, options = build_small_rnn(), np.arange(200), Options("range")
    payload = create_engine(model).encode(block, options).payload
    assert np.array_equal(create_general_lane_coder(model).decode(payload, 200, options), block)
    monkeypatch.setattr(FusedNetwork, "max_lanes", 4)
    with pytest.raises(DamagedFileError, match="5 lanes in a group, and the model takes"):
        create_engine(model).decode(payload, block.shape, options)


@pytest.mark.parametrize(
    "build", [build_small_rnn, lambda: TransformerModel(width=8, depth=1, heads=2)]
)
def test_a_malformed_model_is_rejected(build):
    file = ModelFile.from_model(build())
    for malformed in [
        replace(file, arguments=file.arguments | {"width": 16}),
        replace(file, arguments=file.arguments | {"depth": "1"}),
        replace(file, arguments=file.arguments | {"of_a_later_release": 1}),
        replace(file, frozen=file.frozen | {"spare": np.zeros(1, np.int32)}),
    ]:
        with pytest.raises(ModelError):
            Codec(malformed)


@pytest.mark.parametrize("coder", ENCODERS)
@pytest.mark.parametrize("alphabet_size", [1, 2, 256, 1500, 65536])
def test_any_alphabet_under_any_coder(alphabet_size, coder):
    model, options = build_small_rnn(alphabet_size), Options(coder)
    engine = create_engine(model)
    block = np.random.default_rng(0).integers(
        alphabet_size, size=9 if alphabet_size > 9999 else 131
    )
    block[:2] = 0, alphabet_size - 1
    payload = engine.encode(block, options).payload
    assert np.array_equal(engine.decode(payload, block.shape, options), block)
    estimate = engine.estimate_rate(model, block, options)
    assert estimate.rounded_bits == pytest.approx(estimate.model_bits, rel=2e-3, abs=1e-3)
    tolerance = len(block) + 24 if coder in SYMBOL_CODES else 88
    assert 8 * len(payload) <= estimate.rounded_bits + tolerance


@pytest.mark.parametrize("coder", ENCODERS)
def test_a_malformed_length_ends_the_decoder_soon(coder):
    engine, options, fractions = create_engine(build_small_rnn()), Options(coder), []
    coded = engine.encode(np.zeros(40, np.uint8), options).payload[2:]
    context = contextvars.copy_context()
    context.run(PROGRESS_CALLBACK.set, fractions.append)
    with pytest.raises(DamagedFileError):
        context.run(engine.decode, pack_varint(1000) + pack_varint(5) + coded, (80_000,), options)
    assert 0 < len(fractions) < 50


def test_coding_leaves_torchs_threads_as_they_were():
    lane_coder, before = create_general_lane_coder(build_small_rnn()), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        lane_coder.encode(np.arange(9), Options("range"))
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(
    "build", [build_small_rnn, lambda: TransformerModel(width=8, depth=1, heads=2, window=3).eval()]
)
def test_forked_hypotheses_follow_the_training_pass(build):
    model = build()
    model.context = 16
    beam = model.hypotheses(b"ab")
    beam.extend(np.array([0, 0]), np.array([1, 2]))
    beam.extend(np.array([1, 0, 1]), np.array([3, 4, 5]))
    texts = torch.tensor([[97, 98, 2, 3, 0], [97, 98, 1, 4, 0], [97, 98, 2, 5, 0]])
    expected = model.compute_logits(texts)[:, -1].log_softmax(-1).detach()
    np.testing.assert_allclose(beam.log_probabilities(), expected, atol=1e-5)
    for _ in range(2 * model.context):
        beam.extend(np.array([0]), np.array([7]))
    assert np.exp(beam.log_probabilities()).sum() == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(
    "build",
    [
        lambda: RecurrentModel(cell="elman"),
        lambda: RecurrentModel(depth=10**9),
        lambda: RecurrentModel(65537, "sequence"),
        lambda: TransformerModel(width=30, heads=4, window=4),
        lambda: TransformerModel(window=10**6),
    ],
)
def test_bad_arguments_are_rejected(build):
    with pytest.raises(ConfigError):
        build()


def test_a_watcher_sees_a_block_advance_to_its_end(tiny_model):
    codec, fractions, context = bitfold.load(tiny_model("gru")), [], contextvars.copy_context()
    context.run(PROGRESS_CALLBACK.set, fractions.append)
    context.run(codec.compress, b"ten bytes.")
    assert fractions == sorted(set(fractions))
    assert fractions[0] < fractions[-1] == 1
