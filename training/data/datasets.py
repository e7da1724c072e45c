"""Any torch `Dataset` as training data."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, Subset, default_collate

from bitfold.errors import ConfigError, InputError, get_first_line
from bitfold.models.base import Batch
from bitfold.training.data.base import TrainingData, split_indices, validate_size

_MAX_VAL_ITEM_COUNT = 2048
_MAX_STREAMED_BYTES = 1 << 32


class DatasetData(TrainingData):
    """Batches from torch datasets of integer arrays of one shape, or of tuples that start with one.

    Batches need random access, so an `IterableDataset` is first read into memory.

    Args:
        train: The training dataset.
        val: The validation dataset, or None to hold out part of `train`.
        batch_size: The number of items per batch.
        given: Whether a tuple's second entry is side information. If false, it is ignored.
    """

    def __init__(self, train: Any, val: Any, batch_size: int, given: bool) -> None:
        self.batch_size, self.has_side_information = (
            validate_size("data.batch_size", batch_size),
            given,
        )
        self.train = _to_map_dataset(train, "data.train")
        if val is not None:
            self.val = _to_map_dataset(val, "data.val")
        else:
            splits = split_indices(len(self.train), _MAX_VAL_ITEM_COUNT)
            self.train, self.val = (Subset(self.train, indices.tolist()) for indices in splits)
        self.item_shape = _collate_batch(self.train, [0], given).symbols.shape[1:]
        self.train_symbol_count = len(self.train) * self.item_shape.numel()

    def get_model_arguments(self) -> dict[str, Any]:
        return {"item_shape": list(self.item_shape)}

    def get_train_batch(self, seed: int, index: int) -> Batch:
        item_count = len(self.train)
        positions = range(index * self.batch_size, (index + 1) * self.batch_size)
        indices = [
            _get_epoch_permutation(seed, position // item_count, item_count)[position % item_count]
            for position in positions
        ]
        return _collate_batch(self.train, indices, self.has_side_information)

    def iter_val_batches(self) -> Iterator[Batch]:
        return self._iter_batches(
            self.val, range(0, len(self.val), -(-len(self.val) // _MAX_VAL_ITEM_COUNT))
        )

    def iter_epoch(self) -> Iterator[Batch]:
        return self._iter_batches(self.train, range(len(self.train)))

    def _iter_batches(self, dataset: Any, indices: Sequence[int]) -> Iterator[Batch]:
        for start in range(0, len(indices), self.batch_size):
            yield _collate_batch(
                dataset, indices[start : start + self.batch_size], self.has_side_information
            )


def read_dataset(dataset: Any, with_side_information: bool) -> tuple[np.ndarray, np.ndarray | None]:
    """Read all items of the test `dataset` into memory.

    Returns:
        The int64 symbols (item_count, *item_shape), and the stacked side information, which is None
        unless `with_side_information` is true.

    Raises:
        ConfigError: If `dataset` is not a torch dataset.
        InputError: If it is empty, or its items are not integer arrays of one shape.
    """
    dataset = _to_map_dataset(dataset, "data.test")
    symbols, side_information, _ = _collate_batch(
        dataset, range(len(dataset)), with_side_information
    )
    return symbols.numpy(), None if side_information is None else side_information.numpy()


def _collate_batch(dataset: Any, indices: Iterable[int], with_side_information: bool) -> Batch:
    items = [_to_tuple(dataset[int(index)]) for index in indices]
    if with_side_information and len(items[0]) < 2:
        raise InputError(
            "side information needs a dataset of (symbols, side information) pairs; "
            f"found items of length {len(items[0])}"
        )
    try:
        symbols = torch.stack([torch.as_tensor(item[0]) for item in items])
        side_information = (
            default_collate([item[1] for item in items]) if with_side_information else None
        )
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"the dataset's items must be integer arrays of one shape: {get_first_line(error)}"
        ) from error
    if symbols.is_floating_point():
        raise InputError(f"the dataset's items must be integers, and are {symbols.dtype}")
    return Batch(symbols.long(), side_information)


def _to_tuple(item: Any) -> tuple[Any, ...]:
    return item if isinstance(item, tuple) else (item,)


def _to_map_dataset(dataset: Any, key: str) -> Any:
    if isinstance(dataset, IterableDataset):
        stream = iter(dataset)
        items = list(itertools.islice(stream, 1))
        if items:
            max_item_count = _MAX_STREAMED_BYTES // (
                np.asarray(_to_tuple(items[0])[0]).nbytes + 512
            )
            items += itertools.islice(stream, max_item_count)
            if len(items) > max_item_count:
                raise InputError(f"{key} yields more than 4 GiB: use a map-style Dataset")
        dataset = items
    if isinstance(dataset, str | dict) or not hasattr(dataset, "__len__"):
        raise ConfigError(
            f"{key} must be a torch Dataset built with _target_, not {type(dataset).__name__}"
        )
    if not len(dataset):
        raise InputError(f"{key}: the data is empty")
    return dataset


@functools.lru_cache(maxsize=2)
def _get_epoch_permutation(seed: int, epoch: int, item_count: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(item_count)
