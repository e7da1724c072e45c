"""The errors that bitfold raises. Each message is one line that names the cause."""

import contextlib
from collections.abc import Iterator


class BitfoldError(Exception):
    """The base class of all errors that bitfold raises deliberately."""


class InputError(BitfoldError, ValueError):
    """Input data or an argument is missing, is malformed or exceeds a limit."""


class OutputError(BitfoldError):
    """An output cannot be written: the path exists, the disk is full or the format is invalid."""


class ConfigError(BitfoldError):
    """A config key or an option is unknown, is out of range, or is unsupported by the model."""


class FormatError(BitfoldError):
    """A file is not a bitfold file, or has a newer format version."""


class DamagedFileError(FormatError):
    """A compressed file or record is truncated or corrupted."""


class ModelError(BitfoldError):
    """A model is corrupted, disallowed or inexact, or returns values that cannot be coded."""


class WrongModelError(ModelError):
    """A compressed file was written with another model."""


class DeviceError(BitfoldError):
    """A device or a cluster is not available."""


class TrainingError(BitfoldError):
    """Training cannot start or continue."""


class ConvergenceError(BitfoldError):
    """An iterative algorithm stopped before it reached the requested tolerance."""


class MissingExtraError(BitfoldError):
    """An optional dependency is not installed.

    Args:
        purpose: The feature that needs the dependency, as the subject of the message.
        extra: The name of the package extra that installs the dependency.
    """

    def __init__(self, purpose: str, extra: str) -> None:
        super().__init__(purpose, extra)

    def __str__(self) -> str:
        purpose, extra = self.args
        command = f"pip install '.[{extra}]'"
        return f"{purpose} needs bitfold[{extra}]: run {command} in bitfold's source directory"


def get_first_line(error: BaseException) -> str:
    """Return the first line of the message of `error`, or its class name if it has no message."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


@contextlib.contextmanager
def wrap_read_errors(name: object) -> Iterator[None]:
    """Convert an `OSError` from reading `name`, or a file under it, into an `InputError`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{error.filename or name}: {error.strerror or error}") from error


@contextlib.contextmanager
def wrap_write_errors(name: object) -> Iterator[None]:
    """Convert an `OSError` from writing `name`, except `BrokenPipeError`, into an `OutputError`."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise OutputError(f"cannot write {name}: {error.strerror or error}") from error
