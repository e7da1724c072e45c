"""The flags, config keys and report keys that the user manual of the first release shows."""

import csv
import json
import re
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
from golden import inputs
from golden.case_types import FILES
from omegaconf import OmegaConf
from PIL import Image
from support import ROOT

from bitfold import cli, configs
from bitfold.evaluation.run import evaluate

_CODING_FLAGS = "-m -r -q -v --given --allow-import -T --threads --device --batch-size --scheduler"
_OUTPUT_FLAGS = f"{_CODING_FLAGS} -o -c -f --force"
_CONFIG_FLAGS = "--config-dir --multirun --show-config"
FLAGS = {
    "compress": f"{_OUTPUT_FLAGS} -u --update --coder --embed-model --max-error --quality --psnr",
    "decompress": f"{_OUTPUT_FLAGS} --salvage",
    "test": _CODING_FLAGS,
    "info": "--json",
    "export": "-o --strip --force --allow-import",
    "analyze": "--json --plot --force --max-order",
    "train": _CONFIG_FLAGS,
    "evaluate": _CONFIG_FLAGS,
}

_TEXT_KEYS = "embedding hidden hashed_rows ngrams local_matches dropout"
_VAE_KEYS = "network width depth features neighbours slope head_sizes likelihood components"
_WINDOW_KEYS = "train val batch_size length"
_ITEM_KEYS = "train val batch_size batch_symbols binarize tile alphabet_size"
_SOURCE_KEYS = "kind symbols alphabet_size order states concentration seed transition emission"
_TRAINER_KEYS = "max_steps max_time precision devices gradient_clip_val"
# The keys of each option of each config group.
GROUP_KEYS = {
    "model=text": f"{_TEXT_KEYS} counts matches adaptation",
    "model=records": _TEXT_KEYS,
    "model=rnn": "cell embedding width depth dropout",
    "model=transformer": "width depth heads window dropout",
    "model=markov": "order max_order concentration adaptive",
    "model=hmm": "states",
    "model=vae": f"{_VAE_KEYS} latent_size",
    "model=hierarchical_vae": f"{_VAE_KEYS} latent_sizes upper_width",
    "model=photo": "width depth head_width adaptation_rate",
    "model=hyperprior": "width free_channels analysis_width analysis_depth synthesis_width "
    "synthesis_depth min_step max_step",
    "data=text": _WINDOW_KEYS,
    "data=records": _WINDOW_KEYS,
    "data=bytes": _WINDOW_KEYS,
    "data=sequence": f"{_WINDOW_KEYS} alphabet_size",
    "data=symbols": f"{_WINDOW_KEYS} alphabet_size",
    "data=items": _ITEM_KEYS,
    "data=many_items": _ITEM_KEYS,
    "data=pixels": "train val batch_size crop memory_mb near_lossless augment",
    "data=crops": "train val batch_size crop memory_mb",
    "data=dataset": "train val batch_size given",
    "data=synthetic": f"{_SOURCE_KEYS} batch_size length",
    "optimizer=adamw": "lr weight_decay betas fused",
    "optimizer=muon": "lr weight_decay momentum",
    "optimizer=soap": "lr weight_decay betas refresh",
    "trainer=default": _TRAINER_KEYS,
    "trainer=ddp": f"{_TRAINER_KEYS} num_nodes strategy",
}
# Every experiment, with choices that together cover `GROUP_KEYS`.
TRAINING_CHOICES = [
    "experiment=text model=text data=text optimizer=soap trainer=default",
    "experiment=text_strong model=text data=bytes trainer=ddp",
    "experiment=records model=records data=records",
    "experiment=gru model=rnn data=symbols optimizer=muon",
    "experiment=gru data=dataset",
    "experiment=transformer model=transformer data=sequence",
    "experiment=markov model=markov data=synthetic",
    "experiment=hmm model=hmm optimizer=adamw",
    "experiment=vae model=vae data=many_items",
    "experiment=hierarchical_vae model=hierarchical_vae data=items",
    "experiment=photo model=photo data=pixels",
    "experiment=hyperprior model=hyperprior data=crops",
]
# The baselines that are separate programs are requested only where they are installed.
BYTE_PEERS = "gzip,bzip2,xz,zstd,brotli,ppmd" + ",zpaq" * bool(shutil.which("zpaq"))
PHOTO_PEERS = "png,webp,jpegls" + ",jpegxl" * bool(shutil.which("cjxl") and shutil.which("djxl"))

_SPEED_KEYS = "encode_symbols_per_second decode_symbols_per_second"
_RESULT_KEYS = (
    f"compressed_bytes achieved_bits_per_symbol {_SPEED_KEYS} encode_seconds encode_cpu_seconds "
    "decode_seconds decode_cpu_seconds"
)
REPORT_KEYS = f"{_RESULT_KEYS} symbols unit model_bits_per_symbol gap_bits_per_symbol model coder"
_LATENT_TERMS = (
    "reconstruction kl_1 kl_2 negative_elbo importance_weighted startup bits_back two_part "
    "bits_back_saving"
)
COMPARISON_COLUMNS = (
    f"model checkpoints runs achieved_bits_per_symbol deviation_bits_per_symbol {_SPEED_KEYS} "
    "model_bits_per_symbol parameters stripped_model_bytes model_file_bytes payback_symbols"
)


def assert_has_keys(container, expected_keys):
    assert set(expected_keys.split()) - set(container) == set()


@pytest.mark.parametrize("command", FLAGS)
def test_command_has_its_released_flags(command, capsys):
    try:
        status = cli.main([command, "--help"])
    except SystemExit as exit:
        status = exit.code
    assert status == 0
    help_text = re.sub(r"\x1b\[[\d;]*m", "", capsys.readouterr().out)
    # Flags that a description only mentions do not count.
    declarations = " ".join(re.findall(r"^  (-.*?)(?:  |$)", help_text, re.MULTILINE))
    assert_has_keys(re.findall(r"--?\w[\w-]*", declarations), FLAGS[command])


def test_extras_and_entry_points_exist():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert_has_keys(project["optional-dependencies"], "peers lm dask dev")
    assert_has_keys(project["scripts"], "bitfold")
    assert_has_keys([path.name for path in ROOT.iterdir()], "train.py evaluate.py")


@pytest.mark.parametrize("choices", TRAINING_CHOICES)
def test_training_config_has_its_released_keys(choices):
    path_override = [] if "data=synthetic" in choices else ["data.train=corpus"]
    config = configs.compose("train", [*choices.split(), *path_override])
    assert_has_keys(config, "run_dir resume seed device")
    assert_has_keys(config.schedule, "max_passes warmup hold final kl_warmup validations")
    for choice in choices.split()[1:]:
        assert_has_keys(config[choice.partition("=")[0]], GROUP_KEYS[choice])


def test_training_choices_cover_every_group_option():
    assert_has_keys(" ".join(TRAINING_CHOICES).split(), " ".join(GROUP_KEYS))


def test_evaluation_config_has_its_released_keys():
    config = OmegaConf.to_container(configs.compose("evaluate", ["data.test=corpus"]))
    assert_has_keys(config, "checkpoint run_dir coder max_error quality psnr peers")
    assert_has_keys(config, "device threads batch_size allow_import")
    assert_has_keys(config["data"], "test join train binarize tile")
    assert config["checkpoint"] == "shipped:text-1"
    assert_has_keys(configs.compose("evaluate", ["data=synthetic"]).data, _SOURCE_KEYS)


@pytest.fixture
def data_directory(tmp_path, monkeypatch):
    """The working directory, with a test file for each type of model."""
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_bytes(inputs.generate_text(600))
    np.save("items.npy", inputs.generate_spots(10, channels=3))
    Image.fromarray(inputs.generate_image(48, 48)).save("photo.png")


def run_evaluation(model, overrides):
    """Return the content of `report.json`."""
    # Of a golden model's two files, only the checkpoint has the float weights.
    fixed = [f"checkpoint={FILES / model / 'best.ckpt'}", "run_dir=report", "threads=1"]
    result = evaluate(configs.compose("evaluate", [*fixed, *overrides.split()]))
    assert result.text
    assert (result.folder / "report.html").exists()
    return json.loads((result.folder / "report.json").read_text())


@pytest.mark.usefixtures("data_directory")
@pytest.mark.parametrize(
    ("model", "overrides", "peers", "further_keys"),
    [
        ("markov", "data.test=text.txt", BYTE_PEERS, ""),
        (
            "adaptive",
            "data=synthetic data.symbols=500",
            "gzip",
            "source_bits_per_symbol kl_bits_per_symbol overhead_bits_per_symbol",
        ),
        (
            "hierarchical_vae",
            "data.test=items.npy",
            "gzip",
            " ".join(f"{term}_bits_per_symbol" for term in _LATENT_TERMS.split()),
        ),
        (
            "photo",
            "data.test=photo.png max_error=2",
            PHOTO_PEERS,
            "bits_per_subpixel bits_per_pixel images psnr ms_ssim",
        ),
        (
            "hyperprior",
            "data.test=photo.png quality=[30,60]",
            "jpeg,avif",
            "bits_per_pixel psnr ms_ssim curves bd_rate_percent",
        ),
    ],
    ids=["bytes", "synthetic", "latent", "photo", "lossy"],
)
def test_report_has_its_released_keys(model, overrides, peers, further_keys):
    report = run_evaluation(model, f"{overrides} peers=[{peers}]")
    assert_has_keys(report, f"{REPORT_KEYS} peers {further_keys}")
    if model != "hyperprior":  # Its peers are in `curves`.
        assert len(report["peers"]) == len(peers.split(","))
        for peer_result in report["peers"].values():
            assert_has_keys(peer_result, _RESULT_KEYS)


@pytest.mark.usefixtures("data_directory")
@pytest.mark.parametrize(
    ("model", "overrides", "further_columns"),
    [
        ("adaptive", "data=synthetic data.symbols=500", "source_bits_per_symbol"),
        ("hyperprior", "data.test=photo.png quality=[30,60]", "psnr bd_rate_percent"),
    ],
    ids=["synthetic", "lossy"],
)
def test_comparison_has_its_released_files_and_columns(model, overrides, further_columns):
    report = run_evaluation(model, f"{overrides} coder=[range,ans] peers=false")
    assert_has_keys(report, "rows reports")
    names = [path.name for path in Path("report").iterdir()]
    assert_has_keys(names, "comparison.csv comparison.png comparison.pdf")
    with open("report/comparison.csv", encoding="utf-8") as file:
        assert_has_keys(next(csv.reader(file)), f"{COMPARISON_COLUMNS} {further_columns}")


@pytest.mark.usefixtures("data_directory")
def test_analysis_has_its_released_json_keys(capsys):
    assert cli.main(["analyze", "text.txt", "--json", "--max-order", "1"]) == 0
    analysis = json.loads(capsys.readouterr().out)
    assert_has_keys(analysis, "symbols distinct_symbols entropy_bits_per_symbol orders warnings")
    assert_has_keys(analysis, "preferred_order runner_up_order log2_bayes_factor")
    assert_has_keys(analysis, "mutual_information rate_distortion")
    assert_has_keys(analysis["orders"][0], "order bits_per_symbol reliable")
    assert_has_keys(analysis["orders"][0], "plug_in_bits_per_symbol evidence_bits_per_symbol")
    assert_has_keys(analysis["mutual_information"][0], "distance bits reliable")
