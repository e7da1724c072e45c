import gzip
import json
from dataclasses import asdict

import numpy as np
import pytest
from pytest import approx

from bitfold import theory
from bitfold.cli import main
from bitfold.evaluation.analysis import Sample, analyze, estimates
from bitfold.evaluation.analysis import sample as sample_module


def sample_markov_bits(count, flip_probability=0.1, lag=1):
    """Return bits that equal the bit `lag` positions earlier, flipped with `flip_probability`."""
    bit_flips = np.random.default_rng(0).random((count // lag, lag)) < flip_probability
    return (bit_flips.cumsum(axis=0) % 2).astype(np.uint8).ravel()


def test_markov_order_is_detected():
    analysis = analyze(Sample.from_data(sample_markov_bits(100_000, lag=2).tobytes()))
    rate = theory.entropy([0.1, 0.9])
    assert [o.bits_per_symbol for o in analysis.orders[:4]] == approx([1, 1, rate, rate], abs=0.01)
    assert (analysis.preferred_order, analysis.runner_up_order) == (2, 3)
    assert analysis.log2_bayes_factor > 7
    information = [entry.bits for entry in analysis.mutual_information[:4]]
    assert information == approx([0, 1 - rate, 0, 1 - theory.entropy([0.18, 0.82])], abs=0.015)
    assert not analysis.warnings
    assert not analysis.rate_distortion


def test_uniform_noise_has_order_zero():
    analysis = analyze(Sample.from_data(np.random.default_rng(0).bytes(20_000)))
    assert analysis.preferred_order == 0
    assert [entry.reliable for entry in analysis.orders[:2]] == [True, False]
    assert "too small for the entropy of order 1" in analysis.warnings[0]
    assert "too small for the mutual information" in analysis.warnings[1]


def test_gaussian_sample_matches_the_rate_distortion_function():
    analysis = analyze(
        Sample.from_data(np.random.default_rng(0).normal(1e9, 3, 30_000)), max_order=0
    )
    assert len(analysis.rate_distortion) > 5
    for point in analysis.rate_distortion[:6]:
        assert point.bits_per_symbol == approx(np.log2(9 / point.distortion) / 2, abs=0.02)


def test_analysis_is_independent_of_dtype_and_chunk_size(monkeypatch):
    def analyze_array(array):
        return {**asdict(analyze(Sample.from_data(array), 3)), "rate_distortion": None}

    bits = sample_markov_bits(3000).reshape(50, 60)
    expected = analyze_array(bits)
    monkeypatch.setattr(sample_module, "CHUNK_SIZE", 700)
    for array in bits > 0, (bits * -7.0).astype(">i2"), np.asfortranarray(bits / 3):
        assert analyze_array(array)["orders"] == [approx(entry) for entry in expected["orders"]]
        assert analyze_array(array)["mutual_information"] == list(
            map(approx, expected["mutual_information"])
        )


def test_entropy_of_a_large_alphabet():
    analysis = analyze(Sample.from_data(np.arange(60_000) % 1000 * 10**9), max_order=1)
    assert analysis.entropy_bits_per_symbol == approx(np.log2(1000), abs=0.01)
    assert analysis.mutual_information[0].bits == approx(np.log2(1000), abs=0.01)
    assert analysis.orders[1].bits_per_symbol == approx(0)


def test_orders_above_the_memory_limit_are_omitted(monkeypatch):
    monkeypatch.setattr(estimates, "MAX_NGRAM_COUNT", 150_000)
    analysis = analyze(Sample.from_data(np.random.default_rng(0).bytes(200_000)))
    assert len(analysis.orders) == 2
    assert "orders above 1 have too many different contexts to count" in analysis.warnings


def test_an_idx_file_is_read_as_its_values(tmp_path):
    path = tmp_path / "labels.gz"
    path.write_bytes(gzip.compress(bytes([0, 0, 8, 1, 0, 0, 0, 3, 7, 9, 7])))
    assert Sample.from_path(path).numbers.tolist() == [7, 9, 7]


def test_analyze_command_writes_text_plot_and_json(tmp_path, capsys):
    np.save(tmp_path / "bits.npy", sample_markov_bits(5000))
    arguments = ["analyze", str(tmp_path / "bits.npy"), "--plot", str(tmp_path / "plot.png")]
    assert main(arguments) == 0
    assert "The evidence prefers order 1" in capsys.readouterr().out
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert main(arguments) == 1
    assert "--force" in capsys.readouterr().err
    assert main([*arguments[:2], "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["preferred_order"] == 1


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("empty", b"", "empty"),
        ("cut.npy", b"\x93NUMPY\x01", "header is damaged"),
        ("nan.npy", np.array([1, np.nan]), "NaN"),
        ("text.npy", np.array(["a"]), "found str"),
        ("pickle.npy", np.array([{}]), "found object"),
    ],
)
def test_invalid_file_reports_a_one_line_error(tmp_path, capsys, name, content, message):
    path = tmp_path / name
    path.write_bytes(content) if isinstance(content, bytes) else np.save(path, content)
    assert main(["analyze", str(path)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert name in line
    assert message in line
