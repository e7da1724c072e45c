"""The parser of TIFF files, and the container of a compressed one.

Every byte outside the strips or tiles stays at its offset, so tags that hold offsets stay valid.
"""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self, cast

import numpy as np
from PIL.ExifTags import Base as Tag

from bitfold.file_io.images import tiff_compression
from bitfold.file_io.images.container import (
    METADATA_LIMIT,
    MULTIPLE_FRAMES,
    TRAILING_DATA,
    UnsupportedImageError,
    validate_dimensions,
)
from bitfold.file_io.images.raster_container import (
    Extent,
    PaletteLocation,
    RasterContainer,
    apply_bit_order,
    overlaps_any,
    parse_raster,
    read_extents,
)
from bitfold.file_io.images.sample_layout import SampleLayout
from bitfold.file_io.images.tiff_tags import Directory, Field, TagReader, get_integers

_DEPTH_TAGS = (32997, 32998)  # ImageDepth and TileDepth: the slices of a volume.
# Tags that say where and how samples are stored, which is false in any other file.
LAYOUT_TAGS = (
    *(254, 255, 256, 257, 258, 259, 262, 266, 273, 277, 278, 279, 284, 288, 289, 292, 293),
    *(317, 320, 322, 323, 324, 325, 330, 338, 339, 347, 513, 514, 530),
    *_DEPTH_TAGS,
)
WHITE_IS_ZERO, _BLACK_IS_ZERO, _PALETTE = 0, 1, 3
_UNCOMPRESSED = 1
_SAMPLE_FORMATS = {2: "signed integers", 3: "floating-point numbers"}
_COLOR_SPACES = {5: "CMYK", 6: "YCbCr", 8: "Lab"}
_FIELDS = struct.Struct("<H?I?QBQB")
_TRAILER_PADDING = b"\0"
_GDAL_MARKER = b"GDAL_STRUCTURAL_METADATA"  # Such a file repeats each tile's size beside the tile.


@dataclass(frozen=True)
class CompressedTiffContainer:
    """A TIFF file whose strips or tiles, here called segments, are compressed anew."""

    scheme: int  # The value of the tag Compression.
    has_predictor: bool
    segment_height: int
    is_big_endian: bool
    # The file offset and number size of the segments' offsets, and of their byte counts.
    tables: tuple[tuple[int, int], tuple[int, int]]
    raster: RasterContainer  # Its extents are the space for segments, in the order of the file.

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        """Invert `pack`. Raise `ValueError` or `struct.error` for malformed bytes."""
        scheme, has_predictor, height, is_big_endian, *numbers = _FIELDS.unpack_from(packed)
        if scheme not in tiff_compression.SCHEMES or not height or {*numbers[1::2]} - {2, 4, 8}:
            raise ValueError("the scheme, the segment height or a number size is out of range")
        tables = (numbers[0], numbers[1]), (numbers[2], numbers[3])
        raster = RasterContainer.unpack(packed[_FIELDS.size :])
        return cls(scheme, has_predictor, height, is_big_endian, tables, raster)

    def pack(self) -> bytes:
        """Serialize the container."""
        fields = self.scheme, self.has_predictor, self.segment_height, self.is_big_endian
        return _FIELDS.pack(*fields, *self.tables[0], *self.tables[1]) + self.raster.pack()

    @property
    def bit_depth(self) -> int:
        """The number of bits of a stored value."""
        return self.raster.bit_depth

    @property
    def is_inverted(self) -> bool:
        """Whether the stored value 0 is white."""
        return self.raster.is_inverted

    def get_palette(self) -> np.ndarray:
        """Return the color of each stored value as uint8 (n, 3)."""
        return self.raster.get_palette()

    def build_file(self, values: np.ndarray, deflate_level: int) -> bytes:
        """Return a file with the stored `values`. Segments that do not fit go to its end."""
        layout = self.raster.layout
        row_counts = _list_row_counts(
            layout, values.shape, self.segment_height, len(self.raster.remainder)
        )
        rows = layout.build_raster(values, self.raster.padding)
        capacity = sum(extent.size for extent in self.raster.extents)
        if capacity > _bound_compressed_size(rows.size) + METADATA_LIMIT:
            raise ValueError(f"{capacity:,} bytes of segments exceed the bound for the image")
        if self.has_predictor:
            step = layout.interleaved_channel_count
            rows[..., step:] = rows[..., step:] - rows[..., :-step]
        width = _get_row_width(layout, values.shape, self.scheme)
        segments = tiff_compression.compress_segments(
            rows.tobytes(), row_counts, width, self.scheme, deflate_level
        )
        file = bytearray(self.raster.fill_extents(bytes(capacity)))
        offsets = self._allocate_segments([len(segment) for segment in segments], len(file))
        for offset, segment in zip(offsets, segments, strict=True):
            file[offset : offset + len(segment)] = apply_bit_order(segment, layout)
        byte_order: Literal["big", "little"] = "big" if self.is_big_endian else "little"
        for (start, size), numbers in zip(self.tables, (offsets, map(len, segments)), strict=True):
            table = b"".join(number.to_bytes(size, byte_order) for number in numbers)
            memoryview(file)[start : start + len(table)] = table
        return bytes(file)

    def _allocate_segments(self, sizes: Sequence[int], file_size: int) -> list[int]:
        """Return offsets that fill the extents in order, and then extend the file."""
        free, offsets = list(reversed(self.raster.extents)), []
        position = free.pop(0).offset if free and free[0].end == file_size else file_size
        for size in sizes:
            if len(free) > 1 and free[-1].size < size:
                free.pop()
            if free and free[-1].size >= size:
                offsets.append(free[-1].offset)
                free[-1] = Extent(free[-1].offset + size, free[-1].size - size)
            else:
                offsets.append(position)
                position += size
        return offsets


def parse_tiff(data: bytes) -> tuple[RasterContainer | CompressedTiffContainer, np.ndarray]:
    """Split a TIFF file into its container and its stored values, uint8 (H, W, C).

    Raises:
        UnsupportedImageError: The file is not one image of unsigned samples of up to 8 bits, or is
            compressed in a way that cannot be reproduced.
        ValueError: The file is malformed.
        OSError: libtiff cannot decode the samples.
    """
    reader = TagReader(data)
    tags = reader.read_tags(lambda tag: tag in LAYOUT_TAGS)
    if reader.has_next_directory() or Tag.SubIFDs in tags:
        raise UnsupportedImageError(MULTIPLE_FRAMES)
    shape, layout = parse_layout(tags)
    photometric = get_integers(tags, Tag.PhotometricInterpretation, _BLACK_IS_ZERO)[0]
    is_inverted, palette = photometric == WHITE_IS_ZERO, None
    if photometric == _PALETTE and shape[2] == 1:
        entry_count = len(get_integers(tags, Tag.ColorMap)) // 3
        high_byte = cast(Field, tags[Tag.ColorMap]).offset + (reader.byte_order == "<")
        palette = PaletteLocation(high_byte, min(entry_count, 256), 2, 2 * entry_count)
    segment_height = layout.tile_height or get_integers(tags, Tag.RowsPerStrip, 0)[0] or shape[0]
    segment_height = layout.tile_height or min(segment_height, shape[0])
    row_counts = _list_row_counts(layout, shape, segment_height, len(data))
    table_tags = get_table_tags(tags)
    offsets = get_integers(tags, table_tags[0])
    if len(offsets) != len(row_counts):
        raise ValueError(f"it has {len(offsets):,} strips or tiles; expected {len(row_counts):,}")
    row_bytes = layout.get_raster_shape(shape)[-1]
    scheme = get_integers(tags, Tag.Compression, _UNCOMPRESSED)[0]
    if scheme == _UNCOMPRESSED:
        extents = list(map(Extent, offsets, (count * row_bytes for count in row_counts)))
        return parse_raster(data, shape, layout, extents, palette, is_inverted)

    has_predictor = _validate_scheme(tags, scheme, layout)
    extents = list(map(Extent, offsets, get_integers(tags, table_tags[1])))
    if len(extents) != len(offsets):
        raise ValueError(f"it has {len(extents):,} byte counts; expected {len(offsets):,}")
    segments, width = read_extents(data, extents, layout), _get_row_width(layout, shape, scheme)
    offset_table, size_table = (cast(Field, tags[tag]) for tag in table_tags)
    max_segment_size = _bound_compressed_size(segment_height * row_bytes)
    max_offset = len(data) + _bound_compressed_size(sum(row_counts) * row_bytes) + 64 * len(offsets)
    if max_offset >> 8 * offset_table.number_size or max_segment_size >> 8 * size_table.number_size:
        raise UnsupportedImageError(
            "the types of its offsets or byte counts may not hold new values"
        )
    _validate_relocation(data, sorted(extents))
    rows = tiff_compression.decompress_segments(segments, row_counts, width, scheme)
    # libtiff conceals errors in CCITT data, whose encoding is unique.
    if scheme in tiff_compression.CCITT and segments != tiff_compression.compress_segments(
        rows, row_counts, width, scheme, 0
    ):
        raise UnsupportedImageError("its CCITT data cannot be reproduced")
    if has_predictor:
        step = layout.interleaved_channel_count
        differences = np.frombuffer(rows, np.uint8).reshape(-1, row_bytes // step, step)
        rows = differences.cumsum(axis=1, dtype=np.uint8).tobytes()
    values, padding = layout.extract_values(rows, shape)
    blanked = bytearray(data)  # Zeros cost less than values that `build_file` replaces.
    for table in (offset_table, size_table):
        size = len(offsets) * table.number_size
        blanked[table.offset : table.offset + size] = bytes(size)
    raster = RasterContainer.from_file(
        bytes(blanked), layout, sorted(extents), padding, palette, is_inverted
    )
    tables = (
        (offset_table.offset, offset_table.number_size),
        (size_table.offset, size_table.number_size),
    )
    container = CompressedTiffContainer(
        scheme, has_predictor, segment_height, reader.byte_order == ">", tables, raster
    )
    return container, values


def get_table_tags(tags: Directory) -> tuple[int, int]:
    """Return the tags that hold the offsets and the byte counts of the strips or tiles."""
    if Tag.TileOffsets in tags:
        return Tag.TileOffsets, Tag.TileByteCounts
    return Tag.StripOffsets, Tag.StripByteCounts


def parse_layout(tags: Directory) -> tuple[tuple[int, int, int], SampleLayout]:
    """Return the image's shape (H, W, C) and the layout of its decompressed samples.

    Raises:
        UnsupportedImageError: The image is a volume, or its samples are not 1 to 4 unsigned
            channels of gray, RGB or indices.
        ValueError: A tag is missing or malformed.
    """
    if any(get_integers(tags, tag, 1)[0] > 1 for tag in _DEPTH_TAGS):
        raise UnsupportedImageError(MULTIPLE_FRAMES)
    height, width = get_integers(tags, Tag.ImageLength)[0], get_integers(tags, Tag.ImageWidth)[0]
    bit_depths = get_integers(tags, Tag.BitsPerSample, 1)
    if (sample_format := max(get_integers(tags, Tag.SampleFormat, 1))) != 1:
        name = _SAMPLE_FORMATS.get(sample_format, f"values of SampleFormat {sample_format}")
        raise UnsupportedImageError(f"its samples are {max(bit_depths)}-bit {name}")
    validate_dimensions(height, width, max(bit_depths))
    if len(set(bit_depths)) > 1:
        raise UnsupportedImageError("its channels differ in their bits a sample")
    photometric = get_integers(tags, Tag.PhotometricInterpretation, _BLACK_IS_ZERO)[0]
    if photometric > _PALETTE:
        name = _COLOR_SPACES.get(photometric, f"PhotometricInterpretation {photometric}")
        raise UnsupportedImageError(f"its colour mode is {name}")
    channel_count = get_integers(tags, Tag.SamplesPerPixel, 1)[0]
    if not 1 <= channel_count <= 4:
        raise UnsupportedImageError(f"it has {channel_count} channels; expected 1 to 4")
    layout = SampleLayout(
        bit_depths[0],
        channel_count,
        is_planar=get_integers(tags, Tag.PlanarConfiguration, 1)[0] == 2,
        is_lsb_first=get_integers(tags, Tag.FillOrder, 1)[0] == 2,
        tile_height=get_integers(tags, Tag.TileLength, 0)[0],
        tile_width=get_integers(tags, Tag.TileWidth, 0)[0],
    )
    return (height, width, channel_count), layout


def _validate_scheme(tags: Directory, scheme: int, layout: SampleLayout) -> bool:
    """Reject a compression that cannot be redone. Return whether rows hold differences."""
    if scheme not in tiff_compression.SCHEMES:
        raise UnsupportedImageError(f"it uses TIFF compression {scheme}")
    is_bilevel = layout.bit_depth == layout.stored_channel_count == 1
    has_options = any(get_integers(tags, tag, 0)[0] for tag in (292, 293))  # T4 and T6 options.
    if scheme in tiff_compression.CCITT and (has_options or not is_bilevel):
        raise UnsupportedImageError("its CCITT data cannot be reproduced")
    predictor = get_integers(tags, Tag.Predictor, 1)[0]
    has_predictor = predictor == 2 and scheme in tiff_compression.WITH_PREDICTOR
    if predictor != 1 and not (has_predictor and layout.bit_depth == 8):
        raise UnsupportedImageError(f"it uses Predictor {predictor} with TIFF compression {scheme}")
    return has_predictor


def _validate_relocation(data: bytes, sorted_extents: Sequence[Extent]) -> None:
    """Reject a file in which new segments at other offsets would invalidate other data."""
    reader = TagReader(data)
    reader.read_tags()
    reader.has_next_directory()
    if any(overlaps_any(extent, sorted_extents) for extent in reader.extents):
        raise ValueError("its tags overlap its strips or tiles")
    end = max(extent.end for extent in (*reader.extents, *sorted_extents))
    if data[end:].strip(_TRAILER_PADDING):
        raise UnsupportedImageError(TRAILING_DATA)
    if _GDAL_MARKER in data[:64]:
        raise UnsupportedImageError("its GDAL structural metadata refers to the compressed bytes")


def _list_row_counts(
    layout: SampleLayout, shape: tuple[int, ...], segment_height: int, file_size: int
) -> list[int]:
    """Return the number of rows of each segment. Each has a table entry in `file_size` bytes."""
    *tile_counts, tile_height, _ = layout.get_raster_shape(shape)
    full_count, last_height = divmod(tile_height, segment_height)
    if (count := math.prod(tile_counts) * (full_count + bool(last_height))) > file_size:
        raise ValueError(f"{file_size:,} bytes cannot list {count:,} strips or tiles")
    row_counts = [segment_height] * full_count + [last_height] * bool(last_height)
    return row_counts * math.prod(tile_counts)


def _get_row_width(layout: SampleLayout, shape: tuple[int, ...], scheme: int) -> int:
    """Return the argument `width` of the functions in `tiff_compression`."""
    if scheme in tiff_compression.CCITT:
        return layout.tile_width or shape[1]
    return layout.get_raster_shape(shape)[-1]


def _bound_compressed_size(size: int) -> int:
    """Return a bound on the compressed size of `size` bytes: PackBits doubles rows of one byte."""
    return 2 * size + 256
