"""The plug-in rate–distortion curve: R(D) of the values' histogram, under squared error."""

from dataclasses import dataclass

import numpy as np

from bitfold.evaluation.analysis.sample import BIN_COUNT, CHUNK_SIZE, split_into_chunks
from bitfold.file_io.datasets.corpus import Symbols
from bitfold.theory.rates import rate_distortion

VARIANCE_FRACTIONS = 0.5 ** np.arange(1, 13)
TOLERANCE_BITS = 1e-3
MAX_BINNING_FRACTION = 0.1  # The maximum ratio of binning error to distortion for a point.
SAMPLES_PER_CODEWORD = 100


@dataclass(frozen=True)
class RatePoint:
    """The minimum rate at the mean squared error `distortion`, assuming independent values.

    `reliable` is False if the sample has fewer than `SAMPLES_PER_CODEWORD` values per codeword.
    """

    distortion: float
    bits_per_symbol: float
    reliable: bool


def compute_rate_distortion_curve(numbers: Symbols) -> list[RatePoint]:
    """Return R(D) of the 1-D `numbers` at distortions of 1/2, 1/4, … of their variance.

    Points that the binning error would dominate are omitted. Constant data has no points.
    """
    probabilities, centers, binning_error = _compute_histogram(numbers)
    variance = float(probabilities @ (centers - probabilities @ centers) ** 2)
    # Extra reproduction points between bin centers are needed to reach R(D) for sparse histograms.
    reproductions = np.linspace(
        centers[:-1], centers[1:], BIN_COUNT // len(centers), endpoint=False
    )
    squared_errors = np.subtract.outer(centers, np.append(reproductions, centers[-1])) ** 2
    points = []
    for distortion in (variance * VARIANCE_FRACTIONS).tolist():
        if distortion * MAX_BINNING_FRACTION > binning_error:
            bits = rate_distortion(
                probabilities, squared_errors, distortion, tolerance=TOLERANCE_BITS
            ).bits
            points.append(
                RatePoint(distortion, bits, len(numbers) >= SAMPLES_PER_CODEWORD * 2**bits)
            )
    return points


def _compute_histogram(numbers: Symbols) -> tuple[np.ndarray, np.ndarray, float]:
    """Return each bin's probability and mean, and the mean squared error of the binning."""
    strided = numbers[:: len(numbers) // CHUNK_SIZE * 2 + 1].astype(np.float64)
    origin = np.median(strided)
    edges = np.unique(strided - origin)
    if len(edges) > BIN_COUNT:  # Quantiles resolve the dense region; equal steps the tails.
        steps = np.linspace(0, 1, BIN_COUNT // 2, endpoint=False)
        quantiles = np.quantile(strided - origin, steps)
        edges = np.union1d(quantiles, edges[0] + steps * np.ptp(edges))
    moments = np.zeros((3, len(edges)))
    for chunk in split_into_chunks(numbers):
        values = np.sort(chunk.astype(np.float64) - origin)
        starts = np.append(0, values.searchsorted(edges[1:]))
        sizes = np.diff(starts, append=len(values))
        offsets, nonempty = values - edges.repeat(sizes), sizes > 0
        moments[0] += sizes
        moments[1:, nonempty] += np.add.reduceat([offsets, offsets**2], starts[nonempty], axis=1)
    nonempty = moments[0] > 0
    counts, sums, squares = moments[:, nonempty]
    error = max(0.0, float((squares - sums**2 / counts).sum())) / len(numbers)
    return counts / len(numbers), edges[nonempty] + sums / counts, error
