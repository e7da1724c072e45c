"""Splits a block into groups of items, and records the groups on the stack.

All latents of a group are popped before its items are pushed, so the bits on the stack bound a
group's size. While there are too few, a group uses the two-part code, which pops nothing.
"""

from dataclasses import dataclass

import numpy as np

from bitfold.coding.coders.base import to_frequencies
from bitfold.coding.coders.lanes import MAX_STEP_RATIO
from bitfold.coding.coders.stack import FrequencyCodec, Stack
from bitfold.coding.engines.latent.codecs import LatentGrid
from bitfold.errors import DamagedFileError

# The grids are part of the format. Rounding a latent of posterior scale σ costs about
# step² / (24 σ²) nats.
FINE_GRID = LatentGrid(1 / 64)
COARSE_GRIDS = tuple(
    LatentGrid(step / 32) for step in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256, 512)
)
BITS_PER_LATENT = 9  # The mean bits of a pop from the fine grid, at σ = 2.

_MAX_GROUP_SIZE = 1 << 12
_GROWTH_FACTOR = 8


@dataclass(frozen=True)
class Group:
    """Items that are coded together."""

    start: int
    stop: int
    two_part: bool

    @property
    def rows(self) -> slice:
        """The items' rows in the block."""
        return slice(self.start, self.stop)


@dataclass(frozen=True)
class Schedule:
    """The groups of a block of `item_count` items, each of at most `max_group_size`.

    The stack records their sizes, so the limit and the growth factor may change between releases.
    """

    item_count: int
    max_group_size: int

    def plan_next_group(self, start: int, max_bits_back_count: int | None) -> Group:
        """Return the group from item `start`.

        `max_bits_back_count` is how many items the stack has enough bits for, or None to use
        the two-part code.
        """
        max_size = min(
            self.max_group_size, self._get_max_size(start), max(1, start * _GROWTH_FACTOR)
        )
        if max_bits_back_count is None:
            return Group(start, start + max_size, two_part=True)
        size = min(
            max(max_bits_back_count, start // _GROWTH_FACTOR, 1), max_size
        )  # The floor keeps the groups few.
        return Group(start, start + size, two_part=size > max_bits_back_count)

    def push(self, stack: Stack, groups: list[Group], coarse_grids: list[LatentGrid]) -> None:
        """Push `groups` onto `stack`, with each layer's grid for the two-part groups."""
        for group in reversed(groups):
            choice = 2 * (group.stop - group.start - 1) + group.two_part
            _build_uniform_codec(2 * self._get_max_size(group.start)).push(
                stack, np.array([choice])
            )
        choices = np.array([COARSE_GRIDS.index(grid) for grid in coarse_grids])
        _build_uniform_codec(len(COARSE_GRIDS), len(coarse_grids)).push(stack, choices)

    def pop(self, stack: Stack, layer_count: int) -> tuple[list[Group], list[LatentGrid]]:
        """Pop the groups and the grids of `layer_count` layers from `stack`.

        Raises:
            DamagedFileError: Decoding them would take far more memory or time than the default.
        """
        coarse_grids = [
            COARSE_GRIDS[choice]
            for choice in _build_uniform_codec(len(COARSE_GRIDS), layer_count).pop(stack)
        ]
        groups: list[Group] = []
        while (start := groups[-1].stop if groups else 0) < self.item_count:
            choice, two_part = divmod(
                int(_build_uniform_codec(2 * self._get_max_size(start)).pop(stack)[0]), 2
            )
            groups.append(Group(start, start + choice + 1, bool(two_part)))
            if choice >= self.max_group_size:
                raise DamagedFileError(
                    f"it has a group of {choice + 1:,} items, and the model's symbols_at_once "
                    f"allows {self.max_group_size:,}"
                )
            if len(groups) > MAX_STEP_RATIO * (
                _GROWTH_FACTOR + self.item_count // min(self.max_group_size, _MAX_GROUP_SIZE)
            ):
                raise DamagedFileError("it has too many groups of items")
        return groups, coarse_grids

    def _get_max_size(self, start: int) -> int:
        """Return the largest size that the format allows for a group from item `start`."""
        return min(self.item_count - start, _MAX_GROUP_SIZE)


def _build_uniform_codec(choice_count: int, count: int = 1) -> FrequencyCodec:
    return FrequencyCodec(to_frequencies(np.ones((count, choice_count))))
