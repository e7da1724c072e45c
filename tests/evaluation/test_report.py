import bz2
import json
from html.parser import HTMLParser

import numpy as np
import pytest
from support import generate_prose

import bitfold
from bitfold import configs, evaluate
from bitfold.coding.store.model_names import DEFAULT_MODEL
from bitfold.errors import ModelError
from bitfold.evaluation.baselines import (
    BaselineCodec,
    list_byte_baselines,
    list_record_baselines,
    select_baselines,
)
from bitfold.evaluation.measure import measure_codec
from bitfold.evaluation.render import to_html
from bitfold.evaluation.report import AnnotatedText, Table

MARKUP = "</pre><script>alert('é')</script><img src=x> &amp;"


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_html_markup_is_escaped():
    sample = AnnotatedText("sample", MARKUP.encode() + b"\xff", [1.0] * 99)
    page = ParsedPage(to_html("title", [sample, Table(MARKUP, [MARKUP], [[MARKUP]], MARKUP)]))
    assert not page.tags & {"script", "img"}
    assert page.text.count(MARKUP) == 5


def test_baselines_run_on_the_same_bytes(tiny_model, tmp_path, capsys):
    files = [generate_prose(900, seed) for seed in (1, 2)]
    for number, data in enumerate(files):
        (tmp_path / f"{number}.txt").write_bytes(data)
    arguments = [f"checkpoint={tiny_model('text')}", f"data.test={tmp_path}/*.txt"]
    for join, inputs in (("no", files), ("true", [b"".join(files)])):
        assert evaluate.main([*arguments, f"run_dir={tmp_path}", f"data.join={join}"]) == 0
        baselines = json.loads((tmp_path / "report.json").read_text())["peers"]
        assert (
            set(baselines)
            == {baseline.name for baseline in list_byte_baselines()}
            >= {"gzip -9", "xz -9e"}
        )
        assert baselines["bzip2 -9"]["compressed_bytes"] == sum(
            len(bz2.compress(x)) for x in inputs
        )
    assert "+ rounding" in capsys.readouterr().out
    assert {"img", "span", "table"} <= ParsedPage(
        (tmp_path / "report.html").read_text("utf-8")
    ).tags


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("data.join=maybe", "data.join must be bool, not 'maybe'"),
        ("+data.jion=true", "did you mean data.join?"),
        ("+model.width=1", "unknown config key model"),
        ("peers=3", "peers must be"),
        ("batch_size=many", "batch_size must be"),
        ("checkpoint=a,b", "'checkpoint=[a,b]'"),
        ("checkpoint=", "a path is empty"),
        (f"run_dir={__file__}/report", "not a writable directory"),
    ],
)
def test_invalid_override_is_rejected_before_any_model_loads(override, cause, tmp_path, capsys):
    arguments = ["checkpoint=absent", "data.test=absent", f"run_dir={tmp_path / 'run'}", override]
    assert evaluate.main(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("selection", "expected_names"),
    [
        (["jpeg"], ["JPEG 50"]),
        (["JPEG XL", "jpegls"], ["JPEG XL effort 7", "JPEG-LS within 2"]),
        (["jpeg_xl"], ["JPEG XL effort 7"]),
    ],
)
def test_baseline_name_selects_one_codec(selection, expected_names):
    baselines = [
        BaselineCodec(name, bytes, bytes)
        for name in ("JPEG 50", "JPEG XL effort 7", "JPEG-LS within 2")
    ]
    assert [baseline.name for baseline in select_baselines(baselines, selection)] == expected_names


def test_default_checkpoint_matches_the_cli_default():
    assert configs.compose("evaluate").checkpoint == DEFAULT_MODEL


def test_round_trip_mismatch_raises_an_error():
    with pytest.raises(ModelError, match="failed the round trip for input 2 of 2"):
        BaselineCodec("lowercase", bytes.lower, bytes).run_round_trip([b"one", b"Two"])


def test_gap_includes_uncompressed_blocks(tiny_model):
    noise = np.random.default_rng(0).bytes(400)
    report = measure_codec(bitfold.load(tiny_model("gru")), [noise]).report
    assert report.model_bits + report.gap_bits["stored raw"] == pytest.approx(8 * len(noise))
    assert report.gap_bits["header"] == 8 * (report.result.compressed_bytes - len(noise)) <= 8 * 32


def test_zstd_dictionary_reduces_record_size():
    without_dictionary, with_dictionary = list_record_baselines(
        generate_prose(200_000).splitlines()
    )
    records = generate_prose(5000, seed=1).splitlines()
    assert (
        with_dictionary.run_round_trip(records).result.compressed_bytes
        < without_dictionary.run_round_trip(records).result.compressed_bytes
    )
