"""Containers of BMP, PNM and TIFF files: the file's other bytes, and where the samples lie."""

import bisect
import itertools
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from bitfold.file_io.images.sample_layout import SampleLayout

_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_LENGTH = struct.Struct("<I")
_PALETTE_AND_POLARITY = struct.Struct("<QHBh?")


class Extent(NamedTuple):
    """A range of a file's bytes."""

    offset: int
    size: int

    @property
    def end(self) -> int:
        """The offset after the last byte."""
        return self.offset + self.size


class PaletteLocation(NamedTuple):
    """Channel c of entry i is the byte at `offset + i * entry_stride + c * channel_stride`."""

    offset: int = 0
    entry_count: int = 0
    entry_stride: int = 0
    channel_stride: int = 0


@dataclass(frozen=True)
class RasterContainer:
    """A file whose `extents`, concatenated, are an uncompressed raster."""

    layout: SampleLayout
    extents: tuple[Extent, ...]
    remainder: bytes  # The file without its extents.
    padding: bytes
    palette_location: PaletteLocation  # In `remainder`.
    is_inverted: bool

    @classmethod
    def from_file(
        cls,
        data: bytes,
        layout: SampleLayout,
        extents: Iterable[Extent],
        padding: bytes,
        palette_location: PaletteLocation | None = None,
        is_inverted: bool = False,
    ) -> Self:
        """Cut `extents` out of the file `data`, to which `palette_location` refers.

        Raises:
            ValueError: Extents overlap.
        """
        merged = merge_extents(extents)
        chunks, position, offset = [], 0, palette_location.offset if palette_location else 0
        for extent in sorted(merged):
            if extent.offset < position:
                raise ValueError(f"its strips or tiles overlap at byte {extent.offset:,}")
            chunks.append(data[position : extent.offset])
            position = extent.end
        offset -= sum(extent.size for extent in merged if extent.end <= offset)
        location = (palette_location or PaletteLocation())._replace(offset=offset)
        remainder = b"".join([*chunks, data[position:]])
        return cls(layout, merged, remainder, padding, location, is_inverted)

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        """Invert `pack`. Raise `ValueError` or `struct.error` for malformed bytes."""
        start = SampleLayout.STRUCT.size
        layout = SampleLayout.unpack(packed[:start])
        *location, is_inverted = _PALETTE_AND_POLARITY.unpack_from(packed, start)
        table, packed = split_field(packed[start + _PALETTE_AND_POLARITY.size :])
        padding, remainder = split_field(packed)
        extents, position = [], 0
        for gap, size in struct.iter_unpack("<qI", table):
            extents.append(Extent(position + gap, size))
            position += gap + size
        return cls(
            layout, tuple(extents), remainder, padding, PaletteLocation(*location), is_inverted
        )

    def pack(self) -> bytes:
        """Serialize the container."""
        pairs = itertools.pairwise([Extent(0, 0), *self.extents])
        table = b"".join(
            struct.pack("<qI", extent.offset - previous.end, extent.size)
            for previous, extent in pairs
        )
        fixed = _PALETTE_AND_POLARITY.pack(*self.palette_location, self.is_inverted)
        fields = pack_field(table), pack_field(self.padding), self.remainder
        return b"".join([self.layout.pack(), fixed, *fields])

    @property
    def bit_depth(self) -> int:
        """The number of bits of a stored value."""
        return self.layout.bit_depth

    def get_palette(self) -> np.ndarray:
        """Return the color of each stored value as uint8 (n, 3)."""
        offset, entry_count, entry_stride, channel_stride = self.palette_location
        entries = offset + np.arange(entry_count)[:, None] * entry_stride
        return np.frombuffer(self.remainder, np.uint8)[entries + np.arange(3) * channel_stride]

    def build_file(self, values: np.ndarray, deflate_level: int) -> bytes:
        """Return the original file, given its stored `values`."""
        raster = self.layout.build_raster(values, self.padding).tobytes()
        return self.fill_extents(apply_bit_order(raster, self.layout))

    def fill_extents(self, content: bytes) -> bytes:
        """Return the file whose extents, concatenated, are `content`."""
        starts = [0, *itertools.accumulate(extent.size for extent in self.extents)]
        if starts[-1] != len(content):
            raise ValueError(f"the extents hold {starts[-1]:,} bytes; expected {len(content):,}")
        chunks: list[memoryview] = []
        remainder, position = memoryview(self.remainder), 0
        for extent, start in sorted(zip(self.extents, starts, strict=False)):
            gap = extent.offset - position
            if not 0 <= gap <= len(remainder):
                raise ValueError(f"the extent at byte {extent.offset:,} is out of range")
            chunks += remainder[:gap], memoryview(content)[start : start + extent.size]
            remainder, position = remainder[gap:], extent.end
        return b"".join([*chunks, remainder])


def parse_raster(
    data: bytes,
    shape: tuple[int, int, int],
    layout: SampleLayout,
    extents: Sequence[Extent],
    palette_location: PaletteLocation | None = None,
    is_inverted: bool = False,
) -> tuple[RasterContainer, np.ndarray]:
    """Split the file `data` into a container and stored values of `shape`, (H, W, C).

    Raises:
        ValueError: `extents` overlap, or do not lie within the file.
    """
    raster = b"".join(read_extents(data, merge_extents(extents), layout))
    values, padding = layout.extract_values(raster, shape)
    container = RasterContainer.from_file(
        data, layout, extents, padding, palette_location, is_inverted
    )
    return container, values


def read_extents(data: bytes, extents: Sequence[Extent], layout: SampleLayout) -> list[bytes]:
    """Return the bytes of each extent. Raise `ValueError` if the file `data` is too short."""
    size = max(max(extent.end for extent in extents), sum(extent.size for extent in extents))
    if size > len(data):
        raise ValueError(f"its samples need a file of {size:,} bytes, and it has {len(data):,}")
    return [apply_bit_order(data[extent.offset : extent.end], layout) for extent in extents]


def apply_bit_order(data: bytes, layout: SampleLayout) -> bytes:
    """Convert between the file's bit order and most significant bit first."""
    return data.translate(_REVERSED_BITS) if layout.is_lsb_first else data


def merge_extents(extents: Iterable[Extent]) -> tuple[Extent, ...]:
    """Merge each extent with the previous one if it starts where that one ends."""
    merged: list[Extent] = []
    for extent in extents:
        if merged and merged[-1].end == extent.offset:
            merged[-1] = Extent(merged[-1].offset, merged[-1].size + extent.size)
        else:
            merged.append(extent)
    return tuple(merged)


def overlaps_any(extent: Extent, sorted_extents: Sequence[Extent]) -> bool:
    """Return whether `extent` shares a byte with one of the disjoint `sorted_extents`."""
    index = bisect.bisect_left(sorted_extents, (extent.end,))
    return bool(extent.size and index and sorted_extents[index - 1].end > extent.offset)


def pack_field(data: bytes) -> bytes:
    """Prefix `data` with its length."""
    return _LENGTH.pack(len(data)) + data


def split_field[Buffer: (bytes, memoryview)](packed: Buffer) -> tuple[Buffer, Buffer]:
    """Return the data of a leading `pack_field`, and the bytes after it."""
    end = _LENGTH.size + _LENGTH.unpack_from(packed)[0]
    if end > len(packed):
        raise ValueError(f"a field ends at byte {end:,} of {len(packed):,}")
    return packed[_LENGTH.size : end], packed[end:]
