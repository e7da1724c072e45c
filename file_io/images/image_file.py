"""The source format `image_file`: an image file split losslessly into samples and a container."""

import contextlib
import re
import struct
import warnings
import zlib
from collections.abc import Callable, Iterator

import numpy as np
from PIL import Image

from bitfold.errors import DamagedFileError, InputError, get_first_line
from bitfold.file_io.content import Content
from bitfold.file_io.images import png, tiff_tags
from bitfold.file_io.images.bmp import parse_bmp
from bitfold.file_io.images.container import (
    METADATA_LIMIT,
    Container,
    UnsupportedImageError,
    get_image_dimensions,
)
from bitfold.file_io.images.metadata import ImageMetadata
from bitfold.file_io.images.png_container import PngContainer, parse_png
from bitfold.file_io.images.pnm import PlainPnmContainer, parse_pnm
from bitfold.file_io.images.raster_container import RasterContainer
from bitfold.file_io.images.sample_mapping import SampleMapping
from bitfold.file_io.images.tiff_container import (
    CompressedTiffContainer,
    get_table_tags,
    parse_tiff,
)

type Parser = Callable[[bytes], tuple[Container, np.ndarray]]

# A compressed file stores the index: only ever append.
_CONTAINER_CLASSES = (RasterContainer, PlainPnmContainer, PngContainer, CompressedTiffContainer)
_PARSERS: dict[bytes, Parser] = {
    re.escape(png.SIGNATURE): parse_png,
    b"|".join(map(re.escape, tiff_tags.SIGNATURES)): parse_tiff,
    rb"BM.{12}[\x0c(48@l|]\0\0\0": parse_bmp,  # With the size of a known header.
    rb"P[1-6][\s#]": parse_pnm,
}
_OTHER_FORMATS = {rb"\xff\xd8\xff": "JPEG", rb"GIF8[79]a": "GIF", rb"RIFF.{4}WEBP": "WebP"}
# What the parsers, and the libraries under them, raise for malformed input.
_PARSE_ERRORS = (
    *(ValueError, IndexError, OverflowError, OSError, SyntaxError),
    *(struct.error, zlib.error, Image.DecompressionBombError),
)
_DEFLATE_LEVEL = 6


def is_image_file(head: bytes) -> bool:
    """Return whether a file that starts with `head`, 18 bytes or more, has an image's signature."""
    return any(re.match(pattern, head, re.DOTALL) for pattern in (*_PARSERS, *_OTHER_FORMATS))


def split_image_file(data: bytes, *, expand_palette: bool = False) -> Content:
    """Split a BMP, PNM, TIFF or PNG file into its samples and everything else.

    The result is verified by joining it. That must give `data`, or for a PNG or a compressed TIFF a
    file with the same stored sample values and the same chunks or tags.

    Args:
        data: The whole file.
        expand_palette: Whether the samples of a palette image are its colors, or gray levels if all
            are gray. Otherwise they are the ranks of the palette's entries by brightness.

    Returns:
        Content of the source format `image_file`, whose symbols are uint8 (H, W) or (H, W, C).

    Raises:
        UnsupportedImageError: The file can only be kept as bytes. The message is the reason.
        InputError: The image is over the pixel limit.
    """
    with _wrap_parse_errors():
        container, values = _parse_file(data)
        mapping = SampleMapping.create(container, values, expand_palette)
        selectors = bytes([_CONTAINER_CLASSES.index(type(container)), mapping.is_expanded])
        if len(metadata := selectors + container.pack()) > METADATA_LIMIT:
            raise UnsupportedImageError(f"it has over {METADATA_LIMIT >> 20} MiB of metadata")
        content = Content(mapping.to_samples(values), "image_file", metadata)
        rebuilt = _build_file(content, deflate_level=0)
        if rebuilt != data and not _is_equivalent(rebuilt, data, container, values):
            raise UnsupportedImageError("it would not be restored exactly from its samples")
    return content


def join_image_file(content: Content) -> bytes:
    """Invert `split_image_file`.

    Args:
        content: Samples and metadata, which may be untrusted.

    Returns:
        The file. Only the compressed samples of a PNG or a TIFF may differ from the original's.

    Raises:
        DamagedFileError: The metadata is malformed, or does not fit the samples.
    """
    with _wrap_metadata_errors():
        return _build_file(content, _DEFLATE_LEVEL)


def parse_samples(data: bytes) -> np.ndarray:
    """Return the symbols of `split_image_file(data, expand_palette=True)`, without verification."""
    with _wrap_parse_errors():
        container, values = _parse_file(data)
        return SampleMapping.create(container, values, expand_palette=True).to_samples(values)


def translate_metadata(metadata: bytes) -> bytes:
    """Convert `metadata` to that of `image`: only the palette, which is valid for any crop.

    Raises:
        DamagedFileError: `metadata`, of the source format `image_file`, is malformed.
    """
    with _wrap_metadata_errors():
        container, is_expanded = _unpack_metadata(metadata)
        palette = container.get_palette()[: 0 if is_expanded else 1 << container.bit_depth]
        return ImageMetadata(palette=palette.tobytes()).pack()


def _parse_file(data: bytes) -> tuple[Container, np.ndarray]:
    for pattern, parser in _PARSERS.items():
        if re.match(pattern, data, re.DOTALL):
            return parser(data)
    for pattern, name in _OTHER_FORMATS.items():
        if re.match(pattern, data, re.DOTALL):
            raise UnsupportedImageError(f"a {name} file cannot be restored from its pixels")
    raise UnsupportedImageError("it is not an image in a format that bitfold reads")


def _unpack_metadata(metadata: bytes) -> tuple[Container, bool]:
    if len(metadata) > METADATA_LIMIT or metadata[1] > 1:
        raise ValueError("the size or the sample mapping is out of range")
    return _CONTAINER_CLASSES[metadata[0]].unpack(metadata[2:]), bool(metadata[1])


def _build_file(content: Content, deflate_level: int) -> bytes:
    shape = get_image_dimensions(content.symbols.shape)
    if content.symbols.dtype != np.uint8 or not content.symbols.size:
        raise ValueError("the samples are not an 8-bit image")
    container, is_expanded = _unpack_metadata(content.metadata)
    values = SampleMapping(container, is_expanded).to_values(content.symbols.reshape(shape))
    return container.build_file(values, deflate_level)


def _is_equivalent(rebuilt: bytes, data: bytes, container: Container, values: np.ndarray) -> bool:
    """Return whether `rebuilt` differs from the file `data` only in how samples are compressed."""
    if isinstance(container, PngContainer):
        list_metadata: Callable[[bytes], object] = _list_png_metadata
    elif isinstance(container, CompressedTiffContainer):
        list_metadata = _list_tiff_metadata
    else:
        return False
    is_metadata_equal = list_metadata(rebuilt) == list_metadata(data)
    return is_metadata_equal and np.array_equal(_parse_file(rebuilt)[1], values)


def _list_png_metadata(data: bytes) -> list[png.Chunk]:
    """Return the chunks, with one empty IDAT for each run of them."""
    chunks: list[png.Chunk] = []
    for chunk in png.parse_chunks(data):
        if chunk[0] != b"IDAT":
            chunks.append(chunk)
        elif chunks[-1][0] != b"IDAT":
            chunks.append((b"IDAT", b""))
    return chunks


def _list_tiff_metadata(data: bytes) -> list[tuple[int, object]]:
    """Return the tags in their order, without the values of offsets and byte counts."""
    tags = tiff_tags.TagReader(data).read_tags()
    return [(tag, tag in get_table_tags(tags) or field) for tag, field in tags.items()]


@contextlib.contextmanager
def _wrap_parse_errors() -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            yield
    except InputError:
        raise
    except _PARSE_ERRORS as error:
        raise UnsupportedImageError(f"it cannot be decoded ({get_first_line(error)})") from error


@contextlib.contextmanager
def _wrap_metadata_errors() -> Iterator[None]:
    try:
        yield
    except _PARSE_ERRORS as error:
        raise DamagedFileError(
            f"the image's metadata is damaged: {get_first_line(error)}"
        ) from error
