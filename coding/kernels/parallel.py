"""Partitions a kernel's loop among threads. Results are independent of the partition."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from bitfold.coding.kernels.thread_pool import submit_job
from bitfold.errors import DeviceError

_THREAD_COUNT: ContextVar[int] = ContextVar("threads", default=1)

# Waking a thread takes about as long as this many simple scalar operations.
_MIN_OPERATIONS_PER_THREAD = 1 << 17


@contextmanager
def use_kernel_threads(thread_count: int) -> Iterator[None]:
    """Let `parallel_for` use up to `thread_count` threads in this context.

    Raises:
        DeviceError: If the calling thread flushes denormal floats to zero, contrary to IEEE 754.
    """
    if not np.float32(2.0**-126) * np.float32(0.5) > 0:
        raise DeviceError("denormal floats are off: call torch.set_flush_denormal(False) to code")
    token = _THREAD_COUNT.set(thread_count)
    try:
        yield
    finally:
        _THREAD_COUNT.reset(token)


def partition_range(item_count: int, operation_count: int) -> list[int]:
    """Split `range(item_count)` among threads, and return the boundaries from 0 to `item_count`.

    `operation_count` estimates the scalar operations of the entire range, and limits the number of
    partitions.
    """
    partition_count = max(
        1, min(_THREAD_COUNT.get(), item_count, operation_count // _MIN_OPERATIONS_PER_THREAD)
    )
    return [item_count * index // partition_count for index in range(partition_count + 1)]


def parallel_for(
    loop: Callable[..., None], item_count: int, operation_count: int, *arguments: Any
) -> None:
    """Call `loop(*arguments, start, stop)` in parallel on partitions of `range(item_count)`.

    `operation_count` is the cost estimate that `partition_range` takes.
    """
    caller_range, *worker_ranges = itertools.pairwise(partition_range(item_count, operation_count))
    futures = [submit_job(loop, *arguments, *bounds) for bounds in worker_ranges]
    loop(*arguments, *caller_range)
    for future in futures:
        future.result()
