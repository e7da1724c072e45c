"""What only a real process shows: imports, signals, and pipes that close."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from subprocess import PIPE

import pytest
from small_codecs import generate_noise

BITFOLD = [sys.executable, "-m", "bitfold.cli"]


@pytest.mark.parametrize(
    ("line", "forbidden_modules"),
    [
        ("--help", {"torch", "numpy"}),
        ("compress -m m m", {"torch", "lightning", "hydra", "matplotlib", "distributed", "PIL"}),
    ],
)
def test_a_command_imports_only_what_it_needs(shell, line, forbidden_modules):
    code = "import sys, bitfold.cli as c; status = c.main(); print(*sys.modules); sys.exit(status)"
    process = subprocess.run([sys.executable, "-c", code, *line.split()], stdout=PIPE, check=True)
    assert not forbidden_modules & set(process.stdout.decode().split())


def test_a_closed_pipe_ends_quietly(shell):
    blob = shell.run_ok("compress -m m", generate_noise(50)).out
    reader, writer = os.pipe()
    os.close(reader)
    process = subprocess.run(
        [*BITFOLD, "decompress", "-mm"], input=blob, stdout=writer, stderr=PIPE
    )
    os.close(writer)
    assert (process.returncode, process.stderr) == (128 + signal.SIGPIPE, b"")


def test_a_terminated_command_leaves_nothing_behind(shell):
    before = shell.snapshot_tree()
    with subprocess.Popen(
        [*BITFOLD, "compress", "-mm", "-oout"], stdin=PIPE, stderr=PIPE
    ) as process:
        while process.poll() is None and not list(Path().glob(".bitfold-*")):
            time.sleep(0.02)
        process.terminate()
        assert process.stderr.read() == b"bitfold: interrupted\n"
    assert (process.returncode, shell.snapshot_tree()) == (128 + signal.SIGTERM, before)


def test_coloured_help_has_one_usage_prefix(shell, monkeypatch):
    monkeypatch.setenv("PYTHON_COLORS", "1")
    help_text = shell.run_ok("compress --help").out.decode()
    assert "\x1b[" in help_text
    assert re.sub(r"\x1b\[[\d;]*m", "", help_text).startswith("usage: bitfold compress [-h]")


def test_frozen_objects_cause_no_leak_report_at_exit():
    pytest.importorskip("triton")  # It is built with nanobind, and Lightning imports it.
    code = "from bitfold.commands.garbage_collection import import_frozen; import_frozen('triton')"
    assert subprocess.run([sys.executable, "-c", code], stderr=PIPE, check=True).stderr == b""
