"""Conversion of a config to objects, built-in containers and the run directory."""

import contextlib
import inspect
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.errors import InstantiationException
from omegaconf import DictConfig, OmegaConf

from bitfold.common.signatures import get_signature
from bitfold.configs.conversion import convert_values
from bitfold.errors import BitfoldError, ConfigError, get_first_line
from bitfold.file_io.paths import expand_user_path


def instantiate_group(config: DictConfig, key: str, **arguments: Any) -> Any:
    """Instantiate the `_target_` of `config[key]`, with `arguments` overriding the group's values.

    For a bitfold class, the values are first converted to the annotated types.

    Raises:
        ConfigError: If the group is invalid, or the constructor rejects its values.
    """
    if not isinstance(config[key], DictConfig):
        raise ConfigError(f"{key} must be a group of keys, not {config[key]!r}")
    if str(config[key].get("_target_")).startswith("bitfold."):
        parameters = get_target_parameters(config, key).values()
        annotations = {p.name: p.annotation for p in parameters if p.name not in arguments}
        arguments |= convert_values(to_container(config[key]), annotations, f"{key}.")
    with wrap_config_errors(key):
        return hydra.utils.instantiate(config[key], _convert_="all", **arguments)


def get_target_parameters(config: DictConfig, key: str) -> Mapping[str, inspect.Parameter]:
    """Return the parameters of the `_target_` of `config[key]`, by name.

    Raises:
        ConfigError: If `_target_` is missing or cannot be imported.
    """
    path = config[key].get("_target_") if isinstance(config[key], DictConfig) else None
    if path is None:
        raise ConfigError(f"{key} needs a _target_: the class to build")
    with wrap_config_errors(key):
        target = hydra.utils.instantiate({"_target_": path, "_partial_": True}).func
        return get_signature(target.__init__ if inspect.isclass(target) else target).parameters


def to_container(config: DictConfig) -> dict[str, Any]:
    """Convert `config` to dicts and lists, with interpolations resolved."""
    return cast(dict[str, Any], OmegaConf.to_container(config, resolve=True))


@contextlib.contextmanager
def wrap_config_errors(key: str) -> Iterator[None]:
    """Convert a constructor error, other than a `BitfoldError`, to a `ConfigError` for `key`."""
    try:
        yield
    except (InstantiationException, TypeError, ValueError) as error:
        cause = error.__cause__ if isinstance(error, InstantiationException) else error
        if isinstance(cause, BitfoldError):
            raise cause from None
        if isinstance(cause, ImportError):  # Hydra gives the reason on a later line.
            raise ConfigError(f"{key}: {' '.join(str(cause).split())}") from error
        raise ConfigError(f"{key}: {get_first_line(cause or error)}") from error


def resolve_run_directory(config: DictConfig) -> Path:
    """Return `config.run_dir`, or, if that is None, an unused path `runs/DATE_TIME`."""
    if config.run_dir is not None:
        return expand_user_path(str(config.run_dir))
    path, suffix = Path("runs") / time.strftime("%Y-%m-%d_%H-%M-%S"), 1
    candidate = path
    while candidate.exists():
        suffix += 1
        candidate = path.with_name(f"{path.name}_{suffix}")
    return candidate
