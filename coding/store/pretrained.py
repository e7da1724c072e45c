"""Building a model file from a pretrained language model's published files."""

import json
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

# Importing the engine raises `MissingExtraError` if the libraries of the later imports are absent.
from bitfold.coding.engines.pretrained.engine import (
    LIBRARY_VERSION,
    MissingWeightsError,
    PretrainedEngine,
    add_probes,
)
from bitfold.coding.engines.pretrained.files import (
    CONFIG,
    TOKENIZER,
    fetch_indexed_shards,
    find_standard_shards,
    locate_model,
)
from bitfold.coding.engines.provenance import LIBRARY_SEPARATOR
from bitfold.coding.exact.model_errors import wrap_model_errors
from bitfold.coding.store.model_file import ModelFile
from bitfold.errors import ModelError
from bitfold.file_io.tokens import Vocabulary
from bitfold.models.pretrained.model import build_network_config

_BIT_PATTERNS = {"float32": torch.int32, "bfloat16": torch.int16, "float16": torch.int16}


def read_pretrained(name: str) -> ModelFile:
    """Fetch the model `name`, or find it in the cache or a directory. Only data is ever read.

    Args:
        name: `hf:NAME`, `hf:NAME@REVISION` or `hf:DIRECTORY`, or a name that a header records.

    Raises:
        InputError: The model cannot be found or fetched.
        ModelError: A file is missing or malformed, or the network is not supported.
    """
    location = name.removeprefix("hf:").partition(LIBRARY_SEPARATOR)[0]
    directory, public_name = locate_model(location)
    shards = find_standard_shards(directory)
    # The index is read only if the standard shards are incomplete. It may list further tensors,
    # such as a draft head, and released identities do not cover those.
    try:
        return _read_files(name, directory, shards, public_name)
    except MissingWeightsError:
        indexed_shards = fetch_indexed_shards(location, directory)
        if set(indexed_shards) <= set(shards):
            raise
    return _read_files(name, directory, sorted({*shards, *indexed_shards}), public_name)


def _read_files(name: str, directory: Path, shards: list[Path], public_name: str) -> ModelFile:
    public_name += LIBRARY_SEPARATOR + LIBRARY_VERSION
    for file_name in (CONFIG, TOKENIZER):
        if not (directory / file_name).is_file():
            raise ModelError(f"{name} has no {file_name}")
    if not shards:
        raise MissingWeightsError(
            f"{name} has no model.safetensors, and bitfold loads no pickled weights"
        )
    with wrap_model_errors(name):
        config = json.loads((directory / CONFIG).read_bytes())
        definition = (directory / TOKENIZER).read_bytes()
        vocabulary = Vocabulary(definition, build_network_config(config).vocab_size)
        frozen = {TOKENIZER: np.frombuffer(definition, np.uint8)}
        for shard in shards:
            for key, tensor in safetensors.torch.load_file(shard).items():
                dtype_name = str(tensor.dtype).removeprefix("torch.")
                frozen[f"{dtype_name}/{key}"] = tensor.view(
                    _BIT_PATTERNS.get(dtype_name, tensor.dtype)
                ).numpy()
        arguments = {"config": config, "escapes": vocabulary.escape_count}
        model_file = ModelFile(
            "pretrained", PretrainedEngine.revision, arguments, frozen, public_name=public_name
        )
    return add_probes(model_file, vocabulary, name)
