"""The training procedure, from a composed config to an exported model."""

import contextlib
import hashlib
import logging
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException
from omegaconf import DictConfig, OmegaConf

from bitfold.coding.store.user_classes import add_working_directory_to_path
from bitfold.errors import ConfigError, TrainingError
from bitfold.training import resuming
from bitfold.training.assembly import build_module, build_trainer
from bitfold.training.callbacks.training_control import TrainingControlCallback
from bitfold.training.module import is_trainable
from bitfold.training.privacy import list_data_files, protect_inputs
from bitfold.training.run_directory import AtomicCheckpointIO
from bitfold.training.slurm import disable_slurm_detection


@dataclass(frozen=True)
class TrainingResult:
    """The outcome of a training run.

    Attributes:
        model_path: The exported model, which has the lowest validation loss of the run.
        val_bits_per_symbol: The validation rate of that model.
        steps: The number of optimizer steps, including those before a resume.
        seconds: The training time, including the time before a resume.
        reached_limit: The config key of the limit that ended the run; None if it was interrupted.
        fitted_arguments: The constructor arguments of a model fitted without gradients, or None.
    """

    model_path: Path
    val_bits_per_symbol: float
    steps: int
    seconds: float
    reached_limit: str | None
    fitted_arguments: dict[str, Any] | None


def train(config: DictConfig) -> TrainingResult | None:
    """Train the model that the `train` config describes, and export its best checkpoint.

    Returns:
        The result on rank 0, which writes all files, and None on the other ranks.

    Raises:
        ConfigError: If `config` is invalid.
        InputError: If the data or the checkpoint to resume from cannot be read.
        OutputError: If the run directory cannot be written.
        TrainingError: If the run directory is unavailable, the checkpoint does not match `config`,
            or the loss diverges.
    """
    add_working_directory_to_path()
    run_directory, checkpoint = resuming.resolve_run_paths(config)
    with _suppress_lightning_output(), contextlib.ExitStack() as stack:
        checkpoint_io = AtomicCheckpointIO()
        trainer = build_trainer(
            config, checkpoint_io, stack.enter_context(disable_slurm_detection())
        )
        if trainer.is_global_zero:
            run_directory.validate_available(checkpoint)  # Fail before the slow data loading.
        module = build_module(config)
        if trainer.world_size > 1 and not is_trainable(module.model):
            raise ConfigError(
                f"{type(module.model).__name__} is fitted in one process, but "
                f"{trainer.world_size} are configured: leave out trainer=ddp"
            )
        if trainer.is_global_zero:
            data_files = list_data_files(config.data, module.data)
            checkpoint_io.access_limit = protect_inputs(data_files, run_directory, checkpoint)
            run_directory = replace(run_directory, access_limit=checkpoint_io.access_limit)
        data_key = hashlib.sha256(OmegaConf.to_yaml(config.data, resolve=True).encode()).hexdigest()
        control = TrainingControlCallback(module, run_directory, data_key)
        if checkpoint is not None:
            resuming.restore_checkpoint(checkpoint, control)

        stack.enter_context(control.stop_request)
        if trainer.is_global_zero:
            stack.enter_context(run_directory.acquire_lock(checkpoint))
        if limit := module.progress.reached_limit:  # Only the export may be missing.
            control.monitor.print_status(
                f"The run had reached {limit}: increase it to continue training."
            )
        else:
            if trainer.is_global_zero:
                run_directory.initialize_run(
                    OmegaConf.to_yaml(config, resolve=True), module.allowed_imports
                )
            _fit_model(trainer, control, checkpoint)
        return _export_model(control) if trainer.is_global_zero else None


def _fit_model(trainer: Trainer, control: TrainingControlCallback, checkpoint: Path | None) -> None:
    trainer.callbacks.append(control)  # type: ignore[attr-defined]
    try:
        trainer.fit(control.module, ckpt_path=checkpoint, weights_only=True)
    except SIGTERMException:  # SIGTERM arrived before the callback replaced Lightning's handler.
        pass
    except SystemExit as exit:  # Lightning converts KeyboardInterrupt to SystemExit.
        raise exit.__context__ or exit from None
    finally:
        control.monitor.close()


def _export_model(control: TrainingControlCallback) -> TrainingResult:
    run_directory, model, progress = control.run_directory, control.module.model, control.progress
    if run_directory.best_checkpoint.exists() and (
        backup_path := run_directory.export_best(control.module.allowed_imports)
    ):
        control.monitor.print_status(
            f"The previous model is now {backup_path}: its files and records require it."
        )
    if control.diverged:
        hint = (
            f"; the best model so far is {run_directory.model_path}"
            if run_directory.best_checkpoint.exists()
            else ""
        )
        raise TrainingError(
            f"the loss of {type(model).__name__} became NaN or infinite at step "
            f"{progress.steps}: try a lower optimizer.lr{hint}"
        )
    if not control.best_metrics:
        raise TrainingError("training was stopped before the first validation")
    bits_per_symbol = control.best_metrics["bits_per_symbol"]
    fitted_arguments = None if is_trainable(model) else model.arguments
    return TrainingResult(
        run_directory.model_path,
        bits_per_symbol,
        progress.steps,
        progress.seconds,
        progress.reached_limit,
        fitted_arguments,
    )


@contextlib.contextmanager
def _suppress_lightning_output() -> Iterator[None]:
    """Suppress Lightning's tips, and its warnings about features that the run does not use."""
    loggers = [logging.getLogger(f"lightning.{part}") for part in ("pytorch", "fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")
        try:
            for logger in loggers:
                logger.setLevel(logging.WARNING)
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
