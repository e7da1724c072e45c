"""Conversion between a directory of images of one size and a stack of images.

A file whose samples are not in the stack (a README, a JPEG, a 16-bit PNG) is stored as bytes in
`Content.metadata`, together with the names, modes and modification times of all entries.
"""

import functools
import io
import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path, PurePath

import numpy as np

from bitfold.errors import DamagedFileError, InputError, wrap_read_errors, wrap_write_errors
from bitfold.file_io import images
from bitfold.file_io.content import Content
from bitfold.file_io.directories.entries import (
    Entry,
    EntryType,
    apply_attributes,
    scan_directory,
    write_entries,
)
from bitfold.file_io.directories.index import Record, pack_index, unpack_index
from bitfold.file_io.images.metadata import ImageMetadata
from bitfold.file_io.images.sample_mapping import find_indices
from bitfold.file_io.images.writing import EXTENSIONS
from bitfold.file_io.paths import PathLike

MAX_EXTRA_FILE_BYTES = 1 << 27
_INITIAL_IMAGE_COUNT = 16

type ShapeValidator = Callable[[tuple[int, ...]], object]


def read_directory(path: PathLike, validate_shape: ShapeValidator = lambda shape: None) -> Content:
    """Return `build_stack` of everything in the directory `path`."""
    return build_stack(Path(path), scan_directory(Path(path)).entries, validate_shape)


def write_directory(path: PathLike, content: Content) -> None:
    """Write the entries of `content` into the new or empty directory `path`.

    Raises:
        DamagedFileError: The index is malformed. It is validated before anything is written.
        OutputError: `path` is not empty, or cannot be written.
    """
    root, entries = Path(path), extract_entries(content)
    with wrap_write_errors(root):
        write_entries(root, entries)
        for entry in reversed(entries):
            apply_attributes(root / entry.name, entry, None)


def build_stack(root: Path, entries: Iterable[Entry], validate_shape: ShapeValidator) -> Content:
    """Read the images among `entries` into one array, and pack all other data into the metadata.

    Args:
        root: The directory, for error messages.
        entries: Its entries, the root included, in any order.
        validate_shape: Called with the shape of the stack of the first 16 images, so that it can
            raise an error before all images are in memory.

    Returns:
        Content of the source format `directory`, with uint8 symbols (N, H, W) or (N, H, W, C).

    Raises:
        InputError: There is no image, the sizes differ, a file is unreadable, or the other files
            exceed `MAX_EXTRA_FILE_BYTES`.
    """
    entries = sorted(entries, key=lambda entry: os.fsencode(entry.name).split(b"/"))
    with wrap_read_errors(root):
        _validate_extra_files(root, (entry for entry in entries if not _has_image_name(entry)))
        parsed = (
            (root / entry.name, image)
            for entry in entries
            if (image := _read_restorable_image(root, entry)) is not None
        )
        stacked = dict(itertools.islice(parsed, _INITIAL_IMAGE_COUNT))
        if not stacked:
            has_links = any(entry.entry_type == EntryType.LINK for entry in entries)
            raise InputError(
                f"{root}: expected a directory of 8-bit PNG, TIFF, BMP or PNM images, and found "
                "none that can be written back from its colours"
                + "; symbolic links are not followed"
                * has_links
            )
        initial_shape = _get_most_common_shape(stacked)
        validate_shape((len(stacked), *initial_shape))
        for path, image in parsed:
            stacked[path] = image
            if image.symbols.shape[:2] != initial_shape[:2]:
                break
        shape = _get_most_common_shape(stacked)
        stacked = {path: image for path, image in stacked.items() if image.symbols.shape == shape}
        _validate_extra_files(
            root, (entry for entry in entries if root / entry.name not in stacked)
        )
        records = [_create_record(entry, stacked.get(root / entry.name)) for entry in entries]
    stack = np.stack([image.symbols for image in stacked.values()])
    return Content(stack, "directory", pack_index(records))


def extract_entries(content: Content) -> list[Entry]:
    """Return the entries of `content`, of the source format `directory` or `folder`, root first.

    An image file is built when its entry's `read_data` is called.

    Raises:
        DamagedFileError: The index is malformed, or does not match the stack.
    """
    records, stack = unpack_index(content.source_format, content.metadata), content.symbols
    image_count = sum(record.entry_type == EntryType.IMAGE for record in records)
    if stack.ndim not in (3, 4) or len(stack) != image_count:
        raise DamagedFileError(
            f"the directory index lists {image_count:,} images, and the stack is {stack.shape}"
        )
    entries, samples = [], iter(stack)
    for entry_type, name, mode, mtime_ns, data in records:
        if entry_type != EntryType.IMAGE:
            read_data = functools.partial(bytes, data)
        elif content.source_format == "folder":
            read_data = functools.partial(_encode_version_1_image, next(samples), data, name)
        else:
            image = Content(next(samples), "image_file", data)
            read_data = functools.partial(images.join_image_file, image)
        entry_type = EntryType.FILE if entry_type == EntryType.IMAGE else entry_type
        entries.append(Entry(entry_type, name, mode, mtime_ns, 0, read_data))
    return entries


def get_common_shape(shapes: Mapping[Path, tuple[int, ...]]) -> tuple[int, ...]:
    """Return the shape that all items have, from the non-empty mapping `shapes` of file to shape.

    Raises:
        InputError: The shapes differ. The message names a file without the most common shape.
    """
    expected_shape = Counter(shapes.values()).most_common(1)[0][0]
    for path, shape in shapes.items():
        if shape != expected_shape:
            example = next(other for other in shapes if shapes[other] == expected_shape)
            raise InputError(
                f"{path}: expected the size {format_shape(expected_shape)}, as in {example.name}, "
                f"and found {format_shape(shape)}"
            )
    return expected_shape


def format_shape(shape: tuple[int, ...]) -> str:
    """Format `shape` for a message, for example as `28×28`."""
    return "×".join(map(str, shape)) or "a single number"


def _get_most_common_shape(stacked: Mapping[Path, Content]) -> tuple[int, ...]:
    """Return the common size with the most common channel count. Optimisers may drop channels."""
    get_common_shape({path: image.symbols.shape[:2] for path, image in stacked.items()})
    return Counter(image.symbols.shape for image in stacked.values()).most_common(1)[0][0]


def _validate_extra_files(root: Path, entries: Iterable[Entry]) -> None:
    if (size := sum(entry.size for entry in entries)) > MAX_EXTRA_FILE_BYTES:
        raise InputError(
            f"{root}: it may hold {MAX_EXTRA_FILE_BYTES >> 20} MiB of files that are not coded as "
            f"images, and holds {size >> 20} MiB"
        )


def _has_image_name(entry: Entry) -> bool:
    return entry.entry_type == EntryType.FILE and PurePath(entry.name).suffix.lower() in EXTENSIONS


def _read_restorable_image(root: Path, entry: Entry) -> Content | None:
    """Return the content of an image file, or None if the entry must be stored as bytes."""
    if not _has_image_name(entry):
        return None
    data = entry.read_data()
    try:
        return images.split_image_file(data, expand_palette=True)
    except images.UnsupportedImageError:
        return None
    except InputError as error:
        raise InputError(f"{root / entry.name}: {error}") from error


def _create_record(entry: Entry, image: Content | None) -> Record:
    entry_type, data = (
        (entry.entry_type, entry.read_data())
        if image is None
        else (EntryType.IMAGE, image.metadata)
    )
    return Record(entry_type, entry.name, entry.mode, entry.mtime_ns, data)


def _encode_version_1_image(pixels: np.ndarray, metadata: bytes, name: str) -> bytes:
    file, image = io.BytesIO(), Content(_convert_to_samples(pixels, metadata), "image", metadata)
    images.write_image(file, image, PurePath(name).suffix)
    return file.getvalue()


def _convert_to_samples(pixels: np.ndarray, metadata: bytes) -> np.ndarray:
    """Convert the colours of a palette image to their lowest ranks. Other images are unchanged."""
    if not len(palette := ImageMetadata.unpack(metadata).get_ranked_palette()):
        return pixels
    if pixels.shape[2:] not in ((), (3,)):
        raise DamagedFileError(
            f"an image with a palette has shape {pixels.shape}; expected 1 or 3 channels"
        )
    return find_indices(palette, pixels)
