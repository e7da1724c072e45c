"""`RangeEncoder` and `RangeDecoder`: a first-in, first-out coder of tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from bitfold.coding.coders import range_coder
from bitfold.coding.coders.base import PRECISION_BITS, TOTAL_FREQUENCY
from bitfold.coding.kernels.jit import kernel
from bitfold.coding.tensors.arguments import coding_context, read_blob, read_shape, read_symbols
from bitfold.coding.tensors.conversion import convert_distribution
from bitfold.coding.tensors.cpu_digits import (
    CPU,
    LevelArrays,
    decode_digit,
    find_intervals,
    get_arrays,
    get_unfinished_indices,
)
from bitfold.coding.tensors.levels import Level, collect_intervals, decode_levels
from bitfold.errors import DamagedFileError

_MAX_DIGIT_BYTES = PRECISION_BITS // 8 + 1


class RangeEncoder:
    """Appends tensors to one serial stream, which a `RangeDecoder` reads in the same order.

    It suits autoregressive models, whose distributions depend on the symbols before them. There is
    no checksum. The stream is on the host, and takes tensors of any device.
    """

    def __init__(self) -> None:
        self._state = np.array([range_coder.INITIAL_STATE], range_coder.STATE_DTYPE)
        self._code = np.empty(1, np.uint8)

    def encode(self, symbols: Tensor, distribution: Any) -> None:
        """Append `symbols`. The arguments are those of `bitfold.encode_symbols`.

        Raises:
            InputError: An argument is invalid. The stream is unchanged.
        """
        with coding_context():
            model = convert_distribution(distribution)
            levels = collect_intervals(model, read_symbols(symbols, model), find_intervals, CPU)
            for starts, widths in levels:
                size, extra_size = self._state["position"][0], _MAX_DIGIT_BYTES * len(starts) + 1
                if size + extra_size > len(self._code):
                    extension = np.empty(size + extra_size, np.uint8)
                    self._code = np.concatenate([self._code[:size], extension])
                _encode_intervals(self._state, self._code, starts.numpy(), widths.numpy())

    def to_bytes(self) -> bytes:
        """Return the stream so far. Encoding can continue afterwards."""
        code = self._code[: self._state["position"][0] + 1].copy()
        return code[: _finish_code(self._state.copy(), code)].tobytes()


class RangeDecoder:
    """Reads what a `RangeEncoder` wrote, with one `decode` for each `encode`.

    Args:
        blob: The result of `RangeEncoder.to_bytes`.

    Raises:
        InputError: `blob` is not bytes.
    """

    def __init__(self, blob: bytes) -> None:
        self._state = np.array([range_coder.INITIAL_STATE], range_coder.STATE_DTYPE)
        self._code = np.frombuffer(read_blob(blob), np.uint8)

    def decode(self, distribution: Any, *, shape: Sequence[int] | None = None) -> Tensor:
        """Read the next tensor.

        Args:
            distribution: The encoder's, with the same parameter bits.
            shape: The shape to broadcast `distribution` to. By default, its batch shape.

        Returns:
            int64 symbols, on the device of `distribution`.

        Raises:
            InputError: An argument is invalid. Nothing is read.
            DamagedFileError: The stream has ended, or no encoder could have written it. Most other
                damage, and a wrong distribution, give wrong symbols.
        """
        with coding_context():
            model = convert_distribution(distribution)
            symbols = decode_levels(model, read_shape(shape, model), self._decode_level, CPU)
            return symbols.to(model.device)

    def _decode_level(self, level: Level) -> Tensor:
        arrays = get_arrays(level)
        is_valid = _decode_digits(self._state, self._code, arrays)
        if not is_valid or self._state["position"][0] > len(self._code) + range_coder.WINDOW_BYTES:
            raise DamagedFileError(
                f"blob, of {len(self._code):,} bytes, does not decode under distribution: it is "
                "truncated or damaged, or the calls differ from the encoder's"
            )
        return get_unfinished_indices(arrays)


@kernel
def _encode_intervals(
    state: np.ndarray, code: np.ndarray, starts: np.ndarray, widths: np.ndarray
) -> None:
    for index in range(len(starts)):
        range_coder.encode_interval(state[0], code, starts[index], widths[index])


@kernel
def _finish_code(state: np.ndarray, code: np.ndarray) -> int:
    range_coder.flush_encoder(state[0], code)
    size: int = state[0].position
    return size


@kernel
def _decode_digits(state: np.ndarray, code: np.ndarray, arrays: LevelArrays) -> bool:
    for index in range(len(arrays[3])):
        quantile = range_coder.peek_quantile(state[0], code)
        if quantile >= TOTAL_FREQUENCY:
            return False
        start, width = decode_digit(arrays, index, quantile)
        range_coder.consume_interval(state[0], code, start, width)
    return True
