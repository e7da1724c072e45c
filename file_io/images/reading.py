"""Decoding an image file to pixels and `ImageMetadata` with Pillow.

Lossy coding, conversion between formats, training and evaluation read images this way.
"""

import contextlib
import dataclasses
import io
import logging
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

from bitfold.errors import BitfoldError, InputError, get_first_line, wrap_read_errors
from bitfold.file_io.content import Content
from bitfold.file_io.datasets.files import find_files
from bitfold.file_io.images import jpeg, png, pnm, tiff, tiff_container, tiff_tags
from bitfold.file_io.images.container import (
    METADATA_LIMIT,
    PIXEL_LIMIT,
    UnsupportedImageError,
    copy_samples,
    create_pixel_limit_error,
    get_image_dimensions,
)
from bitfold.file_io.images.image_file import is_image_file, parse_samples
from bitfold.file_io.images.metadata import ImageMetadata
from bitfold.file_io.images.sample_mapping import expand_indices
from bitfold.file_io.images.validation import (
    locate_bmp_profile,
    validate_image,
    validate_loaded_png,
)
from bitfold.file_io.paths import PathLike

# The formats for which `validate_image` can detect data that Pillow drops.
FORMATS = ("PNG", "TIFF", "BMP", "PPM", "JPEG", "WEBP", "GIF")
_SUFFIXES = {
    *(".png", ".tif", ".tiff", ".bmp", ".pnm", ".ppm", ".pgm", ".pbm"),
    *(".jpg", ".jpeg", ".webp", ".gif"),
}
_INCH = 2  # The ResolutionUnit value for inches.
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
_IPTC = 0x0404  # The ID of the IPTC record among a JPEG's Photoshop resources.
_HEAD_BYTES = 32
_MAX_FILE_BYTES = 4 * PIXEL_LIMIT + 2 * METADATA_LIMIT

# Pillow logs some of the errors that it raises, which Python would print as a second message.
logging.getLogger("PIL").addHandler(logging.NullHandler())


def find_images(pattern: PathLike) -> list[Path]:
    """Return the files of `pattern` that have an image extension, or all files if none has one."""
    files = find_files(pattern)
    return [file for file in files if file.suffix.lower() in _SUFFIXES] or files


def read_image(source: PathLike | BinaryIO, approximate: bool = False) -> Content:
    """Decode an image file.

    Args:
        source: A path, or a seekable file at its start.
        approximate: Whether the samples will be coded lossily. Palettes and transparent colours
            are then expanded to channels, since a small error in an index would select an
            unrelated colour. Data after the image, such as a gain map, is dropped.

    Returns:
        Content of the source format `image`: uint8 samples (H, W) or (H, W, C) with alpha last,
        and packed `ImageMetadata`.

    Raises:
        UnsupportedImageError: The file is malformed, or Pillow would drop some of its data.
        InputError: The file cannot be read, or exceeds the pixel limit.
    """
    data = read_image_bytes(source)
    with _open_image(data) as image:
        validate_image(data, image, approximate)
        # Loading a TIFF applies its orientation and removes the tag.
        is_transposed = (
            image.format == "TIFF"
            and image.getexif().get(Tag.Orientation) in _TRANSPOSED_ORIENTATIONS
        )
        image.load()
        if image.format == "PNG":
            validate_loaded_png(image)
        metadata = _extract_metadata(data, image, is_transposed)
        if approximate:
            image, metadata = _expand_palette_and_key(image, metadata)
        samples = copy_samples(image)
        if metadata.format == "JPEG":
            jpeg.validate_scans(data, samples)
    if metadata.palette:
        order = metadata.get_palette_order()
        if samples.max() >= len(order):
            raise UnsupportedImageError("it has pixels outside its palette")
        samples = np.argsort(order).astype(np.uint8)[samples]
    if len(packed := metadata.pack()) > METADATA_LIMIT:
        raise UnsupportedImageError(f"it has over {METADATA_LIMIT >> 20} MiB of metadata")
    return Content(samples, "image", packed)


def read_samples(source: PathLike | BinaryIO) -> np.ndarray:
    """Read an image for training, with the samples that it would have in a stack.

    Args:
        source: The path of an image file, or the open file.

    Returns:
        uint8 (H, W) or (H, W, C): the symbols of `split_image_file` with `expand_palette`, or
        the decoded pixels for a file that it rejects, such as a JPEG.

    Raises:
        UnsupportedImageError: The file is not one image of at most 8 bits per sample.
        InputError: The file cannot be read, or exceeds the pixel limit.
    """
    data = read_image_bytes(source)
    with contextlib.suppress(UnsupportedImageError):
        return parse_samples(data)
    content = read_image(io.BytesIO(data))
    palette = ImageMetadata.unpack(content.metadata).get_ranked_palette()
    return expand_indices(palette, content.symbols) if len(palette) else content.symbols


def read_rgb_image(path: PathLike) -> np.ndarray:
    """Read the image file `path` as uint8 (H, W, 3), dropping alpha and any further frames.

    Raises:
        InputError: The file cannot be read or decoded, or exceeds the pixel limit.
    """
    try:
        with _open_image(read_image_bytes(path)) as image:
            return copy_samples(image.convert("RGB"))
    except UnsupportedImageError as error:
        raise InputError(f"{path}: {error}") from error


def read_image_bytes(source: PathLike | BinaryIO) -> bytes:
    """Return all bytes of an image file, or the first 32 bytes of any other file.

    Args:
        source: A path, or a seekable file at its start.

    Raises:
        UnsupportedImageError: The file is larger than any one image within the limits.
        InputError: The path cannot be read.
    """
    if isinstance(source, str | os.PathLike):
        with wrap_read_errors(source), open(source, "rb") as file:
            return read_image_bytes(file)
    if not is_image_file(head := source.read(_HEAD_BYTES)):
        return head
    if source.seek(0, io.SEEK_END) > _MAX_FILE_BYTES:
        raise UnsupportedImageError(
            f"it has over {_MAX_FILE_BYTES >> 20} MiB, too many for one image"
        )
    source.seek(0)
    return source.read()


@contextlib.contextmanager
def _open_image(data: bytes) -> Iterator[Any]:
    """Yield the undecoded Pillow image of `data`, after validating the pixel limit."""
    with contextlib.ExitStack() as stack:
        # Pillow warns of large images well below our limit, and of metadata that it skips.
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        try:
            if data.startswith(png.SIGNATURE):
                data = png.remove_text_and_profile(data)
            image = _open_with_reason(data)
            get_image_dimensions((image.height, image.width))
            yield image
        except Image.DecompressionBombError as error:
            raise create_pixel_limit_error("the image is") from error
        except (BitfoldError, MemoryError):
            raise
        except Exception as error:  # Pillow's parsers raise many exception types.
            raise UnsupportedImageError(
                f"it cannot be decoded ({get_first_line(error)})"
            ) from error


def _open_with_reason(data: bytes) -> Any:
    """Open `data`. Pillow gives no reason for rejecting a valid TIFF, so its tags are consulted."""
    try:
        return Image.open(io.BytesIO(data), formats=FORMATS)
    except UnidentifiedImageError as error:
        if data.startswith(tiff_tags.SIGNATURES):
            tiff_container.parse_layout(tiff_tags.TagReader(data).read_tags())
        if is_image_file(data):
            raise UnsupportedImageError(
                "its header is damaged or of an unsupported variant"
            ) from error
        raise UnsupportedImageError("it is not an image in a format that bitfold reads") from error


def _extract_metadata(data: bytes, image: Any, is_transposed: bool) -> ImageMetadata:
    info = image.info
    palette, palette_alpha, key = b"", b"", ()
    if image.mode == "P":
        image.apply_transparency()
        colors = np.array(image.getpalette("RGBA"), np.uint8).reshape(-1, 4)
        palette, palette_alpha = colors[:, :3].tobytes(), colors[:, 3].tobytes().rstrip(b"\xff")
    else:
        key = tuple(np.atleast_1d(info.get("transparency", ())).tolist())
    if image.format == "PNG":
        chunks = png.parse_chunks(data)
        profile, xmp = png.extract_profile(chunks), png.extract_xmp(chunks)
        chunks = png.select_copied_chunks(chunks)
    else:
        profile, xmp = info.get("icc_profile") or b"", _convert_to_bytes(info.get("xmp"))
        chunks = _build_text_chunks(data, image)
    is_tiff = image.format == "TIFF"
    exif = (
        _extract_tiff_exif(data, image, is_transposed)
        if is_tiff
        else _convert_to_bytes(info.get("exif"))
    )
    photometric = getattr(image, "tag_v2", {}).get(Tag.PhotometricInterpretation)
    return ImageMetadata(
        format="JPEG" if image.format == "MPO" else image.format,
        bilevel=image.mode == "1",
        palette=palette,
        palette_alpha=palette_alpha,
        key=key,
        dpi=_get_dpi(image)[:: -1 if is_transposed else 1],
        profile=data[locate_bmp_profile(data)] if image.format == "BMP" else profile,
        exif=exif,
        xmp=xmp,
        white_is_zero=photometric == tiff_container.WHITE_IS_ZERO,
        chunks=tuple(chunk for chunk in chunks if not (palette and chunk[0] == b"PLTE")),
    )


def _build_text_chunks(data: bytes, image: Any) -> list[png.Chunk]:
    """Return the comments and the IPTC record of a non-PNG file as PNG text chunks."""
    comments = [text for marker, text in getattr(image, "applist", ()) if marker == "COM"]
    if image.format == "PPM":
        comments = pnm.COMMENT.findall(data, 0, pnm.parse_header(data).size)
    chunks = [
        png.build_comment_chunk(text) for text in comments or [image.info.get("comment")] if text
    ]
    if record := image.info.get("photoshop", {}).get(_IPTC):
        chunks.append(png.build_iptc_chunk(record))
    return chunks


def _convert_to_bytes(value: bytes | str | None) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value or b"")


def _get_dpi(image: Any) -> tuple[float, ...]:
    if image.format == "TIFF" and Tag.XResolution not in image.tag_v2:
        return ()  # Pillow reports 1 dpi.
    dpi = tuple(map(float, image.info.get("dpi", ())))
    return dpi if all(0 < value < 1e7 for value in dpi) else ()


def _extract_tiff_exif(data: bytes, image: Any, is_transposed: bool) -> bytes:
    """Return as EXIF the tags without a field in `ImageMetadata`, except the orientation."""
    excluded_tags = Tag.Orientation, Tag.XMLPacket, Tag.InterColorProfile
    is_dpi = bool(_get_dpi(image)) and image.tag_v2.get(Tag.ResolutionUnit, _INCH) == _INCH
    return tiff.read_exif(data, excluded_tags + tiff.RESOLUTION_TAGS * is_dpi, is_transposed)


def _expand_palette_and_key(
    image: Any, metadata: ImageMetadata
) -> tuple[Image.Image, ImageMetadata]:
    if metadata.palette or metadata.key:
        mode = "L" if image.mode == "L" else "RGB"
        image = image.convert(mode + "A" if image.has_transparency_data else mode)
    chunks = tuple(chunk for chunk in metadata.chunks if chunk[0] not in png.SAMPLE_DEPENDENT_TYPES)
    return image, dataclasses.replace(
        metadata, palette=b"", palette_alpha=b"", key=(), chunks=chunks
    )
