"""The binary and text file objects that `bitfold.open` returns for writing."""

import contextlib
import io
import os
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from bitfold.coding import container
from bitfold.coding.codec import Codec
from bitfold.coding.engine import Options
from bitfold.coding.kernels.fork_safety import ForkSafeLock
from bitfold.errors import OutputError, wrap_write_errors


class BinaryWriter(io.BufferedIOBase):
    """Writes one member. Without `flush`, its blocks are full, as those of `compress` are.

    Args:
        sink: The output stream, to which the header is written at once.
        header: The member's header.
        codec: A model of bytes.
        options: The result of `Codec.options`.
        offset: The uncompressed size in bytes of the members before this one.
        resources: Its callbacks move to the writer, which runs them on `close`.

    Raises:
        OutputError: The header cannot be written.
    """

    def __init__(
        self,
        sink: BinaryIO,
        header: container.Header,
        codec: Codec,
        options: Options,
        offset: int,
        resources: contextlib.ExitStack,
    ) -> None:
        self.name, self.mode = getattr(sink, "name", ""), "wb"
        self._sink, self._codec, self._options = sink, codec, options
        self._pending, self._offset = bytearray(), offset
        self._lock, self._owner_pid = ForkSafeLock(), os.getpid()
        self._is_flush_suppressed = False
        self._is_valid = False  # False after a failed write: the file must not get an end mark.
        self._resources = contextlib.ExitStack()
        with self._wrap_errors():
            self._frames = container.Writer(sink, header)
            self._flush_sink()  # Otherwise a forked child would inherit the header in a buffer.
        self._is_valid, self._resources = True, resources.pop_all()

    def __del__(self) -> None:
        if not self.is_inherited:
            super().__del__()

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child's copy, which only an explicit call may flush or close."""
        return os.getpid() != self._owner_pid

    def writable(self) -> bool:
        return True

    def seekable(self) -> bool:
        """As with gzip. A text file asks this before `tell`, to place its byte-order mark."""
        return True

    def tell(self) -> int:
        return self._offset

    def write(self, data: Any) -> int:
        view = memoryview(data)
        remainder = (
            view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())
        )
        with self._lock:
            self._validate_state("write to")
            self._is_valid = False
            while remainder:
                block_bytes = self._codec.adapter.get_stream_block_bytes(self._options.coder)
                free_bytes = block_bytes - len(self._pending)
                self._pending += remainder[:free_bytes]
                if len(remainder) >= free_bytes:
                    self._write_block(self._encode_pending())
                remainder = remainder[free_bytes:]
            self._is_valid, self._offset = True, self._offset + view.nbytes
        return view.nbytes

    def flush(self) -> None:
        """End the current block and pass it to the operating system, so that it survives a kill.

        Raises:
            OutputError: The block cannot be written, or an earlier write failed.
        """
        with self._lock:
            if not self._is_flush_suppressed:
                self._validate_state("flush")
                self._flush_pending()

    def close(self) -> None:
        with self._lock:
            if self.closed:
                return
            with self._wrap_errors(), self._resources, self.suppress_flush():
                try:
                    if self._is_valid:
                        self._flush_pending()
                        self._frames.close()
                        self._flush_sink()
                finally:
                    super().close()

    @contextlib.contextmanager
    def suppress_flush(self) -> Iterator[None]:
        """Make `flush` a no-op, for a call into `io` that flushes as a side effect."""
        with self._lock:
            previous, self._is_flush_suppressed = self._is_flush_suppressed, True
            try:
                yield
            finally:
                self._is_flush_suppressed = previous

    def _validate_state(self, operation: str) -> None:
        if self.closed:
            raise ValueError(f"{operation} closed file")
        if not self._is_valid:
            raise OutputError(
                f"cannot {operation} {self.name or 'the file'}: an earlier write failed or was "
                "interrupted"
            )

    def _flush_pending(self) -> None:
        if not self._pending:
            return
        self._is_valid = False  # A signal handler must not write while the block is encoded.
        try:
            encoded = self._encode_pending()
        except BaseException:  # Such as KeyboardInterrupt. The data is still pending, for `close`.
            self._is_valid = True
            raise
        self._write_block(encoded)
        self._is_valid = True

    def _encode_pending(self) -> tuple[container.Block, int]:
        symbols = np.frombuffer(bytes(self._pending), np.uint8)
        return self._codec.encode_block(symbols, self._options)

    def _write_block(self, encoded: tuple[container.Block, int]) -> None:
        with self._wrap_errors():
            self._frames.write_block(*encoded)
            self._flush_sink()
        self._pending = bytearray()

    def _flush_sink(self) -> None:
        if hasattr(self._sink, "flush"):
            self._sink.flush()

    def _wrap_errors(self) -> contextlib.AbstractContextManager[None]:
        return wrap_write_errors(self.name or "the file")


class TextWriter(io.TextIOWrapper):
    """A text layer over a `BinaryWriter`, on which only a requested flush ends a block.

    `io.TextIOWrapper` also flushes in each method that is overridden here.
    """

    buffer: Any

    def __del__(self) -> None:
        with contextlib.suppress(ValueError):  # The buffer is detached.
            if self.buffer is not None and not self.buffer.is_inherited:
                super().__del__()

    def tell(self) -> int:
        with self.buffer.suppress_flush():
            return super().tell()

    def seek(self, cookie: int, whence: int = os.SEEK_SET, /) -> int:
        with self.buffer.suppress_flush():
            return super().seek(cookie, whence)

    def reconfigure(self, **settings: Any) -> None:
        with self.buffer.suppress_flush():
            super().reconfigure(**settings)

    def detach(self) -> Any:
        with self.buffer.suppress_flush():
            return super().detach()

    def close(self) -> None:
        with self.buffer.suppress_flush():
            super().close()
