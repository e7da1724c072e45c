"""Image files: split into samples and everything else without loss, or translated by Pillow."""

from bitfold.file_io.images.container import (
    PIXEL_LIMIT,
    UnsupportedImageError,
    get_image_dimensions,
)
from bitfold.file_io.images.image_file import (
    is_image_file,
    join_image_file,
    split_image_file,
    translate_metadata,
)
from bitfold.file_io.images.reading import (
    find_images,
    read_image,
    read_image_bytes,
    read_rgb_image,
    read_samples,
)
from bitfold.file_io.images.writing import (
    get_default_extension,
    is_image_extension,
    matches_stored_format,
    validate_extension,
    write_image,
)

__all__ = [
    "PIXEL_LIMIT",
    "UnsupportedImageError",
    "find_images",
    "get_default_extension",
    "get_image_dimensions",
    "is_image_extension",
    "is_image_file",
    "join_image_file",
    "matches_stored_format",
    "read_image",
    "read_image_bytes",
    "read_rgb_image",
    "read_samples",
    "split_image_file",
    "translate_metadata",
    "validate_extension",
    "write_image",
]
