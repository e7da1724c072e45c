"""The long probe: a digest of a model's exact outputs far into its context.

The short probe is part of a model's identity, so it cannot be extended. The long probe is stored
outside the identity. Its bytes are the input's length, as a little-endian uint16, and then the
first bytes of the SHA-256 of the outputs.
"""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import suppress

import torch
from torch import Tensor

from bitfold.coding.exact.mode import exact_mode
from bitfold.coding.exact.model_errors import wrap_model_errors
from bitfold.coding.exact.tensors import use_single_torch_thread
from bitfold.errors import ModelError
from bitfold.models.autoregressive import AutoregressiveModel
from bitfold.models.base import get_model_device

_LENGTH_BYTES, _DIGEST_BYTES = 2, 4
_MAX_STEP_COUNT = 512  # Every load of a user's model takes this many steps of one lane.


def compute_autoregressive_probe(model: AutoregressiveModel, reference: bytes) -> bytes:
    """Run the long probe of a user-defined autoregressive model.

    Args:
        model: A model that is ready for `exact_mode`.
        reference: A stored probe that the result will be compared with, or b"". Its step count is
            used, so a change to the class's `context` alone does not change the result.

    Returns:
        The bytes that a model file or a header stores.
    """
    stored_length = int.from_bytes(reference[:_LENGTH_BYTES], "little")
    step_count = max(1, min(stored_length or model.context, _MAX_STEP_COUNT))
    return hash_outputs(step_count, _generate_logits(model, step_count))


def hash_outputs(input_length: int, outputs: Iterable[Tensor]) -> bytes:
    """Evaluate the lazy iterable `outputs` under `exact_mode`, and return it as a long probe.

    A model that fails on a long input can still code short ones, so a failure only ends the
    sequence of outputs.

    Args:
        input_length: The number of positions or items that `outputs` covers, below 65,536.
        outputs: The model's outputs, of any shapes.
    """
    tensors = []
    with (
        use_single_torch_thread(),
        suppress(ModelError),
        wrap_model_errors("the long probe"),
        exact_mode(),
    ):
        for output in outputs:
            tensors.append(output + 0)  # Adding 0 drops the sign of a zero.
    digest = hashlib.sha256()
    for tensor in tensors:  # The bit pattern of a NaN differs between devices.
        digest.update(tensor.nan_to_num().numpy(force=True).tobytes())
    return input_length.to_bytes(_LENGTH_BYTES, "little") + digest.digest()[:_DIGEST_BYTES]


def create_probe_symbols(model: AutoregressiveModel, count: int) -> Tensor:
    """Return `start_symbol` and then fixed pseudo-random symbols, as int64 (count, 1)."""
    indices = torch.arange(count, device=get_model_device(model))
    symbols = (indices * indices * 2654435761 >> 13) % model.alphabet_size
    symbols[0] = model.start_symbol
    return symbols[:, None]


def _generate_logits(model: AutoregressiveModel, step_count: int) -> Iterator[Tensor]:
    given = model.example_given(1).to(get_model_device(model)) if model.conditional else None
    state = None
    for previous in create_probe_symbols(model, step_count):
        logits, state = model.run_step(previous.clone(), state, given)
        yield logits
