"""Parsing, validating and building PNG chunks, which Pillow supports only in part."""

import io
import struct
import zlib
from collections.abc import Iterable, Sequence

from PIL import PngImagePlugin

from bitfold.file_io.images.container import METADATA_LIMIT, UnsupportedImageError

type Chunk = tuple[bytes, bytes]

SIGNATURE = b"\x89PNG\r\n\x1a\n"
HEADER = struct.Struct(">II5B")
XMP_START = b"XML:com.adobe.xmp\0"
COMMENT_START = b"Comment\0"
TEXT_TYPES = (b"tEXt", b"zTXt", b"iTXt")
COLOR_SPACE_TYPES = (b"gAMA", b"cHRM", b"sRGB", b"cICP")
SAMPLE_DEPENDENT_TYPES = (b"PLTE", b"bKGD", b"hIST", b"sBIT")  # Invalid once a palette is expanded.
CHANNEL_COUNTS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # By colour type.
# The first column, first row, column step and row step of each pass of an interlaced image.
ADAM7 = (
    *((0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4)),
    *((0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2)),
)
_PILLOW_HANDLED_TYPES = (
    b"IHDR",
    b"IDAT",
    b"IEND",
    b"tRNS",
    b"iCCP",
    b"eXIf",
    b"acTL",
    b"fcTL",
    b"fdAT",
)
# Offsets into the deflate stream, and signatures of it, which a new stream would invalidate.
STREAM_DEPENDENT_TYPES = (b"iDOT", b"dSIG", b"caBX")
_AFTER_PALETTE = (b"bKGD", b"hIST")
_BIT_DEPTHS = {0: (1, 2, 4, 8, 16), 2: (8, 16), 3: (1, 2, 4, 8), 4: (8, 16), 6: (8, 16)}
_INFLATE_INPUT_BYTES = 1 << 14  # Inflates to 17 MB at most.


def parse_chunks(data: bytes) -> list[Chunk]:
    """Return the chunks of a file, up to IEND or the end of `data`. Nothing is verified."""
    chunks: list[Chunk] = []
    start, chunk_type = len(SIGNATURE), b""
    while chunk_type != b"IEND" and start + 8 <= len(data):
        length, chunk_type = struct.unpack_from(">I4s", data, start)
        chunks.append((chunk_type, data[start + 8 : start + 8 + length]))
        start += length + 12
    return chunks


def build_png(chunks: Iterable[Chunk]) -> bytes:
    """Return the signature and `chunks`, each with its length and checksum."""
    file = io.BytesIO()
    file.write(SIGNATURE)
    for chunk in chunks:
        PngImagePlugin.putchunk(file, *chunk)
    return file.getvalue()


def parse_header(chunks: Sequence[Chunk]) -> tuple[int, int, int, int, int]:
    """Return IHDR's width, height, bit depth, color type and interlace method.

    Raises:
        ValueError: The first chunk is not a valid IHDR.
    """
    if not chunks or chunks[0][0] != b"IHDR" or len(chunks[0][1]) != HEADER.size:
        raise ValueError(f"expected an IHDR chunk of {HEADER.size} bytes first")
    width, height, bit_depth, color_type, *methods, interlace_method = HEADER.unpack(chunks[0][1])
    if any(methods):
        raise ValueError(f"expected compression and filter methods of 0, found {methods}")
    validate_format(bit_depth, color_type, interlace_method)
    return width, height, bit_depth, color_type, interlace_method


def validate_format(bit_depth: int, color_type: int, interlace_method: int) -> None:
    """Raise `ValueError` for a combination of IHDR fields that the standard does not define."""
    if bit_depth not in _BIT_DEPTHS.get(color_type, ()) or interlace_method > 1:
        raise ValueError(
            f"bit depth {bit_depth}, color type {color_type} and interlace method "
            f"{interlace_method} are no valid combination"
        )


def validate_chunks(data: bytes, chunks: Sequence[Chunk]) -> bool:
    """Verify the checksums of the file `data`, and the size of its inflated rows.

    Args:
        data: A file whose dimensions are within the pixel limit.
        chunks: The result of `parse_chunks(data)`.

    Returns:
        Whether other data follows the rows, their zlib stream or IEND.

    Raises:
        ValueError: A checksum is wrong, or rows are missing, which Pillow leaves black.
        zlib.error: The zlib stream is damaged.
    """
    expected_size, inflated_size = _count_filtered_bytes(*parse_header(chunks)), 0
    inflater, start, has_extra_data = zlib.decompressobj(), len(SIGNATURE), False
    for chunk_type, content in chunks:
        end = start + len(content) + 12
        if data[end - 4 : end] != struct.pack(">I", zlib.crc32(content, zlib.crc32(chunk_type))):
            raise ValueError(f"the chunk at byte {start} is damaged or cut short")
        start = end
        for offset in range(0, len(content) if chunk_type == b"IDAT" else 0, _INFLATE_INPUT_BYTES):
            if inflater.eof or inflated_size > expected_size:
                has_extra_data = True
                break
            inflated_size += len(
                inflater.decompress(content[offset : offset + _INFLATE_INPUT_BYTES])
            )
    if inflated_size < expected_size:
        raise ValueError(f"IDAT inflates to {inflated_size:,} bytes; expected {expected_size:,}")
    if chunks[-1][0] != b"IEND":
        raise ValueError(f"expected an IEND chunk at byte {start}")
    has_extra_data |= inflated_size > expected_size or bool(inflater.unused_data)
    return has_extra_data or start < len(data)


def _count_filtered_bytes(
    width: int, height: int, bit_depth: int, color_type: int, interlace_method: int
) -> int:
    """Return the inflated size of IDAT: each row of each pass, with its filter-type byte."""
    total = 0
    for left, top, column_step, row_step in ADAM7 if interlace_method else [(0, 0, 1, 1)]:
        if (
            row_bits := len(range(left, width, column_step))
            * bit_depth
            * CHANNEL_COUNTS[color_type]
        ):
            total += len(range(top, height, row_step)) * (1 + -(-row_bits // 8))
    return total


def remove_text_and_profile(data: bytes) -> bytes:
    """Return the file without the chunks that Pillow limits to 1 MiB or mistakes for properties."""
    removed_types = (*TEXT_TYPES, b"iCCP")
    chunks = parse_chunks(data)
    retained_chunks = [chunk for chunk in chunks if chunk[0] not in removed_types]
    return data if len(retained_chunks) == len(chunks) else build_png(retained_chunks)


def select_copied_chunks(chunks: Sequence[Chunk]) -> list[Chunk]:
    """Return the chunks that `ImageMetadata` has no dedicated field for, in their order."""
    skipped = _PILLOW_HANDLED_TYPES + STREAM_DEPENDENT_TYPES
    return [chunk for chunk in chunks if chunk[0] not in skipped and not _is_xmp(chunk)]


def extract_profile(chunks: Sequence[Chunk]) -> bytes:
    """Return the ICC profile, or no bytes if there is none."""
    content = dict(chunks).get(b"iCCP")
    return b"" if content is None else _inflate_metadata(content.partition(b"\0")[2][1:])


def extract_xmp(chunks: Sequence[Chunk]) -> bytes:
    """Return the XMP packet, or no bytes if there is none."""
    for _, content in filter(_is_xmp, reversed(chunks)):
        is_compressed, text = content[len(XMP_START)], content[len(XMP_START) + 2 :]
        text = text.split(b"\0", 2)[-1]  # After the language and the translated keyword.
        return _inflate_metadata(text) if is_compressed else text
    return b""


def _is_xmp(chunk: Chunk) -> bool:
    return chunk[0] == b"iTXt" and chunk[1].startswith(XMP_START)


def _inflate_metadata(stream: bytes) -> bytes:
    data = zlib.decompressobj().decompress(stream, METADATA_LIMIT + 1)
    if len(data) > METADATA_LIMIT:
        raise UnsupportedImageError(f"it has over {METADATA_LIMIT >> 20} MiB of metadata")
    return data


def build_comment_chunk(text: bytes) -> Chunk:
    """Return a tEXt comment chunk with the Latin-1 `text`, less zero bytes, which PNG forbids."""
    return b"tEXt", COMMENT_START + text.replace(b"\0", b"")


def build_iptc_chunk(record: bytes) -> Chunk:
    """Return a tEXt chunk with the IPTC `record` in hexadecimal, as ImageMagick writes it."""
    return b"tEXt", b"Raw profile type iptc\0\niptc\n%8d\n%s\n" % (
        len(record),
        record.hex().encode(),
    )


def build_xmp_chunk(xmp: bytes) -> Chunk:
    """Return an uncompressed iTXt chunk with the packet `xmp` and no language tag."""
    return b"iTXt", XMP_START + bytes(4) + xmp


def insert_chunks(data: bytes, added: Sequence[Chunk]) -> bytes:
    """Return the file `data` with the chunks `added`, each where the standard allows it."""
    header, *chunks = parse_chunks(data)
    index = [chunk_type for chunk_type, _ in chunks].index(b"IDAT")
    before_palette = [chunk for chunk in added if chunk[0] not in _AFTER_PALETTE]
    after_palette = [chunk for chunk in added if chunk[0] in _AFTER_PALETTE]
    return build_png([header, *before_palette, *chunks[:index], *after_palette, *chunks[index:]])
