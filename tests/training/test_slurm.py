"""Training under the environment variables that `sbatch` and `srun` set."""

import os
from unittest import mock

import pytest
from support import build_train_arguments, generate_prose

from bitfold import configs, train
from bitfold.errors import ConfigError
from bitfold.training.assembly import build_trainer
from bitfold.training.run_directory import AtomicCheckpointIO
from bitfold.training.slurm import disable_slurm_detection

BATCH_SCRIPT = {
    "SLURM_JOB_NAME": "job",
    "SLURM_JOB_ID": "7",
    "SLURM_NTASKS": "4",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
    "SLURM_NODEID": "0",
}
LAST_OF_FOUR_TASKS = BATCH_SCRIPT | {
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_PROCID": "3",
    "SLURM_LOCALID": "1",
    "SLURM_NODEID": "1",
}


def create_trainer(environment, overrides):
    config = configs.compose("train", ["data.train=x", "device=cpu", *overrides.split()])
    with mock.patch.dict(os.environ, environment), disable_slurm_detection() as srun:
        trainer = build_trainer(config, AtomicCheckpointIO(), srun)
        is_external = trainer.strategy.cluster_environment.creates_processes_externally
        return trainer.world_size, trainer.global_rank, is_external


@pytest.mark.parametrize("task_count", ["1", "4"])
def test_a_batch_job_trains_and_ignores_hpc_checkpoints(task_count, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "corpus.txt").write_bytes(generate_prose(1000))
    (tmp_path / "hpc_ckpt_1.ckpt").write_text("loading this file fails")
    with mock.patch.dict(os.environ, BATCH_SCRIPT | {"SLURM_NTASKS": task_count}):
        assert train.main(build_train_arguments("markov", "corpus.txt", "run")) == 0
        assert os.environ["SLURM_JOB_NAME"] == "job"


@pytest.mark.parametrize(
    "variables", [{}, {"SLURM_NTASKS": "1"}, {"SLURM_NTASKS": "1", "SLURM_STEP_NUM_TASKS": "1"}]
)
def test_a_single_process_starts_the_other_ranks(variables):
    overrides = "trainer=ddp trainer.devices=2"
    assert create_trainer(BATCH_SCRIPT | variables, overrides) == (2, 0, False)


def test_srun_supplies_the_ranks():
    overrides = "trainer=ddp trainer.devices=2 trainer.num_nodes=2"
    assert create_trainer(LAST_OF_FOUR_TASKS, overrides) == (4, 3, True)


@pytest.mark.parametrize(
    ("environment", "overrides", "message"),
    [
        (BATCH_SCRIPT | {"SLURM_NTASKS": "1"}, "trainer.devices=2", "need trainer=ddp"),
        (BATCH_SCRIPT, "trainer=ddp trainer.num_nodes=2", "start the command with srun"),
        (LAST_OF_FOUR_TASKS, "trainer=ddp trainer.devices=2", "srun started 4 tasks on 2 nodes"),
        (LAST_OF_FOUR_TASKS, "trainer=ddp trainer.devices=4", "--nodes=1 --ntasks-per-node=4"),
    ],
)
def test_a_process_count_mismatch_is_rejected(environment, overrides, message):
    with pytest.raises(ConfigError, match=message):
        create_trainer(environment, overrides)


def test_one_gpu_index_conflicts_with_several_devices(monkeypatch):
    monkeypatch.setattr("bitfold.training.assembly.validate_device", str)
    with pytest.raises(ConfigError, match="device=cuda:0 selects one GPU"):
        create_trainer({}, "device=cuda:0 trainer=ddp trainer.devices=2")
