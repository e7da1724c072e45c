"""A batch of lanes, which either backend steps together."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bitfold.errors import ModelError


@dataclass(frozen=True)
class LaneBatch:
    """Consecutive lanes of a block.

    Attributes:
        symbols: (lanes, steps), padded with zeros. An encoder reads it, and a decoder fills it in.
        last_length: The symbols in the last lane. Every other lane is full.
    """

    symbols: np.ndarray
    last_length: int

    @property
    def lane_count(self) -> int:
        """The number of lanes."""
        return len(self.symbols)

    @property
    def step_count(self) -> int:
        """The length of a full lane."""
        return int(self.symbols.shape[1])

    def slice_lanes(self, start: int, stop: int) -> Self:
        """Return a view of the lanes from `start` up to `stop`."""
        last_length = self.last_length if stop >= self.lane_count else self.step_count
        return type(self)(self.symbols[start:stop], last_length)

    def sample_lanes(self, count: int) -> tuple[list[int], Self]:
        """Return up to `count` evenly spaced lanes, the last among them, and their indices."""
        spaced = np.linspace(self.lane_count - 1, 0, min(count, self.lane_count))
        indices: list[int] = spaced[::-1].round().astype(int).tolist()
        return indices, type(self)(self.symbols[indices], self.last_length)


def create_logits_error(network_name: str) -> ModelError:
    """Return the error for logits that define no distribution."""
    return ModelError(f"{network_name}: its logits hold NaN or infinity")
