"""The layout of a training run's directory, and the backups of the models that it replaces.

A compressed file opens only with the model that wrote it, so a model that may have written one is
copied to `model-IDENTITY.safetensors` before training can replace it.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from bitfold.coding.store.model_file import ModelFile, read_declared_identity
from bitfold.coding.store.model_names import read_model
from bitfold.file_io.derived_files import write_restricted
from bitfold.file_io.permissions import AccessLimit

EXPORT_NAME = "model.safetensors"
CONFIG_NAME = "config.yaml"
CHECKPOINT_DIRECTORY_NAME = "checkpoints"
BACKUP_PATTERN = "model-*.safetensors"


def is_run_checkpoint(path: Path) -> bool:
    """Return whether `path` has the name and location of a checkpoint that training replaces."""
    return path.suffix == ".ckpt" and path.parent.name == CHECKPOINT_DIRECTORY_NAME


def find_run_directory(model_path: Path) -> Path:
    """Return the directory of the run that `model_path`, a checkpoint or an export, belongs to."""
    return model_path.parent.parent if is_run_checkpoint(model_path) else model_path.parent


def get_backup_path(run_directory: Path, model_file: ModelFile) -> Path:
    """Return the path at which `run_directory` retains `model_file`."""
    return run_directory / BACKUP_PATTERN.replace("*", model_file.identity.hex())


def list_model_files(directory: Path, pattern: str = "**/*.safetensors") -> list[tuple[str, Path]]:
    """Return the declared identity, in hexadecimal, and the path of each model file that matches.

    Args:
        directory: The directory to search.
        pattern: A glob pattern relative to `directory`.
    """
    paths = sorted(directory.glob(pattern))
    return [(identity, path) for path in paths if (identity := read_declared_identity(path))]


def back_up_checkpoint(path: Path, model_file: ModelFile, access_limit: AccessLimit) -> None:
    """Retain the model of a run's checkpoint, unless the run has it already or is read-only.

    Args:
        path: The file that the model was read from. Nothing is written unless it is a checkpoint.
        model_file: The model that is about to write files.
        access_limit: Who may read the backup.

    Raises:
        OutputError: The backup cannot be written.
    """
    path = path.resolve()
    run_directory = find_run_directory(path)
    if (
        is_run_checkpoint(path)
        and os.access(run_directory, os.W_OK)
        and model_file.identity.hex() not in dict(list_model_files(run_directory))
    ):
        with write_restricted(get_backup_path(run_directory, model_file), access_limit) as sink:
            sink.write(model_file.strip_weights().to_bytes())


@dataclass(frozen=True)
class RunBackups:
    """The retained models of a run, for records, which do not name the model that wrote them.

    Attributes:
        path: The absolute path of the loaded model: an export, a checkpoint, or a link to one.
        replaced_path: A retained model that `path` may have named before it was loaded, if any.
    """

    path: Path
    replaced_path: Path | None = None

    @classmethod
    def locate(cls, path: Path, identity: bytes) -> Self:
        """Return the backups of the run of the absolute `path`, whose model has `identity`."""
        paths = (path, path.resolve())
        if not any(
            candidate.name == EXPORT_NAME or is_run_checkpoint(candidate) for candidate in paths
        ):
            return cls(path)
        backups = cls(path).list_models().items()
        return cls(path, next((backup for other, backup in backups if other != identity), None))

    def list_models(self) -> dict[bytes, Path]:
        """Return the path of each backup that exists now, by the model's identity."""
        directories = sorted(
            {find_run_directory(path) for path in (self.path, self.path.resolve())}
        )
        return {
            bytes.fromhex(identity): path
            for directory in directories
            for identity, path in list_model_files(directory, BACKUP_PATTERN)
            if re.fullmatch("([0-9a-f]{2})+", identity)
        }

    def read_model(self, path: Path) -> ModelFile:
        """Return the model at `path`. Raises the errors of `model_names.read_model`."""
        return read_model(path)
