import pytest

from bitfold import configs
from bitfold.configs.conversion import convert_values
from bitfold.errors import ConfigError


@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (bool, "no", False),
        (bool, 1, True),
        (int | None, "3", 3),
        (float | list[float], ["2"], [2.0]),
    ],
)
def test_value_is_converted_to_its_annotation(annotation, value, expected):
    assert repr(convert_values({"key": value}, {"key": annotation})) == repr({"key": expected})


@pytest.mark.parametrize(
    ("annotation", "value"), [(float, 1), (list[float], [1]), (str, "a${b"), (int | None, None)]
)
def test_valid_value_is_unchanged(annotation, value):
    assert convert_values({"key": value}, {"key": annotation}) == {}


@pytest.mark.parametrize(
    ("annotation", "value"),
    [(int, 2.5), (int, None), (str | None, [1]), (list[str], "a"), (str, {})],
)
def test_invalid_value_gets_one_line_with_its_key(annotation, value):
    with pytest.raises(ConfigError, match=r"\Adata\.key must be .*\Z"):
        convert_values({"key": value}, {"key": annotation}, "data.")


def test_model_receives_converted_arguments_and_config_is_unchanged():
    config = configs.compose("train", ["experiment=markov", "data.train=x", "model.adaptive=no"])
    assert configs.instantiate_group(config, "model").arguments["adaptive"] is False
    assert config.model.adaptive == "no"


@pytest.mark.parametrize("name", ["muon", "soap"])
def test_stored_optimizer_target_is_migrated(name):
    overrides = ["data.train=x", f"optimizer={name}"]
    stored_target = f"optimizer._target_=bitfold.training.{name}.{name.title()}"
    migrated = configs.compose("train", [*overrides, stored_target])
    assert migrated == configs.compose("train", overrides)
