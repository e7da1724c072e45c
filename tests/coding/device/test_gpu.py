"""What only a machine with a GPU can show. `scripts/check_gpu.py` runs these."""

import numpy as np
import pytest
import torch
from golden import cases
from golden.case_types import Value
from golden.inputs import generate_text
from support import TINY_EXPERIMENTS, build_train_arguments

import bitfold
from bitfold import configs
from bitfold.coding.device.modes import MODE_VARIABLE, DeviceMode
from bitfold.coding.exact import int8_products

pytestmark = pytest.mark.cuda

PARALLEL_MODELS = [model for model in cases.CASES if "parallel_ans.bf" in cases.CASES[model]]


@pytest.fixture(autouse=True)
def load_cpu_codec(request):
    """Load the shared CPU codec before a test forces a mode, which would apply to it too."""
    parameters = getattr(getattr(request.node, "callspec", None), "params", {})
    for model in [parameters["model"]] if "model" in parameters else ["lstm", "transformer"]:
        cases.load_codec(model)


@pytest.mark.parametrize("model", cases.CASES)
def test_golden_files_are_read_and_written_on_cuda(model, monkeypatch):
    monkeypatch.setenv(MODE_VARIABLE, "eager")
    codec = bitfold.Codec(cases.load_codec(model).file, "cuda", threads=1)
    for name, case in cases.CASES[model].items():
        if isinstance(case, Value) and not case.large:
            path = cases.FILES / model / name
            assert case.read(codec, path), name
            expected = cases.load_codec(model).compress(case.create_input(), **case.options)
            assert (
                codec.engine.lossy
                or codec.compress(case.create_input(), **case.options) == expected
            )


@pytest.mark.parametrize("mode", [DeviceMode.FUSED, DeviceMode.TRACED], ids=lambda mode: mode.name)
@pytest.mark.parametrize("model", PARALLEL_MODELS)
def test_accelerated_steps_read_and_write_golden_files(model, mode, monkeypatch, caplog):
    monkeypatch.setenv(MODE_VARIABLE, mode.name.lower())
    caplog.set_level("INFO", "bitfold")
    codec = bitfold.Codec(cases.load_codec(model).file, "cuda", threads=1)
    case, path = cases.CASES[model]["parallel_ans.bf"], cases.FILES / model / "parallel_ans.bf"
    assert case.read(codec, path)
    assert codec.compress(case.create_input(), **case.options) == path.read_bytes()
    backend = codec.engine.parallel_coder.scheduler.backend
    is_traceable = model != "autoregressive"
    assert backend.model_step.mode == (mode if is_traceable else DeviceMode.EAGER)
    assert sum(record.name.startswith("bitfold") for record in caplog.records) == (not is_traceable)


@pytest.mark.parametrize("mode", ["eager", "fused"])
def test_int8_products_write_the_golden_file(mode, monkeypatch, caplog):
    monkeypatch.setenv(MODE_VARIABLE, mode)
    monkeypatch.setattr(int8_products, "prefers_int8", lambda device: device.type == "cuda")
    caplog.set_level("INFO", "bitfold")
    codec = bitfold.Codec(cases.load_codec("lstm").file, "cuda")
    assert cases.CASES["lstm"]["parallel_ans.bf"].read(codec, cases.FILES / "lstm/parallel_ans.bf")
    assert "bitfold.coding" not in caplog.text


def test_running_out_of_gpu_memory_changes_no_byte(monkeypatch, caplog):
    monkeypatch.setenv(MODE_VARIABLE, "traced")
    caplog.set_level("INFO", "bitfold")
    codec = bitfold.Codec(cases.load_codec("transformer").file, "cuda")
    data = np.resize(np.frombuffer(generate_text(5000), np.uint8), 1 << 22).tobytes()
    expected = codec.compress(data, coder="parallel_ans")
    peak_bytes = torch.cuda.max_memory_allocated()
    codec = bitfold.Codec(codec.file, "cuda")
    torch.cuda.empty_cache()
    total_bytes = torch.cuda.get_device_properties().total_memory
    torch.cuda.reset_peak_memory_stats()
    limit_bytes = torch.cuda.memory_reserved() + min(peak_bytes, 100 << 20)
    torch.cuda.set_per_process_memory_fraction(limit_bytes / total_bytes)
    try:
        assert codec.compress(data, coder="parallel_ans") == expected
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "out of device memory" in caplog.text


@pytest.mark.parametrize("experiment", TINY_EXPERIMENTS)
def test_every_experiment_trains_on_cuda(experiment, tmp_path):
    from bitfold.training.run import train

    tiny = TINY_EXPERIMENTS[experiment]
    data, run_directory = tiny.write_training_data(tmp_path), tmp_path / "run"
    train(
        configs.compose(
            "train", build_train_arguments(experiment, data, run_directory, "device=cuda")
        )
    )
    codec, sample = bitfold.load(run_directory / "model.safetensors"), tiny.create_sample()
    assert len(codec.compress(sample, **tiny.options)) < len(bytes(sample))
