"""Figures for image reports: rate–distortion curves, crop grids and bit cost heatmaps."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import ScalarFormatter

from bitfold.evaluation.curves import Metric, RateDistortionPoint, compute_bits_per_pixel
from bitfold.evaluation.measure import CODEC_NAME
from bitfold.evaluation.plots import PALETTE, create_plot, to_bytes
from bitfold.file_io.image_metrics import compute_psnr, get_color_channels

CROP_SIDE = 128
_ZOOM, _COLUMN_COUNT, _GAP_PIXELS, _CAPTION_PIXELS = 2, 3, 12, 46  # Lengths are in output pixels.
_DPI = 100
_HEATMAP_SIDE = 768
_METRICS = {"psnr": "PSNR, dB", "ms_ssim_db": "−10 log₁₀(1 − MS-SSIM), dB"}


@dataclass(frozen=True)
class Crop:
    """A region of one decoded image: uint8 `pixels` of shape (H, W) or (H, W, C), and a caption."""

    caption: str
    pixels: np.ndarray
    bits_per_pixel: float = 0.0  # The rate of the full image.


class Cropper:
    """Selects the tile of `image` with the highest vertical total variation.

    `image` is uint8, (H, W) or (H, W, C). Tiles are at most `CROP_SIDE` pixels on each side.
    """

    def __init__(self, image: np.ndarray) -> None:
        self.image = image
        height, width = image.shape[:2]
        windows = (
            (slice(top, top + CROP_SIDE), slice(left, left + CROP_SIDE))
            for top in range(0, max(height - CROP_SIDE, 0) + 1, CROP_SIDE)
            for left in range(0, max(width - CROP_SIDE, 0) + 1, CROP_SIDE)
        )
        self.window = max(
            windows, key=lambda window: _compute_total_variation(get_color_channels(image)[window])
        )
        self.original = Crop("original", image[self.window])

    def extract_crop(self, name: str, blob: bytes, decoded: np.ndarray) -> Crop:
        """Crop `decoded`, captioned with the codec `name`, the rate of `blob` and the PSNR."""
        rate, psnr = compute_bits_per_pixel(blob, self.image), compute_psnr(self.image, decoded)
        caption = f"{name}\n{rate:.3f} bits/pixel, {psnr:.2f} dB"
        return Crop(caption, decoded[self.window].copy(), rate)


def plot_curves(curves: Mapping[str, Sequence[RateDistortionPoint]], metric: Metric) -> bytes:
    """Return a PNG of `metric` against bits per pixel for `curves`, keyed by codec name."""
    figure, axes = create_plot("bits per pixel", _METRICS[metric])
    for (name, curve), color in zip(curves.items(), itertools.cycle(PALETTE)):
        points = sorted((point.bits_per_pixel, getattr(point, metric)) for point in curve)
        width = 2.2 if name == CODEC_NAME else 1.2
        axes.plot(*zip(*points, strict=True), "o-", color=color, lw=width, ms=4, label=name)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(ScalarFormatter())
    axes.legend(frameon=False)
    return to_bytes(figure)


def plot_crop_grid(crops: Sequence[Crop]) -> bytes:
    """Return a PNG grid of `crops`, scaled by an integer factor to preserve coding artifacts."""
    side, column_count = CROP_SIDE * _ZOOM, min(len(crops), _COLUMN_COUNT)
    width, height = (
        column_count * (side + _GAP_PIXELS),
        -(-len(crops) // column_count) * (side + _CAPTION_PIXELS),
    )
    figure = Figure(figsize=(width / _DPI, height / _DPI), dpi=_DPI)
    for index, crop in enumerate(crops):
        row, column = divmod(index, column_count)
        left, bottom = column * (side + _GAP_PIXELS), height - (row + 1) * (side + _CAPTION_PIXELS)
        axes = figure.add_axes((left / width, bottom / height, side / width, side / height))
        axes.imshow(_to_rgb(crop.pixels), interpolation="nearest")
        axes.set_title(crop.caption, fontsize=9, pad=4)
        axes.set_axis_off()
    return to_bytes(figure)


def plot_bit_heatmap(image: np.ndarray, symbol_bits: np.ndarray) -> bytes:
    """Return a PNG of `image` next to a heatmap of its cost in bits per pixel.

    Args:
        image: A uint8 array of shape (H, W) or (H, W, C).
        symbol_bits: The cost in bits of each sub-pixel in the first R rows, (R, W) or (R, W, C).
    """
    bits = np.atleast_3d(symbol_bits).sum(2)
    factor = -(-max(bits.shape) // _HEATMAP_SIDE)
    for axis, length in enumerate(bits.shape):
        starts = np.arange(0, length, factor)
        counts = np.expand_dims(np.diff(starts, append=length), 1 - axis)
        bits = np.add.reduceat(bits, starts, axis) / counts
    aspect = np.clip(bits.shape[0] / bits.shape[1], 0.3, 1.3)
    figure = Figure(figsize=(9.6, 4.3 * aspect + 0.2), dpi=_DPI, layout="constrained")
    left, right = figure.subplots(1, 2)
    left.imshow(_to_rgb(image[: len(symbol_bits) : factor, ::factor]))
    heatmap = right.imshow(bits, cmap="inferno", vmin=0, vmax=np.quantile(bits, 0.995))
    figure.colorbar(heatmap, label="bits per pixel", shrink=0.85)
    left.set_axis_off()
    right.set_axis_off()
    return to_bytes(figure)


def _compute_total_variation(colors: np.ndarray) -> int:
    return int(np.abs(np.diff(colors.astype(np.int16), axis=0)).sum())


def _to_rgb(image: np.ndarray) -> np.ndarray:
    return np.broadcast_to(get_color_channels(image), (*image.shape[:2], 3))
