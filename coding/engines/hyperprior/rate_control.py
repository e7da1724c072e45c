"""Rate control: maps a quality or a target PSNR to a level, which sets the quantizer's step."""

import math
from collections.abc import Callable

import numpy as np

from bitfold.errors import ConfigError
from bitfold.models.hyperprior.lapped_transform import build_dct_matrix

LEVELS_PER_OCTAVE = 256  # Levels per doubling of the step.
MAX_LEVEL = 12 * LEVELS_PER_OCTAVE  # A step of 512. Level 0 is a step of 1/8, which is lossless.

PSNR_TOLERANCE_DB = 0.1  # A search may exceed its target by this: about 1.5% of the size.

_DCT_SIZE, _SAMPLED_BLOCK_COUNT = 8, 4096
_COSINE_UNIT, _BINS_PER_GREY_LEVEL = 256, 8
# A coefficient c costs about _ERROR_GAIN × min(|c|, _DEAD_ZONE × step)². Fitted to training images.
_ERROR_GAIN, _DEAD_ZONE = 1.58, 0.217
_MIN_DB_PER_LEVEL = 1e-4  # Keeps the estimate for a flat image strictly decreasing.


def get_step_size(level: int) -> float:
    """Return the step of `level` in grey levels. It is linear within an octave, and so exact."""
    return math.ldexp(
        LEVELS_PER_OCTAVE + level % LEVELS_PER_OCTAVE, level // LEVELS_PER_OCTAVE - 11
    )


def convert_quality_to_level(quality: float) -> int:
    """Return the level of `quality`: a step of 256 at 0, which halves every 20 points up to 100.

    Raises:
        ConfigError: `quality` is outside [0, 100].
    """
    if not 0 <= quality <= 100:
        raise ConfigError(f"quality must be from 0 to 100, not {quality}")
    return round((11 - quality / 20) * LEVELS_PER_OCTAVE)


def estimate_psnr_curve(color_planes: np.ndarray) -> np.ndarray:
    """Estimate the PSNR of `color_planes` (H, W, 1 or 3) at every level, from a block DCT."""
    magnitudes = np.abs(_sample_dct_coefficients(color_planes)) * _BINS_PER_GREY_LEVEL
    counts = np.bincount(np.rint(magnitudes).astype(np.intp).ravel())
    levels = np.arange(MAX_LEVEL + 1)
    dead_zones = np.array([get_step_size(level) for level in range(MAX_LEVEL + 1)]) * _DEAD_ZONE
    last = np.minimum(dead_zones * _BINS_PER_GREY_LEVEL, len(counts) - 1).astype(np.intp)
    dead_zone_energy = (
        np.cumsum(counts * np.arange(len(counts)) ** 2)[last] / _BINS_PER_GREY_LEVEL**2
    )
    quantization_energy = (magnitudes.size - np.cumsum(counts)[last]) * dead_zones**2
    errors = _ERROR_GAIN * (dead_zone_energy + quantization_energy + 1) / magnitudes.size
    psnrs: np.ndarray = 10 * np.log10(255**2 / errors) - _MIN_DB_PER_LEVEL * levels
    return psnrs


def _sample_dct_coefficients(color_planes: np.ndarray) -> np.ndarray:
    """Return the DCT of sampled blocks, across channels too. An integer basis keeps it exact."""
    starts = (np.arange(0, side, _DCT_SIZE) for side in color_planes.shape[:2])
    corners = np.stack(np.meshgrid(*starts, indexing="ij")).reshape(2, -1)
    sampled_indices = np.linspace(
        0, corners.shape[1] - 1, min(corners.shape[1], _SAMPLED_BLOCK_COUNT), dtype=int
    )
    rows, columns = (
        np.minimum(first[:, None] + np.arange(_DCT_SIZE), side - 1)
        for first, side in zip(corners[:, sampled_indices], color_planes.shape, strict=False)
    )
    blocks = color_planes[rows[:, :, None], columns[:, None, :]] - 128.0
    blocks = np.broadcast_to(blocks, (*blocks.shape[:3], 3))
    for size in (_DCT_SIZE, _DCT_SIZE, 3):  # Each product moves its axis to the end.
        basis = np.rint(build_dct_matrix(size).numpy() * _COSINE_UNIT)
        blocks = np.tensordot(blocks, basis, (1, 1))
    return blocks / _COSINE_UNIT**3


def search_level[T](
    try_level: Callable[[int], tuple[T, float]], psnr: float, psnr_curve: np.ndarray
) -> T:
    """Find a level within `PSNR_TOLERANCE_DB` above `psnr`, or else the coarsest that reaches it.

    The actual PSNR is nearly linear in the estimate. The search takes secant steps, bracketed by
    the coarsest passing level and the finest failing one.

    Args:
        try_level: Encodes at a level, and returns the result and its PSNR.
        psnr: The target, in dB.
        psnr_curve: The result of `estimate_psnr_curve`.

    Returns:
        The result of `try_level` at the level found.

    Raises:
        ConfigError: `psnr` is not positive, or no level reaches it.
    """
    if psnr <= 0:
        raise ConfigError(f"psnr must be above 0 dB, not {psnr}")
    best, passing_level, failing_level = None, -1, MAX_LEVEL + 1
    target_psnr, slope = psnr + PSNR_TOLERANCE_DB / 2, 1.0
    next_level, previous, attempt_count = int((psnr_curve > target_psnr).sum()), None, 0
    while failing_level - passing_level > 1:
        level = min(max(next_level, passing_level + 1), failing_level - 1)
        result, actual_psnr = try_level(level)
        attempt_count += 1
        if actual_psnr < psnr:
            failing_level = level
        else:
            best, passing_level = result, level
            if actual_psnr < psnr + PSNR_TOLERANCE_DB:
                break
        expected = float(psnr_curve[level])
        if previous is not None and (actual_psnr - previous[0]) * (expected - previous[1]) > 0:
            slope = min(max((actual_psnr - previous[0]) / (expected - previous[1]), 0.25), 4.0)
        next_level = int((psnr_curve > expected + (target_psnr - actual_psnr) / slope).sum())
        previous = actual_psnr, expected
        if (
            attempt_count > 4 or not passing_level <= next_level <= failing_level
        ):  # A flat image's curve is a staircase.
            next_level = (passing_level + failing_level) // 2
    if best is None:
        raise ConfigError(f"this model cannot reach a PSNR of {psnr} dB: use a photo model")
    return best
