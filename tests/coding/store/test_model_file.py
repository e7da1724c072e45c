import json
import sys
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
import torch
from small_codecs import get_byte_model
from support import generate_prose

import bitfold
from bitfold.coding.store.checkpoints import build_checkpoint_entry
from bitfold.coding.store.model_file import parse_model
from bitfold.coding.store.model_names import read_model
from bitfold.errors import FormatError, InputError, ModelError, OutputError


def replace_metadata(file, **changes):
    data = file.to_bytes()
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    metadata = json.loads(header["__metadata__"]["bitfold"]) | changes
    return safetensors.numpy.save(safetensors.numpy.load(data), {"bitfold": json.dumps(metadata)})


def test_an_export_a_stripped_one_and_a_checkpoint_write_the_same_bytes(tmp_path):
    model = get_byte_model().float_model()
    bitfold.export(model, tmp_path / "full")
    bitfold.export(model, tmp_path / "stripped", strip=True)
    state = {f"model.{name}": tensor for name, tensor in model.state_dict().items()}
    torch.save(
        {"bitfold": build_checkpoint_entry(model), "state_dict": state}, tmp_path / "checkpoint"
    )
    assert (
        len({bitfold.load(path).compress(generate_prose(50)) for path in tmp_path.iterdir()}) == 1
    )
    assert (tmp_path / "stripped").stat().st_size < (tmp_path / "full").stat().st_size
    with pytest.raises(ModelError, match="stripped"):
        read_model(tmp_path / "stripped").float_model()


def test_only_force_replaces_another_model(tmp_path):
    first, second = (get_byte_model(seed).float_model() for seed in (0, 1))
    for _ in range(2):
        bitfold.export(first, tmp_path / "model")
    with pytest.raises(OutputError, match="would be lost"):
        bitfold.export(second, tmp_path / "model")
    assert read_model(tmp_path / "model").identity == get_byte_model(0).identity
    bitfold.export(second, tmp_path / "model", force=True)
    assert read_model(tmp_path / "model").identity == get_byte_model(1).identity


def test_the_identity_covers_all_that_decides_the_bytes():
    file = get_byte_model()
    variants = [
        file,
        replace(file, family="hmm"),
        replace(file, revision=file.revision + 1),
        replace(file, arguments=file.arguments | {"adaptive": True}),
        replace(file, frozen=file.frozen | {"counts": file.frozen["counts"] + 1}),
    ]
    assert len({variant.identity for variant in variants}) == len(variants)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"format": 2}, "newer"),
        ({"family": "os:system"}, "does not know"),
        ({"format": 0}, "malformed"),
        ({"revision": 0}, "malformed"),
        ({"revision": 99}, "revision 99"),
        ({"arguments": []}, "malformed"),
        ({"model_class": "os:system"}, "malformed"),
        ({"identity": "0" * 12}, "do not match its identity"),
    ],
)
def test_a_malformed_description_is_rejected(changes, cause):
    with pytest.raises((FormatError, ModelError), match=cause):
        parse_model(replace_metadata(get_byte_model(), **changes))


def test_a_class_is_imported_only_if_its_module_is_allowed(tmp_path, monkeypatch):
    (tmp_path / "stranger.py").write_text("Model = int\n")
    monkeypatch.syspath_prepend(tmp_path)
    data = replace(
        get_byte_model(), family="latent", revision=1, model_class="stranger:Model"
    ).to_bytes()
    for allowed in ([], ["strange"], ["stranger.inner"]):
        with pytest.raises(ModelError, match="--allow-import stranger"):
            parse_model(data, allowed)
    assert "stranger" not in sys.modules
    with pytest.raises(ModelError, match="does not derive"):
        parse_model(data, ["stranger"]).build_model()


class PicklePayload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_checkpoint_runs_no_code(tmp_path):
    torch.save(
        {"bitfold": PicklePayload(tmp_path / "sprung"), "state_dict": {}}, tmp_path / "checkpoint"
    )
    with pytest.raises(FormatError, match="not a bitfold checkpoint"):
        read_model(tmp_path / "checkpoint")
    assert not (tmp_path / "sprung").exists()


def test_a_file_that_is_no_model_is_named(tmp_path):
    for data in (b"", b"plain text", safetensors.numpy.save({"w": np.zeros(2)})):
        (tmp_path / "file").write_bytes(data)
        with pytest.raises(FormatError, match="file: not a bitfold model"):
            read_model(tmp_path / "file")
    with pytest.raises(InputError, match="absent"):
        read_model(tmp_path / "absent")
    with pytest.raises(InputError, match="no model shipped:absent; this bitfold has shipped:text"):
        read_model("shipped:absent")


@pytest.mark.parametrize("count", [1, 1000])
def test_a_small_checkpoint_cannot_ask_for_much_memory(count, tmp_path):
    weight = torch.zeros(1 << 16) if count > 1 else torch.zeros(1).expand(1 << 33)
    state = {f"model.{index}": weight for index in range(count)}
    entry = build_checkpoint_entry(get_byte_model().float_model())
    torch.save({"bitfold": entry, "state_dict": state}, tmp_path / "checkpoint")
    with pytest.raises(FormatError, match="far larger than the file"):
        read_model(tmp_path / "checkpoint")
