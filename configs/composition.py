"""Config composition with Hydra, and translation of its errors into `ConfigError`."""

import difflib
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from bitfold.configs.overrides import quote_override, quote_value
from bitfold.configs.user_source import UserConfigSource
from bitfold.errors import ConfigError

CONFIG_DIRECTORY = Path(__file__).parent
# The `_target_` paths that earlier runs store in `config.yaml`, and their current paths.
MOVED_TARGETS = {
    "bitfold.training.muon.Muon": "bitfold.training.optimizers.muon.Muon",
    "bitfold.training.soap.Soap": "bitfold.training.optimizers.soap.Soap",
}


def compose(name: str, overrides: Sequence[str] = (), config_dir: str | None = None) -> DictConfig:
    """Compose and validate a config.

    Args:
        name: `train` or `evaluate`.
        overrides: Hydra overrides of the form `KEY=VALUE`. Paths need no quoting.
        config_dir: A directory with additional config groups and experiments, or None.

    Raises:
        ConfigError: If an override or config file is invalid, or a key is unknown or missing.
    """
    search_path = [] if config_dir is None else [_build_search_path(Path(config_dir))]
    quoted = [quote_override(override) for override in overrides]
    with hydra.initialize_config_dir(str(CONFIG_DIRECTORY), version_base=None):
        try:
            config = hydra.compose(name, [*quoted, *search_path])
            missing = sorted(OmegaConf.missing_keys(config))
            OmegaConf.to_container(config, resolve=True)
        except MissingConfigException as error:
            options = f"; choose from {', '.join(error.options)}" if error.options else ""
            raise ConfigError(f"there is no config {error.missing_cfg_file}{options}") from error
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
            raise ConfigError(_format_hydra_error(error, name, [*quoted, *search_path])) from error
    if "experiment" in config:
        raise ConfigError("an experiment's file needs the line # @package _global_ before any key")
    known_keys = _list_top_level_keys(name)
    reject_unknown_keys(config, known_keys)
    missing = [*(key for key in known_keys if key not in config), *missing]
    if missing:
        raise ConfigError(f"{missing[0]} is required: add {missing[0]}=...")
    for group in config.values():
        if isinstance(group, DictConfig) and str(group.get("_target_")) in MOVED_TARGETS:
            group["_target_"] = MOVED_TARGETS[group["_target_"]]
    return config


def reject_unknown_keys(keys: Iterable[Any], known_keys: Sequence[str], prefix: str = "") -> None:
    """Raise `ConfigError` if any of `keys` is not in `known_keys`, naming it with `prefix`."""
    for key in keys:
        if key not in known_keys:
            raise ConfigError(
                _format_unknown_key(f"{prefix}{key}", [prefix + entry for entry in known_keys])
            )


def _list_top_level_keys(name: str) -> list[str]:
    """List the keys that the config `name` sets, directly or through a group."""
    primary = yaml.safe_load((CONFIG_DIRECTORY / f"{name}.yaml").read_text(encoding="utf-8"))
    groups = [key for entry in primary.pop("defaults") if entry != "_self_" for key in entry]
    return [key for key in (*primary, *groups) if key != "experiment"]


def _build_search_path(directory: Path) -> str:
    if not directory.is_dir():
        raise ConfigError(f"--config-dir {directory}: no such directory")
    for file in (
        directory.rglob("*.yaml") if directory.resolve() != CONFIG_DIRECTORY.resolve() else ()
    ):
        # Hydra would silently ignore the file.
        if (CONFIG_DIRECTORY / file.relative_to(directory)).exists():
            raise ConfigError(f"{file} has the name of a built-in config: rename it")
    Plugins.instance().register(UserConfigSource)
    return (
        f"hydra.searchpath=[{quote_value(f'{UserConfigSource.scheme()}://{directory.resolve()}')}]"
    )


def _format_hydra_error(error: Exception, name: str, overrides: Sequence[str]) -> str:
    if ambiguous := re.match(r"Ambiguous value for argument '(.+)'", str(error)):
        return (
            f"{ambiguous[1]} has several values: add --multirun to run each, or put a list in [ ]"
        )
    unknown = re.match(r"Could not override '([^']+)'", str(error))
    if unknown is None:
        return " ".join(str(error).split())
    # Group selections determine which keys exist, so they apply to the search for a close match.
    groups = {"hydra.searchpath", *(group.name for group in CONFIG_DIRECTORY.iterdir())}
    choices = [entry for entry in overrides if entry.partition("=")[0] in groups - {unknown[1]}]
    try:
        keys = dict(iter_dotted_items(OmegaConf.to_container(hydra.compose(name, choices))))
    except HydraException:
        return " ".join(str(error).split())
    return _format_unknown_key(unknown[1], [*keys, *groups])


def _format_unknown_key(key: str, known_keys: Sequence[str]) -> str:
    close_matches = difflib.get_close_matches(key, known_keys, n=1, cutoff=0.75)
    return f"unknown config key {key}" + (
        f": did you mean {close_matches[0]}?" if close_matches else ""
    )


def iter_dotted_items(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield `prefix` plus the dotted key, and the value, of each node in the nested dict `tree`."""
    for key, value in tree.items():
        yield f"{prefix}{key}", value
        if isinstance(value, dict):
            yield from iter_dotted_items(value, f"{prefix}{key}.")
