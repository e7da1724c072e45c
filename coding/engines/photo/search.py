"""Codes a sample as one to three choices among 16 partitions, which is faster than one among 256.

The first round has the 14 bins around the mixture's mean and the two tails. A tail is then split
evenly, at most twice. Each bin's mass is scaled by the ratio of its observed to its expected count,
which suppresses the unused levels of a contrast-stretched or posterized image.
"""

from typing import NamedTuple

import numpy as np

from bitfold.coding.coders.base import TOTAL_FREQUENCY
from bitfold.coding.engines.photo.heads import compute_mixture_cdf, compute_mixture_mean
from bitfold.coding.engines.photo.reconstruction import (
    ReconstructionBuffer,
    get_bin_index,
    get_bin_range,
    store_sample,
)
from bitfold.coding.kernels.jit import allocate_aligned_zeros, f32, jit_helper, jit_inline
from bitfold.coding.kernels.simd import Float32x16, iota, load, store
from bitfold.models.photo import layout

PARTITION_COUNT = 16
# With this scale, rounding errors cannot make the weights sum to over TOTAL - PARTITION_COUNT.
_FREQUENCY_SCALE = TOTAL_FREQUENCY - PARTITION_COUNT - 16
_COUNT_PRIOR = 16.0
_COUNT_TABLE_SIZE = (
    16 + 256 + 16
)  # Padded, since a vector of partitions may extend past either end.

# Offsets into a lane's state. `_EDGES` has PARTITION_COUNT + 1 bin indices, and `_CDF` has the
# cumulative probability at each of them.
_EDGES, _CDF, _MASSES = 15, 47, 64
_FIRST_BIN, _STRIDE, _END_BIN, _ORIGIN, _BIN_COUNT, _STATE_SIZE = 0, 1, 2, 3, 4, 80


class SearchState(NamedTuple):
    """The state of the search. Row i of `weights` and `choices` belongs to lane `pending[i]`."""

    lanes: np.ndarray  # (lanes, _STATE_SIZE)
    pending: np.ndarray  # int32 (lanes,)
    weights: np.ndarray  # (lanes, PARTITION_COUNT): frequencies - 1.
    choices: np.ndarray  # int32 (lanes,)
    observed_counts: np.ndarray  # (3, _COUNT_TABLE_SIZE)
    expected_counts: np.ndarray


def create_search_state(lane_count: int) -> SearchState:
    """Create the search state for `lane_count` lanes, with all counts at their prior."""
    return SearchState(
        allocate_aligned_zeros((lane_count, _STATE_SIZE), f32),
        np.zeros(lane_count, np.int32),
        allocate_aligned_zeros((lane_count, PARTITION_COUNT), f32),
        np.zeros(lane_count, np.int32),
        np.full((layout.CHANNELS, _COUNT_TABLE_SIZE), _COUNT_PRIOR, f32),
        np.full((layout.CHANNELS, _COUNT_TABLE_SIZE), _COUNT_PRIOR, f32),
    )


@jit_helper
def start_search(
    search: SearchState,
    buffer: ReconstructionBuffer,
    mixtures: np.ndarray,
    channel: int,
    lane_count: int,
) -> None:
    """Mark `lane_count` lanes as pending, with all bins of `channel` as candidates.

    The first round of each lane is centered on the mean of its row of `mixtures`.
    """
    state = search.lanes
    for lane in range(lane_count):
        origin, bin_count = get_bin_range(buffer, lane, channel)
        center = int(min(max(compute_mixture_mean(mixtures, lane), f32(0)), f32(255)) + f32(0.5))
        state[lane, _FIRST_BIN], state[lane, _STRIDE] = get_bin_index(buffer, origin, center) - 8, 1
        state[lane, _ORIGIN], state[lane, _BIN_COUNT], state[lane, _END_BIN] = (
            origin,
            bin_count,
            bin_count,
        )
        state[lane, _EDGES] = state[lane, _CDF] = 0
        search.pending[lane] = lane


@jit_helper
def compute_bin_weights(
    search: SearchState, mixtures: np.ndarray, max_error: int, channel: int, pending_count: int
) -> None:
    """Compute `search.weights` from `mixtures` for the first `pending_count` pending lanes.

    `max_error` determines the bin width, and `channel` selects the count table.
    """
    state, bin_width = search.lanes, f32(2 * max_error + 1)
    for row in range(pending_count):
        lane = search.pending[row]
        edges = (
            (iota() + 1.0) * state[lane, _STRIDE] + state[lane, _FIRST_BIN] + (iota() == 15) * 256.0
        )
        edges = edges.clamp(state[lane, _EDGES], state[lane, _END_BIN])
        values = (edges - 0.5) * bin_width + state[lane, _ORIGIN]
        values += ((edges == state[lane, _BIN_COUNT]) - (edges == 0.0)) * 1e9  # Unbounded tails.
        store(state, lane * _STATE_SIZE + _EDGES + 1, edges)
        store(state, lane * _STATE_SIZE + _CDF + 1, compute_mixture_cdf(mixtures, lane, values))
    for row in range(pending_count):
        lane = search.pending[row]
        offset, count_offset = lane * _STATE_SIZE, _get_count_offset(state, lane, channel)
        widths = load(state, offset + _EDGES + 1) - load(state, offset + _EDGES)
        masses = (load(state, offset + _CDF + 1) - load(state, offset + _CDF)).clamp(0.0, 1.0)
        masses = masses * (widths > 0.0) + widths * (f32(layout.PROBABILITY_FLOOR) * bin_width)
        single_bin_mask = _get_single_bin_mask(state, lane)
        store(state, offset + _MASSES, masses * single_bin_mask / masses.sum())
        ratios = load(search.observed_counts, count_offset) / load(
            search.expected_counts, count_offset
        )
        masses *= ratios * single_bin_mask + (1.0 - single_bin_mask)
        weights = (masses * (f32(_FREQUENCY_SCALE) / masses.sum())).floor()
        remainder = f32(TOTAL_FREQUENCY - PARTITION_COUNT) - weights.sum()
        store(search.weights, row * PARTITION_COUNT, weights + (iota() == 15) * remainder)


@jit_inline
def _get_count_offset(state: np.ndarray, lane: int, channel: int) -> int:
    return channel * _COUNT_TABLE_SIZE + 16 + int(state[lane, _FIRST_BIN])


@jit_inline
def _get_single_bin_mask(state: np.ndarray, lane: int) -> Float32x16:
    """Return a vector whose entry i is 1 if partition i is exactly bin `first_bin + i`, else 0."""
    bin_indices = iota() + state[lane, _FIRST_BIN]
    return (load(state, lane * _STATE_SIZE + _EDGES) == bin_indices) * (
        load(state, lane * _STATE_SIZE + _EDGES + 1) == bin_indices + 1.0
    )


@jit_inline
def select_partition(
    search: SearchState, buffer: ReconstructionBuffer, row: int, value: np.int64
) -> tuple[int, int]:
    """Select the partition that contains `value` for pending lane `row`. Only the encoder calls
    this.

    Returns:
        The start and the width of the partition's coding interval.
    """
    lane = search.pending[row]
    target_bin = get_bin_index(buffer, int(search.lanes[lane, _ORIGIN]), value)
    below_mask = load(search.lanes, lane * _STATE_SIZE + _EDGES + 1) < f32(target_bin) + f32(0.5)
    search.choices[row] = choice = int(below_mask.sum())
    start = (load(search.weights, row * PARTITION_COUNT) * below_mask).sum()
    return int(start) + choice, int(search.weights[row, choice]) + 1


@jit_helper
def narrow_intervals(
    search: SearchState, buffer: ReconstructionBuffer, channel: int, pending_count: int
) -> int:
    """Narrow the first `pending_count` pending lanes to the partitions in `search.choices`.

    A lane with one remaining bin stores its sample of `channel` in `buffer`.

    Returns:
        The number of lanes that are still pending.
    """
    state, remaining_count = search.lanes, 0
    for row in range(pending_count):
        lane, choice = search.pending[row], search.choices[row]
        count_offset = _get_count_offset(state, lane, channel)
        observed = (iota() == choice) * _get_single_bin_mask(state, lane)
        store(
            search.observed_counts,
            count_offset,
            load(search.observed_counts, count_offset) + observed,
        )
        expected = load(state, lane * _STATE_SIZE + _MASSES)
        store(
            search.expected_counts,
            count_offset,
            load(search.expected_counts, count_offset) + expected,
        )
        low, high = int(state[lane, _EDGES + choice]), int(state[lane, _EDGES + choice + 1])
        if high - low <= 1:  # Only a malformed payload selects an empty partition.
            value = int(state[lane, _ORIGIN]) + low * (2 * buffer.max_error + 1)
            store_sample(buffer, lane, channel, value)
            continue
        state[lane, _CDF] = state[lane, _CDF + choice]
        state[lane, _EDGES], state[lane, _END_BIN] = low, high
        state[lane, _FIRST_BIN], state[lane, _STRIDE] = (
            low,
            (high - low + PARTITION_COUNT - 1) // PARTITION_COUNT,
        )
        search.pending[remaining_count] = lane
        remaining_count += 1
    return remaining_count
