"""A member's header: the model that wrote it, its options, and the type of its content."""

import math
import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bitfold.coding.container.fields import Cursor, pack_sized, pack_varint
from bitfold.errors import DamagedFileError, FormatError, InputError
from bitfold.file_io.content import MAX_DIMENSIONS, SOURCE_FORMATS, SourceFormat

MAGIC = b"\xbfBF"
FORMAT_VERSION = 2
IDENTITY_BYTES = 6
MAX_METADATA_BYTES = 1 << 28
MAX_ERROR = 255

# A file stores indices into these tables and into `SOURCE_FORMATS`: only ever append.
CODERS = ("range", "ans", "huffman", "shannon", "bits_back", "two_part", "parallel_ans")
DTYPES = (
    "|u1",
    "|i1",
    "|b1",
    *(byte_order + code + size for byte_order in "<>" for code in "ui" for size in "248"),
)

# Version 1 packs the indices into shared bytes, and so addresses only these prefixes of the tables.
_V1_CODER_COUNT, _V1_DTYPE_COUNT, _V1_SOURCE_FORMAT_COUNT = 6, 15, 5
_V1_CODER_BITS = 3

# One flag for each optional field, in the order of the fields. Version 1 has the first five.
_ARRAY, _BOUNDED, _LOSSY, _NAMED, _EMBEDDED = 1, 2, 4, 8, 16
_PAYLOAD_VERSION, _PROBE, _SOURCE_DIGEST, _QUALITY, _PSNR = 32, 64, 128, 256, 512
_V1_FLAG_LIMIT, _FLAG_LIMIT = 2 * _EMBEDDED, 2 * _PSNR

_FLOAT64 = struct.Struct("<d")


@dataclass(frozen=True)
class ArrayLayout:
    """The dtype, shape, source format and metadata of the array that a member holds."""

    dtype: np.dtype
    shape: tuple[int, ...]
    source_format: SourceFormat = "array"
    metadata: bytes = b""


@dataclass(frozen=True)
class Header:
    """The fields of a member's header."""

    identity: bytes
    coder: str
    array: ArrayLayout | None = None  # None: a stream of bytes.
    max_error: int = 0
    lossy: bool = False
    model_name: str = ""
    model: bytes = b""  # An embedded model file.
    payload_version: int = 1  # Of the family's payload layout. It is no part of the identity.
    probe: bytes = b""  # A digest of the model's outputs on a long fixed input.
    source_digest: bytes = b""  # Of the input, where the content checks do not identify it.
    quality: float | None = None  # What the encoder was asked for. Decoding ignores it and `psnr`.
    psnr: float | None = None

    @property
    def approximate(self) -> bool:
        """Whether the decoded symbols may differ from the input."""
        return self.lossy or self.max_error > 0

    @property
    def model_label(self) -> str:
        """The model's identity, and its public name if it has one."""
        name = self.model_name if self.model_name.isprintable() else ascii(self.model_name)
        return self.identity.hex() + (f" ({name})" if name else "")


def pack_header(header: Header) -> bytes:
    """Return the bytes of `header`, in the lowest version that holds it.

    Their CRC-32 seeds the checksums of the first frame.

    Raises:
        InputError: The array has too many dimensions, or too much metadata.
    """
    fields = {
        _BOUNDED: pack_varint(header.max_error) if header.max_error else b"",
        _NAMED: pack_sized(header.model_name.encode()) if header.model_name else b"",
        _EMBEDDED: pack_sized(header.model) if header.model else b"",
        _PAYLOAD_VERSION: pack_varint(header.payload_version)
        if header.payload_version > 1
        else b"",
        _PROBE: pack_sized(header.probe) if header.probe else b"",
        _SOURCE_DIGEST: pack_sized(header.source_digest) if header.source_digest else b"",
        _QUALITY: b"" if header.quality is None else _FLOAT64.pack(header.quality),
        _PSNR: b"" if header.psnr is None else _FLOAT64.pack(header.psnr),
    }
    array, coder_index = header.array, CODERS.index(header.coder)
    flags = sum(flag for flag, field in fields.items() if field)
    flags += _ARRAY * (array is not None) + _LOSSY * header.lossy
    format_index = SOURCE_FORMATS.index(array.source_format) if array else 0
    dtype_index = DTYPES.index(array.dtype.str) if array else 0
    if (
        flags < _V1_FLAG_LIMIT
        and coder_index < _V1_CODER_COUNT
        and format_index < _V1_SOURCE_FORMAT_COUNT
        and dtype_index < _V1_DTYPE_COUNT
    ):
        version, selectors = 1, bytes([flags << _V1_CODER_BITS | coder_index])
        array_type = bytes([format_index * _V1_DTYPE_COUNT + dtype_index])
    else:
        version, selectors = 2, pack_varint(coder_index) + pack_varint(flags)
        array_type = pack_varint(format_index) + pack_varint(dtype_index)
    array_field = array_type + _pack_array(array) if array else b""
    start = MAGIC + bytes([version]) + header.identity
    return b"".join([start, selectors, array_field, *fields.values()])


def read_header(cursor: Cursor) -> Header:
    """Parse the header at `cursor`, or raise `FormatError`. The first frame verifies it."""
    start, magic = cursor.position, cursor.peek(len(MAGIC))
    if not magic or not MAGIC.startswith(magic):
        if start:
            raise DamagedFileError(f"what follows the end mark, at byte {start}, is not ours")
        raise FormatError("not a bitfold file" + ("" if magic else ": it is empty"))
    version = cursor.read_exactly(len(MAGIC) + 1)[-1]
    if version > FORMAT_VERSION:
        raise FormatError(f"format {version} is newer than this bitfold reads: upgrade it")
    try:
        return _read_fields(cursor, version)
    except (IndexError, ValueError, zlib.error) as error:
        if isinstance(error, InputError):  # The stream failed, not the header.
            raise
        raise DamagedFileError(f"the header at byte {start} is damaged") from error


def _read_fields(cursor: Cursor, version: int) -> Header:
    identity = cursor.read_exactly(IDENTITY_BYTES)
    if version == 1:
        flags, coder_index = divmod(cursor.read_exactly(1)[0], 1 << _V1_CODER_BITS)
        coder = CODERS[:_V1_CODER_COUNT][coder_index]
    else:
        coder, flags = _read_table_entry(cursor, CODERS, "coder"), cursor.read_varint()
    if flags >= _FLAG_LIMIT:
        raise _create_unknown_value_error("flag", flags.bit_length() - 1)
    header = Header(
        identity,
        coder,
        _read_array(cursor, version) if flags & _ARRAY else None,
        cursor.read_varint() if flags & _BOUNDED else 0,
        bool(flags & _LOSSY),
        cursor.read_sized().decode() if flags & _NAMED else "",
        cursor.read_sized() if flags & _EMBEDDED else b"",
        cursor.read_varint() if flags & _PAYLOAD_VERSION else 1,
        cursor.read_sized() if flags & _PROBE else b"",
        cursor.read_sized() if flags & _SOURCE_DIGEST else b"",
        _read_float(cursor) if flags & _QUALITY else None,
        _read_float(cursor) if flags & _PSNR else None,
    )
    is_error_valid = not flags & _BOUNDED or 1 <= header.max_error <= MAX_ERROR
    if not (version and is_error_valid and header.payload_version):
        raise ValueError("version, max_error or payload_version is out of range")
    return header


def _read_table_entry[Entry](cursor: Cursor, table: Sequence[Entry], field_name: str) -> Entry:
    index = cursor.read_varint()
    if index >= len(table):
        raise _create_unknown_value_error(field_name, index)
    return table[index]


def _create_unknown_value_error(field_name: str, value: int) -> FormatError:
    return FormatError(
        f"the header has the unknown {field_name} {value}: the file is damaged, or was written by "
        "a newer bitfold"
    )


def _read_float(cursor: Cursor) -> float:
    value: float = _FLOAT64.unpack(cursor.read_exactly(_FLOAT64.size))[0]
    if not math.isfinite(value):
        raise ValueError(f"expected a finite number, found {value}")
    return value


def _pack_array(array: ArrayLayout) -> bytes:
    if len(array.shape) > MAX_DIMENSIONS or len(array.metadata) > MAX_METADATA_BYTES:
        raise InputError(
            f"the limits are {MAX_DIMENSIONS} dimensions, and {MAX_METADATA_BYTES >> 20} MiB of "
            "names and metadata"
        )
    data = bytes([len(array.shape)]) + b"".join(map(pack_varint, array.shape))
    if array.source_format != "array":
        deflated = zlib.compress(array.metadata, 9, -zlib.MAX_WBITS)
        is_deflated = len(deflated) < len(array.metadata)
        metadata = deflated if is_deflated else array.metadata
        data += pack_varint(len(metadata) << 1 | is_deflated) + metadata
    return data


def _read_array(cursor: Cursor, version: int) -> ArrayLayout:
    if version == 1:
        format_index, dtype_index = divmod(cursor.read_exactly(1)[0], _V1_DTYPE_COUNT)
        source_format, dtype = (
            SOURCE_FORMATS[:_V1_SOURCE_FORMAT_COUNT][format_index],
            DTYPES[dtype_index],
        )
    else:
        source_format = _read_table_entry(cursor, SOURCE_FORMATS, "form")
        dtype = _read_table_entry(cursor, DTYPES, "dtype")
    dimension_count = cursor.read_exactly(1)[0]
    if dimension_count > MAX_DIMENSIONS:
        raise ValueError("too many dimensions")
    shape = tuple(cursor.read_varint() for _ in range(dimension_count))
    metadata = b""
    if source_format != "array":
        length, is_deflated = divmod(cursor.read_varint(), 2)
        metadata = cursor.read_exactly(length)
        if is_deflated:
            inflater = zlib.decompressobj(-zlib.MAX_WBITS)
            metadata = inflater.decompress(metadata, MAX_METADATA_BYTES + 1)
            if not inflater.eof or inflater.unused_data or len(metadata) > MAX_METADATA_BYTES:
                raise ValueError("the details are not one whole stream within the limit")
    return ArrayLayout(np.dtype(dtype), shape, source_format, metadata)
