"""Windows of bytes or of integer symbols, for autoregressive models."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from bitfold.common.validation import validate_integer
from bitfold.errors import InputError
from bitfold.file_io.content import MAX_ALPHABET_SIZE, Domain, validate_alphabet
from bitfold.file_io.datasets.arrays import contains_only_arrays, read_arrays
from bitfold.file_io.datasets.corpus import Corpus
from bitfold.models.autoregressive import AutoregressiveModel
from bitfold.models.autoregressive_config import CONTEXT
from bitfold.models.base import Batch, Model
from bitfold.training.data.alignment import AlignedCorpus
from bitfold.training.data.base import TrainingData, create_batch_generator, validate_size

_VAL_SYMBOL_COUNT = 1 << 16
_EPOCH_CHUNK_SIZE = 1 << 22
_MIN_BATCH_SIZE, _DEFAULT_BATCH_SIZE = 4, 32
_STEPS_PER_EPOCH = 64


class WindowData(TrainingData):
    """Batches of int64 (batch_size, length), each row a window at a random offset.

    In an `AlignedCorpus`, the offset is the start of an item or a row.

    Args:
        train: The training corpus.
        val: The validation corpus, or None to hold out part of `train`.
        batch_size: The number of windows per batch, or None for 4 to 32, by the size of `train`.
        length: The number of symbols per window.
        alphabet_size: The number of symbol values, which is passed to the model.
        domain: The input domain, which is passed to the model.
    """

    def __init__(
        self,
        train: Corpus,
        val: Corpus | None,
        batch_size: int | None,
        length: int,
        alphabet_size: int,
        domain: Domain,
    ) -> None:
        self.train, self.val = train.split_validation() if val is None else (train, val)
        self.length = validate_size("data.length", length)
        if batch_size is None:  # Runs are limited in epochs, so each epoch needs enough steps.
            window_count = len(self.train) // (length * _STEPS_PER_EPOCH)
            batch_size = min(max(window_count, _MIN_BATCH_SIZE), _DEFAULT_BATCH_SIZE)
        self.batch_size = validate_size("data.batch_size", batch_size)
        self.alphabet_size, self.domain = alphabet_size, domain
        self.train_symbol_count = len(self.train)

    def get_model_arguments(self) -> dict[str, Any]:
        return {"alphabet_size": self.alphabet_size, "domain": self.domain}

    def get_train_batch(self, seed: int, index: int) -> Batch:
        length = min(self.length, len(self.train))
        max_start = len(self.train) - length
        # Every offset in an item rounds down to its start, in the last item as in the others.
        alignment = self.train.max_alignment if isinstance(self.train, AlignedCorpus) else 1
        starts = create_batch_generator(seed, index).integers(
            max_start + alignment, size=self.batch_size
        )
        return _extract_windows(
            self.train, _align_offsets(self.train, starts.clip(max=max_start)), length
        )

    def iter_val_batches(self) -> Iterator[Batch]:
        length = min(self.length, len(self.val))
        window_count = max(1, min(len(self.val), _VAL_SYMBOL_COUNT) // length)
        starts = np.linspace(0, len(self.val) - length, window_count).astype(np.int64)
        starts = _align_offsets(self.val, starts)
        for index in range(0, window_count, self.batch_size):
            yield _extract_windows(self.val, starts[index : index + self.batch_size], length)

    def iter_epoch(self) -> Iterator[Batch]:
        for start in range(0, len(self.train), _EPOCH_CHUNK_SIZE):
            yield _extract_windows(self.train, [start], _EPOCH_CHUNK_SIZE)


class ByteData(WindowData):
    """`WindowData` over the bytes of `train` and `val`, each a file, directory or glob."""

    def __init__(self, train: str, val: str | None, batch_size: int | None, length: int) -> None:
        val_corpus = None if val is None else Corpus.from_path(val)
        super().__init__(Corpus.from_path(train), val_corpus, batch_size, length, 256, "bytes")


class SequenceData(WindowData):
    """`WindowData` over integer arrays in `.npy`, `.npz` or IDX files, in raster order.

    `train` and `val` are each a file, directory or glob. If `alphabet_size` is None, it is the
    maximum value plus 1, or 256 for 8-bit images. Windows are aligned to items or rows, as an
    autoregressive model's lanes are.
    """

    def __init__(
        self,
        train: str,
        val: str | None,
        batch_size: int | None,
        length: int,
        alphabet_size: int | None,
    ) -> None:
        max_alphabet_size = validate_integer(
            "data.alphabet_size", alphabet_size or MAX_ALPHABET_SIZE, 1, MAX_ALPHABET_SIZE
        )
        splits = [
            _read_arrays(pattern, max_alphabet_size)
            for pattern in (train, val)
            if pattern is not None
        ]
        min_alphabet_size = max(
            256 if array.dtype == np.uint8 and array.ndim > 2 else int(array.max()) + 1
            for arrays in splits
            for array in arrays
        )
        self._splits = splits
        self._requested_length = validate_size("data.length", length)
        corpora = self._create_corpora(length)
        super().__init__(
            *corpora, batch_size, length, alphabet_size or min_alphabet_size, "sequence"
        )
        self._batch_symbol_count = self.batch_size * length
        self._max_batch_symbol_count = (batch_size or _DEFAULT_BATCH_SIZE) * length

    def attach_model(self, model: Model) -> None:
        """Align the windows for `model`, and keep the number of symbols in a batch near constant.

        Only an autoregressive model's lanes are aligned, so other models train on every offset.
        """
        length, context = self._requested_length, 1
        if isinstance(model, AutoregressiveModel):
            context = validate_integer(
                f"{type(model).__name__}.context", model.context, 1, sys.maxsize
            )
        # A model that sets its context may have parameters for each position, which all need data.
        max_item_size = length if context == CONTEXT else self._max_batch_symbol_count
        self.train, self.val = self._create_corpora(min(context, max_item_size))
        self.train_symbol_count = len(self.train)
        if isinstance(self.train, AlignedCorpus) and (alignment := self.train.max_alignment) > 1:
            # If a lane holds several items, a window must include a transition between two.
            length = min(max(length, 2 * alignment), context - context % alignment)
        self.length, self.batch_size = length, max(1, round(self._batch_symbol_count / length))

    def _create_corpora(self, max_item_size: int) -> tuple[Corpus, Corpus]:
        train, *val = (AlignedCorpus.from_arrays(arrays, max_item_size) for arrays in self._splits)
        return (train, val[0]) if val else train.split_validation()


def bytes_or_arrays(
    train: str, val: str | None, batch_size: int | None, length: int, alphabet_size: int | None
) -> WindowData:
    """Return `SequenceData` if `alphabet_size` is set or `train` has only arrays, else `ByteData`.

    The arguments are passed to the selected class.
    """
    if alphabet_size or contains_only_arrays(train):
        return SequenceData(train, val, batch_size, length, alphabet_size)
    return ByteData(train, val, batch_size, length)


def _read_arrays(pattern: str, alphabet_size: int) -> list[np.ndarray]:
    arrays = []
    for label, array in read_arrays(pattern).items():
        try:
            validate_alphabet(array, alphabet_size)
        except InputError as error:
            raise InputError(f"{label}: {error}") from error
        if array.size:
            arrays.append(array)
    if not arrays:
        raise InputError(f"{pattern}: the data is empty")
    return arrays


def _align_offsets(corpus: Corpus, offsets: np.ndarray) -> np.ndarray:
    return corpus.align_offsets(offsets) if isinstance(corpus, AlignedCorpus) else offsets


def _extract_windows(corpus: Corpus, starts: Iterable[int], length: int) -> Batch:
    rows = [corpus[start : start + length] for start in starts]
    return Batch(torch.from_numpy(np.stack(rows).astype(np.int64)))
