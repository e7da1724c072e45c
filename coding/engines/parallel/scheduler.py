"""Decides whether a device codes a block, in batches of what size, and in which mode.

These choices change no byte, so they depend on measured times. A mode is prepared once the past and
pending work without it would take as long as its preparation.
"""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from bitfold.coding.device.modes import DeviceMode, get_forced_mode, is_out_of_memory
from bitfold.coding.engine import Options
from bitfold.coding.engines.autoregressive.lane_coder import Network
from bitfold.coding.engines.parallel.batch import LaneBatch
from bitfold.coding.kernels.fork_safety import ForkSafeLock

if TYPE_CHECKING:
    from bitfold.coding.engines.parallel.device_backend import DeviceBackend

# Estimates, for an empty compiler cache.
_STARTUP_SECONDS = 4  # Creating a CUDA context, and loading its kernels.
_COMPILE_SECONDS = 40
_TRACE_STEP_COUNT = 60  # Tracing takes as long as dispatching this many eager steps.

_MAX_LANES, _MAX_STEP_LOGITS = 1 << 15, 1 << 27

_LOGGER = logging.getLogger(__name__)


class DeviceScheduler:
    """Owns a model's copy on a device, which it loads once there is enough work."""

    def __init__(self, network: Network, load_model: Callable[[], Any]) -> None:
        self._name, self._load_model = network.name, load_model
        self._max_lanes = min(_MAX_LANES, _MAX_STEP_LOGITS // network.alphabet_size)
        self._lock = ForkSafeLock()
        self._model: Any = None
        self.backend: DeviceBackend | None = None
        self._elapsed_seconds = 0.0  # Of all coding so far, on either backend.

    @contextmanager
    def coding_block(self) -> Iterator[None]:
        """Reserve the device for this thread, and count the time as work that it could speed up."""
        with self._lock:
            start_time = time.perf_counter()
            yield
            self._elapsed_seconds += time.perf_counter() - start_time

    def run_batch[Result](
        self,
        lanes: LaneBatch,
        options: Options,
        cpu_seconds: float,
        code_batch: "Callable[[DeviceBackend], Result]",
    ) -> Result | None:
        """Return `code_batch(backend)` for the first of `lanes`, or None if the CPU should run.

        Args:
            lanes: The lanes that remain in a block. The backend may hold fewer.
            options: Its `batch_size` bounds the backend's lanes.
            cpu_seconds: The CPU's estimated time for all of `lanes`.
            code_batch: Is called again with half as many lanes if the device runs out of memory.
        """
        while self._max_lanes:
            lane_count = min(_round_lane_count(lanes.lane_count), self._max_lanes)
            lane_count = min(lane_count, options.batch_size or lane_count)
            try:
                backend = self._prepare_backend(lanes, lane_count, options, cpu_seconds)
                return None if backend is None else code_batch(backend)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            self.backend, self._max_lanes = None, lane_count // 2 if self._model else 0
            _LOGGER.info("out of device memory: lowering the batch to %d lanes", self._max_lanes)
        return None

    def disable(self, reason: str) -> None:
        """Code all further batches on the CPU, and log `reason` as a warning."""
        _LOGGER.warning("%s: %s; coding on the CPU instead", self._name, reason)
        self.backend, self._model, self._max_lanes = None, None, 0

    def _prepare_backend(
        self, lanes: LaneBatch, lane_count: int, options: Options, cpu_seconds: float
    ) -> "DeviceBackend | None":
        forced_mode = get_forced_mode()
        if self._model is None:
            if forced_mode is None and self._elapsed_seconds + cpu_seconds < 2 * _STARTUP_SECONDS:
                return None
            self._model = self._load_model()
        if not self._can_reuse_backend(lanes.step_count, lane_count, options):
            from bitfold.coding.engines.parallel.device_backend import DeviceBackend

            self.backend = None  # Frees its memory first.
            self.backend = DeviceBackend(self._model, self._name, lane_count, lanes.step_count)
            self._elapsed_seconds = 0
        backend = self.backend
        assert backend is not None
        if forced_mode is not None:
            if backend.requested_mode != forced_mode:
                backend.set_mode(forced_mode)
            return backend
        step_count = lanes.step_count * -(-lanes.lane_count // backend.lane_count)
        while True:
            seconds = step_count * backend.step_seconds
            mode = self._select_mode(backend, self._elapsed_seconds + min(seconds, cpu_seconds))
            if mode <= backend.requested_mode:
                return backend if seconds < cpu_seconds else None
            backend.set_mode(mode)

    def _can_reuse_backend(self, step_count: int, lane_count: int, options: Options) -> bool:
        backend = self.backend
        return (
            backend is not None
            and step_count <= backend.step_count
            and lane_count <= backend.lane_count <= (options.batch_size or backend.lane_count)
        )

    @staticmethod
    def _select_mode(backend: "DeviceBackend", work_seconds: float) -> DeviceMode:
        """Return the next mode if `work_seconds` exceeds its preparation time, else the current."""
        if backend.requested_mode == DeviceMode.FUSED:
            return DeviceMode.FUSED
        next_mode = DeviceMode(backend.requested_mode + 1)
        seconds = _TRACE_STEP_COUNT * backend.dispatch_seconds
        seconds += _COMPILE_SECONDS if next_mode == DeviceMode.FUSED else 0
        return next_mode if work_seconds > seconds else backend.requested_mode


def _round_lane_count(lane_count: int) -> int:
    """Round up to two significant bits, so that files of similar sizes share compiled kernels."""
    unit = 1 << max(0, lane_count.bit_length() - 2)
    return -(-lane_count // unit) * unit
