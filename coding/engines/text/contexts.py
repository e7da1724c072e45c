"""Computes the context keys of a lane from its preceding bytes.

Hashes rely on wraparound, which numba guarantees only for unsigned integers, so every constant is
cast with `U64`.
"""

from typing import Any

import numpy as np

from bitfold.coding.engines.text.state import HISTORY_PADDING, NEWLINE
from bitfold.coding.kernels.jit import jit_inline
from bitfold.models.text.config import COLUMNS, MARGINS

U64: Any = np.uint64
I64: Any = np.int64  # Without this cast, numba promotes mixed signed and unsigned to float.
_GOLDEN_RATIO, _MIX_MULTIPLIER = U64(0x9E3779B97F4A7C15), U64(0xD6E8FEB86659FD93)
_ROLLING_MULTIPLIER = U64(
    0x2545F4914F6CDD10
)  # 16 times an odd number, so its 16th power is 0 modulo 2⁶⁴.
_CR, _SPACE, _DIGIT_ZERO = 13, 32, 48


@jit_inline
def mix_hash(key: Any, salt: Any) -> Any:
    """Return a 64-bit hash in which every bit depends on all bits of `key` and `salt`."""
    mixed = (U64(key) + U64(salt) * _MIX_MULTIPLIER + U64(1)) * _GOLDEN_RATIO
    mixed = (mixed ^ mixed >> U64(32)) * _MIX_MULTIPLIER
    return mixed ^ mixed >> U64(32)


@jit_inline
def _get_last_bytes(history: Any, byte_count: int) -> Any:
    return history & ((U64(1) << U64(8 * byte_count)) - U64(1))


@jit_inline
def update_history(lane: Any, lane_bytes: np.ndarray, byte: int) -> None:
    """Append `byte` to `lane` and to its row `lane_bytes`. CR LF produces the same keys as LF."""
    history, words = lane.history, lane.words
    lane_bytes[HISTORY_PADDING + lane.length] = byte
    lane.length += 1
    if byte == NEWLINE and _get_last_bytes(history[0], 1) == _CR:
        history[0] ^= U64(NEWLINE ^ _CR)
        lane.pattern_hash -= U64(_CR - NEWLINE)
    else:
        history[2] = history[2] << U64(8) | history[1] >> U64(56)
        history[1] = history[1] << U64(8) | history[0] >> U64(56)
        history[0] = history[0] << U64(8) | U64(byte)

        is_letter, is_digit = (
            (U64((byte | 32) - 97) < U64(26)) | (byte >= 128),
            U64(byte - _DIGIT_ZERO) < U64(10),
        )
        is_word_end = (not is_letter) & (lane.separator_count == 0)
        words[2] = words[1] if is_word_end else words[2]
        words[1] = words[0] if is_word_end else words[1]
        words[0] = (
            (words[0] + U64(byte | 32 * (byte < 128))) * _GOLDEN_RATIO if is_letter else U64(0)
        )
        lane.separator_count = 0 if is_letter else lane.separator_count + 1

        # A number continues through letters, to cover hexadecimal.
        lane.digit_count = (
            lane.digit_count + 1 if is_digit | (is_letter & (lane.digit_count > 0)) else 0
        )
        if lane.digit_count <= 1:
            lane.pattern_hash = lane.pattern_hash * _ROLLING_MULTIPLIER + U64(
                _DIGIT_ZERO if is_digit else byte
            )
    lane.column += 1
    if byte == NEWLINE:
        lane.previous_line_length, lane.column = lane.column, 0


@jit_inline
def derive_keys(lane: Any, lane_bytes: np.ndarray) -> None:
    """Set the keys of `lane` in `CONTEXTS` order, and its table-independent context features.

    `lane_bytes` is the lane's row of `Tables.lane_bytes`.
    """
    keys, words, recent_bytes = lane.keys, lane.words, lane.history[0]
    column, previous_line_length = I64(lane.column), I64(lane.previous_line_length)
    for order in range(7):
        keys[order] = _get_last_bytes(recent_bytes, order)
    keys[7] = recent_bytes
    recent_hash = mix_hash(recent_bytes, 0)
    keys[8] = recent_hash + _get_last_bytes(lane.history[1], 4)
    keys[9] = recent_hash + lane.history[1]
    keys[10] = mix_hash(keys[9], 0) + lane.history[2]

    separators = _get_last_bytes(recent_bytes, min(I64(lane.separator_count), 4))
    # A newline hashes as a space, so that line wrapping does not change the word keys.
    word = words[0] + (U64(_SPACE) if separators == NEWLINE else separators)
    keys[11] = word
    keys[12] = word + words[1] * _MIX_MULTIPLIER
    keys[13] = word + (words[1] + words[2] * _MIX_MULTIPLIER) * _MIX_MULTIPLIER
    keys[14] = word + words[2] * _MIX_MULTIPLIER
    keys[15] = lane.pattern_hash + U64(lane.digit_count) * _GOLDEN_RATIO
    byte_above = (
        lane_bytes[HISTORY_PADDING + lane.length - previous_line_length]
        if column < previous_line_length
        else 0
    )
    keys[16] = U64(min(column, 255) << 16 | byte_above << 8) | keys[1]
    keys[17] = keys[4] >> U64(8)

    lane.context_features[0] = keys[1]
    lane.context_features[1] = 256 + min(column, COLUMNS - 1)
    lane.context_features[2] = (
        256 + COLUMNS + min(max(column - previous_line_length + MARGINS // 2, 0), MARGINS - 1)
    )
