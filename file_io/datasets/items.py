"""A data set of items of one shape, for training and evaluation."""

import contextlib
import logging
from collections import Counter
from pathlib import Path

import numpy as np

from bitfold.errors import ConfigError, InputError
from bitfold.file_io.datasets.arrays import is_array_file, read_file_arrays
from bitfold.file_io.datasets.files import find_files, split_array_selector
from bitfold.file_io.datasets.high_bit_depth import read_bit_depth, read_high_bit_depth_image
from bitfold.file_io.directories.stacks import format_shape, get_common_shape
from bitfold.file_io.images import UnsupportedImageError, read_samples
from bitfold.file_io.paths import PathLike

_BINARIZE_SEED = 0
_BINARIZE_BATCH_SIZE = 4096

log = logging.getLogger(__name__)


def read_items(pattern: PathLike, tile: int | None = None) -> np.ndarray:
    """Read items from image files, or from .npy, .npz and IDX files that hold stacks of items.

    Other files that match `pattern` are skipped with a warning.

    Args:
        pattern: A file, a directory or a glob.
        tile: If set, images of any size are split into squares with this side, in pixels.
            Incomplete squares at the right and bottom edges are dropped.

    Returns:
        An array (N, *item_shape).

    Raises:
        ConfigError: `tile` is not a positive integer.
        InputError: A file is unreadable, the items differ in shape, or there is no item.
    """
    if tile is not None and (type(tile) is not int or tile < 1):
        raise ConfigError(f"data.tile must be a positive integer number of pixels, not {tile!r}")
    files = find_files(pattern)
    images, image_errors = _read_images(files)
    arrays = [path for path in files if path not in images and is_array_file(path)]
    if len(files) == 1 and not images and not image_errors:
        arrays = files  # `read_array` then reports why the file is invalid.
    # Arrays beside images are usually their labels, and a single image beside arrays is a preview.
    if len(images) > 1 or (images and not arrays):
        stacks = _select_most_common_channels(images)
    else:
        stacks = {path: _read_stack(path, split_array_selector(pattern)[1]) for path in arrays}
    if not stacks:
        raise InputError(
            image_errors[0]
            if image_errors
            else f"{pattern}: expected images, .npy, .npz or IDX files, and found none"
        )
    if skipped_names := [path.name for path in files if path not in stacks]:
        example = (image_errors or skipped_names)[0]
        log.warning("%s: skipping %d other files, such as %s", pattern, len(skipped_names), example)
    if tile is not None:
        stacks = {path: _split_into_tiles(path, stack, tile) for path, stack in stacks.items()}
    get_common_shape({path: stack.shape[1:] for path, stack in stacks.items()})
    items = np.concatenate(list(stacks.values())) if len(stacks) > 1 else stacks.popitem()[1]
    if not items.size:
        cause = "it holds no items" if tile is None else f"no image is as large as {tile}×{tile}"
        raise InputError(f"{pattern}: {cause}")
    return items


def binarize(items: np.ndarray, generator: np.random.Generator | None = None) -> np.ndarray:
    """Sample a binary array in which each value v of `items` becomes 1 with probability v / 255.

    Args:
        items: Values from 0 to 255, of shape (N, *item_shape).
        generator: The source of randomness. The default has a fixed seed.

    Returns:
        A uint8 array of zeros and ones, with the shape of `items`.

    Raises:
        InputError: A value is out of range.
    """
    if not 0 <= items.min() <= items.max() <= 255:
        raise InputError(
            f"data.binarize expects levels from 0 to 255, and found {items.min()} to {items.max()}"
        )
    generator = generator or np.random.default_rng(_BINARIZE_SEED)
    parts = (
        items[start : start + _BINARIZE_BATCH_SIZE]
        for start in range(0, len(items), _BINARIZE_BATCH_SIZE)
    )
    bits = [generator.integers(255, size=part.shape, dtype=np.uint8) < part for part in parts]
    return np.concatenate(bits).view(np.uint8)


def _read_images(files: list[Path]) -> tuple[dict[Path, np.ndarray], list[str]]:
    """Return the images of the most common dtype, and a message for each bit-depth mismatch."""
    images, errors = {}, []
    for path in files:
        if read_bit_depth(path) > 8:
            try:
                images[path] = read_high_bit_depth_image(path)
            except InputError as error:
                errors.append(str(error))
        else:
            with contextlib.suppress(UnsupportedImageError):
                images[path] = read_samples(path)
    dtype_counts = Counter(image.dtype for image in images.values())
    for dtype, _ in dtype_counts.most_common()[1:]:
        for path in [path for path, image in images.items() if image.dtype == dtype]:
            errors.append(f"{path}: its samples are {dtype}, unlike those of most images")
            del images[path]
    return images, errors


def _select_most_common_channels(images: dict[Path, np.ndarray]) -> dict[Path, np.ndarray]:
    """Return each image with the most common channel count as a stack of one.

    If that count is 3, grey images are converted to RGB and included.
    """
    common_channels = Counter(image.shape[2:] for image in images.values()).most_common(1)[0][0]
    stacks = {}
    for path, image in images.items():
        if image.shape[2:] == common_channels:
            stacks[path] = image[None]
        elif image.ndim == 2 and common_channels == (3,):
            stacks[path] = np.stack([image] * 3, axis=2)[None]
    return stacks


def _read_stack(path: Path, selector: str | None) -> np.ndarray:
    stacks = read_file_arrays(path, selector)
    for label, stack in stacks.items():
        if stack.ndim < 2:
            raise InputError(
                f"{label}: expected a stack of items, such as N×28×28, and found the shape "
                f"{stack.shape}"
            )
    get_common_shape({Path(label): stack.shape[1:] for label, stack in stacks.items()})
    return np.concatenate(list(stacks.values())) if len(stacks) > 1 else stack


def _split_into_tiles(path: Path, images: np.ndarray, tile_size: int) -> np.ndarray:
    if images.ndim not in (3, 4):
        raise InputError(
            f"{path}: data.tile expects images, and found items of {format_shape(images.shape[1:])}"
        )
    image_count, height, width, *channels = images.shape
    row_count, column_count = height // tile_size, width // tile_size
    grid = images[:, : row_count * tile_size, : column_count * tile_size]
    grid = grid.reshape(
        image_count, row_count, tile_size, column_count, tile_size, *channels
    ).swapaxes(2, 3)
    return grid.reshape(image_count * row_count * column_count, tile_size, tile_size, *channels)
