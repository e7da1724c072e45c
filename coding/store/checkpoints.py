"""Reads Lightning checkpoints, each of which contains its frozen model file."""

import warnings
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from bitfold.coding.store.model_file import (
    METADATA_KEY,
    ModelFile,
    filter_by_prefix,
    parse_model,
    to_arrays,
)
from bitfold.errors import FormatError
from bitfold.file_io.paths import PathLike

_CHECKPOINT_PREFIX = "model."  # Of the model's tensors in a checkpoint's state dict.
_MAX_SHARING_RATIO = 64  # The maximum ratio of the tensors' total size to the file's size.


def build_checkpoint_entry(model: Any) -> Any:
    """Return the stripped model file of `model` as a uint8 tensor, for the key `METADATA_KEY`."""
    import torch

    data = ModelFile.from_model(model).strip_weights().to_bytes()
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def read_checkpoint(path: PathLike) -> dict[str, Any]:
    """Load the checkpoint at `path`, reading only tensors and plain containers.

    Raises:
        FormatError: It is not a checkpoint of bitfold's training, or is damaged.
    """
    import torch

    try:
        with warnings.catch_warnings(action="ignore"):  # torch warns of some damage, then raises.
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # torch raises many types for a foreign or damaged archive.
        raise FormatError("not a bitfold checkpoint, or a damaged one") from error
    entries = checkpoint if isinstance(checkpoint, dict) else {}
    model, state = entries.get(METADATA_KEY), entries.get("state_dict")
    if not (torch.is_tensor(model) and isinstance(state, dict)):
        raise FormatError("not a bitfold checkpoint")
    # Broadcast or shared tensors take no memory until they are copied.
    tensor_bytes = sum(
        tensor.numel() * tensor.element_size()
        for tensor in (model, *state.values())
        if torch.is_tensor(tensor)
    )
    if tensor_bytes > _MAX_SHARING_RATIO * Path(path).stat().st_size:
        raise FormatError("the checkpoint is damaged: its tensors are far larger than the file")
    return entries


def extract_model_file(checkpoint: dict[str, Any], allow_import: Collection[str] = ()) -> ModelFile:
    """Return the model file in `checkpoint`, with the checkpoint's float weights.

    `allow_import` and the errors are those of `parse_model`.
    """
    try:
        data = checkpoint[METADATA_KEY].numpy().tobytes()
        float_weights = to_arrays(filter_by_prefix(_CHECKPOINT_PREFIX, checkpoint["state_dict"]))
    except (AttributeError, TypeError, RuntimeError) as error:
        raise FormatError("not a bitfold checkpoint") from error
    return replace(parse_model(data, allow_import), float_weights=float_weights)
