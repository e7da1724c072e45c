"""Splits a block into lanes that are coded as a batch, with one coding loop for every coder.

More lanes are faster, but each costs a few bits because it starts with no context. The encoder
chooses the lane count, and the payload records it.
"""

from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np

from bitfold.coding.coders.base import Coder, to_frequencies
from bitfold.coding.coders.digits import code_digits, get_grid_shape
from bitfold.coding.kernels.jit import allocate_aligned_zeros

# A decoder accepts a lane count that needs at most this many times the steps of its own choice.
MAX_STEP_RATIO = 16

# A callback that takes a step's index and its weights (n, alphabet).
type Observer = Callable[[int, np.ndarray], None]


class Predictor(Protocol):
    """A model with a state per lane. Each call applies to the first n lanes."""

    def predict_weights(self, weights: np.ndarray) -> None:
        """Fill float32 `weights` (n, rows, columns) in proportion to next-symbol probabilities."""

    def advance(self, symbols: np.ndarray) -> None:
        """Update the states with `symbols` (n,), which are in the alphabet."""


class Lanes:
    """A block of symbols, split into consecutive lanes with the longer lanes first.

    Args:
        symbol_count: The length of the block.
        lane_count: The number of lanes, at least 1.
        alphabet_size: The number of distinct symbols.
        alignment: A divisor of `symbol_count`. Each lane's length is a multiple of it.
    """

    def __init__(
        self, symbol_count: int, lane_count: int, alphabet_size: int, alignment: int = 1
    ) -> None:
        self.symbol_count, self.lane_count, self.alphabet_size = (
            symbol_count,
            lane_count,
            alphabet_size,
        )
        self.lengths = partition_length(symbol_count, lane_count, alignment)
        dtype = np.promote_types(np.min_scalar_type(alphabet_size - 1), np.uint16)
        self.symbols = np.zeros((self.lengths[0], lane_count), dtype)  # (steps, lanes)

    @classmethod
    def from_block(
        cls, block: np.ndarray, lane_count: int, alphabet_size: int, alignment: int = 1
    ) -> "Lanes":
        """Return the lanes that hold the flat `block`. Other arguments are the constructor's."""
        lanes = cls(len(block), lane_count, alphabet_size, alignment)
        parts = np.split(block, np.cumsum(lanes.lengths[:-1], dtype=np.int64))
        for lane_view, part in zip(lanes.split_lanes(lanes.symbols), parts, strict=True):
            lane_view[:] = part
        return lanes

    def split_lanes(self, table: np.ndarray) -> list[np.ndarray]:
        """Return a view of each lane in `table`, which has the shape of `symbols`."""
        return [table[:length, lane] for lane, length in enumerate(self.lengths)]

    def join_lanes(self, table: np.ndarray) -> np.ndarray:
        """Return `table`, which has the shape of `symbols`, flattened in the order of the block."""
        return np.concatenate(self.split_lanes(table))

    def code_symbols(
        self,
        predictor: Predictor,
        coder: Coder,
        *,
        as_single_symbol: bool = False,
        first_step: int = 0,
        observer: Observer | None = None,
    ) -> None:
        """Encode `self.symbols`, or decode into it.

        Args:
            predictor: Supplies the weights of each step.
            coder: An encoder or a decoder.
            as_single_symbol: Whether to code each symbol in one step instead of as two digits.
            first_step: The index of the first step to code.
            observer: Called after each step is coded, before `predictor` advances.

        Raises:
            DamagedFileError: If a decoder detects that its payload is invalid.
        """
        if self.alphabet_size == 1:
            return
        grids = allocate_aligned_zeros(
            (self.lane_count, *get_grid_shape(self.alphabet_size)), np.float32
        )
        weights = grids.reshape(self.lane_count, -1)[:, : self.alphabet_size]
        for step, symbols in enumerate(self._iterate_steps(first_step), first_step):
            if len(symbols) < self.lane_count:  # The shorter lanes have ended.
                grids, weights = grids[: len(symbols)], weights[: len(symbols)]
            predictor.predict_weights(grids)
            if as_single_symbol:
                coder.code(to_frequencies(weights), symbols)
            else:
                code_digits(coder, grids, symbols, self.alphabet_size)
            if observer is not None:
                observer(step, weights)
            predictor.advance(symbols)

    def _iterate_steps(self, first_step: int) -> Iterator[np.ndarray]:
        min_length, long_lane_count = self.lengths[-1], self.lengths.count(self.lengths[0])
        yield from self.symbols[first_step:min_length]
        yield from self.symbols[max(first_step, min_length) :, :long_lane_count]


def partition_length(length: int, partition_count: int, alignment: int = 1) -> list[int]:
    """Split `length` into `partition_count` multiples of `alignment`, as equal as possible.

    Args:
        length: A multiple of `alignment`.
        partition_count: The number of parts, at least 1.
        alignment: The divisor of every part.

    Returns:
        The lengths of the parts, the longer first.
    """
    quotient, remainder = divmod(length // alignment, partition_count)
    return [alignment * (quotient + (index < remainder)) for index in range(partition_count)]
