"""The shipped model beside the classical compressors: on ordinary files, and in the README's plot.

ordinary_files.txt lists the files, and says how to fill DATA/debian.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

from parts import create_parser, run_parts
from process import MEGABYTE

import bitfold
from bitfold.coding.store.model_names import DEFAULT_MODEL
from bitfold.evaluation import plots
from bitfold.evaluation.baselines import list_byte_baselines, run_baselines, select_baselines
from bitfold.evaluation.measure import run_codec
from bitfold.evaluation.report import Section, Table
from bitfold.file_io.datasets.corpus import Corpus

FILES = Path(__file__).with_name("ordinary_files.txt")


@dataclass(frozen=True)
class Sizes:
    """One file's bytes: as it is, and under each compressor."""

    name: str
    plain: int
    ours: int
    xz: int
    zpaq: int


def measure_ordinary(arguments: argparse.Namespace) -> Iterator[Section]:
    """Each listed file alone, by kind, and then those on which xz wins."""
    codec, baselines = (
        bitfold.load(arguments.model),
        select_baselines(list_byte_baselines(), ["xz", "zpaq"]),
    )
    variants: dict[str, list[Sizes]] = defaultdict(list)
    for line in FILES.read_text().splitlines():
        if not line.startswith("#"):
            variant, name = line.split()
            data = Corpus.from_path(arguments.data / name)[:].tobytes()
            results = [run_codec(codec, [data]).result, *run_baselines(baselines, [data])]
            variants[variant].append(Sizes(name, len(data), *(r.compressed_bytes for r in results)))
    files = [file for variant in variants.values() for file in variant]
    groups = variants | {
        "under 100 KB": [file for file in files if file.plain < 100_000],
        "100 KB to 1 MB": [file for file in files if 100_000 <= file.plain < MEGABYTE],
        "over 1 MB": [file for file in files if file.plain >= MEGABYTE],
        "all": files,
    }
    rows = [
        [
            name,
            len(group),
            sum(file.ours < file.xz for file in group),
            geometric_mean(file.ours / file.xz for file in group),
            sum(file.ours < file.zpaq for file in group),
            geometric_mean(file.ours / file.zpaq for file in group),
        ]
        for name, group in groups.items()
    ]
    columns = ["", "files", "smaller than xz", "size over xz", "smaller than zpaq", "over zpaq"]
    yield Table("Ordinary files", columns, rows, "Ratios are geometric means.")
    worst_case = sorted(files, key=lambda file: file.zpaq / file.ours)[:5]
    rows = [
        [Path(file.name).name, file.plain, file.ours, file.xz, file.zpaq]
        for file in files
        if file.ours >= file.xz or file in worst_case
    ]
    yield Table("Lost to xz, or the most to zpaq", ["", "bytes", "bitfold", "xz", "zpaq"], rows)


def measure_plot(arguments: argparse.Namespace) -> Iterator[Section]:
    """Size against speed on novels/test."""
    data = [Corpus.from_path(arguments.data / "novels/test")[:].tobytes()]
    models = {"bitfold, as shipped": arguments.model, "bitfold text_strong": arguments.strong}
    bitfold_result = {
        name: run_codec(bitfold.load(m), data).result for name, m in models.items() if m
    }
    results = bitfold_result | {
        result.name: result for result in run_baselines(list_byte_baselines(), data)
    }
    marks, rows = [], []
    for name, result in results.items():
        speeds = result.encode_symbols_per_second, result.decode_symbols_per_second
        marks.append(
            plots.SpeedPoint(
                name, "range" if name in bitfold_result else None, *speeds, result.bits_per_symbol
            )
        )
        rows.append([name, result.bits_per_symbol, *(speed / MEGABYTE for speed in speeds)])
    arguments.plot.write_bytes(plots.to_bytes(plots.plot_size_against_speed(marks, "byte")))
    yield Table("novels/test", ["", "bits/byte", "encode, MB/s", "decode, MB/s"], rows)


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="in place of the shipped one")
    parser.add_argument("--strong", help="a text_strong model, for the plot")
    parser.add_argument("--plot", type=Path, default=Path("size_against_speed.png"))
    run_parts(parser, [measure_ordinary, measure_plot])
