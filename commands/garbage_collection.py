"""Garbage collector settings for a command's process.

torch, numba and Lightning create many objects that live until exit. Traversing them during import,
and again at exit, would take a quarter to a half of a short run.
"""

import atexit
import functools
import gc
import importlib
import sys

_GENERATION_0_THRESHOLD = 10_000


@functools.cache
def configure_collector() -> None:
    """Collect less often, and skip the collection at exit where that is safe."""
    gc.set_threshold(_GENERATION_0_THRESHOLD)
    atexit.register(_prepare_exit)


def import_frozen(module_name: str) -> None:
    """Import `module_name` with the collector disabled, and exempt its objects from collection."""
    if module_name in sys.modules:
        return
    configure_collector()
    gc.disable()
    try:
        importlib.import_module(module_name)
        gc.freeze()
    finally:
        gc.enable()


def _prepare_exit() -> None:
    # An extension that is built with nanobind, such as Triton, reports frozen objects as leaks.
    if any(metaclass.__module__ == "nanobind" for metaclass in type.__subclasses__(type)):
        gc.unfreeze()
    else:
        gc.freeze()
