"""Write the missing files of `compatibility.lane_bounds`, with the release that `bitfold` imports.

The committed files are from commit ecafb7c, whose internals this script uses. With that commit
checked out as RELEASE/bitfold, run this in `tests`:

    PYTHONPATH=RELEASE python -m compatibility.write_lane_bounds
"""

import lzma
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from compatibility.lane_bounds import CASES, DIRECTORY, load_codec

from bitfold.coding.engines.autoregressive.stepper import Stepper
from bitfold.coding.engines.classical import ClassicalEngine
from bitfold.coding.lanes import Lanes
from bitfold.coding.model_file import ModelFile
from bitfold.errors import DamagedFileError
from bitfold.models.markov import MarkovModel
from bitfold.models.rnn import RecurrentModel
from bitfold.models.transformer import TransformerModel


@torch.no_grad()
def build_constant_model(model_class, alphabet_size, **arguments):
    """Return a model that predicts the first four symbols, and whose weights compress well."""
    model = model_class(alphabet_size=alphabet_size, domain="sequence", **arguments)
    for name, parameter in model.named_parameters():
        parameter.zero_()
        if name.endswith("bias") and parameter.shape == (alphabet_size,):
            parameter[:4] = 16
    return model


def build_models():
    return {
        "markov-4096-symbols": MarkovModel(
            alphabet_size=4096, domain="sequence", order=0, concentration=1.0, adaptive=True
        ),
        "rnn-65536-symbols": build_constant_model(RecurrentModel, 65536, embedding=1, width=1),
        "transformer-2048-window": build_constant_model(
            TransformerModel, 5, width=16, depth=8, heads=8, window=2048
        ),
    }


def compress_with_counts(codec, data, lane_count, group_count):
    """Compress `data` with these counts in place of the encoder's own."""

    def split_into_groups(stepper, symbols):
        parts = np.array_split(symbols, group_count)
        return [Lanes.of(part, lane_count, stepper.network.alphabet_size) for part in parts]

    with (
        mock.patch("bitfold.coding.engines.text.engine.lane_count", return_value=lane_count),
        mock.patch.object(ClassicalEngine, "_lanes_for", return_value=lane_count),
        mock.patch.object(Stepper, "cut", split_into_groups),
    ):
        return codec.compress(data)


def write_case(path, case, codec):
    """Write `path`, after checking that the release decodes it and rejects the next count."""
    blob = compress_with_counts(codec, case.data, case.lane_count, case.group_count)
    assert list(codec.decompress(blob)) == list(case.data)
    counts = case.lane_count + case.excess[0], case.group_count + case.excess[1]
    excessive = compress_with_counts(codec, case.data, *counts)
    with pytest.raises(DamagedFileError, match="and the model takes"):
        codec.decompress(excessive)
    path.write_bytes(blob)


def main():
    DIRECTORY.mkdir(parents=True, exist_ok=True)
    for name, model in build_models().items():
        if not (path := DIRECTORY / f"{name}.safetensors.xz").exists():
            path.write_bytes(lzma.compress(ModelFile.from_model(model).stripped().to_bytes()))
    with tempfile.TemporaryDirectory() as directory:
        for name, case in CASES.items():
            if not (path := DIRECTORY / f"{name}.bf").exists():
                write_case(path, case, load_codec(case.model, Path(directory)))


if __name__ == "__main__":
    main()
