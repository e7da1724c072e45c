"""Progress output: a bar on a terminal, lines in a log, and TensorBoard events."""

import contextlib
import html
import sys
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor
from torch.utils.tensorboard import summary
from tqdm import tqdm

from bitfold.file_io.permissions import AccessLimit
from bitfold.training.callbacks.event_writer import EventWriter
from bitfold.training.schedule import Progress


class ProgressMonitor:
    """Displays `progress` and logs metrics. Logging starts at `open`, which only rank 0 calls."""

    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self._event_writer: EventWriter | None = None
        self._bar = tqdm(disable=True)
        self._displayed_rates: dict[str, str] = {}

    def open(self, directory: Path, limit: AccessLimit) -> None:
        """Start the progress bar, and an event file in `directory` with the permissions `limit`.

        TensorBoard hides the events that a killed run wrote after the current step.
        """
        self._event_writer = EventWriter(directory, limit, first_step=self.progress.steps + 1)
        self._bar = tqdm(
            total=1.0,
            initial=self.progress.fraction,
            bar_format="training {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}",
            disable=None,
        )

    def close(self) -> None:
        """Close the progress bar and the event file."""
        self._bar.close()
        if self._event_writer is not None:
            self._event_writer.close()

    def print_status(self, line: str) -> None:
        """Print `line` to stderr. A closed terminal or pipe is ignored, so training continues."""
        with contextlib.suppress(OSError):
            print(line, file=sys.stderr)

    def log_metrics(self, split: str, metrics: Mapping[str, float]) -> None:
        """Log `metrics`, which must include `bits_per_symbol`, for the `split` `train` or `val`.

        Without a terminal, each validation also prints a line.
        """
        if self._event_writer is None:
            return
        for name, rate in metrics.items():
            scalar = summary.scalar(f"{split}/{name}", rate)
            self._event_writer.write_event(self.progress.steps, summary=scalar)
        self._displayed_rates[split] = f"{metrics['bits_per_symbol']:.4f}"
        status = (
            ", ".join(f"{name} {rate}" for name, rate in self._displayed_rates.items())
            + " bits/symbol"
        )
        if not self._bar.disable:
            self._bar.n = self.progress.fraction
            self._bar.set_postfix_str(status)
        elif split == "val":
            self.print_status(f"{self.progress.fraction:4.0%} step {self.progress.steps}: {status}")

    def log_previews(self, previews: Mapping[str, bytes | Tensor]) -> None:
        """Log `previews` by name. Bytes are logged as text, and (N, H, W, C) tensors as images."""
        assert self._event_writer is not None
        for name, preview in previews.items():
            if isinstance(preview, bytes):
                # TensorBoard renders Markdown, so the text is escaped and wrapped in <pre>.
                text = html.escape(preview.decode(errors="replace"))
                content = summary.text(name, f"<pre>{text}</pre>")
            else:
                content = summary.image(name, preview.cpu(), dataformats="NHWC")
            self._event_writer.write_event(self.progress.steps, summary=content)
