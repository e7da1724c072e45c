"""Implements `bitfold.open`, and the file object that it returns for reading."""

import atexit
import builtins
import contextlib
import io
import operator
import os
import weakref
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, BinaryIO

from bitfold.coding import container
from bitfold.coding.codec import Codec
from bitfold.coding.container import Frame, Header, Member
from bitfold.coding.container.block_index import (
    BlockIndex,
    ErrorCachingIterator,
    validate_byte_stream,
)
from bitfold.coding.file_object.output_file import open_output
from bitfold.coding.file_object.writer import BinaryWriter, TextWriter
from bitfold.coding.model_resolver import ModelResolver
from bitfold.errors import ConfigError, InputError
from bitfold.file_io.paths import PathLike
from bitfold.file_io.permissions import PUBLIC

_MODES = {action + suffix for action in "rwxa" for suffix in ("", "b", "t")}
_PATH_TYPES = (str, bytes, os.PathLike)
_EMPTY = memoryview(b"")
_WRITERS: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # To their process.


def open(
    path: PathLike | BinaryIO,
    mode: str = "rb",
    *,
    model: Codec | PathLike | None = None,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    coder: str | None = None,
    given: Any = None,
    embed_model: bool = False,
    allow_import: Collection[str] = (),
) -> IO[Any]:
    """Open a compressed file of bytes, as `gzip.open` does.

    Reading decodes only the blocks that it needs. `flush` ends the current block, so that all data
    written so far survives the death of the process. Appending to a path first removes the
    incomplete frame that a killed writer left.

    Args:
        path: A path, or a binary file object, which is left open.
        mode: "r", "w", "x" or "a", then "b" (the default) or "t".
        model: A `Codec`, or whatever `-m` takes. None selects the shipped or the embedded model.
        encoding: As for `io.TextIOWrapper`, in text mode only.
        errors: As for `io.TextIOWrapper`, in text mode only.
        newline: As for `io.TextIOWrapper`, in text mode only.
        coder: The entropy coder to write with, or None for the model's default.
        given: The side information of a conditional model.
        embed_model: Whether the header holds the model. A file that is opened by path then grants
            no more access than the model's file does.
        allow_import: The modules from which a user-defined model class may be imported.

    Returns:
        A binary or text file object.

    Raises:
        InputError: An argument is invalid, or the file cannot be read.
        ConfigError: The model does not code bytes, or does not support `coder`.
        OutputError: The file cannot be written, is the model, or another writer has it open.
        FormatError: The file to append to is foreign, or has damage other than truncation.
    """
    if mode not in _MODES:
        raise InputError(f"the mode must be r, w, x or a, then b or t, and is {mode!r}")
    is_text = mode.endswith("t")
    if not is_text and (encoding, errors, newline) != (None, None, None):
        raise InputError(f"encoding, errors and newline need a text mode, such as {mode[0]}t")
    if is_text:
        encoding = io.text_encoding(encoding)
        try:  # Validate these before the file is truncated.
            io.TextIOWrapper(io.BytesIO(), encoding, errors, newline)
        except (LookupError, ValueError) as error:
            raise InputError(str(error)) from error
    resolver = ModelResolver(model, allow_import=allow_import)
    with contextlib.ExitStack() as resources:
        if mode[0] == "r":
            raw = _Reader(_open_input(path, resources), resolver, given, resources.pop_all())
            reader = io.BufferedReader(raw)
            return io.TextIOWrapper(reader, encoding, errors, newline) if is_text else reader
        codec = resolver.get_encoding_codec()
        if not codec.adapter.codes_bytes:
            raise ConfigError(f"open needs a model of bytes, and {codec.name} codes arrays")
        options = codec.options(coder=coder, given=given)
        header = codec.build_header(options, embed_model=embed_model)
        options = replace(options, payload_version=header.payload_version)
        if isinstance(path, _PATH_TYPES):
            output_path = Path(os.fsdecode(path))
            resolver.check_model_preserved(output_path)
            real_path = Path(os.path.realpath(output_path))  # A symbolic link is followed.
            limit = resolver.get_access_limit(real_path) if embed_model else PUBLIC
            sink, offset = open_output(output_path, mode[0], limit, resources)
        else:
            sink, offset = _validate_file_object(path, "write"), 0
        binary: Any = BinaryWriter(sink, header, codec, options, offset, resources)
    file: IO[Any] = TextWriter(binary, encoding, errors, newline) if is_text else binary
    _WRITERS[file] = os.getpid()
    return file


@atexit.register
def _close_writers() -> None:
    """Close writers at exit. Closing imports modules, which fails during finalization."""
    with contextlib.ExitStack() as exit_stack:
        for file, process_id in list(_WRITERS.items()):
            if process_id == os.getpid():
                exit_stack.callback(file.close)


class _Reader(io.RawIOBase):
    """Holds one decoded block. A pipe is read in order, and a file through its index."""

    def __init__(
        self,
        source: BinaryIO,
        resolver: ModelResolver,
        side_information: Any,
        resources: contextlib.ExitStack,
    ) -> None:
        self.name, self.mode = getattr(source, "name", ""), "rb"
        self._resolver, self._side_information, self._resources = (
            resolver,
            side_information,
            resources,
        )
        seekable = hasattr(source, "seekable") and source.seekable()
        self._index = BlockIndex(source) if seekable else None
        self._sequential_blocks = ErrorCachingIterator(self._decode_in_order(source))
        self._block, self._block_offset, self._offset = _EMPTY, 0, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._index is not None

    def tell(self) -> int:
        return self._offset

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if self._index is None:
            raise io.UnsupportedOperation("a pipe cannot seek")
        offset = operator.index(offset)
        if whence != os.SEEK_SET:
            offset += self._offset if whence == os.SEEK_CUR else self._index.get_size()
        if offset < 0:
            raise InputError(f"cannot seek to {offset}, before the start")
        self._offset = offset
        return offset

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        data = self._read_from_block(len(target))
        target[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self._read_from_block(container.MAX_BLOCK_BYTES), b""))

    def close(self) -> None:
        super().close()
        self._resources.close()

    def _read_from_block(self, count: int) -> memoryview:
        """Return up to `count` bytes, from one block."""
        if not 0 <= self._offset - self._block_offset < len(self._block):
            if self._index is None:
                self._block, self._block_offset = (
                    next(self._sequential_blocks, _EMPTY),
                    self._offset,
                )
            elif location := self._index.locate_block(self._offset):
                self._block = self._decode_frame(location.header, self._index.read_frame(location))
                self._block_offset = location.offset
        start = self._offset - self._block_offset
        data = self._block[start : start + count]
        self._offset += len(data)
        return data

    def _decode_in_order(self, source: BinaryIO) -> Iterator[memoryview]:
        for member in container.Reader(source).read_members():
            validate_byte_stream(member.header)
            for frame in member.frames:
                yield self._decode_frame(member.header, frame)

    def _decode_frame(self, header: Header, frame: Frame) -> memoryview:
        (block,) = self._resolver.resolve_codec(header).decode_member(
            Member(header, iter([frame])), given=self._side_information
        )
        return block.data


def _open_input(path: Any, resources: contextlib.ExitStack) -> Any:
    if not isinstance(path, _PATH_TYPES):
        return _validate_file_object(path, "read")
    try:
        return resources.enter_context(builtins.open(path, "rb"))
    except OSError as error:
        raise InputError(f"cannot open {os.fsdecode(path)}: {error.strerror}") from error


def _validate_file_object(file: Any, method_name: str) -> Any:
    if isinstance(file, io.TextIOBase) or not hasattr(file, method_name):
        raise InputError(f"expected a path or a binary file, and found {type(file).__name__}")
    return file
