"""The names of restored files. A name reflects the file's real format, and marks a lossy result."""

from pathlib import Path

import numpy as np

from bitfold.coding.container import Header
from bitfold.commands.jobs import Job
from bitfold.errors import OutputError
from bitfold.file_io.content import Content
from bitfold.file_io.directories.index import DIRECTORY_SOURCE_FORMATS

LOSSY_SUFFIX = ".lossy"
_ARRAY_SUFFIXES = (".npy", ".npz", ".idx", ".gz")


def get_restored_path(job: Job, header: Header) -> Path | None:
    """Return the output path of `job`, or None for stdout, from its first `header` alone.

    Raises:
        OutputError: The extension that the user gave does not fit the content.
    """
    target, layout = job.target, header.array
    if target is None or layout is None or layout.source_format in DIRECTORY_SOURCE_FORMATS:
        return target
    if layout.source_format == "image_file":
        if job.is_explicit and target.suffix.lower() != get_original_extension(job).lower():
            from bitfold.file_io import images

            if images.is_image_extension(target.suffix) or target.suffix.lower() in _ARRAY_SUFFIXES:
                images.validate_extension(target.suffix)
        return target
    is_gzip_name = target.suffix.lower() == ".gz"
    if job.is_explicit:
        if layout.source_format == "image":
            select_image_extension(job, header, target)
        elif is_gzip_name:
            raise OutputError(f"the array comes back unpacked, so {target} must not end in .gz")
        return target
    if layout.source_format == "image":
        extension = select_image_extension(job, header, None)
    else:
        target = target.with_suffix("") if is_gzip_name else target
        extension = ".npy" if layout.source_format == "array" else target.suffix
    stem = target.stem if target.suffix == extension else target.name
    return target.with_name(stem + LOSSY_SUFFIX * header.approximate + extension)


def get_original_extension(job: Job) -> str:
    """Return the extension before the compressed file's own, or "" for stdin."""
    return Path(job.source.stem).suffix if job.source else ""


def select_image_extension(job: Job, header: Header, target: Path | None) -> str:
    """Return the extension of the format in which to write the image that `header` describes.

    It is that of the file `target`. For a stream or a `target` of None, it is the extension of the
    original of `job`, or `.png`.

    Raises:
        OutputError: `target` does not name a lossless image format.
    """
    from bitfold.file_io import images

    assert header.array is not None
    if target is not None and (target.is_file() or not target.exists()):
        images.validate_extension(target.suffix)
        return target.suffix
    # One pixel stands for the image. A lossy model may return greys for a bilevel image.
    channel_count = images.get_image_dimensions(header.array.shape)[2]
    pixel = np.full((1, 1, channel_count), header.lossy, np.uint8)
    original_name = job.source.stem if job.source else ""
    return images.get_default_extension(
        Content(pixel, "image", header.array.metadata), original_name
    )
