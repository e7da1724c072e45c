"""A `parallel_ans` payload: the pack_varint length of a lane, and then each lane's own ANS stream.

Lanes are independent, so any backend can code them in batches of any size, to the same bytes.
"""

from collections.abc import Callable
from concurrent.futures import wait
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from bitfold.coding.coders.lane_streams import LaneStreams
from bitfold.coding.coders.logit_kernels import count_digits
from bitfold.coding.container.fields import pack_varint
from bitfold.coding.device.modes import get_forced_mode
from bitfold.coding.engine import PROGRESS_CALLBACK, Options
from bitfold.coding.engines.autoregressive.lane_coder import Network
from bitfold.coding.engines.lane_counts import read_count
from bitfold.coding.engines.parallel.batch import LaneBatch
from bitfold.coding.engines.parallel.cpu_backend import CpuBackend, ProgressCallback
from bitfold.coding.engines.parallel.scheduler import DeviceScheduler
from bitfold.coding.engines.parallel.stream_format import parse_streams, serialize_streams
from bitfold.coding.kernels.thread_pool import submit_job

if TYPE_CHECKING:
    from bitfold.coding.engines.parallel.device_backend import DeviceBackend

_VERIFIED_LANE_COUNT = 2  # Of each batch that a device encodes.

# Codes the first of these lanes, the first of which has this index. Returns how many it coded.
type _BatchFunction = Callable[[LaneBatch, int, ProgressCallback], int]


class ParallelCoder:
    """Codes a run of symbols. Threads can share it.

    Args:
        network: The model on the CPU.
        device: Where to code whenever that is faster than the CPU's kernels.
        load_model: Returns the same `AutoregressiveModel` on a device, ready for `exact_mode`.
    """

    def __init__(
        self, network: Network, device: str = "cpu", load_model: Callable[[str], Any] | None = None
    ) -> None:
        self._network, self._cpu = network, CpuBackend(network)
        self.load_model, self.scheduler = load_model, None
        if load_model and (device != "cpu" or get_forced_mode() is not None):
            self.scheduler = DeviceScheduler(network, partial(load_model, device))

    def encode(self, symbols: np.ndarray, options: Options) -> bytes:
        """Return the payload of flat `symbols`, in the fewest lanes that the context allows.

        Every lane's length is a multiple of `options.alignment`, which is at most the context.
        """
        alignment = options.alignment
        unit_count, max_unit_count = (
            -(-len(symbols) // alignment),
            self._network.context // alignment,
        )
        lane_count = -(-unit_count // max_unit_count)
        lane_length = min(len(symbols), -(-unit_count // lane_count) * alignment)
        lanes = self._allocate_lanes(len(symbols), lane_length)
        lanes.symbols.reshape(-1)[: len(symbols)] = symbols
        parts: list[LaneStreams] = []

        def encode_on_cpu(batch: LaneBatch, _index: int, report: ProgressCallback) -> int:
            parts.append(self._cpu.encode(batch, options, report))
            return batch.lane_count

        def encode_on_device(
            backend: "DeviceBackend", batch: LaneBatch, _index: int, report: ProgressCallback
        ) -> int:
            streams = self._encode_verified(backend, batch, options, report)
            if streams is None:
                return 0
            parts.append(streams)
            return batch.lane_count

        self._code_lanes(lanes, options, encode_on_cpu, encode_on_device)
        return pack_varint(lane_length) + serialize_streams(LaneStreams.concatenate(parts))

    def decode(self, payload: bytes, symbol_count: int, options: Options) -> np.ndarray:
        """The inverse of `encode`.

        Raises:
            DamagedFileError: `payload` is not a whole payload of `symbol_count` symbols.
        """
        return self._decode_streams(*self._parse(payload, symbol_count), symbol_count, options)

    def verify_sample(
        self, payload: bytes, symbols: np.ndarray, options: Options, symbol_count: int
    ) -> bool:
        """Decode all lanes, or at most a CPU's batch of the first. See `Engine.verify_sample`."""
        lane_length, streams = self._parse(payload, len(symbols))
        if symbol_count < len(symbols):
            max_lane_count = self._cpu.get_max_lanes(lane_length, options)
            lane_count = min(-(-symbol_count // lane_length), max_lane_count)
            streams, symbols = (
                streams.slice_lanes(0, lane_count),
                symbols[: lane_count * lane_length],
            )
        decoded = self._decode_streams(lane_length, streams, len(symbols), options)
        return np.array_equal(decoded, symbols)

    def _parse(self, payload: bytes, symbol_count: int) -> tuple[int, LaneStreams]:
        max_length = min(symbol_count, self._network.context)
        lane_length, payload = read_count(payload, "symbols in a lane", 1, max_length)
        lane_count, digit_count = (
            -(-symbol_count // lane_length),
            count_digits(self._network.alphabet_size),
        )
        return lane_length, parse_streams(payload, lane_count, lane_length * digit_count)

    def _decode_streams(
        self, lane_length: int, streams: LaneStreams, symbol_count: int, options: Options
    ) -> np.ndarray:
        lanes = self._allocate_lanes(symbol_count, lane_length)

        def decode_on_cpu(batch: LaneBatch, index: int, report: ProgressCallback) -> int:
            part = streams.slice_lanes(index, index + batch.lane_count)
            self._cpu.decode(part, batch, options, report)
            return batch.lane_count

        def decode_on_device(
            backend: "DeviceBackend", batch: LaneBatch, index: int, report: ProgressCallback
        ) -> int:
            part = streams.slice_lanes(index, index + batch.lane_count)
            failed_lanes = backend.decode(part, batch, options, report)
            if not len(failed_lanes):
                return batch.lane_count
            lane = int(failed_lanes[0])  # If it is damaged, the CPU raises the error.
            decode_on_cpu(batch.slice_lanes(lane, lane + 1), index + lane, lambda _: None)
            return 0

        self._code_lanes(lanes, options, decode_on_cpu, decode_on_device)
        return lanes.symbols.reshape(-1)[:symbol_count]

    def _allocate_lanes(self, symbol_count: int, lane_length: int) -> LaneBatch:
        dtype = np.uint8 if self._network.alphabet_size <= 256 else np.int32
        symbols = np.zeros((-(-symbol_count // lane_length), lane_length), dtype)
        return LaneBatch(symbols, (symbol_count - 1) % lane_length + 1)

    def _code_lanes(
        self,
        lanes: LaneBatch,
        options: Options,
        code_on_cpu: _BatchFunction,
        code_on_device: "Callable[[DeviceBackend, LaneBatch, int, ProgressCallback], int]",
    ) -> None:
        """Code every lane. `code_on_device` returns 0 if it disagrees with the CPU."""
        scheduler, index = self.scheduler, 0

        def run_batch(code_batch: _BatchFunction, max_lane_count: int) -> int:
            batch = lanes.slice_lanes(index, index + max_lane_count)
            report = partial(_report_progress, index, batch.lane_count, lanes.lane_count)
            return code_batch(batch, index, report)

        with scheduler.coding_block() if scheduler else nullcontext():
            lane_seconds = self._cpu.estimate_lane_seconds(lanes, options) if scheduler else 0
            while scheduler and index < lanes.lane_count:
                remaining = lanes.slice_lanes(index, lanes.lane_count)
                coded_count = scheduler.run_batch(
                    remaining,
                    options,
                    lane_seconds * remaining.lane_count,
                    lambda backend: run_batch(partial(code_on_device, backend), backend.lane_count),
                )
                if coded_count == 0:
                    scheduler.disable("the device and the CPU give different bits")
                if not coded_count:
                    break
                index += coded_count
            max_lane_count = self._cpu.get_max_lanes(lanes.step_count, options)
            while remaining_count := lanes.lane_count - index:
                batch_count = -(-remaining_count // max_lane_count)
                index += run_batch(code_on_cpu, -(-remaining_count // batch_count))

    def _encode_verified(
        self, backend: "DeviceBackend", batch: LaneBatch, options: Options, report: ProgressCallback
    ) -> LaneStreams | None:
        """Return the device's streams, unless the CPU, running concurrently, writes other bytes."""
        sample_count = min(_VERIFIED_LANE_COUNT, self._cpu.get_max_lanes(batch.step_count, options))
        indices, sample = batch.sample_lanes(sample_count)
        # One thread, because a job of the pool must not wait for other jobs.
        future = submit_job(self._cpu.encode, sample, replace(options, threads=1), lambda _: None)
        try:
            streams = backend.encode(batch, options, report)
        finally:
            wait([future])
        expected = serialize_streams(future.result())
        actual = LaneStreams.concatenate([streams.slice_lanes(i, i + 1) for i in indices])
        return streams if serialize_streams(actual) == expected else None


def _report_progress(first_lane: int, lane_count: int, total_count: int, fraction: float) -> None:
    PROGRESS_CALLBACK.get()((first_lane + fraction * lane_count) / total_count)
