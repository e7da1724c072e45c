"""Reads a model by its name: a path, `shipped:NAME` or `hf:NAME`."""

import pkgutil
import shutil
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import BinaryIO

from bitfold.coding.store.checkpoints import extract_model_file, read_checkpoint
from bitfold.coding.store.model_file import ModelFile, parse_model
from bitfold.errors import FormatError, InputError, ModelError, wrap_write_errors
from bitfold.file_io.paths import PathLike, expand_user_path

# Files name a shipped model only by its identity, so no shipped model is ever removed.
SHIPPED_DIRECTORY = Path(__file__).parents[2] / "shipped"
DEFAULT_MODEL = "shipped:text-1"
_ZIP_MAGIC = b"PK\x03\x04"
MODEL_HEAD_BYTES = 9  # Enough to identify a checkpoint or a safetensors file.


def is_public_name(name: PathLike) -> bool:
    """Return whether `name` is that of a shipped or a pretrained model, and not a path."""
    return str(name).startswith(("shipped:", "hf:"))


def read_model(path: PathLike, allow_import: Collection[str] = ()) -> ModelFile:
    """Read a model.

    Args:
        path: An exported model or a checkpoint, which may be a pipe; `shipped:NAME`; or `hf:NAME`.
        allow_import: The modules whose code the model may run.

    Raises:
        InputError: The file cannot be read.
        FormatError: It is not a model.
        ModelError: It is damaged, or needs a module that is not in `allow_import`.
    """
    if str(path).startswith("hf:"):
        read_pretrained = pkgutil.resolve_name("bitfold.coding.store.pretrained:read_pretrained")
        model_file: ModelFile = read_pretrained(str(path))
        return model_file
    path = _get_shipped_path(str(path)) if is_public_name(path) else expand_user_path(path)
    try:
        with path.open("rb") as stream:
            head = stream.read(MODEL_HEAD_BYTES)
            if head.startswith(_ZIP_MAGIC) and stream.seekable():
                return extract_model_file(read_checkpoint(path), allow_import)
            return read_model_stream(head, stream, allow_import)
    except OSError as error:
        raise InputError(f"cannot read the model {path}: {error.strerror}") from error
    except (FormatError, ModelError) as error:
        raise type(error)(f"{path}: {error}") from error


def is_model_head(head: bytes) -> bool:
    """Return whether the first `MODEL_HEAD_BYTES` of a file can be those of a model."""
    return head.startswith(_ZIP_MAGIC) or head[8:] == b"{"


def read_model_stream(head: bytes, stream: BinaryIO, allow_import: Collection[str]) -> ModelFile:
    """Read a model from a stream that need not be seekable. Raises the errors of `read_model`.

    Args:
        head: The first `MODEL_HEAD_BYTES`, which were already read.
        stream: The remaining bytes. They are read only if `is_model_head(head)`.
        allow_import: The modules whose code the model may run.
    """
    if not head.startswith(_ZIP_MAGIC):
        return parse_model(head + stream.read() if is_model_head(head) else head, allow_import)
    with (
        wrap_write_errors("a temporary copy of the checkpoint (set TMPDIR)"),
        tempfile.TemporaryDirectory() as directory,
    ):
        path = Path(directory, "model.ckpt")  # A zip reader must seek.
        with path.open("wb") as file:
            file.write(head)
            shutil.copyfileobj(stream, file)
        return extract_model_file(read_checkpoint(path), allow_import)


def list_shipped_models() -> dict[str, Path]:
    """Return the path of each model in the package, by the name that `read_model` takes."""
    return {
        f"shipped:{path.stem}": path for path in sorted(SHIPPED_DIRECTORY.glob("*.safetensors"))
    }


def _get_shipped_path(name: str) -> Path:
    paths = list_shipped_models()
    if name not in paths:
        raise InputError(f"there is no model {name}; this bitfold has {', '.join(paths) or 'none'}")
    return paths[name]
