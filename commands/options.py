"""The options that several subcommands share."""

import argparse
import json
from typing import Any

from bitfold.coding.store.model_names import DEFAULT_MODEL
from bitfold.errors import InputError, get_first_line
from bitfold.file_io.arrays import read_array
from bitfold.file_io.paths import expand_user_path

STANDARD_STREAM = "-"


def add_input_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that select the inputs, the model and the hardware to `parser`."""
    add_argument = parser.add_argument
    add_argument(
        "inputs", nargs="*", metavar="INPUT", help="files or directories; '-' or none is stdin"
    )
    add_argument(
        "-m",
        "--model",
        help="a model file, a checkpoint, a run directory, a directory of models, or hf:NAME "
        f"(default: {DEFAULT_MODEL}, a text model)",
    )
    add_argument(
        "-r", "--recursive", action="store_true", help="process every file in a directory tree"
    )
    add_argument("-q", "--quiet", action="store_true", help="show no progress, summary or hints")
    add_argument(
        "-v", "--verbose", action="store_true", help="show one line per file, also in a log"
    )
    add_import_option(parser)
    add_argument(
        "--given", metavar="VALUE", help="a conditional model's side information: JSON or FILE.npy"
    )
    add_argument = parser.add_argument_group(
        "computing (none of these changes the bytes)"
    ).add_argument
    add_argument(
        "-T", "--threads", type=_parse_count, metavar="N", help="use at most N cores (default: all)"
    )
    add_argument("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    add_argument(
        "--batch-size", type=_parse_count, metavar="N", help="the number of items per network call"
    )
    add_argument(
        "--scheduler", metavar="ADDRESS", help="distribute files and blocks over a Dask cluster"
    )


def add_output_options(parser: argparse.ArgumentParser, default: str) -> None:
    """Add the output options to `parser`. `default` describes the default output in the help."""
    add_argument = parser.add_mutually_exclusive_group().add_argument
    add_argument(
        "-o", "--output", help=f"a file, a directory, or '-' for stdout (default: {default})"
    )
    add_argument(
        "-c",
        "--stdout",
        dest="output",
        action="store_const",
        const=STANDARD_STREAM,
        help="the same as -o -",
    )
    parser.add_argument("-f", "--force", action="store_true", help="replace existing files")


def add_import_option(parser: argparse.ArgumentParser) -> None:
    """Add `--allow-import`, which permits a user-defined model's code to run, to `parser`."""
    parser.add_argument(
        "--allow-import",
        action="append",
        default=[],
        metavar="MODULE",
        help="let the model file run the code of this module; may be repeated",
    )


def read_side_information(value: str | None) -> Any:
    """Return the side information that `value`, the argument of `--given`, holds or names.

    Raises:
        InputError: `value` is neither JSON nor a readable `.npy` file.
    """
    if value is None:
        return None
    if value.lower().endswith(".npy"):
        return read_array(expand_user_path(value), allow_floats=True).symbols.copy()
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"--given takes JSON or a .npy file, and {value!r} is neither: {get_first_line(error)}"
        ) from error


def _parse_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected an integer of at least 1, not {text!r}")
    return int(text)
