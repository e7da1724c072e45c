"""Kill small training runs at random points, and check that they lose no model and resume.

    python tests/kill_training.py --runs 40 --seed 0

Each run is killed and resumed up to three times. A kill point is a number of function calls after a
target function is entered, so a seed reproduces it regardless of machine load. Every run is a fork
of this process, which has already imported Lightning.
"""

import os

os.environ["OMP_NUM_THREADS"] = "1"  # A thread pool does not survive a fork.

import argparse
import contextlib
import io
import itertools
import math
import random
import signal
import sys
import tempfile
import traceback
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from support import TINY_EXPERIMENTS, build_train_arguments

from bitfold import train
from bitfold.coding.store.checkpoints import read_checkpoint
from bitfold.coding.store.model_names import read_model
from bitfold.training import run as runs
from bitfold.training import run_directory as run_directories
from bitfold.training.callbacks.training_control import TrainingControlCallback
from bitfold.training.module import CompressionModule
from bitfold.training.run_directory import RunDirectory

SIGNALS = {
    "SIGKILL": [signal.SIGKILL],
    "SIGTERM": [signal.SIGTERM],
    "SIGHUP": [signal.SIGHUP, signal.SIGHUP],  # From the terminal, and from the shell.
    "SIGINT": [signal.SIGINT],
    "SIGINT twice": [signal.SIGINT, signal.SIGINT],
}
# Kill targets: the owner and name of a function, its entry count, and the maximum call count.
TARGETS = [
    (runs, "build_module", 1, 50_000),
    (RunDirectory, "initialize_run", 1, 20_000),
    (CompressionModule, "training_step", 6, 1_000),
    (CompressionModule, "run_validation", 3, 500),
    (TrainingControlCallback, "_save_checkpoint", 3, 5_000),
    (run_directories, "write_restricted", 7, 250),
    (RunDirectory, "export_best", 1, 20_000),
]
# The phase of a kill, by the innermost of these functions on the stack.
PHASES = {
    "main": "start-up",
    "initialize_run": "initialization",
    "_fit_model": "training",
    "run_validation": "validation",
    "_save_checkpoint": "checkpoint",
    "_export_model": "export",
}
SHORT_RUN_OVERRIDES = ["trainer.max_steps=6", "schedule.validations=3"]


@dataclass(frozen=True)
class KillPlan:
    signals: str
    target: tuple
    entry_index: int
    call_count: int

    @classmethod
    def from_random(cls, generator):
        *target, entries, calls = generator.choice(TARGETS)
        signals = generator.choice(["SIGKILL", *SIGNALS])
        return cls(signals, tuple(target), generator.randrange(entries), generator.randrange(calls))

    def install_hook(self, phase_path):
        owner, name = self.target
        original, entries, calls = getattr(owner, name), itertools.count(), itertools.count()

        def count_call(frame, *_):
            if next(calls) == self.call_count:
                sys.setprofile(None)
                running = (entry.f_code.co_name for entry, _ in traceback.walk_stack(frame))
                phase_path.write_text(next(filter(None, map(PHASES.get, running))))
                self._send_signals()

        def wrapper(*arguments):
            if next(entries) == self.entry_index:
                sys.setprofile(count_call)
            return original(*arguments)

        setattr(owner, name, wrapper)

    def _send_signals(self):
        if self.signals == "SIGHUP":  # Simulate a closed terminal, to which writes fail.
            reader, writer = os.pipe()
            os.close(reader)
            os.dup2(writer, 1)
            os.dup2(writer, 2)
        for signal_number in SIGNALS[self.signals]:
            signal.raise_signal(signal_number)


def run_forked(arguments, log, kill=None):
    """Return the exit status of `bitfold train`, and the phase of `kill` ("" if not reached)."""
    phase_path = log.with_suffix(".phase")
    phase_path.write_text("")
    sys.stdout.flush()
    if not (child := os.fork()):
        status = 99
        try:
            output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
            os.dup2(output, 1)
            os.dup2(output, 2)
            signal.signal(signal.SIGINT, signal.default_int_handler)  # Also in a background job.
            signal.signal(signal.SIGHUP, signal.SIG_DFL)
            if kill:
                kill.install_hook(phase_path)
            status = train.main(arguments)
        except BaseException as error:
            sys.setprofile(None)
            sys.excepthook(type(error), error, error.__traceback__)
        finally:
            os._exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), phase_path.read_text()


def read_identities(run_directory):
    """Return the identities of all models and checkpoints. A damaged file raises an error."""
    paths = [
        *run_directory.path.glob("*.safetensors"),
        *run_directory.checkpoint_directory.glob("*.ckpt"),
    ]
    return {read_model(path).identity for path in paths}


def read_best_loss(run_directory):
    return read_checkpoint(run_directory.best_checkpoint)["callbacks"]["Supervisor"]["best"]["loss"]


def run_with_kills(arguments, reference_run, run_directory, generator):
    """Kill and resume one run until it completes. Yield the counter names of each kill."""
    log, previous_identities = run_directory.path.with_suffix(".log"), set()
    for kill in [*(KillPlan.from_random(generator) for _ in range(3)), None]:
        resumed = run_directory.resume_checkpoint is not None
        # Without a checkpoint, the run restarts with or without `resume`.
        resume = [f"resume={run_directory.path}"] * (resumed or generator.random() < 0.5)
        status, phase = run_forked(
            [*arguments, f"run_dir={run_directory.path}", *resume], log, kill
        )
        diagnostics = f"{kill}, status {status}:\n{log.read_text()}"
        assert previous_identities <= (previous_identities := read_identities(run_directory)), (
            f"a model was lost: {diagnostics}"
        )
        if not phase:
            assert status == 0, diagnostics
            break
        yield from ["kills", kill.signals, phase, *["resumed runs"] * resumed]
        assert status != 99, diagnostics
        if kill.signals not in ("SIGKILL", "SIGINT twice") and phase != "start-up":
            assert (
                read_model(run_directory.model_path).identity
                == read_model(run_directory.best_checkpoint).identity
            ), diagnostics
        if status == 0:
            break
    actual, expected = (
        read_checkpoint(entry.resume_checkpoint)["state_dict"]
        for entry in (run_directory, reference_run)
    )
    assert all(actual[name].equal(expected[name]) for name in expected), (
        f"weights differ: {diagnostics}"
    )
    model = read_model(run_directory.model_path).identity
    assert model == read_model(run_directory.best_checkpoint).identity, diagnostics
    # A signal adds a validation, which may find a better model.
    assert model == read_model(reference_run.model_path).identity or read_best_loss(
        run_directory
    ) < read_best_loss(reference_run)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("experiments", nargs="*", default=["text", "gru", "vae", "markov"])
    options, kills = parser.parse_args(), Counter()
    for experiment in options.experiments:
        with tempfile.TemporaryDirectory() as name:
            temporary_directory = Path(name)
            reference_run = RunDirectory(temporary_directory / "reference")
            data = TINY_EXPERIMENTS[experiment].write_training_data(temporary_directory)
            arguments = build_train_arguments(
                experiment, data, reference_run.path, *SHORT_RUN_OVERRIDES
            )
            with (
                contextlib.redirect_stdout(io.StringIO()),
                contextlib.redirect_stderr(io.StringIO()),
            ):
                assert train.main(arguments) == 0
            for run in range(math.ceil(options.runs / len(options.experiments))):
                generator = random.Random(f"{options.seed} {experiment} {run}")
                run_directory = RunDirectory(temporary_directory / f"run{run}")
                kills.update(run_with_kills(arguments, reference_run, run_directory, generator))
    for name in ("kills", "resumed runs", *SIGNALS, *PHASES.values()):
        print(f"{name}: {kills[name]}")


if __name__ == "__main__":
    main()
