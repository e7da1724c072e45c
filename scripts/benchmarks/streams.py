"""Large inputs through the command line: between pipes, and over Dask on loopback.

    python scripts/benchmarks/streams.py DATA MODEL [--megabytes 100] [--source zeros]

The text is DATA/novels/train, repeated as needed: blocks are independent, so that changes nothing.
"""

import argparse
import filecmp
import itertools
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from parts import create_parser, run_parts
from process import BITFOLD, MEGABYTE, Cost, measure_process

from bitfold.evaluation.report import Table


def measure_piped_process(command: list[str], source: Path, target: Path) -> Cost:
    """Run `command` between two pipes."""
    with (
        target.open("wb") as sink,
        subprocess.Popen(["cat", source], stdout=subprocess.PIPE) as before,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=sink) as after,
    ):
        return measure_process(command, before.stdout, after.stdin)


def write_input(path: Path, size: int, arguments: argparse.Namespace) -> Path:
    """A file of `size` bytes, made in pieces."""
    novels = sorted((arguments.data / "novels" / "train").iterdir())
    rng = random.Random(0)
    sources: dict[str, Iterator[bytes]] = {
        "text": (novel.read_bytes() for novel in itertools.cycle(novels)),
        "zeros": itertools.repeat(bytes(MEGABYTE)),
        "random": (rng.randbytes(MEGABYTE) for _ in itertools.count()),
    }
    with path.open("wb") as file:
        while file.tell() < size:
            file.write(next(sources[arguments.source])[: size - file.tell()])
    return path


def measure_pipes(arguments: argparse.Namespace) -> Iterator[Table]:
    """Speed and memory at each size, start-up included."""
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        plain, packed, restored = (
            Path(directory, name) for name in ("plain", "packed", "restored")
        )
        for megabytes in [0.1, *(arguments.megabytes or [20, 200])]:  # The first compiles.
            write_input(plain, int(megabytes * MEGABYTE), arguments)
            for verb, ends in ("compress", (plain, packed)), ("decompress", (packed, restored)):
                cost = measure_piped_process([*BITFOLD, verb, "-m", arguments.model], *ends)
                speeds = megabytes / cost.seconds, megabytes / cost.cpu_seconds
                size, peak = ends[1].stat().st_size, round(cost.peak_megabytes)
                rows.append([megabytes, verb, size, *speeds, peak])
            if not filecmp.cmp(plain, restored, shallow=False):
                sys.exit("the restored bytes differ")
    columns = ["MB", "", "bytes out", "MB/s", "MB/CPU second", "peak MB"]
    yield Table(f"Through a pipe, {arguments.source}", columns, rows[2:])


def measure_dask(arguments: argparse.Namespace) -> Iterator[Table]:
    """Two one-core workers, then one of them, both warm. The client's start-up is included."""
    from distributed import Client, LocalCluster

    megabytes = max(arguments.megabytes or [100])
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with (
        tempfile.TemporaryDirectory() as directory,
        LocalCluster(n_workers=2, threads_per_worker=1, **loopback) as cluster,
    ):
        plain, warm, by_one, by_two = (
            Path(directory, name) for name in ("plain", "warm", "1", "2")
        )
        write_input(plain, int(megabytes * MEGABYTE), arguments)
        warm.mkdir()
        for number in range(8):
            write_input(warm / str(number), 10_000, arguments)
        compress = [*BITFOLD, "compress", "-qm", arguments.model]
        compress += ["--scheduler", cluster.scheduler_address]
        measure_process([*compress, "-r", warm])
        two = measure_process([*compress, plain, "-o", by_two])
        cluster.scale(1)
        with Client(cluster) as client:
            while len(client.nthreads()) > 1:
                time.sleep(0.05)
        one = measure_process([*compress, plain, "-o", by_one])
        if not filecmp.cmp(by_one, by_two, shallow=False):
            sys.exit("the two files differ")
    rows = [
        [workers, cost.seconds, megabytes / cost.seconds, one.seconds / cost.seconds]
        for workers, cost in ((1, one), (2, two))
    ]
    yield Table(f"{megabytes:g} MB over Dask", ["workers", "seconds", "MB/s", "speed-up"], rows)


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("model", help="a model of bytes")
    parser.add_argument("--megabytes", type=float, nargs="+")
    parser.add_argument("--source", choices=["text", "zeros", "random"], default="text")
    run_parts(parser, [measure_pipes, measure_dask])
