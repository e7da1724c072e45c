"""Kill `compress` and `decompress` at random times: `cd tests && python -m fuzzer.kills`.

After a signal, each path must hold either its previous content or the complete result. A rerun must
then produce the same files as an uninterrupted run.
"""

import argparse
import contextlib
import io
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from golden import cases, inputs
from PIL import Image

from bitfold import cli
from bitfold.file_io.paths import is_partial

SIGNALS = [signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT]
JOBS = [
    ("markov", "compress text -o new"),
    ("markov", "compress text -o earlier --force"),
    ("markov", "compress -r tree -o new"),
    ("markov", "compress -r tree"),
    ("markov", "decompress text.bf -o new"),
    ("markov", "decompress text.bf -o earlier --force"),
    ("markov", "decompress -r packed -o new"),
    ("vae", "compress images -o new"),
    ("vae", "decompress images.bf -o new"),
    ("vae", "decompress images.bf -o empty"),
    ("vae", "decompress images.bf -o images --force"),
]


def run_command(model, line):
    with contextlib.redirect_stderr(io.StringIO()):
        return cli.main([*line.split(), "-m", str(cases.get_model_path(model)), "--threads", "1"])


def create_inputs():
    for directory in ("tree/inner", "images", "empty"):
        Path(directory).mkdir(parents=True)
    Path("text").write_bytes(inputs.generate_repeated_text(100_000))
    Path("earlier").write_bytes(b"An earlier file.")
    for index in range(12):
        Path("tree", "inner" * (index % 2), str(index)).write_bytes(
            inputs.generate_text(500, index)
        )
    for index, image in enumerate(inputs.generate_spots(60)):
        Image.fromarray(image).save(f"images/{index}.png", compress_level=0)
    assert not run_command("markov", "compress text") + run_command(
        "markov", "compress -r tree -o packed"
    )
    assert not run_command("vae", "compress images")


def snapshot_files():
    """Return the bytes and the mode of each path, except those inside partial directories."""
    paths = (path for path in Path().rglob("*") if not any(map(is_partial, path.parents)))
    return {path: (path.is_file() and path.read_bytes(), path.stat().st_mode) for path in paths}


@contextlib.contextmanager
def enter_directory_copy():
    with tempfile.TemporaryDirectory() as temporary_directory:
        shutil.copytree(".", temporary_directory, dirs_exist_ok=True)
        with contextlib.chdir(temporary_directory):
            yield


def start_job(job):
    process = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(run_command(*job))
    )
    process.start()
    return process


def interrupt_job(job, signal_number, delay_seconds, expected):
    """Signal `job` after a delay, and return the outcome. An outcome with capitals is a failure."""
    before, process = snapshot_files(), start_job(job)
    time.sleep(delay_seconds)
    os.kill(process.pid, signal_number)
    process.join()
    after = snapshot_files()
    partial_paths = [path for path in after if is_partial(path)]
    for path in {*before, *after} - {*partial_paths}:
        if after.get(path, [None])[0] not in (s.get(path, [None])[0] for s in (before, expected)):
            return "CORRUPT OUTPUT"
    if partial_paths and signal_number != signal.SIGKILL:
        return "STALE PARTIAL FILE"
    if after != expected and (run_command(*job) or snapshot_files() != expected):
        return "UNFINISHED by a rerun"
    return "too late" if not process.exitcode else "left a partial" if partial_paths else "clean"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20, help="for each job")
    kill_count, rng, failure_count = parser.parse_args().kills, random.Random(0), 0
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        contextlib.chdir(temporary_directory),
    ):
        create_inputs()
        for job in JOBS:
            with enter_directory_copy():
                assert not run_command(*job)  # This also completes all imports and compilation.
                expected = snapshot_files()
            with enter_directory_copy():
                start = time.perf_counter()
                start_job(job).join()
                seconds, outcomes = time.perf_counter() - start, Counter()
            for _ in range(kill_count):
                with enter_directory_copy():
                    signal_number = rng.choice(SIGNALS)
                    outcome = interrupt_job(job, signal_number, rng.uniform(0, seconds), expected)
                outcomes[outcome if outcome.islower() else f"{outcome} ({signal_number.name})"] += 1
                failure_count += not outcome.islower()
            print(f"{job[1]:45}{dict(sorted(outcomes.items()))}", flush=True)
    return failure_count > 0


if __name__ == "__main__":
    sys.exit(main())
