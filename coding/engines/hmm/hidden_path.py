"""A hidden Markov model as a chain of layers for `BitsBack`, from the last step to the first.

The layer of step t pops z_t with p(z_t | z_t+1, x_≤t), and pushes z_t+1 and x_t given z_t. That is
the exact posterior, so the net cost is −log₂ p(x) whichever path the stack's bits choose.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from bitfold.coding.coders.base import to_frequencies
from bitfold.coding.coders.bits_back import BitsBack, Layer
from bitfold.coding.coders.digits import (
    compute_column_frequencies,
    compute_row_frequencies,
    get_grid_shape,
    validate_decoded_symbols,
)
from bitfold.coding.coders.stack import FrequencyCodec, Stack, StackCodec
from bitfold.coding.engines.hmm.filtering import ForwardFilter, ProbabilityTables


class PathFrequencies:
    """The tables as frequencies, with each emission as two digits."""

    def __init__(self, tables: ProbabilityTables, alphabet_size: int) -> None:
        state_count = len(tables.transition)
        grids = tables.emission.reshape(state_count, *get_grid_shape(alphabet_size))
        columns = np.arange(grids.shape[2], dtype=np.uint16)
        self.alphabet_size = alphabet_size
        self.initial = to_frequencies(tables.initial[None, :state_count])
        self.transition = to_frequencies(tables.transition[:, :state_count])
        self.transposed_transition = np.ascontiguousarray(
            tables.transition[:, :state_count].T
        )  # Not frequencies.
        self.columns = compute_column_frequencies(grids)
        tables_by_column = [
            compute_row_frequencies(grids, column.repeat(state_count))
            for column in columns[:alphabet_size]
        ]
        self.rows = np.stack(tables_by_column, axis=1) if grids.shape[1] > 1 else None


class HiddenPath(Sequence[Layer]):
    """The layers for `symbols` (steps, lanes), which a decoder fills in. A value is z_t+1."""

    def __init__(
        self, frequencies: PathFrequencies, filter: ForwardFilter, symbols: np.ndarray
    ) -> None:
        self.filter, self._frequencies, self._symbols = filter, frequencies, symbols
        self._beliefs = np.empty(
            (*symbols.shape, len(frequencies.transposed_transition)), np.float32
        )
        self._filtered_step_count = 0

    def __len__(self) -> int:
        return len(self._symbols)

    def __getitem__(self, index: Any) -> Any:
        step = range(len(self))[::-1][index]
        joint = partial(_JointCodec, self._frequencies, self._symbols[step], index == 0)
        return Layer(posterior=partial(self._build_posterior, step), likelihood=joint)

    def build_codec(self) -> BitsBack:
        """Return the codec of the symbols. Its value is None: the last state has no successor."""
        initial = self._frequencies.initial.repeat(self._symbols.shape[1], axis=0)
        return BitsBack(self, FrequencyCodec(initial) if len(self) else _DeterministicCodec(None))

    def filter_all_steps(self) -> None:
        """Filter every step in advance, which only an encoder can do."""
        self._filter_steps(len(self))

    def _filter_steps(self, step_count: int) -> None:
        for step in range(self._filtered_step_count, step_count):
            self.filter.advance(self._symbols[step])
            self._beliefs[step] = self.filter.beliefs[:, : self._beliefs.shape[2]]
            self._filtered_step_count = step + 1

    def _build_posterior(self, step: int, next_states: np.ndarray | None) -> FrequencyCodec:
        self._filter_steps(step + 1)
        weights = self._beliefs[step]
        if next_states is not None:
            weights = weights * self._frequencies.transposed_transition.take(next_states, axis=0)
        return FrequencyCodec(to_frequencies(weights))


@dataclass
class _JointCodec:
    """Codes z_t+1, and `symbols` in place, given z_t."""

    frequencies: PathFrequencies
    symbols: np.ndarray
    is_last: bool
    states: np.ndarray

    def push(self, stack: Stack, value: np.ndarray | None) -> None:
        row, column = np.divmod(self.symbols, self.frequencies.columns.shape[1])
        self._build_successor_codec().push(stack, value)
        self._build_row_codec(column).push(stack, row)
        self._build_column_codec().push(stack, column)

    def pop(self, stack: Stack) -> np.ndarray | None:
        size = self.frequencies.alphabet_size
        column = self._build_column_codec().pop(stack)
        validate_decoded_symbols(column, size)
        symbols = (
            self._build_row_codec(column).pop(stack) * self.frequencies.columns.shape[1] + column
        )
        validate_decoded_symbols(symbols, size)
        self.symbols[:] = symbols
        next_states: np.ndarray | None = self._build_successor_codec().pop(stack)
        return next_states

    def _build_column_codec(self) -> StackCodec:
        return FrequencyCodec(self.frequencies.columns.take(self.states, axis=0))

    def _build_row_codec(self, column: np.ndarray) -> StackCodec:
        rows = self.frequencies.rows
        return _DeterministicCodec(0) if rows is None else FrequencyCodec(rows[self.states, column])

    def _build_successor_codec(self) -> StackCodec:
        if self.is_last:
            return _DeterministicCodec(None)
        return FrequencyCodec(self.frequencies.transition.take(self.states, axis=0))


@dataclass
class _DeterministicCodec:
    """Codes a value that the encoder and the decoder both know, in zero bits."""

    value: int | None

    def push(self, stack: Stack, value: Any) -> None:
        pass

    def pop(self, stack: Stack) -> int | None:
        return self.value
