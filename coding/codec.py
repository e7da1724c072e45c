"""`Codec`: compresses and decompresses data with one frozen model."""

import io
import itertools
import math
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from bitfold.coding import container
from bitfold.coding.adapters import inputs
from bitfold.coding.container import ArrayLayout, Block, Frame, Header, Member
from bitfold.coding.default_coder import select_coder
from bitfold.coding.engine import Options
from bitfold.coding.engines import provenance
from bitfold.coding.registry import FAMILIES
from bitfold.coding.store.model_file import ModelFile
from bitfold.errors import (
    DamagedFileError,
    DeviceError,
    FormatError,
    InputError,
    ModelError,
    WrongModelError,
)
from bitfold.file_io.content import Content

# Like `itertools.starmap`: lazy and in order. A cluster supplies a distributed version.
type Starmap = Callable[[Callable[..., Any], Iterable[tuple[Any, ...]]], Iterator[Any]]


class Codec:
    """Compresses and restores data with one model. It is thread-safe, and can be pickled.

    Args:
        model_file: The stored model.
        device: `cpu`, `cuda` or `cuda:N`.
        threads: The maximum number of threads, or None for all cores.

    Raises:
        ModelError: The model's arguments or weights are not valid.
        DeviceError: `device` is not available.
    """

    def __init__(
        self, model_file: ModelFile, device: str = "cpu", threads: int | None = None
    ) -> None:
        self._max_thread_count = inputs.validate_optional_count(threads, "threads")
        self.file, self.device = model_file, validate_device(str(device))
        self.engine = model_file.create_engine(self.device)
        self.adapter = FAMILIES[model_file.family].adapter(self.engine)
        self.symbol_dtype = self.adapter.symbol_dtype

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self.file.strip_weights(), self.device, self._max_thread_count
        return type(self), arguments, getattr(self.engine, "origin", None)

    def __setstate__(self, origin: Any) -> None:
        self._get_records_engine().origin = origin  # pickle does not call this for None.

    def __repr__(self) -> str:
        return f"Codec({self.name}, device={self.device!r})"

    @property
    def name(self) -> str:
        """The model's identity, and its public name or family."""
        return f"{self.file.identity.hex()} ({self.file.public_name or self.file.family})"

    @property
    def threads(self) -> int:
        """The number of threads that code a block: all cores of this process, unless limited."""
        core_count = (
            len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        )
        return min(self._max_thread_count or core_count or 1, core_count or 1)

    def compress(self, data: Any, **options: Any) -> bytes:
        """Return `data` as a complete compressed file.

        Args:
            data: Bytes for a byte model, or an integer array or tensor for the other models.
            **options: Any of `coder`, `max_error`, `quality`, `psnr`, `given` and `batch_size`.

        Raises:
            InputError: The type, shape or values of `data` do not fit the model.
            ConfigError: An option is unknown, or does not fit the model.
        """
        sink = io.BytesIO()
        self.write(sink, self.adapter.convert_input(data), self.options(**options))
        return sink.getvalue()

    def decompress(self, blob: bytes, *, given: Any = None, batch_size: int | None = None) -> Any:
        """Restore the compressed file `blob`.

        Args:
            blob: One or more members.
            given: The side information that was passed to `compress`, for a conditional model.
            batch_size: The number of items per network call. It never changes the result.

        Returns:
            Bytes, or a numpy array of the original shape and dtype. Several members give their
            concatenated bytes, or a list if any holds an array.

        Raises:
            FormatError: `blob` is not a compressed file, or is damaged.
            WrongModelError: It was written with another model.
        """
        members = container.Reader(io.BytesIO(inputs.to_bytes(blob))).read_members()
        restored_members = [
            self.restore_member(member, given=given, batch_size=batch_size) for member in members
        ]
        results = [
            restored.symbols if isinstance(restored, Content) else restored
            for restored in restored_members
        ]
        if len(results) == 1:
            return results[0]
        if any(isinstance(restored, Content) for restored in restored_members):
            return results
        return b"".join(map(bytes, results))

    def compress_records(self, records: Sequence[bytes], *, check: bool = True) -> list[bytes]:
        """Compress each record independently, with no header.

        Args:
            records: The records, of at most 8 MiB each.
            check: Whether to append 4 bytes that detect corruption and identify the model.

        Raises:
            InputError: A record is too long, or the model is not of the family `records`.
            ModelError: `check` is False, and the model's path has named other models of its run.
        """
        compressed_records: list[bytes] = self._get_records_engine().compress_records(
            inputs.to_records(records), check=check, threads=self.threads
        )
        return compressed_records

    def decompress_records(self, records: Sequence[bytes], *, check: bool = True) -> list[bytes]:
        """Restore `records` from `compress_records`, which must have had the same `check`.

        Raises:
            DamagedFileError: A record is damaged, or was written with another model.
        """
        restored: list[bytes] = self._get_records_engine().decompress_records(
            inputs.to_records(records), check=check, threads=self.threads
        )
        return restored

    def options(self, **options: Any) -> Options:
        """Validate the `options` of `compress` against the model, or raise `ConfigError`."""
        family = self.file.family
        return inputs.build_options(
            self.engine, family, FAMILIES[family].options, self.threads, **options
        )

    def build_header(
        self,
        options: Options,
        content: Content | None = None,
        *,
        embed_model: bool = False,
        source_digest: bytes = b"",
    ) -> Header:
        """Build the header of a member.

        Args:
            options: The result of `Codec.options`.
            content: The input array, or None for a stream of bytes.
            embed_model: Whether the header holds the stripped model file.
            source_digest: A digest of the input. If it is not empty, the header records it
                together with `options.quality` and `options.psnr`.

        Returns:
            The header that `write` writes for the same arguments.
        """
        shape = None if content is None else content.symbols.shape
        header = Header(
            self.file.identity,
            options.coder,
            model_name=self.file.public_name,
            probe=provenance.get_header_probe(self.file, self.engine),
            payload_version=self.engine.select_payload_version(shape, options),
        )
        if embed_model:
            header = replace(header, model=self.file.strip_weights().to_bytes())
        if source_digest:
            header = replace(
                header, source_digest=source_digest, quality=options.quality, psnr=options.psnr
            )
        if content is None:
            return header
        symbols = content.symbols
        layout = ArrayLayout(symbols.dtype, symbols.shape, content.source_format, content.metadata)
        return replace(header, array=layout, max_error=options.max_error, lossy=self.engine.lossy)

    def split_blocks(
        self, source: BinaryIO | Content, options: Options
    ) -> Iterator[tuple[np.ndarray, Options]]:
        """Split `source` into blocks.

        Each block is a private copy, so a change to the source array during coding cannot make a
        payload disagree with its checksum.

        Args:
            source: A stream of bytes, or an array.
            options: The result of `Codec.options`.

        Returns:
            A lazy iterator of blocks of shape (rows, *row_shape), each with its own options.

        Raises:
            InputError: The array's shape or values do not fit the model. The call checks the full
                array, and the iterator checks each copy again.
        """
        shape = source.symbols.shape if isinstance(source, Content) else None
        version = self.engine.select_payload_version(shape, options)
        return self.adapter.split_blocks(source, replace(options, payload_version=version))

    def write(
        self,
        sink: BinaryIO,
        source: BinaryIO | Content,
        options: Options,
        *,
        embed_model: bool = False,
        source_digest: bytes = b"",
        starmap: Starmap = itertools.starmap,
    ) -> None:
        """Compress `source` into one member, a block at a time.

        Args:
            sink: The output stream.
            source: A stream of bytes, or an array. A model that does not code bytes stores a
                stream uncompressed.
            options: The result of `Codec.options`.
            embed_model: See `build_header`.
            source_digest: See `build_header`.
            starmap: Runs `encode_block` on each block, lazily and in order.

        Raises:
            InputError: The array's shape or values do not fit the model.
            ModelError: The model failed, or a payload of a user-defined model does not decode.
        """
        content = source if isinstance(source, Content) else None
        source, options = select_coder(
            self.engine, source, options, codes_bytes=self.adapter.codes_bytes
        )
        blocks = self.split_blocks(source, options)
        header = self.build_header(
            options, content, embed_model=embed_model, source_digest=source_digest
        )
        if content is None and not self.adapter.codes_bytes:
            encoded_blocks: Iterator[tuple[Block, int]] = (
                _store_block(block) for block, _ in blocks
            )
        else:
            encoded_blocks = starmap(self.encode_block, blocks)
        writer = container.Writer(sink, header)
        for block, checksum in encoded_blocks:
            writer.write_block(block, checksum)
        writer.close()

    def encode_block(self, symbols: np.ndarray, options: Options) -> tuple[Block, int]:
        """Return the block of `symbols`, stored if coding would expand it, and its content's
        CRC-32.

        Args:
            symbols: A block of shape (rows, *row_shape) from `split_blocks`.
            options: That block's options.

        Raises:
            ModelError: The model failed, or exceeded `options.max_error`.
        """
        encoded = self.engine.encode(symbols, options)
        if len(encoded.payload) >= symbols.nbytes:
            return _store_block(symbols)
        if self.file.model_class is not None:
            from bitfold.coding.engines.verification import verify_payload  # Imports torch.

            verify_payload(self.engine, self.file, self.device, encoded.payload, symbols, options)
        restored = symbols
        if encoded.restored is not None:
            restored = np.ascontiguousarray(encoded.restored, symbols.dtype)
            max_error = (np.maximum(restored, symbols) - np.minimum(restored, symbols)).max()
            if max_error > options.max_error:
                raise ModelError(
                    f"the model made an error of {max_error}; expected at most "
                    f"max_error={options.max_error}"
                )
        # A lossy encoder need not synthesize the pixels, so its payload has its own checksum.
        checksum = zlib.crc32(encoded.payload if self.engine.lossy else restored.data)
        return Block(len(symbols), False, encoded.payload), checksum

    def restore_member(self, member: Member, **decode_options: Any) -> bytes | Content:
        """Return all of `member`, with the keywords and the errors of `decode_member`."""
        blocks, layout = self.decode_member(member, **decode_options), member.header.array
        return (
            b"".join(block.data for block in blocks)
            if layout is None
            else assemble_array(layout, blocks)
        )

    def decode_member(
        self,
        member: Member,
        *,
        given: Any = None,
        batch_size: int | None = None,
        starmap: Starmap = itertools.starmap,
    ) -> Iterator[np.ndarray]:
        """Lazily decode and verify the blocks of `member`, each of shape (rows,
        *row_shape).

        Args:
            member: A header and its frames.
            given: The side information of a conditional model.
            batch_size: The number of items per network call.
            starmap: Runs `decode_frame` on each frame, lazily and in order.

        Raises:
            WrongModelError: The member was written with another model.
            FormatError: It is damaged, or has a newer payload version.
        """
        header = member.header
        self._validate_identity(header)
        if header.payload_version > self.engine.max_payload_version:
            raise FormatError(
                f"payload version {header.payload_version} of the family {self.file.family} is "
                f"newer than this bitfold reads (at most {self.engine.max_payload_version}): "
                "upgrade it"
            )
        if not self._is_header_compatible(header):
            raise DamagedFileError("the header does not fit the model")
        options = Options(
            header.coder,
            header.max_error,
            given=inputs.validate_side_information(given, self.engine),
            threads=self.threads,
            batch_size=inputs.validate_optional_count(batch_size, "batch_size"),
            payload_version=header.payload_version,
            writer_model_name=header.model_name,
            writer_probe=header.probe,
        )
        row_shape = None
        if header.array is not None:
            row_shape = self.engine.get_layout(header.array.shape)[1:]
            options = self.adapter.reshape_side_information(options, header.array.shape)
        jobs = (
            (
                frame,
                row_shape,
                self.adapter.slice_side_information(
                    options, frame.first_row, frame.block.row_count
                ),
            )
            for frame in member.frames
        )
        return starmap(self.decode_frame, jobs)

    def decode_frame(
        self, frame: Frame, row_shape: tuple[int, ...] | None, options: Options
    ) -> np.ndarray:
        """Decode and verify the block in `frame`.

        Args:
            frame: A frame whose own checksum has been verified.
            row_shape: The shape of a row of the array, or None for a stream of bytes.
            options: The block's options.

        Raises:
            DamagedFileError: The block has an impossible length, or fails its content checksum.
            ModelError: It does not decode, and the model's code may have changed.
        """
        block, block_label = frame.block, f"the block at byte {frame.position}"
        shape = (block.row_count, *(row_shape or ()))
        if row_shape is None:
            dtype, limit = np.dtype(np.uint8), self.adapter.get_stream_block_bytes(options.coder)
        else:
            dtype = self.symbol_dtype
            limit = (
                self.engine.get_coder_block_rows(row_shape, options.coder) if all(row_shape) else 0
            )
        size = math.prod(shape) * dtype.itemsize
        matches_input_type = (row_shape is None) == self.adapter.codes_bytes
        is_codable = matches_input_type and len(block.payload) < size
        if block.row_count > limit or not (
            len(block.payload) == size if block.is_stored else is_codable
        ):
            raise DamagedFileError(f"{block_label} has an impossible length")
        create_error = partial(provenance.create_decoding_error, self.file, self.engine, options)
        if block.is_stored:
            symbols = np.frombuffer(block.payload, dtype).reshape(shape)
        else:
            try:
                decoded = self.engine.decode(block.payload, shape, options)
            except DamagedFileError as error:
                raise create_error(f"{block_label} does not decode ({error})") from error
            symbols = np.ascontiguousarray(decoded, dtype)
        if not frame.matches_checksum(
            zlib.crc32(block.payload if self.engine.lossy else symbols.data)
        ):
            failure = f"{block_label} does not decode to what was written"
            if block.is_stored:
                raise DamagedFileError(f"{failure}: the file is damaged")
            raise create_error(failure)
        return symbols

    def _validate_identity(self, header: Header) -> None:
        if header.identity == self.file.identity or self.engine.accepts_identity(header):
            return
        cause = (
            f"the file was written with the model {header.model_label}, "
            f"and this is the model {self.name}"
        )
        # After the comma, a public name states the version of the library that ran the model.
        name = header.model_name.partition(", ")[0]
        if name and name == self.file.public_name.partition(", ")[0]:
            cause = f"the model changed (its files, or the library that runs it): {cause}"
        raise WrongModelError(cause)

    def _is_header_compatible(self, header: Header) -> bool:
        engine, is_array = self.engine, header.array is not None
        return (
            header.coder in engine.coders
            and not (is_array and self.adapter.codes_bytes)
            and header.lossy == (is_array and engine.lossy)
            and (
                not header.max_error
                or (is_array and "max_error" in FAMILIES[self.file.family].options)
            )
        )

    def _get_records_engine(self) -> Any:
        if not self.adapter.codes_records:
            raise InputError(
                f"records need a model trained with experiment=records, not {self.file.family}"
            )
        return self.engine


def assemble_array(layout: ArrayLayout, blocks: Iterable[np.ndarray]) -> Content:
    """Join `blocks` into the array that `layout` describes.

    Memory grows with the blocks, not with the shape that the header declares.

    Raises:
        DamagedFileError: The blocks do not fill that shape exactly.
    """
    data, dtype, remaining_count = bytearray(), layout.dtype, math.prod(layout.shape)
    for block in blocks:
        remaining_count -= block.size
        if remaining_count < 0:
            break
        if dtype == np.int8:  # A lossy sample may overshoot, and must not wrap around.
            block = np.minimum(block, 127)
        data += block.astype(dtype, copy=False).tobytes()
    try:
        symbols = np.frombuffer(data, dtype).reshape(layout.shape) if remaining_count == 0 else None
    except ValueError:  # No symbols, in a shape that is too large for numpy.
        symbols = None
    if symbols is None:
        raise DamagedFileError("the blocks do not fill the shape in the header")
    return Content(symbols, layout.source_format, layout.metadata)


def validate_device(device: str) -> str:
    """Return `device` if it is `cpu` or a GPU of this machine, or else raise `DeviceError`."""
    device_type, _, index = device.partition(":")
    if device == "cpu":
        return device
    if device_type != "cuda" or not (index or "0").isdecimal():
        raise DeviceError(f"unknown device {device!r}: use cpu, cuda or cuda:N")
    import torch

    if int(index or 0) >= torch.cuda.device_count():
        raise DeviceError(f"device={device}, but torch finds {torch.cuda.device_count()} CUDA GPUs")
    return device


def _store_block(symbols: np.ndarray) -> tuple[Block, int]:
    return Block(len(symbols), True, symbols.tobytes()), zlib.crc32(symbols.data)
