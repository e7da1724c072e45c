"""Conversion of a module's state to integer arrays, and back to a module for coding."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from bitfold.coding.exact import matrices
from bitfold.coding.exact.matrices import ArraySpecs
from bitfold.coding.exact.products import mark_constant
from bitfold.errors import ModelError
from bitfold.models.torch_private import get_user_attributes, tree_leaves


def validate_submodules(module: nn.Module) -> None:
    """Raise `ModelError` if `module` has a TorchScript or lazy layer, which is unsupported."""
    for path, submodule in module.named_modules():
        name = f"{type(module).__name__}'s layer {path}"
        if isinstance(submodule, torch.jit.ScriptModule):
            raise ModelError(
                f"{name} is TorchScript, which may fuse operations: use the module as it was "
                "before torch.jit.script or torch.jit.trace"
            )
        if isinstance(submodule, LazyModuleMixin):
            raise ModelError(
                f"{name} is lazy, so the constructor does not determine its shape: use "
                f"{type(submodule).__name__.removeprefix('Lazy')}, and give it "
                "the size of its input"
            )


def _collect_state(module: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and persistent buffers. A tied weight has only its first name."""
    entries_by_id: dict[int, tuple[str, Tensor]] = {}
    validate_submodules(module)
    for name, tensor in module.state_dict(keep_vars=True).items():
        if name.endswith("_extra_state"):
            raise ModelError(
                f"{type(module).__name__}'s {name} cannot be stored: keep it in a buffer, or in "
                "an argument of the constructor"
            )
        entries_by_id.setdefault(id(tensor), (name, tensor))
    return {
        name: torch.view_as_real(x) if x.is_complex() else x for name, x in entries_by_id.values()
    }


def _is_matrix(tensor: Tensor) -> bool:
    """Return whether `tensor` is stored as int16. Vectors and buffers keep all 32 bits."""
    has_rows = tensor.dim() > 1 and tensor.numel() > 0
    return has_rows and isinstance(tensor, nn.Parameter) and tensor.is_floating_point()


def get_frozen_specs(module: nn.Module) -> ArraySpecs:
    """Return the shapes and dtypes of `freeze(module)`. `module` may be on the meta device."""
    specs: dict[str, Any] = {}
    for name, tensor in _collect_state(module).items():
        if _is_matrix(tensor):
            specs.update(matrices.get_array_specs(name, tuple(tensor.shape)))
        else:
            specs[name] = (tensor.numel(),), np.int32 if tensor.is_floating_point() else np.int64
    return specs


def freeze(module: nn.Module) -> dict[str, np.ndarray]:
    """Return the state of `module` as integer arrays, by name.

    A weight matrix becomes int16 with a power-of-two scale per row. Any other float tensor is
    stored as its float32 bit pattern.

    Raises:
        ModelError: If a tensor holds NaN, a matrix holds infinity, or a layer is unsupported.
    """
    frozen: dict[str, np.ndarray] = {}
    for name, tensor in _collect_state(module).items():
        if not tensor.is_floating_point():
            frozen[name] = tensor.long().numpy(force=True).flatten()
            continue
        values = tensor.float().numpy(force=True)
        if np.isnan(values).any() or (_is_matrix(tensor) and np.isinf(values).any()):
            raise ModelError(f"{type(module).__name__}'s weight {name} holds NaN or infinity")
        if _is_matrix(tensor):
            frozen |= matrices.quantize_weights(name, values)
        else:
            frozen[name] = values.flatten().view(np.int32)
    return frozen


def _dequantize_tensor(name: str, tensor: Tensor, frozen: Mapping[str, np.ndarray]) -> np.ndarray:
    if _is_matrix(tensor):
        return matrices.dequantize_weights(name, frozen)
    values = frozen[name]
    return values.view(np.float32).copy() if tensor.is_floating_point() else values.copy()


def iterate_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the name and value of each parameter, buffer and tensor attribute of `module`."""
    yield from module.named_parameters()
    yield from module.named_buffers()
    for path, submodule in module.named_modules():
        for name, value in get_user_attributes(submodule).items():
            for index, leaf in enumerate(tree_leaves(value)):
                if isinstance(leaf, Tensor) and not isinstance(leaf, nn.Parameter):
                    index_suffix = "" if leaf is value else f"[{index}]"
                    yield f"{path}.{name}{index_suffix}".lstrip("."), leaf


@torch.inference_mode()
def prepare_for_coding(module: nn.Module, device: str) -> Any:
    """Move `module` to `device`, set evaluation mode, mark its weights constant, and return it.

    `module` must have been built in `building_mode`, and have its weights loaded.

    Raises:
        ModelError: If a tensor holds NaN, which marks a constant that was not computed exactly.
    """
    for name, tensor in iterate_tensors(module):
        if tensor.isnan().any():
            raise ModelError(
                f"{type(module).__name__}'s constant {name} is NaN, random or not made by exact "
                "operations: register it as a persistent buffer, so that the model file holds it"
            )
    module.to(device).eval()
    for parameter in module.parameters():
        mark_constant(parameter)
    return module


@torch.inference_mode()
def restore_weights(
    module: nn.Module, frozen: Mapping[str, np.ndarray], device: str = "cpu"
) -> Any:
    """Load `frozen`, the result of `freeze`, into `module`, and return it on `device`.

    The module can then run in `exact_mode`, and can no longer be trained.

    Raises:
        ModelError: If a layer is unsupported, or a constant was not computed exactly.
    """
    for name, tensor in _collect_state(module).items():
        tensor.copy_(torch.from_numpy(_dequantize_tensor(name, tensor, frozen)).view(tensor.shape))
    return prepare_for_coding(module, device)
