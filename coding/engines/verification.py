"""Decodes what a user-defined model encoded, since its code may keep state between calls.

A decoder can have state that differs from the encoder's in three ways: it calls the methods of a
latent model in another order, it lacks what the encoder's calls stored, and it may have decoded
other blocks before. A newly loaded engine exposes the first two, and the used engine the third.
"""

import hashlib
import pickle
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from bitfold.coding.engine import PROGRESS_CALLBACK, Engine, Options, StoredModel
from bitfold.errors import DamagedFileError, ModelError

MIN_SAMPLE_SYMBOLS = 1 << 16
SAMPLE_DIVISOR = 16  # A sample is at least this fraction (1 / divisor) of its block.


def verify_payload(
    engine: Engine,
    model_file: StoredModel,
    device: str,
    payload: bytes,
    block: np.ndarray,
    options: Options,
) -> None:
    """Check that a payload decodes with a new instance of the model.

    If the encoder's instance has the attributes of a new one, any state is outside the instance,
    and only a sample of a large block is decoded. Otherwise the full block is decoded, and the
    encoder's instance decodes a sample too.

    Args:
        engine: The engine that encoded `block`.
        file: The model file that `engine` was loaded from.
        device: The device of `engine`.
        payload: The result of `engine.encode(block, options)`.
        block: The symbols, of shape (rows, *row_shape).
        options: The options of the block.

    Raises:
        ModelError: The payload does not decode to `block`.
    """
    message = (
        f"{type(engine.module).__name__} does not decode what it encoded: it gives random output, "
        "or keeps state between calls; each method must depend only on its arguments and weights"
    )
    sample_size = max(MIN_SAMPLE_SYMBOLS, block.size // SAMPLE_DIVISOR)
    token = PROGRESS_CALLBACK.set(
        lambda fraction: None
    )  # The progress of the block is already at its end.
    try:
        # The new instance shares class attributes and global variables with the encoder's.
        engine.overwrite_model_state(payload, block, options)
        new_engine = type(engine)(
            model_file.replace_fields(long_probe=b""), device
        )  # `engine` passed that.
        checks = [(new_engine, sample_size)]
        if not _has_equal_state(engine.module, new_engine.module):
            checks = [(new_engine, block.size), (engine, sample_size)]
        is_valid = all(
            decoder.verify_sample(payload, block, options, size) for decoder, size in checks
        )
    except DamagedFileError as error:
        raise ModelError(message) from error
    except ModelError as error:
        raise ModelError(f"{message} ({error})") from error
    finally:
        PROGRESS_CALLBACK.reset(token)
    if not is_valid:
        raise ModelError(message)


def _has_equal_state(first: torch.nn.Module, second: torch.nn.Module) -> bool:
    """Return True only if all attributes are known to be equal. False costs only decoding time."""
    try:
        return _hash_state(first) == _hash_state(second)
    except Exception:  # An attribute's own pickling code can raise any type.
        return False


def _hash_state(module: torch.nn.Module) -> bytes:
    digest = hashlib.sha256()
    _TensorHashingPickler(SimpleNamespace(write=digest.update)).dump(module)
    return digest.digest()


class _TensorHashingPickler(pickle.Pickler):
    """Writes each tensor as a hash of its values, without its address or its cached forms."""

    def persistent_id(self, value: Any) -> str | None:
        if isinstance(value, type):  # By name alone, so that a local class is accepted.
            return f"{value.__module__}:{value.__qualname__}"
        if not isinstance(value, torch.Tensor):
            return None
        digest = hashlib.sha256(value.numpy(force=True).tobytes())
        return f"{value.dtype} {tuple(value.shape)} {digest.hexdigest()}"
