"""Pretrained language models, with tiny ones made on the spot."""

import json
import pickle
import shutil
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import example, given, strategies
from support import generate_prose

import bitfold
from bitfold.errors import DamagedFileError, InputError, MissingExtraError, ModelError

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

from bitfold.file_io.tokens import Vocabulary  # noqa: E402
from bitfold.models.pretrained.model import build_network_config  # noqa: E402

SIZE = 300
IRREGULAR_BYTES = (
    "The ﬁrst  Café, cafe\u0301 ▁x <s>\r\n\0\t😀".encode()
    + b"\xff\xc3 \xed\xa0\x80"
    + generate_prose(90)
)


def make_tokenizer(byte_level):
    """One that normalises, adds a space, and lacks most single bytes."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.normalizer = tokenizers.normalizers.NFKC()
    variants = tokenizers.pre_tokenizers
    tokenizer.pre_tokenizer = variants.ByteLevel() if byte_level else variants.Metaspace()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=SIZE - 5, special_tokens=["<s>"], show_progress=False
    )
    tokenizer.train_from_iterator([generate_prose(5000).decode()], trainer)
    return tokenizer


VOCABULARIES = [Vocabulary(make_tokenizer(kind).to_str().encode(), SIZE) for kind in (True, False)]


@pytest.fixture(scope="module", params=["llama", "gpt2"])
def directory(request, tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"vocab_size": SIZE, "max_position_embeddings": 12, "initializer_range": 0.1}
    sizes |= {"bos_token_id": 0, "eos_token_id": 0}
    llama = request.param == "llama"
    sizes |= {"num_key_value_heads": 2, "intermediate_size": 40} if llama else {}
    config = transformers.AutoConfig.for_model(request.param, **sizes)
    network = transformers.AutoModelForCausalLM.from_config(config)
    path = tmp_path_factory.mktemp("models") / request.param
    network.to(torch.bfloat16 if llama else torch.float32).save_pretrained(path)
    make_tokenizer(not llama).save(str(path / "tokenizer.json"))
    return path


@pytest.fixture(scope="module")
def codec(directory):
    return bitfold.load(f"hf:{directory}", threads=1)


@given(strategies.lists(strategies.binary() | strategies.text().map(str.encode)).map(b"".join))
@example(IRREGULAR_BYTES)
@example(bytes(range(256)))
def test_tokens_spell_any_bytes(data):
    for vocabulary in VOCABULARIES:
        assert vocabulary.decode(vocabulary.encode(data)) == data


def test_ordinary_text_keeps_its_long_tokens():
    for vocabulary in VOCABULARIES:
        assert len(vocabulary.encode(b"\xff" + generate_prose(1000))) < 500


def test_text_costs_what_the_float_model_says(codec):
    block = np.frombuffer(generate_prose(600), np.uint8)
    estimate = codec.engine.estimate_rate(None, block, codec.options())
    assert estimate.rounded_bits == pytest.approx(estimate.model_bits, rel=1e-3)
    assert estimate.symbol_bits.shape == block.shape


def test_irregular_bytes_round_trip(codec):
    block, options = np.frombuffer(IRREGULAR_BYTES, np.uint8), codec.options()
    payload = codec.engine.encode(block, options).payload
    assert codec.engine.decode(payload, block.shape, options).tobytes() == IRREGULAR_BYTES
    for malformed in (b"", b"\xff\xff\xff" + payload[3:], b"\1\0\0" + payload[3:]):
        with pytest.raises(DamagedFileError):
            codec.engine.decode(malformed, block.shape, options)


def test_a_file_names_the_model_and_not_its_path(codec, directory):
    data = generate_prose(600)
    blob = codec.compress(data)
    assert len(blob) < len(data)
    assert f"hf:{directory.name}, transformers {transformers.__version__}".encode() in blob
    assert directory.parent.name.encode() not in blob
    assert pickle.loads(pickle.dumps(codec)).decompress(blob) == data


def rewrite_weights(directory, change):
    weights = safetensors.torch.load((directory / "model.safetensors").read_bytes())
    change(weights, max(name for name in weights if "norm" in name or "ln_" in name))
    safetensors.torch.save_file(weights, directory / "model.safetensors")


def test_the_identity_covers_weights_tokenizer_and_code(codec, directory, tmp_path, monkeypatch):
    copy = shutil.copytree(directory, tmp_path / "copy")

    def identity():
        return bitfold.load(f"hf:{copy}").file.identity

    seen = [identity()]
    assert seen == [codec.file.identity]
    rewrite_weights(copy, lambda weights, name: weights[name].mul_(2))
    seen.append(identity())
    make_tokenizer(directory.name == "llama").save(str(copy / "tokenizer.json"))
    seen.append(identity())
    monkeypatch.setattr(torch.nn.Embedding, "forward", lambda self, x: 2 * self.weight[x])
    assert len({*seen, identity()}) == 4
    with pytest.raises(ModelError, match="the model changed"):
        pickle.loads(pickle.dumps(codec))


def test_pickles_foreign_code_and_missing_weights_are_rejected(directory, tmp_path):
    copy = shutil.copytree(directory, tmp_path / "copy")
    rewrite_weights(copy, dict.pop)
    with pytest.raises(ModelError, match="its weights lack"):
        bitfold.load(f"hf:{copy}")
    (copy / "config.json").write_text('{"model_type": "mine", "auto_map": {"AutoConfig": "a.B"}}')
    with pytest.raises(ModelError, match="runs no code"):
        bitfold.load(f"hf:{copy}")
    (copy / "model.safetensors").rename(copy / "pytorch_model.bin")
    with pytest.raises(ModelError, match="no pickled weights"):
        bitfold.load(f"hf:{copy}")
    with pytest.raises(InputError, match="not a directory"):
        bitfold.load(f"hf:{tmp_path}/absent")


def test_a_config_cannot_choose_a_kernel_from_the_hub(directory):
    config = json.loads((directory / "config.json").read_text())
    config |= dict.fromkeys(["attn_implementation", "_attn_implementation_internal"], "some/kernel")
    assert build_network_config(config)._attn_implementation == "sdpa"


def test_a_missing_extra_names_the_install_command(monkeypatch):
    monkeypatch.delitem(sys.modules, "bitfold.coding.engines.pretrained.engine", raising=False)
    monkeypatch.delitem(sys.modules, "bitfold.coding.store.pretrained", raising=False)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(MissingExtraError, match=r"pip install '.\[lm\]'"):
        bitfold.load("hf:any")
