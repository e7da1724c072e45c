"""Runs a sample of the fuzzer's inputs, and tests that it detects each type of failure."""

import os
import signal

import pytest
from fuzzer import __main__ as fuzzer
from golden.cases import TRAINED
from support import ROOT, run_python

from bitfold.errors import InputError


def test_a_sample_of_mutated_inputs_has_no_finding():
    table = run_python("-m", "fuzzer", "--inputs", 1500, "--models", *TRAINED, cwd=ROOT / "tests")
    assert len(table.splitlines()) == 1 + len(fuzzer.TARGETS)


def raise_input_error(message):
    raise InputError(message)


def loop_forever():
    while True:
        pass


@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        (lambda: [][0], "IndexError"),
        (lambda: raise_input_error("two\nlines"), "InputError"),
        (lambda: bytes(2 * fuzzer.MEMORY_BYTES), "MemoryError"),
        (lambda: os.kill(os.getpid(), signal.SIGUSR1), "crashes"),
        (loop_forever, "hangs"),
    ],
)
def test_a_failure_is_reported_and_the_run_continues(fault, finding, monkeypatch):
    targets = [lambda *_: None, lambda *_: fault(), lambda *_: raise_input_error("one line")]
    monkeypatch.setattr(fuzzer, "select_target", lambda seed: (targets[seed], None))
    monkeypatch.setattr(fuzzer, "CPU_SECONDS", 0.3)
    first, second, third = (outcome for outcome, _ in fuzzer.collect_outcomes(range(3), []))
    assert (first, third) == ("accepted", "rejected")
    assert finding in second
