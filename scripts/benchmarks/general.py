"""A pretrained language model on the general exact path.

    python scripts/benchmarks/general.py DATA hf:HuggingFaceTB/SmolLM2-135M [--elsewhere]

For `gru` and `transformer`, `evaluate` gives the sizes and end_to_end.py the speeds.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Iterator

import torch
from parts import create_parser, run_parts
from process import AVX2, BITFOLD

import bitfold
from bitfold.coding import exact
from bitfold.evaluation.baselines import list_byte_baselines, run_baselines
from bitfold.evaluation.measure import run_codec
from bitfold.evaluation.render import build_results_table
from bitfold.evaluation.report import Table

NOVEL, NOVEL_BYTES = "novels/test/conrad_rover_1923.txt", 100_000
LANES = 64


def measure_novel(arguments: argparse.Namespace) -> Iterator[Table]:
    """A real file of the start of a novel, decoded here and, if asked, as on an older processor."""
    data = (arguments.data / NOVEL).read_bytes()[:NOVEL_BYTES]
    round_trip_result = run_codec(
        bitfold.load(arguments.model, arguments.device, threads=arguments.threads), [data]
    )
    if arguments.elsewhere:
        command = [*BITFOLD, "decompress", "-m", arguments.model]
        if (
            subprocess.check_output(
                command, input=round_trip_result.blobs[0], env=os.environ | AVX2
            )
            != data
        ):
            sys.exit("under AVX2 the file decodes to other bytes")
    yield build_results_table(
        [round_trip_result.result, *run_baselines(list_byte_baselines(), [data])], "byte"
    )


def measure_stepping(arguments: argparse.Namespace) -> Iterator[Table]:
    """The exact path against float32, stepping the same model over the same lanes of tokens."""
    torch.set_num_threads(arguments.threads)
    engine, rows = bitfold.load(arguments.model, arguments.device).engine, []
    tokens = engine.vocabulary.encode((arguments.data / NOVEL).read_bytes())
    lanes = torch.from_numpy(tokens[: LANES * arguments.steps]).long().view(LANES, -1)
    lanes = lanes.to(arguments.device)
    modes = {"float32": torch.inference_mode, "exact": lambda: exact.exact_mode(arguments.threads)}
    for name, mode in modes.items():
        previous, state, nats = torch.full_like(lanes[:, 0], engine.model.start_symbol), None, 0.0
        wall_seconds, cpu = time.perf_counter(), time.process_time()
        for column in lanes.T:
            with mode():
                logits, state = engine.model.run_step(previous, state, None)
                costs = -logits.log_softmax(-1).gather(1, column[:, None])
            nats, previous = nats + float(costs.double().sum()), column
        seconds = time.perf_counter() - wall_seconds, time.process_time() - cpu
        rows.append([name, f"{nats / lanes.numel():.4f}", *seconds])
    columns = ["", "nats/token", "seconds", "CPU seconds"]
    yield Table(f"{LANES} lanes of {arguments.steps} tokens", columns, rows)


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--steps", type=int, default=128, help="tokens in a lane, for stepping")
    parser.add_argument("--elsewhere", action="store_true", help="also decode under AVX2")
    run_parts(parser, [measure_novel, measure_stepping])
