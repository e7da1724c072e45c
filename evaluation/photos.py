"""Evaluation of image models in lossless, bounded-error and lossy modes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from bitfold.coding.codec import Codec
from bitfold.errors import ConfigError, InputError
from bitfold.evaluation.baselines import select_baselines
from bitfold.evaluation.curves import RateDistortionPoint, compute_bd_rate, compute_bits_per_pixel
from bitfold.evaluation.image_baselines import (
    QualitySweep,
    list_lossless_baselines,
    list_lossy_sweeps,
)
from bitfold.evaluation.measure import CODEC_NAME, Measurement, measure_codec, run_codec
from bitfold.evaluation.photo_figures import (
    Crop,
    Cropper,
    plot_bit_heatmap,
    plot_crop_grid,
    plot_curves,
)
from bitfold.evaluation.report import ImageSection, Report, Section, Table
from bitfold.evaluation.request import EvaluationRequest
from bitfold.evaluation.round_trip import Result, RoundTrip
from bitfold.file_io.content import validate_alphabet
from bitfold.file_io.images import (
    UnsupportedImageError,
    find_images,
    get_image_dimensions,
    read_image,
)
from bitfold.training.data.datasets import read_dataset

UNIT = "sub-pixel"
DEFAULT_QUALITIES = (20, 30, 40, 50, 60, 70, 80)
TYPICAL_RATE_RANGE = (0.25, 1.0)  # In bits per pixel.
PLOTTED_IMAGE_COUNT = 2  # The number of leading images that get crops and a heatmap.

type Images = Mapping[str, np.ndarray]  # Keyed by image name.


def evaluate_codec(codec: Codec, request: EvaluationRequest) -> Report:
    """Compress each image of `request.test` separately, with `codec` and with the baselines.

    Raises:
        ConfigError: If `request` has an option or a baseline that is unavailable for this model.
        InputError: If an image is unreadable or unsupported.
    """
    if request.join:
        raise ConfigError("data.join=true requires a model of bytes or sequences, not of images")
    settings = _build_settings(codec, request)
    images = _read_test_images(
        request.test, approximate=codec.engine.lossy or request.max_error > 0
    )
    if codec.engine.lossy:
        return _evaluate_lossy(codec, images, settings, request)
    return _evaluate_bounded_error(codec, images, settings[0], request)


def _build_settings(codec: Codec, request: EvaluationRequest) -> list[dict[str, Any]]:
    """Return the validated `Codec.compress` options of each rate–distortion point."""
    default_qualities = DEFAULT_QUALITIES if codec.engine.lossy and request.psnr is None else [None]
    common = {"coder": request.coder, "max_error": request.max_error, "psnr": request.psnr}
    settings = [common | {"quality": quality} for quality in request.quality or default_qualities]
    for options in settings:
        codec.options(**options)
    return settings


def _read_test_images(test: Any, approximate: bool) -> Images:
    images = {}
    if not isinstance(test, str):
        symbols, _ = read_dataset(test, False)
        validate_alphabet(symbols, 256)
        get_image_dimensions(symbols.shape[1:])
        return {f"image {number}": x.astype(np.uint8) for number, x in enumerate(symbols, 1)}
    paths = find_images(test)
    unique = len({path.name for path in paths}) == len(paths)
    for path in paths:
        try:
            images[path.name if unique else str(path)] = read_image(path, approximate).symbols
        except UnsupportedImageError as error:
            raise InputError(f"{path} cannot be coded as an image: {error}") from error
    return images


def _evaluate_bounded_error(
    codec: Codec, images: Images, options: Mapping[str, Any], request: EvaluationRequest
) -> Report:
    """Evaluate coding with an error of at most `request.max_error`, where 0 is lossless."""
    inputs = list(images.values())
    baselines = select_baselines(
        list_lossless_baselines(inputs, request.max_error), request.baselines
    )
    measurement = measure_codec(codec, inputs, **options)
    roundtrips = [
        measurement.roundtrip,
        *(baseline.run_round_trip(inputs) for baseline in baselines),
    ]
    rates = {
        name: {
            roundtrip.result.name: 8 * len(roundtrip.blobs[index]) / image.size
            for roundtrip in roundtrips
        }
        for index, (name, image) in enumerate(images.items())
    }
    rows: list[list[str | float]] = [[name, *row.values()] for name, row in rates.items()]
    columns = ["", *(roundtrip.result.name for roundtrip in roundtrips)]
    sections: list[Section] = [Table(f"Each image, in bits/{UNIT}", columns, rows)]
    extra_fields: dict[str, Any] = {
        "bits_per_subpixel": measurement.roundtrip.result.bits_per_symbol,
        "bits_per_pixel": np.mean(
            list(map(compute_bits_per_pixel, measurement.roundtrip.blobs, inputs))
        ),
        "max_error": request.max_error,
        "images": rates,
    }
    if request.max_error:
        inexact = [
            roundtrips[0],
            *(
                roundtrips[1 + index]
                for index, baseline in enumerate(baselines)
                if baseline.max_error
            ),
        ]
        points = [
            RateDistortionPoint.from_round_trip(roundtrip.result.name, inputs, roundtrip)
            for roundtrip in inexact
        ]
        extra_fields |= {"psnr": points[0].psnr, "ms_ssim": points[0].ms_ssim}
        croppers = [Cropper(image) for image in inputs[:PLOTTED_IMAGE_COUNT]]
        crops = [
            _extract_crops(croppers, roundtrip.result.name, roundtrip) for roundtrip in inexact
        ]
        sections += [
            _build_points_table(points),
            *_build_crop_sections(images, croppers, crops, ""),
        ]
    return replace(
        measurement.report,
        unit=UNIT,
        baselines=[roundtrip.result for roundtrip in roundtrips[1:]],
        sections=[*sections, *_build_heatmap_sections(images, measurement)],
        extra_fields=extra_fields,
    )


def _evaluate_lossy(
    codec: Codec, images: Images, settings: Sequence[Mapping[str, Any]], request: EvaluationRequest
) -> Report:
    """Measure a curve per codec. The summary values are those of the middle of `settings`."""
    inputs = list(images.values())
    sweeps = list_lossy_sweeps(inputs, request.baselines)
    croppers = [Cropper(image) for image in inputs[:PLOTTED_IMAGE_COUNT]]
    middle = (len(settings) - 1) // 2
    measurement = measure_codec(codec, inputs, **settings[middle])
    model_curve = [
        RateDistortionPoint.from_round_trip(
            _format_label(options),
            inputs,
            measurement.roundtrip if index == middle else run_codec(codec, inputs, **options),
        )
        for index, options in enumerate(settings)
    ]
    middle_point = model_curve[middle]
    curves, baselines = {CODEC_NAME: model_curve}, []
    crops = [_extract_crops(croppers, middle_point.setting, measurement.roundtrip)]
    for sweep in sweeps:
        curves[sweep.name], results, candidates = _run_sweep(sweep, inputs, croppers)
        gaps = [abs(point.psnr - middle_point.psnr) for point in curves[sweep.name]]
        baselines.append(results[gaps.index(min(gaps))])
        crops.append(list(map(_find_nearest_in_size, crops[0], zip(*candidates, strict=True))))

    bd_rates = {
        name: {
            "psnr": compute_bd_rate(model_curve, curve),
            "psnr_0.25_to_1_bpp": compute_bd_rate(model_curve, curve, rates=TYPICAL_RATE_RANGE),
            "ms_ssim": compute_bd_rate(model_curve, curve, "ms_ssim_db"),
        }
        for name, curve in curves.items()
        if name != CODEC_NAME and len(model_curve) > 1
    }
    setting_names = [middle_point.setting, *(baseline.name for baseline in baselines)]
    note = (
        f"The first table holds the settings nearest in PSNR to ours: {', '.join(setting_names)}."
    )
    sections = [
        *_build_curve_sections(curves, bd_rates),
        _build_points_table([point for curve in curves.values() for point in curve], note),
        *_build_crop_sections(
            images, croppers, crops, "Each baseline is at its setting nearest in size."
        ),
        *_build_heatmap_sections(images, measurement),
    ]
    extra_fields = asdict(middle_point) | {
        "curves": {name: [asdict(point) for point in curve] for name, curve in curves.items()},
        "bd_rate_percent": bd_rates,
    }
    return replace(
        measurement.report,
        unit=UNIT,
        baselines=baselines,
        curve=model_curve,
        sections=sections,
        extra_fields=extra_fields,
    )


def _run_sweep(
    sweep: QualitySweep, inputs: Sequence[np.ndarray], croppers: Sequence[Cropper]
) -> tuple[list[RateDistortionPoint], list[Result], list[list[Crop]]]:
    """Return the point, result and crops of each setting of `sweep`.

    Decoded images are discarded after each setting, which bounds memory use.
    """
    points, results, crops = [], [], []
    for baseline in sweep.settings:
        roundtrip = baseline.run_round_trip(inputs)
        points.append(RateDistortionPoint.from_round_trip(baseline.name, inputs, roundtrip))
        results.append(roundtrip.result)
        crops.append(_extract_crops(croppers, baseline.name, roundtrip))
    return points, results, crops


def _format_label(options: Mapping[str, Any]) -> str:
    if options["quality"] is None:
        return f"{CODEC_NAME} {options['psnr']:g} dB"
    return f"{CODEC_NAME} {options['quality']:g}"


def _extract_crops(croppers: Sequence[Cropper], name: str, roundtrip: RoundTrip) -> list[Crop]:
    return [
        cropper.extract_crop(name, roundtrip.blobs[index], roundtrip.decoded[index])
        for index, cropper in enumerate(croppers)
    ]


def _find_nearest_in_size(reference: Crop, candidates: Sequence[Crop]) -> Crop:
    return min(candidates, key=lambda c: abs(math.log(c.bits_per_pixel / reference.bits_per_pixel)))


def _build_crop_sections(
    images: Images, croppers: Sequence[Cropper], crops: Sequence[Sequence[Crop]], note: str
) -> list[ImageSection]:
    """Return one crop grid per plotted image. `crops` is indexed by codec, then by image."""
    return [
        ImageSection(f"Crops of {name}", plot_crop_grid([cropper.original, *row]), note)
        for name, cropper, *row in zip(images, croppers, *crops, strict=False)
    ]


def _build_heatmap_sections(images: Images, measurement: Measurement) -> list[ImageSection]:
    return [
        ImageSection(f"Where the bits of {name} went", plot_bit_heatmap(images[name], bits))
        for name, bits in zip(images, measurement.symbol_bits[:PLOTTED_IMAGE_COUNT], strict=False)
        if bits is not None
    ]


def _build_points_table(points: Sequence[RateDistortionPoint], note: str = "") -> Table:
    rows = [
        [p.setting, p.bits_per_pixel, f"{p.psnr:.2f}", None if math.isnan(p.ms_ssim) else p.ms_ssim]
        for p in points
    ]
    columns = ["", "bits/pixel", "PSNR, dB", "MS-SSIM"]
    return Table("Files and decoded pixels, as means over the images", columns, rows, note)


def _build_curve_sections(
    curves: Mapping[str, Sequence[RateDistortionPoint]],
    bd_rates: Mapping[str, Mapping[str, float | None]],
) -> list[Section]:
    sections: list[Section] = []
    if bd_rates:
        rows = [
            [name, *(None if percent is None else f"{percent:+.1f}%" for percent in row.values())]
            for name, row in bd_rates.items()
        ]
        columns = ["against", "PSNR", "PSNR, 0.25 to 1 bits/pixel", "MS-SSIM"]
        note = "Our size at equal quality. Below zero, our files are the smaller."
        sections.append(Table("BD-rate", columns, rows, note))
    sections.append(ImageSection("PSNR against rate", plot_curves(curves, "psnr")))
    if not math.isnan(curves[CODEC_NAME][0].ms_ssim):
        plot = plot_curves(curves, "ms_ssim_db")
        sections.append(ImageSection("MS-SSIM against rate", plot))
    return sections
