"""Hydra's configs for training and evaluation, and the code that composes and builds them."""

from bitfold.configs.composition import compose, reject_unknown_keys
from bitfold.configs.objects import (
    get_target_parameters,
    instantiate_group,
    resolve_run_directory,
    to_container,
    wrap_config_errors,
)

__all__ = [
    "compose",
    "get_target_parameters",
    "instantiate_group",
    "reject_unknown_keys",
    "resolve_run_directory",
    "to_container",
    "wrap_config_errors",
]
