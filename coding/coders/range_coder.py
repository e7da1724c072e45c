"""A range coder that writes single bytes, since a 32-bit word is large relative to a short record.

A code is a fraction in base 256 with implicit trailing zeros. `low` and `range` are a 7-byte window
on it, which shifts when the range fits in 6 bytes. No code starts with the byte 255. The functions
update `state`, a `STATE_DTYPE` record, in place. `code` is a uint8 array.
"""

from typing import Any

import numpy as np

from bitfold.coding.coders.base import PRECISION_BITS
from bitfold.coding.kernels.jit import jit_inline

WINDOW_BYTES = 7
_WINDOW_LIMIT, _MIN_RANGE = 1 << 8 * WINDOW_BYTES, 1 << 8 * (WINDOW_BYTES - 1)
RESERVED_FIRST_BYTE = 255

# A decoder's `low` is the code minus the encoder's `low`. `position` is the next byte's offset.
STATE_DTYPE = np.dtype([("low", "i8"), ("range", "i8"), ("position", "i8")])
INITIAL_STATE = (0, RESERVED_FIRST_BYTE * _MIN_RANGE, 0)


@jit_inline
def _add_to_low(state: Any, code: np.ndarray, amount: int) -> None:
    state.low += amount
    if state.low >= _WINDOW_LIMIT:
        state.low -= _WINDOW_LIMIT
        position = state.position - 1
        while code[position] == 255:
            code[position] = 0
            position -= 1
        code[position] += 1


@jit_inline
def encode_interval(state: Any, code: np.ndarray, start: int, width: int) -> None:
    """Encode the interval [start, start + width) of [0, 2²⁴), writing at most 3 bytes to `code`."""
    unit = state.range >> PRECISION_BITS
    _add_to_low(state, code, unit * start)
    state.range = unit * width
    while state.range < _MIN_RANGE:
        code[state.position] = state.low // _MIN_RANGE
        state.position += 1
        state.low, state.range = state.low % _MIN_RANGE << 8, state.range << 8


@jit_inline
def flush_encoder(state: Any, code: np.ndarray) -> None:
    """End `code` with the shortest fraction in the range, writing at most one more byte."""
    unit = _WINDOW_LIMIT if -state.low % _WINDOW_LIMIT < state.range else _MIN_RANGE
    _add_to_low(state, code, -state.low % unit)
    if unit == _MIN_RANGE:
        code[state.position] = state.low // _MIN_RANGE
        state.position += 1


@jit_inline
def _read_byte(state: Any, code: np.ndarray) -> None:
    state.low = state.low << 8 | (code[state.position] if state.position < len(code) else 0)
    state.position += 1


@jit_inline
def peek_quantile(state: Any, code: np.ndarray) -> int:
    """Return a quantile in the next interval of `code`, below 2²⁴ unless `code` is invalid."""
    while state.position < WINDOW_BYTES:
        _read_byte(state, code)
    quantile: int = state.low // (state.range >> PRECISION_BITS)
    return quantile


@jit_inline
def consume_interval(state: Any, code: np.ndarray, start: int, width: int) -> None:
    """Consume the interval [start, start + width), which must contain `peek_quantile`'s result."""
    unit = state.range >> PRECISION_BITS
    state.low -= unit * start
    state.range = unit * width
    while state.range < _MIN_RANGE:
        _read_byte(state, code)
        state.range <<= 8
