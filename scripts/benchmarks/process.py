"""What a whole process costs, for every benchmark that runs the command line."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image

from bitfold.evaluation.report import Table

BITFOLD = [sys.executable, "-m", "bitfold.cli"]
MEGABYTE = 10**6
# Makes a new process take the routes of a CPU without AVX-512.
AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+avx,+bmi2,+sse4.2,+fma",
}

# A child's peak memory starts at its parent's, so a small process stands in between.
_MEASURING_SCRIPT = """
import os, subprocess, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[2:]).pid, 0)
seconds = time.perf_counter() - start
with open(sys.argv[1], "w") as report:
    print(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss, file=report)
sys.exit(bool(status))
"""


@dataclass(frozen=True)
class Cost:
    """What one process took."""

    seconds: float
    cpu_seconds: float
    peak_megabytes: float


def measure_process(
    command: Sequence[str | Path],
    stdin: IO[bytes] | None = None,
    stdout: IO[bytes] | int | None = None,
    environment: Mapping[str, str] | None = None,
) -> Cost:
    """Run `command`, which must succeed, with these further variables in its environment."""
    with tempfile.NamedTemporaryFile("r") as report:
        bit_counter = [sys.executable, "-c", _MEASURING_SCRIPT, report.name, *command]
        variables = os.environ | dict(environment or {})
        if subprocess.run(
            bit_counter, stdin=stdin, stdout=stdout, env=variables, check=False
        ).returncode:
            raise SystemExit(f"{' '.join(map(str, command))} failed")
        seconds, cpu_seconds, peak = map(float, report.read().split())
    return Cost(seconds, cpu_seconds, peak * (1 if sys.platform == "darwin" else 1024) / MEGABYTE)


@dataclass(frozen=True)
class FileRoundTrip:
    """A file through `bitfold compress` and `bitfold decompress`."""

    compress: Cost
    decompress: Cost
    compressed_bytes: int
    restored: Any

    def build_table(self, title: str, note: str = "") -> Table:
        """What each way took."""
        costs = {"compress": self.compress, "decompress": self.decompress}
        rows = [[verb, *astuple(cost)] for verb, cost in costs.items()]
        return Table(title, ["", "seconds", "CPU seconds", "peak MB"], rows, note)


def run_file_round_trip(
    model: str | None,
    data: Any,
    suffix: str,
    options: Sequence[str] = (),
    environment: Mapping[str, str] | None = None,
) -> FileRoundTrip:
    """Bytes as a `.txt`, an array as a `.npy`, or an image as any other file; and back."""
    write, read = {
        ".txt": (Path.write_bytes, Path.read_bytes),
        ".npy": (np.save, np.load),
    }.get(suffix, (_write_image, _read_image))
    with tempfile.TemporaryDirectory() as directory:
        original, packed = Path(directory, f"original{suffix}"), Path(directory, "packed.bf")
        restored, shared = (
            Path(directory, f"restored{suffix}"),
            ["-q", *(["-m", model] * bool(model))],
        )
        write(original, data)
        compress_cost = [*BITFOLD, "compress", *shared, *options, original, "-o", packed]
        decompress_cost = [*BITFOLD, "decompress", *shared, packed, "-o", restored]
        costs = [
            measure_process(command, environment=environment)
            for command in (compress_cost, decompress_cost)
        ]
        return FileRoundTrip(*costs, packed.stat().st_size, read(restored))


def _write_image(path: Path, image: np.ndarray) -> None:
    Image.fromarray(image).save(path)


def _read_image(path: Path) -> np.ndarray:
    with Image.open(path) as image:
        return np.asarray(image)
