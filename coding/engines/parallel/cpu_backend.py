"""Codes a batch of lanes with a `Network` and CPU kernels."""

import time
from collections.abc import Callable, Iterator

import numpy as np

from bitfold.coding.coders.base import TOTAL_FREQUENCY
from bitfold.coding.coders.lane_streams import LaneStreams
from bitfold.coding.coders.logit_kernels import LogitCoder, count_digits
from bitfold.coding.coders.parallel_ans_kernels import ArrayStacks, encode_lanes
from bitfold.coding.engine import Options
from bitfold.coding.engines.autoregressive.lane_coder import Network
from bitfold.coding.engines.parallel.batch import LaneBatch, create_logits_error
from bitfold.coding.kernels.parallel import use_kernel_threads
from bitfold.errors import DamagedFileError

type ProgressCallback = Callable[[float], None]  # Takes the fraction of a batch that is done.

_STEP_LOGITS, _BATCH_SYMBOLS = 1 << 23, 1 << 20  # Both bound memory.
_TIMED_STEP_COUNT = 4


class CpuBackend:
    """The reference that a device is checked against. Threads can share it."""

    def __init__(self, network: Network) -> None:
        self._network = network

    def get_max_lanes(self, step_count: int, options: Options) -> int:
        """Return how many lanes of this length are stepped together, at most."""
        network = self._network
        bounds = _STEP_LOGITS // network.alphabet_size, _BATCH_SYMBOLS // step_count
        return max(1, min(network.max_lanes, options.batch_size or network.max_lanes, *bounds))

    def encode(self, batch: LaneBatch, options: Options, report: ProgressCallback) -> LaneStreams:
        """Return the streams of `batch`."""
        shape = batch.step_count, count_digits(self._network.alphabet_size), batch.lane_count
        starts, widths = np.zeros(shape, np.int32), np.full(shape, TOTAL_FREQUENCY, np.int32)
        if not self._find_intervals_by_lane(batch, options, report, starts, widths):
            for step, (coder, symbols) in enumerate(self._iterate_steps(batch, options, report)):
                symbols[:] = batch.symbols[: len(symbols), step]
                coder.find_intervals(symbols, starts[step], widths[step])
        return encode_lanes(*(array.reshape(-1, batch.lane_count) for array in (starts, widths)))

    def decode(
        self, streams: LaneStreams, batch: LaneBatch, options: Options, report: ProgressCallback
    ) -> None:
        """Fill in the symbols of `batch`.

        Raises:
            DamagedFileError: A stream holds more than its lane's symbols.
        """
        stacks = ArrayStacks.from_streams(streams)
        for step, (coder, symbols) in enumerate(self._iterate_steps(batch, options, report)):
            coder.pop_symbols(stacks, symbols)
            batch.symbols[: len(symbols), step] = symbols
        if not stacks.is_empty().all():
            raise DamagedFileError("a lane's stream has bits left over")

    def estimate_lane_seconds(self, batch: LaneBatch, options: Options) -> float:
        """Return the time that one lane adds to a full batch, from timing a few steps."""
        lane_count = min(batch.lane_count, self.get_max_lanes(batch.step_count, options))
        sample = LaneBatch(batch.symbols[:lane_count, :_TIMED_STEP_COUNT], _TIMED_STEP_COUNT)
        times = [time.perf_counter()]
        times += (time.perf_counter() for _ in self._iterate_steps(sample, options, lambda _: None))
        return float(np.diff(times).min()) * batch.step_count / lane_count

    def _find_intervals_by_lane(
        self,
        batch: LaneBatch,
        options: Options,
        report: ProgressCallback,
        starts: np.ndarray,
        widths: np.ndarray,
    ) -> bool:
        """Fill `starts` and `widths` without stepping, and return True, if the network allows."""
        network, (step_count, digit_count, _) = self._network, starts.shape
        if network.compute_lane_logits is None:
            return False
        coder = LogitCoder(step_count, network.alphabet_size)
        lane_starts, lane_widths = np.empty((2, digit_count, step_count), np.int32)
        for lane, symbols in enumerate(batch.symbols):
            length = batch.last_length if lane == batch.lane_count - 1 else step_count
            if (logits := network.compute_lane_logits(symbols, options.threads)) is None:
                return False
            with use_kernel_threads(options.threads):
                if not coder.set_logits(logits, length):
                    raise create_logits_error(network.name)
            coder.find_intervals(symbols[:length].astype(np.int64), lane_starts, lane_widths)
            starts[:length, :, lane] = lane_starts.T[:length]
            widths[:length, :, lane] = lane_widths.T[:length]
            report((lane + 1) / batch.lane_count)
        return True

    def _iterate_steps(
        self, batch: LaneBatch, options: Options, report: ProgressCallback
    ) -> Iterator[tuple[LogitCoder, np.ndarray]]:
        """Yield each step's weights, and a buffer for the caller to put its symbols in."""
        network, coder = self._network, LogitCoder(batch.lane_count, self._network.alphabet_size)
        previous = np.full(batch.lane_count, network.start_symbol, np.int64)
        with (
            use_kernel_threads(options.threads),
            network.start_sequences(len(previous), options) as run_step,
        ):
            for step in range(batch.step_count):
                active_count = batch.lane_count - (step >= batch.last_length)
                if not active_count:
                    return
                if not coder.set_logits(run_step(previous), active_count):
                    raise create_logits_error(network.name)
                yield coder, previous[:active_count]
                report((step + 1) / batch.step_count)
