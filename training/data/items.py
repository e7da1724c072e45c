"""Batches of items of one shape, typically small images."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from bitfold.errors import InputError
from bitfold.file_io.datasets.items import binarize, read_items
from bitfold.file_io.directories.stacks import format_shape
from bitfold.models.base import Batch
from bitfold.training.data.base import (
    SPLIT_SEED,
    TrainingData,
    create_batch_generator,
    split_indices,
    validate_size,
)

_VAL_SYMBOL_COUNT = 1 << 19
_MAX_BATCH_ITEMS = 256


class ItemData(TrainingData):
    """Batches of int64 (batch_size, *item_shape).

    Args:
        train: A file, directory or glob of images or array stacks.
        val: The same for validation, or None to hold out part of `train`.
        batch_size: The number of items per batch, or None to derive it from `batch_symbols`.
        batch_symbols: The target number of symbols per batch. At most 256 items are used.
        binarize: Whether to binarise 8-bit values stochastically. Training items are resampled for
            every batch, and validation items are fixed.
        tile: The side in pixels of the square tiles to cut images into, or None.
        alphabet_size: The number of symbol values, or None to infer it from the data.
    """

    def __init__(
        self,
        train: str,
        val: str | None = None,
        batch_size: int | None = None,
        batch_symbols: int = 50_000,
        binarize: bool = False,
        tile: int | None = None,
        alphabet_size: int | None = None,
    ) -> None:
        self.items, self.binarize = read_items(train, tile), binarize
        if batch_size is None:
            item_count = round(
                validate_size("data.batch_symbols", batch_symbols) / self.items[0].size
            )
            batch_size = min(max(1, item_count), _MAX_BATCH_ITEMS)
        self.batch_size = validate_size("data.batch_size", batch_size)
        val_items = self.items if val is None else read_items(val, tile)
        if val_items.shape[1:] != self.items.shape[1:]:
            raise InputError(
                f"{val}: expected items of {format_shape(self.items.shape[1:])}, as in the "
                f"training data, and found {format_shape(val_items.shape[1:])}"
            )
        max_val_count = max(1, _VAL_SYMBOL_COUNT // val_items[0].size)
        if val is None:
            self.train_indices, val_indices = split_indices(len(self.items), max_val_count)
        else:
            self.train_indices = np.arange(len(self.items))
            val_indices = np.random.default_rng(SPLIT_SEED).permutation(len(val_items))[
                :max_val_count
            ]
        self.val = val_items[np.sort(val_indices)]
        self.train_symbol_count = len(self.train_indices) * self.items[0].size
        minimum = min(int(self.items.min()), int(self.val.min()))
        maximum = max(int(self.items.max()), int(self.val.max()))
        self.alphabet_size = 2 if binarize else alphabet_size or _infer_alphabet_size(maximum)
        limit = 256 if binarize else self.alphabet_size
        if minimum < 0 or maximum >= limit:
            raise InputError(
                f"{train}: expected values from 0 to {limit - 1}, and found {minimum} to {maximum}"
            )

    def get_model_arguments(self) -> dict[str, Any]:
        return {"item_shape": list(self.items.shape[1:]), "alphabet_size": self.alphabet_size}

    def get_train_batch(self, seed: int, index: int) -> Batch:
        generator = create_batch_generator(seed, index)
        return self._build_batch(
            self.items[generator.choice(self.train_indices, self.batch_size)], generator
        )

    def iter_val_batches(self) -> Iterator[Batch]:
        generator = np.random.default_rng(SPLIT_SEED)
        for start in range(0, len(self.val), self.batch_size):
            yield self._build_batch(self.val[start : start + self.batch_size], generator)

    def iter_epoch(self) -> Iterator[Batch]:
        generator = np.random.default_rng(SPLIT_SEED)
        indices = generator.permutation(self.train_indices)
        for start in range(0, len(indices), self.batch_size):
            yield self._build_batch(self.items[indices[start : start + self.batch_size]], generator)

    def _build_batch(self, items: np.ndarray, generator: np.random.Generator) -> Batch:
        symbols = binarize(items, generator) if self.binarize else items
        return Batch(torch.from_numpy(symbols.astype(np.int64, order="C")))


def _infer_alphabet_size(max_value: int) -> int:
    """Return 2, 256, or the smallest power of two above `max_value`, up to 65536."""
    return 2 if max_value < 2 else 1 << min(16, max(8, max_value.bit_length()))
