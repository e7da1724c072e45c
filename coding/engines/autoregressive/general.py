"""Runs any `AutoregressiveModel` as a `Network`, on the general exact path."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bitfold.coding import exact
from bitfold.coding.coders.stream_codes import BitCounter
from bitfold.coding.engine import Options, RateEstimate
from bitfold.coding.engines.autoregressive.lane_coder import LaneCoder, Step
from bitfold.coding.exact.model_errors import wrap_model_errors
from bitfold.coding.exact.tensors import as_rows, use_single_torch_thread
from bitfold.errors import InputError
from bitfold.models.autoregressive import AutoregressiveModel
from bitfold.models.base import get_model_device

_MAX_BATCH_LOGITS, _MAX_BATCH_SYMBOLS = 1 << 24, 1 << 13  # Of one float pass.
_PROBE_LANE_COUNT, _PROBE_STEP_COUNT = 3, 16


class ModuleNetwork:
    """A `Network` that steps `model` on `device`. `name` identifies it in error messages."""

    compute_lane_logits: Any = None

    def __init__(self, model: AutoregressiveModel, device: str, name: str) -> None:
        self._model, self._device, self.name = model, device, name
        self.domain, self.alphabet_size = model.domain, model.alphabet_size
        self.start_symbol = model.start_symbol
        self.context, self.max_lanes = model.context, model.max_lanes

    @contextmanager
    def start_sequences(self, lane_count: int, options: Options) -> Iterator[Step]:
        side_information, state = (
            expand_side_information(self._model, options, lane_count, self._device),
            None,
        )

        def run_step(previous: np.ndarray) -> np.ndarray:
            nonlocal state
            symbols = torch.tensor(previous, device=self._device)
            with wrap_model_errors(self.name), exact.exact_mode(options.threads):
                logits, state = self._model.run_step(symbols, state, side_information)
            return as_rows(logits)

        with use_single_torch_thread():
            yield run_step


def estimate_module_rate(
    lane_coder: LaneCoder, model: AutoregressiveModel, symbols: np.ndarray, options: Options
) -> RateEstimate:
    """Estimate the bits of flat `symbols` in the lanes of `lane_coder`, under the float `model`.

    The result also has their size under the frozen model, as coded with `options`.
    """
    bit_counter, groups, group_bits = (
        BitCounter(),
        lane_coder.split_into_groups(symbols, options.alignment),
        [],
    )
    lane_coder.code_groups(bit_counter, groups, options)
    device, batch_symbol_count = (
        get_model_device(model),
        min(_MAX_BATCH_LOGITS // model.alphabet_size, _MAX_BATCH_SYMBOLS),
    )
    with wrap_model_errors(lane_coder.network.name), torch.inference_mode():
        for group in groups:
            sequences = torch.from_numpy(group.symbols.T.astype(np.int64, order="C")).to(device)
            batches = sequences.split(max(1, batch_symbol_count // len(group.symbols)))
            bits = [
                model.compute_symbol_bits(
                    x, expand_side_information(model, options, len(x), device)
                )
                for x in batches
            ]
            group_bits.append(group.join_lanes(as_rows(torch.cat(bits).T)))
    symbol_bits = np.concatenate(group_bits)
    return RateEstimate(float(symbol_bits.sum(dtype=np.float64)), bit_counter.bits, {}, symbol_bits)


def compute_probe_outputs(
    model: AutoregressiveModel, step_count: int = _PROBE_STEP_COUNT
) -> list[Tensor]:
    """Return the logits of `step_count` steps of `model` on fixed pseudorandom symbols."""
    device, step_count = get_model_device(model), min(step_count, model.context)
    indices = torch.arange(1, _PROBE_LANE_COUNT * step_count + 1).view(
        _PROBE_LANE_COUNT, step_count
    )
    symbols = (indices * indices * 2654435761 >> 13) % model.alphabet_size
    side_information = (
        model.example_given(_PROBE_LANE_COUNT).to(device) if model.conditional else None
    )
    return [compute_stepped_logits(model, symbols.to(device), side_information)]


def compute_stepped_logits(
    model: AutoregressiveModel, symbols: Tensor, side_information: Tensor | None
) -> Tensor:
    """Return the equivalent of `model.logits`, (batch, length, alphabet_size), by stepping."""
    return torch.stack(list(iterate_logits(model, symbols, side_information)), 1)


def iterate_logits(
    model: AutoregressiveModel, symbols: Tensor, side_information: Tensor | None
) -> Iterator[Tensor]:
    """Yield the logits (batch, alphabet_size) of each column of `symbols`, one step per item."""
    previous, state = torch.full_like(symbols[:, 0], model.start_symbol), None
    for column in symbols.T:
        logits, state = model.run_step(previous, state, side_information)
        yield logits.clone()
        previous = column.clone()


def expand_side_information(
    model: AutoregressiveModel, options: Options, lane_count: int, device: Any
) -> Tensor | None:
    """Repeat `options.given`, which describes the full message, for each lane."""
    if options.given is None:
        return None
    example = model.example_given(1)[0]
    if options.given.shape != example.shape or (
        options.given.dtype.kind == "f" and not example.is_floating_point()
    ):
        raise InputError(
            f"expected given to be {example.dtype} of shape {tuple(example.shape)}, and found "
            f"{options.given.dtype} of shape {options.given.shape}"
        )
    side_information = torch.tensor(options.given.tolist(), dtype=example.dtype, device=device)
    return side_information.expand(lane_count, *example.shape).clone()
