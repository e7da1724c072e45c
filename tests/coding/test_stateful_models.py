"""A user-defined model that keeps state fails `check_model`, and never yields a broken file."""

import sys

import numpy as np
import pytest
import torch
from torch import nn

import bitfold
from bitfold.coding.engines import verification
from bitfold.coding.store.model_file import ModelFile
from bitfold.errors import ModelError
from bitfold.models import AutoregressiveModel, LatentModel
from bitfold.models.distributions import Bernoulli, Normal
from bitfold.testing import check_model

ITEMS = np.random.default_rng(0).integers(0, 2, (60, 16), dtype=np.uint8)
SYMBOLS = ITEMS.reshape(-1)
GLOBAL_FEATURES = {}


class TwoLayers(LatentModel):
    symbols_at_once = 256

    def __init__(self):
        super().__init__([16], 2, latent_shapes=[[4], [4]])
        self.encoders = nn.ModuleList([nn.Linear(16, 8), nn.Linear(4, 8)])
        self.decoders = nn.ModuleList([nn.Linear(4, 16), nn.Linear(4, 8)])

    def posterior(self, value, layer, given):
        if layer == 0:
            self.save_features(value.float())
        return Normal(*self.encoders[layer](value.float()).chunk(2, dim=1))

    def likelihood(self, latent, layer, given):
        output = self.decoders[layer](latent)
        if layer:
            return Normal(*output.chunk(2, dim=1))
        return Bernoulli(output + self.load_features(len(latent)))

    def save_features(self, features):
        pass

    def load_features(self, item_count):
        return 0


class WriteOnlyAttribute(TwoLayers):
    def save_features(self, features):
        self.features = features


class PosteriorReadsAttribute(WriteOnlyAttribute):
    def posterior(self, value, layer, given):
        return super().posterior(self.features[:, :4] if layer else value, layer, given)


class LikelihoodReadsAttribute(WriteOnlyAttribute):
    """One item decodes with the instance that encoded it, and with no other."""

    def load_features(self, item_count):
        return self.features if len(self.features) == item_count else 0


class LikelihoodReadsGlobal(TwoLayers):
    def save_features(self, features):
        GLOBAL_FEATURES[len(features)] = features

    def load_features(self, item_count):
        return GLOBAL_FEATURES.get(item_count, 0)


class Bigram(AutoregressiveModel):
    context = 24

    def __init__(self):
        super().__init__(2, "sequence")
        self.table = nn.Embedding(2, 2)

    def forward(self, previous):
        return self.table(previous)

    def step(self, previous, state):
        return self.table(previous), None


class StateInAttribute(Bigram):
    """Correct for one set of sequences at a time, and wrong when threads share it."""

    def forward(self, previous):
        return self.table(previous).cumsum(1)

    def step(self, previous, state):
        self.total = self.table(previous) + (0 if state is None else self.total)
        return self.total, True


class CallCounter(Bigram):
    """Changes after more calls than the probes make, so only a first file would decode."""

    call_count = 0

    def step(self, previous, state):
        self.call_count += len(previous) > 3
        return self.table(previous) * (1 + (self.call_count > self.context)), None


@pytest.fixture(autouse=True)
def _reset_state(monkeypatch, request):
    torch.manual_seed(0)
    monkeypatch.setitem(sys.modules, __name__, request.module)
    GLOBAL_FEATURES.clear()


def create_codec(model_class):
    return bitfold.Codec(ModelFile.from_model(model_class()), threads=1)


@pytest.mark.parametrize(
    ("model_class", "method_name"),
    [
        (PosteriorReadsAttribute, "posterior"),
        (LikelihoodReadsAttribute, "likelihood"),
        (LikelihoodReadsGlobal, "likelihood"),
        (StateInAttribute, "step"),
    ],
)
def test_check_model_names_the_method_that_reads_state(model_class, method_name):
    with pytest.raises(ModelError, match=f"keeps state between calls: `{method_name}`"):
        check_model(model_class())


@pytest.mark.parametrize(
    ("model_class", "data", "coder"),
    [
        (PosteriorReadsAttribute, ITEMS, "bits_back"),
        (LikelihoodReadsAttribute, ITEMS[:1], "bits_back"),
        (LikelihoodReadsAttribute, ITEMS, "two_part"),
        (LikelihoodReadsGlobal, ITEMS[:9], "two_part"),
        (CallCounter, SYMBOLS, "range"),
    ],
)
def test_compress_rejects_a_payload_that_depends_on_state(model_class, data, coder):
    codec = create_codec(model_class)
    with pytest.raises(ModelError, match=f"{model_class.__name__} does not decode what it encoded"):
        codec.compress(data, coder=coder)


def test_state_from_an_earlier_file_is_detected():
    codec = create_codec(CallCounter)
    codec.engine.module.call_count = 1000
    with pytest.raises(ModelError, match="keeps state"):
        codec.compress(SYMBOLS)


def test_an_attribute_that_no_method_reads_is_accepted():
    check_model(WriteOnlyAttribute())
    codec = create_codec(WriteOnlyAttribute)
    blob = codec.compress(ITEMS)
    assert len(blob) < ITEMS.nbytes
    np.testing.assert_array_equal(bitfold.Codec(codec.file).decompress(blob), ITEMS)


@pytest.mark.parametrize(
    ("model_class", "data", "expected_sizes"),
    [(Bigram, SYMBOLS, [60]), (TwoLayers, ITEMS, [60]), (WriteOnlyAttribute, ITEMS, [960, 60])],
)
def test_an_unchanged_model_decodes_only_a_sample(model_class, data, expected_sizes, monkeypatch):
    codec, sizes = create_codec(model_class), []
    verify_sample = type(codec.engine).verify_sample

    def record_size(*args):
        sizes.append(args[-1])
        return verify_sample(*args)

    monkeypatch.setattr(verification, "MIN_SAMPLE_SYMBOLS", 1)
    monkeypatch.setattr(type(codec.engine), "verify_sample", record_size)
    codec.compress(data)
    assert sizes == expected_sizes


@pytest.mark.parametrize(
    ("model_class", "block", "first_index", "last_index"),
    [(Bigram, SYMBOLS, 0, -1), (TwoLayers, ITEMS, -1, 0)],
)
def test_a_sample_is_the_part_that_is_decoded_first(model_class, block, first_index, last_index):
    codec = create_codec(model_class)
    engine, options = codec.engine, codec.options()
    payload = engine.encode(block, options).payload
    for index, is_in_sample in [(first_index, True), (last_index, False)]:
        changed = block.copy()
        changed[index] ^= 1
        assert engine.verify_sample(payload, changed, options, 60) != is_in_sample
        assert not engine.verify_sample(payload, changed, options, block.size)
