"""Runs and reports are as private as their inputs, and never replace one."""

import os
import struct

import pytest
from support import ROOT, build_train_arguments, generate_prose

from bitfold import evaluate, train
from bitfold.training.callbacks.training_control import TrainingControlCallback

TEXT_MODEL = ROOT / "tests/golden/files/text/model.safetensors"


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    previous_umask = os.umask(0o022)
    (tmp_path / "data").mkdir()
    for name in ("a.txt", "b.txt"):
        (tmp_path / "data" / name).write_bytes(generate_prose(1000))
    yield tmp_path / "data/b.txt"
    os.umask(previous_umask)


def run_training(*overrides, step_count=1):
    limits = [f"trainer.max_steps={step_count}", "data.batch_size=2", "data.length=8"]
    return train.main(build_train_arguments("gru", "data", "run", *limits, *overrides))


def run_evaluation(test, run_dir):
    arguments = [f"checkpoint={TEXT_MODEL}", f"data.test={test}", f"run_dir={run_dir}"]
    return evaluate.main([*arguments, "peers=false"])


def get_file_modes(directory):
    return {path.stat().st_mode & 0o777 for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("input_mode", "expected_mode"), [(0o400, 0o600), (0o640, 0o640), (0o444, 0o644)]
)
def test_run_files_have_the_strictest_mode_before_they_are_complete(
    input_mode, expected_mode, corpus, tmp_path, monkeypatch
):
    corpus.chmod(input_mode)
    partial_modes, fsync = set(), os.fsync

    def record_modes(descriptor):
        partial_modes.update(get_file_modes(tmp_path / "run"))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", record_modes)
    assert run_training() == 0
    assert partial_modes == get_file_modes(tmp_path / "run") == {expected_mode}


def test_a_private_directory_makes_its_files_private(corpus, tmp_path):
    corpus.parent.chmod(0o700)
    assert run_training("data.train=data/a.txt") == 0
    assert get_file_modes(tmp_path / "run") == {0o600}


def test_an_acl_mask_does_not_become_group_access(corpus, tmp_path):
    no_id = 2**32 - 1  # user::rw- user:12345:r-- group::--- mask::r-- other::---
    entries = [(1, 6, no_id), (2, 4, 12345), (4, 0, no_id), (16, 4, no_id), (32, 0, no_id)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
    try:
        os.setxattr(corpus, "system.posix_acl_access", acl)
    except (OSError, AttributeError):
        pytest.skip("needs POSIX ACLs")
    assert run_training("data.train=data/a.txt", "data.val=data/b.txt") == 0
    assert get_file_modes(tmp_path / "run") == {0o600}


def test_resuming_restricts_permissions_and_never_widens_them(corpus, tmp_path, monkeypatch):
    assert run_training() == 0
    corpus.chmod(0o600)
    modes_at_start, start_training = set(), TrainingControlCallback.on_train_start

    def record_modes(*arguments):
        start_training(*arguments)
        modes_at_start.update(get_file_modes(tmp_path / "run"))

    monkeypatch.setattr(TrainingControlCallback, "on_train_start", record_modes)
    assert run_training("resume=run", step_count=2) == 0
    assert modes_at_start == get_file_modes(tmp_path / "run") == {0o600}
    corpus.chmod(0o644)
    assert run_training("resume=run", "run_dir=copy", step_count=3) == 0
    assert get_file_modes(tmp_path / "copy") == {0o600}


def test_a_run_inside_its_data_directory_resumes_and_never_replaces_data(tmp_path, capsys):
    overrides = ["run_dir=data/run", "resume=data/run"]
    assert run_training(*overrides) == run_training(*overrides, step_count=2) == 0
    assert capsys.readouterr().err.count("on 1,900 symbols") == 2
    config = (tmp_path / "data/run/config.yaml").read_bytes()
    assert run_training(*overrides, "data.train=data/run/config.yaml", step_count=3) == 1
    assert "would replace the input" in capsys.readouterr().err
    assert (tmp_path / "data/run/config.yaml").read_bytes() == config


def test_reports_are_as_private_as_the_test_data(corpus, tmp_path):
    corpus.chmod(0o600)
    assert run_evaluation("data", "report") == 0
    assert get_file_modes(tmp_path / "report") == {0o600}


@pytest.mark.parametrize("test", ["data", "data/report.json", "link"])
def test_a_report_never_replaces_test_data(test, tmp_path, capsys):
    (tmp_path / "data/report.json").write_text("{}")
    (tmp_path / "link").symlink_to("data/report.json")
    assert run_evaluation(test, "data") == 1
    assert "would replace the input" in capsys.readouterr().err
    assert (tmp_path / "data/report.json").read_text() == "{}"
