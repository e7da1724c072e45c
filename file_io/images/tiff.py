"""The translation between a TIFF file's descriptive tags and an EXIF block."""

from collections.abc import Collection

from PIL.ExifTags import Base as Tag

from bitfold.file_io.images.tiff_compression import read_strips
from bitfold.file_io.images.tiff_container import LAYOUT_TAGS
from bitfold.file_io.images.tiff_tags import TagReader, build_tiff

RESOLUTION_TAGS = (Tag.XResolution, Tag.YResolution, Tag.ResolutionUnit)
_TRANSPOSED_TAGS: dict[int, int] = {
    Tag.XResolution: Tag.YResolution,
    Tag.YResolution: Tag.XResolution,
}
_EXIF_START = b"Exif\0\0"


def read_exif(data: bytes, excluded_tags: Collection[int], is_transposed: bool) -> bytes:
    """Return the descriptive tags of a TIFF file as an EXIF block, or no bytes.

    Args:
        data: The file.
        excluded_tags: The tags to omit, in addition to `LAYOUT_TAGS`.
        is_transposed: Whether the block is for an image whose rows are the file's columns.
    """
    reader = TagReader(data)
    tags = reader.read_tags(lambda tag: tag not in LAYOUT_TAGS and tag not in excluded_tags)
    if is_transposed:
        tags = {_TRANSPOSED_TAGS.get(tag, tag): field for tag, field in tags.items()}
    return _EXIF_START + build_tiff(tags, reader.byte_order) if tags else b""


def add_exif(data: bytes, exif: bytes, overriding_tags: Collection[int]) -> bytes:
    """Return the TIFF file `data` with the descriptive tags of `exif` that it lacks.

    Args:
        data: An uncompressed file that Pillow wrote.
        exif: An EXIF block. The result has its byte order, on which a MakerNote may depend.
        overriding_tags: The tags for which `exif` takes precedence over `data`.

    Raises:
        ValueError: `exif` is malformed.
    """
    reader = TagReader(exif.removeprefix(_EXIF_START))
    added = reader.read_tags(lambda tag: tag not in LAYOUT_TAGS)
    existing = TagReader(data).read_tags(lambda tag: tag not in overriding_tags or tag not in added)
    return build_tiff(added | existing, reader.byte_order, read_strips(data))
