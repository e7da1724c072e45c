"""Converts exceptions from a model's code into `ModelError`."""

from collections.abc import Iterator
from contextlib import contextmanager

from bitfold.errors import BitfoldError, ModelError, get_first_line


@contextmanager
def wrap_model_errors(model_name: str) -> Iterator[None]:
    """Re-raise an exception from a model's code as a `ModelError` that names `model_name`.

    Any other `BitfoldError`, a `MemoryError` and an `OSError` propagate unchanged.
    """
    try:
        yield
    except ModelError as error:
        if model_name in str(error):
            raise
        raise ModelError(f"{model_name}: {error}") from error
    except (BitfoldError, MemoryError, OSError):
        raise
    except Exception as error:
        raise ModelError(
            f"{model_name} failed: {type(error).__name__}: {get_first_line(error)}"
        ) from error
