"""An ANS stack and its codecs, whose `push` and `pop` invert each other in either order.

Popping from an exhausted stack is not an error, and pushing still inverts it. Such a pop consumes
no bits, and returns the first symbols of the alphabet regardless of their probability.
"""

from typing import Any, Protocol

import numpy as np

from bitfold.coding.coders.stream_codes import (
    CATEGORICAL,
    create_ans_stack,
    from_words,
    to_coder_weights,
)
from bitfold.errors import DamagedFileError

type Stack = Any  # constriction's `AnsCoder`.


def open_stack(payload: bytes = b"") -> Stack:
    """Return the stack that `serialize_stack` wrote as `payload`. The default is an empty stack.

    Raises:
        DamagedFileError: If `payload` ends in a zero byte.
    """
    if payload and not payload[-1]:
        raise DamagedFileError("the coded data ends in a zero byte")
    return create_ans_stack(payload + bytes(-len(payload) % 4))


def serialize_stack(stack: Stack) -> bytes:
    """Return the words of `stack`, little-endian and bottom first, without trailing zero bytes."""
    return from_words(stack.get_compressed()).rstrip(b"\0")


def count_stack_bits(stack: Stack) -> int:
    """Return the size of `stack` in bits, accurate to one bit."""
    return int(stack.num_valid_bits())


class StackCodec(Protocol):
    """Encodes values onto a stack and decodes them from it, under one distribution."""

    def push(self, stack: Stack, value: Any) -> None:
        """Encode `value` onto `stack`, which grows by the information content of `value`."""

    def pop(self, stack: Stack) -> Any:
        """Decode the value last pushed onto `stack`, or a sample if its bits are random."""


class WeightCodec:
    """A `StackCodec` for n symbols under `weights` (n, K), from `stream_codes.to_coder_weights`."""

    def __init__(self, weights: np.ndarray) -> None:
        self._weights = weights

    def push(self, stack: Stack, value: np.ndarray) -> None:
        """Encode the n symbols of `value`, in any shape, onto `stack`."""
        if self._weights.shape[1] > 1:
            stack.encode_reverse(np.asarray(value, np.int32).ravel(), CATEGORICAL, self._weights)

    def pop(self, stack: Stack) -> np.ndarray:
        """Decode int32 symbols (n,) from `stack`."""
        if self._weights.shape[1] == 1:
            return np.zeros(len(self._weights), np.int32)
        symbols: np.ndarray = stack.decode(CATEGORICAL, self._weights)
        return symbols


class FrequencyCodec(WeightCodec):
    """A `StackCodec` for n symbols under `frequencies` (n, K), as `Coder.code` defines them."""

    def __init__(self, frequencies: np.ndarray) -> None:
        super().__init__(to_coder_weights(frequencies))
