"""Draw the plots of docs/guides/theory.md: `python scripts/theory_plots.py docs/images`."""

import argparse
import io
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from bitfold import theory
from bitfold.evaluation.plots import BASELINE_COLOR, MODEL_COLOR, style_axes, to_bytes

LENGTHS = np.geomspace(30, 30_000, 25).astype(int)
TRIALS = 40
STYLES = {
    "MALL": {"color": BASELINE_COLOR, "marker": ".", "linewidth": 1},
    "SMALL": {"color": BASELINE_COLOR, "marker": "o", "markerfacecolor": "none", "linestyle": ""},
    "LMDL": {"color": MODEL_COLOR, "marker": ".", "linewidth": 1},
    "SLMDL": {"color": MODEL_COLOR, "marker": "o", "markerfacecolor": "none", "linestyle": ""},
}


def compute_estimates(*problem: object, penalty: object) -> list:
    """θ under each of the four estimators, in the order of `STYLES`."""
    plain = [fit(*problem) for fit in (theory.mall, theory.small)]
    penalized = [fit(*problem, penalty) for fit in (theory.lmdl, theory.slmdl)]
    return [fit.theta for fit in plain + penalized]


def create_panels(figure: Figure, *titles: str) -> Iterator[Axes]:
    """Axes side by side, against the length of the sample."""
    for axes, title in zip(figure.subplots(ncols=len(titles)), titles, strict=True):
        axes.set(title=title, xscale="log")
        style_axes(axes, "n", "")
        yield axes


def draw_curves(axes: Axes, lengths: np.ndarray, values: object) -> None:
    """A line for each estimator: `values` has a column for each."""
    for (name, style), column in zip(STYLES.items(), np.transpose(values), strict=True):
        axes.plot(lengths, column, label=name, **style)


def plot_gaussian(figure: Figure) -> None:
    """One growing sample, where the preferred variance is the best one and where it is not."""
    x = np.random.default_rng(0).normal(size=LENGTHS[-1])
    problem = theory.Family.gaussian_variance(), "squared", 0.05
    penalty = theory.PreferredSet(0.95)
    titles = "Variance 1: θ* = 0.95 is preferred", "Variance 1.5: θ* = 1.45"
    for axes, variance in zip(create_panels(figure, *titles), (1, 1.5), strict=True):
        thetas = [
            compute_estimates(x[:n] * variance**0.5, *problem, penalty=penalty) for n in LENGTHS
        ]
        axes.axhline(variance - 0.05, color="0.85")
        draw_curves(axes, LENGTHS, thetas)
        axes.set_ylabel("θ")
    figure.axes[0].legend(frameon=False, ncols=2)


def plot_nested(figure: Figure) -> None:
    """Three symbols, of which the last two are equally likely."""
    penalty = theory.NestedFamilies([1 / 3, 0.5], theory.Box([0, 0.5], [1, 0.5]))
    problem = theory.Family.categorical(3), "hamming", 0.1
    samples = np.random.default_rng(0).choice(3, (TRIALS, LENGTHS[-1]), p=[0.5, 0.25, 0.25])
    single_sample, multi_sample = create_panels(
        figure, "One growing sample", f"Share of {TRIALS} samples in family 2"
    )
    single_sample.axhline(0.5, color="0.85")
    thetas = [compute_estimates(samples[0, :n], *problem, penalty=penalty) for n in LENGTHS]
    draw_curves(single_sample, LENGTHS, np.array(thetas)[:, :, 1])
    single_sample.set_ylabel("θ[1], which is ½ in families 1 and 2")
    single_sample.legend(frameon=False, ncols=2)
    fractions = []
    for n in LENGTHS[::4]:
        thetas = [compute_estimates(x[:n], *problem, penalty=penalty) for x in samples]
        fractions.append((np.apply_along_axis(penalty.complexity, 2, thetas) == 2).mean(axis=0))
    draw_curves(multi_sample, LENGTHS[::4], fractions)


def main() -> None:
    """Write a small PNG for each experiment."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    directory = parser.parse_args().directory
    directory.mkdir(parents=True, exist_ok=True)
    for experiment in plot_gaussian, plot_nested:
        figure = Figure(figsize=(9, 3.4), dpi=100, layout="constrained")
        experiment(figure)
        png = io.BytesIO(to_bytes(figure))
        small = Image.open(png).convert("RGB").quantize(64, Image.Quantize.MAXCOVERAGE)
        small.save(directory / f"lossy_mdl_{experiment.__name__}.png", optimize=True)


if __name__ == "__main__":
    main()
