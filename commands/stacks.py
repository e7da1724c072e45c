"""Compressing a directory of images as one stack, updating such an archive, and restoring it."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bitfold.coding.codec import Codec, assemble_array
from bitfold.coding.container import ArrayLayout, Reader
from bitfold.commands.finished import holds_directory
from bitfold.commands.job_runner import JobRunner
from bitfold.commands.jobs import Job
from bitfold.commands.reruns import RerunPolicy
from bitfold.errors import FormatError, OutputError
from bitfold.file_io.content import Content
from bitfold.file_io.directories.entries import Entry, EntryType, scan_directory
from bitfold.file_io.directories.index import DIRECTORY_SOURCE_FORMATS, unpack_index
from bitfold.file_io.paths import expand_user_path
from bitfold.file_io.permissions import AccessLimit, FileStatus, get_access_limit, read_status


@dataclass(frozen=True)
class Stack:
    """A directory that is ready to be coded."""

    content: Content
    status: FileStatus  # The attributes of the compressed file.
    limit: AccessLimit  # Who can read everything in the directory.
    input_bytes: int


def read_stack(runner: JobRunner, job: Job, codec: Codec, reruns: RerunPolicy) -> Stack | None:
    """Read the directory `job.source`. `--update` adds the entries that only the archive holds.

    Returns:
        The stack, or None if the existing output already holds it.

    Raises:
        InputError: The directory cannot be read, or its images do not fit `codec`.
        OutputError: The output is one of the input files, or an update would discard data.
    """
    from bitfold.file_io.directories.stacks import build_stack

    assert job.source is not None
    reruns.validate_target(job)
    archive = job.target if job.target and job.target.is_file() else None
    listing = scan_directory(job.source, exclude=archive.stat() if archive else None)
    if archive and listing.has_excluded_file and not holds_directory(archive):
        raise OutputError(f"{archive} is a file of the input itself")
    entries, limit = listing.entries, listing.limit
    if archive and runner.may_skip(job):
        retained = _read_retained_entries(runner, codec, archive, entries)
        if retained:
            entries, limit = entries + retained, limit & get_access_limit(read_status(archive))
    if link_count := sum(entry.entry_type == EntryType.LINK for entry in listing.entries):
        runner.print_hint(
            f"{job.name}: {link_count:,} symbolic links are stored as links, and are not followed"
        )
    content = build_stack(job.source, entries, codec.engine.get_layout)
    status = _get_archive_status(job.source, entries)
    if reruns.skip_content(job, content, status, limit):
        return None
    return Stack(content, status, limit, sum(entry.size for entry in entries))


def restore_stack(
    runner: JobRunner,
    job: Job,
    layout: ArrayLayout,
    blocks: Iterator[np.ndarray],
    status: FileStatus | None,
    check_end: Callable[[], None],
) -> str | None:
    """Restore a member of the source format `directory` or `folder`.

    Args:
        runner: The running command.
        job: The compressed file and the output directory.
        layout: The member's array header.
        blocks: Its decoded blocks.
        status: The status of the compressed file, or None for a pipe.
        check_end: Called after decoding. It raises an error if another member follows.

    Returns:
        A summary, or None if a rerun finds every entry restored already.

    Raises:
        OutputError: The output exists, or cannot be written.
        DamagedFileError: The entries are malformed.
    """
    from bitfold.file_io.directories.stacks import extract_entries

    target, arguments = job.target, runner.arguments
    if target and arguments.output and len(arguments.inputs) == 1 and not job.in_tree:
        target = expand_user_path(arguments.output)  # The directory itself, not its parent.
    elif target and target.is_symlink():  # Another archive may have created it.
        raise OutputError(f"{target} is a symbolic link: remove it, or name the output with -o")

    def decode_entries() -> list[Entry]:
        entries = extract_entries(assemble_array(layout, blocks))
        check_end()
        return entries

    is_written = runner.outputs.write_directory(
        target, status, decode_entries, runner.may_skip(job)
    )
    return f"restored as {target}" if is_written else None


def _read_retained_entries(
    runner: JobRunner, codec: Codec, archive: Path, entries: list[Entry]
) -> list[Entry]:
    """Return the entries of `archive` that are not in `entries`. It is decoded only if any are."""
    from bitfold.file_io.directories.stacks import extract_entries

    def create_error(cause: str) -> OutputError:
        return OutputError(
            f"{archive} {cause}, which --update would discard: decompress it first, or pass --force"
        )

    entry_types, retained = {entry.name: entry.entry_type for entry in entries}, []
    try:
        with archive.open("rb") as stream:
            members = Reader(stream).read_members()
            member = next(members)
            layout = member.header.array
            if layout is None or layout.source_format not in DIRECTORY_SOURCE_FORMATS:
                raise create_error("holds a single file")
            records = unpack_index(layout.source_format, layout.metadata)
            for record in records:
                entry_type = (
                    EntryType.FILE if record.entry_type == EntryType.IMAGE else record.entry_type
                )
                if entry_types.get(record.name, entry_type) != entry_type:
                    raise create_error(f"holds another file type under the name {record.name}")
            if any(record.name not in entry_types for record in records):
                content = assemble_array(
                    layout, codec.decode_member(member, **runner.coding_options)
                )
                status = read_status(archive)
                retained = [
                    entry.fill_attributes(status)
                    for entry in extract_entries(content)
                    if entry.name not in entry_types
                ]
            if next(members, None):
                raise create_error("holds appended members")
    except FormatError as error:
        raise create_error(f"is damaged ({error}) and may hold other files") from error
    return retained


def _get_archive_status(root: Path, entries: list[Entry]) -> FileStatus:
    """Return the status of `root` as a file's, with only the permissions that all entries have."""
    status, mode = root.stat(), 0o666
    for entry in entries:
        if entry.entry_type != EntryType.LINK and entry.mode is not None:
            mode &= entry.mode
    times = {"st_atime_ns": status.st_atime_ns, "st_mtime_ns": status.st_mtime_ns}
    return FileStatus(os.stat_result((mode, *status[1:]), times))
