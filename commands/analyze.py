"""`bitfold analyze`: estimates how small a file can become, without training a model."""

import argparse
import contextlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import BinaryIO

from bitfold.commands.options import STANDARD_STREAM
from bitfold.commands.outputs import OutputWriter
from bitfold.errors import OutputError
from bitfold.file_io.datasets.files import find_files
from bitfold.file_io.paths import expand_user_path

PLOT_FORMATS = ("png", "svg", "pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `bitfold analyze` to `parser`."""
    add_argument = parser.add_argument
    add_argument(
        "file",
        metavar="FILE",
        help="a .npy, .npz or IDX array, or bytes: a file, directory, glob or -",
    )
    add_argument("--json", action="store_true", help="print JSON in place of the tables")
    add_argument("--plot", type=Path, metavar="IMAGE", help="also draw a .png, .svg or .pdf")
    add_argument(
        "--max-order", type=int, metavar="K", help="the longest context (default: 7 for bytes)"
    )
    add_argument("-f", "--force", action="store_true", help="replace an existing IMAGE")


def run(arguments: argparse.Namespace) -> None:
    """Print the analysis of `arguments.file`, and write the plot if one is requested."""
    from bitfold.evaluation import plots
    from bitfold.evaluation.analysis import Sample, analyze, display

    plot_path = arguments.plot and expand_user_path(arguments.plot)
    if plot_path and plot_path.suffix[1:].lower() not in PLOT_FORMATS:
        raise OutputError(f"{plot_path}: a plot's name must end in .{', .'.join(PLOT_FORMATS)}")
    source = "/dev/stdin" if arguments.file == STANDARD_STREAM else arguments.file
    # The plot is opened first, so that an invalid output path is rejected before the analysis.
    with (
        _open_plot(plot_path, source, arguments.force)
        if plot_path
        else contextlib.nullcontext() as sink
    ):
        sample = Sample.from_path(source)
        analysis = analyze(sample, arguments.max_order)
        if sink:
            sink.write(plots.to_bytes(display.to_figure(analysis), plot_path.suffix[1:].lower()))
    print(json.dumps(asdict(analysis), indent=2) if arguments.json else display.to_text(analysis))


def _open_plot(
    plot_path: Path, source: str, force: bool
) -> contextlib.AbstractContextManager[BinaryIO]:
    input_files = find_files(source)
    outputs = OutputWriter(
        force, is_input=lambda path: path.exists() and any(map(path.samefile, input_files))
    )
    return outputs.open_file(plot_path, None)
