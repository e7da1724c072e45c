"""Conversion between stored sample values and the bytes of an uncompressed raster."""

import math
import struct
from dataclasses import astuple, dataclass
from typing import Self

import numpy as np

_PADDING_ALLOWANCE = 1 << 24  # Values, in addition to a multiple of the image's own.


def unpack_bits(data: np.ndarray, bit_depth: int) -> np.ndarray:
    """Split uint8 (..., n) into values (..., n * 8 / bit_depth), most significant bits first."""
    if bit_depth == 8:
        return data
    shifts = np.arange(8 - bit_depth, -1, -bit_depth, dtype=np.uint8)
    values: np.ndarray = data[..., None] >> shifts & (1 << bit_depth) - 1
    return values.reshape(*data.shape[:-1], -1)


def pack_bits(values: np.ndarray, bit_depth: int) -> np.ndarray:
    """Invert `unpack_bits`. An incomplete last byte is filled with zero bits."""
    if bit_depth == 8:
        return values
    values_per_byte = 8 // bit_depth
    data = np.zeros((*values.shape[:-1], -(-values.shape[-1] // values_per_byte)), np.uint8)
    for index in range(values_per_byte):
        column = values[..., index::values_per_byte]
        data[..., : column.shape[-1]] |= column << 8 - bit_depth * (index + 1)
    return data


@dataclass(frozen=True)
class SampleLayout:
    """The order of the values in a raster: planes, rows of tiles, tiles, rows, pixels, channels.

    Methods take the image's `shape`, (H, W, C). Padding is every value of the raster that is no
    sample: the ends of rows, the parts of tiles outside the image, and channels after the first C.
    """

    bit_depth: int
    stored_channel_count: int
    is_planar: bool = False
    is_bottom_up: bool = False
    is_bgr: bool = False  # The first three channels are stored in reverse order.
    is_lsb_first: bool = False  # The bits of each byte of the file are in reverse order.
    row_alignment: int = 1  # In bytes.
    tile_height: int = 0  # With `tile_width`, 0 for a raster that is one tile.
    tile_width: int = 0

    STRUCT = struct.Struct("<BB4?BII")

    def pack(self) -> bytes:
        """Serialize the fields in their order."""
        return self.STRUCT.pack(*astuple(self))

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        """Invert `pack`. Raise `ValueError` for a field that is out of range."""
        layout = cls(*cls.STRUCT.unpack(packed))
        if (
            layout.bit_depth not in (1, 2, 4, 8)
            or not 1 <= layout.stored_channel_count <= 4
            or layout.row_alignment not in (1, 4)
        ):
            raise ValueError("bit_depth, stored_channel_count or row_alignment is out of range")
        return layout

    @property
    def interleaved_channel_count(self) -> int:
        """The number of values that a row holds for each pixel."""
        return 1 if self.is_planar else self.stored_channel_count

    def get_raster_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return (planes, tiles down, tiles across, rows of a tile, bytes of a row).

        Raises:
            ValueError: The raster has too few channels, or would be mostly padding.
        """
        height, width, channel_count = shape
        if not (3 if self.is_bgr else 1) <= channel_count <= self.stored_channel_count:
            raise ValueError(f"the layout does not hold {channel_count} channels")
        tile_height, tile_width = self.tile_height or height, self.tile_width or width
        row_bits = tile_width * self.interleaved_channel_count * self.bit_depth
        raster_shape = (
            self.stored_channel_count // self.interleaved_channel_count,
            -(-height // tile_height),
            -(-width // tile_width),
            tile_height,
            -(-row_bits // (8 * self.row_alignment)) * self.row_alignment,
        )
        value_count = math.prod(raster_shape) * 8 // self.bit_depth
        if value_count > 2 * math.prod(shape) + _PADDING_ALLOWANCE:
            raise ValueError(f"{width}×{height} pixels are padded to {value_count:,} values")
        return raster_shape

    def extract_values(self, raster: bytes, shape: tuple[int, ...]) -> tuple[np.ndarray, bytes]:
        """Return the values, uint8 of `shape`, and the padding: one value if all are equal."""
        data = np.frombuffer(raster, np.uint8).reshape(self.get_raster_shape(shape))
        rows = unpack_bits(data, self.bit_depth)
        tiles, row_ends = self._split_rows(rows, shape)
        padded_image = tiles.reshape(math.prod(tiles.shape[:2]), -1, self.stored_channel_count)
        image, margins = self._split_padded_image(padded_image, shape)
        padding = b"".join(part.tobytes() for part in (row_ends, *margins))
        is_constant = padding.count(padding[:1]) == len(padding)
        values = image[..., self._list_channels(shape)] if self.is_bgr else image
        return np.ascontiguousarray(values), padding[:1] if is_constant else padding

    def build_raster(self, values: np.ndarray, padding: bytes) -> np.ndarray:
        """Invert `extract_values`, giving uint8 in the shape of `get_raster_shape`."""
        *outer_shape, row_bytes = self.get_raster_shape(values.shape)
        fill = padding[0] if padding else 0
        rows = np.full((*outer_shape, row_bytes * 8 // self.bit_depth), fill, np.uint8)
        tiles, row_ends = self._split_rows(rows, values.shape)
        padded_image = tiles.reshape(math.prod(tiles.shape[:2]), -1, self.stored_channel_count)
        image, margins = self._split_padded_image(padded_image, values.shape)
        for index, stored_index in enumerate(self._list_channels(values.shape)):
            image[..., stored_index] = values[..., index]
        if len(padding) > 1:
            parts = (row_ends, *margins)
            offsets = np.cumsum([part.size for part in parts])[:-1]
            chunks = np.split(np.frombuffer(padding, np.uint8), offsets)
            for part, chunk in zip(parts, chunks, strict=True):
                part[...] = chunk.reshape(part.shape)
        if not np.may_share_memory(padded_image, rows):  # `reshape` had to copy.
            tiles[...] = padded_image.reshape(tiles.shape)
        return pack_bits(rows, self.bit_depth)

    def _list_channels(self, shape: tuple[int, ...]) -> list[int]:
        return ([2, 1, 0, 3] if self.is_bgr else [0, 1, 2, 3])[: shape[2]]

    def _split_rows(
        self, rows: np.ndarray, shape: tuple[int, ...]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return views: (tiles down, rows, tiles across, columns, planes, channels), row ends."""
        tile_width = self.tile_width or shape[1]
        end = tile_width * self.interleaved_channel_count
        tiles = rows[..., :end].reshape(*rows.shape[:-1], tile_width, -1)
        return tiles.transpose(1, 3, 2, 4, 0, 5), rows[..., end:]

    def _split_padded_image(
        self, padded_image: np.ndarray, shape: tuple[int, ...]
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return views of the image, top row first, and of the padding around it."""
        height, width, channel_count = shape
        image = padded_image[:height, :width]
        margins = [padded_image[height:], padded_image[:height, width:], image[..., channel_count:]]
        return image[:: -1 if self.is_bottom_up else 1, :, :channel_count], margins
