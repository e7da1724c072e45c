"""Training inside a Slurm job, which supplies only the ranks that `srun` started."""

import contextlib
import os
import signal
from collections.abc import Iterator

from lightning.pytorch.plugins.environments import SLURMEnvironment, TorchElasticEnvironment

from bitfold.errors import ConfigError


class SrunEnvironment(SLURMEnvironment):
    """The ranks of a job step with several tasks, from `--ntasks` or `--ntasks-per-node`."""

    def __init__(self) -> None:
        # The base constructor rejects --ntasks. Requeueing writes a checkpoint outside run_dir.
        self.auto_requeue, self.requeue_signal = False, signal.SIGUSR1

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """Raise `ConfigError` unless the step has one task for each device of each node."""
        node_count = int(os.environ.get("SLURM_STEP_NUM_NODES", num_nodes))
        if (self.world_size(), node_count) != (num_devices * num_nodes, num_nodes):
            raise ConfigError(
                f"srun started {self.world_size()} tasks on {node_count} nodes; expected "
                f"--nodes={num_nodes} --ntasks-per-node={num_devices} for "
                f"trainer.num_nodes={num_nodes} and trainer.devices={num_devices}"
            )


def validate_node_rank(node_count: int) -> None:
    """Raise `ConfigError` if a Slurm job's only process would wait for other nodes forever."""
    has_node_rank = "NODE_RANK" in os.environ or "GROUP_RANK" in os.environ
    if node_count > 1 and "SLURM_NTASKS" in os.environ and not has_node_rank:
        raise ConfigError(
            f"trainer.num_nodes={node_count}, and Slurm started one process: "
            "start the command with srun, or set NODE_RANK on each node"
        )


@contextlib.contextmanager
def disable_slurm_detection() -> Iterator[SrunEnvironment | None]:
    """Keep Lightning from detecting Slurm, by the job name that it documents for this purpose.

    With detection, it loads any `hpc_ckpt_*.ckpt` in the working directory, and takes the job's
    task count for the world size even if the batch script started a single process.

    Yields:
        The environment for DDP if `srun` started several tasks, and None otherwise.
    """
    if not SLURMEnvironment.detect():
        yield None
        return
    # A batch script has SLURM_NTASKS and SLURM_PROCID=0 too, but no step.
    has_ranks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1
    job_name = os.environ.get("SLURM_JOB_NAME")
    os.environ["SLURM_JOB_NAME"] = "interactive"
    try:
        yield SrunEnvironment() if has_ranks and not TorchElasticEnvironment.detect() else None
    finally:
        if job_name is None:
            del os.environ["SLURM_JOB_NAME"]
        else:
            os.environ["SLURM_JOB_NAME"] = job_name
