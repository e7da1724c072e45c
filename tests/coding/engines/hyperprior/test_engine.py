import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import generate_photo

from bitfold.coding.codec import Codec
from bitfold.coding.coders import DECODERS, ENCODERS
from bitfold.coding.engines.hyperprior import engine, rate_control, tiles
from bitfold.coding.engines.hyperprior.symbols import MAX_MAGNITUDE, CodingQuantizer
from bitfold.errors import ConfigError, DamagedFileError, InputError
from bitfold.file_io.image_metrics import compute_psnr
from bitfold.models.hyperprior.quantizers import Prediction

IMAGE = generate_photo(70, 100, seed=9)


def run_round_trip(codec, image, **options):
    return codec.decompress(codec.compress(image, **options))


@pytest.mark.parametrize("shape", [(1, 1), (1, 300), (300, 1, 3), (33, 65, 1), (64, 96, 3)])
def test_any_size_round_trips_in_its_shape_and_close(codec, shape):
    image = generate_photo(*shape[:2])[..., : math.prod(shape[2:])].reshape(shape)
    result = run_round_trip(codec, image, quality=90)
    assert (result.shape, result.dtype) == (shape, np.uint8)
    assert compute_psnr(image, result) > 38


@pytest.mark.parametrize("colours", [1, 3])
@pytest.mark.parametrize("alpha", [np.full((70, 100), 200), IMAGE[..., 1] // 64 * 85])
def test_alpha_round_trips_exactly(codec, colours, alpha):
    image = np.dstack([IMAGE[..., :colours], alpha.astype(np.uint8)])
    result = run_round_trip(codec, image, quality=60)
    assert np.array_equal(result[..., -1], alpha)
    assert 30 < compute_psnr(image, result) < 60


def test_size_and_fidelity_rise_with_quality(codec):
    blobs = [codec.compress(IMAGE, quality=quality) for quality in (0, 35.5, 70, 100)]
    assert (np.diff([len(blob) for blob in blobs]) > 0).all()
    assert (np.diff([compute_psnr(IMAGE, codec.decompress(blob)) for blob in blobs]) > 0).all()


@pytest.mark.parametrize("psnr", [28, 41.5, 47])
def test_a_psnr_is_reached_with_little_to_spare(codec, psnr):
    assert psnr <= compute_psnr(IMAGE, run_round_trip(codec, IMAGE, psnr=psnr)) < psnr + 0.2


def test_a_psnr_past_one_level_of_error_loses_nothing(codec):
    assert np.array_equal(run_round_trip(codec, IMAGE, psnr=500), IMAGE)


@given(st.floats(1, 80), st.floats(0.001, 0.1), st.sampled_from([1, 40, 700]))
def test_the_search_ends_soon_at_the_coarsest_level_that_passes(target, slope, stair):
    def psnr_at(level):
        return 81 - slope * (level // stair * stair)

    tried_levels = []
    forecast = rate_control.estimate_psnr_curve(IMAGE)
    actual = rate_control.search_level(
        lambda offset: (tried_levels.append(offset) or offset, psnr_at(offset)), target, forecast
    )
    assert psnr_at(actual) >= target
    assert (
        actual == rate_control.MAX_LEVEL
        or psnr_at(actual + 1) < target
        or psnr_at(actual) < target + 0.1
    )
    assert len(tried_levels) <= 18


@pytest.mark.parametrize("psnr", [30, 36, 42])
def test_a_forecast_of_the_right_shape_leaves_two_attempts(psnr):
    forecast, tried_levels = rate_control.estimate_psnr_curve(IMAGE), []
    rate_control.search_level(
        lambda level: (tried_levels.append(level) or level, forecast[level] + 0.7), psnr, forecast
    )
    assert len(tried_levels) == 2


def test_the_forecast_is_near_what_a_codec_reaches(codec):
    forecast = rate_control.estimate_psnr_curve(IMAGE)
    for quality in (20, 50, 80):
        reached = compute_psnr(IMAGE, run_round_trip(codec, IMAGE, quality=quality))
        assert forecast[rate_control.convert_quality_to_level(quality)] == pytest.approx(
            reached, abs=2
        )


@pytest.mark.parametrize("options", [{}, {"quality": 101}, {"quality": -1}, {"psnr": 0}])
def test_a_missing_or_invalid_rate_is_rejected(codec, options):
    with pytest.raises(ConfigError, match=r"quality|psnr"):
        codec.compress(IMAGE, **options)


def test_an_image_that_is_nearly_all_padding_is_rejected_at_once(codec):
    with pytest.raises(InputError, match="long and thin"):
        codec.compress(np.zeros((1, 1_000_000), np.uint8), quality=50)


@pytest.mark.parametrize("coder", ["range", "ans"])
def test_every_magnitude_survives_the_least_fitting_prediction(coder):
    powers = 2.0 ** torch.arange(1, 17)
    magnitudes = torch.cat([powers - 1, powers, powers + 1, torch.tensor([0.0, MAX_MAGNITUDE])])
    expected = torch.stack([magnitudes, -magnitudes])
    prediction = Prediction(0 * expected, 0 * expected + 12, 0 * expected - 2)
    encoder = ENCODERS[coder]()
    writer = CodingQuantizer(encoder)
    written = writer(expected, prediction).symbols
    reader = CodingQuantizer(DECODERS[coder](encoder.finish()))
    assert torch.equal(written, expected)
    assert torch.equal(reader(None, prediction).symbols, expected)
    assert reader.checksum == writer.checksum


def test_the_payload_is_as_large_as_the_float_model_says(codec):
    image, options = generate_photo(128, 160), codec.options(quality=100)
    estimate = codec.engine.estimate_rate(codec.file.float_model(), image, options)
    payload = codec.engine.encode(image, options).payload
    assert 8 * len(payload) == pytest.approx(estimate.model_bits, rel=0.015)
    assert estimate.rounded_bits == pytest.approx(estimate.model_bits, rel=0.005)
    assert estimate.symbol_bits.sum() == pytest.approx(estimate.model_bits, rel=1e-3)


def test_the_map_of_bits_shows_where_the_detail_is(codec):
    image = np.full((64, 96, 3), 128, np.uint8)
    image[8:16, 72:80] = np.random.default_rng(0).integers(0, 256, (8, 8, 3))
    options = codec.options(quality=70)
    bits = codec.engine.estimate_rate(codec.file.float_model(), image, options).symbol_bits
    assert np.unravel_index(bits.argmax(), bits.shape)[:2] == (8, 72)


@given(st.integers(1, 5000), st.integers(1, 5000))
def test_tiles_cover_an_image_once_and_are_neither_too_small_nor_too_large(height, width):
    covered = np.zeros((-(-height // 32), -(-width // 32)), int)
    for tile in tiles.split_into_tiles(height, width):
        covered[tiles.downscale_window(tile.window, 32)] += 1
        assert 64 <= min(tile.size) <= max(tile.size) <= tiles.MAX_TILE_SIDE
    assert (covered == 1).all()


def test_tiles_leave_no_seam(codec, monkeypatch):
    monkeypatch.setattr(tiles, "MAX_TILE_SIDE", 128)
    image = generate_photo(250, 250)
    errors = run_round_trip(codec, image, quality=30).astype(float) - image
    for axis in (0, 1):
        differences = np.abs(np.diff(errors, axis=axis)).mean((1 - axis, 2))[7::8]
        assert differences[15] < 1.2 * np.delete(differences, 15).max()


def test_each_strip_of_a_large_image_reaches_the_psnr(codec, monkeypatch):
    monkeypatch.setattr(engine, "MAX_BLOCK_PIXELS", 64 * 64)
    image = generate_photo(100, 60)
    assert 35 <= compute_psnr(image, run_round_trip(codec, image, psnr=35)) < 35.5


def test_a_changed_payload_is_detected_or_changes_nothing(codec):
    image, options = np.dstack([IMAGE, IMAGE[..., 0] // 128]), codec.options(quality=60)
    payload = codec.engine.encode(image, options).payload
    expected = codec.engine.decode(payload, image.shape, options)
    truncations = [payload[:length] for length in (0, 3, 9, len(payload) // 2)]
    indices = np.linspace(1, len(payload) - 1, 12).astype(int)
    bit_flips = [
        payload[:offset] + bytes([payload[offset] ^ 0x41]) + payload[offset + 1 :]
        for offset in indices
    ]
    detected_count = 0
    for malformed in [*truncations, *bit_flips]:
        try:
            result = codec.engine.decode(malformed, image.shape, options)
        except DamagedFileError:
            detected_count += 1
        else:
            assert np.array_equal(result[..., :3], expected[..., :3])
    assert detected_count >= 12


def test_malformed_weights_cannot_crash_the_coder(codec):
    def enlarge_weights(name, array):
        return np.full_like(array, 113) if name.endswith(":exponent") else array

    frozen = {name: enlarge_weights(name, array) for name, array in codec.file.frozen.items()}
    malformed = Codec(replace(codec.file, frozen=frozen), threads=1)
    assert run_round_trip(malformed, IMAGE, quality=50).shape == IMAGE.shape
    with pytest.raises(ConfigError, match="cannot reach"):
        malformed.compress(IMAGE[:8, :8], psnr=40)


@pytest.mark.cuda
def test_a_gpu_writes_and_reads_the_same_files(codec):
    on_gpu, blob = Codec(codec.file, "cuda"), codec.compress(IMAGE, quality=60)
    assert on_gpu.compress(IMAGE, quality=60) == blob
    assert np.array_equal(on_gpu.decompress(blob), codec.decompress(blob))
