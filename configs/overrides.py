"""Quoting and expansion of overrides. Hydra's grammar rejects most unquoted file paths."""

import itertools
import os
from collections.abc import Sequence

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from bitfold.errors import ConfigError

_PATH_KEYS = {"checkpoint", "data.test", "data.train", "data.val", "resume", "run_dir"}


def quote_override(override: str) -> str:
    """Return `override` with its value quoted if that is a path or Hydra cannot parse it.

    Raises:
        ConfigError: If `override` is neither `KEY=VALUE` nor `~KEY`.
    """
    key, equals, value = override.partition("=")
    if not equals and not key.startswith("~"):
        raise ConfigError(f"expected KEY=VALUE, and found {override!r}")
    if key.lstrip("+") in _PATH_KEYS and value != "null":
        if os.path.lexists(value):
            return f"{key}=" + quote_value(value.replace("${", r"\${"))
        if value.startswith("[") and value.endswith("]") and not _is_valid_override(override):
            return f"{key}=[{','.join(quote_value(v.strip()) for v in value[1:-1].split(','))}]"
        if not value.startswith(("'", '"', "[", "{")):
            return f"{key}={quote_value(value)}"
    return override if _is_valid_override(override) else f"{key}={quote_value(value)}"


def quote_value(value: str) -> str:
    """Return `value` as a quoted string in Hydra's override grammar."""
    return QuotedString(value, Quote.single).with_quotes()


def expand_sweep(overrides: Sequence[str]) -> list[list[str]]:
    """Expand `overrides` into one list per `--multirun` job, for every combination of values."""
    return [list(job) for job in itertools.product(*map(_expand_override, overrides))]


def _expand_override(override: str) -> list[str]:
    key, _, value = override.partition("=")
    if key == "run_dir" or (key in _PATH_KEYS and os.path.lexists(value)):
        return [override]
    if not _is_valid_override(override):
        return [f"{key}={choice}" for choice in value.split(",")]
    parsed = OverridesParser.create().parse_override(override)
    if not parsed.is_sweep_override():
        return [override]
    if not parsed.is_discrete_sweep():
        raise ConfigError(f"{override}: a sweep takes a list of values, or range(...)")
    return [f"{key}={choice}" for choice in parsed.sweep_string_iterator()]


def _is_valid_override(override: str) -> bool:
    try:
        OverridesParser.create().parse_override(override)
    except HydraException:
        return False
    return True
