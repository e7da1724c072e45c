"""The distributions of `models.distributions` as codecs on a stack.

Values are int32 arrays. Each codec takes its parameters flattened to rows, and pops flat arrays.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from bitfold.coding.coders.stack import Stack, StackCodec, WeightCodec
from bitfold.coding.engines.latent.kernels import (
    MixtureParameters,
    compute_digit_weights,
    compute_softmax_weights,
)
from bitfold.coding.kernels.elementary import apply_to_array, log
from bitfold.errors import ModelError
from bitfold.models.distributions import Bernoulli, Categorical, LogisticMixture, Normal

RADIX = 16
LATENT_RANGE = 16  # A grid reaches at least this far to either side of zero.


@dataclass(frozen=True)
class LatentGrid:
    """The values that a latent is rounded to: symbol k stands for (k − size / 2) × step."""

    step: float

    @property
    def size(self) -> int:
        """The symbol count, a multiple of the first digit's span so that any pop is valid."""
        min_size = max(RADIX, int(2 * LATENT_RANGE / self.step))
        span = _list_digit_spans(min_size)[0]
        return -(-min_size // span) * span

    def to_values(self, symbols: np.ndarray) -> np.ndarray:
        """Return the float32 latents of `symbols`, exactly: a step has two significant bits."""
        return (symbols - self.size // 2).astype(np.float32) * np.float32(self.step)

    def to_positions(self, values: np.ndarray) -> np.ndarray:
        """Return the latent `values` in units of symbols."""
        return values.clip(-1e9, 1e9) / np.float32(self.step) + np.float32(self.size // 2)


class SoftmaxCodec(WeightCodec):
    """Symbols under `logits` (n, K). If `bin_count` < K, the last bin has the remaining mass."""

    def __init__(self, logits: np.ndarray, bin_count: int | None = None) -> None:
        self.masses, weights = compute_softmax_weights(logits, bin_count or logits.shape[1])
        super().__init__(weights)


@dataclass(frozen=True)
class DigitCodec:
    """Symbols under a mixture, as digits in base 16.

    A table of 256 levels would cost eight times as much to fill and to search as two of 16.
    """

    mixture: MixtureParameters

    def push(self, stack: Stack, value: np.ndarray) -> None:
        symbols = value.ravel()
        for span in reversed(_list_digit_spans(self.mixture.last + 1)):
            runs, digits = np.divmod(symbols // span, RADIX)
            self._build_digit_codec(runs * (span * RADIX), span).push(stack, digits)

    def pop(self, stack: Stack) -> np.ndarray:
        symbols = np.zeros(self.mixture.means.shape[1], np.int32)
        for span in _list_digit_spans(self.mixture.last + 1):
            symbols += span * self._build_digit_codec(symbols, span).pop(stack)
        return symbols

    def _build_digit_codec(self, lower_bounds: np.ndarray, span: int) -> WeightCodec:
        bin_count = min(RADIX, self.mixture.last // span + 1)
        return WeightCodec(compute_digit_weights(self.mixture, lower_bounds, span, bin_count))


class LevelCodec:
    """A `LogisticMixture`: first each level's class (0, maximum or interior), then the interior."""

    def __init__(
        self, logits: np.ndarray, means: np.ndarray, log_scales: np.ndarray, max_level: int
    ) -> None:
        self._class_codec, self._max_level = SoftmaxCodec(logits, bin_count=3), max_level
        self._mixture = self._class_codec.masses[:, 2:], means, log_scales

    def push(self, stack: Stack, value: np.ndarray) -> None:
        levels = value.ravel()
        classes = (levels > 0).astype(np.int32) * 2 - (levels == self._max_level)
        if len(interior_indices := np.flatnonzero(classes == 2)):
            self._build_interior_codec(interior_indices).push(stack, levels[interior_indices])
        self._class_codec.push(stack, classes)

    def pop(self, stack: Stack) -> np.ndarray:
        classes = self._class_codec.pop(stack)
        levels = classes * self._max_level
        if len(interior_indices := np.flatnonzero(classes == 2)):
            levels[interior_indices] = (
                self._build_interior_codec(interior_indices).pop(stack).clip(1, self._max_level - 1)
            )
        return levels

    def _build_interior_codec(self, rows: np.ndarray) -> DigitCodec:
        masses, means, log_scales = (part.T.take(rows, axis=1) for part in self._mixture)
        return DigitCodec(
            MixtureParameters(masses, means, log_scales, False, 1, self._max_level - 1)
        )


def build_normal_codec(normal: Any, shape: tuple[int, ...], grid: LatentGrid) -> DigitCodec:
    """Return the codec of latents of `shape` on `grid` under `normal`, or raise `ModelError`."""
    means, log_scales = flatten_normal(normal, shape)
    shifted = log_scales - _compute_exact_log(grid.step)
    masses = np.ones_like(means)
    return DigitCodec(
        MixtureParameters(masses, grid.to_positions(means), shifted, True, 0, grid.size - 1)
    )


def flatten_normal(normal: Any, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return the means and log-scales, each (1, n), of `normal` broadcast to `shape`.

    Raises:
        ModelError: It is not a `Normal`, does not broadcast, or holds NaN.
    """
    if not isinstance(normal, Normal):
        raise ModelError(f"a latent needs bitfold's Normal, not {_get_type_name(normal)}")
    try:
        parts = normal.mean.expand(shape), normal.log_scale.expand(shape)
    except RuntimeError as error:
        actual_shapes = tuple(normal.mean.shape), tuple(normal.log_scale.shape)
        raise ModelError(
            f"expected a Normal of shape {shape}, and found {actual_shapes}"
        ) from error
    means, log_scales = (_to_array(part, shape).reshape(1, -1) for part in parts)
    return means, log_scales


def build_symbol_codec(distribution: Any, shape: tuple[int, ...], alphabet_size: int) -> StackCodec:
    """Return the codec of symbols of `shape` under `distribution`.

    Raises:
        ModelError: Its type, shape or `alphabet_size` does not fit, or it holds NaN.
    """
    match distribution:
        case Bernoulli(logits) if alphabet_size == 2:
            ones = _to_array(logits, shape).ravel().clip(-100, 100)
            return SoftmaxCodec(np.stack([np.zeros_like(ones), ones], axis=1))
        case Categorical(logits):
            return SoftmaxCodec(_to_rows(logits, shape, alphabet_size))
        case LogisticMixture(logits, means, log_scales, size) if size == alphabet_size > 2:
            component_count = max(1, means.shape[-1])
            return LevelCodec(
                _to_rows(logits, shape, 2 + component_count),
                _to_rows(means, shape, component_count),
                _to_rows(log_scales, shape, component_count),
                size - 1,
            )
    raise ModelError(
        f"the likelihood should be bitfold's Bernoulli, Categorical or LogisticMixture, over "
        f"{alphabet_size} symbols, and is {_get_type_name(distribution)}"
    )


def _list_digit_spans(size: int) -> list[int]:
    """Return the place value of each digit of a symbol below `size`, most significant first."""
    return [RADIX**exponent for exponent in reversed(range(-(-(size - 1).bit_length() // 4)))]


def _compute_exact_log(value: float) -> np.float32:
    return apply_to_array(log, np.array([value], np.float32))[0]


def _get_type_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__name__}"


def _to_rows(tensor: Tensor, shape: tuple[int, ...], column_count: int) -> np.ndarray:
    return _to_array(tensor, (*shape, column_count)).reshape(-1, column_count)


def _to_array(tensor: Tensor, shape: tuple[int, ...]) -> np.ndarray:
    if tensor.shape != shape:
        raise ModelError(f"expected parameters of shape {shape}, and found {tuple(tensor.shape)}")
    array = tensor.float().numpy(force=True)
    if np.isnan(array.min()):
        raise ModelError("its output holds NaN")
    return array
