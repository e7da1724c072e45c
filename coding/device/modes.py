"""The ways in which a device can run a step. All give the same bits. This module needs no torch."""

import os
from enum import IntEnum

from bitfold.errors import ConfigError

MODE_VARIABLE = "BITFOLD_DEVICE_MODE"


class DeviceMode(IntEnum):
    """Each mode takes longer to prepare than the one before it, and runs faster."""

    EAGER = 0  # Python dispatches every operation.
    TRACED = 1  # The recorded operations, replayed as a CUDA graph.
    FUSED = 2  # The same, compiled into a few kernels.


def get_forced_mode() -> DeviceMode | None:
    """Return the mode that the environment forces, or None to choose by measured speed.

    Raises:
        ConfigError: `BITFOLD_DEVICE_MODE` is not `auto` or the lower-case name of a mode.
    """
    modes = {"auto": None, **{mode.name.lower(): mode for mode in DeviceMode}}
    name = os.environ.get(MODE_VARIABLE) or "auto"
    if name not in modes:
        raise ConfigError(f"{MODE_VARIABLE} is {name!r}; expected one of {', '.join(modes)}")
    return modes[name]


def is_out_of_memory(error: BaseException | None) -> bool:
    """Return whether `error` is torch's `OutOfMemoryError`, or was raised while handling one."""
    while error is not None and type(error).__name__ != "OutOfMemoryError":
        error = error.__cause__ or error.__context__
    return error is not None
