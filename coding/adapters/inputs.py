"""Validates the arguments of a `Codec`, so that an engine sees only valid blocks and options."""

import math
from collections.abc import Collection, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from bitfold.coding.container import MAX_ERROR
from bitfold.coding.engine import Engine, Options
from bitfold.common.validation import validate_integer
from bitfold.errors import ConfigError, InputError


def to_bytes(data: Any) -> bytes:
    """Return the bytes-like `data` as `bytes`, or raise `InputError`."""
    if not isinstance(data, bytes | bytearray | memoryview):
        hint = {"str": ": encode it first", "ndarray": ": pass its tobytes()"}
        type_name = type(data).__name__
        raise InputError(f"expected bytes, and found {type_name}{hint.get(type_name, '')}")
    return bytes(data)


def to_records(records: Sequence[bytes]) -> list[bytes]:
    """Return the bytes-like `records` as a list of `bytes`, or raise `InputError`."""
    if isinstance(records, bytes | bytearray | memoryview | str):
        raise InputError(f"expected a list of records, and found {type(records).__name__}")
    return [to_bytes(record) for record in records]


def validate_side_information(side_information: Any, engine: Engine) -> np.ndarray | None:
    """Return `side_information` as an array, or None if `engine` is not conditional.

    Raises:
        InputError: It is missing, not numeric, or passed to a model that takes none.
    """
    if engine.conditional and side_information is None:
        raise InputError("this model conditions on side information: pass given=...")
    if not engine.conditional and side_information is not None:
        raise InputError("given=... was passed, but this model takes no side information")
    array = None if side_information is None else to_array(side_information)
    if array is not None and array.dtype.kind not in "uibf":
        raise InputError(f"expected numbers in given, and found {array.dtype}")
    return array


def validate_optional_count(count: int | None, name: str) -> int | None:
    """Return `count`, the option `name`, if it is None or a positive integer.

    Raises:
        ConfigError: It is neither.
    """
    return None if count is None else validate_integer(name, count)


def build_options(
    engine: Engine,
    family: str,
    family_options: Collection[str],
    thread_count: int,
    *,
    coder: str | None = None,
    max_error: int | None = None,
    quality: float | None = None,
    psnr: float | None = None,
    given: Any = None,
    batch_size: int | None = None,
    **unknown: Any,
) -> Options:
    """Validate the keywords of `Codec.compress`. Coding is lossless unless one of them requests
    loss.

    Args:
        engine: The loaded engine.
        family: The name of its family, for error messages.
        family_options: The family's `Family.options`.
        thread_count: The number of threads that code a block.

    Raises:
        ConfigError: An option is unknown, out of range, or does not fit the model.
        InputError: `given` is not valid.
    """
    if unknown:
        raise ConfigError(f"there is no coding option {min(unknown)!r}")
    if coder is not None and coder not in engine.coders:
        raise ConfigError(
            f"the coder {coder!r} does not fit a {family} model; these do: "
            + ", ".join(engine.coders)
        )
    if max_error and "max_error" not in family_options:
        raise ConfigError(f"max_error needs a photo model, and this is a {family} model")
    if not (isinstance(max_error or 0, Integral) and 0 <= (max_error or 0) <= MAX_ERROR):
        raise ConfigError(f"max_error must be an integer from 0 to {MAX_ERROR}, not {max_error!r}")
    levels = [level for level in (quality, psnr) if level is not None]
    if levels and not {"quality", "psnr"} & set(family_options):
        raise ConfigError(f"quality and psnr need a lossy model, and a {family} model is lossless")
    if engine.lossy and len(levels) != 1:
        raise ConfigError(
            f"a {family} model is lossy: ask for either a quality (--quality) or a PSNR (--psnr)"
        )
    if not all(isinstance(level, Real) and math.isfinite(level) for level in levels):
        raise ConfigError(f"quality or psnr must be a finite number, not {levels[0]!r}")
    return Options(
        coder or engine.coders[0],
        int(max_error or 0),
        quality,
        psnr,
        validate_side_information(given, engine),
        thread_count,
        validate_optional_count(batch_size, "batch_size"),
        is_default_coder=coder is None,
    )


def to_array(data: Any) -> np.ndarray:
    """Convert a tensor or an array-like object, or raise an `InputError`."""
    try:
        array: np.ndarray = data.numpy(force=True) if hasattr(data, "detach") else np.asarray(data)
    except (ValueError, TypeError) as error:
        raise InputError(f"expected an array of numbers: {error}") from error
    return array
