"""Random crops of photographs of any size."""

import functools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from bitfold.errors import InputError
from bitfold.file_io.datasets.high_bit_depth import read_bit_depth
from bitfold.file_io.images import find_images, read_rgb_image
from bitfold.models.base import Batch
from bitfold.training.data.base import (
    SPLIT_SEED,
    TrainingData,
    create_batch_generator,
    split_indices,
    validate_size,
)

_VAL_BATCH_COUNT = 4

log = logging.getLogger(__name__)


class ImageCache:
    """The images in `files`, decoded on first use and cached up to a total of `memory_bytes`."""

    def __init__(self, files: Sequence[Path], memory_bytes: int) -> None:
        self.files = files
        self._free_bytes = memory_bytes
        self._cached_images: dict[int, np.ndarray] = {}
        self._unreadable: set[int] = set()

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> np.ndarray:
        """Return image `index` as uint8 (H, W, 3), or the next readable image if it is damaged.

        Raises:
            InputError: If no file is readable.
        """
        while True:
            try:
                return self._read_image(index)
            except InputError as error:
                is_new = index not in self._unreadable
                self._unreadable.add(index)
                if len(self._unreadable) == len(self):
                    raise
                if is_new:
                    log.warning("skipping %s", error)
                index = (index + 1) % len(self)

    def _read_image(self, index: int) -> np.ndarray:
        if index in self._cached_images:
            return self._cached_images[index]
        image = read_rgb_image(self.files[index])
        if image.nbytes <= self._free_bytes:
            self._free_bytes -= image.nbytes
            self._cached_images[index] = image
        return image

    def sample_crop(self, generator: np.random.Generator, side: int) -> np.ndarray:
        """Return a uint8 (side, side, 3) crop of a random image, randomly flipped and transposed.

        An image smaller than `side` is padded by reflection. `generator` makes all random choices.
        """
        image = self[int(generator.integers(len(self)))]
        top, left = (generator.integers(max(size - side, 0) + 1) for size in image.shape[:2])
        crop = image[top : top + side, left : left + side]
        if crop.shape[:2] != (side, side):
            padding = [(0, side - size) for size in crop.shape[:2]]
            crop = np.pad(crop, [*padding, (0, 0)], mode="symmetric")
        row_step, column_step, orientation = generator.choice([1, -1], 3)
        crop = crop[::row_step, ::column_step]
        return crop if orientation > 0 else crop.swapaxes(0, 1)


class PhotoCrops(TrainingData):
    """Batches of uint8 (batch_size, crop, crop, 3).

    Args:
        train: A file, directory or glob of images. Those with more than 8 bits are skipped.
        val: The same for validation, or None to hold out some files of `train`.
        crop: The side of a crop in pixels.
        batch_size: The number of crops per batch.
        memory_mb: The cache size for decoded training images in MiB. Validation images use an
            additional quarter of it.
    """

    def __init__(
        self,
        train: str,
        val: str | None = None,
        crop: int = 192,
        batch_size: int = 4,
        memory_mb: int = 2048,
    ) -> None:
        self.crop = validate_size("data.crop", crop)
        self.batch_size = validate_size("data.batch_size", batch_size)
        files = _find_8_bit_images(train)
        train_files, val_files = (files, _find_8_bit_images(val)) if val else _split_files(files)
        self.train = ImageCache(train_files, memory_mb << 20)
        self.val = ImageCache(val_files, memory_mb << 18)
        sample_indices = range(0, len(self.train), -(-len(self.train) // 16))
        mean_symbol_count = np.mean([self.train[index].size for index in sample_indices])
        self.train_symbol_count = int(mean_symbol_count * len(self.train))

    def get_train_batch(self, seed: int, index: int) -> Batch:
        return self._sample_batch(self.train, create_batch_generator(seed, index))

    def iter_val_batches(self) -> Iterator[Batch]:
        return iter(self._val_batches)

    def iter_epoch(self) -> Iterator[Batch]:
        for index in range(-(-self.train_symbol_count // (3 * self.batch_size * self.crop**2))):
            yield self.get_train_batch(SPLIT_SEED, index)

    @functools.cached_property
    def _val_batches(self) -> list[Batch]:
        generator = np.random.default_rng(SPLIT_SEED)
        return [self._sample_batch(self.val, generator) for _ in range(_VAL_BATCH_COUNT)]

    def _sample_batch(self, image_cache: ImageCache, generator: np.random.Generator) -> Batch:
        crops = [image_cache.sample_crop(generator, self.crop) for _ in range(self.batch_size)]
        return Batch(torch.from_numpy(np.stack(crops)))


def _find_8_bit_images(pattern: str) -> list[Path]:
    """List the images of at most 8 bits per sample, since the photo models code 8-bit samples."""
    bit_depths = {path: read_bit_depth(path) for path in find_images(pattern)}
    files = [path for path, bit_depth in bit_depths.items() if bit_depth <= 8]
    if skipped := [path for path, bit_depth in bit_depths.items() if bit_depth > 8]:
        cause = f"{skipped[0]} has {bit_depths[skipped[0]]}-bit samples; expected 8-bit samples"
        if not files:
            raise InputError(f"{cause}: convert the images, or train experiment=vae on them")
        log.warning("skipping %d of %d images: %s", len(skipped), len(bit_depths), cause)
    return files


def _split_files(files: list[Path]) -> list[list[Path]]:
    """Return the training files and the validation files. A single file is used for both."""
    if len(files) == 1:
        return [files, files]
    return [
        [files[i] for i in sorted(indices)] for indices in split_indices(len(files), len(files))
    ]
