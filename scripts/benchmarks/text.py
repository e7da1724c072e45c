"""Sizes and speeds of the byte models on the tuned path, beside their baselines.

DATA holds novels/, shakespeare/ and logs/. `--text` is the shipped model or one trained on
novels/train, as `--strong` is; the others are trained on the data that they are named for.
`--files` adds to the unfamiliar files.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from parts import create_parser, run_parts
from process import AVX2, MEGABYTE
from timing import measure_best_time

import bitfold
from bitfold.coding.store.model_names import DEFAULT_MODEL
from bitfold.evaluation import records, render
from bitfold.evaluation.baselines import list_byte_baselines, run_baselines, select_baselines
from bitfold.evaluation.measure import measure_codec, run_codec
from bitfold.evaluation.report import Section, Table
from bitfold.evaluation.request import EvaluationRequest
from bitfold.file_io.datasets.corpus import Corpus
from bitfold.file_io.lines import read_lines

Arguments = argparse.Namespace


def join_files(path: Path) -> bytes:
    """The files of a directory as one."""
    return Corpus.from_path(path)[:].tobytes()


def measure_sizes(arguments: Arguments) -> Iterator[Section]:
    """Each model on the test data of its own kind, and what coding adds to its cross entropy."""
    rows, baselines = (
        [],
        select_baselines(
            list_byte_baselines(), ["xz", "PPMd", "zpaq"] if arguments.peers else False
        ),
    )
    for name, test in (
        ("text", "novels/test"),
        ("strong", "novels/test"),
        ("shakespeare", "shakespeare/test.txt"),
        ("logs", "logs/test"),
    ):
        if model := getattr(arguments, name):
            data = [join_files(arguments.data / test)]
            report = measure_codec(bitfold.load(model, threads=arguments.threads), data).report
            achieved, ideal = report.result.bits_per_symbol, report.model_bits_per_symbol
            over = None if ideal is None else 100 * (achieved / ideal - 1)
            others = [result.bits_per_symbol for result in run_baselines(baselines, data)]
            rows.append([f"{name} on {test}", achieved, ideal, over, *others])
    columns = ["", "achieved", "float model", "% over", *(baseline.name for baseline in baselines)]
    yield Table("Bits per byte", columns, rows)


def measure_out_of_domain(arguments: Arguments) -> Iterator[Section]:
    """The text model far from novels."""
    library = Path(sysconfig.get_path("stdlib"))
    files = {
        "wikipedia-de.txt": join_files(arguments.data / "shakespeare/wikipedia-de.txt"),
        "logs/test": join_files(arguments.data / "logs/test"),
        "Python's library": join_files(library / "*.py")[: 2 * MEGABYTE],
        **{path.name: path.read_bytes() for path in arguments.files},
    }
    codec = bitfold.load(arguments.text, threads=arguments.threads)
    baselines, rows = (
        select_baselines(
            list_byte_baselines(), ["gzip", "xz", "zpaq"] if arguments.peers else False
        ),
        [],
    )
    for name, data in files.items():
        results = [run_codec(codec, [data]).result, *run_baselines(baselines, [data])]
        rows.append([name, len(data), *(result.bits_per_symbol for result in results)])
    columns = ["", "bytes", "bitfold", *(baseline.name for baseline in baselines)]
    yield Table("Bits per byte on unfamiliar files", columns, rows)


def measure_extremes(arguments: Arguments) -> Iterator[Section]:
    """Repeats, line ends, zeros and noise."""
    codec = bitfold.load(arguments.text, threads=arguments.threads)
    text = join_files(arguments.data / "novels/test").replace(b"\r\n", b"\n")[:MEGABYTE]
    inputs = {
        "1 MB of a novel": text,
        "the same twice": 2 * text,
        "the same with CR LF": text.replace(b"\n", b"\r\n"),
        "a full block of zeros": bytes(codec.adapter.get_stream_block_bytes("range")),
        "random bytes": np.random.default_rng(0).bytes(MEGABYTE),
    }
    results = {name: run_codec(codec, [data]).result for name, data in inputs.items()}
    rows = [
        [
            name,
            element.symbols,
            element.compressed_bytes,
            element.encode_cpu_seconds * MEGABYTE / element.symbols,
        ]
        for name, element in results.items()
    ]
    yield Table("Extremes", ["", "bytes", "compressed", "core-seconds to encode 1 MB"], rows)


def measure_speed(arguments: Arguments, title: str = "Speed on novels/test") -> Iterator[Section]:
    """Once loaded: the median of three runs, and one of zpaq."""
    data, runs = join_files(arguments.data / "novels/test"), {}
    for name in ("text", "strong"):
        if model := getattr(arguments, name):
            codec = bitfold.load(model, threads=arguments.threads)
            runs[name] = [
                run_codec(codec, [data]).result for _ in range(3 if name == "text" else 1)
            ]
    for result in run_baselines(
        select_baselines(list_byte_baselines(), ["zpaq"] if arguments.peers else False), [data]
    ):
        runs[result.name] = [result]
    clocks = ("encode_seconds", "decode_seconds", "encode_cpu_seconds", "decode_cpu_seconds")
    rows = [
        [
            name,
            *(
                len(data) / MEGABYTE / statistics.median(getattr(r, c) for r in results)
                for c in clocks
            ),
        ]
        for name, results in runs.items()
    ]
    columns = ["", "encode, MB/s", "decode, MB/s", "encode, MB/core-s", "decode, MB/core-s"]
    yield Table(title, columns, rows)


@contextlib.contextmanager
def run_busy_process() -> Iterator[None]:
    """Another process that uses a full core."""
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def measure_under_load(arguments: Arguments) -> Iterator[Section]:
    """Speed beside one busy process."""
    with run_busy_process():
        yield from measure_speed(arguments, "Speed beside one busy process")


def measure_avx2(arguments: Arguments) -> Iterator[Section]:
    """Speed on the route of a CPU without AVX-512, which only a new process can be compiled for."""
    print("Capped at AVX2:", flush=True)
    command = [sys.executable, __file__, *sys.argv[1:], "--parts", "speed"]
    subprocess.run(command, env=os.environ | AVX2, check=True)
    yield from ()


def measure_latency(arguments: Arguments) -> Iterator[Section]:
    """A small input, once loaded."""
    codec = bitfold.load(arguments.text, threads=arguments.threads)
    text = join_files(arguments.data / "novels/test")[:10_000]
    blob, compress_cost = measure_best_time(lambda: codec.compress(text))
    _, decompress_cost = measure_best_time(lambda: codec.decompress(blob))
    yield Table("Seconds for 10 KB", ["compress", "decompress"], [[compress_cost, decompress_cost]])


def measure_single_items(arguments: Arguments) -> Iterator[Section]:
    """Each log line as a record."""
    if not arguments.records:
        return
    codec, logs = (
        bitfold.load(arguments.records, threads=arguments.threads),
        arguments.data / "logs",
    )
    request = EvaluationRequest(str(logs / "test"), str(logs / "train"), baselines=arguments.peers)
    yield from render.build_sections(records.evaluate_codec(codec, request))
    lines = list(read_lines(logs / "test"))[::60]
    pairs = list(zip(lines, codec.compress_records(lines), strict=True))
    compress_cost = [
        measure_best_time(lambda x=line: codec.compress_records([x]))[1] for line, _ in pairs
    ]
    decompress_cost = [
        measure_best_time(lambda x=blob: codec.decompress_records([x]))[1] for _, blob in pairs
    ]
    rows = [
        [name, 1000 * statistics.median(times), 1000 * max(times)]
        for name, times in (("compress", compress_cost), ("decompress", decompress_cost))
    ]
    yield Table("One record a call", ["", "median, ms", "slowest, ms"], rows)


def main() -> None:
    """Print the tables of the chosen parts."""
    parser = create_parser(__doc__)
    parser.add_argument("--text", metavar="MODEL", default=DEFAULT_MODEL)
    for name in ("strong", "shakespeare", "logs", "records"):
        parser.add_argument(f"--{name}", metavar="MODEL")
    parser.add_argument("--files", nargs="+", type=Path, default=[])
    parser.add_argument("--threads", type=int)
    parser.add_argument("--no-peers", dest="peers", action="store_false")
    run_parts(
        parser,
        [
            measure_sizes,
            measure_out_of_domain,
            measure_extremes,
            measure_speed,
            measure_under_load,
            measure_avx2,
            measure_latency,
            measure_single_items,
        ],
    )


if __name__ == "__main__":
    main()
