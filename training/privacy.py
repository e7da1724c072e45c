"""The input files of a run, and the permissions that they imply for its output files."""

from pathlib import Path

from omegaconf import DictConfig

from bitfold.errors import InputError
from bitfold.file_io.datasets.files import find_files
from bitfold.file_io.derived_files import (
    OWNER_ONLY,
    compute_access_limit,
    validate_inputs_preserved,
)
from bitfold.file_io.permissions import AccessLimit
from bitfold.training.data.base import TrainingData
from bitfold.training.data.synthetic import SyntheticData
from bitfold.training.run_directory import RunDirectory


def list_data_files(data_config: DictConfig, data: TrainingData) -> list[Path] | None:
    """Return the files behind `data.train` and `data.val`, or None if a user's code reads them."""
    if isinstance(data, SyntheticData):
        return []
    patterns = [data_config[key] for key in ("train", "val") if data_config.get(key)]
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        return None
    try:
        return [path for pattern in patterns for path in find_files(pattern)]
    except InputError:  # The data was read already, so the value is not a path.
        return None


def protect_inputs(
    data_files: list[Path] | None, run_directory: RunDirectory, checkpoint: Path | None
) -> AccessLimit:
    """Check that the run replaces none of its data, and return who may read its files.

    Args:
        data_files: The result of `list_data_files`. Unknown files count as private.
        run_directory: The run's directory. Its existing model stays as private as it is.
        checkpoint: The checkpoint to resume from, whose weights may reveal earlier data.

    Raises:
        OutputError: If a data file is one of the run's own files.
    """
    if data_files is None:
        return OWNER_ONLY
    validate_inputs_preserved(data_files, run_directory.list_files())
    models = [path for path in (checkpoint, run_directory.model_path) if path and path.exists()]
    return compute_access_limit([*data_files, *models], run_directory.path)
