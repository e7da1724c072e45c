"""The route that a GPU takes, run on the CPU, where it must give the kernels' bytes."""

import shutil

import numpy as np
import pytest
import torch
from golden import cases
from torch import nn
from torch._inductor import metrics

import bitfold
from bitfold.coding.device import acceleration
from bitfold.coding.device.modes import MODE_VARIABLE, DeviceMode
from bitfold.coding.engine import Options
from bitfold.coding.engines.autoregressive.general import ModuleNetwork
from bitfold.coding.engines.parallel import device_backend
from bitfold.coding.engines.parallel.batch import LaneBatch
from bitfold.coding.engines.parallel.device_backend import DeviceBackend
from bitfold.coding.engines.parallel.payload import ParallelCoder
from bitfold.coding.exact import tensors
from bitfold.coding.exact.weights import prepare_for_coding
from bitfold.errors import ConfigError, DamagedFileError, ModelError
from bitfold.models import AutoregressiveModel

OPTIONS = Options("parallel_ans")
SYMBOLS = np.random.default_rng(0).integers(5, size=75)


class TwoSymbolModel(AutoregressiveModel):
    """Its new state holds its input, and a tensor of the old state."""

    context = 8

    def __init__(self):
        super().__init__(5, "sequence")
        self.table = nn.Parameter(torch.arange(625.0).view(125, 5) * 7 % 11 / 4)

    def step(self, previous, state):
        last, before_last = state or (previous, previous)
        return self.table[previous * 25 + last * 5 + before_last], (previous, last)


class CountingModel(TwoSymbolModel):
    """Its state is a Python integer, which a trace would freeze."""

    def step(self, previous, state):
        return self.table[previous + (state or 0)], (state or 0) + 1


class BranchingModel(TwoSymbolModel):
    """It selects rows by a mask, so a shape depends on values."""

    def step(self, previous, state):
        logits = self.table[previous]
        logits[previous > 2] = -logits[previous > 2]
        return logits, state


@pytest.fixture
def force_mode(monkeypatch):
    def set_mode(name):
        monkeypatch.setenv(MODE_VARIABLE, name)
        monkeypatch.setattr(tensors, "TENSOR_ROUTE", True)

    return set_mode


def create_coder(model_class=TwoSymbolModel, device="cpu"):
    def load_model(_device):
        return prepare_for_coding(model_class(), "cpu")

    return ParallelCoder(ModuleNetwork(load_model("cpu"), "cpu", "model"), device, load_model)


@pytest.fixture
def payload():
    return create_coder().encode(SYMBOLS, OPTIONS)


def assert_codes_golden_file(model, expected_mode, force_mode):
    file = cases.load_codec(model).file  # Other tests share that codec, so it must use the kernels.
    force_mode(expected_mode.name.lower())
    codec = bitfold.Codec(file, threads=1)
    case, path = cases.CASES[model]["parallel_ans.bf"], cases.FILES / model / "parallel_ans.bf"
    assert case.read(codec, path)
    assert codec.compress(case.create_input(), **case.options) == path.read_bytes()
    assert codec.engine.parallel_coder.scheduler.backend.model_step.mode == expected_mode


@pytest.mark.parametrize("model", ["lstm", "transformer", "llama"])
def test_traced_steps_read_and_write_golden_files(model, force_mode, caplog):
    assert_codes_golden_file(model, DeviceMode.TRACED, force_mode)
    assert "bitfold.coding" not in caplog.text


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler on the CPU")
@pytest.mark.parametrize("model", ["gru", "lstm", "transformer", "llama", "gpt2"])
def test_fused_steps_read_and_write_golden_files(model, force_mode, caplog):
    caplog.set_level("INFO", "bitfold")
    assert_codes_golden_file(model, DeviceMode.FUSED, force_mode)
    assert "bitfold.coding" not in caplog.text


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler on the CPU")
def test_a_fused_gru_step_has_at_most_30_kernels(force_mode):
    from bitfold.models.rnn import RecurrentModel

    force_mode("fused")
    backend = DeviceBackend(prepare_for_coding(RecurrentModel(), "cpu"), "gru", 32, 8)
    metrics.reset()
    with torch._inductor.config.patch(force_disable_caches=True):
        backend.set_mode(DeviceMode.FUSED)
    assert backend.model_step.mode == DeviceMode.FUSED
    # Loops that share their outer loop over the lanes are one kernel.
    nests, product_count = metrics.cpp_outer_loop_fused_inner_counts, 3
    loop_count = metrics.generated_kernel_count - sum(x.inner_kernel_number - 1 for x in nests)
    assert 0 < loop_count <= 30 - product_count


@pytest.mark.parametrize(
    ("model_class", "expected_mode"),
    [
        (TwoSymbolModel, DeviceMode.TRACED),
        (CountingModel, DeviceMode.EAGER),
        (BranchingModel, DeviceMode.EAGER),
    ],
)
def test_a_users_step_is_traced_only_if_it_is_static(model_class, expected_mode, force_mode):
    expected = create_coder(model_class).encode(SYMBOLS, OPTIONS)
    force_mode("traced")
    coder = create_coder(model_class)
    assert coder.encode(SYMBOLS, Options("parallel_ans", batch_size=4)) == expected
    assert coder.scheduler.backend.model_step.mode == expected_mode


def test_a_compiled_step_with_other_bits_is_not_used(payload, force_mode, monkeypatch, caplog):
    def fuse_wrongly(module):
        return lambda *arguments: (module(*arguments), arguments[-1].add_(1))

    monkeypatch.setattr(acceleration, "fuse_graph", fuse_wrongly)
    force_mode("fused")
    coder = create_coder()
    assert coder.encode(SYMBOLS, OPTIONS) == payload
    assert coder.scheduler.backend.model_step.mode == DeviceMode.TRACED
    assert caplog.text.count("FUSED step gives other bits") == 3


def test_a_device_mismatch_falls_back_to_the_cpu(payload, force_mode, monkeypatch, caplog):
    force_mode("eager")
    monkeypatch.setattr(device_backend.logit_intervals, "exp", lambda x: (2 * x).exp())
    assert create_coder().encode(SYMBOLS, OPTIONS) == payload
    np.testing.assert_array_equal(create_coder().decode(payload, len(SYMBOLS), OPTIONS), SYMBOLS)
    assert caplog.text.count("coding on the CPU instead") == 2


def test_damage_and_invalid_logits_are_errors_on_a_device(payload, force_mode):
    class InfiniteModel(TwoSymbolModel):
        def step(self, previous, state):
            return self.table[previous] * torch.inf, state

    force_mode("eager")
    with pytest.raises(DamagedFileError, match="left over"):
        create_coder().decode(payload[:-1] + bytes([payload[-1] ^ 0x80]), len(SYMBOLS), OPTIONS)
    with pytest.raises(ModelError, match="NaN or infinity"):
        create_coder(InfiniteModel).encode(SYMBOLS, OPTIONS)


@pytest.mark.parametrize(("max_lanes", "expected_lanes"), [(3, 3), (0, None)])
def test_running_out_of_memory_lowers_the_batch_size(
    max_lanes, expected_lanes, payload, force_mode, monkeypatch
):
    run = device_backend.ModelStep.run

    def run_in_little_memory(self, step_index):
        if len(self.previous) > max_lanes and step_index == 5:
            raise torch.OutOfMemoryError
        run(self, step_index)

    force_mode("eager")
    monkeypatch.setattr(device_backend.ModelStep, "run", run_in_little_memory)
    encoder, decoder = create_coder(), create_coder()
    assert encoder.encode(SYMBOLS, OPTIONS) == payload
    np.testing.assert_array_equal(decoder.decode(payload, len(SYMBOLS), OPTIONS), SYMBOLS)
    assert getattr(encoder.scheduler.backend, "lane_count", None) == expected_lanes


@pytest.mark.parametrize(
    ("cpu_seconds", "step_seconds", "expected_mode"),
    [
        (1, 0, None),  # Too little work to start a device for.
        (20, 10, None),  # The device stays slower.
        (100, 0.01, DeviceMode.EAGER),
        (100, 1, DeviceMode.TRACED),
        (1000, 100, DeviceMode.FUSED),
    ],
)
def test_a_device_and_a_mode_are_used_only_if_they_save_time(
    cpu_seconds, step_seconds, expected_mode, monkeypatch
):
    monkeypatch.setattr(DeviceBackend, "step_seconds", step_seconds)
    monkeypatch.setattr(DeviceBackend, "dispatch_seconds", 0.01)
    monkeypatch.setattr(device_backend.ModelStep, "set_mode", lambda *_: None)
    lanes = LaneBatch(np.zeros((4, 8), np.uint8), 8)
    mode = create_coder(device="cuda").scheduler.run_batch(
        lanes, OPTIONS, cpu_seconds, lambda backend: backend.requested_mode
    )
    assert mode == expected_mode


def test_an_unknown_mode_is_rejected(force_mode):
    force_mode("fast")
    with pytest.raises(ConfigError, match="BITFOLD_DEVICE_MODE is 'fast'"):
        create_coder()


@pytest.mark.parametrize("model", ["gru", "lstm", "transformer", "llama"])
def test_the_loop_never_waits_for_the_device_or_uses_a_cpu_tensor(model):
    """A meta tensor has no values, so reading one raises, as does any data-dependent shape."""
    from bitfold.testing import OneDevice

    module = cases.load_codec(model).engine.parallel_coder.load_model("cpu")
    with torch.inference_mode():
        backend = DeviceBackend(module.to("meta"), model, 4, 8)
        with OneDevice():
            for function in (device_backend.record_intervals, device_backend.pop_symbols):
                backend.run_steps(lambda f=function: f(backend.buffers), 2, lambda _: None)
            device_backend.push_intervals(backend.buffers)
