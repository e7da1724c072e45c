"""Tests the photo engine's round trips, error bound and handling of malformed input."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import generate_photo

from bitfold.coding.codec import Codec
from bitfold.coding.engine import Options
from bitfold.coding.engines.photo import coding_loop, engine, planes, trunk
from bitfold.coding.engines.photo.reconstruction import create_reconstruction_buffer
from bitfold.coding.engines.photo.training_features import record_features
from bitfold.coding.store.model_file import ModelFile
from bitfold.errors import ConfigError, DamagedFileError, InputError, ModelError
from bitfold.models.base import Batch
from bitfold.models.photo import layout
from bitfold.models.photo.model import PhotoModel


def build_random_model(**arguments):
    torch.manual_seed(0)
    model = PhotoModel(**{"width": 32, "depth": 2, "head_width": 16} | arguments)
    torch.nn.init.normal_(model.head_weight, std=0.05)
    return model


def build_codec(model, thread_count=1):
    return Codec(ModelFile.from_model(model), threads=thread_count)


@pytest.fixture(scope="module")
def codec():
    return build_codec(build_random_model())


def generate_image(category, height, width, channel_count, seed=0):
    generator, shape = np.random.default_rng(seed), (height, width, channel_count)
    smooth = np.dstack(
        [generate_photo(height, width, seed), generate_photo(height, width, seed + 1)]
    )
    factories = {
        "photo": lambda: smooth[:, :, :channel_count],
        "grey": lambda: smooth[:, :, :1].repeat(channel_count, 2),
        "noise": lambda: generator.integers(256, size=shape),
        "extremes": lambda: generator.choice([0, 1, 254, 255], shape),
        "screenshot": lambda: generator.integers(256, size=(4, channel_count))[
            smooth[:, :, 0] // 64
        ],
        "flat": lambda: np.broadcast_to(generator.integers(256, size=channel_count), shape),
    }
    return factories[category]().astype(np.uint8, order="C")


def compute_max_error(a, b):
    return np.abs(a.astype(int) - b).max()


@given(
    st.sampled_from(["photo", "grey", "noise", "extremes", "screenshot", "flat"]),
    st.integers(1, 40),
    st.integers(1, 40),
    st.integers(1, 4),
    st.sampled_from(["range", "ans"]),
)
def test_blocks_round_trip_within_max_error(codec, category, height, width, channel_count, coder):
    block = generate_image(category, height, width, channel_count)
    for max_error in (0, 1, 4, 100, 255):
        options = Options(coder, max_error)
        encoded = codec.engine.encode(block, options)
        decoded = codec.engine.decode(encoded.payload, block.shape, options)
        np.testing.assert_array_equal(decoded, encoded.restored if max_error else block)
        assert compute_max_error(decoded, block) <= max_error


def test_larger_max_error_reduces_file_size(codec):
    image = generate_photo(60, 60)
    sizes = [len(codec.compress(image, max_error=error)) for error in (0, 1, 4)]
    assert sizes[0] > 1.3 * sizes[1] > 1.3**2 * sizes[2]


def test_alpha_and_bilevel_channels_are_lossless(codec):
    image = generate_image("photo", 30, 30, 4)
    restored = codec.decompress(codec.compress(image, max_error=3))
    assert compute_max_error(restored[:, :, :3], image[:, :, :3]) == 3
    np.testing.assert_array_equal(restored[:, :, 3], image[:, :, 3])
    bilevel = np.where(image[:, :, 0] > 128, 255, 0).astype(np.uint8)
    np.testing.assert_array_equal(codec.decompress(codec.compress(bilevel, max_error=3)), bilevel)


def test_duplicate_and_constant_channels_add_at_most_four_bytes(codec):
    gray = generate_photo(40, 40)[:, :, 0]
    opaque = np.dstack([gray, gray, gray, np.full_like(gray, 255)])
    assert len(codec.compress(opaque)) <= len(codec.compress(gray)) + 4


@pytest.mark.parametrize("shape", [(1, 5000, 3), (4099, 2, 1), (3, 2049, 4)])
def test_narrow_images_are_folded_and_round_trip(codec, shape):
    image = generate_image("photo", *shape)
    assert max(planes.get_folded_shape(shape)) <= planes.FOLDED_WIDTH
    blob = codec.compress(image)
    assert len(blob) < image.size
    np.testing.assert_array_equal(codec.decompress(blob), image)


@pytest.mark.parametrize("shape", [(101, 40, 3), (3, 1500, 3)])
def test_blocks_and_strips_do_not_depend_on_threads(codec, monkeypatch, shape):
    for name, pixel_count in (
        ("BLOCK_PIXELS", 3000),
        ("STRIP_PIXELS", 1000),
        ("MAX_ROW_PIXELS", 500),
    ):
        monkeypatch.setattr(engine, name, pixel_count)
    image, threaded_codec = (
        generate_image("photo", *shape),
        build_codec(build_random_model(), thread_count=2),
    )
    blob = codec.compress(image, max_error=1)
    assert threaded_codec.compress(image, max_error=1) == blob
    assert compute_max_error(threaded_codec.decompress(blob), image) == 1


def test_parallel_trunk_produces_identical_payload(codec, monkeypatch):
    monkeypatch.setattr(coding_loop, "has_vnni", lambda: False)
    monkeypatch.setattr(coding_loop, "_LANES_PER_THREAD", 4)
    image, threaded_options = generate_photo(70, 150), Options("range", threads=3)
    payload = codec.engine.encode(image, Options("range")).payload
    assert codec.engine.encode(image, threaded_options).payload == payload
    np.testing.assert_array_equal(
        codec.engine.decode(payload, image.shape, threaded_options), image
    )


@pytest.mark.parametrize("max_error", [0, 2])
def test_coded_size_matches_training_loss(max_error):
    model, image = build_random_model(adaptation_rate=0), generate_photo(48, 48)
    features = np.empty((48 * 48, layout.FEATURES), np.uint8)
    head_inputs = np.empty((48 * 48, layout.CHANNELS, layout.HEAD_INPUTS), np.float32)
    row_indices = np.arange(48 * 48, dtype=np.int32).reshape(48, 48)
    record_features(
        create_reconstruction_buffer(48, 48, max_error), image, row_indices, features, head_inputs
    )
    batch_features = {
        "neighbourhoods": torch.from_numpy(features),
        "guides": torch.from_numpy(head_inputs),
    }
    bits = model.loss(Batch(torch.from_numpy(image), features=batch_features)).bits.item()

    coder, options = build_codec(model).engine, Options("range", max_error)
    estimate = coder.estimate_rate(model, image, options)
    assert estimate.model_bits == pytest.approx(bits, rel=0.01)
    assert estimate.symbol_bits.sum() == pytest.approx(estimate.rounded_bits, rel=1e-4)
    assert 8 * len(coder.encode(image, options).payload) == pytest.approx(bits, rel=0.015)


def test_head_adaptation_reduces_file_size():
    image, sizes = generate_photo(96, 96), []
    for rate in (0, 0.003):
        model = build_random_model(adaptation_rate=rate)
        model.head_bias.data += 0.7  # Wrong shifts, scales and gains.
        sizes.append(len(build_codec(model).compress(image)))
    assert sizes[1] < 0.9 * sizes[0]


def test_unused_intensity_levels_are_detected(codec):
    coarse = generate_photo(150, 150)[:, :, 0] // 2
    extra_bits = 8 * (len(codec.compress(2 * coarse)) - len(codec.compress(coarse)))
    assert extra_bits < 0.6 * coarse.size  # Without detection, the cost is 1 bit per pixel.


def test_the_trunk_as_tensors_writes_the_same_bytes():
    codec, image = build_codec(build_random_model()), generate_photo(24, 24)
    blob, frozen = codec.compress(image), codec.file.frozen
    names = ("weight", "scale", "bias")
    layers = [{name: frozen[f"trunk.{index}.{name}"] for name in names} for index in range(3)]
    network = trunk.build_device_network(layers, "cpu")
    codec.engine.weights = codec.engine.weights._replace(network=network)
    assert codec.compress(image) == blob
    np.testing.assert_array_equal(codec.decompress(blob), image)


@given(st.integers(0, 4), st.binary(max_size=400), st.sampled_from([0, 3, 255]), st.booleans())
def test_malformed_payload_decodes_or_raises(codec, mode, words, max_error, use_ans):
    payload = bytes([mode]) + words[: len(words) // 4 * 4]
    with contextlib.suppress(DamagedFileError):
        block = codec.engine.decode(
            payload, (9, 14, 3), Options("ans" if use_ans else "range", max_error)
        )
        assert block.shape == (9, 14, 3)


def test_image_round_trips_with_extreme_weights(codec):
    generator = np.random.default_rng(0)
    extreme_weights = {
        name: array
        if array.dtype == np.int8
        else generator.uniform(-1e9, 1e9, array.shape).astype("f4")
        for name, array in codec.file.frozen.items()
    }
    coder, image = Codec(replace(codec.file, frozen=extreme_weights)).engine, generate_photo(20, 20)
    payload = coder.encode(image, Options("range")).payload
    np.testing.assert_array_equal(coder.decode(payload, image.shape, Options("range")), image)


def test_malformed_models_are_rejected(codec):
    model_file = codec.file
    for malformed in (
        replace(model_file, arguments=model_file.arguments | {"width": 1 << 40}),
        replace(model_file, arguments=model_file.arguments | {"width": 48}),
        replace(model_file, arguments={}),
        replace(
            model_file, frozen=model_file.frozen | {"heads": model_file.frozen["heads"] * np.nan}
        ),
    ):
        with pytest.raises(ModelError):
            Codec(malformed)
    with pytest.raises(ConfigError, match="multiple of 16"):
        PhotoModel(width=100)


@pytest.mark.parametrize("shape", [(5,), (2, 2, 5), (2, 2, 2, 2), (13_000, 13_000)])
def test_unsupported_shapes_are_rejected(codec, shape):
    with pytest.raises(InputError):
        codec.compress(np.broadcast_to(np.uint8(0), shape))


def test_max_error_holds_at_signed_dtype_maximum(codec):
    image = np.minimum(generate_photo(40, 40), 127).astype(np.int8)
    restored = codec.decompress(codec.compress(image, max_error=4))
    assert 0 < np.abs(restored.astype(int) - image).max() <= 4
