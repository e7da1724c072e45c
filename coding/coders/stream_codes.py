"""constriction's stream codes: the range coder (a queue) and ANS (a stack).

constriction assigns each of K symbols a frequency of 1, and distributes the remaining 2^24 - K in
proportion to the weights. The weights `f - 1` sum to exactly that, so it codes with exactly the
frequencies `f`. Every partial sum is an integer below 2^24, which float32 represents exactly.
"""

from typing import Any

import constriction
import numpy as np

from bitfold.coding.coders.base import PRECISION_BITS, TOTAL_FREQUENCY
from bitfold.coding.kernels.jit import kernel
from bitfold.errors import DamagedFileError

CATEGORICAL = constriction.stream.model.Categorical(perfect=False)


def to_coder_weights(frequencies: np.ndarray) -> np.ndarray:
    """Return the float32 weights with which `CATEGORICAL` uses exactly `frequencies` (n, K)."""
    weights: np.ndarray = np.subtract(frequencies, 1, dtype=np.float32, order="C")
    return weights


def compute_intervals(
    frequencies: np.ndarray, symbols: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the int32 starts and widths (n,) of the intervals of `symbols` (n,).

    Each row of `frequencies` (n, K) partitions [0, TOTAL_FREQUENCY).
    """
    starts, widths = np.empty((2, len(frequencies)), np.int32)
    _find_intervals(np.ascontiguousarray(frequencies), symbols.astype(np.int32), starts, widths)
    return starts, widths


@kernel
def _find_intervals(
    frequencies: np.ndarray, symbols: np.ndarray, starts: np.ndarray, widths: np.ndarray
) -> None:
    for row in range(len(frequencies)):
        start = width = 0
        for symbol in range(frequencies.shape[1]):
            frequency = np.int32(frequencies[row, symbol])
            start += frequency * (symbol < symbols[row])
            width += frequency * (symbol == symbols[row])
        starts[row], widths[row] = start, width


def build_three_bins(starts: np.ndarray, widths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return symbols (n,) and weights (n, 3) that code the intervals `starts` and `widths` (n,).

    The three bins are the range below the interval, the interval, and the range above. No bin may
    be empty, so an interval at either end becomes the outer bin, and the middle bin has width 1.
    """
    bins, weights = np.empty(len(starts), np.int32), np.empty((len(starts), 3), np.float32)
    _fill_bins(np.ascontiguousarray(starts), np.ascontiguousarray(widths), bins, weights)
    return bins, weights


@kernel
def _fill_bins(
    starts: np.ndarray, widths: np.ndarray, bins: np.ndarray, weights: np.ndarray
) -> None:
    for row in range(len(starts)):
        start, width = starts[row], widths[row]
        is_first, is_last = start == 0, start + width == TOTAL_FREQUENCY
        lower_width = width if is_first else start - is_last
        middle_width = 1 if is_first | is_last else width
        bins[row] = 1 + is_last - is_first
        weights[row, 0], weights[row, 1] = lower_width - 1, middle_width - 1
        weights[row, 2] = TOTAL_FREQUENCY - lower_width - middle_width - 1


def to_words(payload: bytes) -> np.ndarray:
    """Return `payload` as little-endian uint32 words.

    Raises:
        DamagedFileError: If the length of `payload` is not a multiple of 4.
    """
    if len(payload) % 4:
        raise DamagedFileError(
            f"the coded data has {len(payload):,} bytes; expected a multiple of 4"
        )
    return np.frombuffer(payload, "<u4").astype(np.uint32)


def from_words(words: np.ndarray) -> bytes:
    """Return the uint32 `words` as little-endian bytes."""
    return words.astype("<u4").tobytes()


class IntervalEncoder:
    """An encoder that needs only each symbol's interval, which a kernel can compute directly."""

    def code(self, frequencies: np.ndarray, symbols: np.ndarray) -> None:
        """See `Coder.code`."""
        if frequencies.shape[1] > 1:
            self.code_intervals(*compute_intervals(frequencies, symbols))

    def code_intervals(self, starts: np.ndarray, widths: np.ndarray) -> None:
        """Encode intervals of [0, TOTAL_FREQUENCY), from their int32 `starts` and `widths` (n,).

        No width may exceed TOTAL_FREQUENCY - 2.
        """
        raise NotImplementedError


class RangeEncoder(IntervalEncoder):
    """A range encoder. Symbols are decoded in the order in which they are encoded."""

    def __init__(self) -> None:
        self._coder = constriction.stream.queue.RangeEncoder()

    def code_intervals(self, starts: np.ndarray, widths: np.ndarray) -> None:
        """See `IntervalEncoder.code_intervals`."""
        bins, weights = build_three_bins(starts, widths)
        self._coder.encode(bins, CATEGORICAL, weights)

    def finish(self) -> bytes:
        """See `Encoder.finish`."""
        return from_words(self._coder.get_compressed())


class AnsEncoder(IntervalEncoder):
    """An ANS encoder. It buffers the intervals and pushes them in reverse, since ANS is a stack."""

    def __init__(self) -> None:
        self._intervals: list[tuple[np.ndarray, np.ndarray]] = []

    def code_intervals(self, starts: np.ndarray, widths: np.ndarray) -> None:
        """See `IntervalEncoder.code_intervals`."""
        self._intervals.append((starts.copy(), widths.copy()))

    def finish(self) -> bytes:
        """See `Encoder.finish`."""
        return from_words(self.build_stack().get_compressed())

    def build_stack(self) -> Any:
        """Return a constriction `AnsCoder` that holds all intervals that were coded."""
        stack = constriction.stream.stack.AnsCoder()
        for starts, widths in reversed(self._intervals):
            bins, weights = build_three_bins(starts, widths)
            stack.encode_reverse(bins, CATEGORICAL, weights)
        return stack


class BitCounter(IntervalEncoder):
    """An encoder that writes nothing, and accumulates the information content in `bits`."""

    def __init__(self) -> None:
        self.bits = 0.0

    def code_intervals(self, starts: np.ndarray, widths: np.ndarray) -> None:
        """See `IntervalEncoder.code_intervals`."""
        self.bits += float((PRECISION_BITS - np.log2(widths, dtype=np.float64)).sum())


class StreamDecoder:
    """A decoder that wraps `coder`, which is constriction's `RangeDecoder` or `AnsCoder`."""

    def __init__(self, coder: Any) -> None:
        self._coder = coder

    def code(self, frequencies: np.ndarray, symbols: np.ndarray) -> None:
        """See `Coder.code`."""
        symbols[:] = (
            self.decode_weights(to_coder_weights(frequencies)) if frequencies.shape[1] > 1 else 0
        )

    def decode_weights(self, weights: np.ndarray) -> np.ndarray:
        """Decode int32 symbols (n,) under `weights` (n, K), as `to_coder_weights` defines them.

        Raises:
            DamagedFileError: If the payload is invalid under `weights`.
        """
        try:
            symbols: np.ndarray = self._coder.decode(CATEGORICAL, weights)
        except AssertionError as error:  # The range decoder raises this for out-of-range words.
            raise DamagedFileError("the coded data does not fit the model") from error
        return symbols


def create_range_decoder(payload: bytes) -> StreamDecoder:
    """Return a decoder for the `payload` of a `RangeEncoder`. `to_words` validates its length."""
    return StreamDecoder(constriction.stream.queue.RangeDecoder(to_words(payload)))


def create_ans_decoder(payload: bytes) -> StreamDecoder:
    """Return a decoder for the `payload` of an `AnsEncoder`. `create_ans_stack` validates it."""
    return StreamDecoder(create_ans_stack(payload))


def create_ans_stack(payload: bytes) -> Any:
    """Return a constriction `AnsCoder` over the words of `payload`.

    Raises:
        DamagedFileError: If the length is not a multiple of 4, or the top word is zero.
    """
    words = to_words(payload)
    if len(words) and not words[-1]:
        raise DamagedFileError("the coded data is not an ANS stack: its top word is zero")
    return constriction.stream.stack.AnsCoder(words)
