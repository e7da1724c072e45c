import gzip
import math
import os
import shutil
import signal
from unittest import mock

import pytest
import torch
from support import ROOT, build_train_arguments, generate_prose, run_python
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import bitfold
from bitfold import train
from bitfold.coding.store.checkpoints import read_checkpoint
from bitfold.coding.store.model_names import read_model
from bitfold.models.base import Loss
from bitfold.models.rnn import RecurrentModel
from bitfold.training.data.text import TextData
from bitfold.training.run_directory import RunDirectory

SMALL_RUN_OVERRIDES = ["trainer.max_steps=8", "data.batch_size=4", "data.length=16"]
LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}


@pytest.fixture
def corpus(tmp_path):
    path = tmp_path / "données, lr=3 (1).txt"
    path.write_bytes(generate_prose(8000))
    return path


def run_training(corpus, directory, *overrides):
    return train.main(
        build_train_arguments("gru", corpus, directory, *SMALL_RUN_OVERRIDES, *overrides)
    )


def read_identity(directory, name="checkpoints/last.ckpt"):
    return read_model(directory / name).identity


def patch_loss_at_step(monkeypatch, step, action):
    """Apply `action` to the loss of training step `step`."""
    original, calls = RecurrentModel.loss, iter(range(1, 10**6))

    def loss(model, batch):
        result = original(model, batch)
        return action(result) if model.training and next(calls) == step else result

    monkeypatch.setattr(RecurrentModel, "loss", loss)


def test_run_writes_model_checkpoints_config_and_events(corpus, tmp_path):
    directory = tmp_path / "run é, a=b"
    assert run_training(corpus, directory, "schedule.validations=4") == 0
    assert read_identity(directory, "model.safetensors") == read_identity(
        directory, "checkpoints/best.ckpt"
    )
    assert "max_steps: 8" in (directory / "config.yaml").read_text(encoding="utf-8")
    events = EventAccumulator(str(directory)).Reload()
    assert [event.step for event in events.Scalars("val/bits_per_symbol")] == [2, 4, 6, 8]
    assert events.Scalars("train/bits_per_symbol")
    assert events.Tags()["tensors"], "no sample was logged"


def test_seed_and_step_count_determine_the_model(corpus, tmp_path):
    packed = tmp_path / "corpus.txt.gz"
    packed.write_bytes(gzip.compress(corpus.read_bytes()))
    for name, data, seed in (("a", corpus, 0), ("b", packed, 0), ("c", corpus, 1)):
        assert run_training(data, tmp_path / name, f"seed={seed}") == 0
    assert (
        read_identity(tmp_path / "a")
        == read_identity(tmp_path / "b")
        != read_identity(tmp_path / "c")
    )


def test_an_interrupted_run_is_usable_and_resumes_exactly(corpus, tmp_path, monkeypatch):
    uninterrupted, interrupted = tmp_path / "whole", tmp_path / "broken"
    assert run_training(corpus, uninterrupted) == 0
    with monkeypatch.context() as patch:
        patch_loss_at_step(patch, 3, lambda loss: signal.raise_signal(signal.SIGTERM) or loss)
        assert run_training(corpus, interrupted) != 0
    early = bitfold.load(interrupted / "model.safetensors")
    blob = early.compress(generate_prose(300))

    assert run_training(corpus, interrupted, f"resume={interrupted / 'checkpoints/last.ckpt'}") == 0
    assert read_identity(interrupted) == read_identity(uninterrupted) != early.file.identity
    backup = bitfold.load(interrupted / f"model-{early.file.identity.hex()}.safetensors")
    assert backup.decompress(blob) == generate_prose(300)


def test_kills_at_random_points_lose_no_model():
    counts = run_python(ROOT / "tests/kill_training.py", "--runs=4", "--seed=0", "gru")
    assert int(counts.split()[1]) >= 8


def test_resuming_supplies_a_missing_export(corpus, tmp_path):
    directory = RunDirectory(tmp_path / "run")
    assert run_training(corpus, directory.path, "trainer.max_steps=1") == 0
    exported = directory.model_path.read_bytes()
    directory.model_path.unlink()
    directory.last_checkpoint.unlink()
    assert (
        run_training(
            corpus, directory.path, "trainer.max_steps=1", f"resume={directory.last_checkpoint}"
        )
        == 0
    )
    assert directory.model_path.read_bytes() == exported


def test_run_without_a_checkpoint_locks_its_directory_only_while_running(corpus, tmp_path, capsys):
    directory = RunDirectory(tmp_path / "run")
    with directory.acquire_lock(None):
        directory.initialize_run("{run_dir: null, resume: null, schedule: {}}", [])
        shutil.copytree(directory.path, tmp_path / "killed")
        assert run_training(corpus, directory.path) == 1
        assert "in use" in capsys.readouterr().err
    assert run_training(corpus, tmp_path / "killed", "trainer.max_steps=1") == 0


@pytest.mark.parametrize("name", ["config.yaml", "events.out.theirs", "checkpoints/theirs.pt"])
def test_unrelated_files_are_not_treated_as_stale_run_files(name, corpus, tmp_path):
    (other := tmp_path / "run" / name).parent.mkdir(parents=True)
    other.write_text("project: mine")
    assert run_training(corpus, tmp_path / "run", f"resume={tmp_path / 'run'}") == 1
    assert other.read_text() == "project: mine"


def test_an_earlier_run_is_never_overwritten(corpus, tmp_path, capsys):
    first, second = tmp_path / "first", tmp_path / "second"
    assert run_training(corpus, first) == run_training(corpus, second, "seed=1") == 0
    before = {path: path.read_bytes() for path in first.rglob("*.*")}
    for overrides, cause in (
        ([], "is not empty"),
        ([f"resume={second}", "trainer.max_steps=20"], "is not empty"),
        ([f"resume={first}", f"run_dir={tmp_path / 'new'}"], "has reached trainer.max_steps"),
        ([f"resume={first}", "trainer.max_steps=20", "model.width=24"], "width=16"),
        ([f"resume={first}", "trainer.max_steps=20", "optimizer=adamw"], "optimizer."),
        ([f"resume={first}", "trainer.max_steps=20", "optimizer.momentum=0.5"], "momentum=0.95"),
    ):
        capsys.readouterr()
        assert run_training(corpus, first, *overrides) == 1
        assert cause in capsys.readouterr().err
    assert {path: path.read_bytes() for path in first.rglob("*.*")} == before


def test_resuming_writes_only_into_a_run_directory(corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_training(corpus, "first", "trainer.max_steps=1") == 0
    (tmp_path / "first/config.yaml").write_text("project: mine")
    assert (
        run_training(corpus, "null", "resume=first/checkpoints/last.ckpt", "trainer.max_steps=2")
        == 0
    )
    assert (tmp_path / "first/config.yaml").read_text() == "project: mine"
    assert list(tmp_path.glob("runs/*/model.safetensors"))


def test_run_that_fails_before_a_checkpoint_empties_its_directory(corpus, tmp_path, monkeypatch):
    patch_loss_at_step(monkeypatch, 1, lambda loss: torch.ones(2) @ torch.ones(3))
    assert run_training(corpus, tmp_path / "run") == 1
    assert not any((tmp_path / "run").iterdir())


def test_nan_stops_the_run_and_keeps_the_best_model(corpus, tmp_path, monkeypatch, capsys):
    patch_loss_at_step(monkeypatch, 6, lambda loss: Loss(loss.bits * math.nan, loss.symbols))
    assert run_training(corpus, tmp_path / "run", "schedule.validations=4") == 1
    assert "NaN or infinite at step 6" in capsys.readouterr().err
    assert read_checkpoint(tmp_path / "run/checkpoints/last.ckpt")["global_step"] == 4
    codec = bitfold.load(tmp_path / "run/model.safetensors")
    assert codec.decompress(codec.compress(generate_prose(300))) == generate_prose(300)


def test_max_passes_ends_the_run(corpus, tmp_path, capsys):
    assert (
        run_training(corpus, tmp_path / "run", "trainer.max_steps=9999", "schedule.max_passes=0.05")
        == 0
    )
    assert "Reached schedule.max_passes after 6 steps" in capsys.readouterr().out


def test_max_time_ends_a_run_without_a_step_limit(corpus, tmp_path, capsys):
    limits = ["trainer.max_steps=null", "schedule.max_passes=null", "trainer.max_time=00:00:00:01"]
    assert run_training(corpus, tmp_path / "run", *limits) == 0
    assert "Reached trainer.max_time" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("trainer.max_step=3", "did you mean trainer.max_steps?"),
        ("+model.widht=3", "widht"),
        ("+trainer.speed=3", "speed"),
        ("+sed=1", "did you mean seed?"),
        ("experiment=gur", "choose from"),
        ("data.train=nowhere", "nowhere: no such file"),
        ("data.train=EMPTY", "the data is empty"),
        ("data.train=", "a path is empty"),
        ("data.train=~nobody-at-all", "no such file"),
        ("data.batch_size=2.5", "data.batch_size must be int"),
        ("optimizer.lr=fast", "optimizer.lr must be float"),
        ("optimizer.lr=-1", "above zero"),
        ("trainer=null", "Config group"),
        ("trainer.devices=2", "need trainer=ddp"),
        ("model._target_=nowhere.Model", "No module named"),
        ("seed=0,1", "add --multirun"),
        ("~seed", "seed is required"),
        ("resume=nowhere", "no checkpoint"),
        ("trainer.max_time=90", "DD:HH:MM:SS"),
        (f"device=cuda:{torch.cuda.device_count()}", "CUDA"),
    ],
)
def test_invalid_input_prints_one_error_line_and_writes_no_files(
    override, cause, corpus, tmp_path, capsys
):
    (tmp_path / "empty").touch()
    assert (
        run_training(corpus, tmp_path / "run", override.replace("EMPTY", str(tmp_path / "empty")))
        == 1
    )
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert not (tmp_path / "run").exists()


def test_each_multirun_job_has_a_separate_directory(corpus, tmp_path):
    assert run_training(corpus, tmp_path / "sweep", "--multirun", "model.width=8,12") == 0
    widths = [read_model(tmp_path / f"sweep/{job}/model.safetensors").arguments for job in "01"]
    assert [arguments["width"] for arguments in widths] == [8, 12]


def test_a_model_without_gradients_is_not_distributed(corpus, tmp_path, capsys):
    ranks = ["trainer=ddp", "trainer.devices=2"]
    assert train.main(build_train_arguments("markov", corpus, tmp_path / "run", *ranks)) == 1
    assert "leave out trainer=ddp" in capsys.readouterr().err


def test_a_distributed_model_may_leave_parameters_unused(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(
        RecurrentModel,
        "prepare",
        lambda model, _: model.register_parameter("spare", torch.nn.Parameter(torch.ones(1))),
    )
    monkeypatch.setattr(RunDirectory, "export_best", lambda *_: None)
    with mock.patch.dict(os.environ, LOOPBACK):  # Lightning sets further variables.
        try:
            assert run_training(corpus, tmp_path / "run", "trainer=ddp", "trainer.devices=1") == 0
        finally:
            torch.distributed.destroy_process_group()


def test_two_ranks_match_gradient_accumulation(corpus, tmp_path, monkeypatch):
    """The text model has dense and sparse gradients."""
    exact = ["trainer.precision=32-true", "model.dropout=0", "schedule.validations=2"]
    # SGD does not amplify rounding errors, and is sensitive to the gradient's scale.
    exact += ["optimizer=muon", "optimizer._target_=torch.optim.SGD", "optimizer.lr=0.1"]
    exact += ["optimizer.momentum=0", "optimizer.weight_decay=0"]
    arguments = build_train_arguments(
        "text", corpus, tmp_path / "ddp", *SMALL_RUN_OVERRIDES, *exact
    )
    output = run_python(
        ROOT / "train.py", *arguments, "trainer=ddp", "trainer.devices=2", environment=LOOPBACK
    )
    assert output.count("Reached") == len(list(tmp_path.glob("ddp/events*"))) == 1

    batch_indices, original = [], TextData.get_train_batch
    monkeypatch.setattr(
        TextData, "get_train_batch", lambda *a: batch_indices.append(a[-1]) or original(*a)
    )
    arguments += [f"run_dir={tmp_path / 'one'}", "+trainer.accumulate_grad_batches=2"]
    assert train.main(arguments) == 0
    assert batch_indices[:16] == list(range(16))
    ddp, single_process = (
        read_checkpoint(tmp_path / f"{run}/checkpoints/last.ckpt") for run in ("ddp", "one")
    )
    torch.testing.assert_close(ddp["state_dict"], single_process["state_dict"], atol=1e-5, rtol=0)
    assert single_process["state_dict"]["model.ngrams"].abs().max() > 1e-3
    ddp_state, other = (entry["callbacks"]["Supervisor"] for entry in (ddp, single_process))
    assert ddp_state["spent"]["symbols"] == other["spent"]["symbols"]
    assert ddp_state["best"]["loss"] == pytest.approx(other["best"]["loss"], rel=1e-4)


class NonCausalModel(RecurrentModel):
    def forward(self, previous):
        return super().forward(previous.flip(1))


def test_faulty_user_model_is_rejected_before_training(corpus, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("support.NonCausalModel", NonCausalModel, raising=False)
    assert run_training(corpus, tmp_path / "run", "model._target_=support.NonCausalModel") == 1
    assert "future" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
