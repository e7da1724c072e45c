"""Tests that each record decodes independently of its content and its batch."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import generate_prose

from bitfold.coding.codec import Codec
from bitfold.coding.coders import range_coder
from bitfold.coding.coders.base import TOTAL_FREQUENCY
from bitfold.coding.coders.stream_codes import RangeEncoder
from bitfold.coding.engines.records.engine import MAX_RATIO, MAX_RECORD_BYTES
from bitfold.coding.kernels.jit import kernel
from bitfold.coding.store.model_names import read_model
from bitfold.errors import DamagedFileError, InputError
from bitfold.evaluation.records import evaluate_codec
from bitfold.evaluation.request import EvaluationRequest

LINES = generate_prose(6000, seed=5).splitlines()
RECORDS = st.binary(max_size=30) | st.lists(
    st.sampled_from([*LINES[:3], b"\n", b"\r", b"\xff"])
).map(b"".join)


@pytest.fixture(scope="module")
def codec(tiny_model):
    return Codec(read_model(tiny_model("records")), threads=1)


@kernel
def round_trip_intervals(states, code, starts, widths):
    """Return the code's size in bytes, or -1 if a decoded quantile is outside its interval."""
    for index in range(len(starts)):
        range_coder.encode_interval(states[0], code, starts[index], widths[index])
    range_coder.flush_encoder(states[0], code)
    code = code[: states[0].position]
    for index in range(len(starts)):
        if not 0 <= range_coder.peek_quantile(states[1], code) - starts[index] < widths[index]:
            return -1
        range_coder.consume_interval(states[1], code, starts[index], widths[index])
    return len(code)


@given(st.integers(1, 400), st.sampled_from([0.0, 0.5, 0.97]), st.integers(0, 999))
def test_range_coder_size_matches_constriction(interval_count, top_interval_fraction, seed):
    generator = np.random.default_rng(seed)
    widths = (2 ** generator.uniform(0, 23.9, interval_count)).astype(np.int32)
    starts = generator.integers(TOTAL_FREQUENCY - widths + 1).astype(np.int32)
    starts = np.where(
        generator.random(interval_count) < top_interval_fraction, TOTAL_FREQUENCY - widths, starts
    )
    states, code = (
        np.array([range_coder.INITIAL_STATE] * 2, range_coder.STATE_DTYPE),
        np.zeros(1300, np.uint8),
    )
    size = round_trip_intervals(states, code, starts, widths)
    reference = RangeEncoder()
    reference.code_intervals(starts, widths)
    assert 0 <= size < np.log2(TOTAL_FREQUENCY / widths).sum() / 8 + 1.01
    assert size <= len(reference.finish()) + 1
    assert code[0] != range_coder.RESERVED_FIRST_BYTE


@given(st.lists(RECORDS, max_size=9), st.booleans())
def test_records_round_trip_independently_of_batch(codec, records, check):
    blobs = codec.compress_records(records, check=check)
    assert codec.decompress_records(blobs, check=check) == records
    for record, blob in zip(records, blobs, strict=True):
        assert codec.compress_records([record], check=check) == [blob]
        assert codec.decompress_records([blob], check=check) == [record]
        assert len(blob) <= len(record) + 1 + 4 * check


def test_records_are_independent_of_thread_count(codec):
    blobs = codec.compress_records(LINES)
    assert codec.engine.compress_records(LINES, check=True, threads=3) == blobs
    assert codec.engine.decompress_records(blobs, check=True, threads=2) == LINES


def test_record_overhead_is_under_one_byte(codec):
    size = sum(map(len, codec.compress_records(LINES, check=False)))
    ideal_bytes = (
        codec.engine.estimate_records_rate(codec.file.float_model(), LINES).rounded_bits / 8
    )
    assert ideal_bytes < size < min(ideal_bytes + len(LINES), 0.7 * sum(map(len, LINES)))


def test_empty_and_long_records_round_trip(codec):
    records = [b"", generate_prose(1 << 20), bytes(100_000), np.random.default_rng(0).bytes(5000)]
    blobs = codec.compress_records(records)
    assert codec.decompress_records(blobs) == records
    assert len(blobs[1]) < len(records[1])
    assert len(blobs[2]) > len(records[2]) / MAX_RATIO


def test_oversized_record_is_rejected(codec):
    with pytest.raises(InputError, match="record 1 has"):
        codec.compress_records([b"fine", bytes(MAX_RECORD_BYTES + 1)])


def test_checksum_detects_bit_flips_and_truncation(codec):
    valid_blob, blob = codec.compress_records(LINES[:2])
    blob_integer = int.from_bytes(blob)
    flipped = [(blob_integer ^ 1 << bit).to_bytes(len(blob)) for bit in range(8 * len(blob))]
    for corrupted in flipped + [blob[:size] for size in range(len(blob))]:
        with pytest.raises(DamagedFileError, match="record 1 "):
            codec.decompress_records([valid_blob, corrupted])


def test_checksum_detects_wrong_model(codec):
    other_codec = Codec(
        replace(codec.file, frozen=codec.file.frozen | {"cues": -codec.file.frozen["cues"]})
    )
    with pytest.raises(DamagedFileError, match="another model"):
        other_codec.decompress_records(codec.compress_records(LINES[:1]))


@pytest.mark.parametrize("line_ending", [b"\n", b"\r\n", b"\n\n", b"\r\r\n"])
@pytest.mark.parametrize("suffix", [b"", b"\n", b"\r"])
def test_file_round_trips_with_any_line_ending(codec, line_ending, suffix):
    text = line_ending.join([*LINES[:9], b"", generate_prose(900).replace(b"\n", b" ")]) + suffix
    blob = codec.compress(text)
    assert len(blob) < len(text)
    assert codec.decompress(blob) == text


def test_evaluation_counts_checksum_and_trains_zstd_dictionary(codec, tmp_path):
    pytest.importorskip("compression.zstd")
    (tmp_path / "train").write_bytes(generate_prose(60_000))
    (tmp_path / "test").write_bytes(b"\r\n".join(LINES))
    report = evaluate_codec(
        codec, EvaluationRequest(str(tmp_path / "test"), train=str(tmp_path / "train"))
    )
    assert report.result.compressed_bytes == sum(map(len, codec.compress_records(LINES)))
    assert report.gap_bits["check"] == 32 * len(LINES)
    assert any("dictionary" in baseline.name for baseline in report.baselines)
