"""Validation of model constructor arguments, which may come from an untrusted model file."""

from bitfold.common.validation import validate_integer
from bitfold.errors import ConfigError
from bitfold.file_io.content import MAX_ALPHABET_SIZE

MAX_STATES = 1 << 12
MAX_EMISSIONS = 1 << 26


def validate_fraction(name: str, value: object) -> None:
    """Raise `ConfigError` unless `value`, the argument `name`, is a number in [0, 1)."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 1:
        raise ConfigError(f"{name} must be at least 0 and below 1, not {value!r}")


def validate_boolean(name: str, value: object) -> None:
    """Raise `ConfigError` unless `value`, the argument `name`, is a `bool`."""
    if not isinstance(value, bool):
        raise ConfigError(f"{name} must be true or false, not {value!r}")


def validate_domain(alphabet_size: object, domain: object) -> None:
    """Raise `ConfigError` unless `domain` is known and `alphabet_size` is valid for it."""
    validate_integer("alphabet_size", alphabet_size, 1, MAX_ALPHABET_SIZE)
    if domain not in ("bytes", "sequence"):
        raise ConfigError(f"domain must be bytes or sequence, not {domain!r}")
    if domain == "bytes" and alphabet_size != 256:
        raise ConfigError(f"alphabet_size must be 256 if domain is bytes, not {alphabet_size}")


def validate_state_count(states: object, alphabet_size: int) -> int:
    """Return `states`, or raise `ConfigError` if the HMM's tables would exceed the limits."""
    return validate_integer("states", states, 1, min(MAX_STATES, MAX_EMISSIONS // alphabet_size))
