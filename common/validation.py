"""Validation of integer arguments."""

import operator
from typing import Any

from bitfold.errors import BitfoldError, ConfigError


def validate_integer(
    name: str,
    value: Any,
    minimum: int = 1,
    maximum: int | None = None,
    multiple_of: int = 1,
    *,
    error_type: type[BitfoldError] = ConfigError,
) -> int:
    """Return `value` as an `int`, if it is an integer within the bounds.

    Args:
        name: The parameter's name, for the error message.
        value: A Python, numpy or torch integer. A bool is rejected.
        minimum: The smallest valid value.
        maximum: The largest valid value, or None for no limit.
        multiple_of: A required divisor of `value`.
        error_type: The class of the error to raise.

    Raises:
        BitfoldError: Of `error_type`, if `value` is not valid.
    """
    try:
        integer = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        integer = None
    if (
        integer is None
        or integer < minimum
        or (maximum is not None and integer > maximum)
        or integer % multiple_of
    ):
        expected = "an integer" if multiple_of == 1 else f"a multiple of {multiple_of}"
        bounds = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
        actual = repr(value) if integer is None else integer
        raise error_type(f"{name} must be {expected} {bounds}, not {actual}")
    return integer
