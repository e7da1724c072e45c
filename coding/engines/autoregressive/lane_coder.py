"""Codes symbols under the logits of a network that is stepped in many lanes.

A block is split into groups, which are coded in order, and a group into lanes no longer than the
model's context. The network sees only symbols that are already coded, so even a faulty network gets
the same inputs in the encoder and the decoder.
"""

import itertools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Protocol

import numpy as np

from bitfold.coding.coders import DECODERS, ENCODERS, SYMBOL_CODES
from bitfold.coding.coders.base import TOTAL_FREQUENCY, Coder
from bitfold.coding.coders.lanes import MAX_STEP_RATIO, Lanes, partition_length
from bitfold.coding.coders.stream_codes import BitCounter, IntervalEncoder
from bitfold.coding.container.fields import pack_varint
from bitfold.coding.engine import PROGRESS_CALLBACK, Options
from bitfold.coding.engines.autoregressive.lane_encoding import encode_by_lane
from bitfold.coding.engines.lane_counts import read_count
from bitfold.coding.kernels.jit import kernel
from bitfold.coding.kernels.parallel import parallel_for, use_kernel_threads
from bitfold.coding.kernels.row_reductions import exponentiate_row, sum_row
from bitfold.common.validation import validate_integer
from bitfold.errors import DamagedFileError, ModelError

MAX_BLOCK_SYMBOLS = 1 << 20  # In a block.
_MAX_STEP_LOGITS = 1 << 23  # Of all lanes, which bounds memory.
_MIN_WEIGHT = np.float32(2.0**-100)  # Digits need every weight to be positive.

# From the previous symbols, int64 (lanes,), to C-ordered float32 logits (lanes, alphabet) of the
# next. The logits may have spare rows and columns.
type Step = Callable[[np.ndarray], np.ndarray]


class Network(Protocol):
    """A frozen model that can be stepped exactly."""

    name: str
    domain: str
    alphabet_size: int
    start_symbol: int
    context: int
    max_lanes: int
    # From a lane's symbols and a thread count to the logits that stepping would give, or to None.
    compute_lane_logits: Callable[[np.ndarray, int], np.ndarray | None] | None

    def start_sequences(self, lane_count: int, options: Options) -> AbstractContextManager[Step]:
        """Start `lane_count` sequences, and yield the function that steps them."""


class LaneCoder:
    """Codes flat symbols. A payload starts with its group count and its lanes per group.

    Every group and lane is a multiple of `Options.alignment` long. The alignment must divide the
    number of symbols, and be at most the network's context.
    """

    def __init__(self, network: Network) -> None:
        self.network = network
        self._context = validate_integer(
            f"{network.name}.context", network.context, 1, MAX_BLOCK_SYMBOLS
        )
        max_lanes = validate_integer(
            f"{network.name}.max_lanes", network.max_lanes, 1, MAX_BLOCK_SYMBOLS
        )
        self._max_lanes = min(max_lanes, _MAX_STEP_LOGITS // network.alphabet_size)

    def encode(self, symbols: np.ndarray, options: Options) -> bytes:
        """Return the payload of flat `symbols` under `options`."""
        encoder, groups = (
            ENCODERS[options.coder](),
            self.split_into_groups(symbols, options.alignment),
        )
        self.code_groups(encoder, groups, options)
        # An empty stack absorbs zeros, which would fail `_BoundedDecoder`.
        if options.coder == "ans":
            encoder.code(np.array([[TOTAL_FREQUENCY - 2, 2]]), np.ones(1, np.int32))
        return pack_varint(len(groups)) + pack_varint(groups[0].lane_count) + encoder.finish()

    def decode(self, payload: bytes, size: int, options: Options) -> np.ndarray:
        """Return the `size` symbols of `payload`, or raise `DamagedFileError`."""
        groups, decoder = self._open_payload(payload, size, options)
        self.code_groups(decoder, groups, options)
        return np.concatenate([group.join_lanes(group.symbols) for group in groups])

    def verify_sample(
        self, payload: bytes, symbols: np.ndarray, options: Options, symbol_count: int
    ) -> bool:
        """Decode the first steps of a payload of flat `symbols`. See `Engine.verify_sample`."""
        groups, decoder = self._open_payload(payload, len(symbols), options)
        for lanes, expected in zip(
            groups, self.split_into_groups(symbols, options.alignment), strict=True
        ):
            step_count = -(-symbol_count // lanes.lane_count)
            if step_count < lanes.lengths[-1]:
                lanes = Lanes(step_count * lanes.lane_count, lanes.lane_count, lanes.alphabet_size)
            self.code_groups(decoder, [lanes], options)
            if not np.array_equal(lanes.symbols, expected.symbols[: len(lanes.symbols)]):
                return False
            symbol_count -= lanes.symbol_count
            if symbol_count <= 0:
                break
        return True

    def split_into_groups(self, symbols: np.ndarray, alignment: int = 1) -> list[Lanes]:
        """Split `symbols` into the fewest lanes that fit the context, aligned to `alignment`."""
        group_count = self._get_min_group_count(len(symbols), alignment)
        sizes = partition_length(len(symbols), group_count, alignment)
        lane_count, alphabet_size = (
            self._get_min_lane_count(sizes[0], alignment),
            self.network.alphabet_size,
        )
        return [
            Lanes.from_block(
                part, min(len(part) // alignment, lane_count), alphabet_size, alignment
            )
            for part in np.split(symbols, list(itertools.accumulate(sizes[:-1])))
        ]

    def is_aligned(self, size: int, alignment: int) -> bool:
        """Return whether the default lanes of `size` symbols are multiples of `alignment`."""
        # Groups and lanes differ by one symbol unless they are equal, so all must be equal.
        group_count = self._get_min_group_count(size, 1)
        lane_count = self._get_min_lane_count(math.ceil(size / group_count), 1)
        return size % (group_count * lane_count * alignment) == 0

    def code_groups(self, coder: Coder, groups: list[Lanes], options: Options) -> None:
        """Code `groups` in place with `coder`: an encoder reads them, and a decoder fills them."""
        step_counts = [len(lanes.symbols) for lanes in groups]
        starts = itertools.accumulate(step_counts, initial=0)
        for lanes, start in zip(groups, starts, strict=False):
            if self._encode_by_lane(
                coder, lanes, options, partial(_report_progress, start, sum(step_counts))
            ):
                continue
            with (
                use_kernel_threads(options.threads),
                self.network.start_sequences(lanes.lane_count, options) as step,
            ):
                lanes.code_symbols(
                    _NetworkPredictor(self.network, step, lanes.lane_count),
                    coder,
                    as_single_symbol=options.coder in SYMBOL_CODES,
                    observer=partial(_report_progress, start, sum(step_counts)),
                )

    def _encode_by_lane(
        self, coder: Coder, lanes: Lanes, options: Options, report: Callable[[int], None]
    ) -> bool:
        """Code a group without stepping, and return True, if the coder and network allow it."""
        compute_lane_logits = self.network.compute_lane_logits
        if not (compute_lane_logits and isinstance(coder, IntervalEncoder)):
            return False

        def compute_logits(lane: int) -> np.ndarray | None:
            logits = compute_lane_logits(lanes.symbols[:, lane], options.threads)
            if logits is not None:
                report((lane + 1) * len(lanes.symbols) // lanes.lane_count - 1)
            return logits

        with use_kernel_threads(options.threads):
            return encode_by_lane(
                coder, lanes, compute_logits, partial(_fill_weights, self.network)
            )

    def _open_payload(
        self, payload: bytes, size: int, options: Options
    ) -> tuple[list[Lanes], Coder]:
        """Return the empty groups that a payload declares, and a decoder of its stream."""
        alignment, alphabet_size = options.alignment, self.network.alphabet_size
        # An aligned lane is longer than half of the context, so there are at most twice as many.
        max_groups = MAX_STEP_RATIO * min(2, alignment) * self._get_min_group_count(size, 1)
        max_groups = min(size // alignment, max_groups)
        group_count, payload = read_count(payload, "groups of lanes", 1, max_groups)
        sizes = partition_length(size, group_count, alignment)
        min_lanes = self._get_min_lane_count(sizes[0], alignment)
        max_lanes = min(sizes[0] // alignment, self._max_lanes)
        lane_count, payload = read_count(payload, "lanes in a group", min_lanes, max_lanes)
        groups = [
            Lanes(group_size, min(group_size // alignment, lane_count), alphabet_size, alignment)
            for group_size in sizes
        ]
        decoder: Coder = DECODERS[options.coder](payload)
        if options.coder not in SYMBOL_CODES:  # Prefix decoders detect the end themselves.
            decoder = _BoundedDecoder(decoder, 16 * len(payload) + 128)
        return groups, decoder

    def _get_min_group_count(self, size: int, alignment: int) -> int:
        return math.ceil(self._get_min_lane_count(size, alignment) / self._max_lanes)

    def _get_min_lane_count(self, size: int, alignment: int) -> int:
        return math.ceil(size / (self._context - self._context % alignment))


def _report_progress(
    start: int, step_count: int, step: int, _weights: np.ndarray | None = None
) -> None:
    PROGRESS_CALLBACK.get()((start + step + 1) / step_count)


class _NetworkPredictor:
    """A `Predictor` whose weights are the softmax of a network's logits."""

    def __init__(self, network: Network, step: Step, lane_count: int) -> None:
        self._network, self._step = network, step
        self._previous = np.full(lane_count, network.start_symbol, np.int64)

    def predict_weights(self, weights: np.ndarray) -> None:
        _fill_weights(self._network, self._step(self._previous), weights)

    def advance(self, symbols: np.ndarray) -> None:
        self._previous[: len(symbols)] = symbols


def _fill_weights(network: Network, logits: np.ndarray, weights: np.ndarray) -> None:
    rows, totals = weights.reshape(len(weights), -1), np.empty(len(weights), np.float32)
    parallel_for(
        _compute_softmax_weights, len(rows), rows.size, logits, network.alphabet_size, rows, totals
    )
    if not np.minimum.reduce(totals) >= 1:
        raise ModelError(f"{network.name}: its logits hold NaN or infinity")


@kernel
def _compute_softmax_weights(
    logits: np.ndarray,
    alphabet_size: int,
    weights: np.ndarray,
    totals: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Write exp(logits − max) for lanes [start, stop). A finite row's total is at least 1."""
    for lane in range(start, stop):
        source, row = logits[lane], weights[lane, :alphabet_size]
        for symbol in range(alphabet_size):
            row[symbol] = source[symbol]
        exponentiate_row(row)
        totals[lane] = sum_row(row)
        for symbol in range(alphabet_size):
            row[symbol] = _MIN_WEIGHT if row[symbol] < _MIN_WEIGHT else row[symbol]


class _BoundedDecoder:
    """A decoder that fails after `limit_bits`, which bounds the time for a malformed length."""

    def __init__(self, decoder: Coder, limit_bits: int) -> None:
        self._decoder, self._bit_counter, self._limit_bits = decoder, BitCounter(), limit_bits

    def code(self, frequencies: np.ndarray, symbols: np.ndarray) -> None:
        self._decoder.code(frequencies, symbols)
        self._bit_counter.code(frequencies, symbols)
        if self._bit_counter.bits > self._limit_bits:
            raise DamagedFileError("the coded data ends too early")
