"""Detection of image files that Pillow would not decode completely and exactly."""

import math
import struct
from typing import Any

from PIL.ExifTags import Base as Tag

from bitfold.file_io.images import png, pnm, tiff_container
from bitfold.file_io.images.container import MULTIPLE_FRAMES, TRAILING_DATA, UnsupportedImageError
from bitfold.file_io.images.tiff_tags import TagReader, get_integers

MODES = ("1", "L", "LA", "P", "RGB", "RGBA")
# The raw modes (sample layouts in a file) that Pillow unpacks without loss.
_LOSSLESS_RAW_MODES = {
    *("1", "L;1", "1;I", "1;R", "1;IR", "L", "L;I", "L;R", "L;IR", "LA", "P", "P;1", "P;2", "P;4"),
    *("RGB", "RGBA", "BGR", "BGRA", "ABGR", "BGAR", "R", "G", "B", "A"),
}
_LOW_BIT_DEPTH_RAW_MODES = ("L;2", "L;4")  # Pillow scales these samples to 8 bits.
_PADDED_RAW_MODES = ("BGRX", "XBGR", "BGXR")
_MIN_FRAME_BYTES = 16  # Fewer unused bytes are treated as alignment padding.
_JPEG_END = b"\xff\xd9"


def validate_image(data: bytes, image: Any, approximate: bool) -> None:
    """Validate that Pillow will not silently truncate, scale or skip any of an image's data.

    Args:
        data: The file's bytes.
        image: The file as Pillow opened it, before it is loaded.
        approximate: Whether to allow trailing data and the scaling of 2-bit and 4-bit grey samples.

    Raises:
        UnsupportedImageError: Data would be lost or changed.
        ValueError: The file's structure is malformed.
    """
    if _has_multiple_frames(image, approximate):
        raise UnsupportedImageError(MULTIPLE_FRAMES)
    raw_modes = {_get_raw_mode(tile.args) for tile in image.tile} - {None}
    if image.mode.startswith(("I", "F")) or any(";16" in str(raw_mode) for raw_mode in raw_modes):
        if image.format == "BMP":
            raise UnsupportedImageError("it has 16 bits a pixel")
        raise UnsupportedImageError("it has more than 8 bits a sample")
    if image.mode not in MODES:
        raise UnsupportedImageError(f"its colour mode is {image.mode}")
    has_trailer = False
    if image.format == "PNG":
        has_trailer = png.validate_chunks(data, png.parse_chunks(data))
    elif image.format == "PPM":
        has_trailer = _has_data_after(data, _validate_pnm(data, image))
    elif image.format == "TIFF":
        has_trailer = _has_data_after(data, _validate_tiff(data, image))
    elif image.format == "BMP":
        has_trailer = _has_data_after(data, _validate_bmp(data, image))
    elif image.format == "JPEG":  # Pillow opens one with an Ultra HDR gain map as a single image.
        has_trailer = "mp" in image.info or not data.rstrip(b"\0").endswith(_JPEG_END)
    for raw_mode in raw_modes - _LOSSLESS_RAW_MODES:
        if raw_mode in _PADDED_RAW_MODES and _is_padding_constant(data, image, str(raw_mode)):
            continue
        if not str(raw_mode).startswith(_LOW_BIT_DEPTH_RAW_MODES):
            raise UnsupportedImageError(f"its samples ({raw_mode}) would have to be converted")
        if not approximate or "transparency" in image.info:
            raise UnsupportedImageError(f"it has {str(raw_mode)[2]} bits a sample")
    if not approximate and has_trailer:
        raise UnsupportedImageError(TRAILING_DATA)


def _has_multiple_frames(image: Any, approximate: bool) -> bool:
    """Return whether `image` has several frames. `approximate` ignores smaller JPEG frames.

    Those are gain maps and previews.
    """
    if image.format != "MPO" or not approximate:
        return getattr(image, "is_animated", False) or Tag.SubIFDs in getattr(image, "tag_v2", ())
    pixel_counts = []
    for frame in reversed(range(image.n_frames)):
        image.seek(frame)
        pixel_counts.append(image.width * image.height)
    return max(pixel_counts[:-1], default=0) >= pixel_counts[-1]


def _has_data_after(data: bytes, end: int) -> bool:
    return bool(data[end:].strip(b"\0 \t\r\n"))


def _get_raw_mode(arguments: Any) -> str | None:
    first = arguments[0] if isinstance(arguments, tuple) and arguments else arguments
    return first if isinstance(first, str) else None


def _is_padding_constant(data: bytes, image: Any, raw_mode: str) -> bool:
    """Return whether a 32-bit BMP's padding bytes, which some programs use as alpha, are equal."""
    start = image.tile[0].offset
    padding = data[start + raw_mode.index("X") : start + 4 * image.width * image.height : 4]
    return padding.count(padding[:1]) == len(padding)


def locate_bmp_profile(data: bytes) -> slice:
    """Return the range of a BMP file's embedded ICC profile, which is empty if it has none."""
    if int.from_bytes(data[14:18], "little") < 124 or data[70:74] != b"DEBM":
        return slice(0, 0)
    offset, size = struct.unpack_from("<II", data, 126)
    return slice(14 + offset, 14 + offset + size)


def _validate_bmp(data: bytes, image: Any) -> int:
    """Return the image's end offset. Reject a short grey palette, which Pillow misreads."""
    pixel_bits = data[24 if data[14] == 12 else 28]
    if pixel_bits != {"1": 1, "L": 8}.get(image.mode, pixel_bits):
        raise UnsupportedImageError(
            f"it has a short palette of greys, at {pixel_bits} bits a pixel"
        )
    decoder, _, offset, _ = image.tile[0]
    raster_size = -(-image.width * pixel_bits // 32) * 4 * image.height
    if decoder != "raw":  # Run-length encoded.
        raster_size = int.from_bytes(data[34:38], "little") or len(data)
    return int(max(offset + raster_size, locate_bmp_profile(data).stop))


def validate_loaded_png(image: Any) -> None:
    """Validate a PNG `image` after it is loaded, since chunks may follow the pixel data.

    Raises:
        UnsupportedImageError: The image is bilevel and has a transparent level.
    """
    if image.mode == "1" and "transparency" in image.info:
        raise UnsupportedImageError("it is bilevel with a transparent level")


def _validate_pnm(data: bytes, image: Any) -> int:
    """Return the image's end offset, or the size of the file if its samples are decimal text."""
    decoder, _, offset, arguments = image.tile[0]
    if decoder != "raw" and image.mode != "1" and arguments[1] != 255:
        raise UnsupportedImageError(f"its samples go up to {arguments[1]}, not 255")
    if decoder == "raw":
        row_bytes = -(-image.width // 8) if image.mode == "1" else image.width * len(image.mode)
        offset += row_bytes * image.height
    if pnm.NEXT_IMAGE.search(data, offset):
        raise UnsupportedImageError(MULTIPLE_FRAMES)
    return int(offset) if decoder == "raw" else len(data)


def _validate_tiff(data: bytes, image: Any) -> int:
    """Return the end offset of the last tag, strip or tile."""
    tags, boxes = image.tag_v2, [tile.extents for tile in image.tile]
    area = sum((right - left) * (bottom - top) for left, top, right, bottom in boxes)
    if area < image.width * image.height:
        raise UnsupportedImageError("some of its strips are missing")
    if tuple(tags.get(Tag.ExtraSamples, ())) not in ((), (2,)):
        raise UnsupportedImageError("it has premultiplied alpha or further channels")
    if any(level % 256 and level % 257 for level in tags.get(Tag.ColorMap, ())):
        raise UnsupportedImageError("its palette has more than 8 bits a sample")
    reader = TagReader(data)
    directory = reader.read_tags()
    reader.has_next_directory()
    shape, layout = tiff_container.parse_layout(directory)
    frame_size = math.prod(layout.get_raster_shape(shape))
    offsets_tag, sizes_tag = tiff_container.get_table_tags(directory)
    offsets = get_integers(directory, offsets_tag)
    ends = list(
        map(sum, zip(offsets, get_integers(directory, sizes_tag, frame_size), strict=False))
    )
    # ImageJ and tifffile list only a stack's first frame. The others follow its last strip.
    start = min(offsets) + frame_size
    gap_end = min(
        (tag_extent.offset for tag_extent in reader.extents if tag_extent.offset >= start),
        default=None,
    )
    is_uncompressed = tags.get(Tag.Compression, 1) == 1
    if is_uncompressed and (gap_end or len(data)) - start >= max(frame_size, _MIN_FRAME_BYTES):
        raise UnsupportedImageError(MULTIPLE_FRAMES)
    return max(*ends, *(extent.end for extent in reader.extents))
