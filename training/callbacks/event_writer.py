"""A TensorBoard event file with restricted permissions, which `SummaryWriter` cannot create."""

import os
import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from bitfold.errors import wrap_write_errors
from bitfold.file_io.derived_files import apply_access_limit
from bitfold.file_io.permissions import AccessLimit


class EventWriter:
    """Appends events to a new file. Each is flushed, so a kill loses none.

    Args:
        directory: The run's directory.
        limit: Who may read the file, whose previews show training data.
        first_step: TensorBoard hides the events of earlier files from this step on.

    Raises:
        OutputError: From any method, if the file cannot be written.
    """

    def __init__(self, directory: Path, limit: AccessLimit, first_step: int) -> None:
        # TensorBoard reads the files in the order of their names.
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        name = f"events.out.tfevents.{seconds:010d}.{nanoseconds:09d}.{os.getpid()}"
        self._path, mode = directory / name, 0o666 & limit.creation_mask
        with wrap_write_errors(self._path):
            file = open(self._path, "xb", opener=lambda path, flags: os.open(path, flags, mode))  # noqa: SIM115
            self._records = RecordWriter(file)
            apply_access_limit(self._path, limit)
        self.write_event(0, file_version="brain.Event:2")
        self.write_event(first_step, session_log=SessionLog(status=SessionLog.START))

    def write_event(self, step: int, **fields: Any) -> None:
        """Append an `Event` with these `fields`, such as `summary`."""
        event = Event(wall_time=time.time(), step=step, **fields)
        with wrap_write_errors(self._path):
            self._records.write(event.SerializeToString())
            self._records.flush()

    def close(self) -> None:
        """Close the file."""
        with wrap_write_errors(self._path):
            self._records.close()
