"""Construction of a run's data, model and trainer from its config, with config validation."""

import math
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from omegaconf import DictConfig

from bitfold import configs
from bitfold.coding.codec import validate_device
from bitfold.coding.store.model_file import describe_model
from bitfold.common.validation import validate_integer
from bitfold.errors import ConfigError, get_first_line
from bitfold.models.base import Model
from bitfold.training.data.base import TrainingData, validate_size
from bitfold.training.module import CompressionModule, is_trainable
from bitfold.training.precision import has_fast_bfloat16
from bitfold.training.run_directory import AtomicCheckpointIO
from bitfold.training.schedule import Progress, Schedule, parse_duration
from bitfold.training.slurm import SrunEnvironment, validate_node_rank
from bitfold.training.sparse_ddp import SparseDDPStrategy

_DEFAULT_MAX_SECONDS = 600


def build_module(config: DictConfig) -> CompressionModule:
    """Build the data and the model from the `train` config, and run `Model.prepare`.

    Raises:
        ConfigError: If a value in `config` is invalid.
        InputError: If the training data is unreadable or unsupported.
        ModelError: If the model cannot be stored, or a user's model fails its checks.
    """
    seed = validate_integer("seed", config.seed, 0, 2**64 - 1)
    schedule: Schedule = configs.instantiate_group(config, "schedule")
    max_steps, max_seconds = _parse_limits(config.trainer)
    torch.manual_seed(seed)
    data: TrainingData = configs.instantiate_group(config, "data")
    model = _build_model(config, data)
    make_optimizer = configs.instantiate_group(config, "optimizer")
    progress = Progress(1, None, None)
    if is_trainable(model):
        with configs.wrap_config_errors("optimizer"):
            learning_rate = make_optimizer(model.parameter_groups()).param_groups[0]["lr"]
        if not 0 < learning_rate < math.inf:
            raise ConfigError(f"optimizer.lr must be above zero and finite, not {learning_rate}")
        max_passes = schedule.max_passes
        progress = Progress(
            max_steps, max_seconds, max_passes and max_passes * data.train_symbol_count
        )
    return CompressionModule(model, data, make_optimizer, schedule, progress, seed)


def _parse_limits(trainer: DictConfig) -> tuple[int | None, float | None]:
    max_steps, duration = trainer.get("max_steps"), trainer.get("max_time")
    if max_steps is None and duration is None:
        return None, _DEFAULT_MAX_SECONDS
    return (
        None if max_steps is None else validate_integer("trainer.max_steps", max_steps, 1),
        None if duration is None else parse_duration(duration),
    )


def _build_model(config: DictConfig, data: TrainingData) -> Model:
    # Arguments inferred from the data apply if the model accepts them and the config omits them.
    parameters = configs.get_target_parameters(config, "model")
    data_arguments = {
        name: value
        for name, value in data.get_model_arguments().items()
        if name in parameters and config.model.get(name) is None
    }
    model: Any = configs.instantiate_group(config, "model", **data_arguments)
    description = describe_model(model)  # Raises before training if the model cannot be stored.
    data.attach_model(model)
    model.prepare(data.iter_epoch())
    if description["model_class"] is not None:  # Validate a user's model before training.
        from bitfold.coding.store.model_checks import check_model

        check_model(model)
    return model


def build_trainer(
    config: DictConfig, checkpoint_io: AtomicCheckpointIO, srun: SrunEnvironment | None
) -> Trainer:
    """Build the Lightning trainer without its limits, validation, checkpoints and logging.

    `TrainingControlCallback` provides those.

    Args:
        config: The `train` config.
        checkpoint_io: Writes the checkpoints.
        srun: The result of `disable_slurm_detection`, inside which this must be called.

    Raises:
        ConfigError: If an option is invalid, or the processes do not match `trainer.devices`.
    """
    device = config.device
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    accelerator, _, index = validate_device(str(device)).partition(":")
    options = configs.to_container(config.trainer)
    for limit in ("max_steps", "max_time"):
        options.pop(limit, None)
    validate_size("trainer.accumulate_grad_batches", options.get("accumulate_grad_batches", 1))
    if isinstance(clip_norm := options.get("gradient_clip_val"), int | float) and clip_norm < 0:
        raise ConfigError(f"trainer.gradient_clip_val must not be negative, and is {clip_norm}")
    requested_devices = options.get("devices", "auto")
    if index and requested_devices not in ("auto", -1, 1, [int(index)]):
        raise ConfigError(
            f"device={device} selects one GPU, and trainer.devices is {requested_devices}: "
            "use device=cuda"
        )
    if index:
        options["devices"] = [int(index)]
    if options.get("precision") == "auto":
        options["precision"] = "bf16-mixed" if has_fast_bfloat16(accelerator) else "32-true"
    if options.get("strategy") == "ddp":
        options["strategy"] = SparseDDPStrategy(cluster_environment=srun)
    try:
        trainer = Trainer(
            accelerator=accelerator,
            logger=False,
            plugins=[checkpoint_io],
            max_epochs=-1,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            use_distributed_sampler=False,
            **options,
        )
    except (TypeError, ValueError, MisconfigurationException) as error:
        raise ConfigError(f"trainer: {get_first_line(error)}") from error
    if srun and isinstance(trainer.strategy, SparseDDPStrategy):
        srun.validate_settings(trainer.num_devices, trainer.num_nodes)
    process_count = trainer.num_devices * trainer.num_nodes
    if max(trainer.world_size, process_count) > 1 and not isinstance(
        trainer.strategy, SparseDDPStrategy
    ):
        raise ConfigError(
            f"{max(trainer.world_size, process_count)} processes need trainer=ddp, "
            f"but the strategy is {type(trainer.strategy).__name__}"
        )
    if trainer.world_size != process_count:
        raise ConfigError(
            f"the launcher started {trainer.world_size} processes; expected {process_count} for "
            f"trainer.devices={trainer.num_devices} and trainer.num_nodes={trainer.num_nodes}"
        )
    if srun is None:
        validate_node_rank(trainer.num_nodes)
    return trainer
