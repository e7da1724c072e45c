"""The `resume` option: path resolution, and validation of the config against the checkpoint."""

from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from bitfold import configs
from bitfold.coding.store.checkpoints import extract_model_file, read_checkpoint
from bitfold.coding.store.model_file import describe_model
from bitfold.coding.store.run_directory import find_run_directory
from bitfold.errors import FormatError, InputError, ModelError, TrainingError
from bitfold.file_io.paths import expand_user_path
from bitfold.training.callbacks.training_control import TrainingControlCallback
from bitfold.training.run_directory import RunDirectory


def resolve_run_paths(config: DictConfig) -> tuple[RunDirectory, Path | None]:
    """Return the run directory for `config`, and the checkpoint to resume from or None.

    Raises:
        InputError: If `config.resume` names no checkpoint.
    """
    run_directory = RunDirectory(configs.resolve_run_directory(config))
    if config.resume is None:
        return run_directory, None
    path = expand_user_path(str(config.resume)).absolute()
    is_file_path = path.is_file() or (path.suffix == ".ckpt" and not path.is_dir())
    previous_run = RunDirectory(find_run_directory(path) if is_file_path else path)
    checkpoint = (
        previous_run.resume_checkpoint
        if path in (previous_run.path, previous_run.last_checkpoint)
        else path
    )
    if config.run_dir is None and previous_run.contains_checkpoint(
        checkpoint or previous_run.last_checkpoint
    ):
        run_directory = previous_run
    if checkpoint is None and run_directory.path.resolve() == previous_run.path.resolve():
        return run_directory, None  # The run ended before its first checkpoint, so it restarts.
    if checkpoint is None or not checkpoint.is_file():
        raise InputError(
            f"resume: there is no checkpoint at {path}; omit resume to start a new run"
        )
    return run_directory, checkpoint


def restore_checkpoint(path: Path, control: TrainingControlCallback) -> None:
    """Load the progress of the checkpoint at `path` into `control`, and validate the settings.

    The model and the optimizer are built from the config, so their settings must equal the
    checkpoint's. Lightning loads their tensors later.

    Raises:
        FormatError: If the file is not a valid checkpoint.
        TrainingError: If a setting differs, or the run has nothing to train or export.
    """
    module = control.module
    try:
        checkpoint = read_checkpoint(path)
        control.load_state_dict(checkpoint["callbacks"][control.state_key])
        stored = _get_model_settings(vars(extract_model_file(checkpoint, module.allowed_imports)))
        for state in filter(None, checkpoint["optimizer_states"]):  # Empty without gradients.
            stored |= _get_optimizer_settings(state)
    except (FormatError, KeyError, TypeError) as error:
        raise FormatError(f"resume: {path} is not a bitfold checkpoint, or is damaged") from error
    except ModelError as error:
        raise TrainingError(
            f"resume: {path} contains a different model class, or is damaged"
        ) from error
    requested = _get_model_settings(describe_model(module.model))
    optimizer = module.configure_optimizers()
    if optimizer is not None:  # Lightning would silently apply the checkpoint's settings.
        requested |= _get_optimizer_settings(optimizer.state_dict())
    for name, value in requested.items():
        if stored.get(name) != value:
            raise TrainingError(
                f"resume: the checkpoint has {name}={stored.get(name)}, but the config has "
                f"{name}={value}; repeat the command that started the run"
            )
    if module.progress.reached_limit and not control.best_metrics:  # Nothing to train or export.
        if optimizer is None:
            raise TrainingError("resume: this model is fitted in one pass, so start a new run")
        raise TrainingError(
            f"resume: the run has reached {module.progress.reached_limit}; increase it"
        )


def _get_model_settings(description: dict[str, Any]) -> dict[str, Any]:
    """Return the settings except the revision: a run may resume with a newer quantiser."""
    arguments = {f"model.{name}": value for name, value in description["arguments"].items()}
    return {name: description[name] for name in ("family", "model_class")} | arguments


def _get_optimizer_settings(state: dict[str, Any]) -> dict[str, Any]:
    """Return the settings except the learning rate, which a resumed run reads from its config."""
    group = state["param_groups"][0]
    return {f"optimizer.{key}": group[key] for key in group if key not in ("params", "lr")}
