"""Keeps coding usable in a forked child, which inherits locks and thread pools but no threads.

Importing this module registers the handlers. It imports neither torch nor numba.
"""

import contextlib
import ctypes
import logging  # noqa: F401  # Registers its fork handler first, so that it runs after ours.
import os
import sys
import threading
import weakref
from pathlib import Path
from typing import Any

_OMP_PAUSE_SOFT = 1  # `omp_pause_soft` of OpenMP 5.0.
_PF_FORKNOEXEC = 0x40  # Linux's process flag for "forked, and has not called exec".

_LOCKS: "weakref.WeakSet[ForkSafeLock]" = weakref.WeakSet()


class ForkSafeLock:
    """A reentrant lock, used as a context manager, that no other thread holds in a forked child.

    The state that it guards must be valid at every point where its holder can be suspended.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _LOCKS.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def _reset_after_fork(self) -> None:
        if self._lock.acquire(blocking=False):  # It is free, or the forking thread holds it.
            self._lock.release()
        else:
            self._lock = threading.RLock()


class _ForkState(threading.local):
    """The state that the fork handlers share. They all run in the forking thread."""

    compiler_lock: Any = None  # numba's compiler lock, while it is held across the fork.
    is_pool_released = False  # Whether this thread's OpenMP pool was shut down for the fork.
    is_pool_stale = False  # Whether this thread may have inherited a pool that has no threads.


_state = _ForkState()


def _prepare_fork() -> None:
    # LLVM's state is invalid during a compilation, so the fork waits for the end of it.
    module = sys.modules.get("numba.core.compiler_lock")
    if lock := getattr(module, "global_compiler_lock", None):
        lock.acquire()
        _state.compiler_lock = lock
    _state.is_pool_released = not _state.is_pool_stale and _release_openmp_pool()


def _release_compiler_lock() -> None:
    lock, _state.compiler_lock = _state.compiler_lock, None
    if lock is not None:
        lock.release()


def _initialize_child() -> None:
    _release_compiler_lock()
    for lock in _LOCKS:
        lock._reset_after_fork()
    if not _state.is_pool_released:
        _disable_openmp_pool()


def _release_openmp_pool() -> bool:
    """Join the calling thread's OpenMP workers, and return whether that succeeded.

    GNU OpenMP has no fork handler, so a child's first parallel torch operation would wait forever
    for the parent's workers. After this call, each process starts new workers on demand.
    """
    path = getattr(sys.modules.get("torch._C"), "__file__", None)
    if path is None:
        return False
    try:
        # The lookup covers the library's dependencies, and so finds the runtime that torch uses.
        status: int = ctypes.CDLL(path, os.RTLD_NOLOAD).omp_pause_resource_all(_OMP_PAUSE_SOFT)
    except (OSError, AttributeError):
        return False
    return status == 0


def _disable_openmp_pool() -> None:
    """Limit torch, if it is loaded, to one thread, with which it does not enter the pool."""
    if set_thread_count := getattr(sys.modules.get("torch"), "set_num_threads", None):
        _state.is_pool_stale = True
        set_thread_count(1)


def _is_forked_process() -> bool:
    """Return whether Linux reports that this process was forked and has not called exec since."""
    with contextlib.suppress(OSError):
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        return bool(int(fields[6]) & _PF_FORKNOEXEC)
    return False


if sys.platform != "win32":
    os.register_at_fork(
        before=_prepare_fork,
        after_in_parent=_release_compiler_lock,
        after_in_child=_initialize_child,
    )
    if _is_forked_process():  # The fork preceded this import, so no handler ran.
        _disable_openmp_pool()
