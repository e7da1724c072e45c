"""TIFF and EXIF directories, read and written with the types and bytes of their tags.

Pillow parses tags and guesses their types again when it writes them. That turns all but ASCII into
question marks, cuts IPTC to its first number, and leaves inner directories behind.
"""

import io
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np
from PIL.ExifTags import IFD
from PIL.ExifTags import Base as Tag

from bitfold.file_io.images.container import METADATA_LIMIT
from bitfold.file_io.images.raster_container import Extent

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_POINTERS = (IFD.Exif, IFD.GPSInfo, IFD.Interop)
_LONG, _SIGNED_LONG, _DIRECTORY, _BIG_DIRECTORY = 4, 9, 13, 18
_UNSIGNED_TYPES = (1, 3, _LONG, _DIRECTORY, 16, _BIG_DIRECTORY)
_RATIONALS = (5, 10)  # Two numbers to a value.
_NUMBER_BYTES = dict(enumerate((1, 1, 2, 4, 4, 1, 1, 2, 4, 4, 4, 8, 4), 1))  # By type.
_NUMBER_BYTES |= dict.fromkeys((16, 17, _BIG_DIRECTORY), 8)
_MAX_DEPTH = 3
_MAX_PINNED_OFFSET = 1 << 20
_OFFSET_SCHEMA = 0xEA1D  # Microsoft's tag for the distance by which a MakerNote has moved.


class Field(NamedTuple):
    """The values of one tag."""

    type: int
    data: bytes  # Little-endian, whatever the file's byte order.
    offset: int = 0  # Of the values in the file that they were read from.

    @classmethod
    def from_integers(cls, *integers: int) -> Self:
        """Return a field of the type LONG."""
        return cls(_LONG, struct.pack(f"<{len(integers)}I", *integers))

    @property
    def number_size(self) -> int:
        """The size of one number in bytes."""
        return _NUMBER_BYTES[self.type]


type Directory = dict[int, Field | Directory]


def get_integers(tags: Directory, tag: int, *default: int) -> list[int]:
    """Return the values of `tag`, or `default` if it is absent.

    Raises:
        ValueError: The tag holds no unsigned integers, or is absent and has no default.
    """
    field = tags.get(tag)
    if field is None and default:
        return list(default)
    if not isinstance(field, Field) or field.type not in _UNSIGNED_TYPES or not field.data:
        raise ValueError(f"expected unsigned integers in the tag {Tag(tag).name}")
    integers: list[int] = np.frombuffer(field.data, f"<u{field.number_size}").tolist()
    return integers


class TagReader:
    """Reads the first directory of a TIFF file or an EXIF block.

    It reads at most `METADATA_LIMIT` bytes, however often malicious tags point at the same ones.
    Methods raise `ValueError` for malformed data.

    Attributes:
        byte_order: "<" or ">".
        extents: The bytes that were read so far.
    """

    def __init__(self, data: bytes) -> None:
        self._data, self._remaining_bytes = data, METADATA_LIMIT
        self.extents: list[Extent] = []
        self.byte_order = ">" if self._read_bytes(0, 4).startswith(b"MM") else "<"
        self._count_size, self._offset_size = (8, 8) if data[:4] in SIGNATURES[2:] else (2, 4)
        self._start = self._read_integer(self._offset_size, self._offset_size)

    def read_tags(self, is_selected: Callable[[int], bool] = lambda tag: True) -> Directory:
        """Return the selected tags, with the EXIF, GPS and interoperability directories in them."""
        return self._read_directory(self._start, is_selected, 1)

    def has_next_directory(self) -> bool:
        """Return whether the first directory links to a second."""
        entry_count = self._read_integer(self._start, self._count_size)
        offset = self._start + self._count_size + entry_count * (4 + 2 * self._offset_size)
        return offset < len(self._data) and bool(self._read_integer(offset, self._offset_size))

    def _read_directory(
        self, start: int, is_selected: Callable[[int], bool], depth: int
    ) -> Directory:
        if depth > _MAX_DEPTH:
            raise ValueError("its tags are nested too deeply")
        code = "Q" if self._offset_size == 8 else "I"
        entry = struct.Struct(f"{self.byte_order}HH{code}{code}")
        entry_count, start = self._read_integer(start, self._count_size), start + self._count_size
        entries = entry.iter_unpack(self._read_bytes(start, entry_count * entry.size))
        tags: Directory = {}
        for index, (tag, field_type, count, pointer) in enumerate(entries, 1):
            if not is_selected(tag) or tag in tags:
                continue
            if field_type not in _NUMBER_BYTES:
                raise ValueError(f"a tag has the unknown type {field_type}")
            size, inline_offset = count * _get_value_size(field_type), start + index * entry.size
            offset = inline_offset - self._offset_size if size <= self._offset_size else pointer
            if tag in _POINTERS or field_type in (_DIRECTORY, _BIG_DIRECTORY):
                inner_start = self._read_integer(offset, _NUMBER_BYTES[field_type])
                tags[tag] = self._read_directory(inner_start, lambda tag: True, depth + 1)
            else:
                data = _swap_bytes(self._read_bytes(offset, size), field_type, self.byte_order)
                tags[tag] = Field(field_type, data, offset)
        return tags

    def _read_integer(self, start: int, size: int) -> int:
        data = self._read_bytes(start, size)
        return int.from_bytes(data, "big" if self.byte_order == ">" else "little")

    def _read_bytes(self, start: int, size: int) -> bytes:
        self._remaining_bytes -= size
        if self._remaining_bytes < 0:
            raise ValueError(f"it has over {METADATA_LIMIT >> 20} MiB of tags")
        if start + size > len(self._data):
            raise ValueError("its tags are cut short")
        self.extents.append(Extent(start, size))
        return self._data[start : start + size]


def build_tiff(tags: Directory, byte_order: str = "<", strips: Sequence[bytes] = ()) -> bytes:
    """Return a classic TIFF file with one directory, or without `strips` an EXIF block.

    Many MakerNotes hold offsets from the start of the file, so a MakerNote stays at its offset.
    Past `_MAX_PINNED_OFFSET` it moves, and the tag OffsetSchema records the distance.

    Raises:
        ValueError: A tag of a BigTIFF type has a value of more than 32 bits.
    """
    writer = _TagWriter(byte_order)
    exif = tags.get(IFD.Exif)
    if isinstance(exif, dict) and isinstance(note := exif.get(Tag.MakerNote), Field):
        tags = tags | {IFD.Exif: writer.write_maker_note(exif, note)}
    if strips:
        tags = tags | {
            Tag.StripOffsets: Field.from_integers(*map(writer.append_bytes, strips)),
            Tag.StripByteCounts: Field.from_integers(*map(len, strips)),
        }
    start = writer.append_directory(tags)
    writer.file.seek(0)
    writer.file.write(SIGNATURES[byte_order == ">"] + struct.pack(f"{byte_order}I", start))
    return writer.file.getvalue()


class _TagWriter:
    def __init__(self, byte_order: str) -> None:
        self.file, self._byte_order = io.BytesIO(bytes(8)), byte_order
        self._maker_note: Field | None = None  # With its offset in `file`.

    def write_maker_note(self, exif: Directory, note: Field) -> Directory:
        """Write `note` before anything else, and return the EXIF directory that refers to it."""
        offset = note.offset if 8 <= note.offset <= _MAX_PINNED_OFFSET else 8
        self.file.seek(offset)
        self.file.write(_swap_bytes(note.data, note.type, self._byte_order))
        self._maker_note = note._replace(offset=offset)
        exif = exif | {Tag.MakerNote: self._maker_note}
        if distance := offset - note.offset:
            if isinstance(previous := exif.get(_OFFSET_SCHEMA), Field):
                distance += int.from_bytes(previous.data[:4], "little", signed=True)
            exif[_OFFSET_SCHEMA] = Field(_SIGNED_LONG, struct.pack("<I", distance % 2**32))
        return exif

    def append_directory(self, tags: Directory) -> int:
        entries, order = [], self._byte_order
        for tag, field in sorted(tags.items()):
            if isinstance(field, dict):
                field = Field.from_integers(self.append_directory(field))
            if field.type > _DIRECTORY:
                field = _narrow_field(tag, field)
            data = _swap_bytes(field.data, field.type, order)
            count = len(data) // _get_value_size(field.type)
            if len(data) > 4:
                offset = field.offset if field is self._maker_note else self.append_bytes(data)
                data = struct.pack(f"{order}I", offset)
            entries.append(struct.pack(f"{order}HHI4s", tag, field.type, count, data))
        entry_count = struct.pack(f"{order}H", len(entries))
        return self.append_bytes(entry_count + b"".join(entries) + bytes(4))

    def append_bytes(self, data: bytes) -> int:
        """Write `data` at the next even offset over the end, and return that offset."""
        self.file.write(bytes(self.file.seek(0, io.SEEK_END) % 2))
        start = self.file.tell()
        self.file.write(data)
        return start


def _narrow_field(tag: int, field: Field) -> Field:
    """Convert BigTIFF's LONG8 to LONG, and SLONG8 to SLONG."""
    type_code, field_type = ("u", _LONG) if field.type in _UNSIGNED_TYPES else ("i", _SIGNED_LONG)
    values = np.frombuffer(field.data, f"<{type_code}8")
    narrowed = values.astype(f"<{type_code}4")
    if not np.array_equal(narrowed, values):
        raise ValueError(f"the tag {tag} has a 64-bit value; a classic TIFF holds 32 bits")
    return Field(field_type, narrowed.tobytes())


def _get_value_size(field_type: int) -> int:
    return _NUMBER_BYTES[field_type] * (2 if field_type in _RATIONALS else 1)


def _swap_bytes(data: bytes, field_type: int, byte_order: str) -> bytes:
    """Convert between `byte_order` and little-endian."""
    if byte_order == "<":
        return data
    return np.frombuffer(data, f"u{_NUMBER_BYTES[field_type]}").byteswap().tobytes()
