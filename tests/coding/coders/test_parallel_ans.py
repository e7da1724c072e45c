"""Each lane of `parallel_ans` is constriction's `AnsCoder`, in tensors and in kernels."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bitfold.coding.coders.ans_arithmetic import QUANTILE_MASK
from bitfold.coding.coders.base import TOTAL_FREQUENCY
from bitfold.coding.coders.parallel_ans import LaneStacks
from bitfold.coding.coders.parallel_ans_kernels import ArrayStacks, encode_lanes, pop_lane
from bitfold.coding.coders.stream_codes import AnsEncoder
from bitfold.coding.engines.parallel.stream_format import parse_streams, serialize_streams
from bitfold.coding.kernels.jit import kernel
from bitfold.errors import DamagedFileError

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@st.composite
def draw_intervals(draw):
    """Return int32 starts and widths (intervals, lanes), with extreme and skipped intervals."""
    shape = draw(st.integers(1, 60)), draw(st.integers(1, 6))
    random = np.random.default_rng(draw(st.integers(0, 1000)))
    max_bits = draw(st.sampled_from([0, 4, 24]))
    widths = (2 ** random.uniform(0, max_bits, shape)).astype(np.int32).clip(1, TOTAL_FREQUENCY - 2)
    widths = np.where(random.random(shape) < 0.1, TOTAL_FREQUENCY - 2, widths)
    widths = np.where(
        random.random(shape) < draw(st.sampled_from([0, 0.2, 1])), TOTAL_FREQUENCY, widths
    )
    fractions = random.uniform(-0.3, 1.3, shape).clip(0, 1)
    return (fractions * (TOTAL_FREQUENCY - widths)).astype(np.int32), widths.astype(np.int32)


def encode_with_constriction(starts, widths):
    streams = []
    for lane_starts, lane_widths in zip(starts.T, widths.T, strict=True):
        encoder, is_coded = AnsEncoder(), lane_widths < TOTAL_FREQUENCY
        encoder.code_intervals(lane_starts[is_coded], lane_widths[is_coded])
        streams.append(encoder.finish().rstrip(b"\0"))
    return streams


def list_streams(streams):
    lanes = range(len(streams.byte_counts))
    return [streams.slice_lanes(lane, lane + 1).data.tobytes() for lane in lanes]


@pytest.mark.parametrize("device", DEVICES)
@given(intervals=draw_intervals())
def test_tensor_stacks_equal_constriction_and_round_trip(device, intervals):
    starts, widths = (torch.tensor(array, device=device) for array in intervals)
    interval_count, lane_count = starts.shape
    stacks = LaneStacks.allocate(lane_count, interval_count, device)
    for start, width in zip(starts.flip(0), widths.flip(0), strict=True):
        stacks.push(start, width)
    streams = stacks.to_streams()
    assert list_streams(streams) == encode_with_constriction(*intervals)

    stacks.load_streams(parse_streams(serialize_streams(streams), lane_count, interval_count))
    for start, width in zip(starts, widths, strict=True):
        quantiles = stacks.get_quantiles()
        assert ((start <= quantiles) & (quantiles < start + width)).all()
        stacks.pop(start, width)
    assert stacks.is_empty().all()


@kernel
def pop_row(stacks, starts, widths):
    for lane in range(len(starts)):
        pop_lane(stacks, lane, np.int64(starts[lane]), np.int64(widths[lane]))


@given(draw_intervals())
def test_kernels_equal_constriction_and_round_trip(intervals):
    streams = encode_lanes(*intervals)
    assert list_streams(streams) == encode_with_constriction(*intervals)

    stacks = ArrayStacks.from_streams(streams)
    for start, width in zip(*intervals, strict=True):
        quantiles = stacks.low & QUANTILE_MASK
        assert ((start <= quantiles) & (quantiles < start + width)).all()
        pop_row(stacks, start, width)
    assert stacks.is_empty().all()


@pytest.mark.parametrize(
    ("payload", "message"),
    [
        (b"", "lacks"),
        (b"\x01\x00", "0 bits"),
        (b"\x01\x20\x00", "table of lanes has 1 bytes"),
        (b"\x01\x08\xff\x00", "a lane has 256 bytes"),
        (b"\x01\x01\x00\x07", "have 1 bytes; expected 2"),
        (b"\x01\x01\x00\x07\x00", "zero byte"),
    ],
)
def test_malformed_streams_are_rejected(payload, message):
    with pytest.raises(DamagedFileError, match=message):
        parse_streams(payload, 2, 10)
