"""The loop over inputs, with progress and error reporting, that compress, decompress and test
share.
"""

import argparse
import contextlib
import contextvars
import itertools
import shutil
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bitfold.coding.codec import Starmap
from bitfold.coding.container import Frame
from bitfold.coding.engine import PROGRESS_CALLBACK
from bitfold.coding.model_resolver import ModelResolver
from bitfold.commands.diagnostics import (
    FAILURE_STATUS,
    escape_control_characters,
    print_diagnostic,
    print_file_diagnostic,
)
from bitfold.commands.input_files import InputFiles
from bitfold.commands.jobs import Job, JobPlanner
from bitfold.commands.options import STANDARD_STREAM, read_side_information
from bitfold.commands.outputs import OutputWriter
from bitfold.errors import BitfoldError, DeviceError, WrongModelError
from bitfold.file_io.permissions import PUBLIC, AccessLimit

if TYPE_CHECKING:
    from bitfold.coding.cluster import Cluster

# The maximum number of files that are open at a time on a cluster. Each has a waiting thread.
_MAX_OPEN_JOBS = 100


@dataclass(frozen=True)
class ByteCounts:
    """The sizes of a compression's input and output."""

    input_bytes: int
    output_bytes: int

    def __str__(self) -> str:
        ratio_text = f" ({self.output_bytes / self.input_bytes:.1%})" if self.input_bytes else ""
        return f"{self.input_bytes:,} -> {self.output_bytes:,} bytes{ratio_text}"


# A summary of a job, or None if an earlier run had finished it.
type Outcome = ByteCounts | str | None
type JobHandler = Callable[[Job], Outcome]


class JobRunner:
    """Runs the jobs of one command. A failed input is reported, and the others are still processed.

    Args:
        arguments: The parsed command line.
        compressing: Whether the command is `compress`.
    """

    def __init__(self, arguments: argparse.Namespace, *, compressing: bool = False) -> None:
        self.arguments, self._compressing = arguments, compressing
        self._update = compressing and arguments.update
        # With a cluster, --device applies to the workers.
        device = "cpu" if arguments.scheduler else arguments.device
        self.resolver = ModelResolver(
            arguments.model, device, arguments.threads, arguments.allow_import
        )
        flag = "--update" if compressing and arguments.recursive else "--force"
        is_input = InputFiles(arguments, compressing).contains
        self.outputs = OutputWriter(
            arguments.force or self._update,
            self.resolver.check_model_preserved,
            flag,
            is_input,
            self.get_model_limit,
        )
        self.coding_options = {
            "given": read_side_information(arguments.given),
            "batch_size": arguments.batch_size,
        }
        self._is_interactive = (
            not arguments.quiet and sys.stderr is not None and sys.stderr.isatty()
        )
        self._cluster: Cluster | None = None
        self._outcomes: list[Outcome] = []
        self._failed_names: list[str] = []
        self._printed_messages: set[str] = set()  # Printed once, for any number of files.

    def run(self, handle_job: JobHandler, *, writes_output: bool = True) -> int:
        """Call `handle_job` for every input, and return the exit status.

        `writes_output` is False if the handler writes nothing, so that its jobs can run in any
        order.
        """
        arguments = self.arguments
        planner = JobPlanner(
            arguments.output,
            compressing=self._compressing,
            recursive=arguments.recursive,
            report_failure=self.report_failure,
        )
        with self._connect_cluster(), planner:
            jobs = planner.plan_jobs(arguments.inputs)
            if self._cluster is None or (writes_output and arguments.output == STANDARD_STREAM):
                for job in jobs:
                    self._run_job(handle_job, job)
            else:
                self._run_concurrently(handle_job, jobs, self._cluster)
        if arguments.recursive and not arguments.quiet:
            print_diagnostic(self._format_summary())
        return FAILURE_STATUS if self._failed_names else 0

    def may_skip(self, job: Job) -> bool:
        """Return whether `job` is skipped if an earlier run has completed it."""
        return (job.in_tree or self._update) and not self.arguments.force

    def get_model_limit(self, target: Path) -> AccessLimit:
        """Return who may read the output `target`, as far as an embedded model decides."""
        is_embedded = self._compressing and self.arguments.embed_model
        return self.resolver.get_access_limit(target) if is_embedded else PUBLIC

    def print_hint(self, hint: str) -> None:
        """Print `hint`, unless it is empty, was printed before, or --quiet is set."""
        if hint and not self.arguments.quiet and self._is_new_message(hint):
            print_diagnostic(hint)

    def report_failure(self, name: str, *problems: Exception | str) -> None:
        """Print the `problems` of the input `name`, and make the command fail."""
        self._failed_names.append(name)
        for problem in problems:
            print_file_diagnostic(name, problem)

    @contextlib.contextmanager
    def track_progress(self, job: Job, total_bytes: int | None) -> Iterator[Starmap]:
        """Yield the `starmap` for the blocks of `job`. On a terminal it updates a progress bar.

        `total_bytes` is the input's size, or None if it is unknown.
        """
        starmap: Starmap = itertools.starmap if self._cluster is None else self._cluster.starmap
        if not self._is_interactive:
            yield starmap
            return
        from tqdm import tqdm

        name = escape_control_characters(job.source.name if job.source else job.name)
        column_count, row_count = (
            shutil.get_terminal_size()
        )  # tqdm hides its bar if the size is 0×0.
        style: dict[str, Any] = {"unit": "B", "unit_scale": True, "leave": False}
        with tqdm(
            desc=name, total=total_bytes, ncols=column_count - 1, nrows=row_count, **style
        ) as progress_bar:
            yield lambda function, blocks: _starmap_with_progress(
                starmap, function, blocks, progress_bar
            )

    @contextlib.contextmanager
    def _connect_cluster(self) -> Iterator[None]:
        if not self.arguments.scheduler:
            yield
            return
        from bitfold.coding.cluster import Cluster

        thread_count = self.arguments.threads or 1
        with Cluster(
            self.arguments.scheduler, self.arguments.device, thread_count
        ) as self._cluster:
            yield

    def _run_job(self, handle_job: JobHandler, job: Job) -> None:
        try:
            outcome = self._copy_link(job) if job.is_link else handle_job(job)
        except (DeviceError, BrokenPipeError):  # Every other input would fail too.
            raise
        except WrongModelError as error:  # In a tree, every file would repeat this error.
            is_reported = (
                self._is_new_message(str(error)) or not job.in_tree or self.arguments.verbose
            )
            self.report_failure(job.name, *([error] if is_reported else []))
        except (BitfoldError, OSError) as error:
            self.report_failure(job.name, error)
        else:
            self._outcomes.append(outcome)
            if outcome and (self._is_interactive or self.arguments.verbose):
                print_diagnostic(f"{job.name}: {outcome}")

    def _copy_link(self, job: Job) -> Outcome:
        assert job.source and job.target
        is_written = self.outputs.copy_link(job.source, job.target)
        return f"copied as the symbolic link {job.target}" if is_written else None

    def _is_new_message(self, message: str) -> bool:
        is_new = message not in self._printed_messages
        self._printed_messages.add(message)
        return is_new

    def _format_summary(self) -> str:
        completed = [outcome for outcome in self._outcomes if outcome]
        parts = [f"{len(completed):,} done"]
        if sizes := [outcome for outcome in completed if isinstance(outcome, ByteCounts)]:
            total = ByteCounts(
                sum(sizes_of_job.input_bytes for sizes_of_job in sizes),
                sum(sizes_of_job.output_bytes for sizes_of_job in sizes),
            )
            parts.append(str(total))
        other_counts = {
            "skipped as finished": self._outcomes.count(None),
            "failed": len(self._failed_names),
        }
        return ", ".join(
            parts + [f"{count:,} {label}" for label, count in other_counts.items() if count]
        )

    def _run_concurrently(
        self, handle_job: JobHandler, jobs: Iterable[Job], cluster: "Cluster"
    ) -> None:
        running: deque[Future[None]] = deque()
        with ThreadPoolExecutor(_MAX_OPEN_JOBS) as pool:
            try:
                for job in jobs:
                    if job.source is None or not job.source.is_file():
                        self._run_job(
                            handle_job, job
                        )  # Only this thread can be interrupted in a read.
                        continue
                    running.append(pool.submit(self._run_job, handle_job, job))
                    while len(running) >= min(cluster.capacity, _MAX_OPEN_JOBS):
                        running.popleft().result()
                for future in running:
                    future.result()
            except BaseException:
                cluster.close()  # The other threads fail in turn, and remove their partial files.
                raise


def _starmap_with_progress(
    starmap: Starmap,
    function: Callable[..., Any],
    blocks: Iterable[tuple[Any, ...]],
    progress_bar: Any,
) -> Iterator[Any]:
    """Run `starmap`, and advance `progress_bar` by each block's bytes, or as its engine reports."""
    sizes: deque[int] = deque()

    def record_sizes() -> Iterator[tuple[Any, ...]]:
        for block, *arguments in blocks:
            sizes.append(len(block.block.payload) if isinstance(block, Frame) else block.nbytes)
            yield block, *arguments

    completed_bytes, context = progress_bar.n, contextvars.copy_context()
    context.run(
        PROGRESS_CALLBACK.set,
        lambda fraction: progress_bar.update(
            completed_bytes + int(fraction * sizes[0]) - progress_bar.n
        ),
    )
    results = starmap(function, record_sizes())
    while (result := context.run(next, results, None)) is not None:
        completed_bytes += sizes.popleft()
        progress_bar.update(completed_bytes - progress_bar.n)
        yield result
