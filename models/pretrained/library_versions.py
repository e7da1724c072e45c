"""The arithmetic of earlier versions of `transformers`, reproduced under the installed one.

Each change below is invisible or nearly so in float32, and changes bits under `exact_mode`.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


@dataclass(frozen=True)
class Arithmetic:
    """How a version of the library differs from the installed one. The default is no difference.

    Attributes:
        matmul_angles: Rotary angles are the matrix product `inv_freq @ position_ids`, whose exact
            form rounds its operands to int16, and not the elementwise product.
        default_rotary_fraction: GPT-NeoX ignores `partial_rotary_factor` in `rope_parameters`.
        uncapped_sdpa: Gemma 2 runs `sdpa` attention, which ignores `attn_logit_softcapping`.
        eager_division: GPT-J runs eager attention, and divides its scores by sqrt(head_dim).
    """

    matmul_angles: bool = False
    default_rotary_fraction: bool = False
    uncapped_sdpa: bool = False
    eager_division: bool = False

    def adjust_config(self, config: dict[str, Any]) -> dict[str, Any]:
        """Return a config that the installed library reads as that version read `config`."""
        if self.default_rotary_fraction and config.get("rope_parameters"):
            fraction = {"partial_rotary_factor": config.get("rotary_pct", 0.25)}
            return config | {"rope_parameters": config["rope_parameters"] | fraction}
        return config | {"attn_logit_softcapping": None} if self.uncapped_sdpa else config

    def adjust_network(self, network: Any) -> None:
        """Change a `network` that was built from the result of `adjust_config`, in place."""
        if self.uncapped_sdpa or self.eager_division:
            network.config._attn_implementation = "sdpa" if self.uncapped_sdpa else "eager"
        for module in network.modules():
            if self.matmul_angles and _is_rotary_embedding(module):
                module.forward = partial(_run_with_matmul_angles, module.forward)
            if self.eager_division and hasattr(module, "scaling"):
                module.scaling = _Reciprocal(math.sqrt(module.head_dim))


def select_arithmetic(library_version: str, model_type: str) -> Arithmetic:
    """Return the arithmetic of a version of `transformers`.

    Args:
        library_version: Such as "5.0.0". A string that is no version gives the installed one's.
        model_type: The value in the model's `config.json`.
    """
    match = re.match(r"(\d{1,9})\.(\d{1,9})", library_version)
    if match is None:
        return Arithmetic()
    version = int(match[1]), int(match[2])
    return Arithmetic(
        matmul_angles=version < (5, 19),
        default_rotary_fraction=model_type == "gpt_neox" and version < (5, 5),
        uncapped_sdpa=model_type == "gemma2" and version < (5, 21),
        eager_division=model_type == "gptj" and version < (5, 24),
    )


def _is_rotary_embedding(module: nn.Module) -> bool:
    return any(name.endswith("inv_freq") for name, _ in module.named_buffers(recurse=False))


def _run_with_matmul_angles(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _MatmulAngles():
        return forward(*args, **kwargs)


class _MatmulAngles(TorchFunctionMode):
    """Replaces `positions (..., length, 1) * inv_freq (dim,)` with the equivalent matmul."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.mul, Tensor.__mul__):
            positions, inv_freq = args
            is_vector = isinstance(inv_freq, Tensor) and inv_freq.dim() == 1
            if is_vector and positions.dim() >= 3 and positions.shape[-1] == 1:
                # The operand order matters: the exact product applies the left scale first.
                return torch.matmul(inv_freq[None, :, None], positions.mT).mT
        return func(*args, **(kwargs or {}))


@dataclass(frozen=True)
class _Reciprocal:
    """A factor that divides: `x / divisor` and `x * (1 / divisor)` round differently."""

    divisor: float

    def __rmul__(self, scores: Tensor) -> Tensor:
        return scores / self.divisor
