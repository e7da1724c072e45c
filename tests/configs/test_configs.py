import re

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT

from bitfold import configs
from bitfold.configs.composition import CONFIG_DIRECTORY, iter_dotted_items
from bitfold.configs.overrides import expand_sweep
from bitfold.errors import ConfigError

REFERENCE = (ROOT / "docs/reference/configuration.md").read_text(encoding="utf-8")
paths = st.text("ab /=,.é()*?:'\\-+@#%[]", min_size=1, max_size=12).map("x{}".format)


@given(paths)
def test_path_override_is_preserved_verbatim(path):
    config = configs.compose("evaluate", [f"checkpoint={path}", f"data.test={path}"])
    assert config.checkpoint == config.data.test == path


def test_a_list_of_paths_needs_no_quotes():
    config = configs.compose("evaluate", ["checkpoint=[é/a=1, b c]", "data.test=x"])
    assert list(config.checkpoint) == ["é/a=1", "b c"]


def test_sweep_expands_every_combination_and_does_not_split_existing_paths(tmp_path):
    (path := tmp_path / "a,b").touch()
    jobs = expand_sweep([f"data.train={path}", "seed=range(2)", "data.val=é,b"])
    assert jobs == [
        [f"data.train={path}", f"seed={seed}", f"data.val={val}"] for seed in "01" for val in "éb"
    ]


def test_a_missing_value_is_named():
    with pytest.raises(ConfigError, match=r"data\.train is required"):
        configs.compose("train", ["experiment=gru"])


def test_user_experiment_loads_and_may_not_shadow_a_builtin(tmp_path):
    (directory := tmp_path / "mes réglages" / "experiment").mkdir(parents=True)
    (directory / "mine.yaml").write_text("# @package _global_\nmodel: {_target_: my.Model}\n")
    config = configs.compose("train", ["experiment=mine", "data.train=x"], str(directory.parent))
    assert config.model == {"_target_": "my.Model"}

    (directory / "bare.yaml").write_text("model: {_target_: my.Model}\n")
    with pytest.raises(ConfigError, match="@package _global_"):
        configs.compose("train", ["experiment=bare", "data.train=x"], str(directory.parent))

    (directory / "gru.yaml").touch()
    with pytest.raises(ConfigError, match="name of a built-in config"):
        configs.compose("train", ["experiment=mine", "data.train=x"], str(directory.parent))


def test_documented_experiment_extends_a_builtin(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/wide.yaml").write_text(
        re.search("```yaml\n(.*?)```", REFERENCE, re.S)[1]
    )
    config = configs.compose("train", ["experiment=wide", "data.train=x"], str(tmp_path))
    assert (config.model.cell, config.model.width) == ("gru", 768)


def collect_config_keys(*patterns):
    """Return the dotted keys of the matching config files, without Hydra's directives."""
    keys = set()
    for path in (path for pattern in patterns for path in CONFIG_DIRECTORY.glob(pattern)):
        prefix = (
            ""
            if path.parent.name in (CONFIG_DIRECTORY.name, "experiment")
            else f"{path.parent.name}."
        )
        keys |= {key for key, _ in iter_dotted_items(yaml.safe_load(path.read_bytes()), prefix)}
    keys -= {key.rpartition(".")[0] for key in keys}
    return {key for key in keys if not re.search(r"(^|\.)(_\w+_|defaults)$", key)}


def test_the_manual_lists_every_key_and_no_other():
    training, evaluation = (
        {
            key
            for table in re.findall(r"^\| Key \|.*?\n\n", part + "\n", re.S | re.M)
            for cell in re.findall(r"^\|([^|]*)", table, re.M)
            for key in re.findall(r"`([\w.]+)`", cell)
        }
        for part in REFERENCE.split("\n## Evaluation\n")
    )
    keys = collect_config_keys("train.yaml", "*/*.yaml")
    assert training == {key for key in keys if not key.startswith("model.")}
    assert evaluation == collect_config_keys("evaluate.yaml")


def test_manual_lists_every_group_option_and_links_to_model_keys():
    for path in CONFIG_DIRECTORY.glob("*/*.yaml"):
        assert f"`{path.stem}`" in REFERENCE
    for path in CONFIG_DIRECTORY.glob("model/*.yaml"):
        link = re.search(rf"`{path.stem}`.*\(([\w./]+\.md)", REFERENCE.partition("### Models")[2])[
            1
        ]
        page = (ROOT / "docs/reference" / link).read_text(encoding="utf-8")
        named = {f"model.{name}" for name in re.findall(r"`(?:model\.)?(\w+)[`=]", page)}
        assert collect_config_keys(f"model/{path.name}") <= named, link


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "prefix", ["\ufeff", "# Licence\n" * 80 + "\n", "\ufeff# @author me\n---\n"]
)
def test_the_package_directive_may_follow_a_bom_or_comments(prefix, newline, tmp_path):
    (tmp_path / "experiment").mkdir()
    text = prefix + "# @package _global_  # Required.\ndefaults:\n  - gru\nseed: 7\n"
    (tmp_path / "experiment/mine.yaml").write_text(text, encoding="utf-8", newline=newline)
    config = configs.compose("train", ["experiment=mine", "data.train=x"], str(tmp_path))
    assert config == configs.compose("train", ["experiment=gru", "data.train=x", "seed=7"])


@pytest.mark.parametrize("content", ["seed: 7".encode("utf-16"), b"seed: [7"])
def test_an_unreadable_config_is_named(content, tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_bytes(content)
    with pytest.raises(ConfigError, match=r"mine\.yaml"):
        configs.compose("train", ["experiment=mine", "data.train=x"], str(tmp_path))
