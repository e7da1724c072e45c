"""`AnsStack`: a last-in, first-out coder of tensors, for bits-back coding."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from torch import Tensor

from bitfold.coding.coders.lane_streams import get_word_capacity
from bitfold.coding.tensors.arguments import coding_context, read_blob, read_shape, read_symbols
from bitfold.coding.tensors.conversion import convert_distribution
from bitfold.coding.tensors.cpu_digits import CPU, find_intervals
from bitfold.coding.tensors.cpu_lanes import allocate_stacks, pop_level, push_levels
from bitfold.coding.tensors.levels import collect_intervals, decode_levels


class AnsStack:
    """A stack of compressed symbols. `push` and `pop` undo each other exactly, in either order.

    Any bytes are a valid stack, and popping from random ones samples from the distribution. An
    empty stack pops the lowest symbol and stays empty. There is no checksum. It is one serial
    stream on the host, and takes and returns tensors of any device.
    """

    def __init__(self) -> None:
        self._stacks = allocate_stacks(1, get_word_capacity(0))

    @classmethod
    def from_bytes(cls, blob: bytes) -> Self:
        """Return the stack whose `to_bytes` is `blob`.

        Raises:
            InputError: `blob` is not bytes.
        """
        blob = read_blob(blob)
        number = int.from_bytes(blob, "little") + _count_shorter_strings(len(blob))
        word_count = max(2, -(-number.bit_length() // 32))
        words = np.frombuffer(number.to_bytes(4 * word_count, "little"), "<u4")
        stack = cls()
        stack._stacks = stacks = allocate_stacks(1, word_count)
        stacks.words[0] = words
        stacks.word_counts[0], stacks.low[0], stacks.high[0] = word_count - 2, words[-2], words[-1]
        return stack

    def to_bytes(self) -> bytes:
        """Return the content, which stays on the stack."""
        stacks = self._stacks
        data = stacks.words[0, : stacks.word_counts[0]].tobytes()
        number = int.from_bytes(data + self._get_state().to_bytes(8, "little"), "little")
        size = (number.bit_length() + 7) // 8
        size -= number < _count_shorter_strings(size)
        return (number - _count_shorter_strings(size)).to_bytes(size, "little")

    @property
    def bit_count(self) -> int:
        """The size of the content in bits. It takes constant time."""
        return 32 * int(self._stacks.word_counts[0]) + self._get_state().bit_length()

    def push(self, symbols: Tensor, distribution: Any) -> None:
        """Put `symbols` on top. The arguments are those of `bitfold.encode_symbols`.

        Raises:
            InputError: An argument is invalid. The stack is unchanged.
        """
        with coding_context():
            model = convert_distribution(distribution)
            levels = collect_intervals(model, read_symbols(symbols, model), find_intervals, CPU)
            self._reserve_words(get_word_capacity(sum(len(level.starts) for level in levels)))
            push_levels(self._stacks, levels)

    def pop(self, distribution: Any, *, shape: Sequence[int] | None = None) -> Tensor:
        """Take symbols off the top.

        Args:
            distribution: As for `bitfold.encode_symbols`.
            shape: The shape to broadcast `distribution` to. By default, its batch shape.

        Returns:
            int64 symbols, on the device of `distribution`.

        Raises:
            InputError: An argument is invalid. The stack is unchanged.
        """
        with coding_context():
            model = convert_distribution(distribution)
            pop = partial(pop_level, self._stacks)
            return decode_levels(model, read_shape(shape, model), pop, CPU).to(model.device)

    def _get_state(self) -> int:
        return int(self._stacks.high[0]) << 32 | int(self._stacks.low[0])

    def _reserve_words(self, extra_count: int) -> None:
        words, word_count = self._stacks.words, self._stacks.word_counts[0]
        if word_count + extra_count > words.shape[1]:
            self._stacks = self._stacks._replace(
                words=np.empty((1, 2 * word_count + extra_count), "<u4")
            )
            self._stacks.words[0, :word_count] = words[0, :word_count]


def _count_shorter_strings(size: int) -> int:
    """Numbering byte strings by length, then by value, makes trailing zero bytes significant."""
    return int.from_bytes(b"\x01" * size, "little")
