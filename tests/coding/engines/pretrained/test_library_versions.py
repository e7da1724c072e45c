"""Pretrained models across versions of `transformers`, shard indexes, and the cache size."""

import io
import json
import pickle
import shutil
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
from golden.case_types import FILES, load_codec
from golden.cases_pretrained import ARCHITECTURES, LIBRARY_VERSIONS, get_long_text
from golden.inputs import generate_text

import bitfold
from bitfold import cli
from bitfold.coding import container
from bitfold.coding.engine import Options
from bitfold.errors import DamagedFileError, ModelError, WrongModelError
from bitfold.models.pretrained.library_versions import select_arithmetic

transformers = pytest.importorskip("transformers")

from bitfold.coding.engines.pretrained import files  # noqa: E402
from bitfold.models.pretrained import model  # noqa: E402

INDEX = "model.safetensors.index.json"


def read_member(blob):
    return next(container.Reader(io.BytesIO(blob)).read_members())


def read_golden_member(model_type, version):
    return read_member((FILES / f"long-{model_type}/transformers-{version}.bf").read_bytes())


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_golden_payloads_differ_exactly_where_the_library_changed(model_type):
    old, new = (read_golden_member(model_type, version) for version in LIBRARY_VERSIONS)
    old_block, new_block = (next(member.frames).block for member in (old, new))
    assert not old_block.is_stored
    assert not old.header.probe
    is_equal = old_block.payload == new_block.payload
    assert is_equal == (model_type in ("gpt2", "opt", "bloom"))


@pytest.mark.parametrize(
    ("change", "model_type", "last_version", "next_version"),
    [
        ("default_rotary_fraction", "gpt_neox", "5.4.0", "5.5.0"),
        ("matmul_angles", "llama", "5.18.0", "5.19.0"),
        ("uncapped_sdpa", "gemma2", "5.20.2", "5.21.0"),
        ("eager_division", "gptj", "5.23.0", "5.24.0"),
    ],
)
def test_each_old_arithmetic_ends_at_its_version(change, model_type, last_version, next_version):
    versions = ["5.0.0rc1", last_version, next_version, "5.100.0", "6.0.0", ""]
    selected = [
        element for element in versions if getattr(select_arithmetic(element, model_type), change)
    ]
    assert selected == versions[:2]


def test_cli_decodes_members_of_both_arithmetics_with_different_identities(tmp_path):
    directory = FILES / "long-qwen2"
    blobs = [
        (directory / f"transformers-{element}.bf").read_bytes() for element in LIBRARY_VERSIONS
    ]
    assert len({read_member(blob).header.identity for blob in blobs}) == 2
    source, output = tmp_path / "joined.bf", tmp_path / "restored"
    source.write_bytes(b"".join(blobs))
    assert cli.main(["decompress", "-m", f"hf:{directory}", str(source), "-o", str(output)]) == 0
    assert output.read_bytes() == 2 * get_long_text("qwen2")
    with pytest.raises(WrongModelError):
        load_codec("long-phi").decompress(blobs[0])


def change_late_positions(monkeypatch):
    """Imitate a release of the library that differs only beyond the short probe."""
    embedding_class = transformers.models.qwen2.modeling_qwen2.Qwen2RotaryEmbedding
    forward = embedding_class.forward
    monkeypatch.setattr(
        embedding_class,
        "forward",
        lambda self, x, position_ids: forward(self, x, position_ids + (position_ids > 20)),
    )


def test_a_changed_library_is_named_by_its_version(monkeypatch):
    name = f"hf:{FILES / 'long-qwen2'}"
    codec = bitfold.load(name, threads=1)
    long_blob, short_blob, pickled = (
        codec.compress(generate_text(100)),
        codec.compress(generate_text(20)),
        pickle.dumps(codec),
    )
    change_late_positions(monkeypatch)
    changed = bitfold.load(name, threads=1)
    assert changed.file.identity == codec.file.identity
    assert changed.decompress(short_blob) == generate_text(20)
    with pytest.raises(ModelError, match=f"long probe differs.*{transformers.__version__}"):
        changed.decompress(long_blob)
    with pytest.raises(ModelError, match=r"written under transformers 5\.0\.0") as caught:
        changed.decompress((FILES / "long-qwen2/transformers-5.0.0.bf").read_bytes())
    assert "damage" not in str(caught.value)
    with pytest.raises(ModelError, match="same version of transformers"):
        pickle.loads(pickled)


def test_a_malformed_block_is_damage_if_version_and_probe_match():
    codec = load_codec("long-gpt2")
    member = read_member(codec.compress(generate_text(30)))
    frames = [replace(frame, content_checksum=0) for frame in member.frames]
    with pytest.raises(DamagedFileError, match="damaged"):
        codec.restore_member(replace(member, frames=iter(frames)))


def test_head_dim_bounds_new_lanes_and_released_lanes_still_decode(monkeypatch):
    writer = load_codec("long-qwen3").engine  # With the default bound on the cache.
    floats_per_lane = 2 * 512 * 16  # Keys and values of one head of 16, in one layer.
    monkeypatch.setattr(model, "_CACHE_FLOATS", 2 * floats_per_lane)
    engine = bitfold.load(f"hf:{FILES / 'long-qwen3'}", threads=1).engine
    assert (engine.model.max_lanes, engine.model.released_max_lanes) == (2, 4)

    # A lane bound does not depend on the lane length, so short lanes give four of them quickly.
    block = np.frombuffer(generate_text(40), np.uint8)
    token_count = len(writer.vocabulary.encode(block.tobytes()))
    monkeypatch.setattr(writer.lane_coder, "_context", -(-token_count // 4))
    payload = writer.encode(block, Options("range")).payload
    released = Options("range", writer_model_name="hf:long-qwen3, transformers 5.27.1")
    assert engine.decode(payload, block.shape, released).tobytes() == block.tobytes()
    with pytest.raises(DamagedFileError, match="4 lanes"):
        engine.decode(payload, block.shape, replace(released, writer_probe=b"any"))


@pytest.fixture
def sharded(tmp_path):
    """A golden model in two shards whose names only the index gives."""
    directory = shutil.copytree(FILES / "long-llama", tmp_path / "sharded")
    weights = safetensors.torch.load((directory / "model.safetensors").read_bytes())
    (directory / "model.safetensors").unlink()
    weight_map = {key: f"part[{index % 2}].safetensors" for index, key in enumerate(weights)}
    for shard in set(weight_map.values()):
        tensors = {key: weights[key] for key in weights if weight_map[key] == shard}
        safetensors.torch.save_file(tensors, directory / shard)
    (directory / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    return directory


def test_the_index_names_the_shards(sharded):
    assert bitfold.load(f"hf:{sharded}").file.identity == load_codec("long-llama").file.identity


def test_indexed_shards_are_fetched_from_the_same_commit(sharded, tmp_path, monkeypatch):
    snapshot, revisions = tmp_path / "0123abc", []
    snapshot.mkdir()

    def download_snapshot(repository, revision, allow_patterns):
        revisions.append(revision)
        for path in (path for pattern in allow_patterns for path in sharded.glob(pattern)):
            shutil.copy(path, snapshot)
        return str(snapshot)

    monkeypatch.setattr(files.huggingface_hub, "snapshot_download", download_snapshot)
    assert (
        bitfold.load("hf:owner/model@main").file.identity == load_codec("long-llama").file.identity
    )
    assert revisions == ["main", "0123abc", "0123abc"]


def test_an_index_does_not_change_the_identity_of_complete_standard_shards(sharded):
    shutil.copy(FILES / "long-llama/model.safetensors", sharded / "model-1-of-1.safetensors")
    shutil.copy(FILES / "long-gpt2/model.safetensors", sharded / "part[0].safetensors")
    assert bitfold.load(f"hf:{sharded}").file.identity == load_codec("long-llama").file.identity


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ([], "not a JSON object"),
        ({"weight_map": {"a": []}}, "not a JSON object"),
        ({"weight_map": {"a": 1}}, "lists the shard 1"),
        ({"weight_map": {"a": "../a.safetensors"}}, "in the model's directory"),
        ({"weight_map": {"a": "pytorch_model.bin"}}, "name of a .safetensors file"),
        ({"weight_map": {"a": "absent.safetensors"}}, "has no absent.safetensors"),
    ],
)
def test_a_malformed_index_is_rejected(sharded, index, message):
    (sharded / INDEX).write_text(json.dumps(index))
    with pytest.raises(ModelError, match=message):
        bitfold.load(f"hf:{sharded}")
