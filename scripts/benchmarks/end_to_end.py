"""Every model through the command line and through Python: time, memory, first runs, training.

    python scripts/benchmarks/end_to_end.py DATA text gru=MODEL ... [--peer-python PYTHON]

Each model is named by its experiment, or is `hf=hf:NAME`. `text` alone is the shipped model.
workloads.py has the inputs, and every result is decoded and compared.
"""

import argparse
import json
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from parts import create_parser, run_parts
from process import AVX2, BITFOLD, FileRoundTrip, measure_process, run_file_round_trip
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from workloads import SIZES, WORKLOADS

import bitfold
from bitfold.coding.store.checkpoints import read_checkpoint
from bitfold.evaluation.report import Table
from bitfold.file_io.image_metrics import compute_psnr

HERE = Path(__file__).parent
TRAINING_TIME = "00:00:00:08"
TEXTBOOK_BYTES, LANES = 10_000, (1, 32, 256)
MIN_PSNR = 25  # Of a lossy result that counts as decoded.


class Model(NamedTuple):
    """One of `WORKLOADS`, and its file."""

    name: str
    path: str | None

    @classmethod
    def parse(cls, text: str) -> "Model":
        """From NAME=PATH."""
        name, _, path = text.partition("=")
        if name not in WORKLOADS or not (path or name == "text"):
            raise argparse.ArgumentTypeError(f"give NAME=MODEL for any of {', '.join(WORKLOADS)}")
        return cls(name, path or None)


class Timing(NamedTuple):
    """An input through Python, once the model is loaded. The peak is the whole process's."""

    encode_seconds: float
    decode_seconds: float
    compressed_bytes: int
    peak_megabytes: float


def verify_restored(model: Model, original: Any, restored: Any) -> None:
    """Stop unless the input came back."""
    if not isinstance(original, np.ndarray):
        is_correct = original == restored
    elif WORKLOADS[model.name].options:
        is_correct = compute_psnr(original, restored) >= MIN_PSNR
    else:
        is_correct = np.array_equal(original, restored)
    if not is_correct:
        sys.exit(f"{model.name} did not give its input back")


def time_python_api(
    model: Model, data: Any, arguments: argparse.Namespace, **options: float
) -> Timing:
    """In a new process. `options` replace the workload's."""
    workload = WORKLOADS[model.name]
    job = (
        model.path,
        workload.create_input(arguments.data, "tiny"),
        data,
        options or workload.options,
    )
    with tempfile.TemporaryDirectory() as directory:
        (exchange := Path(directory, "exchange")).write_bytes(pickle.dumps(job))
        command = [sys.executable, HERE / "python_timing.py", exchange]
        cost = measure_process(command, environment=arguments.environment)
        *figures, restored = pickle.loads(exchange.read_bytes())
    verify_restored(model, data, restored)
    return Timing(*figures, cost.peak_megabytes)


def time_command(model: Model, data: Any, environment: Mapping[str, str]) -> FileRoundTrip:
    """As a file. Records are its lines."""
    workload = WORKLOADS[model.name]
    data = b"".join(record + b"\n" for record in data) if isinstance(data, list) else data
    flags = [f"--{name}={value}" for name, value in workload.options.items()]
    round_trip_result = run_file_round_trip(model.path, data, workload.suffix, flags, environment)
    verify_restored(model, data, round_trip_result.restored)
    return round_trip_result


def describe_input(data: Any) -> str:
    """How much an input is."""
    if isinstance(data, bytes):
        return f"{len(data):,} B"
    if isinstance(data, np.ndarray) and data.shape[-1] == 3:
        return f"{data.shape[1]}×{data.shape[0]}"
    return f"{len(data):,} {'line' if isinstance(data, list) else 'image'}" + "s" * (len(data) > 1)


def format_pair(encode_seconds: float, decode_seconds: float) -> str:
    """Both ways in one cell."""
    return f"{encode_seconds:.3g} / {decode_seconds:.3g}"


def measure_first_run(arguments: argparse.Namespace) -> Iterator[Table]:
    """A tiny input with no compiled kernels, and with them; and what other starts cost."""
    rows = []
    for model in arguments.models:
        tiny_experiment = WORKLOADS[model.name].create_input(arguments.data, "tiny")
        with tempfile.TemporaryDirectory() as cache:
            environment = arguments.environment | {"NUMBA_CACHE_DIR": cache}
            first, second = (time_command(model, tiny_experiment, environment) for _ in range(2))
        times = (
            format_pair(round_trip_result.compress.seconds, round_trip_result.decompress.seconds)
            for round_trip_result in (first, second)
        )
        rows.append([model.name, *times, round(first.compress.peak_megabytes)])
    columns = ["", "first run, s", "second run, s", "first run's peak, MB"]
    starts = {"import torch": [sys.executable, "-c", "import torch"]}
    starts["bitfold --help"] = [*BITFOLD, "--help"]
    note = "For comparison, " + " and ".join(
        f"`{name}` takes {measure_process(command, stdout=subprocess.DEVNULL).seconds:.2f} s"
        for name, command in starts.items()
    )
    yield Table(
        "A tiny input by the command line, compress / decompress", columns, rows, f"{note}."
    )


def measure_coding(arguments: argparse.Namespace) -> Iterator[Table]:
    """Through Python and through the command line, at each size."""
    rows = []
    for model in arguments.models:
        workload = WORKLOADS[model.name]
        time_python_api(
            model, workload.create_input(arguments.data, "tiny"), arguments
        )  # Compiles.
        for size in arguments.sizes:
            data = workload.create_input(arguments.data, size)
            timed = time_python_api(model, data, arguments)
            round_trip_result = time_command(model, data, arguments.environment)
            peak = max(
                round_trip_result.compress.peak_megabytes,
                round_trip_result.decompress.peak_megabytes,
            )
            rows.append(
                [
                    *(model.name * (size == arguments.sizes[0]), describe_input(data)),
                    timed.compressed_bytes,
                    format_pair(timed.encode_seconds, timed.decode_seconds),
                    format_pair(
                        round_trip_result.compress.seconds, round_trip_result.decompress.seconds
                    ),
                    f"{timed.peak_megabytes:,.0f} / {peak:,.0f}",
                ]
            )
    columns = ["", "input", "bytes out", "Python once loaded, s", "command line, s", "peak MB"]
    note = "Times are compress / decompress, and peaks are Python's / the command line's."
    yield Table("Coding", columns, rows, note)


def measure_training(arguments: argparse.Namespace) -> Iterator[Table]:
    """A short `bitfold train` of each experiment, with its defaults."""
    rows = []
    for name in (model.name for model in arguments.models if WORKLOADS[model.name].train):
        data = arguments.data / WORKLOADS[name].train
        with tempfile.TemporaryDirectory() as directory:
            command = [*BITFOLD, "train", f"experiment={name}", f"data.train={data}"]
            command += [f"trainer.max_time={TRAINING_TIME}", "schedule.validations=1"]
            cost = measure_process([*command, f"run_dir={directory}"], stdout=subprocess.DEVNULL)
            checkpoint = read_checkpoint(Path(directory, "checkpoints/last.ckpt"))
            first, *later = EventAccumulator(directory).Reload().Scalars("train/bits_per_symbol")
        elapsed = checkpoint["callbacks"]["Supervisor"]["spent"]
        rates = [None, None]
        if later:  # The first steps are left out: they compile, and fill the data's buffers.
            steps = (later[-1].step - first.step) / (later[-1].wall_time - first.wall_time)
            rates = [round(steps, 1), round(steps * elapsed["symbols"] / elapsed["steps"])]
        remainder = round(cost.seconds - elapsed["seconds"], 1)
        rows.append([name, *rates, remainder, round(cost.peak_megabytes)])
    columns = ["", "steps/s", "symbols/s", "start, validation and export, s", "peak MB"]
    note = "A model that is fitted in one pass has no steps."
    yield Table(f"Training with `trainer.max_time={TRAINING_TIME}`", columns, rows, note)


def measure_baselines(arguments: argparse.Namespace) -> Iterator[Table]:
    """What users would try in the place of `gru` and `hyperprior`."""
    for model in arguments.models:
        if model.name == "gru":
            yield _compare_plain_loops(model, arguments)
        if model.name == "hyperprior":
            yield _compare_compressai(model, arguments)


def _compare_plain_loops(model: Model, arguments: argparse.Namespace) -> Table:
    from plain_loop import build_plain_loop

    module, rows = bitfold.load(model.path).file.float_model().eval(), []
    baseline_result = WORKLOADS[model.name].create_input(arguments.data, "usual")
    for data, lane_counts in (
        (baseline_result[:TEXTBOOK_BYTES], LANES[:1]),
        (baseline_result, LANES[1:]),
    ):
        results = {"bitfold": time_python_api(model, data, arguments)}
        for peer in (build_plain_loop(module, lanes) for lanes in lane_counts):
            peer.run_round_trip([data[:256]])  # Warms up.
            results[peer.name] = peer.run_round_trip([data]).result
        rows += [
            [
                name,
                describe_input(data),
                r.compressed_bytes,
                format_pair(r.encode_seconds, r.decode_seconds),
            ]
            for name, r in results.items()
        ]
    columns = ["", "input", "bytes out", "compress / decompress, s"]
    return Table(
        "`gru` beside float PyTorch over constriction, with the same weights", columns, rows
    )


def _compare_compressai(model: Model, arguments: argparse.Namespace) -> Table:
    image, rows = WORKLOADS[model.name].create_input(arguments.data, "usual"), []
    for option, value in ("quality", 50), ("psnr", 33):
        timed = time_python_api(model, image, arguments, **{option: value})
        rows.append(
            [f"bitfold, `{option}={value}`", timed.compressed_bytes, format_pair(*timed[:2])]
        )
    note = "CompressAI runs if `--peer-python` names a Python that has it."
    if arguments.peer_python:
        with tempfile.TemporaryDirectory() as directory:
            np.save(path := Path(directory, "image.npy"), image)
            command = [arguments.peer_python, "-Wignore", HERE / "compressai_baseline.py", path]
            version, *seconds, size = json.loads(subprocess.check_output(command))
        rows.append(
            [f"CompressAI {version}, `bmshj2018_hyperprior(4)`", size, format_pair(*seconds)]
        )
        note = "CompressAI's weights are untrained, so only its times can be compared."
    columns = ["", "bytes out", "compress / decompress, s"]
    return Table(
        f"`hyperprior` on one image of {describe_input(image)}, once loaded", columns, rows, note
    )


if __name__ == "__main__":
    parser = create_parser(__doc__)
    add = parser.add_argument
    add("models", nargs="+", type=Model.parse, metavar="NAME=MODEL")
    add("--sizes", nargs="+", choices=SIZES, default=SIZES)
    add("--peer-python", help="a Python that has CompressAI, whose requirements differ from ours")
    capped = {"dest": "environment", "action": "store_const", "const": AVX2, "default": {}}
    add("--avx2", **capped, help="code as a CPU without AVX-512 would")
    run_parts(parser, [measure_first_run, measure_coding, measure_training, measure_baselines])
