"""Reading and writing integer arrays in .npy and IDX files, plain or gzipped.

`Content.metadata` holds only what the array does not determine: a .npy file's header, and any bytes
after the values. It is empty if the file has no such bytes and its header is the one that numpy
writes for C order.
"""

import gzip
import io
import math
import struct
import zlib
from pathlib import Path
from tokenize import TokenError
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy

from bitfold.errors import DamagedFileError, InputError, get_first_line, wrap_read_errors
from bitfold.file_io.content import MAX_DIMENSIONS, Content
from bitfold.file_io.paths import PathLike

HEAD_BYTES = 1024  # The prefix length that `has_array_signature` needs, gzipped or not.

_NPY_MAGIC, _GZIP_MAGIC = b"\x93NUMPY", b"\x1f\x8b"
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_MAX_HEADER_BYTES = 1 << 14
_MAX_TRAILER_BYTES = 1 << 24
_CHUNK_BYTES = 1 << 24


def is_gzipped(head: bytes) -> bool:
    """Return whether a file that starts with `head` is a gzip stream."""
    return head.startswith(_GZIP_MAGIC)


def has_array_signature(head: bytes) -> bool:
    """Return whether a file that starts with `head` is .npy or IDX, gzipped or not."""
    if is_gzipped(head):
        try:
            head = zlib.decompressobj(16 + zlib.MAX_WBITS).decompress(head, len(_NPY_MAGIC))
        except zlib.error:
            return False
    return head.startswith(_NPY_MAGIC) or _is_idx(head)


def is_npy_or_idx_file(path: PathLike) -> bool:
    """Return whether the regular file `path` is .npy or IDX. Raise `InputError` if unreadable."""
    with wrap_read_errors(path), open(path, "rb") as file:
        return has_array_signature(file.read(HEAD_BYTES))


def read_array(path: PathLike, *, allow_floats: bool = False) -> Content:
    """Read a .npy or IDX file, plain or gzipped.

    Args:
        path: The file. A plain regular file is memory-mapped, so it may be larger than memory.
        allow_floats: Whether to accept floating-point values as well as integers.

    Raises:
        InputError: The file is unreadable, or `parse_array` rejects it.
    """
    with wrap_read_errors(path), open(path, "rb") as file:
        data = np.memmap(file, mode="r") if Path(path).is_file() and file.peek(1) else file.read()
    try:
        return parse_array(data, allow_floats=allow_floats)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def parse_array(
    data: bytes | np.ndarray, *, allow_floats: bool = False, allow_trailer: bool = False
) -> Content:
    """Parse a .npy or IDX file, plain or gzipped.

    Args:
        data: The file's bytes. The symbols may share their memory.
        allow_floats: Whether to accept floating-point values as well as integers.
        allow_trailer: Whether to store up to 16 MiB after a plain file's values in the metadata.

    Returns:
        Content from which `write_array` writes the same bytes, but not gzipped.

    Raises:
        InputError: The file is malformed, truncated or too long, or has another dtype.
    """
    raw = np.frombuffer(data, np.uint8)
    if is_gzipped(raw[:2].tobytes()):
        raw, allow_trailer = _decompress_gzip(raw, allow_floats), False
    head = raw[:_MAX_HEADER_BYTES].tobytes()
    shape, fortran_order, dtype, start = _parse_header(head, allow_floats)
    expected_size, actual_size = math.prod(shape) * dtype.itemsize, len(raw) - start
    if not 0 <= actual_size - expected_size <= _MAX_TRAILER_BYTES * allow_trailer:
        cause = "is truncated" if actual_size < expected_size else "has data after its array"
        raise InputError(
            f"the file {cause}: expected {expected_size:,} bytes for shape {shape}, and found "
            + (f"{actual_size:,}" if actual_size < expected_size else "more")
        )
    values, trailer = raw[start : start + expected_size], raw[start + expected_size :].tobytes()
    if dtype.kind == "b" and values.max(initial=0) > 1:  # A cast would turn such a byte into 1.
        dtype = np.dtype(np.uint8)
    try:
        symbols = values.view(dtype).reshape(shape, order="F" if fortran_order else "C")
    except ValueError as error:
        raise InputError(f"the header declares the invalid shape {shape}") from error
    if _is_idx(head):
        return Content(symbols, "idx", trailer)
    metadata = head[:start] + trailer
    return Content(symbols, "npy", b"" if metadata == _build_npy_header(symbols) else metadata)


def write_array(sink: BinaryIO, content: Content) -> None:
    """Write the file that `content` was parsed from, without gzip compression.

    Args:
        sink: The output stream.
        content: The array. Any source format other than `idx` is written as .npy.

    Raises:
        DamagedFileError: The metadata or the source format does not match the array.
    """
    symbols, trailer = content.symbols, b""
    if content.source_format == "idx":
        codes = [
            code
            for code, type_name in _IDX_TYPES.items()
            if _is_same_type(np.dtype(type_name), symbols.dtype)
        ]
        if not codes or max(symbols.shape, default=1 << 32) >= 1 << 32:
            raise DamagedFileError(f"IDX cannot store {symbols.dtype} of shape {symbols.shape}")
        header = struct.pack(f">2xBB{symbols.ndim}I", codes[0], symbols.ndim, *symbols.shape)
        symbols, trailer = symbols.astype(_IDX_TYPES[codes[0]], copy=False), content.metadata
    elif content.source_format == "npy" and content.metadata:
        try:
            shape, fortran_order, dtype, start = _parse_header(content.metadata)
        except InputError as error:
            raise DamagedFileError(f"the stored .npy header is damaged: {error}") from error
        header, trailer = content.metadata[:start], content.metadata[start:]
        if dtype.kind == "b" and symbols.dtype == np.uint8:
            dtype = symbols.dtype
        if shape != symbols.shape or not _is_same_type(dtype, symbols.dtype):
            raise DamagedFileError(
                f"the stored .npy header declares {dtype} of shape {shape}; "
                f"the array is {symbols.dtype} of shape {symbols.shape}"
            )
        symbols = (symbols.T if fortran_order else symbols).astype(dtype, copy=False)
    else:
        header = _build_npy_header(symbols)
    sink.write(header)
    raw = symbols.ravel().view(np.uint8)
    for start in range(0, len(raw), _CHUNK_BYTES):
        sink.write(raw[start : start + _CHUNK_BYTES].data)
    sink.write(trailer)


def _is_idx(head: bytes) -> bool:
    return (
        len(head) >= 4
        and head[:2] == b"\0\0"
        and head[2] in _IDX_TYPES
        and 1 <= head[3] <= MAX_DIMENSIONS
    )


def _is_same_type(first: np.dtype, second: np.dtype) -> bool:
    return (first.kind, first.itemsize) == (second.kind, second.itemsize)


def _parse_header(
    head: bytes, allow_floats: bool = False
) -> tuple[tuple[int, ...], bool, np.dtype, int]:
    """Return the shape, the Fortran-order flag, the dtype, and the byte offset of the values."""
    if _is_idx(head):
        fortran_order, dtype, start = False, np.dtype(_IDX_TYPES[head[2]]), 4 + 4 * head[3]
        if len(head) < start:
            raise InputError(
                f"the file is truncated: expected a header of {start} bytes, and found {len(head)}"
            )
        shape = struct.unpack_from(f">{head[3]}I", head, 4)
    elif head.startswith(_NPY_MAGIC):
        file = io.BytesIO(head)
        try:
            is_version_1 = npy.read_magic(file) == (
                1,
                0,
            )  # Later versions have a wider length field.
            read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
            shape, fortran_order, dtype = read_header(file)
        except (ValueError, TypeError, SyntaxError, TokenError, RecursionError) as error:
            raise InputError(f"the .npy header is damaged: {get_first_line(error)}") from error
        start = file.tell()
    else:
        description = f"one that starts with {head[:8]!r}" if head else "an empty one"
        raise InputError(f"expected a .npy or IDX file, and found {description}")
    if dtype.kind not in ("uibf" if allow_floats else "uib"):
        expected_type = "numbers" if allow_floats else "integers"
        raise InputError(f"expected an array of {expected_type}, and found {dtype.name}")
    if min(shape, default=0) < 0:
        raise InputError(f"the header declares the invalid shape {shape}")
    return tuple(map(int, shape)), fortran_order, dtype, start


def _build_npy_header(symbols: np.ndarray) -> bytes:
    """Build a version 1.0 header as numpy 2 does, but without numpy, since it must never change."""
    text = f"{{'descr': '{symbols.dtype.str}', 'fortran_order': False, 'shape': {symbols.shape}, }}"
    text += " " * (21 - len(str(len(symbols))) if symbols.ndim else 0)
    text += " " * (64 - (len(text) + 11) % 64) + "\n"
    return _NPY_MAGIC + struct.pack("<BBH", 1, 0, len(text)) + text.encode()


def _decompress_gzip(compressed: np.ndarray, allow_floats: bool) -> np.ndarray:
    """Decompress up to the size that the header declares, plus one byte to detect extra data."""
    try:
        with gzip.open(io.BytesIO(compressed.data)) as file:
            raw = bytearray(file.read(_MAX_HEADER_BYTES))
            shape, _, dtype, start = _parse_header(bytes(raw), allow_floats)
            size = start + math.prod(shape) * dtype.itemsize
            while len(raw) <= size and (chunk := file.read(min(_CHUNK_BYTES, size + 1 - len(raw)))):
                raw += chunk
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(
            f"the gzip stream is truncated or damaged: {get_first_line(error)}"
        ) from error
    return np.frombuffer(raw, np.uint8)
