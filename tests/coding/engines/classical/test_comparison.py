import csv
import json
import math
import statistics

import numpy as np
import pytest
from support import generate_blobs

import bitfold
from bitfold import configs
from bitfold.errors import BitfoldError
from bitfold.evaluation.run import evaluate
from bitfold.file_io.datasets.synthetic import make_source
from bitfold.training.run import train

SOURCE = ["data=synthetic", "data.symbols=3000", "data.transition=[[0.9,0.1],[0.3,0.7]]"]


def run_training(directory, *overrides):
    arguments = [*overrides, "schedule.validations=1", "device=cpu", f"run_dir={directory}"]
    return train(configs.compose("train", arguments)).model_path


def run_evaluation(directory, *overrides):
    evaluate(configs.compose("evaluate", [*overrides, "threads=1", f"run_dir={directory}"]))
    return json.loads((directory / "report.json").read_text())


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs")
    run_training(directory / "markov", "experiment=markov", *SOURCE)
    for name, seed, steps in [("a", 0, 3), ("b", 1, 3), ("longer", 0, 4)]:
        overrides = ["model.states=2", f"seed={seed}", f"trainer.max_steps={steps}"]
        run_training(directory / "hmm" / name, "experiment=hmm", *SOURCE, *overrides)
    return directory


def binary_entropy(p):
    return -p * math.log2(p) - (1 - p) * math.log2(1 - p)


@pytest.mark.parametrize(
    ("source", "entropy"),
    [
        ({"kind": "independent", "emission": [0.5, 0.25, 0, 0.25]}, 1.5),
        (
            {"kind": "markov", "transition": [[0.9, 0.1], [0.3, 0.7]]},
            0.75 * binary_entropy(0.1) + 0.25 * binary_entropy(0.3),
        ),
        (
            {"kind": "markov", "transition": [[0.9, 0.1]] * 2 + [[0.1, 0.9]] * 2},
            binary_entropy(0.1),
        ),
        (
            {"kind": "hmm", "transition": [[0, 1], [1, 0]], "emission": [[0.9, 0.1], [0.5, 0.5]]},
            (binary_entropy(0.1) + 1) / 2,
        ),
    ],
)
def test_samples_cost_the_entropy_rate(source, entropy):
    source = make_source(**source)
    symbols = source.sample(100_000, np.random.default_rng(0))
    assert source.information_content(symbols) / 100_000 == pytest.approx(entropy, abs=0.01)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"kind": "gaussian"}, "independent, markov, hmm"),
        ({"kind": "markov", "alphabet_size": 256, "order": 3}, "entries"),
        ({"kind": "markov", "transition": [[0.5, 0.5]] * 3}, "each context"),
        ({"kind": "markov", "emission": [1]}, "emission"),
        ({"kind": "hmm", "transition": [[1]], "emission": [[1], [1]]}, "emission"),
        ({"kind": "hmm", "emission": 3}, "emission"),
        ({"kind": "independent", "emission": [0.5, 0.6]}, "emission"),
    ],
)
def test_an_impossible_source_is_rejected(source, message):
    with pytest.raises(BitfoldError, match=message):
        make_source(**source)


def test_the_rate_splits_into_entropy_error_and_overhead(runs, tmp_path):
    arguments = [f"checkpoint={runs}/markov", *SOURCE, "peers=false"]
    right = run_evaluation(tmp_path, *arguments)
    parts = [right[f"{part}_bits_per_symbol"] for part in ("source", "kl", "overhead")]
    assert sum(parts) == pytest.approx(right["achieved_bits_per_symbol"])
    assert parts[:2] == [pytest.approx(0.572, abs=0.05), pytest.approx(0, abs=0.005)]
    mismatched = run_evaluation(tmp_path, *arguments, "data.transition=[[0.5,0.5],[0.5,0.5]]")
    assert mismatched["source_bits_per_symbol"] == pytest.approx(1)
    assert mismatched["kl_bits_per_symbol"] > 0.3


def test_models_coders_and_seeds_are_compared(runs, tmp_path):
    arguments = [f"checkpoint={runs}", "coder=[ans,bits_back]", *SOURCE, "peers=[gzip]"]
    record = run_evaluation(tmp_path, *arguments)
    lines = (tmp_path / "comparison.csv").read_text().splitlines()
    rows = {(row["model"], row["coder"]): row for row in csv.DictReader(lines)}
    pairs = [(m, c) for m in ("hmm/a, hmm/b", "hmm/longer") for c in ("ans", "bits_back")]
    assert list(rows) == [*pairs, ("markov", "ans"), ("gzip -9", "")]
    seeds = rows["hmm/a, hmm/b", "ans"]
    rates = [record["reports"][index]["achieved_bits_per_symbol"] for index in (0, 2)]
    assert float(seeds["achieved_bits_per_symbol"]) == pytest.approx(statistics.mean(rates))
    assert float(seeds["deviation_bits_per_symbol"]) == pytest.approx(statistics.stdev(rates))
    assert (seeds["runs"], seeds["parameters"]) == ("2", "10")
    markov, gzip = rows["markov", "ans"], rows["gzip -9", ""]
    assert int(markov["model_file_bytes"]) == (runs / "markov/model.safetensors").stat().st_size
    saved_bytes = int(gzip["compressed_bytes"]) - int(markov["compressed_bytes"])
    payback = 3000 * int(markov["stripped_model_bytes"]) / saved_bytes
    assert int(markov["payback_symbols"]) == pytest.approx(payback, abs=1)
    assert (tmp_path / "comparison.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["coder=[range,morse]", *SOURCE], "'morse' does not fit a hmm model; these do: range"),
        (["coder=bits_back", *SOURCE], "'bits_back' does not fit a markov model"),
        (["data=synthetic"], "from 0 to 1, and found"),
        (["data=bytes"], "data=synthetic"),
        ([], "data.test is required"),
    ],
)
def test_what_does_not_fit_is_rejected_before_anything_is_written(
    runs, tmp_path, overrides, message
):
    with pytest.raises(BitfoldError, match=message):
        run_evaluation(tmp_path / "out", f"checkpoint={runs}/**/*.safetensors", *overrides)
    assert not (tmp_path / "out").exists()


def test_a_stack_of_images_is_read_in_raster_order(tmp_path):
    np.save(tmp_path / "train.npy", generate_blobs(300))
    data = [f"data.train={tmp_path}/train.npy"]
    codec = bitfold.load(run_training(tmp_path / "run", "experiment=markov", *data))
    images = generate_blobs(30, seed=1)
    blob = codec.compress(images)
    assert np.array_equal(codec.decompress(blob), images)
    assert len(blob) < images.size / 2
