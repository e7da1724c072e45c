"""`bitfold export`: writes a checkpoint, or another model file, as a model file."""

import argparse

from bitfold.coding.store.export import export_model
from bitfold.coding.store.model_names import is_public_name, read_model
from bitfold.coding.store.run_directory import EXPORT_NAME
from bitfold.commands.options import STANDARD_STREAM, add_import_option
from bitfold.errors import OutputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `bitfold export` to `parser`."""
    add_argument = parser.add_argument
    add_argument("model", metavar="CHECKPOINT", help="a checkpoint or a model file")
    add_argument(
        "-o", "--output", default=EXPORT_NAME, help="the model file (default: %(default)s)"
    )
    add_argument(
        "--strip", action="store_true", help="omit the float weights, which coding does not need"
    )
    add_argument("-f", "--force", action="store_true", help="replace a different file of that name")
    add_import_option(parser)


def run(arguments: argparse.Namespace) -> None:
    """Export `arguments.model` to `arguments.output`."""
    if arguments.output == STANDARD_STREAM:
        raise OutputError("a model is not written to stdout: pass -o FILE")
    model_file = read_model(arguments.model, arguments.allow_import)
    source = None if is_public_name(arguments.model) else arguments.model
    export_model(
        model_file, arguments.output, strip=arguments.strip, force=arguments.force, source=source
    )
