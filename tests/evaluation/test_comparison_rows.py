from dataclasses import replace

import pytest
from small_codecs import get_byte_model

from bitfold.evaluation.comparison import Entry, compare_entries
from bitfold.evaluation.curves import RateDistortionPoint
from bitfold.evaluation.experiments import name_experiments
from bitfold.evaluation.report import Report
from bitfold.evaluation.round_trip import Result


def test_sweep_jobs_are_named_by_their_distinguishing_settings(tmp_path):
    jobs = [("markov", 1, 0), ("markov", 1, 1), ("markov", 2, 0), ("hmm", 1, 0)]
    files = {}
    for index, (family, rate, seed) in enumerate(jobs):
        run = tmp_path / "hmm_or_markov" / str(index)
        run.mkdir(parents=True)
        (run / "config.yaml").write_text(f"{{seed: {seed}, a: {{lr: {rate}, b: {rate}}}, c: 0}}")
        files[str(run / "model.safetensors")] = replace(get_byte_model(), family=family)
    notes = ["markov, a.lr=1", "markov, a.lr=1", "markov, a.lr=2", "hmm"]
    assert list(name_experiments(files).values()) == [f"hmm_or_markov ({note})" for note in notes]


def test_lossy_models_are_compared_at_equal_quality():
    def create_entry(path, scale):
        curve = [RateDistortionPoint("", 1, scale * rate, 30 + rate, 0.9) for rate in (1, 2, 4)]
        result = Result("", 100, 10, 1, 1, 1, 1)
        report = Report("", "range", result, None, {}, curve=curve, extra_fields={"psnr": 32})
        return Entry(path, replace(get_byte_model(), public_name=path), report)

    rows = compare_entries([create_entry("hf:a", 1), create_entry("hf:b", 0.8)], 8).rows
    assert [(row.psnr, row.bd_rate_percent) for row in rows] == [(32, 0), (32, pytest.approx(-20))]
