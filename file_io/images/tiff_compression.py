"""The lossless compression schemes of TIFF, applied to strips or tiles of any content."""

import io
import itertools
import lzma
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

from PIL import Image, TiffImagePlugin
from PIL.ExifTags import Base as Tag

from bitfold.file_io.images.tiff_segment_sizes import measure_lzw, measure_packbits
from bitfold.file_io.images.tiff_tags import Directory, Field, TagReader, build_tiff, get_integers

_LZW, _PACKBITS, _LZMA, _ZSTANDARD = 5, 32773, 34925, 50000
DEFLATE = (8, 32946)
CCITT = (2, 3, 4)  # These code pixels of one bit, and the others bytes.
WITH_PREDICTOR = (_LZW, *DEFLATE, _LZMA, _ZSTANDARD)
SCHEMES = (*CCITT, *WITH_PREDICTOR, _PACKBITS)
_BATCH_BYTES = 1 << 24
_LZMA_MEMORY_LIMIT = 1 << 28


def decompress_segments(
    segments: Sequence[bytes], row_counts: Sequence[int], width: int, scheme: int
) -> bytes:
    """Return the concatenated rows of `segments`.

    Args:
        segments: Compressed strips or tiles.
        row_counts: The number of rows in each.
        width: The length of a row: in pixels for `CCITT`, and otherwise in bytes.
        scheme: The value of the tag Compression, one of `SCHEMES`.

    Raises:
        ValueError, OSError: A segment is damaged, or holds more than its rows.
    """
    pairs = zip(segments, (count * width for count in row_counts), strict=True)
    if scheme in (*DEFLATE, _LZMA, _ZSTANDARD):
        return b"".join(_decompress_stream(segment, size, scheme) for segment, size in pairs)
    if measure_size := {_LZW: measure_lzw, _PACKBITS: measure_packbits}.get(scheme):
        for segment, size in pairs:
            if (actual_size := measure_size(segment)) != size:
                raise ValueError(
                    f"a strip or tile decodes to {actual_size:,} bytes; expected {size:,}"
                )
    remaining, parts = iter(segments), []
    for row_count, segment_count in _list_batches(row_counts, width):
        integers: dict[int, int] = {
            Tag.ImageWidth: width,
            Tag.ImageLength: row_count * segment_count,
            Tag.BitsPerSample: 1 if scheme in CCITT else 8,
            Tag.Compression: scheme,
            Tag.PhotometricInterpretation: 1,
            Tag.RowsPerStrip: row_count,
        }
        tags: Directory = {tag: Field.from_integers(value) for tag, value in integers.items()}
        data = build_tiff(tags, strips=list(itertools.islice(remaining, segment_count)))
        with TiffImagePlugin.TiffImageFile(io.BytesIO(data)) as image:
            parts.append(image.tobytes())
    return b"".join(parts)


def compress_segments(
    raster: bytes, row_counts: Sequence[int], width: int, scheme: int, deflate_level: int
) -> list[bytes]:
    """Invert `decompress_segments`. The bytes depend on the versions of zlib and libtiff."""
    file = io.BytesIO(raster)
    if scheme in DEFLATE:
        return [zlib.compress(file.read(count * width), deflate_level) for count in row_counts]
    mode, row_bytes = ("1", -(-width // 8)) if scheme in CCITT else ("L", width)
    segments = []
    for row_count, segment_count in _list_batches(row_counts, width):
        height = row_count * segment_count
        Image.frombytes(mode, (width, height), file.read(height * row_bytes)).save(
            encoded := io.BytesIO(),
            "TIFF",
            compression=TiffImagePlugin.COMPRESSION_INFO[scheme],
            tiffinfo={Tag.RowsPerStrip: row_count},
        )
        segments += read_strips(encoded.getvalue())
    return segments


def read_strips(data: bytes) -> list[bytes]:
    """Return the strips of a TIFF file that Pillow wrote."""
    tags = TagReader(data).read_tags()
    offsets, sizes = get_integers(tags, Tag.StripOffsets), get_integers(tags, Tag.StripByteCounts)
    return [data[offset : offset + size] for offset, size in zip(offsets, sizes, strict=True)]


def _list_batches(row_counts: Sequence[int], width: int) -> Iterator[tuple[int, int]]:
    """Yield (rows of a segment, segment count) for the runs that libtiff codes as one image."""
    for row_count, run in itertools.groupby(row_counts):
        for batch in itertools.batched(run, max(1, _BATCH_BYTES // (row_count * width))):
            yield row_count, len(batch)


def _decompress_stream(segment: bytes, size: int, scheme: int) -> bytes:
    """Decode a Deflate, LZMA or Zstandard `segment`, which must hold exactly `size` bytes."""
    decompressor: Any
    error_type: type[Exception]
    if scheme == _ZSTANDARD:
        from compression import zstd

        decompressor, error_type = zstd.ZstdDecompressor(), zstd.ZstdError
    elif scheme == _LZMA:
        decompressor = lzma.LZMADecompressor(memlimit=_LZMA_MEMORY_LIMIT)
        error_type = lzma.LZMAError
    else:
        decompressor, error_type = zlib.decompressobj(), zlib.error
    try:
        rows: bytes = decompressor.decompress(segment, size + 1)
    except error_type as error:
        raise ValueError(f"a strip or tile is damaged: {error}") from error
    if len(rows) != size or not decompressor.eof or decompressor.unused_data.strip(b"\0"):
        raise ValueError(f"a strip or tile is not one compressed stream of {size:,} bytes")
    return rows
