"""Thin images are folded, so that the coded area follows the pixel count."""

import io

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from support import generate_photo

from bitfold.coding.container import Reader
from bitfold.coding.engines.hyperprior import engine
from bitfold.coding.engines.hyperprior.folding import MAX_UNFOLDED_LENGTH, Folding
from bitfold.file_io.image_metrics import compute_psnr
from bitfold.models.hyperprior.model import get_padded_length


@given(st.integers(1, 70), st.integers(MAX_UNFOLDED_LENGTH + 1, 70_000), st.booleans())
@example(1, 65_537, False)
@example(9, 1025, True)
def test_folding_is_invertible_and_bounds_the_padded_area(short_side, long_side, is_tall):
    shape = (long_side, short_side, 1) if is_tall else (short_side, long_side, 1)
    pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    folding = Folding.from_shape(shape, 2)
    folded = folding.fold(pixels)
    assert folded.shape[:2] == folding.folded_size
    assert np.array_equal(folding.unfold(folded), pixels)
    assert (
        get_padded_length(folded.shape[0]) * get_padded_length(folded.shape[1]) <= 4 * pixels.size
    )
    assert Folding.from_shape(shape, 1).folded_size == shape[:2]


@pytest.mark.parametrize("size", [(1, 5000), (1700, 3)])
def test_a_thin_image_reaches_the_psnr_with_tiles_near_its_own_area(codec, monkeypatch, size):
    image, areas, tiles_of = generate_photo(*size), [], engine.split_into_tiles

    def record_area(height, width):
        areas.append(get_padded_length(height) * get_padded_length(width))
        return tiles_of(height, width)

    monkeypatch.setattr(engine, "split_into_tiles", record_area)
    blob = codec.compress(image, psnr=33)
    assert 33 <= compute_psnr(image, codec.decompress(blob)) < 33.2
    assert max(areas) < 2 * size[0] * size[1]


@pytest.mark.parametrize(
    ("size", "expected_version"), [((1, 1024), 1), ((32, 1025), 1), ((31, 1025), 2), ((1025, 1), 2)]
)
def test_only_a_folded_image_has_payload_version_2(codec, size, expected_version):
    blob = codec.compress(np.zeros(size, np.uint8), quality=50)
    assert Reader(io.BytesIO(blob)).read_header()[0].payload_version == expected_version


def test_the_rate_estimate_of_a_thin_image_matches_its_payload(codec):
    image = generate_photo(3000, 2)
    options = engine.Options("range", quality=100, payload_version=2)
    estimate = codec.engine.estimate_rate(codec.file.float_model(), image, options)
    payload = codec.engine.encode(image, options).payload
    assert 8 * len(payload) == pytest.approx(estimate.rounded_bits, rel=0.01)
    assert estimate.symbol_bits.shape == image.shape
