"""The long probe of users' models: stored outside the identity, and never reported as damage."""

import io
from dataclasses import replace

import pytest
import torch
from golden import own_models
from golden.case_types import FILES, OWN_MODULE, load_codec
from golden.inputs import draw_integers, draw_skewed

import bitfold
from bitfold.coding import container
from bitfold.coding.store.checkpoints import build_checkpoint_entry, extract_model_file
from bitfold.coding.store.model_file import METADATA_KEY, ModelFile, parse_model
from bitfold.coding.store.model_names import read_model
from bitfold.errors import ModelError
from bitfold.models import AutoregressiveModel

DATA = (bytes(5) + b"x") * 10


class PositionModel(AutoregressiveModel):
    """Predicts the byte 0, with a confidence that changes at `change_position`."""

    context = 64
    change_position = 1000
    failure_position = 1000

    def __init__(self):
        super().__init__()
        self.bias = torch.nn.Parameter(8 * (torch.arange(256) == 0).float())

    def step(self, previous, state):
        position = state or 0
        if position >= self.failure_position:
            raise IndexError("position is out of range")
        scale = 0.5 if position >= self.change_position else 1
        return (self.bias * scale).expand(len(previous), -1), position + 1


@pytest.fixture(scope="module")
def file():
    return ModelFile.from_model(PositionModel())


def read_header(blob):
    return next(container.Reader(io.BytesIO(blob)).read_members()).header


def test_model_files_and_checkpoints_store_it_outside_the_identity(file):
    checkpoint = {METADATA_KEY: build_checkpoint_entry(PositionModel()), "state_dict": {}}
    assert file.long_probe[:2] == bytes([64, 0])
    assert parse_model(file.to_bytes(), [__name__]).long_probe == file.long_probe
    assert extract_model_file(checkpoint, [__name__]).long_probe == file.long_probe
    assert replace(file, long_probe=b"").identity == file.identity
    assert not read_header(bitfold.Codec(file).compress(DATA)).probe


def test_a_malformed_long_probe_is_rejected(file):
    data = file.to_bytes().replace(file.long_probe.hex().encode(), b"no hex digit")
    with pytest.raises(ModelError, match="malformed"):
        parse_model(data, [__name__])


def test_a_late_change_is_found_on_loading(file, monkeypatch):
    monkeypatch.setattr(PositionModel, "change_position", 63)
    assert ModelFile.from_model(PositionModel()).identity == file.identity
    with pytest.raises(ModelError, match=r"the model changed.*PositionModel.*long probe"):
        bitfold.Codec(file)


def test_the_header_has_it_if_the_model_file_does_not(file, monkeypatch):
    released = replace(file, long_probe=b"")
    blob = bitfold.Codec(released).compress(DATA)
    assert read_header(blob).probe == file.long_probe
    monkeypatch.setattr(PositionModel, "change_position", 20)
    with pytest.raises(ModelError, match=r"the model changed.*PositionModel.*long probe"):
        bitfold.Codec(released).decompress(blob)


def test_a_file_without_any_long_probe_is_not_called_damaged(file, monkeypatch):
    blob = bitfold.Codec(file).compress(DATA)
    monkeypatch.setattr(PositionModel, "change_position", 20)
    with pytest.raises(ModelError, match=r"frame check passed.*PositionModel") as caught:
        bitfold.Codec(replace(file, long_probe=b"")).decompress(blob)
    assert "damage" not in str(caught.value)


def test_a_raised_context_is_no_change(file, monkeypatch):
    blob = bitfold.Codec(file).compress(DATA)
    monkeypatch.setattr(PositionModel, "context", 256)
    assert bitfold.Codec(file).decompress(blob) == DATA


def test_a_model_that_fails_late_in_its_context_still_codes_short_inputs(monkeypatch):
    monkeypatch.setattr(PositionModel, "failure_position", 30)
    codec = bitfold.Codec(ModelFile.from_model(PositionModel()))
    assert codec.decompress(codec.compress(DATA[:25])) == DATA[:25]


def test_a_latent_model_is_probed_on_more_items(monkeypatch):
    model = read_model(FILES / "latent/best.ckpt", [OWN_MODULE]).float_model()
    file, given = ModelFile.from_model(model), draw_integers(40, 3, 1)
    blob = load_codec("latent").compress(draw_skewed((40, 12), 5, 1), given=given)
    likelihood = own_models.Labelled.likelihood
    monkeypatch.setattr(
        own_models.Labelled,
        "likelihood",
        lambda self, latent, *rest: likelihood(self, latent * (1 + (len(latent) > 3)), *rest),
    )
    with pytest.raises(ModelError, match="long probe"):
        bitfold.Codec(file)
    with pytest.raises(ModelError, match="long probe"):
        load_codec("latent").decompress(blob, given=given)
