"""The kernel that the encoder and decoder share. One round predicts one nibble in every lane.

A round has one task per group of lanes, then tasks for the tables that no group reads in it:

    Round  Group tasks                               Table tasks
    HIGH   update the mixer, step the LSTM, predict  low-nibble counts
    LOW    update the mixer, predict                 high-nibble counts, matches

A decoder needs only the group tasks' results, so workers update the tables while the coder runs.
"""

from typing import NamedTuple

import numpy as np

from bitfold.coding.engines.text.contexts import I64
from bitfold.coding.engines.text.lstm import LSTMState, Network, run_low_head, run_network
from bitfold.coding.engines.text.mixer import (
    Mixer,
    compute_nibble_frequencies,
    mix_experts,
    update_mixer,
)
from bitfold.coding.engines.text.state import GROUP_SIZE, HIGH, LOW, Tables
from bitfold.coding.engines.text.statistics import (
    advance_matches,
    append_bytes,
    count_nibbles,
    gather_expert_logits,
    insert_matches,
    prefetch_contexts,
    prefetch_slots,
)
from bitfold.coding.kernels.jit import jit_helper, jit_inline, kernel
from bitfold.coding.kernels.simd import iota, load, store
from bitfold.coding.kernels.spin_pool import (
    SHUTDOWN,
    claim_task,
    complete_task,
    start_round,
    wait_for_round,
    wait_for_tasks,
)
from bitfold.models.text.config import NIBBLE

# The stages of a round, as bit flags. Without NETWORK, the caller either supplies the network's
# outputs or needs only the experts' logits.
UPDATE_MIXER, UPDATE_HISTORY, LOOKUP, NETWORK, MIX, UPDATE_TABLES = (1 << bit for bit in range(6))
ALL_STAGES = (1 << 6) - 1
_NIBBLE_COLUMN, _STAGES_COLUMN = (
    1,
    2,
)  # Columns of the task table's row 0, which describes the round.


class KernelState(NamedTuple):
    """All data that the kernel reads or writes."""

    lane_count: int
    network: Network
    lstm_state: LSTMState
    tables: Tables
    mixer: Mixer
    sums: np.ndarray  # int32 (threads, GROUP, ·)
    task_table: np.ndarray
    known_bytes: np.ndarray  # uint8 (steps, lanes) in an encoder, (0, lanes) in a decoder.
    intervals: np.ndarray  # int32 (2, rounds, lanes): a ring buffer of interval starts and widths.
    decoder_weights: np.ndarray  # float32 (lanes, 16): frequencies - 1.


@jit_helper
def run_stages(
    state: KernelState, thread_index: int, start_lane: int, stop_lane: int, half: int, stages: int
) -> None:
    """Run the stages of one nibble for lanes that belong to the same group.

    Args:
        state: The kernel's data, updated in place.
        thread_index: Selects the accumulators.
        start_lane: The first lane.
        stop_lane: One past the last lane.
        half: `HIGH` or `LOW`, the nibble of the byte.
        stages: A bit mask of the stages to run.
    """
    tables, outputs = state.tables, state.lstm_state.outputs
    if stages & UPDATE_HISTORY and half == HIGH:
        append_bytes(tables, start_lane, stop_lane)
    if stages & LOOKUP:
        if half == HIGH:
            prefetch_contexts(tables, start_lane, stop_lane, state.network.ngram_embedding)
        prefetch_slots(tables, start_lane, stop_lane, half)
    if stages & UPDATE_MIXER:  # Runs here to hide the latency of the slot prefetch.
        update_mixer(state.mixer, tables, outputs, start_lane, stop_lane, 1 - half)
    if stages & NETWORK and half == LOW:
        high_nibbles = tables.nibbles[HIGH]
        run_low_head(
            state.network.head,
            state.lstm_state,
            high_nibbles,
            state.sums[thread_index],
            start_lane,
            stop_lane,
        )
    if stages & LOOKUP:
        if half == HIGH:
            advance_matches(tables, start_lane, stop_lane)
        gather_expert_logits(tables, start_lane, stop_lane, half)
    if stages & NETWORK and half == HIGH:
        run_network(
            state.network,
            state.lstm_state,
            tables.lanes,
            state.sums[thread_index],
            start_lane,
            stop_lane,
        )
    if stages & MIX:
        mix_experts(state.mixer, tables, outputs, start_lane, stop_lane, half)


@jit_inline
def _emit_intervals(
    state: KernelState, start_lane: int, stop_lane: int, nibble_index: int, is_mixed: int
) -> None:
    """Store a decoder's frequencies, or read an encoder's nibbles and store their intervals."""
    half, ring_index = nibble_index & 1, nibble_index % state.intervals.shape[1]
    for index in range(start_lane, stop_lane):
        frequencies = compute_nibble_frequencies(load(state.tables.lanes[index].probabilities, 0))
        if not len(state.known_bytes):
            store(state.decoder_weights, index * NIBBLE, frequencies - 1.0)
            continue
        value = state.known_bytes[nibble_index >> 1, index] >> 4 * (1 - half) & 15
        state.tables.nibbles[half, index] = value
        if is_mixed:
            state.intervals[0, ring_index, index] = (frequencies * (iota() < value)).sum()
            state.intervals[1, ring_index, index] = (frequencies * (iota() == value)).sum()


@jit_inline
def _run_task(state: KernelState, thread_index: int, task: int, group_count: int) -> None:
    nibble_index, stages = state.task_table[0, _NIBBLE_COLUMN], state.task_table[0, _STAGES_COLUMN]
    half, table_index, count_table_count = (
        nibble_index & 1,
        task - group_count,
        state.tables.counts.shape[1],
    )
    if nibble_index == 0:
        stages &= ~(UPDATE_MIXER | UPDATE_TABLES)
    if task < group_count:
        start_lane, stop_lane = task * GROUP_SIZE, min((task + 1) * GROUP_SIZE, state.lane_count)
        run_stages(state, thread_index, start_lane, stop_lane, half, stages)
        _emit_intervals(state, start_lane, stop_lane, nibble_index, stages & MIX)
    elif stages & UPDATE_TABLES and table_index < count_table_count:
        count_nibbles(state.tables, state.lane_count, 1 - half, table_index)
    elif stages & UPDATE_TABLES and half == LOW:
        for match_index in range(len(state.tables.matches)):
            insert_matches(state.tables, state.lane_count, match_index)


@jit_helper
def _run_unclaimed_tasks(
    state: KernelState, thread_index: int, round_index: int, task_count: int
) -> None:
    """Run the unclaimed tasks below `task_count`, starting at this thread's usual groups."""
    group_count = len(state.mixer.weights)
    first_group = thread_index * group_count // len(state.sums)
    for offset in range(task_count):
        task = (first_group + offset) % group_count if offset < group_count else offset
        if claim_task(state.task_table, round_index, task):
            _run_task(state, thread_index, task, group_count)
            complete_task(state.task_table, round_index, task)


@kernel
def run_rounds(state: KernelState, thread_index: int, start: int, stop: int, stages: int) -> None:
    """Run `stages` on `state` for the nibble indices in `range(start, stop)`.

    The thread with `thread_index` 0 coordinates. It returns when the last round's group tasks are
    complete, and completes that round's table tasks in its next call. Other threads ignore `start`,
    `stop` and `stages`, and run tasks until shutdown.
    """
    task_table, group_count = state.task_table, len(state.mixer.weights)
    task_count, round_index = len(task_table) - 1, I64(0)
    while thread_index:
        round_index = wait_for_round(task_table, round_index)
        if round_index == SHUTDOWN:
            return
        _run_unclaimed_tasks(state, thread_index, round_index, task_count)
    for nibble_index in range(start, stop):
        _run_unclaimed_tasks(state, thread_index, task_table[0, 0], task_count)
        wait_for_tasks(task_table, task_count)
        task_table[0, _NIBBLE_COLUMN], task_table[0, _STAGES_COLUMN] = nibble_index, stages
        start_round(task_table)
        _run_unclaimed_tasks(state, thread_index, task_table[0, 0], group_count)
    wait_for_tasks(task_table, group_count)
