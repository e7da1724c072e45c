"""The `bitfold` command. A subcommand's module is imported only when that subcommand runs."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from typing import NoReturn

from bitfold.commands.diagnostics import escape_control_characters, run_command
from bitfold.commands.garbage_collection import configure_collector

# Each subcommand has a module in `commands` with `add_arguments(parser)` and `run(arguments)`.
COMMANDS = {
    "compress": "compress files, directories or a pipe",
    "decompress": "restore what was compressed",
    "test": "verify compressed files without writing anything",
    "info": "describe a model or a compressed file",
    "export": "write a checkpoint as a model file",
    "analyze": "measure the information in a file",
}
# These subcommands are top-level modules, which parse their arguments themselves.
ENTRY_POINTS = {
    "train": "train a model",
    "evaluate": "measure a model on real files, beside other codecs",
}
_USAGE_ERROR_STATUS = 2


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(
            _USAGE_ERROR_STATUS,
            f"bitfold: {escape_control_characters(message)}; see '{self.prog} --help'\n",
        )


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line `argv`, by default that of the process, and return its exit status."""
    configure_collector()
    tokens = list(sys.argv[1:] if argv is None else argv)
    return run_command(lambda: _dispatch_command(tokens))


def _dispatch_command(tokens: list[str]) -> int | None:
    name = tokens[0] if tokens else ""
    status: int | None
    if name in ENTRY_POINTS:
        status = importlib.import_module(f"bitfold.{name}").main(tokens[1:])
        return status
    try:
        if name not in COMMANDS:
            _handle_global_options(tokens)
        command = importlib.import_module(f"bitfold.commands.{name}")
        parser = _Parser(prog=f"bitfold {name}", description=COMMANDS[name], allow_abbrev=False)
        command.add_arguments(parser)
        # Options may follow file names, but `parse_intermixed_args` mishandles `--`.
        parse = parser.parse_args if "--" in tokens else parser.parse_intermixed_args
        arguments = parse(tokens[1:])
    except SystemExit as exit_request:
        return int(exit_request.code or 0)
    status = command.run(arguments)
    return status


def _handle_global_options(tokens: list[str]) -> NoReturn:
    """Print the help, the version or a usage error, and exit."""
    parser = _Parser(
        prog="bitfold",
        description="Turns a trained probability model into a real codec.",
        epilog="'bitfold COMMAND --help' lists a command's options.",
    )
    parser.add_argument("-V", "--version", action="store_true", help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, summary in (COMMANDS | ENTRY_POINTS).items():
        commands.add_parser(name, help=summary)
    if not parser.parse_args(tokens).version:
        parser.print_help(sys.stderr)
        parser.exit(_USAGE_ERROR_STATUS)
    from importlib.metadata import version

    print(f"bitfold {version('bitfold')}")
    parser.exit()


if __name__ == "__main__":
    sys.exit(main())
