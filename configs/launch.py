"""The command line of `train` and `evaluate`: overrides, `--config-dir` and `--multirun`."""

import argparse
import re
import subprocess
import sys
from collections.abc import Callable, Sequence

from omegaconf import DictConfig, OmegaConf

from bitfold import configs
from bitfold.configs.composition import CONFIG_DIRECTORY
from bitfold.configs.overrides import expand_sweep, quote_value
from bitfold.errors import ConfigError

_EXAMPLES = {
    "train": "experiment=text data.train=PATH trainer.max_time=00:00:10:00 run_dir=runs/mine",
    "evaluate": "checkpoint=runs/mine data.test=PATH",
}


def launch_command(name: str, run: Callable[[DictConfig], int], argv: Sequence[str] | None) -> int:
    """Compose a config from command-line arguments, and run the command.

    Args:
        name: The name of the command and its config: `train` or `evaluate`.
        run: Runs one job from its config, and returns the exit status.
        argv: The arguments, or None for `sys.argv[1:]`.

    Returns:
        The exit status. With `--multirun`, it is that of the first job that fails, or 0.

    Raises:
        ConfigError: If the config is invalid, or `resume` is combined with `--multirun`.
    """
    parser = argparse.ArgumentParser(
        prog=f"bitfold {name}",
        description=f"For example:\n  bitfold {name} {_EXAMPLES[name]}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog=_format_config_help(name),
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="Hydra overrides")
    parser.add_argument("--config-dir", metavar="DIR", help="a directory of custom configs")
    parser.add_argument("--multirun", action="store_true", help="sweep over KEY=A,B,...")
    parser.add_argument("--show-config", action="store_true", help="print the config and exit")
    arguments = parser.parse_intermixed_args(argv)
    jobs = expand_sweep(arguments.overrides) if arguments.multirun else [arguments.overrides]
    job_configs = [configs.compose(name, job, arguments.config_dir) for job in jobs]
    if arguments.show_config:
        print(
            "---\n".join(OmegaConf.to_yaml(config, resolve=True) for config in job_configs), end=""
        )
        return 0
    if not arguments.multirun:
        return run(job_configs[0])
    if any(config.get("resume") for config in job_configs):
        raise ConfigError("resume continues a single run: omit --multirun")
    # Each job runs in a subprocess, which distributed training requires.
    common_arguments = ["--config-dir", arguments.config_dir] if arguments.config_dir else []
    directories = [configs.resolve_run_directory(config) for config in job_configs]
    for job_index, (job, config, directory) in enumerate(
        zip(jobs, job_configs, directories, strict=True)
    ):
        job_directory = (directory if config.run_dir else directories[0]) / str(job_index)
        print(f"job {job_index}, in {job_directory}: {' '.join(job)}", file=sys.stderr)
        command = [sys.executable, "-P", "-m", f"bitfold.{name}", *common_arguments, *job]
        if status := _wait_for_job(
            subprocess.Popen([*command, f"run_dir={quote_value(str(job_directory))}"])
        ):
            return status if status > 0 else 128 - status  # The shell's convention for signals.
    return 0


def _wait_for_job(job: subprocess.Popen[bytes]) -> int:
    try:
        return job.wait()
    except KeyboardInterrupt as interrupt:
        # Forward a signal to this process. Ctrl-C also reaches the job directly.
        if interrupt.args:
            job.terminate()
        job.wait()  # The job is saving its model.
        raise


def _format_config_help(name: str) -> str:
    """Return the config's keys and comments for `--help`, without Hydra's directives."""
    text = (CONFIG_DIRECTORY / f"{name}.yaml").read_text(encoding="utf-8")
    keys = re.sub(r"(?m)^(defaults:|  - |  _target_:).*\n", "", text).strip()
    experiments = ", ".join(
        sorted(file.stem for file in CONFIG_DIRECTORY.glob("experiment/*.yaml"))
    )
    choices = f"experiment: {experiments}\n" * (name == "train")
    return f"{choices}{keys}\n\nEvery key is in the manual, in docs/reference/configuration.md."
