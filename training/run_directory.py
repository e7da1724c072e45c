"""The output directory of a training run.

Compressed files cannot be decoded without their model, so models and checkpoints are written
atomically, and a replaced model is backed up.
"""

import contextlib
import io
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import yaml
from lightning.pytorch.plugins.io import TorchCheckpointIO

from bitfold.coding.store.export import export_model
from bitfold.coding.store.model_file import ModelFile
from bitfold.coding.store.model_names import read_model
from bitfold.coding.store.run_directory import (
    BACKUP_PATTERN,
    CHECKPOINT_DIRECTORY_NAME,
    CONFIG_NAME,
    EXPORT_NAME,
    get_backup_path,
)
from bitfold.errors import OutputError, TrainingError, wrap_write_errors
from bitfold.file_io.derived_files import apply_access_limit, write_restricted
from bitfold.file_io.paths import acquire_lock, is_partial
from bitfold.file_io.permissions import PUBLIC, AccessLimit, restrict_permissions


@dataclass(frozen=True)
class RunDirectory:
    """The directory of a run's model, checkpoints, config and TensorBoard events.

    Methods that write raise `OutputError` on failure.
    """

    path: Path
    access_limit: AccessLimit = PUBLIC  # Applies to every file that the run writes.

    @property
    def model_path(self) -> Path:
        """The export of the best checkpoint."""
        return self.path / EXPORT_NAME

    @property
    def checkpoint_directory(self) -> Path:
        """The directory of `best_checkpoint` and `last_checkpoint`."""
        return self.path / CHECKPOINT_DIRECTORY_NAME

    @property
    def best_checkpoint(self) -> Path:
        """The checkpoint with the lowest validation loss."""
        return self.checkpoint_directory / "best.ckpt"

    @property
    def last_checkpoint(self) -> Path:
        """The checkpoint that was written last."""
        return self.checkpoint_directory / "last.ckpt"

    @property
    def resume_checkpoint(self) -> Path | None:
        """The checkpoint to resume from, or None. A killed run may have only `best_checkpoint`."""
        return next(
            (path for path in (self.last_checkpoint, self.best_checkpoint) if path.is_file()), None
        )

    @property
    def config_path(self) -> Path:
        """The resolved config."""
        return self.path / CONFIG_NAME

    def list_files(self) -> list[Path]:
        """Return the existing files that runs have written here."""
        patterns = (EXPORT_NAME, BACKUP_PATTERN, CONFIG_NAME, "events.out.*")
        paths = [path for pattern in patterns for path in self.path.glob(pattern)]
        return [
            path for path in (*paths, self.best_checkpoint, self.last_checkpoint) if path.is_file()
        ]

    def contains_checkpoint(self, checkpoint: Path) -> bool:
        """Return whether this is a run directory and `checkpoint` is one of its checkpoints."""
        return (
            self._has_run_config()
            and checkpoint.parent.resolve() == self.checkpoint_directory.resolve()
        )

    def validate_available(self, checkpoint: Path | None) -> None:
        """Check that the directory is reusable, or belongs to the run that is being resumed.

        Args:
            checkpoint: The checkpoint to resume from, or None for a new run.

        Raises:
            TrainingError: If the directory holds another run or unrelated files.
        """
        if (checkpoint is not None and self.contains_checkpoint(checkpoint)) or self._is_reusable():
            return
        resumable = self.resume_checkpoint is not None and self._has_run_config()
        raise TrainingError(
            f"run_dir {self.path} is not empty: choose another directory"
            + f", or continue its run with resume={self.path}" * resumable
        )

    @contextlib.contextmanager
    def acquire_lock(self, checkpoint: Path | None) -> Iterator[None]:
        """Create, lock and validate the directory. The OS releases the lock if the process dies.

        Args:
            checkpoint: The checkpoint to resume from, or None for a new run.

        Raises:
            OutputError: If the path is not valid UTF-8 or cannot be written.
            TrainingError: If another run holds the lock, or `validate_available` fails.
        """
        with contextlib.ExitStack() as stack:
            try:
                str(self.path).encode()
            except UnicodeError as error:
                raise OutputError(f"run_dir {self.path}: TensorBoard requires UTF-8") from error
            with wrap_write_errors(self.path):
                self._create_directory(self.path)
                try:
                    acquire_lock(self.path.resolve(), stack)
                except BlockingIOError as error:
                    raise TrainingError(f"run_dir {self.path} is in use by another run") from error
            self.validate_available(checkpoint)
            self._remove_stale_files()
            stack.callback(self._remove_stale_files)
            with wrap_write_errors(self.path):  # An earlier run may have had less private data.
                for path in filter(
                    Path.exists, [self.path, self.checkpoint_directory, *self.list_files()]
                ):
                    restrict_permissions(path, self.access_limit)
            yield

    def initialize_run(self, config: str, allow_import: list[str]) -> None:
        """Write the config, and back up the models of the checkpoints that will be replaced.

        Args:
            config: The resolved config as YAML.
            allow_import: The modules that the checkpoints' models may import.
        """
        with wrap_write_errors(self.checkpoint_directory):
            self._create_directory(self.checkpoint_directory)
        with write_restricted(self.config_path, self.access_limit) as file:
            file.write(config.encode())
        for path in (self.best_checkpoint, self.last_checkpoint):
            if path.exists():
                self._back_up_model(read_model(path, allow_import), path)

    def copy_best_to_last(self) -> None:
        """Copy `best_checkpoint` to `last_checkpoint`, which avoids freezing the model again."""
        with (
            self.best_checkpoint.open("rb") as best,
            write_restricted(self.last_checkpoint, self.access_limit) as last,
        ):
            shutil.copyfileobj(best, last)

    def export_best(self, allow_import: list[str]) -> Path | None:
        """Export `best_checkpoint` to `model_path`.

        Args:
            allow_import: The modules that the stored models may import.

        Returns:
            The backup path of the replaced model, or None if no different model was replaced.
        """
        best, backup_path = read_model(self.best_checkpoint, allow_import), None
        if self.model_path.exists():
            previous = read_model(self.model_path, allow_import)
            if previous.identity != best.identity:
                backup_path = self._back_up_model(previous, self.model_path)
        export_model(best, self.model_path, force=True, source=self.best_checkpoint)
        return backup_path

    def _back_up_model(self, model_file: ModelFile, source: Path) -> Path:
        path = get_backup_path(self.path, model_file)
        if not path.exists():
            export_model(model_file, path, source=source)
        return path

    def _create_directory(self, path: Path) -> None:
        with contextlib.suppress(FileExistsError):
            path.mkdir(self.access_limit.creation_mask, parents=True)
            apply_access_limit(path, self.access_limit)

    def _has_run_config(self) -> bool:
        """Check the config's keys, since unrelated projects may use the same file names."""
        try:
            keys = set(yaml.safe_load(self.config_path.read_bytes()))
        except (OSError, yaml.YAMLError, TypeError):
            return False
        return {"run_dir", "resume", "schedule"} <= keys

    def _is_reusable(self) -> bool:
        """Return whether the directory is absent or holds only stale files."""
        if not self.path.is_dir():
            return not self.path.exists()
        return {*self.path.iterdir(), *self.checkpoint_directory.glob("*")} <= set(
            self._list_stale_files()
        )

    def _list_stale_files(self) -> list[Path]:
        """List the files that remain of a run that ended before its first checkpoint.

        The config is deleted last, since it identifies the event files as those of a run.
        """
        partials = filter(is_partial, [*self.path.iterdir(), *self.checkpoint_directory.glob("*")])
        run_files = (
            [*self.path.glob("events.out.*"), self.config_path] if self._has_run_config() else []
        )
        return [
            *partials,
            *[self.checkpoint_directory] * self.checkpoint_directory.is_dir(),
            *run_files,
        ]

    def _remove_stale_files(self) -> None:
        with contextlib.suppress(OSError):
            for path in self._list_stale_files() if self._is_reusable() else ():
                (path.rmdir if path.is_dir() else path.unlink)()


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes checkpoints atomically, with the permissions in `access_limit`."""

    access_limit = PUBLIC

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        buffer = io.BytesIO()  # torch.save would replace the OSError of a full disk.
        torch.save(checkpoint, buffer)
        with write_restricted(Path(path), self.access_limit) as file:
            file.write(buffer.getbuffer())
