"""`exact_mode`, in which every torch operation is either exact or raises an error that names it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bitfold.coding.exact.operations import (
    ALIASES,
    DATA_MOVEMENT,
    DISTRIBUTION_OPERATIONS,
    INTEGER_ONLY,
    NATIVE,
    REPLACED,
)
from bitfold.coding.kernels.parallel import use_kernel_threads
from bitfold.errors import ModelError
from bitfold.models.torch_private import DispatchMode, has_out_argument, is_mutating, tree_leaves

_EXPORT_METHODS = {Tensor.numpy: "numpy()", Tensor.__array__: "numpy()", Tensor.tolist: "tolist()"}
_EXPORT_METHODS |= {Tensor.__dlpack__: "DLPack", Tensor.apply_: "apply_()"}
_INEXACT_DTYPES = {torch.float16, torch.bfloat16, torch.complex64, torch.complex128}


def _create_rejection(name: str, reason: str) -> Callable[..., Any]:
    def reject_call(*_args: Any, **_kwargs: Any) -> Any:
        raise ModelError(f"{name} {reason}")

    return reject_call


def _wrap_in_place(operation: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, *args, **kwargs: x.copy_(operation(x, *args, **kwargs))


def _restrict_to_integers(func: Any, name: str) -> Callable[..., Any]:
    def call_and_validate(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = func(x, *args, **kwargs)
        if result.is_floating_point():
            raise ModelError(f"{name} is not an exact operation on floats")
        return result

    return call_and_validate


def get_canonical_name(func: Any) -> str:
    """Return the key of the operator overload `func` in the tables of `operations`.

    An in-place variant or an alias has the key of its base operation.
    """
    name: str = func.overloadpacket.__name__
    name = name if name.endswith("__") else name.removesuffix("_")
    return ALIASES.get(name, name)


def _validate_dtype(func: Any, dtype: torch.dtype) -> None:
    """Raise `ModelError` for arithmetic in half or complex floats, which varies by device."""
    name = get_canonical_name(func)
    if name not in {*DATA_MOVEMENT, "view", *(("mul", "polar") if dtype.is_complex else ())}:
        raise ModelError(f"{name} is not an exact operation in {dtype}")


@cache
def _get_implementation(func: Any) -> Callable[..., Any]:
    """Return the function that replaces the operator overload `func`."""
    name, canonical_name = func.overloadpacket.__name__, get_canonical_name(func)
    in_place = name.endswith("_") and name != canonical_name
    if func.namespace == "aten":
        if canonical_name in NATIVE:
            return func
        if name in DISTRIBUTION_OPERATIONS:
            return DISTRIBUTION_OPERATIONS[name]
        if canonical_name in INTEGER_ONLY:
            return _restrict_to_integers(func, name)
        if canonical_name in REPLACED and has_out_argument(func):
            return _create_rejection(name, "with out= is not an exact operation")
        if canonical_name in REPLACED:
            specific_implementation = REPLACED.get(name)
            return specific_implementation or (
                _wrap_in_place(REPLACED[canonical_name]) if in_place else REPLACED[canonical_name]
            )
    if torch.Tag.nondeterministic_seeded in func.tags:
        return _create_rejection(name, "is random, so a decoder could not repeat it")
    return _create_rejection(
        name, "is not an exact operation: docs/internals/exactness.md lists those that are"
    )


class _ExactMode(DispatchMode):
    """Dispatches to the exact operations. `inference_mode` keeps composite ones undecomposed."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = _get_implementation(func)(*args, **(kwargs or {}))
        for tensor in (result, *args[:1]):
            if isinstance(tensor, Tensor) and tensor.dtype in _INEXACT_DTYPES:
                _validate_dtype(func, tensor.dtype)
        return result


class _BuildingMode(_ExactMode):
    """Allows any weight initialization in a constructor, by filling inexact results with NaN."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        try:
            return _get_implementation(func)(*args, **kwargs)
        except ModelError:
            is_random_fill = is_mutating(func) and torch.Tag.nondeterministic_seeded in func.tags
            with torch.random.fork_rng(devices=[]):
                result = args[0] if is_random_fill else func(*args, **kwargs)
        for output in result if isinstance(result, tuple | list) else [result]:
            if isinstance(output, Tensor):
                output.fill_(torch.nan if output.is_floating_point() else 0)
        return result


class UntrackedTensorGuard(DispatchMode):
    """Inside `exact_mode`, raises `ModelError` for a float tensor of unknown origin.

    `exact_mode` and `building_mode` create only inference tensors. Any other float tensor, such as
    a table that is computed on import, must share its storage with one of `stored`.

    Args:
        stored: The tensors that were restored from the model file.
    """

    def __init__(self, stored: Iterable[Tensor]) -> None:
        super().__init__()
        self._stored_pointers = {tensor.untyped_storage().data_ptr() for tensor in stored}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for x in tree_leaves([args, kwargs]):
            is_inexact = isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex())
            if is_inexact and not (
                x.is_inference() or x.untyped_storage().data_ptr() in self._stored_pointers
            ):
                raise ModelError(
                    f"{get_canonical_name(func)} is given floats of shape {tuple(x.shape)} "
                    "from a global "
                    "or a cache, which may differ between machines: make them in the constructor"
                )
        return func(*args, **(kwargs or {}))


class _TensorExportGuard(TorchFunctionMode):
    """Rejects the methods that export tensor values without passing through the dispatcher.

    As a side effect, an active mode disables the fused fast paths of torch's transformer layers.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _EXPORT_METHODS and (func is not Tensor.tolist or args[0].is_floating_point()):
            raise ModelError(
                f"{_EXPORT_METHODS[func]} takes values out of torch, where they are not exact"
            )
        return func(*args, **(kwargs or {}))


@contextmanager
def _configure_arithmetic(thread_count: int) -> Iterator[None]:
    with use_kernel_threads(thread_count), torch.inference_mode(), ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


@contextmanager
def exact_mode(threads: int = 1) -> Iterator[None]:
    """Run torch code in this thread with bitwise equal results on every machine and device.

    No row of a batch depends on another. Convert results to numpy after leaving the context.

    Args:
        threads: The maximum number of kernel threads. It does not affect the results.

    Raises:
        ModelError: If code in the context calls an operation that is not exact.
        DeviceError: If this thread flushes denormal floats to zero.
    """
    with _configure_arithmetic(threads), _ExactMode(), _TensorExportGuard():
        yield


@contextmanager
def building_mode() -> Iterator[None]:
    """A context in which to construct a module with exact constants. Random weights become NaN."""
    with _configure_arithmetic(1), _BuildingMode():
        yield
