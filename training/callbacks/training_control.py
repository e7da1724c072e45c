"""The callback that tracks progress, and schedules validation, checkpoints and stopping."""

import math
import time
from collections import Counter
from typing import Any

from lightning.pytorch import Callback, Trainer

from bitfold.training.callbacks.progress import ProgressMonitor
from bitfold.training.module import CompressionModule, is_trainable, normalize_per_symbol
from bitfold.training.run_directory import RunDirectory
from bitfold.training.signals import StopRequest

_LOG_INTERVAL_SECONDS = 1.0
_SAVE_INTERVAL_SECONDS = 600.0  # Bounds the training time that a crash can lose.
_PREVIEW_COUNT = 4  # Per run.
_PROGRESS_FIELDS = ("steps", "seconds", "symbols")


class TrainingControlCallback(Callback):
    """Validates at equal intervals of progress, saves checkpoints, and stops at a limit or signal.

    Args:
        module: The module that is being trained.
        run_directory: Receives the best and last checkpoints and the TensorBoard events.
        data_key: A hash of the `data` config. A checkpoint's best loss is restored only if its key
            is equal, since losses on different data are not comparable.
    """

    def __init__(
        self, module: CompressionModule, run_directory: RunDirectory, data_key: str
    ) -> None:
        self.module, self.progress, self.run_directory = module, module.progress, run_directory
        self.data_key = data_key
        self.monitor = ProgressMonitor(self.progress)
        self.stop_request = StopRequest()  # Local to this rank, and set asynchronously.
        self.interrupted = False  # Synchronised across ranks.
        self.diverged = False
        self.best_metrics: dict[str, float] = {}  # The validation metrics of the best checkpoint.
        self._last_validation_fraction = self._last_preview_fraction = 0.0
        self._last_log_seconds = self._last_save_seconds = 0.0
        self._unlogged_totals: Counter[str] = Counter()

    @property
    def state_key(self) -> str:
        """The key of this callback's state in every checkpoint, whatever the class is named."""
        return "Supervisor"

    def state_dict(self) -> dict[str, Any]:
        counters = {name: getattr(self.progress, name) for name in _PROGRESS_FIELDS}
        return {"spent": counters, "best": self.best_metrics, "data_key": self.data_key}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for name in _PROGRESS_FIELDS:
            setattr(self.progress, name, state_dict["spent"][name])
        self._last_validation_fraction = self._last_preview_fraction = self.progress.fraction
        self._last_save_seconds = self.progress.seconds
        if state_dict["data_key"] == self.data_key and self.run_directory.best_checkpoint.exists():
            self.best_metrics = state_dict["best"]

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        # Replace Lightning's SIGTERM handler, whose broadcast would interleave with other
        # collectives.
        self.stop_request.install_handlers()
        if trainer.is_global_zero:
            if is_trainable(self.module.model):
                self.monitor.print_status(self._format_plan(trainer))
            self.monitor.open(self.run_directory.path, self.run_directory.access_limit)
        self._start_time = time.monotonic() - self.progress.seconds

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        if trainer.global_step == self.progress.steps:  # Gradients are still accumulating.
            return
        self._record_step(trainer)
        progress = self.progress
        is_last_step = self.interrupted or progress.reached_limit is not None
        if not self.diverged:
            interval_count = self.module.schedule.compute_validation_count(
                progress.steps / max(progress.fraction, 1e-9)
            )
            should_validate = is_last_step or _has_crossed_boundary(
                self._last_validation_fraction, progress.fraction, interval_count
            )
            if (
                should_validate
                or progress.seconds >= self._last_log_seconds + _LOG_INTERVAL_SECONDS
            ):
                self._log_training()
            if should_validate:
                self._run_validation(trainer)
            elif progress.seconds >= self._last_save_seconds + _SAVE_INTERVAL_SECONDS:
                self._save_checkpoint(trainer)
        trainer.should_stop = is_last_step or self.diverged

    def _format_plan(self, trainer: Trainer) -> str:
        progress, max_passes = self.progress, self.module.schedule.max_passes
        limits = {"steps": progress.max_steps, "s": progress.max_seconds, "passes": max_passes}
        return (
            f"Training {type(self.module.model).__name__} on "
            f"{self.module.data.train_symbol_count:,} symbols ({self.module.device}, "
            f"{trainer.precision}) in {self.run_directory.path}, for at most "
            + " or ".join(f"{limit:,} {unit}" for unit, limit in limits.items() if limit)
        )

    def _record_step(self, trainer: Trainer) -> None:
        """Update the progress. All ranks use the clock of rank 0, so that their decisions agree."""
        local_totals = self.module.totals
        seconds = (time.monotonic() - self._start_time) * trainer.is_global_zero
        local_totals.update({"seconds": seconds, "interrupted": self.stop_request.is_requested})
        totals = self.module.sum_over_ranks(local_totals)
        local_totals.clear()
        self.progress.steps = trainer.global_step
        self.progress.seconds = totals.pop("seconds")
        self.progress.symbols += int(totals["symbols"])
        self.interrupted = bool(totals.pop("interrupted"))
        self.diverged = not math.isfinite(totals["loss"])
        self._unlogged_totals.update(totals)

    def _log_training(self) -> None:
        fraction = self.module.schedule.compute_lr_factor(self.progress.fraction)
        self.monitor.log_metrics(
            "train", normalize_per_symbol(self._unlogged_totals) | {"learning_rate_share": fraction}
        )
        self._unlogged_totals.clear()
        self._last_log_seconds = self.progress.seconds

    def _run_validation(self, trainer: Trainer) -> None:
        totals, batch = self.module.run_validation()
        metrics = normalize_per_symbol(totals)
        self._last_validation_fraction = self.progress.fraction
        self.diverged = not math.isfinite(metrics["loss"])
        if self.diverged:
            return
        self.monitor.log_metrics("val", metrics)
        # After a resume only rank 0 may have the best loss, and saving is a collective operation.
        is_best = trainer.strategy.broadcast(
            metrics["loss"] < self.best_metrics.get("loss", math.inf)
        )
        self._save_checkpoint(trainer, metrics if is_best else None)
        is_preview_due = _has_crossed_boundary(
            self._last_preview_fraction, self.progress.fraction, _PREVIEW_COUNT
        )
        if is_preview_due and trainer.is_global_zero and not (self.interrupted or self.diverged):
            self._last_preview_fraction = self.progress.fraction
            self.monitor.log_previews(self.module.generate_previews(batch))

    def _save_checkpoint(
        self, trainer: Trainer, best_metrics: dict[str, float] | None = None
    ) -> None:
        """Save the last checkpoint, and also the best if `best_metrics` is not None.

        The best is written first, so that the last never records a best model that is not on disk.
        """
        self.diverged = any(weight.isnan().any() for weight in self.module.parameters())
        if self.diverged:  # The loss misses NaN weights that no batch has used yet.
            return
        self.best_metrics = best_metrics or self.best_metrics
        trainer.save_checkpoint(
            self.run_directory.best_checkpoint
            if best_metrics
            else self.run_directory.last_checkpoint,
            weights_only=False,
        )
        if best_metrics and trainer.is_global_zero:
            self.run_directory.copy_best_to_last()
        self._last_save_seconds = self.progress.seconds


def _has_crossed_boundary(previous: float, current: float, interval_count: int) -> bool:
    """Return whether a multiple of 1 / `interval_count` is in (`previous`, `current`]."""
    return int(current * interval_count) > int(previous * interval_count)
