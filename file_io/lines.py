"""Reading files that hold one record per line."""

import codecs
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bitfold.errors import InputError
from bitfold.file_io.datasets.corpus import Corpus
from bitfold.file_io.datasets.files import find_byte_files, open_decompressed
from bitfold.file_io.paths import PathLike

_CHUNK_BYTES = 1 << 20


def read_lines(pattern: PathLike) -> Iterator[bytes]:
    """Yield the non-empty lines of the files that `pattern` names, without their terminators.

    Lines end in LF or CR LF, and a lone CR is data. In a file whose first MiB has CR but no LF
    before its last byte, CR ends a line too. A UTF-8 byte-order mark is skipped.

    Raises:
        InputError: If a file is unreadable or is UTF-16, or if there is no line.
    """
    has_record = False
    for path in find_byte_files(pattern):
        for line in _split_lines(path):
            if record := line.removesuffix(b"\r"):
                has_record = True
                yield record
    if not has_record:
        raise InputError(f"{pattern}: the data is empty")


def build_line_corpus(pattern: PathLike) -> Corpus:
    """Return the lines of `read_lines(pattern)` as a corpus, each terminated by LF.

    The data is in a memory-mapped temporary file, so it may be larger than memory.

    Raises:
        InputError: As for `read_lines`.
    """
    with tempfile.TemporaryFile() as file:
        file.writelines(line + b"\n" for line in read_lines(pattern))
        file.flush()
        return Corpus([np.memmap(file, np.uint8, "r")])


def _split_lines(path: Path) -> Iterator[bytes]:
    with open_decompressed(path) as file:
        chunk = file.read(_CHUNK_BYTES).removeprefix(codecs.BOM_UTF8)
        if chunk.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise InputError(f"{path}: found a UTF-16 byte-order mark; expected lines in UTF-8")
        has_cr_terminators = b"\r" in chunk and b"\n" not in chunk[:-1]
        unterminated: list[bytes] = []
        while chunk:
            *lines, tail = (chunk.replace(b"\r", b"\n") if has_cr_terminators else chunk).split(
                b"\n"
            )
            if lines:
                lines[0] = b"".join([*unterminated, lines[0]])
                unterminated.clear()
                yield from lines
            unterminated.append(tail)
            chunk = file.read(_CHUNK_BYTES)
        yield b"".join(unterminated)
