"""Image files built byte by byte, in layouts that Pillow does not write."""

import io
import struct
import zlib

import numpy as np
from PIL import PngImagePlugin

ADAM7 = [(0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4)]
ADAM7 += [(0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2)]


def pack_row(values, bit_depth):
    bits = np.unpackbits(values.reshape(-1, 1), axis=1)[:, 8 - bit_depth :]
    return np.packbits(bits).tobytes()


def build_png_chunks(chunks):
    file = io.BytesIO()
    file.write(b"\x89PNG\r\n\x1a\n")
    for chunk in chunks:
        PngImagePlugin.putchunk(file, *chunk)
    return file.getvalue()


def build_png(values, color_type, bit_depth=8, interlace=0, before=(), after=()):
    """Return a file of unfiltered, stored rows in two IDAT chunks."""
    passes = [values[y::dy, x::dx] for x, y, dx, dy in ADAM7] if interlace else [values]
    rows = b"".join(b"\0" + pack_row(row, bit_depth) for part in passes for row in part if row.size)
    header = struct.pack(">IIBB2xB", *values.shape[1::-1], bit_depth, color_type, interlace)
    stream = zlib.compress(rows, 0)
    samples = [(b"IDAT", stream[:5]), (b"IDAT", stream[5:])]
    return build_png_chunks([(b"IHDR", header), *before, *samples, *after, (b"IEND", b"")])


def list_png_chunks(data):
    """Return (type, data) pairs, with one empty IDAT for each run of them."""
    chunks, offset = [], 8
    while offset < len(data):
        length, chunk_type = struct.unpack_from(">I4s", data, offset)
        chunk = chunk_type, data[offset + 8 : offset + 8 + length] * (chunk_type != b"IDAT")
        if chunk_type != b"IDAT" or chunks[-1] != chunk:
            chunks.append(chunk)
        offset += length + 12
    return chunks


def build_bmp(values, bit_depth=8, palette=b"", is_top_down=False, gap=b""):
    """Return a file whose rows hold `values` as they are, and are padded with varying bytes."""
    rows = [pack_row(row, bit_depth) for row in values[:: 1 if is_top_down else -1]]
    raster = b"".join(row + bytes([index]) * (-len(row) % 4) for index, row in enumerate(rows))
    height, width, channel_count = np.atleast_3d(values).shape
    offset = 54 + len(palette + gap)
    fields = width, -height if is_top_down else height, 1, bit_depth * channel_count
    header = struct.pack("<2sI4xIIiiHH", b"BM", offset + len(raster), offset, 40, *fields)
    return header + struct.pack("<16xI4x", len(palette) // 4) + palette + gap + raster


def build_tiff(shape, strip, tags=(), suffix=b""):
    """Return a gray file: the header, `strip`, a directory and `suffix`.

    `tags` add or replace entries (tag, type, count, value or offset). An offset of None is that of
    `suffix`.
    """
    entries = {256: shape[1], 257: shape[0], 258: 8, 262: 1, 273: 8, 278: shape[0], 279: len(strip)}
    entries = {tag: (tag, 4, 1, value) for tag, value in entries.items()}
    entries |= {entry[0]: entry for entry in tags}
    start = 8 + len(strip)
    end = start + 6 + 12 * len(entries)
    directory = b"".join(
        struct.pack("<HHII", *entry[:3], end if entry[3] is None else entry[3])
        for entry in sorted(entries.values())
    )
    directory = struct.pack("<H", len(entries)) + directory + bytes(4)
    return b"II*\0" + struct.pack("<I", start) + strip + directory + suffix
