"""Kernel decorators. They never enable `fastmath`, which would reorder and fuse float operations.

Kernels allocate no memory and keep no reference counts, whose atomic updates would cause contention
between threads. They check no bounds either, so their callers validate shapes.
"""

from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
from numba.extending import register_jitable

from bitfold.coding.kernels.compiler import HelperCompiler, KernelCompiler
from bitfold.common.jit_cache import compile_cached

f32: Any = np.float32  # In a kernel, a bare literal would make the arithmetic float64.

CACHE_LINE_BYTES = 64
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_HELPER_OPTIONS = _OPTIONS | {"pipeline_class": HelperCompiler}
_ENTRY_POINTS: dict[Any, Callable[..., Any]] = {}


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` as a kernel that Python calls. It is cached on disk and releases the GIL.

    A function that only kernels call should be a `jit_helper`, which compiles much faster.
    """
    return compile_cached(pipeline_class=KernelCompiler, **_OPTIONS)(function)


def jit_helper[Function: Callable[..., Any]](function: Function) -> Function:
    """Let kernels call `function`, which stays a plain function to Python."""
    return cast(Function, register_jitable(**_HELPER_OPTIONS)(function))


def jit_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Make `function` a `jit_helper` that is inlined into its callers, for short or hot code."""
    return cast(Function, register_jitable(forceinline=True, **_HELPER_OPTIONS)(function))


def get_cpu_features(context: Any) -> list[str]:
    """Return the features, such as `+avx2`, of the target CPU of an intrinsic's `context`."""
    return str(context.codegen().magic_tuple()[2]).split(",")


def get_entry_point(function: Any, *arguments: Any) -> Callable[..., Any]:
    """Return the compiled code of the kernel `function` for the types of `arguments`.

    This bypasses numba's dispatcher, which is slow to infer the types of nested tuples. Types are
    then not checked: every call of this kernel must pass the types of `arguments`.
    """
    if function not in _ENTRY_POINTS:
        _ENTRY_POINTS[function] = function.compile(tuple(map(numba.typeof, arguments)))
    return _ENTRY_POINTS[function]


def allocate_aligned_zeros(shape: int | tuple[int, ...], dtype: Any) -> np.ndarray:
    """Return zeros of `shape` and `dtype` aligned to a cache line, so no vector load spans two."""
    byte_count = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.zeros(byte_count + CACHE_LINE_BYTES, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE_BYTES
    return memory[start : start + byte_count].view(dtype).reshape(shape)


def copy_aligned(array: np.ndarray) -> np.ndarray:
    """Return a writable, C-ordered copy of `array` that is aligned to a cache line."""
    copy = allocate_aligned_zeros(array.shape, array.dtype)
    copy[...] = array
    return copy
