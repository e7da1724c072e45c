"""The `shell` fixture, which runs `bitfold` commands in the test process."""

import io
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from small_codecs import BLOCK_ROWS, get_array_model, get_byte_model

from bitfold import cli
from bitfold.coding.engines.markov import MarkovEngine


@dataclass
class Result:
    status: int
    out: bytes
    lines: list[str]


class Shell:
    """Runs `bitfold` in this process, in its own working directory."""

    def __init__(self, capture, monkeypatch):
        self._capture, self._monkeypatch = capture, monkeypatch

    def run(self, line, stdin=b""):
        self._monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        status = cli.main(shlex.split(line))
        out, err = self._capture.readouterr()
        return Result(status, out, err.decode().splitlines())

    def run_ok(self, line, stdin=b""):
        result = self.run(line, stdin)
        assert result.status == 0, result.lines
        return result

    def assert_rejected(self, line, cause, stdin=b""):
        """One line that names the cause, a non-zero exit, and no file made or changed."""
        before = self.snapshot_tree()
        result = self.run(line, stdin)
        assert result.status != 0
        assert len(result.lines) == 1 and cause in result.lines[0], result.lines
        assert self.snapshot_tree() == before
        return result

    @staticmethod
    def snapshot_tree(root="."):
        paths = Path(root).rglob("*")
        return {str(path.relative_to(root)): path.is_file() and path.read_bytes() for path in paths}


@pytest.fixture
def shell(tmp_path, monkeypatch, capsysbinary):
    """With the models `m` of bytes and `arrays` of integers under 4, whose blocks are short."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(MarkovEngine, "get_max_block_rows", lambda self, row_shape: BLOCK_ROWS)
    get_byte_model().save("m")
    get_array_model().save("arrays")
    return Shell(capsysbinary, monkeypatch)
