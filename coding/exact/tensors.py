"""Dispatch between compiled kernels, on the CPU, and tensor operations, on other devices."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from bitfold.coding.kernels.elementary import apply_to_array
from bitfold.coding.kernels.fork_safety import ForkSafeLock
from bitfold.coding.kernels.primitives import Real

# Forces the tensor route, which CUDA uses, on the CPU, to verify that both routes agree bitwise.
TENSOR_ROUTE = os.environ.get("BITFOLD_EXACT_ROUTE") == "tensor"

_lock = ForkSafeLock()
_saved_thread_counts: list[int] = []  # The user's thread count, once for each active caller.


def has_kernels(tensor: Tensor) -> bool:
    """Return whether `tensor` is processed by compiled kernels instead of tensor operations."""
    return tensor.is_cpu and not TENSOR_ROUTE


def as_array(tensor: Tensor) -> np.ndarray:
    """Return the CPU `tensor` as a C-ordered array, which may share its memory."""
    return tensor.contiguous().numpy(force=True)


def as_rows(tensor: Tensor) -> np.ndarray:
    """Return the CPU `tensor` (..., K) as a C-ordered float32 array (rows, K)."""
    return as_array(tensor.float()).reshape(-1, tensor.shape[-1])


def apply_elementwise(function: Callable[[Real], Real], x: Tensor) -> Tensor:
    """Apply the `elementary` `function` to each element of `x`. Float64 is computed as float32."""
    if x.dtype != torch.float32:
        result = apply_elementwise(function, x.float())
        return result.double() if x.dtype == torch.float64 else result
    if not has_kernels(x):
        return function(x)
    if x.dim() == 4 and not x.is_contiguous() and x.permute(0, 2, 3, 1).is_contiguous():
        return apply_elementwise(function, x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
    return torch.from_numpy(apply_to_array(function, as_array(x)))


@contextmanager
def use_single_torch_thread() -> Iterator[None]:
    """Limit torch to one thread, so that its idle workers do not spin and compete with kernels."""
    with _lock:
        _saved_thread_counts.append(
            _saved_thread_counts[0] if _saved_thread_counts else torch.get_num_threads()
        )
        torch.set_num_threads(1)
    try:
        yield
    finally:
        with _lock:
            torch.set_num_threads(_saved_thread_counts.pop())
