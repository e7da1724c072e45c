"""Opens a job's input. A failed read raises `InputError`, to distinguish it from a failed write."""

import contextlib
import io
import stat
import sys
import tempfile
from collections.abc import Iterator
from typing import Any, BinaryIO, cast

from bitfold.commands.jobs import Job
from bitfold.errors import InputError, wrap_write_errors
from bitfold.file_io.permissions import FileStatus, read_status

_CHUNK_BYTES = 1 << 20


@contextlib.contextmanager
def open_input(job: Job) -> Iterator[tuple[BinaryIO, FileStatus | None]]:
    """Yield the input stream, and its status if it is a regular file.

    Raises:
        InputError: The input is a directory, or stdin is closed.
        OSError: The file cannot be opened.
    """
    with contextlib.ExitStack() as stack:
        if job.source is None:
            if sys.stdin is None:
                raise InputError("it is closed")
            try:
                raw = _InputFile(sys.stdin.fileno(), closefd=False)
            except io.UnsupportedOperation:  # An in-memory stream.
                raw = None
        elif job.source.is_dir():
            raise InputError("it is a directory: pass -r to process every file in it")
        else:
            raw = _InputFile(str(job.source))
        if raw is None:
            yield sys.stdin.buffer, None
            return
        stream = stack.enter_context(io.BufferedReader(raw))
        status = read_status(stream.fileno())
        yield stream, status if stat.S_ISREG(status.stat.st_mode) else None


@contextlib.contextmanager
def ensure_regular_file(stream: BinaryIO, status: FileStatus | None) -> Iterator[BinaryIO]:
    """Yield `stream` if it is a regular file at offset 0, or else a temporary copy of its rest.

    Raises:
        OutputError: The temporary file cannot be written.
    """
    if status is not None and stream.tell() == 0:
        yield stream
        return
    with contextlib.ExitStack() as stack:
        with wrap_write_errors("a temporary copy of the input"):
            directory = tempfile.gettempdir()
        with wrap_write_errors(f"a temporary copy of the input in {directory} (set TMPDIR)"):
            # Unbuffered, so that closing it after a failed write does not fail again.
            raw = stack.enter_context(tempfile.TemporaryFile(buffering=0))
            while chunk := memoryview(stream.read(_CHUNK_BYTES)):
                while chunk:
                    chunk = chunk[raw.write(chunk) :]
            raw.seek(0)
        yield cast(BinaryIO, stack.enter_context(io.BufferedReader(raw)))


class _InputFile(io.FileIO):
    def readinto(self, buffer: Any) -> int | None:
        with _convert_read_errors():
            return super().readinto(buffer)

    def readall(self) -> bytes:
        with _convert_read_errors():
            return super().readall()


@contextlib.contextmanager
def _convert_read_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read the input: {error.strerror or error}") from error
