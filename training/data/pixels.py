"""Individual pixels of photographs, each with the context features that the coder computes."""

import functools
import itertools
from collections.abc import Iterator

import numpy as np
import torch
from PIL import Image

from bitfold.coding.engines.photo.reconstruction import create_reconstruction_buffer
from bitfold.coding.engines.photo.training_features import record_features
from bitfold.errors import ConfigError
from bitfold.models.base import Batch
from bitfold.models.photo import layout as at
from bitfold.training.data.base import SPLIT_SEED, TrainingData, create_batch_generator
from bitfold.training.data.photos import ImageCache, PhotoCrops

POOL_BATCH_COUNT = 128
_VAL_BATCH_COUNT = 32
_SUBSAMPLING_FACTOR = 3  # One pixel in this many is used, since neighbours are redundant.
_MAX_ERRORS = (1, 1, 1, 2, 2, 2, 3, 4, 4, 6, 10)


class Pixels(TrainingData):
    """Runs the coding loop over image crops, and shuffles their pixels into a pool of batches.

    Args:
        train: A file, directory or glob of images.
        val: The same for validation, or None to hold out some files of `train`.
        crop: The side of a crop in pixels.
        batch_size: The number of pixels per batch.
        near_lossless: The fraction of training crops that are coded with a nonzero `max_error`.
        augment: The `strength` of `augment_image`.
        memory_mb: The cache size for decoded images in MiB, as in `PhotoCrops`.
    """

    def __init__(
        self,
        train: str,
        val: str | None = None,
        crop: int = 160,
        batch_size: int = 4096,
        near_lossless: float = 0.15,
        augment: float = 1.0,
        memory_mb: int = 2048,
    ) -> None:
        if not (0 <= near_lossless <= 1 and augment >= 0):
            raise ConfigError(
                "data.near_lossless must be from 0 to 1, and data.augment at least 0; "
                f"found {near_lossless} and {augment}"
            )
        self.photos = PhotoCrops(train, val, crop, batch_size, memory_mb)
        self.crop, self.batch_size = crop, batch_size
        self.near_lossless, self.augment = near_lossless, augment
        self.train_symbol_count = self.photos.train_symbol_count
        self._pool: dict[tuple[int, int], list[Batch]] = {}

    def get_train_batch(self, seed: int, index: int) -> Batch:
        key = seed, index // POOL_BATCH_COUNT
        if key not in self._pool:
            self._pool.clear()
            self._pool[key] = self._sample_batches(
                self.photos.train, create_batch_generator(*key), POOL_BATCH_COUNT
            )
        return self._pool[key][index % POOL_BATCH_COUNT]

    def iter_val_batches(self) -> Iterator[Batch]:
        return iter(self._val_batches)

    def iter_epoch(self) -> Iterator[Batch]:
        for index in range(-(-self.train_symbol_count // (at.CHANNELS * self.batch_size))):
            yield self.get_train_batch(SPLIT_SEED, index)

    @functools.cached_property
    def _val_batches(self) -> list[Batch]:
        return self._sample_batches(
            self.photos.val, np.random.default_rng(SPLIT_SEED), _VAL_BATCH_COUNT
        )

    def _sample_batches(
        self, image_cache: ImageCache, generator: np.random.Generator, batch_count: int
    ) -> list[Batch]:
        pixel_count, side = batch_count * self.batch_size, self.crop
        crop_count = -(-_SUBSAMPLING_FACTOR * pixel_count // side**2)
        output_indices = np.full(crop_count * side**2, -1, np.int32)
        output_indices[generator.choice(len(output_indices), pixel_count, replace=False)] = (
            np.arange(pixel_count)
        )
        features = np.empty((pixel_count, at.FEATURES), np.uint8)
        head_inputs = np.empty((pixel_count, at.CHANNELS, at.HEAD_INPUTS), np.float32)
        for crop_indices in output_indices.reshape(crop_count, side, side):
            image, max_error = image_cache.sample_crop(generator, side), 0
            if image_cache is self.photos.train:
                image = augment_image(image, generator, self.augment)
                if generator.random() < self.near_lossless:
                    max_error = int(generator.choice(_MAX_ERRORS))
            buffer = create_reconstruction_buffer(side, side, max_error)
            record_features(buffer, np.array(image, order="C"), crop_indices, features, head_inputs)
        return [
            _build_batch(features[start:end], head_inputs[start:end])
            for start, end in itertools.pairwise(range(0, pixel_count + 1, self.batch_size))
        ]


def _build_batch(features: np.ndarray, head_inputs: np.ndarray) -> Batch:
    tensors = {
        "neighbourhoods": torch.from_numpy(features),
        "guides": torch.from_numpy(head_inputs),
    }
    return Batch(tensors["guides"][:, :, at.VALUE].to(torch.uint8), features=tensors)


def augment_image(image: np.ndarray, generator: np.random.Generator, strength: float) -> np.ndarray:
    """Randomly permute channels, quantise colours, add noise, subsample chroma or drop colour.

    Training sets consist mostly of downscaled images, which lack the sensor noise and the chroma
    subsampling of images from a camera or a scanner.

    Args:
        image: uint8 (H, W, 3).
        generator: The source of random numbers.
        strength: Multiplies the probability of each augmentation; 0 disables them.

    Returns:
        uint8 (H, W, 3), or (H, W, 1) for a grayscale result.
    """

    def should_apply(probability: float) -> bool:
        return generator.random() < probability * strength

    if should_apply(0.15):
        image = image[:, :, generator.permutation(3)]
    if should_apply(0.02):  # Flat areas and hard edges, as in a drawing.
        color_count = int(generator.choice([2, 4, 8, 24]))
        return np.asarray(Image.fromarray(image).quantize(color_count).convert("RGB"))
    if should_apply(0.25):
        levels = image.astype(np.float32)
        noise = generator.standard_normal(levels.shape, np.float32)
        noise = noise[:, :, :1] + noise * np.float32(generator.random() ** 2)
        levels += noise * np.float32(2 ** generator.uniform(-1.5, 2))
        if generator.random() < 0.5:
            levels = _subsample_chroma(levels)
        image = levels.round().clip(0, 255).astype(np.uint8)
    return image[:, :, 1:2] if should_apply(0.04) else image


def _subsample_chroma(levels: np.ndarray) -> np.ndarray:
    """Resample the chroma of float32 (H, W, 3) `levels` through half the luma's resolution."""
    luma = levels @ np.array([[0.299], [0.587], [0.114]], np.float32)
    size = levels.shape[1], levels.shape[0]
    half_size = (size[0] + 1) // 2, (size[1] + 1) // 2
    planes = [
        np.asarray(Image.fromarray(plane).resize(half_size).resize(size))
        for plane in np.moveaxis(levels - luma, 2, 0)
    ]
    return luma + np.stack(planes, axis=2)
