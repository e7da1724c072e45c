"""Train a model and export it: `python train.py experiment=text data.train=PATH`."""

import sys
from collections.abc import Sequence
from typing import Any

from bitfold.commands.diagnostics import run_command
from bitfold.commands.garbage_collection import import_frozen
from bitfold.configs.launch import launch_command

_INTERRUPTED_STATUS = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run `bitfold train` with the arguments `argv`, and return the exit status."""
    return run_command(lambda: launch_command("train", _run_training, argv))


def _run_training(config: Any) -> int:
    import_frozen("lightning")  # Lightning imports slowly, so the config is validated first.
    from bitfold.training.run import train

    result = train(config)
    if result is None:
        return 0
    summary = f"Reached {result.reached_limit}" if result.reached_limit else "Interrupted"
    summary += f" after {result.steps} steps and {result.seconds:.0f} s"
    if result.fitted_arguments is not None:
        summary = "Fitted in one pass: " + ", ".join(
            f"{k}={v}" for k, v in result.fitted_arguments.items()
        )
    print(
        f"{summary}. {result.model_path} costs {result.val_bits_per_symbol:.4f} bits per symbol "
        "on the validation data."
    )
    return 0 if result.reached_limit else _INTERRUPTED_STATUS


if __name__ == "__main__":
    sys.exit(main())
