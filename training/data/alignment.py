"""A corpus of arrays that records the offsets of their items and rows."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from bitfold.file_io.datasets.corpus import Corpus
from bitfold.models.alignment import get_alignment


class AlignedCorpus(Corpus):
    """Flat arrays, each with an alignment in symbols, at whose multiples a window may start."""

    def __init__(self, parts: Iterable[tuple[np.ndarray, int]]) -> None:
        """Concatenate `parts`, which are pairs of a flat array and its alignment."""
        self._aligned_parts = [(array, alignment) for array, alignment in parts if len(array)]
        super().__init__(array for array, _ in self._aligned_parts)
        self._offsets = np.cumsum([0, *map(len, self.parts)])
        self._alignments = np.array([alignment for _, alignment in self._aligned_parts], np.int64)
        self.max_alignment = int(self._alignments.max(initial=1))

    @classmethod
    def from_arrays(cls, arrays: Sequence[np.ndarray], max_length: int) -> "AlignedCorpus":
        """Align each array to its largest subarray of at most `max_length` symbols."""
        return cls((array.reshape(-1), get_alignment(array.shape, max_length)) for array in arrays)

    def align_offsets(self, offsets: np.ndarray) -> np.ndarray:
        """Round each of `offsets`, in [0, len(self)], down to the start of an item or row."""
        indices = np.searchsorted(self._offsets[:-1], offsets, side="right") - 1
        aligned: np.ndarray = (
            offsets - (offsets - self._offsets[indices]) % self._alignments[indices]
        )
        return aligned

    def split_validation(self) -> tuple[Corpus, Corpus]:
        """Split as the base class does, with each boundary rounded down by `align_offsets`.

        Raises:
            InputError: The corpus has fewer than two symbols.
        """
        offsets: Any = range(len(self))  # Slices of a range are ranges, which give the boundaries.
        train, val = (self._select_spans(split) for split in Corpus([offsets]).split_validation())
        # One item cannot be split.
        return (train, val) if len(train) else super().split_validation()

    def _select_spans(self, offsets: Corpus) -> "AlignedCorpus":
        parts = []
        for span in (part[:] for part in offsets.parts):
            start, stop = self.align_offsets(np.array([span[0], span[-1] + 1]))
            for offset, (array, alignment) in zip(self._offsets, self._aligned_parts, strict=False):
                parts.append((array[max(0, start - offset) : max(0, stop - offset)], alignment))
        return AlignedCorpus(parts)
