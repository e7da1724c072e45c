"""Validation of the public functions' arguments, and the context that those functions run in."""

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from bitfold.coding.kernels.parallel import use_kernel_threads
from bitfold.coding.tensors.conversion import EntropyModel
from bitfold.errors import InputError
from bitfold.models.torch_private import suspend_modes


@contextmanager
def coding_context() -> Iterator[None]:
    """Use torch's thread count, and suspend `exact_mode`, which would reject the way to kernels."""
    with use_kernel_threads(torch.get_num_threads()), suspend_modes():
        yield


def read_blob(blob: Any) -> bytes:
    """Return the content of a bytes-like `blob`, or raise `InputError`."""
    if not isinstance(blob, bytes | bytearray | memoryview):
        raise InputError(f"blob is a {type(blob).__name__}; expected bytes")
    return bytes(blob)


def read_symbols(symbols: Any, model: EntropyModel) -> Tensor:
    """Return `symbols` as contiguous int64 of the same shape, on the device of `model`.

    Raises:
        InputError: Their type, shape, device or range does not fit `model`.
    """
    if not isinstance(symbols, Tensor):
        raise InputError(f"symbols is a {type(symbols).__name__}; expected an integer tensor")
    if symbols.is_floating_point() or symbols.is_complex():
        raise InputError(f"symbols has dtype {symbols.dtype}; expected an integer dtype")
    if symbols.is_sparse:
        raise InputError("symbols is a sparse tensor; expected a dense one")
    if symbols.device != model.device:
        raise InputError(
            f"symbols is on {symbols.device}; expected {model.device}, the device of distribution"
        )
    _validate_broadcast(tuple(symbols.shape), model, "symbols has shape")
    values, (minimum, maximum) = symbols.long().contiguous(), model.symbol_range
    for extreme in map(int, values.aminmax() if values.numel() else ()):
        extreme = extreme % (1 << 64) if symbols.dtype == torch.uint64 else extreme
        if not minimum <= extreme <= maximum:
            raise InputError(f"symbols contains {extreme}; expected {minimum} to {maximum}")
    return values


def read_shape(shape: Sequence[int] | None, model: EntropyModel) -> tuple[int, ...]:
    """Return `shape`, or the shape of `model` for None.

    Raises:
        InputError: It is not a sequence of sizes that `model` broadcasts to.
    """
    if shape is None:
        return model.shape
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        raise InputError(f"shape is {shape!r}; expected a sequence of integers") from None
    if min(sizes, default=0) < 0:
        raise InputError(f"shape is {sizes}; expected no negative size")
    _validate_broadcast(sizes, model, "shape is")
    return sizes


def _validate_broadcast(shape: tuple[int, ...], model: EntropyModel, subject: str) -> None:
    pairs = zip(reversed(model.shape), reversed(shape), strict=False)
    if len(model.shape) > len(shape) or any(size not in (1, target) for size, target in pairs):
        raise InputError(
            f"{subject} {shape}; expected {model.shape}, the shape of distribution, or a shape "
            "that it broadcasts to"
        )
