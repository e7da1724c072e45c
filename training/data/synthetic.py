"""Samples of a source whose entropy is known."""

from typing import Any

import numpy as np

from bitfold.common.validation import validate_integer
from bitfold.file_io.datasets.corpus import Corpus
from bitfold.file_io.datasets.synthetic import make_source
from bitfold.training.data.sequences import WindowData

MAX_SYMBOL_COUNT = 1 << 28
_VAL_SYMBOL_COUNT = 1 << 16


class SyntheticData(WindowData):
    """Independent training, validation and test samples of a synthetic source.

    Args:
        symbols: The length of the training sample and of the test sample.
        batch_size: The number of windows per batch.
        length: The number of symbols per window.
        seed: The seed of the source's tables and samples, which do not depend on the run's seed.
        **source: The keyword arguments of the source's factory function.
    """

    def __init__(
        self, symbols: int, batch_size: int, length: int, seed: int, **source: Any
    ) -> None:
        self.source, self._seed = make_source(seed=seed, **source), seed
        self._symbol_count = validate_integer("data.symbols", symbols, 1, MAX_SYMBOL_COUNT)
        train, val = (
            Corpus([self._sample_split(1, symbols)]),
            Corpus([self._sample_split(2, _VAL_SYMBOL_COUNT)]),
        )
        super().__init__(train, val, batch_size, length, self.source.alphabet_size, "sequence")

    def sample_test_split(self) -> np.ndarray:
        """Return the test sample for evaluation, an integer array of shape (symbols,)."""
        return self._sample_split(3, self._symbol_count)

    def _sample_split(self, split: int, length: int) -> np.ndarray:
        return self.source.sample(length, np.random.default_rng([self._seed, split]))
