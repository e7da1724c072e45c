"""Evaluate a model by compressing data: `python evaluate.py checkpoint=MODEL data.test=PATH`."""

import sys
from collections.abc import Sequence
from typing import Any

from bitfold.commands.diagnostics import escape_control_characters, run_command
from bitfold.configs.launch import launch_command


def main(argv: Sequence[str] | None = None) -> int:
    """Run `bitfold evaluate` with `argv` (default: `sys.argv[1:]`) and return the exit status."""
    return run_command(lambda: launch_command("evaluate", _run_evaluation, argv))


def _run_evaluation(config: Any) -> int:
    from bitfold.evaluation.run import evaluate

    result = evaluate(config)
    text = f"{result.text}\n\nWrote report.json and report.html to {result.folder}"
    print(*map(escape_control_characters, text.split("\n")), sep="\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
