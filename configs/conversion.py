"""Type conversion of config values, by OmegaConf's structured configs."""

import functools
import operator
import types
import typing
from collections.abc import Mapping
from dataclasses import make_dataclass
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from bitfold.errors import ConfigError, get_first_line

_SUPPORTED_TYPES = (bool, int, float, str, types.NoneType, list[float], list[str])


def convert_values(
    values: Mapping[str, Any], annotations: Mapping[str, Any], prefix: str = ""
) -> dict[str, Any]:
    """Return those `values` that change when converted to their annotated type, converted.

    An integer is left as it is where a float is expected, because a model's arguments are hashed
    into its identity, in which 1 and 1.0 differ.

    Args:
        values: Resolved config values by key.
        annotations: Types by key. Only scalars, lists of floats or strings, and unions of those
            are converted.
        prefix: Precedes the key in an error message, such as `data.`.

    Raises:
        ConfigError: If a value cannot be converted.
    """
    changed = {}
    for key, annotation in annotations.items():
        is_union = isinstance(annotation, types.UnionType)
        members = typing.get_args(annotation) if is_union else (annotation,)
        if key not in values or not all(member in _SUPPORTED_TYPES for member in members):
            continue
        value = values[key]
        if type(value) in members or (type(value) is int and float in members):
            continue
        try:
            converted = _convert_value(value, members)
        except OmegaConfBaseException as error:
            expected = annotation.__name__ if isinstance(annotation, type) else annotation
            raise ConfigError(
                f"{prefix}{key} must be {expected}, not {value!r}: {get_first_line(error)}"
            ) from error
        if converted != value or isinstance(converted, bool):
            changed[key] = converted
    return changed


def _convert_value(value: Any, members: tuple[Any, ...]) -> Any:
    # OmegaConf has no unions of containers, so the value selects the list or the scalar members.
    is_list = isinstance(value, list)
    candidates = [member for member in members if member is not types.NoneType]
    matching = [member for member in candidates if (typing.get_origin(member) is list) == is_list]
    annotation = functools.reduce(operator.or_, matching or candidates[:1])
    schema = OmegaConf.structured(make_dataclass("Schema", [("value", annotation)]))
    schema.value = value
    return typing.cast(dict[str, Any], OmegaConf.to_container(schema))["value"]
