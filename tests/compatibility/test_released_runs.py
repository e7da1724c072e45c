"""Runs that the first release wrote continue under their original command, in another directory."""

import copy
import json
import tarfile
from pathlib import Path

import pytest
import torch
import yaml
from compatibility.runs import (
    COMMANDS,
    INTERRUPTED_STEP,
    MAX_STEPS,
    get_archive_path,
    write_training_data,
)
from torch.optim.optimizer import register_optimizer_step_pre_hook

import bitfold
from bitfold import configs
from bitfold.training.run import train

BEST, LAST = Path("run/checkpoints/best.ckpt"), Path("run/checkpoints/last.ckpt")
EXPORT = Path("run/model.safetensors")
STEP_COUNTER_KEYS = {"step", "steps", "count"}  # Of AdamW, Muon and SOAP.


@pytest.fixture(params=COMMANDS)
def run_name(request, tmp_path, monkeypatch):
    """The name of a run that is extracted, beside its data, in the working directory."""
    monkeypatch.chdir(tmp_path)
    write_training_data(tmp_path)
    with tarfile.open(get_archive_path(request.param)) as archive:
        archive.extractall(filter="data")
    return request.param


@pytest.fixture
def first_step_inputs():
    """A dict that receives an optimizer's state and parameters before its first step."""
    recorded = {}

    def record_inputs(optimizer, args, kwargs):
        if not recorded:
            recorded["state"] = copy.deepcopy(optimizer.state_dict()["state"])
            groups = optimizer.param_groups
            recorded["parameters"] = [p.detach().clone() for g in groups for p in g["params"]]

    with register_optimizer_step_pre_hook(record_inputs):
        yield recorded


def load_checkpoint(path):
    return torch.load(path, weights_only=True)


def get_control_state(checkpoint):
    return checkpoint["callbacks"]["Supervisor"]


def get_optimizer_state(checkpoint):
    return checkpoint["optimizer_states"][0]["state"]


def resume_run(name, *overrides):
    return train(configs.compose("train", [*COMMANDS[name], "resume=run", *overrides]))


def assert_optimizer_state_advanced(stored_state, final_state):
    """Each parameter has the same keys, its step counter continued, and its moments changed."""
    assert final_state.keys() == stored_state.keys()
    updated_keys = set()
    for index, stored in stored_state.items():
        final = final_state[index]
        assert final.keys() == stored.keys()
        for key in stored.keys() & STEP_COUNTER_KEYS:
            assert final[key] == stored[key] + MAX_STEPS - INTERRUPTED_STEP
        updated_keys |= {k for k in stored if torch.as_tensor(final[k] != stored[k]).any()}
    stored_keys = {key for stored in stored_state.values() for key in stored}
    # SOAP updates its covariances and bases only at some steps.
    assert stored_keys - updated_keys <= {"covariance0", "covariance1", "basis0", "basis1"}


def test_run_resumes_with_its_step_weights_and_optimizer_state(run_name, first_step_inputs):
    stored, stored_best_bytes = load_checkpoint(LAST), BEST.read_bytes()
    assert stored["global_step"] == INTERRUPTED_STEP

    result = resume_run(run_name)

    final = load_checkpoint(LAST)
    assert result.steps == final["global_step"] == MAX_STEPS
    names = json.loads(Path("parameters.json").read_text())
    expected = {
        "state": get_optimizer_state(stored),
        "parameters": [stored["state_dict"][name] for name in names],
    }
    torch.testing.assert_close(first_step_inputs, expected, rtol=0, atol=0)
    assert_optimizer_state_advanced(get_optimizer_state(stored), get_optimizer_state(final))

    before, after = get_control_state(stored), get_control_state(final)
    assert after["spent"]["seconds"] > before["spent"]["seconds"]
    assert after["spent"]["symbols"] > before["spent"]["symbols"]
    assert after["best"]["loss"] <= before["best"]["loss"]
    if run_name == "symbols-adamw":  # Its later validations are worse.
        assert after["best"] == before["best"]
        assert BEST.read_bytes() == stored_best_bytes


def test_run_keeps_its_best_model_under_its_stored_targets(run_name):
    """A user's config file may name the `_target_` paths that a run's `config.yaml` holds."""
    stored_config = yaml.safe_load(Path("run/config.yaml").read_text())
    groups = ["data", "model", "optimizer", "schedule"]
    targets = [f"++{group}._target_={stored_config[group]['_target_']}" for group in groups]
    best = get_control_state(load_checkpoint(LAST))["best"]
    expected_name = bitfold.load(EXPORT, allow_import=["golden.own_models"]).name
    EXPORT.unlink()

    # With no step left to train, the result can only come from the stored validation.
    result = resume_run(run_name, *targets, f"trainer.max_steps={INTERRUPTED_STEP}")

    assert result.steps == INTERRUPTED_STEP
    assert result.val_bits_per_symbol == best["bits_per_symbol"]
    assert bitfold.load(result.model_path, allow_import=["golden.own_models"]).name == expected_name


def test_runs_cover_every_released_optimizer_key_and_data_class():
    state_keys, data_targets = {}, set()
    for name in COMMANDS:
        with tarfile.open(get_archive_path(name)) as archive:
            config = yaml.safe_load(archive.extractfile("run/config.yaml"))
            states = get_optimizer_state(load_checkpoint(archive.extractfile(LAST.as_posix())))
        keys = state_keys.setdefault(config["optimizer"]["_target_"], set())
        keys.update(key for state in states.values() for key in state)
        data_targets.add(config["data"]["_target_"].removeprefix("bitfold.training.data."))
    soap_keys = {"count", "mean", "power", "covariance0", "covariance1", "basis0", "basis1"}
    assert state_keys == {
        "torch.optim.AdamW": {"step", "exp_avg", "exp_avg_sq"},
        "bitfold.training.muon.Muon": {"steps", "mean", "square", "energy"},
        "bitfold.training.soap.Soap": {*soap_keys, "energy"},
    }
    assert data_targets == {
        "datasets.DatasetData",
        "items.ItemData",
        "photos.PhotoCrops",
        "pixels.Pixels",
        "records.RecordsData",
        "sequences.ByteData",
        "sequences.SequenceData",
        "sequences.bytes_or_arrays",
        "synthetic.SyntheticData",
        "text.TextData",
    }
