"""Freezes and loads a full module. A probe detects changes to a user-defined model's code."""

import hashlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bitfold.coding.engine import Probes, StoredModel
from bitfold.coding.exact.mode import UntrackedTensorGuard, building_mode, exact_mode
from bitfold.coding.exact.model_errors import wrap_model_errors
from bitfold.coding.exact.weights import freeze, get_frozen_specs, iterate_tensors, restore_weights
from bitfold.errors import ModelError

type Probe = Callable[[Any], Iterable[Tensor]]  # A model's outputs on fixed inputs.
PROBE_ARRAY_NAME = ":probe"  # The frozen array that holds their hash, so the identity covers it.


def compute_probe_digest(model: Any, probe: Probe) -> np.ndarray:
    """Return the SHA-256, as uint8 (32,), of the exact outputs of `probe` on the restored `model`.

    Raises:
        ModelError: The model failed, or an output holds NaN.
    """
    with wrap_model_errors(type(model).__name__):
        with exact_mode():
            outputs = [output + 0 for output in probe(model)]  # Drops the sign of a zero.
        digest = hashlib.sha256()
        for output in outputs:
            if output.isnan().any():
                raise ModelError("its output holds NaN")
            digest.update(output.numpy(force=True).tobytes())
    return np.frombuffer(digest.digest(), np.uint8)


def rebuild_quantized_model(model: Any) -> Any:
    """Rebuild `model` from its arguments and frozen weights, as a decoder does.

    Raises:
        ModelError: The rebuilt model has other shapes or constants.
    """
    with wrap_model_errors(type(model).__name__):
        with building_mode():
            quantized_model = type(model)(**model.arguments)
        if get_frozen_specs(quantized_model) != get_frozen_specs(model):
            raise ModelError("its constructor's arguments do not rebuild its weights' shapes")
        quantized_model = restore_weights(quantized_model, freeze(model))
        live_constants, stored = dict(iterate_tensors(model)), model.state_dict()
        for name, tensor in iterate_tensors(quantized_model):
            if name not in stored and not _is_close_constant(
                tensor, live_constants.get(name, tensor)
            ):
                raise ModelError(
                    f"its constant {name} comes out differently when it is rebuilt: register it "
                    "as a persistent buffer, so that the model file holds it"
                )
    return quantized_model


def _is_close_constant(rebuilt: Tensor, live: Tensor) -> bool:
    """Compare two constants. A table that has grown since construction is left to the probe."""
    a, b = [x.to("cpu", torch.complex64) for x in (rebuilt, live)]
    return rebuilt.shape != live.shape or torch.allclose(a, b, rtol=1e-2, atol=1e-2)


def probe_user_model(model: Any, probe: Probe) -> np.ndarray:
    """Return the frozen array `PROBE_ARRAY_NAME` of a user-defined float `model`.

    Raises:
        ModelError: The model cannot be rebuilt, or is not deterministic.
    """
    quantized_model = rebuild_quantized_model(model)

    def run_guarded_probe(quantized_model: Any) -> list[Tensor]:
        with UntrackedTensorGuard(quantized_model.state_dict().values()):
            return list(probe(quantized_model))

    digest = compute_probe_digest(quantized_model, run_guarded_probe)
    if not np.array_equal(digest, compute_probe_digest(quantized_model, probe)):
        raise ModelError(
            f"{type(model).__name__} gives random output, or keeps state between calls: "
            "the same input gave two results"
        )
    return digest


def load_module(model_file: StoredModel, device: str, probes: Probes | None = None) -> Any:
    """Return the model of `model_file` on `device`, ready for `exact_mode`.

    Raises:
        ModelError: The weights do not fit, or a user-defined model fails one of its `probes`.
    """
    if model_file.model_class is None or probes is None:
        model_file.validate_tensor_specs(get_frozen_specs(model_file.build_meta_model()))
        with building_mode():
            module = model_file.build_model()
        return restore_weights(module, model_file.frozen, device)

    with building_mode():  # The user has allowed this constructor, which need not run on meta.
        module = model_file.build_model()
    change_message = (
        f"the model changed: the code of {model_file.model_class} is not what it was exported with"
    )
    try:
        model_file.validate_tensor_specs(
            {**get_frozen_specs(module), PROBE_ARRAY_NAME: ((32,), np.uint8)}
        )
    except ModelError as error:
        raise ModelError(f"{change_message} ({error})") from error
    module = restore_weights(module, model_file.frozen, device)
    if not np.array_equal(
        model_file.frozen[PROBE_ARRAY_NAME], compute_probe_digest(module, probes.short)
    ):
        raise ModelError(
            f"{change_message}, and gives other outputs; restore that code to use this model"
        )
    if model_file.long_probe and model_file.long_probe != probes.long(
        module, model_file.long_probe
    ):
        raise ModelError(
            f"{change_message}, or a library that it calls is not, and it gives other outputs "
            "on the long "
            "probe; restore that code to use this model"
        )
    return module


def probe_live_model(model: Any, probes: Probes) -> bytes:
    """Return the long probe of a user-defined float `model`, as `load_module` will compute it."""
    quantized_model = rebuild_quantized_model(model)
    compute_probe_digest(quantized_model, probes.short)  # The same calls in the same order.
    return probes.long(quantized_model, b"")


def probe_model_file(model_file: StoredModel, probes: Probes, reference: bytes = b"") -> bytes:
    """Return the long probe of a user-defined model under the current code of its class.

    Args:
        model_file: The model. Its own `long_probe` is ignored.
        probes: Those of the model's engine.
        reference: See `Probes.long`.

    Raises:
        ModelError: The class cannot be imported, or fails the short probe.
    """
    module = load_module(model_file.replace_fields(long_probe=b""), "cpu", probes)
    return probes.long(module, reference)
