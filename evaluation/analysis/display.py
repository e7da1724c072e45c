"""Rendering of an `Analysis` as text tables and as a plot."""

import math

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from bitfold.evaluation import plots, render
from bitfold.evaluation.analysis.estimates import Analysis
from bitfold.evaluation.report import Table

UNRELIABLE_MARKER = "?"


def to_text(analysis: Analysis) -> str:
    """Format `analysis` for a terminal. Unreliable estimates end in `UNRELIABLE_MARKER`."""

    def get_marker(reliable: bool) -> str:
        return "" if reliable else UNRELIABLE_MARKER

    tables = [
        Table(
            "A symbol given those before it, in bits",
            ["order", "entropy", "plug-in", "evidence", ""],
            [
                [
                    estimate.order,
                    estimate.bits_per_symbol,
                    estimate.plug_in_bits_per_symbol,
                    estimate.evidence_bits_per_symbol,
                    get_marker(estimate.reliable),
                ]
                for estimate in analysis.orders
            ],
            _format_order_summary(analysis),
        ),
        Table(
            "Mutual information of two symbols",
            ["distance", "bits", ""],
            [[e.distance, e.bits, get_marker(e.reliable)] for e in analysis.mutual_information],
        ),
        Table(
            "Rate against distortion, for independent values",
            ["squared error", "bits", ""],
            [
                [
                    f"{estimate.distortion:.4g}",
                    round(estimate.bits_per_symbol, 4),
                    get_marker(estimate.reliable),
                ]
                for estimate in analysis.rate_distortion
            ],
        ),
    ]
    summary = (
        f"{analysis.symbols:,} symbols, {analysis.distinct_symbols:,} different;"
        f" entropy {analysis.entropy_bits_per_symbol:.4f} bits a symbol"
    )
    warnings = "\n".join(f"warning: {warning}" for warning in analysis.warnings)
    text = "\n\n".join([summary, render.to_text(table for table in tables if table.rows), warnings])
    return "\n".join(line.rstrip() for line in text.rstrip().splitlines())


def _format_order_summary(analysis: Analysis) -> str:
    if analysis.log2_bayes_factor is None:
        return ""
    if analysis.log2_bayes_factor < 0:
        return (
            f"Order {analysis.preferred_order} is enough: order {analysis.runner_up_order} leads"
            f" by a Bayes factor of only {2**-analysis.log2_bayes_factor:.3g}."
        )
    log10_factor = analysis.log2_bayes_factor * math.log10(2)
    factor = f"{10**log10_factor:.3g}" if log10_factor < 3 else f"10^{log10_factor:.0f}"
    return (
        f"The evidence prefers order {analysis.preferred_order},"
        f" by a Bayes factor of {factor} over order {analysis.runner_up_order}."
    )


def to_figure(analysis: Analysis) -> Figure:
    """Plot `analysis` with one panel per table. Unreliable estimates have hollow markers."""
    panels: dict[tuple[str, str], list[tuple[float, float, bool]]] = {
        ("order", "bits a symbol"): [
            (estimate.order, estimate.bits_per_symbol, estimate.reliable)
            for estimate in analysis.orders
        ],
        ("distance", "mutual information, bits"): [
            (estimate.distance, estimate.bits, estimate.reliable)
            for estimate in analysis.mutual_information
        ],
        ("mean squared error", "rate, bits a symbol"): [
            (estimate.distortion, estimate.bits_per_symbol, estimate.reliable)
            for estimate in analysis.rate_distortion
        ],
    }
    panels = {labels: points for labels, points in panels.items() if points}
    figure = Figure(figsize=(4.2 * len(panels), 3.6), dpi=120, layout="constrained")
    for axes, ((x_label, y_label), points) in zip(
        figure.subplots(ncols=len(panels), squeeze=False)[0], panels.items(), strict=True
    ):
        x, y, reliable = zip(*points, strict=True)
        axes.plot(x, y, color=plots.MODEL_COLOR, label="conditional entropy")
        face_colors = [plots.MODEL_COLOR if is_reliable else "white" for is_reliable in reliable]
        axes.scatter(x, y, c=face_colors, edgecolors=plots.MODEL_COLOR, zorder=3, clip_on=False)
        if x_label == "order":
            evidence_rates = [estimate.evidence_bits_per_symbol for estimate in analysis.orders]
            axes.plot(
                x, evidence_rates, "s--", color=plots.BASELINE_COLOR, markersize=4, label="evidence"
            )
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            axes.legend(frameon=False)
        else:
            axes.set_xscale("log")
        axes.set_ylim(bottom=0)
        plots.style_axes(axes, x_label, y_label)
    return figure
