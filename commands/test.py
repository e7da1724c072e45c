"""`bitfold test`: decode everything, check it, and write nothing."""

import argparse

from bitfold.coding.codec import assemble_array
from bitfold.commands.decompress import decode_members
from bitfold.commands.input_streams import open_input
from bitfold.commands.job_runner import JobRunner
from bitfold.commands.jobs import Job
from bitfold.commands.options import STANDARD_STREAM, add_input_options
from bitfold.file_io.directories.index import DIRECTORY_SOURCE_FORMATS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `bitfold test` to `parser`."""
    add_input_options(parser)
    parser.set_defaults(output=STANDARD_STREAM, force=False)  # So no output is ever named.


def run(arguments: argparse.Namespace) -> int:
    """Verify every input in `arguments`, and return the exit status."""
    runner = JobRunner(arguments)
    return runner.run(lambda job: _verify_job(runner, job), writes_output=False)


def _verify_job(runner: JobRunner, job: Job) -> str:
    with (
        open_input(job) as (stream, status),
        decode_members(runner, job, stream, status) as members,
    ):
        for header, blocks in members:
            if header.array is not None:
                content = assemble_array(header.array, blocks)
                if content.source_format in DIRECTORY_SOURCE_FORMATS:
                    from bitfold.file_io.directories.stacks import extract_entries

                    for entry in extract_entries(content):
                        entry.read_data()
            for _ in blocks:
                pass
    return "intact"
