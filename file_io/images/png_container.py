"""The container of a PNG file: every chunk in its order, without the compressed samples."""

import io
import zlib
from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image, PngImagePlugin

from bitfold.file_io.images import png
from bitfold.file_io.images.container import (
    MULTIPLE_FRAMES,
    TRAILING_DATA,
    UnsupportedImageError,
    copy_samples,
    validate_dimensions,
)
from bitfold.file_io.images.raster_container import pack_field, split_field
from bitfold.file_io.images.sample_layout import pack_bits

_SAMPLES: png.Chunk = (b"IDAT", b"")
_PALETTE_TYPE = 3


@dataclass(frozen=True)
class PngContainer:
    """A PNG file's header fields and chunks."""

    bit_depth: int
    color_type: int
    interlace_method: int
    chunks: tuple[png.Chunk, ...]  # Between IHDR and IEND, with `_SAMPLES` for all IDAT chunks.

    is_inverted = False

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        """Invert `pack`. Raise `ValueError` or `struct.error` for malformed bytes."""
        bit_depth, color_type, interlace_method = packed[:3]
        png.validate_format(bit_depth, color_type, interlace_method)
        chunks, remainder = [], memoryview(packed)[3:]
        while remainder:
            chunk_type = bytes(remainder[:4])
            data, remainder = split_field(remainder[4:])
            chunks.append((chunk_type, bytes(data)))
        if _SAMPLES not in chunks:
            chunks.append(_SAMPLES)
        if bit_depth > 8 or chunks.count(_SAMPLES) > 1:
            raise ValueError("expected a bit depth of at most 8, and one IDAT chunk")
        return cls(bit_depth, color_type, interlace_method, tuple(chunks))

    def pack(self) -> bytes:
        """Serialize the container."""
        chunks = self.chunks[:-1] if self.chunks[-1] == _SAMPLES else self.chunks
        fields = bytes([self.bit_depth, self.color_type, self.interlace_method])
        return fields + b"".join(chunk_type + pack_field(data) for chunk_type, data in chunks)

    def get_palette(self) -> np.ndarray:
        """Return the color of each stored value as uint8 (n, 3)."""
        palette = dict(self.chunks).get(b"PLTE", b"") if self.color_type == _PALETTE_TYPE else b""
        return np.frombuffer(palette, np.uint8).reshape(-1, 3)

    def build_file(self, values: np.ndarray, deflate_level: int) -> bytes:
        """Return a file with the stored `values`, filtered and deflated anew."""
        height, width, channel_count = values.shape
        if channel_count != png.CHANNEL_COUNTS[self.color_type]:
            raise ValueError(f"color type {self.color_type} has no {channel_count} channels")
        if self.interlace_method:
            passes = (
                values[top::row_step, left::column_step]
                for left, top, column_step, row_step in png.ADAM7
            )
            rows = (zlib.decompress(self._deflate(part, 0)) for part in passes if part.size)
            stream = zlib.compress(b"".join(rows), deflate_level)
        else:
            stream = self._deflate(values, deflate_level)
        header = png.HEADER.pack(
            width, height, self.bit_depth, self.color_type, 0, 0, self.interlace_method
        )
        chunks = [(b"IDAT", stream) if chunk == _SAMPLES else chunk for chunk in self.chunks]
        return png.build_png([(b"IHDR", header), *chunks, (b"IEND", b"")])

    def _deflate(self, values: np.ndarray, deflate_level: int) -> bytes:
        """Return the zlib stream of filtered rows. Pillow selects each row's filter."""
        if values.shape[2] > 1:
            image = Image.fromarray(values)
        else:
            image = Image.fromarray(pack_bits(values[..., 0], self.bit_depth))
            if self.color_type == _PALETTE_TYPE or self.bit_depth < 8:
                image.putpalette(bytes(3 * 256))  # Indices are smaller without filters.
        image.save(file := io.BytesIO(), "PNG", compress_level=deflate_level)
        chunks = png.parse_chunks(file.getvalue())
        return b"".join(data for chunk_type, data in chunks if chunk_type == b"IDAT")


def parse_png(data: bytes) -> tuple[PngContainer, np.ndarray]:
    """Split a PNG file into its container and its stored values, uint8 (H, W, C).

    Raises:
        UnsupportedImageError: The samples have 16 bits, or a container cannot hold all of the file.
        ValueError: The file is malformed.
        zlib.error, OSError: zlib or Pillow cannot decode the samples.
    """
    chunks = png.parse_chunks(data)
    width, height, bit_depth, color_type, interlace_method = png.parse_header(chunks)
    validate_dimensions(height, width, bit_depth)
    types = [chunk_type for chunk_type, _ in chunks]
    if b"acTL" in types:
        raise UnsupportedImageError(MULTIPLE_FRAMES)
    for chunk_type in png.STREAM_DEPENDENT_TYPES:
        if chunk_type in types:
            raise UnsupportedImageError(
                f"its {chunk_type.decode()} chunk refers to the compressed bytes"
            )
    if png.validate_chunks(data, chunks) or chunks[-1][1]:
        raise UnsupportedImageError(TRAILING_DATA)
    start = types.index(b"IDAT")
    end = start + types.count(b"IDAT")
    if b"IDAT" in types[end:]:
        raise UnsupportedImageError("its IDAT chunks are not consecutive")
    other_chunks = (*chunks[1:start], _SAMPLES, *chunks[end:-1])
    container = PngContainer(bit_depth, color_type, interlace_method, other_chunks)
    # Pillow gets no metadata, and reads single channels as indices, which it never scales.
    channel_count = png.CHANNEL_COUNTS[color_type]
    decoded_type = _PALETTE_TYPE if channel_count == 1 else color_type
    header = png.HEADER.pack(width, height, bit_depth, decoded_type, 0, 0, interlace_method)
    minimal_png = png.build_png([(b"IHDR", header), *chunks[start:end], chunks[-1]])
    with PngImagePlugin.PngImageFile(io.BytesIO(minimal_png)) as image:
        return container, np.atleast_3d(copy_samples(image))
