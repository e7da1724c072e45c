"""Write the missing archives of `compatibility.runs`, with the release that `bitfold` imports.

The committed archives are from commit ecafb7c, whose internals this script uses. With that commit
checked out as RELEASE/bitfold, run this in `tests`:

    PYTHONPATH=RELEASE python -m compatibility.write_runs
"""

import contextlib
import json
import re
import signal
import socket
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

from compatibility import runs

import bitfold
from bitfold import cli
from bitfold.training.supervisor import Supervisor

INTERRUPTED_STATUS = 130


def train_until_interrupted(command):
    """Run `command`, and record the names of the optimizer's parameters in their order."""
    on_batch_end = Supervisor.on_train_batch_end

    def interrupt_at_step(supervisor, trainer, module, *arguments):
        if trainer.global_step == runs.INTERRUPTED_STEP:
            names = {parameter: name for name, parameter in module.named_parameters()}
            groups = trainer.optimizers[0].param_groups
            ordered = [names[parameter] for group in groups for parameter in group["params"]]
            Path("parameters.json").write_text(json.dumps(ordered))
            signal.raise_signal(signal.SIGTERM)
        on_batch_end(supervisor, trainer, module, *arguments)

    with (
        mock.patch.object(Supervisor, "on_train_batch_end", interrupt_at_step),
        mock.patch.object(socket, "gethostname", return_value="host"),  # In event files' names.
    ):
        status = cli.main(["train", *command])
    assert status == INTERRUPTED_STATUS, f"exit status is {status}; expected {INTERRUPTED_STATUS}"


def reject_local_names(path):
    """Fail if the name or the bytes of `path` identify this machine."""
    content = bytes(path) + path.read_bytes()
    directories = [Path.cwd(), Path(bitfold.__file__).parent, Path(__file__).parents[1]]
    for directory in [sys.prefix, Path.home(), *directories]:
        assert str(directory).encode() not in content, f"{path} contains {directory}"
    # A short host name occurs by chance in tensors, so only runs of printable bytes are searched.
    printable = b" ".join(re.findall(rb"[ -~]{16,}", content)).decode()
    host_name = socket.gethostname()
    assert not re.search(rf"\b{re.escape(host_name)}\b", printable), f"{path} contains {host_name}"


def write_archive(archive_path):
    paths = [Path("parameters.json"), *sorted(filter(Path.is_file, Path("run").rglob("*")))]
    for path in paths:
        reject_local_names(path)
    with tarfile.open(archive_path, "x:xz", preset=9) as archive:
        for path in paths:
            member = tarfile.TarInfo(path.as_posix())  # It has no owner and no timestamp.
            member.size = path.stat().st_size
            with path.open("rb") as file:
                archive.addfile(member, file)


def main():
    runs.ARCHIVE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    for name, command in runs.COMMANDS.items():
        if not runs.get_archive_path(name).exists():
            with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
                runs.write_training_data(Path(directory))
                train_until_interrupted(command)
                write_archive(runs.get_archive_path(name))


if __name__ == "__main__":
    main()
