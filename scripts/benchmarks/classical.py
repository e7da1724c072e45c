"""Markov and hidden Markov models, and the four codes: rates against known answers, and speed.

    python scripts/benchmarks/classical.py DATA RUNS

RUNS holds markov/ and hmm/0/, as families.py leaves them.
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from parts import create_parser, run_parts
from process import MEGABYTE

import bitfold
from bitfold import configs
from bitfold.coding.codec import Codec
from bitfold.coding.store.model_file import ModelFile
from bitfold.evaluation.baselines import list_byte_baselines, run_baselines, select_baselines
from bitfold.evaluation.measure import measure_codec, run_codec
from bitfold.evaluation.render import build_results_table
from bitfold.evaluation.report import Table
from bitfold.evaluation.round_trip import Result
from bitfold.file_io.datasets.corpus import Corpus
from bitfold.models.markov.model import MarkovModel
from bitfold.training.data.sequences import WindowData
from bitfold.training.run import train

SOURCES = [
    "experiment=markov data.kind=independent",
    *(f"experiment=markov data.order={order}" for order in (1, 2, 3)),
    "experiment=markov data.order=3 data.alphabet_size=16",
    "experiment=markov data.order=1 data.alphabet_size=256",
    "experiment=hmm data.kind=hmm model.states=4",
    "experiment=hmm data.kind=hmm model.states=16 data.states=16 data.alphabet_size=64 "
    "data.concentration=0.1",
]
SPEED_BYTES = 10 * MEGABYTE


def measure_synthetic(arguments: argparse.Namespace) -> Iterator[Table]:
    """Whole files over the true source's information content, on a fresh sample."""
    rows = []
    for overrides in SOURCES:
        with tempfile.TemporaryDirectory() as directory:
            fixed = ["data=synthetic", "schedule.validations=1", f"run_dir={directory}"]
            config = configs.compose("train", [*fixed, *overrides.split()])
            codec = bitfold.load(train(config).model_path)
        data_module = configs.instantiate_group(config, "data")
        sample = data_module.sample_test_split()
        result, bits = (
            run_codec(codec, [sample]).result,
            data_module.source.information_content(sample),
        )
        excess = 8 * result.compressed_bytes / bits - 1
        order = codec.file.arguments.get("order")
        rows.append([overrides, order, bits / len(sample), result.bits_per_symbol, f"{excess:.3%}"])
    yield Table("Synthetic sources", ["", "order found", "source", "achieved", "excess"], rows)


def measure_rates(arguments: argparse.Namespace) -> Iterator[Table]:
    """Every code on Shakespeare: its payload over the model's information content, and speed."""
    text, rows = (arguments.data / "shakespeare" / "test.txt").read_bytes(), []
    for name in ("markov", "hmm/0"):
        codec = bitfold.load(arguments.runs / name / "model.safetensors")
        for coder in codec.engine.coders:
            report = measure_codec(codec, [text], coder=coder).report
            payload_bits = 8 * report.result.compressed_bytes - report.gap_bits["header"]
            excess = f"{payload_bits / report.model_bits - 1:.3%}"
            rows.append(_build_row(replace(report.result, name=f"{name}, {coder}"), excess))
    baselines = run_baselines(select_baselines(list_byte_baselines(), ["PPMd", "zpaq"]), [text])
    rows += [_build_row(baseline, None) for baseline in baselines]
    columns = ["", "bits/byte", "payload over the estimate", "encode, MB/s", "decode, MB/s"]
    yield Table("shakespeare/test.txt", columns, rows)


def _build_row(result: Result, excess: str | None) -> list:
    speeds = result.encode_symbols_per_second, result.decode_symbols_per_second
    return [result.name, result.bits_per_symbol, excess, *(speed / MEGABYTE for speed in speeds)]


def measure_speed(arguments: argparse.Namespace) -> Iterator[Table]:
    """Fitting on 10 MB of novels, and coding the next 10 MB."""
    corpus = Corpus.from_path(arguments.data / "novels" / "train")
    seen, held_out = Corpus([corpus[:SPEED_BYTES]]), corpus[SPEED_BYTES : 2 * SPEED_BYTES].tobytes()
    model, start = MarkovModel(), time.perf_counter()
    model.prepare(WindowData(seen, seen, 1, 1, 256, "bytes").iter_epoch())
    rate = round(SPEED_BYTES / (time.perf_counter() - start))
    yield Table("Training", ["", "order", "bytes/s"], [["markov, auto", model.order, rate]])
    file = ModelFile.from_model(model)
    markov = Codec(file)
    adaptive = Codec(replace(file, arguments=file.arguments | {"adaptive": True}))
    results = [
        replace(run_codec(codec, [held_out]).result, name=name)
        for name, codec in (("markov", markov), ("adaptive markov", adaptive))
    ]
    yield build_results_table(
        [*results, *run_baselines(select_baselines(list_byte_baselines(), ["PPMd"]), [held_out])],
        "byte",
    )


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("runs", type=Path)
    run_parts(parser, [measure_synthetic, measure_rates, measure_speed])
