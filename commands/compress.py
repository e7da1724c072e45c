"""`bitfold compress`: codes each input as the symbols that its model takes, or else as bytes."""

import argparse
import contextlib
import io
import os
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any, BinaryIO, cast

import numpy as np

from bitfold.coding import container
from bitfold.coding.codec import Codec
from bitfold.coding.registry import list_family_options
from bitfold.commands import hints
from bitfold.commands.diagnostics import print_diagnostic
from bitfold.commands.fallback import is_compressible, load_fallback_codec
from bitfold.commands.input_streams import ensure_regular_file, open_input
from bitfold.commands.job_runner import ByteCounts, JobRunner
from bitfold.commands.jobs import SUFFIX, Job
from bitfold.commands.options import add_input_options, add_output_options
from bitfold.commands.reruns import RerunPolicy
from bitfold.commands.stacks import read_stack
from bitfold.errors import ConfigError, InputError, OutputError, wrap_write_errors
from bitfold.file_io import arrays
from bitfold.file_io.content import IMAGE_SOURCE_FORMATS, Content
from bitfold.file_io.permissions import PUBLIC, AccessLimit, FileStatus

_SPOOL_BYTES = 1 << 26  # A trial result beyond this size goes to a temporary file.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `bitfold compress` to `parser`."""
    add_input_options(parser)
    add_output_options(parser, default="INPUT.bf")
    parser.add_argument(
        "-u", "--update", action="store_true", help="redo the files that have changed"
    )
    add_argument = parser.add_argument_group("coding").add_argument
    add_argument("--coder", help=f"one of {', '.join(container.CODERS)} that fits the model")
    add_argument("--embed-model", action="store_true", help="include the model in each output file")
    add_argument = parser.add_argument_group("images, with -m (nothing else is lossy)").add_argument
    add_argument(
        "--max-error", type=int, metavar="E", help="the maximum absolute error of a sample"
    )
    add_argument("--quality", type=float, metavar="Q", help="a lossy model's rate, from 0 to 100")
    add_argument(
        "--psnr", type=float, metavar="DB", help="the smallest lossy file that reaches this PSNR"
    )


def run(arguments: argparse.Namespace) -> int:
    """Compress every input in `arguments`, and return the exit status."""
    for name, experiment in list_family_options().items():
        if arguments.model is None and getattr(arguments, name, None):
            raise ConfigError(
                f"--{name.replace('_', '-')} needs a model of images, and the shipped one is of "
                f"text: train one with experiment={experiment}, and pass it as -m"
            )
    runner = JobRunner(arguments, compressing=True)
    return runner.run(_Compressor(runner).compress)


class _Compressor:
    def __init__(self, runner: JobRunner) -> None:
        self._runner, self._arguments = runner, runner.arguments
        self._codec = runner.resolver.get_encoding_codec()
        option_names = ("coder", "max_error", "quality", "psnr")
        self._options = self._codec.options(
            **{name: getattr(runner.arguments, name) for name in option_names},
            **runner.coding_options,
        )
        self._stream_header = self._codec.build_header(
            self._options, embed_model=runner.arguments.embed_model
        )
        self._reruns = RerunPolicy(runner, self._codec, self._options)

    def compress(self, job: Job) -> ByteCounts | None:
        adapter = self._codec.adapter
        self._validate_input_name(job)
        if job.source and job.source.is_dir() and adapter.stacks_directories:
            return self._compress_stack(job)
        if self._reruns.skip_file(job, lambda file: self._read_content(job, file)):
            return None
        with open_input(job) as (stream, status), self._open_sink(job, status) as sink:
            if adapter.codes_bytes:
                source = _CountingStream(stream)
                size = status.stat.st_size if status else None
                self._write_member(job, sink, cast(BinaryIO, source), size)
                if job.source:
                    self._runner.print_hint(
                        hints.get_model_hint(job.source, bool(self._arguments.model))
                    )
                self._print_device_hint(source.byte_count)
                return ByteCounts(source.byte_count, sink.byte_count)
            with ensure_regular_file(stream, status) as file:
                size = os.fstat(file.fileno()).st_size
                if reason := self._try_write_symbols(job, sink, file, size):
                    method = self._write_bytes(job, sink, file, size)
                    print_diagnostic(f"{job.name}: stored byte for byte{method}: {reason}")
                return ByteCounts(size, sink.byte_count)

    def _print_device_hint(self, symbol_count: int) -> None:
        if self._codec.device != "cpu" and self._options.is_default_coder:
            self._runner.print_hint(hints.get_device_hint(self._codec.engine, symbol_count))

    def _validate_input_name(self, job: Job) -> None:
        """Reject an input that is already compressed, unless --force is set."""
        if self._arguments.force or job.target is None:
            return
        if job.source and job.source.suffix == SUFFIX and not (job.in_tree or job.is_explicit):
            raise InputError(
                f"its name ends in {SUFFIX} already: pass --force to compress it again"
            )

    def _compress_stack(self, job: Job) -> ByteCounts | None:
        stack = read_stack(self._runner, job, self._codec, self._reruns)
        if stack is None:
            return None
        with self._open_sink(job, stack.status, stack.limit) as sink:
            self._write_member(job, sink, stack.content, None)
            return ByteCounts(stack.input_bytes, sink.byte_count)

    def _try_write_symbols(self, job: Job, sink: Any, file: BinaryIO, size: int) -> str:
        """Write the array or image in `file` and return "", or return why it needs byte coding."""
        content = self._read_content(job, file)
        if isinstance(content, str):
            return content
        self._print_device_hint(content.symbols.size)
        if content.source_format not in IMAGE_SOURCE_FORMATS:
            self._write_member(job, sink, content, None)
            return ""
        if job.in_tree and self._codec.adapter.stacks_directories:
            self._runner.print_hint(hints.STACK_HINT)
        trial_output = io.BytesIO()
        self._write_member(job, trial_output, content, None)
        if trial_output.tell() - len(self._stream_header.model) > size:
            return f"its pixels would take more than the file's {size:,} bytes"
        sink.write(trial_output.getbuffer())
        return ""

    def _write_bytes(self, job: Job, sink: Any, file: BinaryIO, size: int) -> str:
        """Write `file`, with the shipped model if that is smaller. Return a phrase saying so."""
        if is_compressible(file, size):
            codec = load_fallback_codec(self._codec.device, self._codec.threads)
            with tempfile.SpooledTemporaryFile(_SPOOL_BYTES) as trial_output:
                file.seek(0)
                with wrap_write_errors("a temporary file (set TMPDIR)"):
                    self._write_member(job, trial_output, file, size, codec)
                if trial_output.tell() < size + len(container.pack_header(self._stream_header)):
                    trial_output.seek(0)
                    shutil.copyfileobj(trial_output, sink)
                    return ", compressed by the shipped model"
        file.seek(0)
        self._write_member(job, sink, file, size)
        return ""

    def _read_content(self, job: Job, file: BinaryIO) -> Content | str:
        """Return the symbols of `file`, or the reason why it must be coded as bytes.

        A model of arrays raises `InputError` for other files, except in a tree, where every file
        must be kept.
        """
        adapter, head = self._codec.adapter, file.read(arrays.HEAD_BYTES)
        file.seek(0)
        is_array = arrays.has_array_signature(head)
        if is_array and job.in_tree and arrays.is_gzipped(head):
            return "its gzip stream cannot be restored from the array"
        try:
            if is_array or not adapter.reads_image_files:
                data = np.memmap(file, mode="r") if head else b""
                content = arrays.parse_array(data, allow_trailer=True)
            else:
                from bitfold.file_io import images

                try:
                    if self._codec.engine.lossy or self._options.max_error:
                        content = images.read_image(file, approximate=True)
                    else:
                        data = images.read_image_bytes(file)
                        content = images.split_image_file(
                            data, expand_palette=adapter.expands_palettes
                        )
                except images.UnsupportedImageError as error:
                    if adapter.stores_other_files or images.is_image_file(head):
                        return str(error)
                    raise InputError(f"expected a .npy, IDX or image file, and {error}") from error
            adapter.reshape_to_rows(content.symbols)
        except InputError as error:
            if not (is_array if adapter.stores_other_files else job.in_tree):
                raise
            return str(error)
        return content

    def _write_member(
        self,
        job: Job,
        sink: Any,
        source: BinaryIO | Content,
        size: int | None,
        fallback: Codec | None = None,
    ) -> None:
        codec = fallback or self._codec
        content = source if isinstance(source, Content) else None
        if content is not None:
            size = content.symbols.size * self._codec.symbol_dtype.itemsize
        with self._runner.track_progress(job, size) as starmap:
            codec.write(
                sink,
                source,
                fallback.options() if fallback else self._options,
                embed_model=self._arguments.embed_model and not fallback,
                source_digest=self._reruns.compute_source_digest(job, content, codec),
                starmap=starmap,
            )

    @contextlib.contextmanager
    def _open_sink(
        self, job: Job, input_status: FileStatus | None, limit: AccessLimit = PUBLIC
    ) -> Iterator["_CountingStream"]:
        with self._runner.outputs.open_file(
            job.target, input_status, job.is_explicit, limit=limit
        ) as sink:
            if sink.isatty() and not self._arguments.force:
                raise OutputError("compressed data is not written to a terminal without --force")
            yield _CountingStream(sink)


class _CountingStream:
    """Wraps a stream, and counts the bytes that are read or written."""

    def __init__(self, stream: BinaryIO) -> None:
        self.byte_count, self._stream = 0, stream

    def read(self, size: int) -> bytes:
        data = self._stream.read(size)
        self.byte_count += len(data)
        return data

    def write(self, data: bytes) -> None:
        self.byte_count += len(data)
        self._stream.write(data)
