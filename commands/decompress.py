"""`bitfold decompress`: restores the bytes, array, image or directory of each compressed file."""

import argparse
import contextlib
import io
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from bitfold.coding.codec import assemble_array
from bitfold.coding.container import Header, Member, Reader
from bitfold.coding.salvage import Salvage
from bitfold.coding.store.model_file import read_declared_identity
from bitfold.coding.store.model_names import is_public_name, list_shipped_models
from bitfold.commands.collisions import UniqueNames
from bitfold.commands.diagnostics import print_diagnostic
from bitfold.commands.finished import decodes_to
from bitfold.commands.input_streams import ensure_regular_file, open_input
from bitfold.commands.job_runner import JobRunner
from bitfold.commands.jobs import Job
from bitfold.commands.naming import (
    get_original_extension,
    get_restored_path,
    select_image_extension,
)
from bitfold.commands.options import add_input_options, add_output_options
from bitfold.commands.stacks import restore_stack
from bitfold.errors import InputError, OutputError
from bitfold.file_io import arrays
from bitfold.file_io.content import IMAGE_SOURCE_FORMATS, Content
from bitfold.file_io.directories.index import DIRECTORY_SOURCE_FORMATS
from bitfold.file_io.permissions import FileStatus

# A member's header and its verified blocks, which are decoded lazily.
type DecodedMember = tuple[Header, Iterator[np.ndarray]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `bitfold decompress` to `parser`."""
    add_input_options(parser)
    add_output_options(parser, default="INPUT without .bf")
    parser.add_argument(
        "--salvage",
        action="store_true",
        help="keep every intact block of a damaged file, and list the gaps",
    )


def run(arguments: argparse.Namespace) -> int:
    """Restore every input in `arguments`, and return the exit status."""
    runner, names = JobRunner(arguments), UniqueNames(get_restored_path)
    return runner.run(lambda job: _decompress_job(runner, job, names))


@contextlib.contextmanager
def decode_members(
    runner: JobRunner, job: Job, stream: BinaryIO, status: FileStatus | None
) -> Iterator[Iterator[DecodedMember]]:
    """Yield an iterator over the members of a compressed input, each decoded with its own model.

    Args:
        runner: Supplies the models, the coding options and the progress bar.
        job: The input, for the progress bar.
        stream: Its bytes.
        status: Its file status, or None for a pipe.

    Raises:
        InputError: `stream` is a terminal.
    """
    if stream.isatty():
        raise InputError("compressed data is not read from a terminal")
    with runner.track_progress(job, status.stat.st_size if status else None) as starmap:

        def decode_blocks(member: Member) -> Iterator[np.ndarray]:
            yield from runner.resolver.resolve_codec(member.header).decode_member(
                member, starmap=starmap, **runner.coding_options
            )

        yield ((member.header, decode_blocks(member)) for member in Reader(stream).read_members())


def _decompress_job(runner: JobRunner, job: Job, names: UniqueNames) -> str | None:
    with open_input(job) as (stream, status):
        if not runner.arguments.salvage:
            with decode_members(runner, job, stream, status) as members:
                return _restore_members(runner, job, names, members, status)
        with ensure_regular_file(stream, status) as file:
            salvage = Salvage(file, runner.resolver, **runner.coding_options)
            summary = _restore_members(runner, job, names, salvage.decode_members(), status)
        if salvage.gaps:
            runner.report_failure(job.name, *salvage.gaps)
        return summary


def _restore_members(
    runner: JobRunner,
    job: Job,
    names: UniqueNames,
    members: Iterator[DecodedMember],
    status: FileStatus | None,
) -> str | None:
    header, blocks = next(members)
    layout, target = header.array, names.resolve_path(job, header)
    if layout is not None and layout.source_format in DIRECTORY_SOURCE_FORMATS:
        return restore_stack(
            runner, job, layout, blocks, status, lambda: _reject_further_members(members)
        )
    may_skip = runner.may_skip(job)
    if may_skip and job.source and target and decodes_to(job.source, target):
        runner.outputs.reserve_path(target)
        return None
    with runner.outputs.open_file(target, status, job.is_explicit, keep_identical=may_skip) as sink:
        if layout is None and target and job.is_explicit and _is_for_images(runner, header):
            blocks = _convert_to_extension(job, blocks, target)
        for member in itertools.chain([(header, blocks)], members):
            # Arrays can be concatenated in one file, but a reader would ignore a second image.
            if (
                target
                and member[0] is not header
                and (_needs_separate_output(header) or _needs_separate_output(member[0]))
            ):
                _reject_further_members(iter([member]))
            _write_member(job, sink, *member, target)
    if runner.outputs.is_unchanged(target):
        return None
    return f"restored as {target}" if target else "restored"


def _write_member(
    job: Job, sink: BinaryIO, header: Header, blocks: Iterator[np.ndarray], target: Path | None
) -> None:
    layout = header.array
    if layout is None:
        for block in blocks:
            sink.write(block.data)
            sink.flush()
    elif layout.source_format in DIRECTORY_SOURCE_FORMATS:
        raise OutputError("the file holds a directory, which needs a name: pass -o DIRECTORY")
    elif layout.source_format == "image":
        _write_image(
            job, sink, assemble_array(layout, blocks), select_image_extension(job, header, target)
        )
    elif layout.source_format == "image_file":
        from bitfold.file_io import images

        data = images.join_image_file(assemble_array(layout, blocks))
        blocks = iter([np.frombuffer(data, np.uint8)])
        for block in (
            _convert_to_extension(job, blocks, target) if target and job.is_explicit else blocks
        ):
            sink.write(block.data)
    else:
        arrays.write_array(sink, assemble_array(layout, blocks))


def _write_image(job: Job, sink: BinaryIO, content: Content, extension: str) -> None:
    from bitfold.file_io import images

    if dropped_metadata := images.write_image(sink, content, extension):
        print_diagnostic(
            f"{job.name}: a {extension} file cannot hold its {', '.join(dropped_metadata)}; "
            ".png can"
        )


def _is_for_images(runner: JobRunner, header: Header) -> bool:
    """Return whether a member of bytes was stored by an array model, or coded as its fallback."""
    codec, name = runner.resolver.resolve_codec(header), runner.arguments.model
    is_shipped = codec.file.identity.hex() in map(
        read_declared_identity, list_shipped_models().values()
    )
    return not codec.adapter.codes_bytes or (is_shipped and bool(name) and not is_public_name(name))


def _convert_to_extension(
    job: Job, blocks: Iterator[np.ndarray], target: Path
) -> Iterator[np.ndarray]:
    """Return `blocks`, converted if they are an image and `target` names another format."""
    original_extension = get_original_extension(job)
    if original_extension.lower() == target.suffix.lower():
        return blocks
    from bitfold.file_io import images

    first_blocks = list(itertools.islice(blocks, 1))
    if not first_blocks or images.matches_stored_format(
        first_blocks[0][:1024].tobytes(), target.suffix
    ):
        return itertools.chain(first_blocks, blocks)
    try:
        images.validate_extension(target.suffix)
        content = images.read_image(
            io.BytesIO(b"".join(block.data for block in (*first_blocks, *blocks)))
        )
    except (images.UnsupportedImageError, OutputError) as error:
        raise OutputError(
            f"the file cannot become {target.suffix} ({error}): "
            f"restore it under its own extension {original_extension}".rstrip()
        ) from error
    converted = io.BytesIO()
    _write_image(job, converted, content, target.suffix)
    return iter([np.frombuffer(converted.getvalue(), np.uint8)])


def _needs_separate_output(header: Header) -> bool:
    """Return whether a member cannot share an output file with another member."""
    layout = header.array
    return layout is not None and (
        header.approximate
        or layout.source_format in IMAGE_SOURCE_FORMATS + DIRECTORY_SOURCE_FORMATS
    )


def _reject_further_members(members: Iterator[DecodedMember]) -> None:
    if next(members, None):
        raise OutputError(
            "several compressed files are joined here, and an image or a directory among them "
            "needs an output of its own"
        )
