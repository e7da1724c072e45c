"""bitfold turns a trained probability model into a real codec.

Importing this package is cheap: numpy, numba and torch load when a model does.
"""

from __future__ import annotations

import functools
import importlib
import io
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from bitfold.coding.kernels import fork_safety as _fork_safety  # noqa: F401  # Registers handlers.
from bitfold.common.lazy_imports import create_lazy_getattr
from bitfold.errors import BitfoldError

if TYPE_CHECKING:
    from bitfold.coding.codec import Codec
    from bitfold.coding.file_object.opening import open
    from bitfold.coding.tensors.symbols import decode_symbols, encode_symbols
    from bitfold.file_io.paths import PathLike

__all__ = [
    "BitfoldError",
    "Codec",
    "compress",
    "decode_symbols",
    "decompress",
    "encode_symbols",
    "export",
    "load",
    "open",
]

_resolve_lazy_name = create_lazy_getattr(
    __name__,
    {
        "Codec": "coding.codec",
        "decode_symbols": "coding.tensors.symbols",
        "encode_symbols": "coding.tensors.symbols",
        "open": "coding.file_object",
    },
)
_SUBMODULES = ("models", "testing", "theory")


def compress(data: bytes) -> bytes:
    """Return `data` as a complete compressed file, written with the shipped text model.

    Raises:
        InputError: `data` is not a bytes-like object.
    """
    return _load_shipped_codec().compress(data)


def decompress(blob: bytes) -> bytes:
    """Return the bytes that the compressed file `blob` holds.

    Raises:
        WrongModelError: The file's model is neither shipped with bitfold nor embedded in it.
        FormatError: `blob` is not a compressed file, or is damaged.
    """
    from bitfold.coding.adapters import inputs
    from bitfold.coding.file_object import opening

    with opening.open(io.BytesIO(inputs.to_bytes(blob)), model=_load_shipped_codec()) as file:
        data: bytes = file.read()
    return data


def load(
    path: PathLike | None = None,
    device: str = "cpu",
    *,
    threads: int | None = None,
    allow_import: Collection[str] = (),
) -> Codec:
    """Load a model as a codec.

    Args:
        path: An exported model, a checkpoint, a run directory, `shipped:NAME` or `hf:NAME`. None
            selects the shipped text model.
        device: `cpu`, `cuda` or `cuda:N`. It never changes the compressed bytes.
        threads: The maximum number of threads, or None for all cores.
        allow_import: The modules from which a user-defined model class may be imported.

    Raises:
        InputError: `path` cannot be read.
        FormatError: It is not a model.
        ModelError: The model is damaged, or its class is in a module that is not allowed.
        DeviceError: `device` is not available.
    """
    from bitfold.coding.model_resolver import ModelResolver

    return ModelResolver(path, device, threads, allow_import).get_encoding_codec()


_load_shipped_codec = functools.cache(load)


def export(model: Any, path: PathLike, *, strip: bool = False, force: bool = False) -> None:
    """Freeze a trained model and write it as a model file.

    Args:
        model: A `bitfold.models.Model`.
        path: The output file.
        strip: Whether to omit the float weights, which coding does not need.
        force: Whether to replace another model at `path`, whose files could then not be opened.

    Raises:
        ModelError: The model cannot be frozen or loaded.
        OutputError: `path` holds another model and `force` is not set, or it cannot be written.
    """
    from bitfold.coding.store.export import export_model
    from bitfold.coding.store.model_file import ModelFile

    export_model(ModelFile.from_model(model), path, strip=strip, force=force)


def __getattr__(name: str) -> Any:
    return (
        importlib.import_module(f"{__name__}.{name}")
        if name in _SUBMODULES
        else _resolve_lazy_name(name)
    )
