"""Codes a batch of lanes on a device. Only symbols and finished streams cross to the host."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bitfold.coding.coders import logit_intervals
from bitfold.coding.coders.base import TOTAL_FREQUENCY
from bitfold.coding.coders.lane_streams import LaneStreams
from bitfold.coding.coders.logit_kernels import count_digits
from bitfold.coding.coders.parallel_ans import LaneStacks
from bitfold.coding.device.acceleration import BoundStep, accelerate_checked
from bitfold.coding.device.modes import DeviceMode
from bitfold.coding.engine import Options
from bitfold.coding.engines.autoregressive.general import expand_side_information
from bitfold.coding.engines.parallel.batch import LaneBatch, create_logits_error
from bitfold.coding.engines.parallel.cpu_backend import ProgressCallback
from bitfold.coding.engines.parallel.model_step import ModelStep
from bitfold.coding.exact.model_errors import wrap_model_errors
from bitfold.models.autoregressive import AutoregressiveModel

_TIMED_STEP_COUNT = 3
_SPARE_STEP_COUNT = 4  # Preparing a step function runs it a few times in a row.


class Buffers(NamedTuple):
    """What the coder's step functions read and write."""

    step_index: Tensor  # int64 (1,)
    lane_lengths: Tensor  # int64 (lanes,)
    is_valid: Tensor  # bool (lanes,): whether every logit so far was valid.
    symbols: Tensor  # int32 (steps, lanes)
    intervals: Tensor  # int32 (steps, 2, digits, lanes): starts and widths.
    stacks: LaneStacks
    logits: Tensor
    previous: Tensor


def _weigh_logits(buffers: Buffers) -> tuple[Tensor, Tensor]:
    weights, is_valid = logit_intervals.compute_weights(buffers.logits)
    is_active = buffers.step_index < buffers.lane_lengths
    buffers.is_valid.logical_and_(is_valid | ~is_active)
    return weights, is_active


def record_intervals(buffers: Buffers) -> None:
    """Store the intervals of one step's symbols, and advance to the next step."""
    weights, is_active = _weigh_logits(buffers)
    symbols = buffers.symbols.index_select(0, buffers.step_index)[0].long()
    intervals = torch.stack(logit_intervals.find_intervals(weights, symbols, is_active)).int()
    buffers.previous.copy_(symbols)
    buffers.intervals.index_copy_(0, buffers.step_index, intervals[None])
    buffers.step_index.add_(1)


def push_intervals(buffers: Buffers) -> None:
    """Go back one step, and push its stored intervals."""
    buffers.step_index.sub_(1)
    starts, widths = buffers.intervals.index_select(0, buffers.step_index)[0]
    for digit in reversed(range(len(starts))):
        buffers.stacks.push(starts[digit], widths[digit])


def pop_symbols(buffers: Buffers) -> None:
    """Decode one step's symbols, and advance to the next step."""
    weights, is_active = _weigh_logits(buffers)
    symbols = logit_intervals.pop_symbols(weights, buffers.stacks, is_active)
    buffers.previous.copy_(symbols)
    buffers.symbols.index_copy_(0, buffers.step_index, symbols.int()[None])
    buffers.step_index.add_(1)


class DeviceBackend:
    """Steps up to `lane_count` lanes of up to `step_count` symbols, for one thread at a time.

    Every method may raise `torch.OutOfMemoryError`.
    """

    @torch.inference_mode()
    def __init__(
        self, model: AutoregressiveModel, name: str, lane_count: int, step_count: int
    ) -> None:
        self.lane_count, self.step_count = lane_count, step_count
        self.requested_mode = DeviceMode.EAGER
        self._model, self._name = model, name
        self.model_step = ModelStep(model, lane_count, step_count)
        previous, digit_count = self.model_step.previous, count_digits(model.alphabet_size)
        row_count = max(step_count, _SPARE_STEP_COUNT)
        self.buffers = Buffers(
            previous.new_zeros(1),
            torch.zeros_like(previous),
            torch.ones_like(previous, dtype=torch.bool),
            previous.new_zeros(row_count, lane_count, dtype=torch.int32),
            previous.new_zeros(row_count, 2, digit_count, lane_count, dtype=torch.int32),
            LaneStacks.allocate(lane_count, row_count * digit_count, previous.device),
            self.model_step.logits,
            previous,
        )
        self._coder_steps: dict[Callable[[Buffers], None], BoundStep] = {}

    def set_mode(self, mode: DeviceMode) -> None:
        """Prepare every step in the highest mode up to `mode` that gives the eager bits."""
        with self._enter_device():
            self.model_step.set_mode(mode)
        self.requested_mode = mode
        self._coder_steps.clear()
        vars(self).pop("step_seconds", None)

    def encode(self, batch: LaneBatch, options: Options, report: ProgressCallback) -> LaneStreams:
        """Return the streams of `batch`."""
        with self._enter_device():
            record, push = map(self._get_coder_step, (record_intervals, push_intervals))
            buffers = self._start_batch(batch, options)
            symbols = torch.tensor(batch.symbols, device=buffers.symbols.device)
            buffers.symbols[: batch.step_count, : batch.lane_count] = symbols.int().T
            self.run_steps(record, batch.step_count, report)
            for _ in range(batch.step_count):
                push()
            streams, is_valid = buffers.stacks.to_streams(), bool(buffers.is_valid.all())
        if not is_valid:
            raise create_logits_error(self._name)
        return streams.slice_lanes(0, batch.lane_count)

    def decode(
        self, streams: LaneStreams, batch: LaneBatch, options: Options, report: ProgressCallback
    ) -> np.ndarray:
        """Fill in the symbols of `batch`, and return the indices of the lanes that failed."""
        with self._enter_device():
            pop = self._get_coder_step(pop_symbols)
            buffers = self._start_batch(batch, options)
            buffers.stacks.load_streams(streams)
            self.run_steps(pop, batch.step_count, report)
            target = torch.from_numpy(batch.symbols)
            symbols = buffers.symbols[: batch.step_count, : batch.lane_count]
            target.copy_(symbols.T.contiguous().to(target.dtype))
            is_decoded = buffers.stacks.is_empty() & buffers.is_valid
            return np.flatnonzero(~is_decoded.numpy(force=True))

    def run_steps(self, code_symbols: BoundStep, step_count: int, report: ProgressCallback) -> None:
        """The loop over a batch, which never waits for the device."""
        for step_index in range(step_count):
            self.model_step.run(step_index)
            code_symbols()
            report((step_index + 1) / step_count)

    @cached_property
    def step_seconds(self) -> float:
        """The time of the model's step over all lanes, in the present mode."""
        durations = []
        with self._enter_device():
            for step_index in range(min(_TIMED_STEP_COUNT, self.step_count)):
                start_time = time.perf_counter()
                self.model_step.run(step_index)
                self.model_step.logits[0, 0].item()  # Waits for the device.
                durations.append(time.perf_counter() - start_time)
        return min(durations)

    @cached_property
    def dispatch_seconds(self) -> float:
        """See `ModelStep.measure_dispatch_seconds`."""
        with self._enter_device():
            return self.model_step.measure_dispatch_seconds()

    def _get_coder_step(self, function: Callable[[Buffers], None]) -> BoundStep:
        if self.requested_mode == DeviceMode.EAGER:
            return partial(function, self.buffers)
        if function not in self._coder_steps:
            self._fill_with_examples()
            if function is push_intervals:
                self.buffers.step_index.fill_(_SPARE_STEP_COUNT)
            step, _ = accelerate_checked(function, [self.buffers], self.requested_mode)
            self._coder_steps[function] = step
        return self._coder_steps[function]

    def _fill_with_examples(self) -> None:
        """Give the buffers varied valid values, on which a prepared step is checked."""
        buffers = self.buffers
        generator = torch.Generator(buffers.logits.device).manual_seed(0)
        buffers.step_index.zero_()
        buffers.lane_lengths.random_(0, 4 * _SPARE_STEP_COUNT, generator=generator)
        buffers.logits.normal_(0, 8, generator=generator)
        buffers.symbols.random_(0, self._model.alphabet_size, generator=generator)
        buffers.intervals.random_(1, TOTAL_FREQUENCY // 2, generator=generator)
        buffers.stacks.clear()
        for limb in (buffers.stacks.high, buffers.stacks.low):
            limb.random_(0, 1 << 32, generator=generator)

    def _start_batch(self, batch: LaneBatch, options: Options) -> Buffers:
        buffers, given = self.buffers, self.model_step.given
        values = expand_side_information(
            self._model, options, self.lane_count, buffers.logits.device
        )
        if given is not None and values is not None:
            given.copy_(values)
        buffers.step_index.zero_()
        buffers.is_valid.fill_(True)
        buffers.symbols.zero_()
        buffers.stacks.clear()
        buffers.lane_lengths.zero_()
        buffers.lane_lengths[: batch.lane_count] = batch.step_count
        buffers.lane_lengths[batch.lane_count - 1] = batch.last_length
        return buffers

    @contextmanager
    def _enter_device(self) -> Iterator[None]:
        device = self.buffers.logits.device
        selection = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
        with wrap_model_errors(self._name), torch.inference_mode(), selection:
            yield
