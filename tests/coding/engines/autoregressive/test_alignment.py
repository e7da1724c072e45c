"""Blocks, lanes and training windows start at the boundaries of items and rows."""

import io
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, strategies
from torch import nn

import bitfold
from bitfold.coding.coders import ENCODERS
from bitfold.coding.container import Reader
from bitfold.coding.container.fields import pack_varint
from bitfold.coding.engine import Options
from bitfold.coding.engines.autoregressive import engine as engine_module
from bitfold.coding.engines.autoregressive.lane_coder import LaneCoder
from bitfold.coding.store.model_file import ModelFile
from bitfold.errors import DamagedFileError
from bitfold.evaluation import sequences
from bitfold.evaluation.measure import measure_codec
from bitfold.file_io.datasets.corpus import Corpus
from bitfold.models import AutoregressiveModel, Batch
from bitfold.models.alignment import get_alignment
from bitfold.models.hmm import HiddenMarkovModel
from bitfold.models.rnn import RecurrentModel
from bitfold.training.data.sequences import SequenceData, WindowData

ITEM = np.array([[0, 1, 1], [1, 0, 0], [0, 0, 1], [1, 1, 1]], np.uint8)
ALIGNED_BITS = np.log2(1 + np.exp(-4))  # For each symbol of `ITEM` at its own position.


class PositionModel(AutoregressiveModel):
    """Predicts that a lane repeats the first `period` symbols of `ITEM`."""

    max_lanes = 8

    def __init__(self, context=12, period=12):
        super().__init__(2, "sequence")
        self.context, self.period = context, period
        one_hot = nn.functional.one_hot(torch.tensor(ITEM.reshape(-1)).long())
        self.register_buffer("table", 4.0 * one_hot)

    def forward(self, previous):
        return self.table[torch.arange(previous.shape[1]) % self.period].expand(
            len(previous), -1, -1
        )

    def step(self, previous, state):
        position = state or 0
        return self.table[position % self.period].expand(len(previous), -1), position + 1


@pytest.fixture(autouse=True)
def _register_module(monkeypatch, request):
    monkeypatch.setitem(sys.modules, __name__, request.module)


def create_codec(**arguments):
    return bitfold.Codec(ModelFile.from_model(PositionModel(**arguments)), threads=1)


def create_lane_coder(context, max_lanes):
    return LaneCoder(
        SimpleNamespace(name="", alphabet_size=9999, context=context, max_lanes=max_lanes)
    )


def read_member(blob):
    return next(Reader(io.BytesIO(blob)).read_members())


@pytest.mark.parametrize(
    ("shape", "max_length", "expected"),
    [
        ((9, 28, 28), 784, 784),
        ((9, 28, 28), 783, 28),
        ((9, 28, 28), 27, 1),
        ((28, 28), 2048, 784),
        ((99, 99, 3), 128, 3),
        ((5000,), 2048, 1),
        ((3, 0), 8, 1),
        ((), 8, 1),
    ],
)
def test_alignment_is_the_largest_subarray_that_fits(shape, max_length, expected):
    assert get_alignment(shape, max_length) == expected


@given(*(strategies.integers(*bounds) for bounds in [(1, 200), (2, 30), (0, 70), (1, 9)]))
def test_lanes_hold_full_items_within_the_limits(item_count, item_size, spare_context, max_lanes):
    symbols, context = np.arange(item_count * item_size), item_size + spare_context
    lane_coder = create_lane_coder(context, max_lanes)

    def list_runs(alignment):
        groups = lane_coder.split_into_groups(symbols, alignment)
        assert all(lanes.lane_count <= max_lanes for lanes in groups)
        return [run for lanes in groups for run in lanes.split_lanes(lanes.symbols)]

    runs = list_runs(item_size)
    np.testing.assert_array_equal(np.concatenate(runs), symbols)
    assert all(0 < len(run) <= context and run[0] % item_size == 0 for run in runs)
    is_aligned = all(run[0] % item_size == 0 for run in list_runs(1))
    assert lane_coder.is_aligned(len(symbols), item_size) == is_aligned


@pytest.mark.parametrize(
    ("context", "period", "item_count", "expected_version"),
    [
        (12, 12, 8, 1),
        (12, 12, 9, 2),
        (12, 12, 16, 1),
        (30, 12, 2, 1),
        (30, 12, 21, 2),  # Lanes of one and of two items.
        (12, 12, 41, 2),  # Three blocks.
        (8, 3, 5, 2),  # The context holds rows, but no item.
    ],
)
def test_rate_is_independent_of_the_item_count(
    context, period, item_count, expected_version, monkeypatch
):
    monkeypatch.setattr(engine_module, "MAX_BLOCK_SYMBOLS", 200 if item_count > 40 else 1000)
    codec = create_codec(context=context, period=period)
    items = np.resize(ITEM.reshape(-1)[:period], (item_count, *ITEM.shape))
    measured = measure_codec(codec, [items])
    member = read_member(measured.roundtrip.blobs[0])
    assert member.header.payload_version == expected_version
    assert measured.report.model_bits == pytest.approx(ALIGNED_BITS * items.size, rel=1e-4)
    payloads = [frame.block.payload for frame in member.frames]
    assert 8 * sum(map(len, payloads)) < ALIGNED_BITS * items.size + 64 * len(payloads)


@pytest.mark.parametrize("coder", ENCODERS)
def test_lanes_of_unequal_length_round_trip(coder):
    codec, items = create_codec(context=30), np.random.default_rng(0).integers(2, size=(21, 4, 3))
    blob = codec.compress(items, coder=coder)
    assert not next(read_member(blob).frames).block.is_stored
    np.testing.assert_array_equal(codec.decompress(blob), items)


def test_a_payload_decodes_after_the_context_was_raised_sixteenfold():
    symbols, options = np.resize(ITEM, 12 * 300), Options("range", payload_version=2, alignment=12)
    payload = create_codec(context=23).engine.encode(symbols, options).payload
    decoded = create_codec(context=16 * 23).engine.decode(payload, symbols.shape, options)
    np.testing.assert_array_equal(decoded, symbols)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ((0, 1, 8), "0 symbols in an item"),
        ((24, 1, 4), "24 symbols in an item"),
        ((5, 1, 8), "alignment is 5; expected a divisor of its length, 96"),
        ((12, 9, 1), "9 groups"),
        ((12, 1, 7), "7 lanes"),
        ((12, 2, 5), "5 lanes"),
    ],
)
def test_malformed_lane_counts_are_rejected(fields, message):
    payload = b"".join(map(pack_varint, fields)) + bytes(8)
    with pytest.raises(DamagedFileError, match=message):
        create_codec().engine.decode(payload, (96,), Options("range", payload_version=2))


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [([(2, 4, 3), (5, 4, 3)], (7, 4, 3)), ([(4, 3)] * 2, (2, 4, 3)), ([(4, 3), (5,)], (17,))],
)
def test_joined_test_arrays_keep_their_item_shape(shapes, expected):
    assert sequences._join_arrays([np.zeros(shape) for shape in shapes]).shape == expected


def test_loss_splits_a_long_item_between_rows():
    symbols = torch.tensor(np.resize(ITEM[0], (2, 5, 3))).long()
    loss = PositionModel(context=8, period=3).loss(Batch(symbols))
    assert float(loss.bits) == pytest.approx(ALIGNED_BITS * symbols.numel(), rel=1e-4)


def create_data(directory, length):
    """Two files of items of shape (4, 3), in which each symbol is its own offset."""
    items = np.arange(5001 * 12).reshape(-1, 4, 3)
    np.save(directory / "a.npy", items[:1234])
    np.save(directory / "b.npy", items[1234:])
    return SequenceData(str(directory), None, 16, length, None)


@pytest.mark.parametrize(
    ("create_model", "length", "expected_alignment", "expected_shape"),
    [
        (PositionModel, 12, 12, (16, 12)),
        (PositionModel, 6, 12, (8, 12)),  # Every position of the model's own context is trained.
        (lambda: PositionModel(context=30), 48, 12, (32, 24)),
        (lambda: PositionModel(context=8), 8, 3, (21, 6)),
        (lambda: RecurrentModel(width=2), 8, 3, (16, 8)),
        (lambda: RecurrentModel(width=2), 12, 12, (8, 24)),  # A lane holds several items.
    ],
)
def test_windows_start_at_items_or_rows(
    create_model, length, expected_alignment, expected_shape, tmp_path
):
    data = create_data(tmp_path, length)
    data.attach_model(create_model())
    assert data.get_train_batch(0, 0).symbols.shape == expected_shape
    train = torch.cat([data.get_train_batch(0, index).symbols for index in range(20)])
    val = torch.cat([batch.symbols for batch in data.iter_val_batches()])
    assert np.gcd.reduce(train[:, 0].numpy()) == expected_alignment
    for windows in (train.numpy(), val.numpy()):
        assert ((windows - np.arange(windows.shape[1])) % expected_alignment == 0).all()
    assert sorted([*data.train[:], *data.val[:]]) == list(range(5001 * 12))


def test_windows_of_a_stationary_model_are_not_aligned(tmp_path):
    data = create_data(tmp_path, 12)
    data.attach_model(HiddenMarkovModel(states=2))
    expected = WindowData(Corpus([np.arange(5001 * 12)]), None, 16, 12, 5001 * 12, "sequence")
    assert torch.equal(data.get_train_batch(0, 3).symbols, expected.get_train_batch(0, 3).symbols)
    assert torch.equal(
        next(data.iter_val_batches()).symbols, next(expected.iter_val_batches()).symbols
    )


def test_a_single_item_is_split_for_validation(tmp_path):
    np.save(tmp_path / "a.npy", ITEM)
    data = SequenceData(str(tmp_path / "a.npy"), None, 2, 12, None)
    data.attach_model(PositionModel())
    assert (len(data.train), len(data.val)) == (11, 1)
    assert data.get_train_batch(0, 0).symbols.shape == (2, 11)
