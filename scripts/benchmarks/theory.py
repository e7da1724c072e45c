"""Blahut–Arimoto beside dit, `bitfold analyze` on 100 MB, and noisy-channel decoding.

python scripts/benchmarks/theory.py DATA --models text.safetensors markov.safetensors
"""

import argparse
import math
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from parts import create_parser, run_parts
from process import BITFOLD, measure_process

import bitfold
from bitfold import theory
from bitfold.evaluation.denoising import denoise, letter_channel
from bitfold.evaluation.report import Table
from bitfold.file_io.datasets.corpus import Corpus

SIZE = 256
TOLERANCE_BITS = 1e-4
ANALYZED_BYTES = 100_000_000
NOISE = 0.05


def time_call(function: Callable[[], Any]) -> tuple[Any, float]:
    """The result, and the CPU seconds that it took."""
    start = time.process_time()
    return function(), time.process_time() - start


def build_capacity_rows(name: str, channel: np.ndarray) -> Iterator[list[Any]]:
    """Our capacity, and dit's at the loosest of its tolerances that is as accurate."""
    truth = theory.channel_capacity(channel, tolerance=1e-7).bits
    bitfold_result, seconds = time_call(
        lambda: theory.channel_capacity(channel, tolerance=TOLERANCE_BITS)
    )
    yield [
        f"capacity, {name}",
        bitfold_result.bits,
        f"{truth - bitfold_result.bits:.0e}",
        seconds,
        None,
    ]
    if find_spec("dit"):
        from dit.algorithms import channel_capacity

        for change in 1e-5, 1e-6, 1e-7, 1e-8:
            (bits, _), reference = time_call(
                partial(channel_capacity, channel, rtol=0, atol=change)
            )
            if abs(truth - bits) <= TOLERANCE_BITS:
                break
        yield [
            f"  dit, atol={change:g}",
            bits,
            f"{truth - bits:.0e}",
            reference,
            reference / seconds,
        ]


def build_rate_rows(
    name: str, p: np.ndarray, matrix: np.ndarray, level: float
) -> Iterator[list[Any]]:
    """Our R(D). dit takes a slope and no level, so it is given the right slope for free."""
    solve = partial(theory.rate_distortion, p, matrix)
    best = solve(level, tolerance=1e-5)
    bitfold_result, seconds = time_call(lambda: solve(level, tolerance=TOLERANCE_BITS))
    yield [
        f"R(D), {name}",
        bitfold_result.bits,
        f"{bitfold_result.bits - best.bits:.0e}",
        seconds,
        None,
    ]
    if find_spec("dit"):
        from dit.rate_distortion.blahut_arimoto import blahut_arimoto

        rate = partial(theory.lossy_rate, p, best.coding_distribution, matrix)
        beta = (rate(level * 0.999) - rate(level * 1.001)) / (level * 0.002)
        run = partial(blahut_arimoto, p, beta, lambda *_: matrix)
        for label, options in ("defaults", {}), ("one start", {"restarts": 1, "max_iters": 10**4}):
            (point, _), reference = time_call(partial(run, **options))
            bits = point.rate + beta * (point.distortion - level)  # Along the tangent to D.
            yield [
                f"  dit, {label}",
                bits,
                f"{bits - best.bits:.0e}",
                reference,
                reference / seconds,
            ]


def measure_iterations(arguments: argparse.Namespace) -> Iterator[Table]:
    """Capacity and R(D) of 256 × 256 problems."""
    generator, points = np.random.default_rng(0), np.arange(SIZE)
    squared = np.subtract.outer(points, points) ** 2.0
    uneven = theory.normalize(generator.random(SIZE))
    gaussian_pmf = theory.normalize(np.exp(-((points - SIZE / 2) ** 2) / 1800))
    rows = [
        *build_capacity_rows("random", theory.normalize(generator.random((SIZE, SIZE)), axis=1)),
        *build_capacity_rows("Gaussian noise", theory.normalize(np.exp(-squared / 800), axis=1)),
        *build_rate_rows("random", uneven, generator.random((SIZE, SIZE)), 0.2),
        *build_rate_rows("Hamming", uneven, 1 - np.eye(SIZE), 0.5),
        *build_rate_rows("squared, uneven source", uneven, squared, 100),
        *build_rate_rows("squared, Gaussian source", gaussian_pmf, squared, 100),
    ]
    yield Table("Blahut–Arimoto", ["", "bits", "error", "CPU s", "× our time"], rows)


def measure_analyze(arguments: argparse.Namespace) -> Iterator[Table]:
    """The command's time and peak memory on four kinds of data."""
    generator, novels = np.random.default_rng(0), Corpus.from_path(arguments.data / "novels")
    factories = {
        "novels, repeated": lambda: np.resize(novels[:], ANALYZED_BYTES),
        "random bytes": lambda: generator.integers(256, size=ANALYZED_BYTES, dtype=np.uint8),
        "float32.npy": lambda: generator.standard_normal(ANALYZED_BYTES // 4, np.float32),
        "uint16.npy": lambda: generator.integers(50_000, size=ANALYZED_BYTES // 2, dtype=np.uint16),
    }
    rows = []
    for name, create_value in factories.items():
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, name)
            np.save(path, create_value()) if path.suffix == ".npy" else create_value().tofile(path)
            cost = measure_process([*BITFOLD, "analyze", path], stdout=subprocess.DEVNULL)
        rows.append([name, cost.seconds, cost.cpu_seconds, round(cost.peak_megabytes)])
    yield Table("bitfold analyze, 100 MB", ["", "s", "CPU s", "peak MB"], rows)


def measure_denoising(arguments: argparse.Namespace) -> Iterator[Table]:
    """Errors before and after decoding, in a passage from the middle of each file."""
    files = Corpus.from_path(arguments.data / "novels/test").parts
    fraction = math.ceil(arguments.bytes / len(files))
    clean = [file[len(file) // 2 : len(file) // 2 + fraction].tobytes() for file in files]
    channel = letter_channel(NOISE)
    noisy = [theory.transmit(text, channel, seed) for seed, text in enumerate(clean)]

    def count_errors(texts: list[bytes]) -> int:
        return sum(a != b for a, b in zip(b"".join(texts), b"".join(clean), strict=True))

    rows = []
    for path in arguments.models:
        codec = bitfold.load(path)
        actual, seconds = time_call(lambda c=codec: [denoise(c, text, channel) for text in noisy])
        before, after = count_errors(noisy), count_errors([element.data for element in actual])
        search = "exact" if all(element.exact for element in actual) else "beam"
        rows.append([str(path), search, before, after, f"{1 - after / before:.1%}", seconds])
    columns = ["", "search", "errors", "left", "removed", "CPU s"]
    yield Table(f"{fraction * len(files):,} bytes, {NOISE:.0%} of letters replaced", columns, rows)


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--models", type=Path, nargs="*", default=[], help="to denoise with")
    parser.add_argument("--bytes", type=int, default=30_000, help="of the test novels, to denoise")
    run_parts(parser, [measure_iterations, measure_analyze, measure_denoising])
