"""Sizes and memory of a latent variable model, beside its baselines. end_to_end.py has its speed.

    python scripts/benchmarks/latent.py DATA MODEL [--items 200]

A model of colour items is measured on tiles of the test photographs, and any other on MNIST.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from parts import create_parser, run_parts
from process import run_file_round_trip
from workloads import MNIST

import bitfold
from bitfold.coding.codec import Codec
from bitfold.evaluation import render
from bitfold.evaluation.image_baselines import list_lossless_baselines
from bitfold.evaluation.items import evaluate_codec, sample_indices
from bitfold.evaluation.measure import measure_codec, run_codec
from bitfold.evaluation.report import Section, Table
from bitfold.evaluation.request import EvaluationRequest
from bitfold.file_io.datasets.items import binarize, read_items

BASELINES = ["gzip", "bzip2", "xz", "PNG", "WebP", "JPEG XL"]
SMALL_STACK, SMALL_STACKS, SINGLE_ITEM_COUNT, MEMORY_ITEMS = 100, 5, 30, 100_000


def load_items(arguments: argparse.Namespace) -> tuple[Codec, np.ndarray]:
    """The model, and its test items."""
    codec = bitfold.load(arguments.model)
    side, _, *channels = codec.file.arguments["item_shape"]
    if channels == [3]:
        items = read_items(arguments.data / "photos/test", tile=side)
    else:
        items = read_items(arguments.data / MNIST)
        items = binarize(items) if codec.engine.alphabet_size == 2 else items
    return codec, items[sample_indices(len(items), arguments.items or len(items))]


def measure_file(arguments: argparse.Namespace) -> list[Section]:
    """What `evaluate` reports, and the image formats on all the items as one sheet."""
    (codec, items), baselines = load_items(arguments), arguments.peers
    with tempfile.TemporaryDirectory() as directory:
        np.save(path := Path(directory, "items.npy"), items)
        report = evaluate_codec(codec, EvaluationRequest(str(path), baselines=baselines))
    results = list(report.baselines)
    if baselines:
        columns = next(n for n in range(int(len(items) ** 0.5), 0, -1) if len(items) % n == 0)
        image = np.vstack([np.hstack(row) for row in np.split(items, len(items) // columns)])
        for baseline in list_lossless_baselines([image]):
            results.append(
                replace(
                    baseline.run_round_trip([image]).result, name=f"{baseline.name}, as one sheet"
                )
            )
    return render.build_sections(replace(report, baselines=results))


def measure_small_stacks(arguments: argparse.Namespace) -> Iterator[Table]:
    """Short files, in which the header and the start-up show."""
    (codec, items), rows = load_items(arguments), []
    for start in range(0, min(len(items), SMALL_STACK * SMALL_STACKS), SMALL_STACK):
        report = measure_codec(codec, [items[start : start + SMALL_STACK]]).report
        assert report.model_bits is not None
        size = report.result.compressed_bytes
        extra = report.gap_bits["header"] / 8, report.parts_bits["startup"] / 8
        rows.append([f"from {start}", size, *extra, 100 * (8 * size / report.model_bits - 1)])
    columns = ["", "bytes", "header", "start-up", "% over the negative ELBO"]
    yield Table(f"Files of {SMALL_STACK} items", columns, rows)


def measure_single_items(arguments: argparse.Namespace) -> Iterator[Table]:
    """A file for each item, from us and from the image formats."""
    codec, items = load_items(arguments)
    sample = list(items[sample_indices(len(items), SINGLE_ITEM_COUNT)])
    results = [
        run_codec(codec, sample).result,
        *(p.run_round_trip(sample).result for p in list_lossless_baselines(sample)),
    ]
    rows = [[r.name, r.compressed_bytes / len(sample), r.bits_per_symbol] for r in results]
    yield Table(f"Each of {len(sample)} items alone", ["", "mean bytes", "bits/symbol"], rows)


def measure_memory(arguments: argparse.Namespace) -> Iterator[Table]:
    """The command line on the items repeated."""
    items = load_items(arguments)[1]
    items = np.resize(items, (MEMORY_ITEMS, *items.shape[1:]))
    round_trip_result = run_file_round_trip(arguments.model, items, ".npy")
    if not np.array_equal(items, round_trip_result.restored):
        sys.exit("the items did not come back")
    yield round_trip_result.build_table(f"{MEMORY_ITEMS:,} items")


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("--peers", nargs="*", default=BASELINES)
    parser.add_argument("--items", type=int, help="use a sample of this many test items")
    run_parts(parser, [measure_file, measure_small_stacks, measure_single_items, measure_memory])
