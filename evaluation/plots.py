"""Shared plotting functions. They use no pyplot state and require no display."""

import io
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bitfold.evaluation.report import ImageSection

MODEL_COLOR, BASELINE_COLOR = "#c2410c", "#475569"
PALETTE = (MODEL_COLOR, "#2563eb", "#059669", "#7c3aed", "#ca8a04", "#db2777", "#0891b2", "#65a30d")
_MARKERS = "osD^vP*X"


@dataclass(frozen=True)
class SpeedPoint:
    """One compressor in the plot of size against speed."""

    name: str
    coder: str | None  # None for a baseline.
    encode_symbols_per_second: float
    decode_symbols_per_second: float
    bits_per_symbol: float
    deviation_bits_per_symbol: float | None = None


def style_axes(axes: Axes, x_label: str, y_label: str) -> None:
    """Label `axes` with `x_label` and `y_label`, add a grid, and hide the top and right spines."""
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def create_plot(x_label: str, y_label: str) -> tuple[Figure, Axes]:
    """Return a new figure and its empty axes, labeled with `x_label` and `y_label`."""
    figure = Figure(figsize=(7.5, 4.5), dpi=120, layout="constrained")
    axes = figure.add_subplot()
    style_axes(axes, x_label, y_label)
    return figure, axes


def to_bytes(figure: Figure, format: str = "png") -> bytes:
    """Return `figure` encoded in the Matplotlib file `format`, such as "png" or "pdf"."""
    buffer = io.BytesIO()
    with rc_context({"pdf.fonttype": 42}):  # Journals reject the default Type 3 fonts.
        figure.savefig(buffer, format=format)
    return buffer.getvalue()


def plot_size_against_speed(speed_points: Sequence[SpeedPoint], unit: str) -> Figure:
    """Plot the rate of each of `speed_points` against the lower of its two speeds.

    Each model has a color and each coder has a marker. Baselines are gray and labeled. `unit` is
    the display name of one symbol, such as "byte".
    """
    figure, axes = create_plot(f"{unit}s a second, in the slower direction", f"bits per {unit}")
    axes.set_xscale("log")
    axes.margins(0.1)
    model_points = [speed_point for speed_point in speed_points if speed_point.coder]
    colors = dict(zip(dict.fromkeys(m.name for m in model_points), itertools.cycle(PALETTE)))
    markers = dict(zip(dict.fromkeys(m.coder for m in model_points), itertools.cycle(_MARKERS)))
    label_offsets = itertools.cycle([-11, 5])  # Alternating offsets separate adjacent labels.
    for speed_point in sorted(speed_points, key=lambda speed_point: -speed_point.bits_per_symbol):
        speed = min(speed_point.encode_symbols_per_second, speed_point.decode_symbols_per_second)
        point = max(1, speed), speed_point.bits_per_symbol
        if speed_point.coder:
            style_options: Any = {
                "color": colors[speed_point.name],
                "marker": markers[speed_point.coder],
                "capsize": 6,
            }
            axes.errorbar(
                *point, yerr=speed_point.deviation_bits_per_symbol, alpha=0.85, **style_options
            )
        else:
            axes.plot(*point, ".", color=BASELINE_COLOR)
            label_options: Any = {
                "xytext": (0, next(label_offsets)),
                "textcoords": "offset points",
                "ha": "center",
            }
            axes.annotate(
                speed_point.name.partition(",")[0],
                point,
                color=BASELINE_COLOR,
                fontsize=8,
                **label_options,
            )
    legend_entries = [(name, "o", color) for name, color in colors.items()]
    if len(markers) > 1:
        legend_entries += [(str(coder), marker, "black") for coder, marker in markers.items()]
    figure.legend(
        [axes.plot([], [], marker, color=color)[0] for _, marker, color in legend_entries],
        [name.replace("$", r"\$") for name, _, _ in legend_entries],
        loc="outside right upper",
        frameon=False,
        fontsize=9,
    )
    return figure


def build_speed_section(figure: Figure) -> ImageSection:
    """Wrap a `figure` from `plot_size_against_speed` as a report section."""
    return ImageSection(
        "Size against speed", to_bytes(figure), "Lower and further right is better."
    )
