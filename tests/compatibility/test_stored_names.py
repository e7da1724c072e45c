"""Strings and indices that files store, which a change of Python names must leave as they are.

`test_released_runs.py` has those of checkpoints: the callback's key and state, the optimizers'
state keys, and the `_target_` paths.
"""

import json

import numpy as np
import pytest
import safetensors
import torch
from golden.case_types import FILES, load_codec

import bitfold
from bitfold.coding.container.header import CODERS, DTYPES
from bitfold.file_io.content import SOURCE_FORMATS
from bitfold.models.text.config import CONTEXTS

RELEASED_DTYPES = "|u1 |i1 |b1 <u2 <u4 <u8 <i2 <i4 <i8 >u2 >u4 >u8 >i2 >i4 >i8"
RELEASED_CONTEXTS = (
    "order0 order1 order2 order3 order4 order5 order6 order8 order12 order16 order24 word words2 "
    "words3 skip_word shape above skip_byte"
)
ARRAY_TYPE_OFFSET = 11  # In a version 1 header: after the magic, version, identity and flags.

# A golden model of each built-in class, and its family.
BUILT_IN_MODELS = {
    "text": "text",
    "records": "records",
    "gru": "rnn",
    "transformer": "transformer",
    "markov": "markov",
    "hmm": "hmm",
    "vae": "vae",
    "hierarchical_vae": "hierarchical_vae",
    "photo": "photo",
    "hyperprior": "hyperprior",
}


@pytest.mark.parametrize(
    ("table", "released_entries"),
    [
        (CODERS, "range ans huffman shannon bits_back two_part"),
        (DTYPES, RELEASED_DTYPES),
        (SOURCE_FORMATS, "array npy idx folder image"),
        (CONTEXTS, RELEASED_CONTEXTS),
    ],
    ids=["coders", "dtypes", "forms", "contexts"],
)
def test_indexed_table_starts_with_its_released_entries(table, released_entries):
    expected = released_entries.split()
    assert list(table)[: len(expected)] == expected


@pytest.mark.parametrize(("index", "dtype"), list(enumerate(RELEASED_DTYPES.split())))
def test_header_stores_a_dtype_under_its_released_index(index, dtype):
    blob = load_codec("adaptive").compress(np.ones(3, dtype))
    assert blob[ARRAY_TYPE_OFFSET] == index
    assert load_codec("adaptive").decompress(blob).dtype.str == dtype


def read_model_file(path):
    """Return the description and the set of tensor names of a model file."""
    with safetensors.safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["bitfold"]), set(file.keys())


@pytest.mark.parametrize("model", BUILT_IN_MODELS)
def test_new_export_has_the_released_metadata_arguments_and_tensor_names(model, tmp_path):
    checkpoint_path = FILES / model / "best.ckpt"
    bitfold.export(bitfold.load(checkpoint_path).file.float_model(), tmp_path / "new")
    description, names = read_model_file(tmp_path / "new")
    released_description, released_names = read_model_file(FILES / model / "model.safetensors")

    keys = {"format", "identity", "family", "revision", "arguments", "model_class"}
    assert description.keys() >= keys
    assert description["family"] == BUILT_IN_MODELS[model]
    assert description["arguments"] == released_description["arguments"]

    state_dict = torch.load(checkpoint_path, weights_only=True)["state_dict"]
    float_names = {f"float/{name.removeprefix('model.')}" for name in state_dict}
    frozen_names = {name for name in names if name.startswith("frozen/")}
    assert frozen_names
    assert names - frozen_names == float_names
    if description["revision"] == released_description["revision"]:
        assert frozen_names == released_names - float_names
