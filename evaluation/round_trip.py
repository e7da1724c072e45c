"""The timed round trip (encode, decode, verify) that measures both models and baselines."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bitfold.errors import InputError, ModelError


@dataclass(frozen=True)
class Result:
    """The size and timings of one verified round trip. Field names are keys of `report.json`.

    `symbols` is the total symbol count of the inputs. `encode_seconds` and `decode_seconds` are
    wall-clock times, and the CPU times include all threads and child processes.
    """

    name: str
    symbols: int
    compressed_bytes: int
    encode_seconds: float
    decode_seconds: float
    encode_cpu_seconds: float
    decode_cpu_seconds: float

    @property
    def bits_per_symbol(self) -> float:
        """The achieved rate, including headers."""
        return 8 * self.compressed_bytes / self.symbols

    @property
    def encode_symbols_per_second(self) -> float:
        """The encoding throughput by wall-clock time."""
        return self.symbols / self.encode_seconds

    @property
    def decode_symbols_per_second(self) -> float:
        """The decoding throughput by wall-clock time."""
        return self.symbols / self.decode_seconds


@dataclass(frozen=True)
class RoundTrip:
    """A `result`, with the compressed bytes (`blobs`) and `decoded` value of each input."""

    result: Result
    blobs: Sequence[bytes]
    decoded: Sequence[Any]


def measure_round_trip(
    name: str,
    encode: Callable[[Sequence[Any]], Sequence[bytes]],
    decode: Callable[[Sequence[bytes]], Sequence[Any]],
    inputs: Sequence[Any],
    max_error: int | None = 0,
) -> RoundTrip:
    """Time the encoding and decoding of `inputs`, and verify the decoded values.

    Args:
        name: The codec's display name.
        encode: Maps all inputs to their compressed bytes.
        decode: Maps the return value of `encode` to the decoded inputs.
        inputs: Bytes or arrays.
        max_error: The maximum absolute error per array element, or None to verify only shapes.

    Raises:
        InputError: If `inputs` contains no symbols.
        ModelError: If a decoded input fails verification.
    """
    symbol_count = sum(len(data) if isinstance(data, bytes) else data.size for data in inputs)
    if not symbol_count:
        raise InputError("the test data is empty")
    blobs, encode_seconds, encode_cpu = _time_call(encode, inputs)
    decoded, decode_seconds, decode_cpu = _time_call(decode, blobs)
    for number, (original, restored) in enumerate(zip(inputs, decoded, strict=True), 1):
        if not _is_within_error(original, restored, max_error):
            raise ModelError(f"{name} failed the round trip for input {number} of {len(inputs)}")
    compressed_bytes = sum(map(len, blobs))
    result = Result(
        name, symbol_count, compressed_bytes, encode_seconds, decode_seconds, encode_cpu, decode_cpu
    )
    return RoundTrip(result, blobs, decoded)


def _time_call(function: Callable[[Any], Any], argument: Any) -> tuple[Any, float, float]:
    """Return `function(argument)`, its wall-clock seconds and its CPU seconds."""
    wall_seconds, cpu = time.perf_counter(), _get_cpu_seconds()
    value = function(argument)
    return value, time.perf_counter() - wall_seconds, _get_cpu_seconds() - cpu


def _get_cpu_seconds() -> float:
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def _is_within_error(original: Any, restored: Any, max_error: int | None) -> bool:
    if isinstance(original, bytes):
        return bool(original == restored)
    if original.shape != restored.shape:
        return False
    if not max_error:
        return max_error is None or np.array_equal(original, restored)
    return bool(np.abs(original.astype(np.int32) - restored).max() <= max_error)
