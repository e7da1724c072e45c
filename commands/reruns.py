"""What `compress -r` and `compress -u` do with an existing output: skip, replace or keep it."""

import hashlib
import mmap
import re
import zlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np

from bitfold.coding.codec import Codec
from bitfold.coding.container import MAGIC, Header, Member, Reader
from bitfold.coding.container.header import FORMAT_VERSION
from bitfold.coding.default_coder import is_selectable
from bitfold.coding.engine import Options
from bitfold.coding.store.model_file import read_declared_identity
from bitfold.coding.store.model_names import list_shipped_models
from bitfold.commands.finished import decodes_to, holds_directory, matches_prefix
from bitfold.commands.job_runner import JobRunner
from bitfold.commands.jobs import Job
from bitfold.errors import BitfoldError, DamagedFileError, FormatError, OutputError
from bitfold.file_io.content import Content
from bitfold.file_io.permissions import (
    PUBLIC,
    AccessLimit,
    FileStatus,
    copy_attributes,
    read_status,
)

_DIGEST_BYTES = 8
_MEMBER_START = re.compile(re.escape(MAGIC) + b"[\x01-%c]" % FORMAT_VERSION)

# Returns the symbols that a model of arrays codes for a file, or why it is coded as bytes.
type ContentReader = Callable[[BinaryIO], Content | str]


class RerunPolicy:
    """Compares existing outputs with their inputs and with the options of this run.

    Args:
        runner: The running command.
        codec: The model that `-m` names.
        options: Its coding options.
    """

    def __init__(self, runner: JobRunner, codec: Codec, options: Options) -> None:
        self._runner, self._codec, self._options = runner, codec, options
        self._is_approximate = codec.engine.lossy or options.max_error > 0

    def compute_source_digest(
        self, job: Job, content: Content | None, codec: Codec | None = None
    ) -> bytes:
        """Return the `source_digest` to pass to `Codec.write`.

        It is empty outside `-r` and `-u`, and where the header and the checksums already identify
        the input and the options.

        Args:
            job: The input.
            content: Its symbols, or None if it is coded as bytes.
            codec: The model that writes the file, if it is not the one that `-m` names.
        """
        is_fallback = codec is not None and codec.file.identity != self._codec.file.identity
        is_needed = is_fallback or self._is_approximate or self._options.given is not None
        may_rerun = job.in_tree or self._runner.arguments.update
        return self._hash_request(content) if is_needed and may_rerun else b""

    def validate_target(self, job: Job) -> Header | None:
        """Return the first header of the existing output, if this run may skip or update it.

        Returns:
            None if there is no such output, or if its first header or frame is damaged.

        Raises:
            OutputError: The output is not a bitfold file, or has another model, coder or fidelity.
        """
        if not (self._runner.may_skip(job) and job.target and job.target.is_file()):
            return None
        try:
            with job.target.open("rb") as stream:
                header = next(Reader(stream).read_members()).header
        except DamagedFileError:
            return None
        except FormatError as error:
            raise OutputError(
                f"{job.target} exists ({error}): remove it, or pass --force"
            ) from error
        if not self._is_compatible(header):
            raise OutputError(
                f"{job.target} exists, from other options or the model {header.model_label}: "
                "repeat those, or pass --force"
            )
        return header

    def skip_file(self, job: Job, read_content: ContentReader) -> bool:
        """Keep the existing output of a file if its content and options match. Return whether so.

        Raises:
            OutputError: As `validate_target`, or `--update` would discard data held only there.
        """
        header, source, target = self.validate_target(job), job.source, job.target
        if header and source and target and self._matches_file(target, source, read_content):
            self._keep_output(target, read_status(source), PUBLIC)
            return True
        is_update = self._runner.arguments.update and self._runner.may_skip(job)
        if is_update and target and target.is_file():
            _validate_replaceable(target, source)
        return False

    def skip_content(
        self, job: Job, content: Content, status: FileStatus, limit: AccessLimit
    ) -> bool:
        """Keep the existing output if it holds `content` with these options. Return whether so.

        A kept output gets the attributes `status`, restricted by `limit`.
        """
        if not (self._runner.may_skip(job) and job.target and job.target.is_file()):
            return False
        with job.target.open("rb") as stream:
            members = Reader(stream).read_members()
            if not self._matches_content(next(members), content) or next(members, None):
                return False
        self._keep_output(job.target, status, limit)
        return True

    def _keep_output(self, target: Path, status: FileStatus, limit: AccessLimit) -> None:
        self._runner.outputs.reserve_path(target)
        if not target.is_symlink():
            copy_attributes(target, status, limit=limit & self._runner.get_model_limit(target))

    def _matches_file(self, target: Path, source: Path, read_content: ContentReader) -> bool:
        if not source.is_file():
            return False
        try:
            with target.open("rb") as stream, source.open("rb") as file:
                members = Reader(stream).read_members()
                member = next(members)
                if member.header.array is not None:
                    content = read_content(file)
                    return (
                        isinstance(content, Content)
                        and self._matches_content(member, content)
                        and next(members, None) is None
                    )
                if not self._matches_stream(member, file, read_content):
                    return False
                for member in members:
                    if not (self._is_compatible(member.header) and matches_prefix([member], file)):
                        return False
                return not file.read(1)
        except (OSError, BitfoldError):
            return False

    def _matches_stream(self, member: Member, file: BinaryIO, read_content: ContentReader) -> bool:
        """Return whether this run would code `file` as bytes, and `member` holds a prefix of it."""
        header = member.header
        if header.source_digest:
            if header.source_digest != self._hash_request(None):
                return False
        elif self._codec.adapter.codes_bytes:
            if self._options.given is not None:
                return self._encodes_to(member, file)
        elif self._is_approximate or header.identity != self._codec.file.identity:
            if isinstance(read_content(file), Content):
                return False
            file.seek(0)
        return matches_prefix([member], file)

    def _matches_content(self, member: Member, content: Content) -> bool:
        header, expected = member.header, self._codec.build_header(self._options, content)
        if (header.array, header.max_error) != (expected.array, expected.max_error):
            return False
        if header.source_digest:
            if header.source_digest != self._hash_request(content):
                return False
            if header.approximate:  # The digest covers the symbols.
                return True
        elif header.approximate or self._options.given is not None:
            return self._encodes_to(member, content)
        options = replace(self._options, coder=header.coder)
        blocks = (block for block, _ in self._codec.split_blocks(content, options))
        for frame in member.frames:
            if (block := next(blocks, None)) is None or not frame.matches_checksum(
                zlib.crc32(block.data)
            ):
                return False
        return next(blocks, None) is None

    def _encodes_to(self, member: Member, source: BinaryIO | Content) -> bool:
        """Encode again and compare: without a digest, a header lacks `given` and `quality`."""
        settings = replace(self._options, coder=member.header.coder)
        for block, options in self._codec.split_blocks(source, settings):
            frame = next(member.frames, None)
            if frame is None or frame.block != self._codec.encode_block(block, options)[0]:
                return False
        return next(member.frames, None) is None

    def _is_compatible(self, header: Header) -> bool:
        """Return whether `header` has the model, coder, embedding and losslessness of this run."""
        if header.identity != self._codec.file.identity:
            # A model of arrays falls back on a shipped model for a file that it cannot code.
            return (
                header.array is None
                and not self._codec.adapter.codes_bytes
                and header.identity.hex()
                in map(read_declared_identity, list_shipped_models().values())
            )
        return (
            is_selectable(header.coder, self._options)
            and bool(header.model) == self._runner.arguments.embed_model
            and (header.array is None or header.approximate == self._is_approximate)
        )

    def _hash_request(self, content: Content | None) -> bytes:
        """Hash the model, the options and, where the checksums cover other values, the symbols."""
        options = self._options
        settings = f"{options.coder} {options.max_error} {options.quality} {options.psnr}\n"
        digest = hashlib.sha256(self._codec.file.identity + settings.encode())
        symbols = content.symbols if content is not None and self._is_approximate else None
        for array in (options.given, symbols):
            if array is not None:
                digest.update(f"{array.dtype.str} {array.shape}\n".encode())
                digest.update(np.ascontiguousarray(array).data)
        return digest.digest()[:_DIGEST_BYTES]


def _validate_replaceable(target: Path, source: Path | None) -> None:
    """Raise `OutputError` unless `target` holds just one version of one file, or a prefix of it."""
    if source is not None and decodes_to(target, source, allow_prefix=True):
        return
    with target.open("rb") as stream:
        if holds_directory(target):
            cause = "a directory"
        elif _has_several_members(stream):
            cause = "appended members"
        else:
            return
    raise OutputError(
        f"{target} holds {cause}, which --update would discard: decompress it first, or pass "
        "--force"
    )


def _has_several_members(stream: BinaryIO) -> bool:
    try:
        return any(index > 0 for index, _ in enumerate(Reader(stream).read_members()))
    except FormatError:  # A member after the damage can still be salvaged.
        with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _MEMBER_START.search(data, 1) is not None
