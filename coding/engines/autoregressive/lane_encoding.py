"""Writes a serial coder's stream from the logits of whole lanes, in the order of stepping."""

from collections.abc import Callable

import numpy as np

from bitfold.coding.coders.digits import code_digits, get_grid_shape
from bitfold.coding.coders.lanes import Lanes
from bitfold.coding.coders.stream_codes import IntervalEncoder
from bitfold.coding.kernels.jit import allocate_aligned_zeros

_CHUNK_STEP_COUNT = 32  # The weights of this many steps stay in the cache.


class _Recorder(IntervalEncoder):
    def __init__(self) -> None:
        self.digits: list[tuple[np.ndarray, np.ndarray]] = []

    def code_intervals(self, starts: np.ndarray, widths: np.ndarray) -> None:
        self.digits.append((starts, widths))


def encode_by_lane(
    encoder: IntervalEncoder,
    lanes: Lanes,
    compute_logits: Callable[[int], np.ndarray | None],
    fill_weights: Callable[[np.ndarray, np.ndarray], None],
) -> bool:
    """Code what `lanes.code_symbols` would, and return True, or code nothing and return False.

    Args:
        encoder: The stream of all lanes.
        lanes: The symbols, from an alphabet of at least 2.
        compute_logits: Returns the logits (steps, alphabet) of the lane with this index, or None.
        fill_weights: From logits (n, alphabet), fills weights (n, rows, columns).
    """
    rows, columns = get_grid_shape(lanes.alphabet_size)
    grids = allocate_aligned_zeros((_CHUNK_STEP_COUNT, rows, columns), np.float32)
    intervals = np.empty((1 + (rows > 1), 2, *lanes.symbols.shape), np.int32)
    for lane, length in enumerate(lanes.lengths):
        if (logits := compute_logits(lane)) is None:
            return False
        for start in range(0, length, _CHUNK_STEP_COUNT):
            steps = slice(start, min(length, start + _CHUNK_STEP_COUNT))
            recorder, symbols = _Recorder(), lanes.symbols[steps, lane].copy()
            fill_weights(logits[steps], grids[: len(symbols)])
            code_digits(recorder, grids[: len(symbols)], symbols, lanes.alphabet_size)
            intervals[:, :, steps, lane] = recorder.digits
    for step in range(len(lanes.symbols)):
        active_count = sum(length > step for length in lanes.lengths)
        for starts, widths in intervals[:, :, step, :active_count]:
            encoder.code_intervals(starts, widths)
    return True
