"""Adaptive statistics of a block: nibble counts by context, and matches with earlier text.

Lanes only read the shared tables. Their updates are deferred to a later round, in which one task
per table applies them in lane order, so the results do not depend on the thread count.

Loops over a group's lanes come in pairs: the first prefetches the memory that the second reads. The
functions update `tables` in place for the lanes in `range(start_lane, stop_lane)`, and `half`
selects the `HIGH` or `LOW` nibble.
"""

import numpy as np

from bitfold.coding.engines.text.contexts import I64, U64, derive_keys, mix_hash, update_history
from bitfold.coding.engines.text.state import HIGH, HISTORY_PADDING, LOW, POSITION_BITS, Tables
from bitfold.coding.kernels.jit import jit_helper
from bitfold.coding.kernels.simd import iota, load, prefetch, prefetch_for_write, store
from bitfold.coding.kernels.simd_math import one_hot
from bitfold.models.text.config import (
    COLUMNS,
    COUNT_STATES,
    EVIDENCE_UNIT,
    MARGINS,
    MATCH_STATES,
    MAX_EXPERTS,
    NIBBLE,
)

_FIRST_TABLE_FEATURE = 256 + COLUMNS + MARGINS
_POSITION_MASK = U64((1 << POSITION_BITS) - 1)
_LOW_WORD_MASK = U64(0xFFFFFFFF)
_NO_PREDICTION = NIBBLE
_MATCH_LOGIT = 2 / EVIDENCE_UNIT

# Counts are stored in the log domain, so reading one needs no logarithm. The table maps a log count
# to the log count after an increment, in units of 1/256, and dithering rounds that without bias. No
# entry is near a rounding tie, so every math library computes the same table.
_LOG_COUNT_SCALE, _MAX_LOG_COUNT, _DITHER_INCREMENT = 24, 224, 159
_INCREMENTED_LOG_COUNTS = np.rint(
    256 * _LOG_COUNT_SCALE * np.log2(2 ** (np.arange(256) / _LOG_COUNT_SCALE) + 2.5)
).astype(np.int32)


def _build_level_table(*thresholds: int) -> np.ndarray:
    """Return a table of the number of `thresholds` that are at most each value from 0 to 255."""
    return np.searchsorted(thresholds, np.arange(256), side="right").astype(np.uint8)


_TOTAL_LEVELS = _build_level_table(2, 3, 4, 6, 10, 20, 60)
_RUN_LEVELS = _build_level_table(1, 2, 3, 4, 6, 8, 10, 12, 16, 24, 32, 64, 128, 255)
_AGREEMENT_LEVELS = _build_level_table(6, 11, 14)
# A count state is 4 · level of the total + (3 if only one value occurred, else min(run - 1, 2)).
# The coarse state is 0: unseen, 1: several values, 2: one value up to twice, 3: one value more
# often.
_COARSE_STATES = np.array([0, 1, 1, 2, 1, 1, 1, 2] + [1, 1, 1, 3] * 6, np.uint8)


@jit_helper
def append_bytes(tables: Tables, start_lane: int, stop_lane: int) -> None:
    """Append the byte that each lane last coded to its history."""
    for index in range(start_lane, stop_lane):
        byte = tables.nibbles[HIGH, index] << 4 | tables.nibbles[LOW, index]
        update_history(tables.lanes[index], tables.lane_bytes[index], byte)


@jit_helper
def prefetch_contexts(
    tables: Tables, start_lane: int, stop_lane: int, ngram_embedding: np.ndarray
) -> None:
    """Compute the next byte's contexts, and prefetch their `ngram_embedding` rows and match
    entries.
    """
    for index in range(start_lane, stop_lane):
        lane = tables.lanes[index]
        derive_keys(lane, tables.lane_bytes[index])
        for n, key in enumerate(tables.ngram_keys):
            row = (mix_hash(lane.keys[key], key) >> U64(32)) * U64(tables.hashed_row_count) >> U64(
                32
            )
            lane.ngrams[n] = row
            prefetch(ngram_embedding, row * U64(ngram_embedding.shape[1]))
        for match_index in range(len(tables.matches)):
            table = tables.matches[match_index]
            hashed = mix_hash(lane.keys[table.key], 0)
            table_offset = (
                table.start + U64(index) * table.per_lane + (hashed >> U64(32) & table.mask)
            )
            position = U64(index * tables.lane_bytes.shape[1] + HISTORY_PADDING + lane.length)
            # Inserted one step late, so that it never points at a byte that is being written.
            tables.insertions[match_index, index] = lane.pending_entries[match_index]
            lane.pending_entries[match_index] = (
                table_offset << U64(32) | hashed & _LOW_WORD_MASK & ~_POSITION_MASK | position
            )
            prefetch(tables.entries, table_offset)


@jit_helper
def advance_matches(tables: Tables, start_lane: int, stop_lane: int) -> None:
    """Advance each match pointer by one byte, even after a misprediction.

    A match that is shorter than its table's order is replaced if the context has a table entry.
    """
    lane_bytes = tables.lane_bytes
    for index in range(start_lane, stop_lane):
        lane = tables.lanes[index]
        for match_index in range(len(tables.matches)):
            expected, pointer = lane.pending_entries[match_index], U64(lane.pointers[match_index])
            entry = U64(tables.entries[expected >> U64(32)])
            is_hit = (entry != 0) & ((entry ^ expected) & _LOW_WORD_MASK <= _POSITION_MASK)
            is_miss = (
                lane.predicted_bytes[match_index]
                != tables.nibbles[HIGH, index] << 4 | tables.nibbles[LOW, index]
            )
            run_length = (
                U64(0)
                if is_miss | (pointer == 0)
                else U64(lane.match_lengths[match_index]) + U64(1)
            )
            should_jump = is_hit & (run_length < tables.matches[match_index].order)
            pointer = entry & _POSITION_MASK if should_jump else pointer + U64(pointer != 0)
            lane.pointers[match_index], lane.match_lengths[match_index] = (
                pointer,
                tables.matches[match_index].order if should_jump else run_length,
            )
            prefetch(lane_bytes, pointer)
    for index in range(start_lane, stop_lane):
        lane = tables.lanes[index]
        recent_bytes = load(lane_bytes, index * lane_bytes.shape[1] + lane.length)
        for match_index in range(len(tables.matches)):
            pointer = max(I64(lane.pointers[match_index]), HISTORY_PADDING)
            equal_mask = load(lane_bytes, pointer - HISTORY_PADDING) == recent_bytes
            run_length = HISTORY_PADDING - int(((1.0 - equal_mask) * (iota() + 1.0)).max())
            run_length = (
                run_length
                if run_length < HISTORY_PADDING
                else min(max(I64(lane.match_lengths[match_index]), HISTORY_PADDING), 255)
            )
            state = (
                4 + 4 * _RUN_LEVELS[U64(run_length)] + _AGREEMENT_LEVELS[U64(int(equal_mask.sum()))]
            )
            is_active = lane.pointers[match_index] != 0
            lane.match_lengths[match_index], lane.match_states[match_index] = (
                run_length,
                state * is_active,
            )
            lane.predicted_bytes[match_index] = lane_bytes.flat[U64(pointer)] if is_active else 0
            feature_offset = _FIRST_TABLE_FEATURE + match_index * (256 + MATCH_STATES)
            lane.context_features[3 + 2 * match_index] = (
                feature_offset + lane.predicted_bytes[match_index]
            )
            lane.context_features[4 + 2 * match_index] = (
                feature_offset + 256 + lane.match_states[match_index]
            )


@jit_helper
def prefetch_slots(tables: Tables, start_lane: int, stop_lane: int, half: int) -> None:
    """Compute the indices of the count slots for nibble `half`, and prefetch the slots."""
    for index in range(start_lane, stop_lane):
        keys = tables.lanes[index].keys
        salt = 0 if half == HIGH else 1 + tables.nibbles[HIGH, index]
        for table_index in range(tables.counts.shape[1]):
            table = tables.counts[half, table_index]
            hashed = mix_hash(keys[table.key], salt)
            table_offset = table.start + (hashed >> U64(32) & table.mask)
            tables.slot_lookups[half, table_index, index] = (
                table_offset << U64(32) | hashed & _LOW_WORD_MASK | U64(1)
            )
            prefetch(tables.slots, table_offset)


@jit_helper
def gather_expert_logits(tables: Tables, start_lane: int, stop_lane: int, half: int) -> None:
    """Set each expert's logits, predicted nibble and weight set for nibble `half`."""
    match_count, count_table_count = len(tables.matches), tables.counts.shape[1]
    first_count_feature = _FIRST_TABLE_FEATURE + match_count * (256 + MATCH_STATES)
    for index in range(start_lane, stop_lane):
        lane = tables.lanes[index]
        sets, predicted = lane.weight_sets[half], lane.predicted_nibbles[half]
        logit_offset = (half * MAX_EXPERTS + 1) * NIBBLE
        previous, long_match_count = _NO_PREDICTION, 0
        for match_index in range(match_count):
            byte, state = (
                I64(lane.predicted_bytes[match_index]),
                I64(lane.match_states[match_index]),
            )
            is_consistent = (state != 0) & (
                (half == HIGH) | (byte >> 4 == tables.nibbles[HIGH, index])
            )
            predicted_nibble = (
                (byte >> 4 if half == HIGH else byte & 15) if is_consistent else _NO_PREDICTION
            )
            store(
                lane.expert_logits,
                logit_offset + match_index * NIBBLE,
                one_hot(predicted_nibble) * _MATCH_LOGIT,
            )
            sets[1 + match_index], predicted[1 + match_index] = (
                2 * state + (predicted_nibble == previous),
                predicted_nibble,
            )
            previous = predicted_nibble
            long_match_count += is_consistent & (lane.match_lengths[match_index] >= 12)

        coarse_state = network_set = min(long_match_count, 3)
        for table_index in range(count_table_count - 1, -1, -1):
            lookup = tables.slot_lookups[half, table_index, index]
            slot = tables.slots[lookup >> U64(32)]
            is_hit = slot.checksum == lookup & _LOW_WORD_MASK
            state, expert = slot.state * is_hit, 1 + match_count + table_index
            store(
                lane.expert_logits,
                logit_offset + (match_count + table_index) * NIBBLE,
                load(slot.log_counts, 0) * is_hit,
            )
            sets[expert], predicted[expert] = (
                4 * state + coarse_state,
                I64(slot.last_nibble) if is_hit else _NO_PREDICTION,
            )
            coarse_state = _COARSE_STATES[U64(state)]
            network_set += 4 * state * (table_index == count_table_count - 1)
            if half == HIGH:
                lane.context_features[3 + 2 * match_count + table_index] = (
                    first_count_feature + table_index * COUNT_STATES + state
                )
        sets[0], predicted[0] = network_set, _NO_PREDICTION


@jit_helper
def count_nibbles(tables: Tables, lane_count: int, half: int, table_index: int) -> None:
    """Count nibble `half` of `lane_count` lanes in count table `table_index`.

    On a hash collision, the new context evicts the old one.
    """
    lookups = tables.slot_lookups[half, table_index]
    for index in range(lane_count):
        prefetch_for_write(tables.slots, lookups[index] >> U64(32))
    for index in range(lane_count):
        slot, checksum = tables.slots[lookups[index] >> U64(32)], lookups[index] & _LOW_WORD_MASK
        nibble, is_hit = tables.nibbles[half, index], slot.checksum == checksum
        log_counts, log_count = (
            load(slot.log_counts, 0) * is_hit,
            slot.log_counts[U64(nibble)] * is_hit,
        )
        if log_count >= _MAX_LOG_COUNT:  # Halve all counts to favor recent nibbles.
            log_counts, log_count = (
                (log_counts - _LOG_COUNT_SCALE).clamp(0, _MAX_LOG_COUNT),
                log_count - _LOG_COUNT_SCALE,
            )
        slot.dither = dither = (slot.dither + _DITHER_INCREMENT) & 255
        store(slot.log_counts, 0, log_counts)
        slot.log_counts[U64(nibble)] = (_INCREMENTED_LOG_COUNTS[U64(log_count)] + dither) >> 8
        total = min(slot.total * is_hit + 1, 255)
        run_length = min(slot.run_length * (is_hit & (slot.last_nibble == nibble)) + 1, 255)
        slot.checksum, slot.total, slot.run_length, slot.last_nibble = (
            checksum,
            total,
            run_length,
            nibble,
        )
        slot.state = 4 * _TOTAL_LEVELS[U64(total)] + (
            3 if run_length == total else min(run_length - 1, 2)
        )


@jit_helper
def insert_matches(tables: Tables, lane_count: int, match_index: int) -> None:
    """Apply the deferred insertions of `lane_count` lanes to match table `match_index`."""
    for insertion in tables.insertions[match_index, :lane_count]:
        tables.entries[insertion >> U64(32)] = insertion & _LOW_WORD_MASK
