"""The per-lane records and the shared tables of the coding loop for one block."""

from typing import NamedTuple

import numpy as np

from bitfold.coding.kernels.jit import allocate_aligned_zeros
from bitfold.models.text.config import (
    CONTEXTS,
    MAX_EXPERTS,
    MAX_MATCHES,
    MAX_NGRAMS,
    NIBBLE,
    TextConfig,
)

HIGH, LOW = 0, 1
NEWLINE = 10  # Every lane starts as if its previous byte were a newline.
GROUP_SIZE = 16  # Lanes that form one task and share mixing weights.
HISTORY_PADDING = 16  # Zeros before each lane's bytes, so that no lookback reads another lane.
POSITION_BITS = 26  # Low bits of a match table entry. The high bits are a context checksum.
LOCAL_BITS = 12  # log₂ of the entries per lane in a local match table.
MAX_CONTEXT_FEATURES = 3 + MAX_MATCHES + MAX_EXPERTS

_CONTEXT_INDICES = {name: index for index, name in enumerate(CONTEXTS)}
_DEFAULT_MATCH_ORDER = 32  # A match on a variable-length context is not replaced from this length.

# A lane's record is initially all zeros. Its size is a multiple of the cache line size.
LANE_DTYPE = np.dtype(
    [
        ("expert_logits", "u1", (2, MAX_EXPERTS, NIBBLE)),
        ("probabilities", "f4", (NIBBLE,)),  # Of the nibble being coded.
        ("weight_sets", "u1", (2, MAX_EXPERTS)),
        ("predicted_nibbles", "u1", (2, MAX_EXPERTS)),
        ("keys", "u8", (len(CONTEXTS),)),
        ("history", "u8", (3,)),  # The last 24 bytes, with the latest in the lowest bits.
        ("words", "u8", (3,)),  # Hashes of this word and the two before it.
        ("pattern_hash", "u8"),
        ("pending_entries", "u8", (MAX_MATCHES,)),  # Match entries of this position.
        ("ngrams", "u4", (MAX_NGRAMS,)),
        ("pointers", "u4", (MAX_MATCHES,)),  # Offset of each match's predicted byte, or 0.
        ("match_lengths", "u4", (MAX_MATCHES,)),
        ("length", "u4"),  # Bytes appended so far.
        ("column", "u4"),
        ("previous_line_length", "u4"),
        ("separator_count", "u4"),  # Bytes since the last letter.
        ("digit_count", "u4"),  # Length of the current number.
        ("context_features", "u2", (MAX_CONTEXT_FEATURES,)),
        ("predicted_bytes", "u1", (MAX_MATCHES,)),
        ("match_states", "u1", (MAX_MATCHES,)),
        ("padding", "u1", (22,)),
    ],
    align=True,
)

SLOT_DTYPE = np.dtype(
    [
        ("log_counts", "u1", (NIBBLE,)),  # 24 log₂(1 + 2.5 count)
        ("checksum", "u4"),
        ("total", "u2"),
        ("run_length", "u2"),  # Consecutive occurrences of `last_nibble`.
        ("last_nibble", "u2"),
        ("state", "u2"),
        ("dither", "u4"),
    ],
    align=True,
)

# The location of a context's table. A lane's partition starts at `start + lane * per_lane`.
TABLE_DTYPE = np.dtype([(name, "u8") for name in ("key", "start", "per_lane", "mask", "order")])


class Tables(NamedTuple):
    """The lanes' records, and the statistics of the bytes coded so far."""

    lanes: np.ndarray  # LANE_DTYPE, padded to a multiple of GROUP_SIZE.
    # uint8 (lanes, HISTORY_PADDING + steps). Match pointers lag by at least two steps.
    lane_bytes: np.ndarray
    ngram_keys: np.ndarray
    hashed_row_count: int
    counts: np.ndarray  # TABLE_DTYPE (2, count tables), one row per nibble of a byte.
    slots: np.ndarray  # SLOT_DTYPE
    matches: np.ndarray  # TABLE_DTYPE
    entries: np.ndarray  # uint32: checksum and position. Entry 0 is a sink for new lanes' writes.
    # Deferred updates for the table tasks, as index << 32 | checksum or entry.
    slot_lookups: np.ndarray  # uint64 (2, counts, lanes)
    insertions: np.ndarray  # uint64 (matches, lanes)
    nibbles: np.ndarray  # int32 (2, lanes): the most recently coded nibbles.


def create_tables(config: TextConfig, lane_count: int, step_count: int) -> Tables:
    """Create empty tables for `config`, sized for `lane_count` lanes of `step_count` bytes."""
    padded_lane_count, size_bits = (
        -(-lane_count // GROUP_SIZE) * GROUP_SIZE,
        (lane_count * step_count).bit_length(),
    )
    slot_bits = min(size_bits + 1, max(18, size_bits - 3))

    counts, slot_count = np.zeros((2, len(config.counts)), TABLE_DTYPE), 0
    for (half, index), _ in np.ndenumerate(counts):
        name = config.counts[index]
        size = 1 << min(slot_bits, CONTEXTS[name])
        counts[half, index] = (_CONTEXT_INDICES[name], slot_count, 0, size - 1, 0)
        slot_count += size

    matches, entry_count = np.zeros(config.match_count, TABLE_DTYPE), 1
    for index, name in enumerate([*config.matches, *config.local_matches]):
        is_local = index >= len(config.matches)
        size = 1 << (LOCAL_BITS if is_local else min(size_bits + 1, max(20, size_bits - 1)))
        order = int(name[5:]) if name.startswith("order") else _DEFAULT_MATCH_ORDER
        matches[index] = (_CONTEXT_INDICES[name], entry_count, size * is_local, size - 1, order)
        entry_count += size * (lane_count if is_local else 1)

    nibbles = allocate_aligned_zeros((2, padded_lane_count), np.int32)
    nibbles[LOW] = NEWLINE
    return Tables(
        allocate_aligned_zeros(padded_lane_count, LANE_DTYPE),
        np.zeros((lane_count, HISTORY_PADDING + step_count), np.uint8),
        np.array([_CONTEXT_INDICES[name] for name in config.ngrams], np.uint8),
        config.hashed_rows,
        counts,
        allocate_aligned_zeros(slot_count, SLOT_DTYPE),
        matches,
        np.zeros(entry_count, np.uint32),
        allocate_aligned_zeros((2, len(config.counts), padded_lane_count), np.uint64),
        allocate_aligned_zeros((config.match_count, padded_lane_count), np.uint64),
        nibbles,
    )
