"""The interface of beam search: next-symbol probabilities for alternative continuations."""

from typing import Protocol, runtime_checkable

import numpy as np


class Hypotheses(Protocol):
    """N sequences of equal length, scored with a model's float weights. Initially N is 1."""

    def log_probabilities(self) -> np.ndarray:
        """Return the natural logs of the next symbol's probabilities, (N, alphabet_size)."""

    def extend(self, parents: np.ndarray, symbols: np.ndarray) -> None:
        """Make hypothesis i the old hypothesis `parents[i]` followed by `symbols[i]`.

        Both are int64 of shape (new N,). A parent may appear many times, or not at all.
        """


@runtime_checkable
class Searchable(Protocol):
    """A model that supports beam search."""

    def hypotheses(self, context: bytes) -> Hypotheses:
        """Return one hypothesis conditioned on `context`, the first bytes of a file or none."""
