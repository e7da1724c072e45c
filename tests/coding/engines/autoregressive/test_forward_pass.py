"""An encoder calls `forward` once for a lane only where that gives the bits of stepping."""

import numpy as np
import pytest
import torch
from golden import cases
from golden.inputs import generate_text

import bitfold
from bitfold.coding import exact
from bitfold.coding.engines.autoregressive.forward_pass import ForwardPass
from bitfold.coding.exact.weights import prepare_for_coding
from bitfold.models.pretrained.model import PretrainedModel

CONFIG = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 20}
CONFIG |= {"num_key_value_heads": 1, "intermediate_size": 12, "initializer_range": 0.5}
CONFIG |= {"bos_token_id": 0, "eos_token_id": 0}


@pytest.mark.parametrize("coder", ["range", "ans", "parallel_ans"])
def test_forward_and_stepping_write_the_same_file(coder, monkeypatch):
    codec, data = bitfold.Codec(cases.load_codec("llama").file), generate_text(203)
    network = codec.engine.lane_coder.network
    assert network.compute_lane_logits(np.arange(12), 1) is not None
    blob = codec.compress(data, coder=coder)
    monkeypatch.setattr(network, "compute_lane_logits", None)
    assert codec.compress(data, coder=coder) == blob


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "mistral", "sliding_window": 8},
        {
            "model_type": "llama",
            "max_position_embeddings": 8,
            "rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0},
        },
    ],
    ids=["sliding_window", "dynamic_rope"],
)
def test_a_lane_is_stepped_if_its_length_changes_the_network(settings):
    weights = PretrainedModel(CONFIG | settings, 0).state_dict()
    with exact.building_mode():
        model = PretrainedModel(CONFIG | settings, 0)
    with torch.inference_mode():
        model.load_state_dict(weights)
    forward_pass = ForwardPass(prepare_for_coding(model, "cpu"), "model")
    assert forward_pass.compute_logits(np.arange(6), 1) is not None
    assert forward_pass.compute_logits(np.arange(16), 1) is None
