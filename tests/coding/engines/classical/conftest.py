import numpy as np
import pytest
import torch

from bitfold.coding.codec import Codec
from bitfold.coding.store.model_file import ModelFile
from bitfold.models.base import Batch
from bitfold.models.markov.model import MarkovModel


@pytest.fixture
def fit():
    """`fit(symbols, alphabet_size, order=...)` is a Markov model of that sequence."""

    def fit_markov_model(symbols, alphabet_size, **arguments):
        model = MarkovModel(alphabet_size=alphabet_size, domain="sequence", **arguments)
        model.prepare([Batch(torch.from_numpy(np.array(symbols, np.int64))[None])])
        return model

    return fit_markov_model


@pytest.fixture
def check_coding():
    """Round-trips a block through a model's engine. Returns the payload and its `Information`."""

    def check(model, symbols, coder="range"):
        codec = Codec(ModelFile.from_model(model), threads=1)
        block, options = np.array(symbols, codec.symbol_dtype), codec.options(coder=coder)
        payload = codec.engine.encode(block, options).payload
        assert (codec.engine.decode(payload, block.shape, options) == block).all()
        return payload, codec.engine.estimate_rate(model, block, options)

    return check


@pytest.fixture
def short_lanes(monkeypatch):
    """Lets a small block have many lanes."""
    monkeypatch.setattr(
        "bitfold.coding.engines.classical.choose_lane_count", lambda size: 1 + size // 200
    )
