"""Fuzz bitfold's parsers under memory and time limits: `cd tests && python -m fuzzer`.

The seed of an input determines it, so `--first N --inputs 1` reproduces a finding. Kernels do not
check bounds. Set NUMBA_BOUNDSCHECK=1 and a separate NUMBA_CACHE_DIR to detect invalid indices.
"""

import argparse
import contextlib
import multiprocessing
import random
import resource
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import torch
from fuzzer import seeds
from fuzzer.targets import TARGETS
from golden import cases

from bitfold.errors import BitfoldError

MEMORY_BYTES = 1 << 30  # Address space in addition to that of the libraries and the models.
CPU_SECONDS = 30  # Per input, which may have to compile a kernel.
IDLE_TIMEOUT_SECONDS = 600  # A deadlock takes no CPU time.


def select_target(seed):
    """Return the target for the input `seed`, and the random generator to pass to it."""
    rng = random.Random(seed)
    return rng.choices(list(TARGETS), list(TARGETS.values()))[0], rng


def run_input(seed, models):
    """Run one input, and return `accepted`, `rejected` or the description of a finding."""
    target, rng = select_target(seed)
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        contextlib.chdir(temporary_directory),
        warnings.catch_warnings(record=True) as caught_warnings,
    ):
        try:
            target(rng, models)
            outcome = "accepted"
        except BitfoldError as error:
            outcome = "rejected" if _is_valid_rejection(error) else traceback.format_exc()
        except BaseException:  # A Rust panic is not an `Exception`.
            outcome = traceback.format_exc()
    if caught_warnings and outcome in ("accepted", "rejected"):
        warning = caught_warnings[0]
        return f"{warning.filename}:{warning.lineno}: warning: {warning.message}"
    return outcome


def _is_valid_rejection(error):
    """Return whether `error` has a one-line message and was not caused by a failed allocation."""
    text = str(error)
    while error is not None:
        if isinstance(error, MemoryError) or "can't allocate" in str(error):
            return False
        error = error.__cause__ or error.__context__
    return text and "\n" not in text


def run_worker(input_seeds, models, pipe):
    page_count = int(Path("/proc/self/statm").read_text().split()[0])
    memory_limit = page_count * resource.getpagesize() + MEMORY_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (memory_limit, memory_limit))
    for seed in input_seeds:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # No handler, so it also stops a kernel.
        start = time.process_time()
        pipe.send((run_input(seed, models), time.process_time() - start))


def collect_outcomes(input_seeds, models):
    """Yield each input's outcome and CPU seconds. A worker crash is a finding; a new one starts."""
    context, completed_count = multiprocessing.get_context("fork"), 0
    while completed_count < len(input_seeds):
        receiver, sender = context.Pipe(duplex=False)
        worker = context.Process(
            target=run_worker, args=(input_seeds[completed_count:], models, sender), daemon=True
        )
        worker.start()
        sender.close()
        with contextlib.suppress(EOFError):
            while completed_count < len(input_seeds) and receiver.poll(IDLE_TIMEOUT_SECONDS):
                yield receiver.recv()
                completed_count += 1
        worker.kill()
        worker.join()
        if completed_count < len(input_seeds):
            timed_out = -worker.exitcode in (signal.SIGPROF, signal.SIGKILL)
            yield "it hangs" if timed_out else f"it crashes with status {worker.exitcode}", 0
            completed_count += 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inputs", type=int, default=100_000)
    parser.add_argument("--first", type=int, default=0, help="the seed of the first input")
    parser.add_argument("--targets", nargs="+", help="skip the inputs of all others")
    models = [*cases.TRAINED, *cases.PRETRAINED]
    parser.add_argument("--models", nargs="+", default=models, choices=models)
    arguments = parser.parse_args()
    input_seeds = [
        seed
        for seed in range(arguments.first, arguments.first + arguments.inputs)
        if not arguments.targets or select_target(seed)[0].__name__ in arguments.targets
    ]
    torch.set_num_threads(1)
    for model in arguments.models:  # This compiles most kernels before the limits apply.
        seeds.load_seeds(model)

    counts, seconds = defaultdict(Counter), defaultdict(list)
    for seed, (outcome, cpu_seconds) in zip(
        input_seeds, collect_outcomes(input_seeds, arguments.models), strict=True
    ):
        name = select_target(seed)[0].__name__
        if outcome not in ("accepted", "rejected"):
            print(f"Input {seed}, of {name}: {outcome}\n", file=sys.stderr)
            outcome = "findings"
        counts[name][outcome] += 1
        seconds[name].append((cpu_seconds, seed))
    print("target                accepted rejected findings  CPU seconds  slowest (input)")
    for name, count in sorted(counts.items()):
        columns = "".join(
            f"{count[category]:9}" for category in ("accepted", "rejected", "findings")
        )
        total, (max_seconds, seed) = (
            sum(cpu_seconds for cpu_seconds, _ in seconds[name]),
            max(seconds[name]),
        )
        print(f"{name:21}{columns}{total:13.1f}{max_seconds:9.2f} ({seed})")
    return any(count["findings"] for count in counts.values())


if __name__ == "__main__":
    sys.exit(main())
