"""What holds for every experiment, from its config to its report."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from support import ROOT, TINY_EXPERIMENTS

import bitfold
from bitfold import evaluate
from bitfold.coding.store.model_names import read_model

every_experiment = pytest.mark.parametrize("experiment", TINY_EXPERIMENTS)


def assert_restored(codec, original, restored):
    if isinstance(original, bytes):
        assert restored == original
    elif codec.engine.lossy:
        assert restored.shape == original.shape
        assert np.abs(restored.astype(int) - original).mean() < np.std(original) / 2
    else:
        np.testing.assert_array_equal(restored, original, strict=True)


def test_every_experiment_is_under_contract():
    assert set(TINY_EXPERIMENTS) == {path.stem for path in ROOT.glob("configs/experiment/*.yaml")}


@every_experiment
def test_unseen_data_shrinks_and_round_trips_under_every_coder(experiment, tiny_model):
    codec, tiny_experiment = bitfold.load(tiny_model(experiment)), TINY_EXPERIMENTS[experiment]
    data = tiny_experiment.create_sample()
    for coder in codec.engine.coders:
        blob = codec.compress(data, coder=coder, **tiny_experiment.options)
        assert len(blob) < len(bytes(data))
        assert_restored(codec, data, codec.decompress(blob))


@pytest.mark.parametrize(
    "experiment",
    [name for name in TINY_EXPERIMENTS if TINY_EXPERIMENTS[name].input_type == "bytes"],
)
def test_any_bytes_round_trip(experiment, tiny_model):
    codec, text = bitfold.load(tiny_model(experiment)), TINY_EXPERIMENTS[experiment].create_sample()
    every_value = bytes(range(256))
    # Among text that shrinks, odd bytes go through the model, and are not just stored.
    mixed = text * 2 + every_value + "été".encode("latin-1") + text
    for data in (b"", b"\0", every_value, mixed):
        assert codec.decompress(codec.compress(data)) == data
    assert len(codec.compress(mixed)) < len(mixed)


@every_experiment
def test_checkpoint_export_and_copies_write_the_same_bytes(experiment, tiny_model, tmp_path):
    path, tiny_experiment = tiny_model(experiment), TINY_EXPERIMENTS[experiment]
    read_model(path).strip_weights().save(tmp_path / "stripped")
    codec = bitfold.load(path)
    others = [
        bitfold.load(path.parent / "checkpoints" / "best.ckpt"),
        bitfold.load(tmp_path / "stripped"),
        bitfold.load(path, threads=1),
        pickle.loads(pickle.dumps(codec)),
    ]
    data = tiny_experiment.create_sample()
    with ThreadPoolExecutor(3) as pool:
        blobs = pool.map(
            lambda element: element.compress(data, **tiny_experiment.options), [codec] * 3 + others
        )
        assert len(set(blobs)) == 1
    assert str(path.parent.parent).encode() not in path.read_bytes()


@every_experiment
def test_evaluation_reports_real_files(experiment, tiny_model, tmp_path):
    path, tiny_experiment = tiny_model(experiment), TINY_EXPERIMENTS[experiment]
    data = tiny_experiment.create_sample()
    test = (
        tmp_path
        / {"bytes": "test.txt", "items": "test.npy", "image": "test.png"}[
            tiny_experiment.input_type
        ]
    )
    if tiny_experiment.input_type == "bytes":
        test.write_bytes(data)
    elif tiny_experiment.input_type == "items":
        np.save(test, data)
    else:
        Image.fromarray(data).save(test)
    options = [f"{name}={value}" for name, value in tiny_experiment.options.items()]
    arguments = [f"checkpoint={path}", f"data.test={test}", f"run_dir={tmp_path}", "peers=false"]
    assert evaluate.main([*arguments, *options]) == 0

    report = json.loads((tmp_path / "report.json").read_text())
    codec = bitfold.load(path)
    if experiment == "records":
        size = sum(map(len, codec.compress_records(data.splitlines())))
    else:
        size = len(codec.compress(data, **tiny_experiment.options))
        assert report["symbols"] == len(bytes(data))
    assert report["compressed_bytes"] == size
    assert report["achieved_bits_per_symbol"] == pytest.approx(8 * size / report["symbols"])
    gap = report["gap_bits_per_symbol"]
    assert report["model_bits_per_symbol"] + sum(gap.values()) == pytest.approx(
        report["achieved_bits_per_symbol"]
    )
    assert abs(gap["rounding"]) < 0.05 * report["model_bits_per_symbol"]
    assert min(report["encode_symbols_per_second"], report["decode_symbols_per_second"]) > 0


@pytest.mark.cuda
@every_experiment
def test_cuda_writes_and_reads_the_same_bytes(experiment, tiny_model, monkeypatch):
    tiny, path = TINY_EXPERIMENTS[experiment], tiny_model(experiment)
    cpu, data = bitfold.load(path), tiny.create_sample()
    monkeypatch.setenv("BITFOLD_DEVICE_MODE", "traced")  # By default, the CPU takes small inputs.
    gpu = bitfold.load(path, "cuda")
    for coder in cpu.engine.coders:
        blob, gpu_blob = (codec.compress(data, coder=coder, **tiny.options) for codec in (cpu, gpu))
        assert_restored(gpu, data, gpu.decompress(blob))
        assert_restored(cpu, data, cpu.decompress(gpu_blob))
        assert cpu.engine.lossy or gpu_blob == blob
