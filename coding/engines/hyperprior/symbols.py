"""Codes quantized latents with a stream coder, under tables of integer frequencies.

A stage's symbols are coded in three passes: every sign (zero, plus or minus), then the class of
each nonzero magnitude, then the low bits that select a magnitude within its class.
"""

import functools
import zlib
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bitfold.coding.coders.base import TOTAL_FREQUENCY, Coder, to_frequencies
from bitfold.coding.exact import exact_mode
from bitfold.models.hyperprior.quantizers import (
    LOG_SCALE_RANGE,
    LOGIT_LIMIT,
    Prediction,
    Quantized,
    choose_symbols,
)

ROWS_PER_NAT = 8  # Of either table.

# Where each class of magnitudes starts: one by one up to 7, and then four classes an octave.
CLASS_EDGES = np.array(
    [1, 2, 3, *(top << low for low in range(15) for top in (4, 5, 6, 7)), 1 << 17]
)
LOW_BIT_COUNTS = np.array([int(width).bit_length() - 1 for width in np.diff(CLASS_EDGES)])
MAX_MAGNITUDE = int(CLASS_EDGES[-1]) - 1


class FrequencyTables(NamedTuple):
    """Frequencies, a row for each rounded logit or log scale."""

    signs: np.ndarray
    classes: np.ndarray


@functools.cache
def build_frequency_tables() -> FrequencyTables:
    """Tabulate the distributions of `Prediction`, with exact operations."""

    def build_row_indices(low: float, high: float) -> Tensor:
        return torch.arange(round(low * ROWS_PER_NAT), round(high * ROWS_PER_NAT) + 1)[:, None]

    with exact_mode():
        logits = build_row_indices(-LOGIT_LIMIT, LOGIT_LIMIT) / ROWS_PER_NAT
        nonzero_half = 0.5 * logits.sigmoid()
        signs = torch.cat([(-logits).sigmoid(), nonzero_half, nonzero_half], 1)
        widths = (build_row_indices(*LOG_SCALE_RANGE) / -ROWS_PER_NAT).exp()
        survival = ((0.5 - torch.from_numpy(CLASS_EDGES).float()) * widths).clamp(min=-60).sigmoid()
        classes = (survival[:, :-1] - survival[:, 1:]).clamp(min=0)
    return FrequencyTables(to_frequencies(signs.numpy()), to_frequencies(classes.numpy()))


class CodingQuantizer:
    """Quantizes and codes each stage with `coder`. An encoder gets latents, and a decoder None."""

    def __init__(self, coder: Coder) -> None:
        self.coder, self.tables = coder, build_frequency_tables()
        self.checksum = 0  # CRC-32 of the indices and values of the nonzero symbols.
        self.stages: list[Tensor] = []  # The symbols of each stage.

    def __call__(self, latents: Tensor | None, prediction: Prediction) -> Quantized:
        symbols = np.zeros(prediction.mean.numel(), np.float32)
        if latents is not None:
            quantized = choose_symbols(latents, prediction)
            symbols = _to_array(quantized.nan_to_num(0).clamp(-MAX_MAGNITUDE, MAX_MAGNITUDE))
        self._code_symbols(symbols, _to_array(prediction.logit), _to_array(prediction.log_scale))
        coded = torch.from_numpy(symbols).view(prediction.mean.shape).to(prediction.mean.device)
        self.stages.append(coded)
        return Quantized.from_symbols(coded, prediction)

    def _code_symbols(
        self, symbols: np.ndarray, logits: np.ndarray, log_scales: np.ndarray
    ) -> None:
        """Like `Coder.code`: an encoder reads `symbols`, and a decoder fills in their zeros."""
        signs = (symbols != 0).view(np.uint8) + (symbols < 0).view(np.uint8)
        self.coder.code(_select_rows(self.tables.signs, logits, -LOGIT_LIMIT), signs)
        indices = np.flatnonzero(signs != 0)
        if not len(indices):
            return
        magnitudes = np.abs(symbols[indices]).astype(np.int64).clip(1)
        classes = np.searchsorted(CLASS_EDGES, magnitudes, "right") - 1
        remainders = magnitudes - CLASS_EDGES[classes]
        self.coder.code(
            _select_rows(self.tables.classes, log_scales[indices], LOG_SCALE_RANGE[0]), classes
        )
        magnitudes, low_bits = CLASS_EDGES[classes], LOW_BIT_COUNTS[classes]
        for bit in range(low_bits.max()):
            selected = np.flatnonzero(low_bits > bit)
            bits = remainders[selected] >> bit & 1
            self.coder.code(np.full((len(selected), 2), TOTAL_FREQUENCY // 2, np.int32), bits)
            magnitudes[selected] += bits << bit
        values = np.where(signs[indices] == 1, magnitudes, -magnitudes)
        symbols[indices] = values
        self.checksum = zlib.crc32(np.stack([indices, values]).astype("<i4").data, self.checksum)


def _to_array(tensor: Tensor) -> np.ndarray:
    """Return a flat copy. Copying into numpy's memory is the only way out of `exact_mode`."""
    array = np.empty(tensor.numel(), np.float32)
    torch.from_numpy(array).view(tensor.shape).copy_(tensor)
    return array


def _select_rows(table: np.ndarray, values: np.ndarray, minimum: float) -> np.ndarray:
    """Return the nearest row for each value. A NaN, from malformed weights, selects the first."""
    nearest = np.rint(np.fmax(values, np.float32(minimum)) * np.float32(ROWS_PER_NAT))
    return table.take(nearest.astype(np.intp) - round(minimum * ROWS_PER_NAT), axis=0)
