"""Writing samples and metadata as an image file in a lossless format."""

import io
import warnings
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, BinaryIO

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag

from bitfold.errors import DamagedFileError, OutputError, get_first_line
from bitfold.file_io.content import Content
from bitfold.file_io.images import png, tiff
from bitfold.file_io.images.container import get_image_dimensions
from bitfold.file_io.images.metadata import ImageMetadata
from bitfold.file_io.images.reading import FORMATS
from bitfold.file_io.images.tiff_container import WHITE_IS_ZERO
from bitfold.file_io.images.validation import MODES


@dataclass(frozen=True)
class Format:
    """A lossless file format.

    Attributes:
        name: Pillow's name of the format.
        image_types: The keys of `IMAGE_TYPES` that it can store.
        metadata: The names of the types of metadata that it can store.
    """

    name: str
    image_types: tuple[str, ...]
    metadata: tuple[str, ...] = ()


IMAGE_TYPES = {
    "1": "a bilevel image",
    "L": "a grey image",
    "LA": "a grey image with alpha",
    "P": "a palette image",
    "RGB": "a colour image",
    "RGBA": "a colour image with alpha",
    "keyed": "an image with transparent colours",
}
_PNM_SIGNATURES = {".pbm": (b"P1", b"P4"), ".pgm": (b"P2", b"P5"), ".ppm": (b"P3", b"P6")}
# Common image formats that Pillow does not register.
_OTHER_IMAGE_EXTENSIONS = (".dng", ".exr", ".heic", ".heif", ".jxl", ".pam", ".svg")
_BLACK_AND_WHITE = b"\0\0\0\xff\xff\xff"
_TIFF = Format("TIFF", MODES, ("colour profile", "resolution", "EXIF", "XMP"))
EXTENSIONS = {
    ".png": Format("PNG", tuple(IMAGE_TYPES), (*_TIFF.metadata, "gamma", "text", "comments")),
    ".tif": _TIFF,
    ".tiff": _TIFF,
    ".bmp": Format("BMP", ("1", "L", "P", "RGB"), ("resolution",)),
    ".pbm": Format("PPM", ("1",), ("comments",)),
    ".pgm": Format("PPM", ("1", "L"), ("comments",)),
    ".ppm": Format("PPM", ("RGB",), ("comments",)),
    ".pnm": Format("PPM", ("1", "L", "RGB"), ("comments",)),
}


def validate_extension(extension: str) -> Format:
    """Return the lossless format of `extension`, such as `.png`, or raise `OutputError`."""
    if extension.lower() not in EXTENSIONS:
        raise OutputError(
            f"decoded pixels are written only in a lossless format, and {extension!r} names none:"
            f" use {', '.join(EXTENSIONS)}"
        )
    return EXTENSIONS[extension.lower()]


def get_default_extension(content: Content, name: str = "") -> str:
    """Return the extension of a lossless format that stores all samples and metadata of `content`.

    The candidates are, in order, the extension of the original file `name`, those of the original
    format, and `.png`.

    Raises:
        DamagedFileError: The samples or the metadata are invalid.
    """
    image_metadata = ImageMetadata.unpack(content.metadata)
    image_type, metadata_names = (
        _get_image_type(content.symbols, image_metadata),
        _list_metadata_names(image_metadata),
    )
    format_extensions = [
        extension
        for extension, format in EXTENSIONS.items()
        if format.name == image_metadata.format
    ]
    for extension in (PurePath(name).suffix, *format_extensions):
        format = EXTENSIONS.get(extension.lower())
        if (
            format
            and image_type in format.image_types
            and set(metadata_names) <= set(format.metadata)
        ):
            return extension
    return ".png"


def is_image_extension(extension: str) -> bool:
    """Return whether `extension` names an image format."""
    return extension.lower() in (*Image.registered_extensions(), *_OTHER_IMAGE_EXTENSIONS)


def matches_stored_format(head: bytes, extension: str) -> bool:
    """Return False if a file that starts with `head` is an image not in `extension`'s format."""
    expected_format = Image.registered_extensions().get(extension.lower())
    detectors = {name: Image.OPEN[name][1] for name in FORMATS if name in Image.OPEN}
    detected_formats = [
        name
        for name, detect_format in detectors.items()
        if detect_format and detect_format(head[:16])
    ]
    if detected_formats == ["PPM"] and extension.lower() in _PNM_SIGNATURES:
        return head.startswith(_PNM_SIGNATURES[extension.lower()])
    return (
        expected_format is None
        or not detected_formats
        or {"MPO": "JPEG"}.get(expected_format, expected_format) in detected_formats
    )


def write_image(sink: BinaryIO, content: Content, extension: str) -> list[str]:
    """Write an image file without changing any sample.

    Args:
        sink: The output stream, which need not be seekable.
        content: uint8 samples (H, W) or (H, W, C), and packed `ImageMetadata`.
        extension: A key of `EXTENSIONS`, in either case.

    Returns:
        The names of the types of metadata that were dropped because the format cannot store them.

    Raises:
        OutputError: The format is not lossless, or cannot store this image.
        DamagedFileError: The samples or the metadata are invalid.
    """
    format = validate_extension(extension)
    metadata = ImageMetadata.unpack(content.metadata)
    image_type = _get_image_type(content.symbols, metadata)
    if image_type not in format.image_types:
        raise OutputError(f"a {extension} file cannot hold {IMAGE_TYPES[image_type]}: use .png")
    image = _build_image(content.symbols, metadata)
    if format.name == "BMP" and image_type == "P" and _BLACK_AND_WHITE.startswith(metadata.palette):
        image.putpalette(_BLACK_AND_WHITE + bytes(3))  # Or Pillow would read it back as 1-bit.
    if extension.lower() == ".pgm" and image_type == "1":
        image = image.convert("L")
    file = io.BytesIO()  # Pillow seeks, and `sink` may be a pipe.
    try:
        with warnings.catch_warnings(action="ignore"):
            image.save(file, format.name, **_build_save_options(format, metadata))
        data = _add_metadata(file.getvalue(), format, metadata)
    except MemoryError:
        raise
    except Exception as error:  # Pillow raises many exception types on malformed metadata.
        raise OutputError(
            f"cannot write this image as {extension}: {get_first_line(error)}"
        ) from error
    sink.write(data)
    return [name for name in _list_metadata_names(metadata) if name not in format.metadata]


def _add_metadata(data: bytes, format: Format, metadata: ImageMetadata) -> bytes:
    """Return the file `data`, which Pillow wrote, with the metadata that Pillow would alter."""
    if format.name == "PNG":
        xmp = [png.build_xmp_chunk(metadata.xmp)] if metadata.xmp else []
        return png.insert_chunks(data, [*metadata.chunks, *xmp])
    if format.name == "TIFF" and metadata.exif:
        # The EXIF data of a TIFF holds its resolution if the unit is not the inch.
        return tiff.add_exif(
            data, metadata.exif, tiff.RESOLUTION_TAGS * (metadata.format == "TIFF")
        )
    if format.name == "PPM":
        texts = [chunk[1] for chunk in metadata.chunks if _is_comment(chunk)]
        lines = [line for text in texts for line in text[len(png.COMMENT_START) :].splitlines()]
        return data.replace(b"\n", b"\n" + b"".join(b"#%s\n" % line for line in lines), 1)
    return data


def _is_comment(chunk: png.Chunk) -> bool:
    return chunk[0] == b"tEXt" and chunk[1].startswith(png.COMMENT_START)


def _get_mode(samples: np.ndarray, metadata: ImageMetadata) -> str:
    channel_count = get_image_dimensions(samples.shape)[2]
    if samples.dtype != np.uint8 or not samples.size:
        raise DamagedFileError(
            f"the decoded samples are {samples.dtype} of shape {samples.shape}; "
            "expected a non-empty uint8 image"
        )
    if channel_count > 1:
        return ("LA", "RGB", "RGBA")[channel_count - 2]
    if metadata.palette:
        return "P"
    # A lossy model returns intermediate levels, and rounding them would change the reported error.
    return "1" if metadata.bilevel and not (samples % 255).any() else "L"


def _get_image_type(samples: np.ndarray, metadata: ImageMetadata) -> str:
    return "keyed" if metadata.key or metadata.palette_alpha else _get_mode(samples, metadata)


def _list_metadata_names(metadata: ImageMetadata) -> list[str]:
    chunk_types = {chunk[0] for chunk in metadata.chunks if not _is_comment(chunk)}
    present = {
        "colour profile": metadata.profile,
        "resolution": metadata.dpi,
        "EXIF": metadata.exif,
        "XMP": metadata.xmp,
        "gamma": chunk_types.intersection(png.COLOR_SPACE_TYPES),
        "text": chunk_types.intersection(png.TEXT_TYPES),
        "comments": any(map(_is_comment, metadata.chunks)),
    }
    return [name for name, value in present.items() if value]


def _build_image(samples: np.ndarray, metadata: ImageMetadata) -> Image.Image:
    mode = _get_mode(samples, metadata)
    if mode in ("LA", "RGB", "RGBA"):
        return Image.fromarray(samples)
    plane = samples.reshape(samples.shape[:2])
    if mode != "P":
        return Image.fromarray(plane > 0 if mode == "1" else plane)
    order = metadata.get_palette_order()
    if plane.max() >= len(order):
        raise DamagedFileError("the image has pixels outside its palette")
    image = Image.fromarray(order[plane])
    image.putpalette(metadata.palette)
    return image


def _build_save_options(format: Format, metadata: ImageMetadata) -> dict[str, Any]:
    options: dict[str, Any] = {"icc_profile": metadata.profile}
    if format.name == "TIFF":
        options["tiffinfo"] = {Tag.XMLPacket: metadata.xmp} if metadata.xmp else {}
        if metadata.white_is_zero:  # Pillow then inverts the samples.
            options["tiffinfo"][Tag.PhotometricInterpretation] = WHITE_IS_ZERO
    else:
        options["exif"] = metadata.exif
    if metadata.dpi and not (format.name == "PNG" and b"pHYs" in dict(metadata.chunks)):
        options["dpi"] = metadata.dpi
    if metadata.key or metadata.palette_alpha:
        key = metadata.key[0] if len(metadata.key) == 1 else metadata.key
        options["transparency"] = metadata.palette_alpha or key
    return options
