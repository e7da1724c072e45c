"""`parallel_ans` on the CPU: its intervals, its payload, and when it is the default."""

import io

import numpy as np
import pytest
import torch
from golden import cases
from golden.inputs import draw_skewed, generate_text
from hypothesis import given
from hypothesis import strategies as st

from bitfold import cli
from bitfold.coding import container, default_coder
from bitfold.coding.coders import logit_intervals
from bitfold.coding.coders.base import TOTAL_FREQUENCY
from bitfold.coding.coders.logit_kernels import LogitCoder, count_digits
from bitfold.coding.coders.parallel_ans import LaneStacks
from bitfold.coding.coders.parallel_ans_kernels import ArrayStacks, encode_lanes
from bitfold.coding.engine import Options
from bitfold.commands.hints import get_device_hint
from bitfold.errors import DamagedFileError

OPTIONS = Options("parallel_ans")


def read_member(blob):
    member = next(container.Reader(io.BytesIO(blob)).read_members())
    return member.header, [frame.block for frame in member.frames]


@given(
    st.sampled_from([1, 2, 256, 512, 513, 5000]), st.sampled_from([0, 1, 60]), st.integers(0, 99)
)
def test_tensors_and_kernels_give_the_same_intervals_and_symbols(alphabet_size, scale, seed):
    random, lane_count = np.random.default_rng(seed), 7
    logits = random.normal(0, scale, (lane_count, alphabet_size)).astype(np.float32)
    logits[0, 1:] = -np.inf
    symbols = random.integers(alphabet_size, size=lane_count)
    symbols[:3] = alphabet_size - 1, alphabet_size - 1, 0
    coder = LogitCoder(lane_count, alphabet_size)
    starts, widths = np.empty((2, count_digits(alphabet_size), lane_count), np.int32)
    assert coder.set_logits(logits, lane_count)
    coder.find_intervals(symbols, starts, widths)
    assert (widths >= 1).all() and (starts + widths <= TOTAL_FREQUENCY).all()

    weights, is_active = logit_intervals.compute_weights(torch.tensor(logits))
    actual = logit_intervals.find_intervals(weights, torch.tensor(symbols), is_active)
    np.testing.assert_array_equal(actual, (starts, widths))
    expected_probabilities = torch.tensor(logits).softmax(1).numpy()[range(lane_count), symbols]
    np.testing.assert_allclose(
        (widths / TOTAL_FREQUENCY).prod(0), expected_probabilities, 1e-3, 1e-6
    )

    streams, decoded = encode_lanes(starts, widths), np.empty_like(symbols)
    coder.pop_symbols(ArrayStacks.from_streams(streams), decoded)
    stacks = LaneStacks.allocate(lane_count, len(starts), "cpu")
    stacks.load_streams(streams)
    assert logit_intervals.pop_symbols(weights, stacks, is_active).tolist() == symbols.tolist()
    assert decoded.tolist() == symbols.tolist()


@pytest.mark.parametrize("row", [[0, np.nan], [0, np.inf], [-np.inf, -np.inf]])
def test_logits_without_a_distribution_are_detected(row):
    logits = np.array([row], np.float32)
    assert not LogitCoder(1, 2).set_logits(logits, 1)
    assert not logit_intervals.compute_weights(torch.tensor(logits))[1].any()


def test_batch_size_and_threads_change_no_byte_and_a_lane_costs_few():
    engine, lane_count = cases.load_codec("gru").engine, 5
    block = np.frombuffer(generate_text(lane_count * 2048 - 7), np.uint8)
    payload = engine.encode(block, OPTIONS).payload
    other_options = Options("parallel_ans", threads=2, batch_size=3)
    assert engine.encode(block, other_options).payload == payload
    np.testing.assert_array_equal(engine.decode(payload, block.shape, other_options), block)
    assert len(payload) <= len(engine.encode(block, Options("range")).payload) + 6 * lane_count


def test_lanes_start_at_rows():
    blob = cases.load_codec("lstm").compress(draw_skewed((300, 7), 1100, 1), coder="parallel_ans")
    assert read_member(blob)[1][0].payload.startswith(container.fields.pack_varint(150 * 7))


@given(st.data())
def test_a_damaged_payload_gives_an_error_or_valid_symbols(data):
    engine, block = cases.load_codec("lstm").engine, draw_skewed(20, 1100, 1)
    payload = bytearray(engine.encode(block, OPTIONS).payload)
    with pytest.raises(DamagedFileError):
        engine.decode(payload[: data.draw(st.integers(0, len(payload) - 1))], (20,), OPTIONS)
    payload[data.draw(st.integers(0, len(payload) - 1))] ^= data.draw(st.integers(1, 255))
    try:
        decoded = engine.decode(bytes(payload), (20,), OPTIONS)
    except DamagedFileError:
        return
    assert decoded.shape == (20,) and decoded.min() >= 0 and decoded.max() < 1100


def test_a_short_payload_cannot_claim_a_full_block():
    with pytest.raises(DamagedFileError, match="table of lanes"):
        cases.load_codec("gru").engine.decode(b"\x01\x00\x01" + bytes(100), (1 << 24,), OPTIONS)


def test_a_full_block_has_the_specified_size():
    rows = {"gru": 2**24, "autoregressive": 2**24, "llama": 2**22}
    assert {
        m: cases.load_codec(m).engine.get_coder_block_rows((), "parallel_ans") for m in rows
    } == rows


def test_the_size_of_the_input_selects_the_default_coder(monkeypatch):
    gru, lstm = cases.load_codec("gru"), cases.load_codec("lstm")
    assert default_coder.get_default_coder(gru.engine, 8_000_000) == "parallel_ans"
    assert "--coder parallel_ans" in get_device_hint(gru.engine, 7_999_999)
    assert not get_device_hint(gru.engine, 8_000_000)
    assert not get_device_hint(cases.load_codec("markov").engine, 1)
    monkeypatch.setattr(default_coder, "MIN_PARALLEL_SYMBOLS", 100)
    for size, coder in ((99, "range"), (100, "parallel_ans"), (150, "parallel_ans")):
        assert gru.compress(generate_text(size)) == gru.compress(generate_text(size), coder=coder)
        assert read_member(lstm.compress(draw_skewed(size, 1100, 1)))[0].coder == coder
    assert read_member(gru.compress(generate_text(150), coder="range"))[0].coder == "range"
    assert read_member(cases.load_codec("markov").compress(generate_text(150)))[0].coder == "range"


def test_a_rerun_skips_a_file_that_got_the_parallel_default(monkeypatch, tmp_path):
    monkeypatch.setattr(default_coder, "MIN_PARALLEL_SYMBOLS", 100)
    source, output = tmp_path / "source", tmp_path / "output"
    source.mkdir()
    (source / "a").write_bytes(generate_text(150))
    command = [
        "compress",
        "-r",
        "-m",
        str(cases.get_model_path("gru")),
        str(source),
        "-o",
        str(output),
    ]
    assert cli.main(command) == 0
    inode = (output / "a.bf").stat().st_ino
    assert cli.main(command) == 0
    assert (output / "a.bf").stat().st_ino == inode
    assert read_member((output / "a.bf").read_bytes())[0].coder == "parallel_ans"
