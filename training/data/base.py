"""The interface of training data sets, and their shared helpers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np

from bitfold.common.validation import validate_integer
from bitfold.errors import InputError
from bitfold.file_io.datasets.corpus import VALIDATION_FRACTION
from bitfold.models.base import Batch, Model

# The fixed seed of splits and validation samples, which makes runs with any seed comparable.
SPLIT_SEED = 0
_MAX_SIZE = 1 << 24


class TrainingData(ABC):
    """Training and validation batches, built by Hydra from the `data` config.

    A batch depends only on the seed and its index. A run is therefore reproducible and can resume
    at any step, and the ranks of a distributed run receive distinct batches.

    Constructors raise `ConfigError` for an invalid argument, and `InputError` for unreadable or
    unsupported data.
    """

    train_symbol_count: int  # The number of symbols in one epoch.

    def get_model_arguments(self) -> dict[str, Any]:
        """Return the model's constructor arguments inferred from the data, such as `item_shape`."""
        return {}

    def attach_model(self, model: Model) -> None:  # noqa: B027
        """Configure data whose features depend on `model`. It is called once, before any batch."""

    @abstractmethod
    def get_train_batch(self, seed: int, index: int) -> Batch:
        """Return batch number `index` for `seed`. Indices increase, but may start at any value."""

    @abstractmethod
    def iter_val_batches(self) -> Iterator[Batch]:
        """Iterate over fixed validation batches, few enough to evaluate 20 times per run."""

    @abstractmethod
    def iter_epoch(self) -> Iterator[Batch]:
        """Iterate lazily over one epoch of the training data, for `Model.prepare`."""


def create_batch_generator(seed: int, index: int) -> np.random.Generator:
    """Return the random generator of batch number `index` for `seed`."""
    return np.random.default_rng([seed, index])


def validate_size(key: str, value: object) -> int:
    """Return `value` if it is an integer in [1, 2**24], or raise an error that names `key`."""
    return validate_integer(key, value, 1, _MAX_SIZE)


def split_indices(item_count: int, max_val_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Split shuffled item indices into training and validation indices, using `SPLIT_SEED`.

    Args:
        item_count: The number of items.
        max_val_count: The maximum number of validation indices. There is always at least one.

    Raises:
        InputError: If `item_count` is less than 2.
    """
    if item_count < 2:
        raise InputError(
            f"the training data is too short for a validation split: found {item_count} items, "
            "expected at least 2; set data.val"
        )
    order = np.random.default_rng(SPLIT_SEED).permutation(item_count)
    val_count = max(1, min(int(item_count * VALIDATION_FRACTION), max_val_count))
    return order[val_count:], order[:val_count]
