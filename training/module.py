"""The `LightningModule` that trains any `Model` to minimise its bits per symbol."""

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor

from bitfold.coding.registry import get_class_path
from bitfold.coding.store.checkpoints import build_checkpoint_entry
from bitfold.coding.store.model_file import METADATA_KEY
from bitfold.errors import BitfoldError, ModelError, get_first_line
from bitfold.models.base import Batch, Loss, Model
from bitfold.training.data.base import SPLIT_SEED, TrainingData
from bitfold.training.schedule import Progress, Schedule
from bitfold.training.sparse_ddp import average_over_ranks


class CompressionModule(LightningModule):
    """Trains in one infinite epoch. `TrainingControlCallback` schedules validation and stopping.

    Args:
        model: The model to train.
        data: The source of training and validation batches.
        make_optimizer: Builds the optimizer from `model.parameter_groups()`.
        schedule: The learning rate and KL weight schedules.
        progress: The run's limits and counters, which the callback updates.
        seed: The seed of the batches and of torch's random numbers.
    """

    def __init__(
        self,
        model: Model,
        data: TrainingData,
        make_optimizer: Callable[[list[dict[str, Any]]], torch.optim.Optimizer],
        schedule: Schedule,
        progress: Progress,
        seed: int,
    ) -> None:
        super().__init__()
        self.model, self.data, self.make_optimizer = model, data, make_optimizer
        self.schedule, self.progress, self.seed = schedule, progress, seed
        self.totals: Counter[str] = Counter()  # Loss sums since the callback last cleared them.

    @property
    def allowed_imports(self) -> list[str]:
        """The modules that this run's stored models may import: that of the configured class."""
        return [type(self.model).__module__]

    def configure_optimizers(self) -> torch.optim.Optimizer | None:
        if not is_trainable(self.model):
            return None
        optimizer = self.make_optimizer(self.model.parameter_groups())
        self._peak_learning_rates = [
            group["lr"] * group.get("lr_scale", 1) for group in optimizer.param_groups
        ]
        return optimizer

    def train_dataloader(self) -> Iterator[Batch]:
        world_size = self.trainer.world_size
        first_index = self.progress.steps * self.trainer.accumulate_grad_batches
        for index in itertools.count(first_index * world_size + self.global_rank, world_size):
            self._seed_torch(self.seed, index, 0)
            yield self.data.get_train_batch(self.seed, index)

    def training_step(self, batch: Batch, batch_index: int) -> Tensor | None:
        accumulation_index = batch_index % self.trainer.accumulate_grad_batches
        self._seed_torch(self.seed, self.progress.steps, 1, self.global_rank, accumulation_index)
        loss = self._compute_loss(batch)
        self.totals.update(_extract_totals(loss))
        if not is_trainable(self.model):
            return None
        objective = _compute_objective(loss)
        if loss.kl_bits is not None:
            discount = 1 - self.schedule.compute_kl_weight(self.progress.fraction)
            objective = objective - discount * loss.kl_bits
        return objective / loss.symbols

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        for weight in self.parameters() if self.trainer.world_size > 1 else ():
            if weight.grad is not None and weight.grad.is_sparse:
                weight.grad = average_over_ranks(self.trainer.strategy, weight.grad)
        lr_factor = self.schedule.compute_lr_factor(self.progress.fraction)
        for index, group in enumerate(optimizer.param_groups):
            group["lr"] = self._peak_learning_rates[index] * lr_factor

    def configure_gradient_clipping(
        self,
        optimizer: torch.optim.Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """Clip the norm of the dense gradients. Lightning's clipping fails on sparse gradients."""
        dense = [p for p in self.parameters() if p.grad is not None and not p.grad.is_sparse]
        if gradient_clip_val and dense:
            torch.nn.utils.clip_grad_norm_(dense, gradient_clip_val, foreach=True)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[METADATA_KEY] = build_checkpoint_entry(self.model)

    @torch.no_grad()
    def run_validation(self) -> tuple[dict[str, float], Batch]:
        """Evaluate the validation batches in full precision, partitioned among the ranks.

        Returns:
            The loss totals summed over all ranks, and the last batch, for `generate_previews`.
        """
        totals: Counter[str] = Counter()
        with self._use_eval_mode():
            for index, batch in enumerate(self.data.iter_val_batches()):
                if index % self.trainer.world_size == self.global_rank:
                    self._seed_torch(SPLIT_SEED, index)
                    totals.update(
                        _extract_totals(self._compute_loss(move_data_to_device(batch, self.device)))
                    )
        return self.sum_over_ranks(totals), batch

    @torch.no_grad()
    def generate_previews(self, batch: Batch) -> Mapping[str, bytes | Tensor]:
        """Return the model's previews of `batch` for TensorBoard, by name."""
        with self._use_eval_mode():
            return self.model.previews(move_data_to_device(batch, self.device))

    def compute_trial_loss(self) -> Tensor:
        """Return the next batch's loss in bits, without updating running statistics."""
        batch = self.data.get_train_batch(self.seed, self.progress.steps)
        # cuDNN's recurrent layers have no gradients outside training mode.
        with self._use_eval_mode(), torch.backends.cudnn.flags(enabled=False):
            return _compute_objective(self._compute_loss(move_data_to_device(batch, self.device)))

    def sum_over_ranks(self, totals: Counter[str]) -> dict[str, float]:
        """Sum `totals` over all ranks, in rank order. Every rank must call this."""
        gathered: list[Any] = [dict(totals)] * self.trainer.world_size
        if len(gathered) > 1:
            torch.distributed.all_gather_object(gathered, dict(totals))
        names = dict.fromkeys(name for value in gathered for name in value)
        return {name: sum(value.get(name, 0) for value in gathered) for name in names}

    @contextlib.contextmanager
    def _use_eval_mode(self) -> Iterator[None]:
        self.model.eval()
        yield
        self.model.train()

    def _compute_loss(self, batch: Batch) -> Loss:
        try:
            return self.model.loss(batch)
        except BitfoldError:
            raise
        except (RuntimeError, IndexError) as error:
            raise ModelError(
                f"{get_class_path(type(self.model))} failed on a batch of shape "
                f"{tuple(batch.symbols.shape)}: {get_first_line(error)}"
            ) from error

    def _seed_torch(self, *key: int) -> None:
        """Seed torch from `key` alone, so that a resumed run equals an uninterrupted one."""
        seed = int(np.random.SeedSequence(key).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)


def is_trainable(model: Model) -> bool:
    """Return whether any parameter of `model` requires gradients.

    If none does, `Model.prepare` fits the model completely.
    """
    return any(parameter.requires_grad for parameter in model.parameters())


def normalize_per_symbol(totals: Mapping[str, float]) -> dict[str, float]:
    """Divide each of `totals` by `totals["symbols"]`, and omit that key.

    The `loss` entry is the training objective: the bits plus any distortion penalty.
    """
    symbol_count = totals["symbols"] or math.nan
    return {name: total / symbol_count for name, total in totals.items() if name != "symbols"}


def _compute_objective(loss: Loss) -> Tensor:
    return loss.bits if loss.penalty_bits is None else loss.bits + loss.penalty_bits


def _extract_totals(loss: Loss) -> dict[str, float]:
    sums = {"bits_per_symbol": loss.bits, "loss": _compute_objective(loss), **loss.parts}
    numbers = {name: float(torch.as_tensor(value).detach()) for name, value in sums.items()}
    return {"symbols": loss.symbols, **numbers}
