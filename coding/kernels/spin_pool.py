"""A pool of spinning threads that run the tasks of very short rounds inside kernels.

A round lasts tens of microseconds, which is too short to wake a thread, so workers spin. Any idle
thread claims the next task, and a waiting worker yields its CPU to other processes, so on a loaded
machine the coordinator thread runs more of the tasks. No result may depend on which thread runs a
task.

The threads share an int64 `task_table`. Row 0 holds the round index, and the coordinator may store
the round's parameters in the remainder of that row. Row 1 + t holds the state of task t: 2r - 1
once it is claimed in round r, and 2r once it is complete. Every task must be complete before the
next round starts.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from bitfold.coding.kernels.jit import allocate_aligned_zeros, jit_inline
from bitfold.coding.kernels.simd import call_llvm, emit_address

SHUTDOWN = -1
_ROW_LENGTH = 16  # Two cache lines, which processors fetch as a pair.
_SPIN_COUNT = 1 << 12  # Polls between calls of `_yield_cpu`.
_YIELD_SYMBOL = "SwitchToThread" if sys.platform == "win32" else "sched_yield"


@intrinsic
def _load_atomic(typing: Any, array: Any, offset: Any) -> Any:
    def emit_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(emit_address(context, builder, signature, values), "acquire", 8)

    return types.int64(array, offset), emit_ir


@intrinsic
def _store_atomic(typing: Any, array: Any, offset: Any, value: Any) -> Any:
    def emit_ir(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store_atomic(
            values[2], emit_address(context, builder, signature, values), "release", 8
        )

    return types.none(array, offset, types.int64), emit_ir


@intrinsic
def _compare_and_swap(typing: Any, array: Any, offset: Any, expected: Any, desired: Any) -> Any:
    def emit_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = emit_address(context, builder, signature, values)
        return builder.extract_value(builder.cmpxchg(pointer, *values[2:], "acq_rel", "acquire"), 1)

    return types.boolean(array, offset, types.int64, types.int64), emit_ir


@intrinsic
def _yield_cpu(typing: Any) -> Any:
    return types.int32(), lambda context, builder, *_: call_llvm(
        builder, _YIELD_SYMBOL, ir.IntType(32)
    )


def create_task_table(task_count: int) -> np.ndarray:
    """Return a task table for `task_count` tasks, in which round 0 is complete."""
    return allocate_aligned_zeros((1 + task_count, _ROW_LENGTH), np.int64)


@jit_inline
def start_round(task_table: np.ndarray) -> None:
    """Increment the round index of `task_table`, which makes its tasks claimable."""
    _store_atomic(task_table, 0, task_table[0, 0] + 1)


@jit_inline
def wait_for_round(task_table: np.ndarray, last_index: int) -> int:
    """Spin until the round index differs from `last_index`. Return it, or `SHUTDOWN`."""
    while True:
        _yield_cpu()
        for _ in range(_SPIN_COUNT):
            round_index: int = _load_atomic(task_table, 0)
            if round_index != last_index:
                return round_index


@jit_inline
def claim_task(task_table: np.ndarray, round_index: int, task_index: int) -> bool:
    """Try to claim task `task_index` of round `round_index`, and return whether that succeeded."""
    offset, unclaimed_state = (1 + task_index) * _ROW_LENGTH, 2 * round_index - 2
    return _load_atomic(task_table, offset) == unclaimed_state and _compare_and_swap(
        task_table, offset, unclaimed_state, unclaimed_state + 1
    )


@jit_inline
def complete_task(task_table: np.ndarray, round_index: int, task_index: int) -> None:
    """Mark task `task_index` of round `round_index` as complete, which publishes its results."""
    _store_atomic(task_table, (1 + task_index) * _ROW_LENGTH, 2 * round_index)


@jit_inline
def wait_for_tasks(task_table: np.ndarray, task_count: int) -> None:
    """Spin until the first `task_count` tasks of this round, all already claimed, are complete."""
    completed_state, poll_count = 2 * task_table[0, 0], 0
    for task_index in range(task_count):
        while _load_atomic(task_table, (1 + task_index) * _ROW_LENGTH) != completed_state:
            poll_count += 1
            if poll_count % (16 * _SPIN_COUNT) == 0:
                _yield_cpu()


@contextlib.contextmanager
def start_workers(
    task_table: np.ndarray, worker_count: int, run_worker: Callable[[int], Any]
) -> Iterator[None]:
    """Run `run_worker(1)` to `run_worker(worker_count)` in threads for the duration of the context.

    On exit, the round index of `task_table` becomes `SHUTDOWN`, upon which `run_worker` must
    return, and the threads are joined.
    """
    threads: list[threading.Thread] = []
    try:
        for worker_index in range(1, worker_count + 1):
            thread = threading.Thread(target=run_worker, args=(worker_index,), daemon=True)
            # If no thread can start, as at interpreter exit, the coordinator runs all tasks.
            with contextlib.suppress(RuntimeError):
                thread.start()
                threads.append(thread)
        yield
    finally:
        task_table[0, 0] = SHUTDOWN
        for thread in threads:
            thread.join()
