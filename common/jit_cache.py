"""A disk cache of compiled kernels, which replaces numba's cache.

numba's cache detects changes only in the file that defines a kernel, and a stale kernel would write
different bytes. It also loads the entire compiler before it reads an entry, which takes half of a
short command's time, and it raises if the disk is full or a cache file is corrupted.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import re
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import llvmlite
import numba
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.runtime import rtsys
from numba.core.serialize import dumps
from numba.misc.appdirs import AppDirs

_IMPORT_PATTERN = re.compile(r"^from (bitfold\.[\w.]+) import (\([^)]*\)|.*)", re.MULTILINE)
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def compile_cached[Function: Callable[..., Any]](**options: Any) -> Callable[[Function], Function]:
    """Return a decorator like `numba.njit(nogil=True, **options)` that caches on disk."""

    def decorate(function: Function) -> Function:
        dispatcher = numba.njit(nogil=True, **options)(function)
        dispatcher._cache = KernelCache(function)
        return cast(Function, dispatcher)

    return decorate


class KernelCache(NullCache):
    """The cache of `function`, with one file per source digest, signature and CPU.

    A file holds a SHA-256 checksum followed by numba's pickle of the compiled code.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._source_digest = function, _compute_source_digest(function.__module__)

    def load_overload(self, signature: Any, context: Any) -> CompileResult | None:
        name = self._build_file_name(signature, context.codegen())
        for directory in _iterate_cache_directories(create=False):
            with contextlib.suppress(OSError):
                stored = (directory / name).read_bytes()
                checksum, pickled = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
                if checksum == hashlib.sha256(pickled).digest():
                    rtsys.initialize(context)
                    return CompileResult._rebuild(context, *pickle.loads(pickled))
        return None

    def save_overload(self, signature: Any, result: CompileResult) -> None:
        if result.library.has_dynamic_globals:  # The code embeds addresses of this process.
            return
        name, pickled = self._build_file_name(signature, result.codegen), dumps(result._reduce())
        for directory in _iterate_cache_directories(create=True):
            with contextlib.suppress(OSError):
                directory.mkdir(parents=True, exist_ok=True)
                # A reader that finds the file incomplete rejects it by its checksum.
                with open(
                    directory / name, "wb", opener=functools.partial(os.open, mode=0o644)
                ) as file:
                    file.write(hashlib.sha256(pickled).digest() + pickled)
                return

    def _build_file_name(self, signature: Any, codegen: Any) -> str:
        function, versions = self._function, (sys.version, numba.__version__, llvmlite.__version__)
        names = function.__module__, function.__qualname__, function.__code__.co_firstlineno
        key = repr((names, self._source_digest, signature, codegen.magic_tuple(), versions))
        return f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.kernel"


def _iterate_cache_directories(create: bool) -> Iterator[Path]:
    """Yield the cache directories. All are read, and the first writable one is written."""
    if numba.config.CACHE_DIR:
        yield Path(numba.config.CACHE_DIR, "bitfold")
        return
    yield Path(__file__).with_name("__pycache__")
    user_directory = Path(AppDirs("bitfold", appauthor=False).user_cache_dir)
    if user_directory.is_absolute():  # For a user with no home directory, `~` is not expanded.
        yield user_directory
    with contextlib.suppress(OSError):
        yield from _find_private_temporary_directory(create)


def _find_private_temporary_directory(create: bool) -> Iterator[Path]:
    """Yield this user's temporary cache directory, unless another user has access to it.

    A cache file is executable code, so it must not come from another user.
    """
    if not hasattr(os, "geteuid"):
        return
    directory = Path(tempfile.gettempdir(), f"bitfold-{os.geteuid()}")
    if create:
        directory.mkdir(0o700, exist_ok=True)
    status = directory.lstat()
    if (
        stat.S_ISDIR(status.st_mode)
        and status.st_uid == os.geteuid()
        and not status.st_mode & 0o077
    ):
        yield directory


@functools.cache
def _compute_source_digest(module: str) -> str:
    """Return the digest of `module` and the bitfold modules that it transitively imports."""
    digest, names = hashlib.sha256(), [module]
    for name in names:
        source, imports = _read_module_source(name)
        digest.update(source)
        names += [imported_name for imported_name in imports if imported_name not in names]
    return digest.hexdigest()


@functools.cache
def _read_module_source(module: str) -> tuple[bytes, list[str]]:
    """Return the source of the loaded `module`, and the names of the bitfold modules it imports."""
    spec: Any = getattr(sys.modules.get(module), "__spec__", None)
    # The loader also reads a module inside a zip archive.
    source = spec.loader.get_data(spec.origin) if spec and spec.has_location else b""
    imports = (
        f"{parent}.{name}" if f"{parent}.{name}" in sys.modules else parent
        for parent, names in _IMPORT_PATTERN.findall(source.decode(errors="replace"))
        for name in re.findall(r"(\w+)(?: as \w+)?", names)
    )
    return source, list(dict.fromkeys(imports))
