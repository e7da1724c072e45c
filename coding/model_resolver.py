"""Finds the model that a file needs: the one that the user named, an embedded or a shipped one."""

import os
import weakref
from collections.abc import Collection
from pathlib import Path
from typing import Any

from bitfold.coding.codec import Codec
from bitfold.coding.container import Header
from bitfold.coding.kernels.fork_safety import ForkSafeLock
from bitfold.coding.store.model_file import ModelFile, parse_model, read_declared_identity
from bitfold.coding.store.model_names import (
    DEFAULT_MODEL,
    SHIPPED_DIRECTORY,
    is_public_name,
    list_shipped_models,
    read_model,
)
from bitfold.coding.store.run_directory import (
    EXPORT_NAME,
    RunBackups,
    back_up_checkpoint,
    list_model_files,
)
from bitfold.errors import BitfoldError, InputError, OutputError, WrongModelError, wrap_read_errors
from bitfold.file_io.derived_files import compute_directory_limit
from bitfold.file_io.paths import PathLike, expand_user_path
from bitfold.file_io.permissions import PUBLIC, AccessLimit, get_strictest_permissions

# The file that a codec was loaded from, and who could read it then. A caller may pass the codec to
# another resolver.
_SOURCES: weakref.WeakKeyDictionary[Codec, tuple[Path, AccessLimit]] = weakref.WeakKeyDictionary()


class ModelResolver:
    """Loads each available model once, when it is first needed. It is thread-safe.

    Args:
        source: A `Codec`, a model file, a checkpoint, `hf:NAME`, a directory of models, or None for
            the shipped text model.
        device: The device of the codecs.
        thread_count: Their maximum number of threads, or None for all cores.
        allow_import: The modules from which a user-defined model class may be imported.
    """

    def __init__(
        self,
        source: Codec | PathLike | None,
        device: str = "cpu",
        thread_count: int | None = None,
        allow_import: Collection[str] = (),
    ) -> None:
        self._named_codec = source if isinstance(source, Codec) else None
        self._uses_default_model = source is None
        self._source = str(DEFAULT_MODEL if source is None else source)
        self._path = (
            None
            if self._named_codec
            else list_shipped_models().get(self._source) or expand_user_path(self._source)
        )
        self._device, self._thread_count, self._allow_import = device, thread_count, allow_import
        self._codecs: dict[bytes, Codec] = {}
        self._checkpoint_identities: dict[Path, str] = {}  # Cached, since they are slow to read.
        self._read_errors: dict[Path, str] = {}  # Why a file in the directory was not usable.
        self._lock = ForkSafeLock()

    def get_encoding_codec(self) -> Codec:
        """Return the codec to compress with. If it is a run's checkpoint, the run backs it up.

        Raises:
            InputError: `source` cannot be read, or is a directory without exactly one model.
            FormatError: It is not a model.
            ModelError: The model is damaged or not allowed.
        """
        with self._lock:
            if self._named_codec is None:
                source = self._get_encoding_source()
                self._named_codec = self._load_codec(self._read_model(source))
                if self._path is not None and not is_public_name(source):
                    path = expand_user_path(source)
                    limit = get_strictest_permissions([self._path, path])
                    _SOURCES[self._named_codec] = path.resolve(), limit
                    back_up_checkpoint(self._path, self._named_codec.file, limit)
                if self._named_codec.adapter.codes_records:  # A record does not name its model.
                    engine: Any = self._named_codec.engine
                    engine.origin = RunBackups.locate(
                        expand_user_path(source).absolute(), self._named_codec.file.identity
                    )
            return self._named_codec

    def get_access_limit(self, output_path: Path | None = None) -> AccessLimit:
        """Return who can read the encoding model's file, and so may read a file that embeds it.

        Args:
            output_path: That file. The directories above the model count too, unless they are also
                above it. For None, they do not count.
        """
        path, limit = _SOURCES.get(self.get_encoding_codec(), (None, PUBLIC))
        if path is None or output_path is None:
            return limit
        return limit & compute_directory_limit([path.parent], output_path.parent)

    def resolve_codec(self, header: Header) -> Codec:
        """Return the codec for the member with `header`.

        If `source` is a single model, it is returned even if it is the wrong one, and
        `Codec.decode_member` rejects it.

        Raises:
            WrongModelError: No model was named, or the named directory lacks the header's model.
        """
        with self._lock:
            if header.identity in self._codecs:
                return self._codecs[header.identity]
            if self._named_codec is not None and self._named_codec.file.identity == header.identity:
                return self._named_codec
            if header.model:
                return self._load_codec(parse_model(header.model, self._allow_import))
            # A header names a shipped model only by its identity.
            if shipped_path := dict(list_model_files(SHIPPED_DIRECTORY)).get(header.identity.hex()):
                return self._load_codec(self._read_model(shipped_path))
            if self._uses_default_model:
                raise WrongModelError(
                    f"the file was written with the model {header.model_label}, which does not "
                    "ship with bitfold: name it with -m MODEL (model=...)"
                )
            if self._path is not None and self._path.is_dir():
                return self._load_codec(self._search_directory(self._path, header))
            # A header may select a revision of the named model, but never another model to fetch.
            if is_public_name(self._source) and header.model_name.startswith(f"{self._source}@"):
                return self._load_codec(self._read_model(header.model_name))
            return self.get_encoding_codec()

    def check_model_preserved(self, output_path: Path) -> None:
        """Raise `OutputError` if `output_path` is, under any name, a file of the named models."""
        if os.path.isfile(output_path) and self._is_model_file(output_path):  # noqa: PTH113
            raise OutputError(
                f"{output_path} is the model, and files written with it would be lost"
            )

    def _is_model_file(self, path: Path) -> bool:
        if self._path is None:
            source = _SOURCES.get(self.get_encoding_codec())
            return source is not None and source[0].exists() and path.samefile(source[0])
        if self._source.startswith("hf:"):
            directory = Path(self._source.removeprefix("hf:")).expanduser()
            return any(file.is_file() and file.samefile(path) for file in directory.glob("*"))
        if not self._path.is_dir():
            return self._path.exists() and path.samefile(self._path)
        if not (path.suffix == ".ckpt" or read_declared_identity(path)):
            return False
        return any(file.is_file() and file.samefile(path) for file in self._path.rglob("*"))

    def _get_encoding_source(self) -> PathLike:
        if self._path is None or not self._path.is_dir():
            return self._source
        if (self._path / EXPORT_NAME).is_file():
            return self._path / EXPORT_NAME
        exports = dict(list_model_files(self._path))
        if len(exports) != 1:
            _validate_readable(self._path)
            raise InputError(
                f"the directory {self._path} holds {len(exports)} models: name the one to write "
                "with"
            )
        return exports.popitem()[1]

    def _search_directory(self, directory: Path, header: Header) -> ModelFile:
        """Search exports first, since they declare their identity. A checkpoint must be parsed."""
        other_identities, first_error = [], None
        for identity, path in list_model_files(directory):
            if identity != header.identity.hex():
                other_identities.append(identity)
                continue
            try:
                return self._read_model(path)
            except BitfoldError as error:  # Another copy may be intact.
                first_error = first_error or error
        if first_error:
            raise first_error
        for path in sorted(directory.rglob("*.ckpt")):
            if path not in self._checkpoint_identities:
                self._checkpoint_identities[path] = ""
                try:
                    self._checkpoint_identities[path] = self._read_model(path).identity.hex()
                except BitfoldError as error:
                    self._read_errors[path] = str(error)
            if self._checkpoint_identities[path] == header.identity.hex():
                return self._read_model(path)
            other_identities.append(self._checkpoint_identities[path])
        names = list(dict.fromkeys(filter(None, other_identities)))
        identities_text = ", ".join(names[:5]) + (", ..." if len(names) > 5 else "")
        _validate_readable(directory)
        read_error = next(iter(self._read_errors.values()), "")
        raise WrongModelError(
            f"the file was written with the model {header.model_label}, and "
            f"the directory {directory} "
            + (f"holds only {identities_text}" if identities_text else "holds no model")
            + (f", apart from a checkpoint that does not load ({read_error})" if read_error else "")
        )

    def _read_model(self, source: PathLike) -> ModelFile:
        return read_model(source, self._allow_import)

    def _load_codec(self, model_file: ModelFile) -> Codec:
        if model_file.identity not in self._codecs:
            self._codecs[model_file.identity] = Codec(model_file, self._device, self._thread_count)
        return self._codecs[model_file.identity]


def _validate_readable(directory: Path) -> None:
    """Raise `InputError` if a search may have missed a model because it cannot be read."""
    with wrap_read_errors(directory):
        os.scandir(directory).close()
        for path in directory.rglob("*.safetensors"):
            if path.is_file():
                path.open("rb").close()
