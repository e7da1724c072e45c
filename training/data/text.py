"""Windows of bytes, with the features that the text model's tables produce during coding."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from bitfold.coding.engines.text.coding_loop import select_lane_count, split_into_lanes
from bitfold.coding.engines.text.features import FeatureRecorder, Features, concatenate_features
from bitfold.errors import ConfigError
from bitfold.file_io.datasets.corpus import Corpus
from bitfold.models.base import Batch, Model
from bitfold.models.text.model import TextModel
from bitfold.training.data.base import SPLIT_SEED, TrainingData, validate_size

_POOL_COUNT = 8  # The number of window pools that a batch samples from.
_POOL_STEP_COUNT = 256  # The number of batches after which a pool is rebuilt.
_VAL_SYMBOL_COUNT = 1 << 16
_MIN_BLOCK_BYTES, _MAX_BLOCK_BYTES = 8_000, 1_500_000
_MAX_BLOCK_TO_WINDOW_RATIO = 8  # Bounds the time that training spends on filling tables.
_SMALL_CORPUS_BYTES, _LARGE_CORPUS_BYTES, _MAX_DROPOUT = 1_000_000, 16_000_000, 0.5
# Per-block augmentation probabilities, which train the gates on out-of-distribution input.
_NEWLINE_SWAP_PROBABILITY, _SUBSTITUTION_PROBABILITY, _FEATURE_DROPOUT_PROBABILITY = (
    0.15,
    0.04,
    0.02,
)


class TextData(TrainingData):
    """Batches of windows, sampled from blocks of varying size that each start with empty tables.

    Args:
        train: A file, directory or glob.
        val: The same for validation, or None to hold out part of `train`.
        batch_size: The number of windows per batch.
        length: The number of bytes per window.
    """

    read_corpus = staticmethod(Corpus.from_path)

    def __init__(self, train: str, val: str | None, batch_size: int, length: int) -> None:
        self.batch_size = validate_size("data.batch_size", batch_size)
        self.length = validate_size("data.length", length)
        corpus = self.read_corpus(train)
        self.train, self.val = (
            corpus.split_validation() if val is None else (corpus, self.read_corpus(val))
        )
        self.train_symbol_count = len(self.train)
        self._pools: dict[tuple[int, int, int], Features] = {}

    def get_model_arguments(self) -> dict[str, Any]:
        """Return the hashed embedding's `dropout`, which increases as the corpus gets smaller."""
        dropout_scale = math.log(_LARGE_CORPUS_BYTES / self.train_symbol_count) / math.log(
            _LARGE_CORPUS_BYTES / _SMALL_CORPUS_BYTES
        )
        return {"dropout": round(_MAX_DROPOUT * min(max(dropout_scale, 0.0), 1.0), 2)}

    def attach_model(self, model: Model) -> None:
        if not isinstance(model, TextModel):
            raise ConfigError(
                f"{type(self).__name__} supports only the text and records models, "
                f"not {type(model).__name__}"
            )
        self.recorder = FeatureRecorder(model.config)
        model.sampler = self.recorder.sample_text

    def get_train_batch(self, seed: int, index: int) -> Batch:
        parts, pools = [], {}
        for pool in range(min(_POOL_COUNT, self.batch_size)):
            window_count = len(range(pool, self.batch_size, _POOL_COUNT))
            generation, age = divmod(
                index + pool * _POOL_STEP_COUNT // _POOL_COUNT, _POOL_STEP_COUNT
            )
            key = (seed, pool, generation)
            pools[key] = windows = self._pools.get(key) or self._build_pool(
                self.train,
                window_count * _POOL_STEP_COUNT,
                np.random.default_rng(key),
                augment=True,
            )
            indices = windows["order"].take(
                range(age * window_count, (age + 1) * window_count), mode="wrap"
            )
            parts.append({name: array[indices] for name, array in windows.items()})
        self._pools = pools
        return _to_batch(concatenate_features(parts))

    def iter_val_batches(self) -> Iterator[Batch]:
        windows = self._val_windows
        for start in range(0, len(windows["order"]), self.batch_size):
            indices = windows["order"][start : start + self.batch_size]
            yield _to_batch({name: array[indices] for name, array in windows.items()})

    def iter_epoch(self) -> Iterator[Batch]:
        for start in range(0, len(self.train), _MAX_BLOCK_BYTES):
            block = self.train[start : start + _MAX_BLOCK_BYTES]
            yield Batch(torch.from_numpy(block.astype(np.int64))[None])

    def sample_windows(
        self,
        corpus: Corpus,
        length: int,
        requested_count: int,
        generator: np.random.Generator,
        augment: bool,
    ) -> Features:
        """Sample windows from one random block of `corpus`.

        Args:
            corpus: At least `length` bytes.
            length: The number of bytes per window.
            requested_count: The approximate maximum number of windows. At least one is returned.
            generator: The source of random numbers.
            augment: Whether to randomise the block size and apply the augmentations.

        Returns:
            The symbols and features by name, each of shape (window_count, length, ...).
        """
        min_size, max_size = (
            (_MIN_BLOCK_BYTES, _MAX_BLOCK_BYTES) if augment else (_MAX_BLOCK_BYTES,) * 2
        )
        size = int(math.exp(generator.uniform(math.log(min_size), math.log(max_size))))
        size = min(
            max(size, length), _MAX_BLOCK_TO_WINDOW_RATIO * requested_count * length, len(corpus)
        )
        block = sample_span(corpus, size, generator)
        if augment:
            block = np.resize(_augment_block(block, generator), size)
        used_lane_count = min(select_lane_count(size), size // length)
        slice_count = size // used_lane_count // length
        window_count = min(slice_count, -(-requested_count // used_lane_count))
        starts = np.sort(generator.choice(slice_count, window_count, replace=False)) * length
        drop_features = augment and generator.random() < _FEATURE_DROPOUT_PROBABILITY
        return self.recorder.record_windows(
            split_into_lanes(block, used_lane_count), starts.tolist(), length, drop_features
        )

    @functools.cached_property
    def _val_windows(self) -> Features:
        window_count = max(1, min(_VAL_SYMBOL_COUNT, len(self.val)) // self.length)
        return self._build_pool(
            self.val, window_count, np.random.default_rng(SPLIT_SEED), augment=False
        )

    def _build_pool(
        self, corpus: Corpus, window_count: int, generator: np.random.Generator, augment: bool
    ) -> Features:
        """Return windows and their random `order`. A small corpus yields fewer than requested."""
        length = min(self.length, len(corpus))
        parts, remaining_count = [], min(window_count, 4 * len(corpus) // length)
        while remaining_count > 0:
            parts.append(self.sample_windows(corpus, length, remaining_count, generator, augment))
            remaining_count -= len(parts[-1]["symbols"])
        windows = concatenate_features(parts)
        return windows | {"order": generator.permutation(len(windows["symbols"]))}


def sample_span(corpus: Corpus, size: int, generator: np.random.Generator) -> np.ndarray:
    """Return `size` bytes of `corpus`, or all of a smaller one, at an offset from `generator`.

    The span wraps around, so that all bytes are equally likely to be sampled.
    """
    start = int(generator.integers(len(corpus)))
    span = corpus[start : start + size]
    return np.concatenate([span, corpus[: min(size - len(span), start + 1)]])


def _augment_block(block: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    if generator.random() < _NEWLINE_SWAP_PROBABILITY:
        text = block.tobytes()
        newlines = (b"\r\n", b"\n") if b"\r\n" in text else (b"\n", b"\r\n")
        block = np.frombuffer(text.replace(*newlines), np.uint8)
    if generator.random() < _SUBSTITUTION_PROBABILITY:
        # The substitution ranges from a few letters, as in another language, to all byte values.
        values = np.arange(256) if generator.random() < 0.4 else np.unique(block)
        swapped = values[generator.random(len(values)) < generator.uniform(0.2, 1.0)]
        substitution = np.arange(256, dtype=np.uint8)
        substitution[swapped] = generator.permutation(swapped)
        block = substitution[block]
    return block


def _to_batch(windows: Features) -> Batch:
    tensors = {name: torch.from_numpy(array) for name, array in windows.items() if name != "order"}
    return Batch(tensors.pop("symbols"), features=tensors)
