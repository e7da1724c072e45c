"""The private torch APIs that the exact path uses, kept in one module to simplify upgrades.

None of them affects the coded bits: if torch removes one, importing or calling it fails.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

__all__ = [
    "DispatchMode",
    "allow_nonzero_on_meta",
    "compile_graph",
    "get_given_parameter",
    "get_user_attributes",
    "has_out_argument",
    "is_mutating",
    "multiply_int8",
    "suspend_modes",
    "trace_graph",
    "tree_flatten",
    "tree_leaves",
    "tree_map_only",
    "tree_unflatten",
]


class DispatchMode(TorchDispatchMode):
    """A `TorchDispatchMode` that does not import torch's compiler."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import the compiler, which takes a second.


@contextmanager
def suspend_modes() -> Iterator[None]:
    """Run torch's own operations, whatever function modes and dispatch modes the caller is in."""
    mode_count = torch._C._len_torch_function_stack()
    modes = [torch._C._pop_torch_function_stack() for _ in range(mode_count)]
    try:
        with _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext():
            yield
    finally:
        for mode in reversed(modes):
            torch._C._push_on_torch_function_stack(mode)


def get_given_parameter(distribution: Any) -> tuple[str, Tensor]:
    """Return "probs" or "logits", whichever built a `Categorical` or `Bernoulli`, and its value."""
    value = distribution._param
    return "probs" if vars(distribution).get("probs") is value else "logits", value


def has_out_argument(operation: Any) -> bool:
    """Return whether the operator overload `operation` writes to `out=`."""
    return any(argument.is_out for argument in operation._schema.arguments)


def is_mutating(operation: Any) -> bool:
    """Return whether the operator overload `operation` writes to an argument."""
    return bool(operation._schema.is_mutable)


def get_user_attributes(module: nn.Module) -> dict[str, Any]:
    """Return the attributes of `module`, except torch's weight tables and hook-derived weights.

    The hooks of `weight_norm` and `spectral_norm` reassign their attribute on each call.
    """
    hooked = [getattr(hook, "name", None) for hook in module._forward_pre_hooks.values()]
    skipped = {"_buffers", "_parameters", "_flat_weights", *hooked}
    return {name: value for name, value in vars(module).items() if name not in skipped}


def allow_nonzero_on_meta() -> AbstractContextManager[Any]:
    """Return a context in which `nonzero` runs on the meta device, assuming no value is zero."""
    from unittest.mock import patch  # It imports asyncio, which coding should not wait for.

    from torch.fx.experimental import _config

    return patch.object(_config, "meta_nonzero_assume_all_nonzero", True)


def trace_graph(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """Run `function(*arguments)`, and return an `fx.GraphModule` of the arguments' leaves."""
    from torch.fx.experimental.proxy_tensor import make_fx

    leaves, structure = tree_flatten(arguments)
    return make_fx(lambda *inputs: function(*tree_unflatten(inputs, structure)))(*leaves)


def compile_graph(module: Any, inputs: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """Compile an `fx.GraphModule` as `torch.compile` does, without tracing it again."""
    from torch import _inductor

    return _inductor.compile(module, list(inputs), dict(options))


def multiply_int8(left: Tensor, right: Tensor) -> Tensor:
    """Return the int32 product of two int8 matrices."""
    return torch._int_mm(left, right)
