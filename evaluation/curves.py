"""Rate–distortion curves of compressed files, and the Bjøntegaard delta rate (BD-rate)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.interpolate import PchipInterpolator

from bitfold.evaluation.ms_ssim import compute_ms_ssim
from bitfold.evaluation.round_trip import RoundTrip
from bitfold.file_io.image_metrics import compute_psnr

type Metric = Literal["psnr", "ms_ssim_db"]

EXACT_DB = 100.0  # The cap on quality in dB, which keeps the mean finite for exact images.


@dataclass(frozen=True)
class RateDistortionPoint:
    """The rate and quality of one codec at one setting.

    Attributes:
        setting: The codec name and its setting.
        compressed_bytes: The total size of all compressed images.
        bits_per_pixel: The mean rate over the images.
        psnr: The mean PSNR in dB, with each image capped at `EXACT_DB`.
        ms_ssim: The mean MS-SSIM over the images that are large enough, or NaN if none is.
    """

    setting: str
    compressed_bytes: int
    bits_per_pixel: float
    psnr: float
    ms_ssim: float

    @property
    def ms_ssim_db(self) -> float:
        """MS-SSIM in dB, −10 log₁₀(1 − MS-SSIM), capped at `EXACT_DB`."""
        return -10 * math.log10(max(1 - self.ms_ssim, 10 ** (-EXACT_DB / 10)))

    @classmethod
    def from_round_trip(
        cls, setting: str, images: Sequence[np.ndarray], roundtrip: RoundTrip
    ) -> "RateDistortionPoint":
        """Measure `roundtrip` against `images`, uint8 (H, W) or (H, W, C); label it `setting`."""
        pairs = list(zip(images, roundtrip.decoded, strict=True))
        rates = [
            compute_bits_per_pixel(*entry) for entry in zip(roundtrip.blobs, images, strict=True)
        ]
        scores = [score for pair in pairs if not math.isnan(score := compute_ms_ssim(*pair))]
        return cls(
            setting,
            roundtrip.result.compressed_bytes,
            float(np.mean(rates)),
            float(np.mean([min(compute_psnr(*pair), EXACT_DB) for pair in pairs])),
            float(np.mean(scores)) if scores else math.nan,
        )


def compute_bits_per_pixel(blob: bytes, image: np.ndarray) -> float:
    """Return the size of `blob` in bits per pixel of `image`, of shape (H, W) or (H, W, C)."""
    return 8 * len(blob) / math.prod(image.shape[:2])


def compute_bd_rate(
    curve: Sequence[RateDistortionPoint],
    anchor: Sequence[RateDistortionPoint],
    metric: Metric = "psnr",
    rates: tuple[float, float] = (0, math.inf),
) -> float | None:
    """Return the percentage by which `curve` exceeds `anchor` in size at equal quality.

    The log rate of each curve is interpolated as a monotone cubic function of quality, and the
    difference is averaged over the quality range that both curves cover.

    Args:
        curve: The points of the codec under test.
        anchor: The points of the reference codec.
        metric: The point attribute that measures quality.
        rates: Restricts the quality range to where the rate of `curve` is in this interval, in
            bits per pixel.

    Returns:
        The BD-rate in percent, negative if `curve` is smaller. None if the quality range is empty
        or either curve has fewer than two Pareto-optimal points.
    """
    frontier, anchor_frontier = (
        _compute_pareto_frontier(curve, metric),
        _compute_pareto_frontier(anchor, metric),
    )
    if min(len(frontier), len(anchor_frontier)) < 2:
        return None
    limits = np.log(np.clip(rates, 1e-9, 1e9)).clip(frontier[0, 1], frontier[-1, 1])
    low, high = PchipInterpolator(frontier[:, 1], frontier[:, 0])(limits)
    low, high = max(low, anchor_frontier[0, 0]), min(high, anchor_frontier[-1, 0])
    if low >= high:
        return None
    areas = [
        PchipInterpolator(*points.T).integrate(low, high) for points in (frontier, anchor_frontier)
    ]
    return 100 * math.expm1((areas[0] - areas[1]) / (high - low))


def _compute_pareto_frontier(curve: Sequence[RateDistortionPoint], metric: Metric) -> np.ndarray:
    """Return the non-dominated points as (N, 2) rows of quality and log rate, both increasing."""
    rows: list[tuple[float, float]] = []
    for point in sorted(curve, key=lambda point: (point.bits_per_pixel, -getattr(point, metric))):
        quality = getattr(point, metric)
        if quality > (rows[-1][0] if rows else -math.inf):
            rows.append((quality, math.log(point.bits_per_pixel)))
    return np.array(rows)
