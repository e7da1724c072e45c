"""Codes records in small batches, one record per lane. Lanes share no state.

A record's bytes are followed by a line feed. Every line feed is followed by a flag that is 1 if it
ends the record.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from bitfold.coding.coders import range_coder
from bitfold.coding.coders.base import TOTAL_FREQUENCY
from bitfold.coding.coders.range_coder import (
    WINDOW_BYTES,
    consume_interval,
    encode_interval,
    flush_encoder,
    peek_quantile,
)
from bitfold.coding.engines.text.coding_loop import TextCodingState, Weights
from bitfold.coding.engines.text.contexts import I64
from bitfold.coding.engines.text.mixer import compute_nibble_frequencies
from bitfold.coding.engines.text.nibble_kernel import (
    LOOKUP,
    MIX,
    NETWORK,
    UPDATE_HISTORY,
    KernelState,
    run_stages,
)
from bitfold.coding.engines.text.state import NEWLINE
from bitfold.coding.engines.text.statistics import insert_matches
from bitfold.coding.kernels.gemm_int8 import TILE_ROWS
from bitfold.coding.kernels.jit import get_entry_point, jit_inline, kernel
from bitfold.coding.kernels.simd import Float32x16, iota, load

CONTINUATION_FREQUENCY = (
    TOTAL_FREQUENCY >> 5
)  # Of the flag for a line feed that does not end the record.
_IDLE, _BUSY, _DONE, _FAILED = range(4)
_PADDING_BYTES = 16  # Exceeds the bytes that one step can write.

# Of `text_size` and `code_size`, one is the input's size and the other is the output's limit.
_JOB_DTYPE = np.dtype(
    [(name, "i8") for name in ("status", "byte_index", "text_size", "code_size")]
    + range_coder.STATE_DTYPE.descr
)


@jit_inline
def _code_symbol(
    job: Any, code: np.ndarray, frequencies: Float32x16, value: int, is_decoding: bool
) -> int:
    """Encode `value` into `code`, or decode a value from it. Return the value."""
    if is_decoding:
        quantile = peek_quantile(job, code)
        if quantile >= TOTAL_FREQUENCY:
            job.status = _FAILED
            return 0
        value = 0
        for bit in (8, 4, 2, 1):
            value += bit * ((frequencies * (iota() < value + bit)).sum() <= quantile)
    start = int((frequencies * (iota() < value)).sum())
    width = int((frequencies * (iota() == value)).sum())
    if is_decoding:
        consume_interval(job, code, start, width)
    else:
        encode_interval(job, code, start, width)
    return value


@kernel
def _advance_lanes(
    kernel_state: KernelState,
    jobs: np.ndarray,
    texts: np.ndarray,
    codes: np.ndarray,
    is_decoding: bool,
) -> None:
    """Advance all busy lanes until at least one has completed or failed."""
    lane_count, nibbles, stages = (
        len(jobs),
        kernel_state.tables.nibbles,
        I64(UPDATE_HISTORY | LOOKUP | NETWORK | MIX),
    )
    flag_frequencies = (iota() == 0.0) * CONTINUATION_FREQUENCY + (iota() == 1.0) * (
        TOTAL_FREQUENCY - CONTINUATION_FREQUENCY
    )
    all_busy, any_finished = True, False
    for job in jobs:
        all_busy &= job.status == _BUSY
    stride = lane_count if all_busy else 1
    while not any_finished:
        for half in range(2):
            for index in range(0, lane_count, stride):
                if jobs[index].status == _BUSY:
                    run_stages(kernel_state, I64(0), index, index + stride, half, stages)
            for index in range(lane_count):
                job = jobs[index]
                if job.status == _BUSY:
                    code = codes[index, : job.code_size + _PADDING_BYTES * (not is_decoding)]
                    frequencies = compute_nibble_frequencies(
                        load(kernel_state.tables.lanes[index].probabilities, 0)
                    )
                    value = texts[index, job.byte_index] >> 4 * (1 - half) & 15
                    nibbles[half, index] = _code_symbol(job, code, frequencies, value, is_decoding)
        for match_index in range(len(kernel_state.tables.matches)):
            insert_matches(kernel_state.tables, lane_count, match_index)
        for index in range(lane_count):
            job = jobs[index]
            if job.status == _BUSY:
                code = codes[index, : job.code_size + _PADDING_BYTES * (not is_decoding)]
                texts[index, job.byte_index] = byte = nibbles[0, index] << 4 | nibbles[1, index]
                is_last = I64(job.byte_index == job.text_size)
                if byte == NEWLINE and _code_symbol(
                    job, code, flag_frequencies, is_last, is_decoding
                ):
                    job.status = _DONE
                    if not is_decoding:
                        flush_encoder(job, code)
                elif is_last or job.position > job.code_size + WINDOW_BYTES * is_decoding:
                    job.status = _FAILED
                else:
                    job.byte_index += 1
            any_finished |= job.status > _BUSY


def code_records(
    weights: Weights, inputs: Sequence[bytes], limits: Sequence[int], is_decoding: bool
) -> Iterator[tuple[int, bytes | None]]:
    """Encode or decode each of `inputs`.

    Args:
        weights: The frozen model.
        inputs: At least one record to encode, or code to decode.
        limits: The output size limit of each input, in bytes.
        is_decoding: Whether `inputs` are codes.

    Yields:
        The index and the output of each input, in order of completion. The output is None for an
        invalid code, or if it exceeds its limit by more than a final flush.
    """
    sizes, lane_count = [len(item) for item in inputs], min(TILE_ROWS, len(inputs))
    text_sizes, code_sizes = (limits, sizes) if is_decoding else (sizes, limits)
    state = TextCodingState(weights, lane_count, max(text_sizes) + 1)
    texts = np.zeros((lane_count, max(text_sizes) + 1), np.uint8)
    codes = np.zeros((lane_count, max(code_sizes) + _PADDING_BYTES), np.uint8)
    source, target = (codes, texts) if is_decoding else (texts, codes)
    jobs, input_indices, pending_indices = (
        np.zeros(lane_count, _JOB_DTYPE),
        [0] * lane_count,
        iter(range(len(inputs))),
    )
    arguments = (state.kernel_state, jobs, texts, codes, is_decoding)
    advance = get_entry_point(_advance_lanes, *arguments)
    while True:
        for lane, (status, byte_index, _, _, _, _, position) in enumerate(jobs.tolist()):
            if status == _BUSY:
                continue
            if status != _IDLE:
                result = target[lane, : byte_index if is_decoding else position].tobytes()
                yield input_indices[lane], result if status == _DONE else None
                jobs["status"][lane] = _IDLE
            if (index := next(pending_indices, None)) is not None:
                state.reset_lane(lane)
                source[lane, : sizes[index]] = np.frombuffer(inputs[index], np.uint8)
                source[lane, sizes[index]] = NEWLINE
                input_indices[lane] = index
                jobs[lane] = (
                    _BUSY,
                    0,
                    text_sizes[index],
                    code_sizes[index],
                    *range_coder.INITIAL_STATE,
                )
        if not jobs["status"].any():
            return
        advance(*arguments)
