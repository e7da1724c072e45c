import json
import math

import numpy as np
import pytest
from PIL import Image
from scipy.signal import fftconvolve
from support import generate_photo

from bitfold.coding.codec import Codec
from bitfold.coding.store.model_names import read_model
from bitfold.errors import ConfigError, InputError
from bitfold.evaluation import render
from bitfold.evaluation.curves import RateDistortionPoint, compute_bd_rate
from bitfold.evaluation.image_baselines import list_lossless_baselines, list_lossy_sweeps
from bitfold.evaluation.ms_ssim import SCALE_WEIGHTS, compute_ms_ssim
from bitfold.evaluation.photos import evaluate_codec
from bitfold.evaluation.report import ImageSection
from bitfold.evaluation.request import EvaluationRequest
from bitfold.file_io.image_metrics import compute_psnr

IMAGES = [generate_photo(176, 180, seed=1), generate_photo(40, 30, seed=2)[..., 0]]


@pytest.fixture
def image_directory(tmp_path):
    for index, image in enumerate(IMAGES):
        Image.fromarray(image).save(tmp_path / f"{index}.png")
    return str(tmp_path)


def build_curve(rates, psnrs):
    return [
        RateDistortionPoint("", 0, rate, psnr, math.nan)
        for rate, psnr in zip(rates, psnrs, strict=True)
    ]


def list_image_titles(report):
    return [section.title for section in report.sections if isinstance(section, ImageSection)]


def test_psnr_ignores_alpha():
    image = np.full((40, 3, 4), 100, np.uint8)
    assert compute_psnr(image, image - np.uint8([5, 5, 5, 90])) == pytest.approx(
        20 * math.log10(51)
    )
    assert compute_psnr(image, image) == math.inf


def test_ms_ssim_matches_a_reference_implementation():
    original = generate_photo(192, 176)[..., 0]
    noisy = (0.8 * original + np.random.default_rng(0).uniform(0, 25, original.shape)).astype("u1")
    taps = np.exp(-(np.arange(-5, 6) ** 2) / 4.5)
    window = np.outer(taps, taps) / taps.sum() ** 2
    x, y, expected = original.astype(float), noisy.astype(float), 1.0
    for weight in SCALE_WEIGHTS:
        mx, my, xx, yy, xy = (fftconvolve(z, window, "valid") for z in (x, y, x * x, y * y, x * y))
        score = (2 * (xy - mx * my) + 7.65**2) / (xx - mx**2 + yy - my**2 + 7.65**2)
        if weight == SCALE_WEIGHTS[-1]:
            score *= (2 * mx * my + 2.55**2) / (mx**2 + my**2 + 2.55**2)
        else:
            x, y = (z.reshape(len(z) // 2, 2, -1, 2).mean((1, 3)) for z in (x, y))
        expected *= score.mean() ** weight
    assert compute_ms_ssim(original, noisy) == pytest.approx(expected, abs=1e-4)
    assert math.isnan(compute_ms_ssim(original[:100], noisy[:100]))


def test_bd_rate_is_the_mean_ratio_of_sizes_where_curves_overlap():
    anchor = build_curve([0.125, 0.5, 2, 8], [24, 30, 36, 42])  # Twice the size for each 3 dB.
    assert compute_bd_rate(build_curve([0.2, 0.4, 0.8], [27, 30, 33]), anchor) == pytest.approx(-20)
    low_slope_curve = build_curve([0.25, 1, 4], [27, 30, 33])  # 1 to 4 times the anchor rate.
    assert compute_bd_rate(low_slope_curve, anchor) == pytest.approx(100)
    assert compute_bd_rate(low_slope_curve, anchor, rates=(0.25, 1)) == pytest.approx(
        100 * (math.sqrt(2) - 1)
    )
    assert compute_bd_rate(build_curve([1, 2], [50, 60]), anchor) is None
    assert compute_bd_rate(build_curve([1, 2], [30, 29]), anchor) is None


@pytest.mark.parametrize("shape", [(1, 1), (9, 7, 1), (9, 7, 2), (9, 7, 3), (9, 7, 4)])
def test_every_baseline_accepts_every_channel_count(shape):
    images = [np.random.default_rng(0).integers(0, 256, shape, np.uint8)]
    lossy = [sweep.settings[-1] for sweep in list_lossy_sweeps(images)]
    for baseline in [*list_lossless_baselines(images, max_error=2), *lossy]:
        assert baseline.run_round_trip(images).decoded[0].shape == shape


def test_lossy_report_matches_the_compressed_files(codec, image_directory):
    report = evaluate_codec(
        codec, EvaluationRequest(image_directory, quality=[30, 60, 90], baselines=["webp"])
    )
    record = json.loads(json.dumps(render.to_record(report)))
    blobs = [codec.compress(image, quality=60) for image in IMAGES]
    pairs = [(image, codec.decompress(blob)) for image, blob in zip(IMAGES, blobs, strict=True)]
    assert record["compressed_bytes"] == sum(map(len, blobs))
    assert record["bits_per_pixel"] == pytest.approx(
        4 * len(blobs[0]) / 31680 + len(blobs[1]) / 300
    )
    assert record["psnr"] == pytest.approx(np.mean([compute_psnr(*pair) for pair in pairs]))
    assert record["ms_ssim"] == pytest.approx(compute_ms_ssim(*pairs[0]))
    assert list(record["curves"]) == ["bitfold", "WebP"]
    assert math.isfinite(record["bd_rate_percent"]["WebP"]["psnr"])
    assert {"PSNR against rate", "Crops of 0.png", "Where the bits of 1.png went"} < {
        *list_image_titles(report)
    }


def test_stripped_model_is_evaluated_at_one_psnr(codec, image_directory):
    stripped = Codec(codec.file.strip_weights(), threads=1)
    report = evaluate_codec(
        stripped, EvaluationRequest(f"{image_directory}/1.png", psnr=36, baselines=False)
    )
    assert 36 <= report.extra_fields["psnr"] < 36.5
    assert report.extra_fields["bd_rate_percent"] == {}


@pytest.mark.parametrize("max_error", [0, 2])
def test_photo_model_rate_is_per_subpixel(tiny_model, image_directory, max_error):
    codec = Codec(read_model(tiny_model("photo")), threads=1)
    report = evaluate_codec(
        codec, EvaluationRequest(f"{image_directory}/1.png", max_error=max_error, baselines=["png"])
    )
    assert report.extra_fields["bits_per_subpixel"] == 8 * report.result.compressed_bytes / 1200
    assert [baseline.name for baseline in report.baselines] == ["PNG"]
    assert (
        ("Crops of 1.png" in list_image_titles(report))
        == ("psnr" in report.extra_fields)
        == bool(max_error)
    )


def test_invalid_request_error_names_the_cause(codec, image_directory):
    with pytest.raises(ConfigError, match="unknown baseline 'gif'"):
        evaluate_codec(codec, EvaluationRequest(image_directory, baselines=["gif"]))
    with pytest.raises(ConfigError, match="either a quality"):
        evaluate_codec(codec, EvaluationRequest(image_directory, quality=[50], psnr=30))
    Image.fromarray(np.zeros((4, 4), np.uint16)).save(f"{image_directory}/deep.png")
    with pytest.raises(InputError, match=r"deep\.png.*8 bits"):
        evaluate_codec(codec, EvaluationRequest(image_directory))
