"""Users' own models: what `check_model` catches, the probe, side information and constants."""

import random
import sys

import numpy as np
import pytest
import torch
from torch import nn

import bitfold
from bitfold.coding import exact
from bitfold.coding.exact.weights import restore_weights
from bitfold.errors import DamagedFileError, InputError, ModelError
from bitfold.models import AutoregressiveModel, LatentModel
from bitfold.models.distributions import Categorical, Normal
from bitfold.models.hierarchical_vae import HierarchicalVAE
from bitfold.models.rnn import RecurrentModel
from bitfold.models.transformer import TransformerModel
from bitfold.models.vae.model import VAE
from bitfold.testing import check_devices, check_model

pytestmark = pytest.mark.filterwarnings("ignore:.*(weight_norm|jit.script).* is deprecated")

TEXT = b"abcabcabd" * 10
MODULE_LEVEL_TENSOR = torch.arange(8.0).exp()


class Bigram(AutoregressiveModel):
    """No `step`. It favours lower-case letters, so that text shrinks."""

    context = 12

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(256, 8), nn.Linear(8, 256)
        self.head.bias.data[97:101] += 9

    def forward(self, previous):
        return self.head(self.features(self.embed(previous)))

    def features(self, x):
        return x


class Labelled(Bigram):
    conditional = True

    def forward(self, previous, given):
        return super().forward(previous) + 20 * nn.functional.one_hot(given, 256)[:, None]


class SmallVAE(LatentModel):
    def __init__(self):
        super().__init__([5], 4, [[2]])
        self.encoder, self.decoder = nn.Linear(5, 4), nn.Linear(2, 20)

    def posterior(self, value, layer, given):
        return Normal(*self.features(self.encoder(value / 4)).chunk(2, 1))

    def likelihood(self, latent, layer, given):
        return Categorical(self.decoder(latent).view(-1, 5, 4))

    def features(self, x):
        return x


def create_subclass(base, **members):
    return type("Faulty", (base,), members)


def transform_output(base, features):
    return create_subclass(base, features=staticmethod(features))


def add_table(make, read=lambda table: table):
    def construct(self):
        Bigram.__init__(self)
        self.table = make()

    return create_subclass(
        Bigram, __init__=construct, features=lambda self, x: x * read(self.table)
    )


def add_layer(make):
    def construct(self):
        Bigram.__init__(self)
        self.layer = make()

    return create_subclass(Bigram, __init__=construct, features=lambda self, x: self.layer(x))


class MaskedLinear(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.register_buffer("mask", MODULE_LEVEL_TENSOR)  # Stored, so it may come from anywhere.

    def forward(self, x):
        self.weight.data *= self.mask > 5
        return super().forward(x)


@pytest.fixture(autouse=True)
def _seeded(monkeypatch, request):
    torch.manual_seed(0)
    monkeypatch.setitem(sys.modules, __name__, request.module)


@pytest.mark.parametrize(
    "build",
    [
        Bigram,
        Labelled,
        SmallVAE,
        lambda: RecurrentModel(width=8, embedding=4, depth=2, cell="lstm", dropout=0.5),
        lambda: TransformerModel(width=8, depth=1, heads=2, window=5),
        lambda: VAE([4, 4], 256),
        lambda: HierarchicalVAE([4, 4], 256),
    ],
)
def test_valid_models_pass_and_are_left_as_they_were(build):
    model = build()
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    check_model(model)
    check_devices(model)
    assert model.training
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    "make",
    [
        MaskedLinear,
        lambda: nn.utils.weight_norm(nn.Linear(8, 8)),
        lambda: nn.utils.spectral_norm(nn.Linear(8, 8)),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
    ],
)
def test_layers_that_rewrite_their_weights_pass(make):
    check_model(add_layer(make)())


INVALID_OUTPUT_CASES = [
    ("from a global", transform_output(Bigram, lambda x: x * MODULE_LEVEL_TENSOR)),
    (r"table\[0\] comes out differently", add_table(lambda: [torch.randperm(8)], lambda t: t[0])),
    ("NaN", transform_output(Bigram, lambda x: (-x.abs()).log())),
    (r"shape \(3,", create_subclass(Bigram, forward=lambda self, previous: self.embed(previous))),
    ("random", transform_output(Bigram, lambda x: x + torch.rand_like(x))),
    ("random", transform_output(Bigram, lambda x: x + random.random())),
    ("lgamma is not an exact", transform_output(Bigram, lambda x: x.abs().lgamma())),
    ("numpy", transform_output(Bigram, lambda x: torch.from_numpy(x.detach().numpy()))),
    ("constant table is NaN, random or not made by exact", add_table(lambda: torch.rand(8))),
    ("constant table comes out differently", add_table(lambda: torch.randperm(8))),
    ("layer is lazy.*use Linear", add_layer(lambda: nn.LazyLinear(8))),
    ("layer is TorchScript", add_layer(torch.jit.ScriptModule)),
    ("NaN", transform_output(SmallVAE, lambda x: (-x.abs()).log())),
    ("atan is not an exact", transform_output(SmallVAE, torch.atan)),
]
INVALID_BEHAVIOR_CASES = [
    ("extra_state", create_subclass(Bigram, get_extra_state=lambda self: {})),
    ("peeks at the future", transform_output(Bigram, lambda x: x + 0.01 * x.mean(1, keepdim=True))),
    ("peeks at the future", transform_output(Bigram, lambda x: x.roll(-1, 1))),
    ("mixes the sequences", transform_output(Bigram, lambda x: x - x.mean(0))),
    ("mixes the items", transform_output(SmallVAE, lambda x: x - x.mean(0))),
    (
        "stepping disagrees with its training pass, first at position 1",
        create_subclass(
            transform_output(Bigram, lambda x: x.cumsum(1)),
            step=lambda self, previous, state: (self(previous[:, None])[:, 0], None),
        ),
    ),
    (
        "set `context`",
        create_subclass(
            transform_output(Bigram, lambda x: x + torch.zeros(200, 8)[: x.shape[1]]), context=300
        ),
    ),
]


@pytest.mark.parametrize(("fault", "kind"), INVALID_OUTPUT_CASES + INVALID_BEHAVIOR_CASES)
def test_check_model_says_what_is_wrong(fault, kind):
    with pytest.raises(ModelError, match=f"Faulty.*{fault}"):
        check_model(kind())


@pytest.mark.parametrize(("fault", "kind"), INVALID_OUTPUT_CASES)
def test_a_faulty_model_is_named_before_any_file_is_written(fault, kind, tmp_path):
    with pytest.raises(ModelError, match=f"Faulty.*{fault}"):
        bitfold.export(kind(), tmp_path / "model.safetensors")
    assert list(tmp_path.iterdir()) == []


def test_a_tensor_left_on_the_cpu_is_found_without_a_gpu():
    with pytest.raises(ModelError, match="would fail on a GPU: add"):
        check_devices(transform_output(Bigram, lambda x: x + torch.arange(8))())


def export_and_load(model, directory):
    bitfold.export(model, directory / "model.safetensors")
    return bitfold.load(directory / "model.safetensors", allow_import=[__name__], threads=1)


def test_changed_code_is_reported_as_a_changed_model(tmp_path, monkeypatch):
    codec = export_and_load(Bigram(), tmp_path)
    blob = codec.compress(TEXT)
    assert len(blob) < len(TEXT)
    assert codec.decompress(blob) == TEXT
    monkeypatch.setattr(Bigram, "features", lambda self, x: x * 1.001)
    with pytest.raises(ModelError, match="the model changed"):
        bitfold.load(tmp_path / "model.safetensors", allow_import=[__name__])


def test_nan_that_only_the_data_provokes_is_reported(tmp_path, monkeypatch):
    codec = export_and_load(Bigram(), tmp_path)
    monkeypatch.setattr(Bigram, "features", lambda self, x: x / 0 * 0)
    with pytest.raises(ModelError, match="Bigram: its logits hold NaN"):
        codec.compress(TEXT)


def test_side_information(tmp_path):
    codec, data = export_and_load(Labelled(), tmp_path), b"\7" * 100
    blob = codec.compress(data, given=7)
    assert len(blob) < 40 < len(codec.compress(data, given=8))
    assert codec.decompress(blob, given=7) == data
    with pytest.raises(DamagedFileError, match="given"):
        codec.decompress(blob, given=8)
    for mismatched in ([7, 7], 7.5):
        with pytest.raises(InputError, match="expected given to be"):
            codec.compress(data, given=mismatched)


def test_constants_are_built_by_exact_operations_and_weights_by_any():
    def build():
        layer = nn.Linear(4, 4)
        nn.init.orthogonal_(layer.weight)
        nn.init.trunc_normal_(layer.bias)
        layer.register_buffer("table", torch.arange(999.0).sin(), persistent=False)
        return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)  # It copies the layer.

    live_model = build()
    with exact.building_mode():
        quantized_model = build()
    restore_weights(quantized_model, exact.freeze(live_model))
    with exact.exact_mode():
        expected = torch.arange(999.0).sin()
    assert torch.equal(quantized_model.layers[1].table, expected)
    assert not torch.equal(live_model.layers[1].table, expected)
    torch.testing.assert_close(
        quantized_model.state_dict(), live_model.state_dict(), rtol=0, atol=2**-15
    )


def test_freezing_keeps_ties_and_buffers_and_is_idempotent():
    def build():
        module = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5), nn.BatchNorm1d(5))
        module[1].weight = module[0].weight
        module.register_buffer("mask", torch.full((2, 2), -torch.inf).triu(1))
        module.register_buffer("flags", torch.rand(9) > 0.5)
        return module

    live_model = build()
    frozen = exact.freeze(live_model)
    quantized_model = restore_weights(build(), frozen)
    assert "1.weight" not in frozen
    assert all(array.dtype.kind == "i" for array in frozen.values())
    assert torch.equal(quantized_model.mask, live_model.mask)
    assert torch.equal(quantized_model.flags, live_model.flags)
    np.testing.assert_equal(exact.freeze(quantized_model), frozen)
