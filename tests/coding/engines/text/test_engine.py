"""Tests the text engine's determinism, agreement with the float model, and online adaptation."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import generate_prose, run_python

from bitfold.coding.codec import Codec
from bitfold.coding.container.fields import pack_varint
from bitfold.coding.engine import Options
from bitfold.coding.engines.text.coding_loop import select_lane_count, split_into_lanes
from bitfold.coding.engines.text.features import FeatureRecorder
from bitfold.coding.engines.text.state import LANE_DTYPE, SLOT_DTYPE
from bitfold.coding.store.model_file import ModelFile
from bitfold.coding.store.model_names import read_model
from bitfold.errors import ConfigError, DamagedFileError, ModelError
from bitfold.models.base import Batch
from bitfold.models.text.config import CONTEXTS
from bitfold.models.text.model import TextModel

RANGE_OPTIONS = Options("range")


@pytest.fixture(scope="module")
def model_file(tiny_model):
    return read_model(tiny_model("text"))


@pytest.fixture(scope="module")
def codec(model_file):
    return Codec(model_file, threads=1)


def to_block(data):
    return np.frombuffer(data, np.uint8)


def replace_arguments(model_file, **arguments):
    return replace(model_file, arguments=model_file.arguments | arguments)


def build_noisy_model(scale, **arguments):
    torch.manual_seed(0)
    model = TextModel(hashed_rows=500, **arguments)
    with torch.no_grad():
        for weight in model.parameters():
            weight += scale * torch.randn_like(weight)
    return model


@given(st.binary(min_size=1, max_size=40), st.integers(1, 80), st.sampled_from(["range", "ans"]))
def test_any_block_round_trips(codec, pattern, repeat_count, coder):
    block = to_block(pattern * repeat_count)
    payload = codec.engine.encode(block, Options(coder)).payload
    assert np.array_equal(codec.engine.decode(payload, block.shape, Options(coder)), block)


@pytest.mark.parametrize("size", [255, 256, 257, 768, 769, 771])
def test_blocks_near_ring_buffer_size_round_trip(codec, size):
    assert codec.decompress(codec.compress(generate_prose(size))) == generate_prose(size)


@pytest.mark.parametrize("coder", ["range", "huffman"])
def test_payload_is_independent_of_thread_count(codec, coder):
    block = to_block(generate_prose(300_000 if coder == "range" else 62_000))
    assert select_lane_count(len(block)) > 16
    payload = codec.engine.encode(block, Options(coder)).payload
    assert codec.engine.encode(block, Options(coder, threads=3)).payload == payload
    decoded = codec.engine.decode(payload, block.shape, Options(coder, threads=2))
    assert np.array_equal(decoded, block)


def test_threads_can_share_a_codec(model_file):
    codec, texts = Codec(model_file), [generate_prose(65_000, seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        blobs = list(pool.map(codec.compress, texts))
        assert blobs == [codec.compress(text) for text in texts]
        assert list(pool.map(codec.decompress, blobs)) == texts


def test_rate_without_adaptation_equals_training_loss():
    contexts = list(CONTEXTS)
    model = build_noisy_model(
        0.05, embedding=32, hidden=16, ngrams=contexts[7:], counts=contexts[::2], adaptation=0
    )
    block = to_block(generate_prose(900).replace(b"\n", b" 42\r\n")[:900])
    grid = split_into_lanes(block, select_lane_count(len(block)))
    windows = FeatureRecorder(model.config).record_windows(grid, [0], len(grid))
    features = {name: torch.from_numpy(array) for name, array in windows.items()}
    training_bits = model.eval().loss(Batch(features.pop("symbols"), features=features)).bits.item()
    estimate = Codec(ModelFile.from_model(model)).engine.estimate_rate(model, block, RANGE_OPTIONS)
    assert estimate.model_bits == pytest.approx(training_bits, rel=1e-4)


def test_payload_size_matches_information_content(model_file, codec):
    block = to_block(generate_prose(5000, seed=3))
    estimate = codec.engine.estimate_rate(model_file.float_model(), block, RANGE_OPTIONS)
    assert (
        0 <= 8 * len(codec.engine.encode(block, RANGE_OPTIONS).payload) - estimate.rounded_bits < 72
    )
    assert estimate.rounded_bits == pytest.approx(estimate.model_bits, rel=0.01)


def test_symbol_bits_peak_at_the_outlier_index(model_file, codec):
    text = bytearray(b"abcd" * 500)
    text[1234] = 200
    bits = codec.engine.estimate_rate(
        model_file.float_model(), to_block(text), RANGE_OPTIONS
    ).symbol_bits
    assert bits.shape == (2000,)
    assert bits[1000:1300].argmax() == 234


def test_mixer_adapts_to_out_of_distribution_data(model_file, codec):
    generator = np.random.default_rng(0)
    rows = b"".join(b'{"ID":%d,"ZONE":"%X"}\n' % (n, generator.integers(4)) for n in range(2000))
    static_codec = Codec(replace_arguments(model_file, adaptation=0))
    assert len(codec.compress(rows)) < 0.9 * len(static_codec.compress(rows))


def test_repeated_data_adds_under_ten_percent(codec):
    data = np.random.default_rng(0).integers(64, size=150_000, dtype=np.uint8).tobytes()
    assert len(codec.compress(2 * data)) < 1.1 * len(codec.compress(data))


def test_zeros_compress_at_ratio_over_1000(codec):
    assert len(codec.compress(bytes(500_000))) < 500


def test_crlf_adds_under_five_percent(codec):
    text = generate_prose(50_000, seed=2)
    assert len(codec.compress(text.replace(b"\n", b"\r\n"))) < 1.05 * len(codec.compress(text))


def test_hypotheses_are_normalized_and_independent(codec):
    context, text = generate_prose(500), generate_prose(1100, seed=1)
    single, beam = codec.engine.hypotheses(context), codec.engine.hypotheses(context)
    index, generator = 0, np.random.default_rng(0)
    for step, byte in enumerate(text):
        single.extend(np.zeros(1, np.int64), np.array([byte]))
        size = min(2 + step, 20)
        parents, symbols = (
            generator.integers(index + 1, size=size),
            generator.integers(256, size=size),
        )
        new_index = generator.integers(size)
        parents[new_index], symbols[new_index], index = index, byte, new_index
        beam.extend(parents, symbols)
    assert np.array_equal(beam.log_probabilities()[index], single.log_probabilities()[0])
    np.testing.assert_allclose(np.exp(beam.log_probabilities()).sum(axis=1), 1, rtol=1e-5)


@pytest.mark.parametrize("lane_count", [1, 2, 300, 700])
def test_decoder_uses_stored_lane_count(codec, monkeypatch, lane_count):
    block = to_block(generate_prose(700))
    with monkeypatch.context() as patch:
        patch.setattr(
            "bitfold.coding.engines.text.engine.select_lane_count", lambda size: lane_count
        )
        payload = codec.engine.encode(block, RANGE_OPTIONS).payload
    assert np.array_equal(codec.engine.decode(payload, block.shape, RANGE_OPTIONS), block)


@pytest.mark.parametrize(
    ("size", "lane_count"), [(700, 0), (700, 701), (1 << 23, 15), (1 << 23, 1025)]
)
def test_invalid_lane_count_is_rejected(codec, size, lane_count):
    with pytest.raises(DamagedFileError, match="lanes"):
        codec.engine.decode(pack_varint(lane_count) + bytes(8), (size,), RANGE_OPTIONS)


def test_all_bytes_round_trip_with_extreme_weights():
    codec = Codec(
        ModelFile.from_model(build_noisy_model(1e4, embedding=32, hidden=16, adaptation=0.99))
    )
    block = to_block(bytes(range(256)) * 8)
    payload = codec.engine.encode(block, RANGE_OPTIONS).payload
    assert np.array_equal(codec.engine.decode(payload, block.shape, RANGE_OPTIONS), block)


@pytest.mark.parametrize(
    "arguments",
    [
        {"hidden": 17},
        {"hidden": 1 << 20},
        {"embedding": "32"},
        {"ngrams": []},
        {"counts": ["order7"]},
        {"counts": [["order1"]]},
        {"counts": ["order1"] * 12},
        {"matches": ["order8"] * 5},
        {"adaptation": float("nan")},
    ],
)
def test_invalid_arguments_are_rejected(model_file, arguments):
    with pytest.raises(ConfigError):
        TextModel(**arguments)
    with pytest.raises(ModelError):
        Codec(replace_arguments(model_file, **arguments))


@pytest.mark.parametrize(("name", "value"), [("mixer", np.nan), ("lstm.weights", 127)])
def test_malformed_weights_are_rejected(model_file, name, value):
    frozen = model_file.frozen | {name: np.full_like(model_file.frozen[name], value)}
    with pytest.raises(ModelError, match=name):
        Codec(replace(model_file, frozen=frozen))
    with pytest.raises(ModelError, match="do not fit"):
        Codec(replace_arguments(model_file, hashed_rows=1 << 20))


def test_lanes_and_slots_align_to_cache_lines():
    assert LANE_DTYPE.itemsize % 64 == 64 % SLOT_DTYPE.itemsize == 0


def test_coding_does_not_import_torch(tiny_model):
    script = (
        "import sys, bitfold; codec = bitfold.load(sys.argv[1]);"
        "codec.decompress(codec.compress(b'text ' * 99)); print('torch' in sys.modules)"
    )
    assert run_python("-c", script, tiny_model("text")).strip() == "False"
