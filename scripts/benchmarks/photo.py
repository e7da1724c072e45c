"""Either model of photographs beside the image formats: size, speed, and a large image.

    python scripts/benchmarks/photo.py DATA MODEL

A lossy model has no part `sizes`: `evaluate` gives its curves and BD-rates.
"""

import argparse
import sys
from collections.abc import Iterator

from parts import create_parser, run_parts
from process import run_file_round_trip
from workloads import build_mosaic, read_photographs

import bitfold
from bitfold.evaluation.baselines import select_baselines
from bitfold.evaluation.image_baselines import list_lossless_baselines, list_lossy_sweeps
from bitfold.evaluation.measure import measure_codec, run_codec
from bitfold.evaluation.report import Table
from bitfold.file_io.image_metrics import compute_psnr

MAX_ERRORS = (1, 2, 4)
QUALITY, PSNR = 50, 33
TIMED_IMAGES = 6
LARGE_SHAPE = (4000, 6000)


def measure_sizes(arguments: argparse.Namespace) -> Iterator[Table]:
    """Whole files, without loss on both sets, and under each bound on the test set."""
    codec = bitfold.load(arguments.model)
    if codec.engine.lossy:
        return
    for split, max_error in [("test", 0), ("val", 0), *(("test", bound) for bound in MAX_ERRORS)]:
        images, note = read_photographs(arguments.data / "photos" / split), ""
        if max_error:
            bitfold_result = run_codec(codec, images, max_error=max_error).result
        else:
            report = measure_codec(codec, images).report
            bitfold_result, estimate = report.result, report.model_bits_per_symbol
            note = (
                f"Over the model's estimate: {bitfold_result.bits_per_symbol / estimate - 1:+.2%}"
            )
        baselines = [
            baseline
            for baseline in list_lossless_baselines(images, max_error)
            if baseline.max_error == max_error
        ]
        rows = [
            [
                result.name,
                result.compressed_bytes,
                result.bits_per_symbol,
                f"{bitfold_result.compressed_bytes / result.compressed_bytes - 1:+.1%}",
            ]
            for result in (
                bitfold_result,
                *(baseline.run_round_trip(images).result for baseline in baselines),
            )
        ]
        columns = ["", "bytes", "bits/sub-pixel", "ours against it"]
        yield Table(f"{split}, max_error={max_error}", columns, rows, note)


def measure_speed(arguments: argparse.Namespace) -> Iterator[Table]:
    """Seconds an image by the clock, once loaded. A lossy baseline has its middle setting."""
    codec = bitfold.load(arguments.model)
    images = read_photographs(arguments.data / "photos/test")[:TIMED_IMAGES]
    if codec.engine.lossy:
        bitfold_result = {
            f"quality={QUALITY}": {"quality": QUALITY},
            f"psnr={PSNR}": {"psnr": PSNR},
        }
        baselines = [
            sweep.settings[len(sweep.settings) // 2] for sweep in list_lossy_sweeps(images)
        ]
    else:
        bitfold_result, baselines = (
            {"bitfold": {}},
            select_baselines(list_lossless_baselines(images), ["JPEG XL"]),
        )
    results = {
        name: run_codec(codec, images, **options).result for name, options in bitfold_result.items()
    }
    results |= {baseline.name: baseline.run_round_trip(images).result for baseline in baselines}
    rows = [
        [name, result.encode_seconds / len(images), result.decode_seconds / len(images)]
        for name, result in results.items()
    ]
    yield Table(f"Seconds an image, over {len(images)}", ["", "encode", "decode"], rows)


def measure_large_image(arguments: argparse.Namespace) -> Iterator[Table]:
    """A mosaic of the test images through the command line, start-up and files included."""
    lossy, image = (
        bitfold.load(arguments.model).engine.lossy,
        build_mosaic(arguments.data, LARGE_SHAPE),
    )
    round_trip_result = run_file_round_trip(
        arguments.model, image, ".ppm", [f"--quality={QUALITY}"] * lossy
    )
    psnr = compute_psnr(image, round_trip_result.restored)
    if not lossy and psnr < float("inf"):
        sys.exit("the large image did not come back")
    note = (
        f"{24 * round_trip_result.compressed_bytes / image.size:.3f} bits/pixel"
        + f", {psnr:.2f} dB" * lossy
    )
    yield round_trip_result.build_table("24 megapixels", note)


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("model")
    run_parts(parser, [measure_sizes, measure_speed, measure_large_image])
