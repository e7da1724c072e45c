"""Encodes and decodes independent records, and files as sequences of records."""

import re
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from bitfold.coding.coders.base import TOTAL_FREQUENCY
from bitfold.coding.coders.range_coder import RESERVED_FIRST_BYTE
from bitfold.coding.engine import (
    BLOCK_SYMBOLS,
    EncodedBlock,
    Engine,
    Options,
    RateEstimate,
    StoredModel,
)
from bitfold.coding.engines.records.batch import CONTINUATION_FREQUENCY, code_records
from bitfold.coding.engines.text import lstm
from bitfold.coding.engines.text.coding_loop import TextCodingState, batch_by_length
from bitfold.coding.engines.text.engine import compute_byte_bits, load_weights
from bitfold.coding.kernels.thread_pool import map_in_threads
from bitfold.errors import DamagedFileError, InputError, ModelError
from bitfold.models.text.config import RECORD_ARGUMENTS

MAX_RECORD_BYTES = BLOCK_SYMBOLS
MAX_RATIO = 1024  # Codes are padded to this ratio, which bounds the decoding time per code byte.
CHECKSUM_BYTES = 4
_STORED_PREFIX = bytes([RESERVED_FIRST_BYTE])
_MIN_BYTES_PER_THREAD = 2048  # Below this, a thread costs more than it saves.
_MIN_LINE_BYTES = 16  # In a file, a shorter line is joined to the next.
_SIZE_PATTERN = re.compile(rb"\xff*[^\xff]")  # The encoded integer is the sum of these bytes.


class ModelOrigin(Protocol):
    """Where a model was loaded from, and the earlier models of the same training run."""

    @property
    def path(self) -> Path:
        """The path of the loaded model."""

    @property
    def replaced_path(self) -> Path | None:
        """An earlier model that `path` may have named."""

    def list_models(self) -> dict[bytes, Path]:
        """Return the paths of the earlier models, by identity."""

    def read_model(self, path: Path) -> Any:
        """Return the stored model at `path`."""


class RecordsEngine(Engine):
    """The engine of the records model. It ignores `device`: its batches are too small for a GPU."""

    @classmethod
    def freeze(cls, model: Any) -> dict[str, np.ndarray]:
        return lstm.quantize_weights(model)

    def __init__(self, model_file: StoredModel, device: str) -> None:
        self.weights = load_weights(model_file, {**model_file.arguments, **RECORD_ARGUMENTS})
        self._identity, self._seed = model_file.identity, zlib.crc32(model_file.identity)
        self._family = model_file.family
        self.origin: ModelOrigin | None = None
        self._retained_engines: dict[int, RecordsEngine] = {}  # Keyed by checksum seed.

    def compress_records(self, records: Sequence[bytes], check: bool, threads: int) -> list[bytes]:
        """See `Codec.compress_records`. A record grows by at most one byte plus its checksum."""
        self._validate_check(check)
        sizes = [len(record) for record in records]
        for index, size in enumerate(sizes):
            if size > MAX_RECORD_BYTES:
                raise InputError(
                    f"record {index} has {size:,} bytes; expected at most {MAX_RECORD_BYTES:,}:"
                    " use compress for larger inputs"
                )
        blobs = [b""] * len(records)
        for index, code in self._code_in_threads(records, sizes, False, threads):
            if code is None or len(code) > sizes[index]:
                blob = _STORED_PREFIX + records[index]
            else:
                blob = code.ljust(sizes[index] // MAX_RATIO + 1, b"\0")
            blobs[index] = blob + _compute_checksum(blob, self._seed) if check else blob
        return blobs

    def decompress_records(self, blobs: Sequence[bytes], check: bool, threads: int) -> list[bytes]:
        """See `Codec.decompress_records`."""
        self._validate_check(check)
        codes = [blob[:-CHECKSUM_BYTES] for blob in blobs] if check else list(blobs)
        indices_by_engine = defaultdict(list)
        for index, (blob, code) in enumerate(zip(blobs, codes, strict=True)):
            engine = self._select_engine(code, blob[-CHECKSUM_BYTES:]) if check and code else self
            if not code or engine is None:
                raise _build_record_error(index)
            indices_by_engine[engine].append(index)
        records: dict[int, bytes] = {}
        for engine, indices in indices_by_engine.items():
            selected = {index: codes[index] for index in indices}
            records |= engine._decode_records(selected, threads, len(indices) * MAX_RECORD_BYTES)
        return [records[index] for index in range(len(codes))]

    def encode(self, block: np.ndarray, options: Options) -> EncodedBlock:
        records, crlf_flags = _split_lines(block.tobytes())
        codes = self.compress_records(records, False, options.threads)
        sizes = (
            divmod(2 * len(code) + is_crlf, 255)
            for code, is_crlf in zip(codes, crlf_flags, strict=True)
        )
        framed = zip(sizes, codes, strict=True)
        return EncodedBlock(
            b"".join(
                b"\xff" * quotient + bytes([remainder]) + code
                for (quotient, remainder), code in framed
            )
        )

    def decode(self, payload: bytes, shape: tuple[int, ...], options: Options) -> np.ndarray:
        codes: list[bytes] = []
        line_endings, position = [], 0
        while position < len(payload):
            size_match = _SIZE_PATTERN.match(payload, position)
            size, is_crlf = divmod(sum(size_match[0]), 2) if size_match else (0, 0)
            position = size_match.end() + size if size_match else 0
            if not size or position > len(payload) or len(codes) > shape[0] // _MIN_LINE_BYTES:
                raise DamagedFileError(
                    f"record {len(codes)} has an invalid length for a payload of "
                    f"{len(payload):,} bytes and a block of {shape[0]:,} bytes"
                )
            codes.append(payload[position - size : position])
            line_endings.append(b"\r\n" if is_crlf else b"\n")
        records = self._decode_records(dict(enumerate(codes)), options.threads, shape[0]).values()
        text = b"".join(
            record + line_ending for record, line_ending in zip(records, line_endings, strict=True)
        )[:-1]
        if len(text) != shape[0]:
            raise DamagedFileError(
                f"the records decode to {len(text):,} bytes; expected {shape[0]:,}"
            )
        return np.frombuffer(text, np.uint8)

    def estimate_rate(self, model: Any, block: np.ndarray, options: Options) -> RateEstimate:
        return self.estimate_records_rate(model, _split_lines(block.tobytes())[0])

    def estimate_records_rate(self, model: Any, records: Sequence[bytes]) -> RateEstimate:
        """Return the information content of `records`, including their terminators.

        `model` is the float model, whose rate is reported beside that of the frozen weights.
        """
        from bitfold.coding.engines.text.tensors import create_float_step_function

        line_feed_count, probability = (
            sum(record.count(b"\n") for record in records),
            CONTINUATION_FREQUENCY / TOTAL_FREQUENCY,
        )
        bits = np.full(
            2, -line_feed_count * np.log2(probability) - len(records) * np.log2(1 - probability)
        )
        for _, grid, mask in batch_by_length([record + b"\n" for record in records]):
            for index, network_step in enumerate([create_float_step_function(model), None]):
                state = TextCodingState(
                    self.weights, len(mask), len(grid), grid, network_step=network_step
                )
                bits[index] += compute_byte_bits(state, grid.size)[mask.ravel()].sum(
                    dtype=np.float64
                )
        return RateEstimate(*bits.tolist())

    def _validate_check(self, check: bool) -> None:
        """Reject `check=False` for an ambiguous model path: a wrong model could decode silently."""
        if not check and self.origin and self.origin.replaced_path:
            raise ModelError(
                f"check=False needs a path that always names the same model, and the run of "
                f"{self.origin.path} has several: load {self.origin.replaced_path} or the other "
                "model that wrote the records, or a copy of the current model under another name"
            )

    def _select_engine(self, code: bytes, checksum: bytes) -> "RecordsEngine | None":
        """Return the engine whose identity seeded `checksum`, or None if no known model matches."""
        if checksum == _compute_checksum(code, self._seed):
            return self
        for seed, engine in list(self._retained_engines.items()):
            if checksum == _compute_checksum(code, seed):
                return engine
        if self.origin is None:
            return None
        retained_paths = self.origin.list_models()
        for identity, path in retained_paths.items():
            seed = zlib.crc32(identity)
            if (
                checksum == _compute_checksum(code, seed)
                and (model_file := self.origin.read_model(path)).family == self._family
            ):
                return self._retained_engines.setdefault(seed, RecordsEngine(model_file, "cpu"))
        return None

    def _decode_records(
        self, codes: dict[int, bytes], thread_count: int, max_bytes: int
    ) -> dict[int, bytes]:
        """Decode `codes` to records with the same keys. A thread decodes at most `max_bytes`."""
        records = {index: code[1:] for index, code in codes.items()}
        coded_indices = [
            index for index, code in codes.items() if not code.startswith(_STORED_PREFIX)
        ]
        limits = [
            min(MAX_RATIO * len(codes[index]), MAX_RECORD_BYTES, max_bytes)
            for index in coded_indices
        ]
        for position, record in self._code_in_threads(
            [codes[i] for i in coded_indices], limits, True, thread_count, max_bytes
        ):
            if record is None:
                raise _build_record_error(coded_indices[position])
            records[coded_indices[position]] = record
        return records

    def _code_in_threads(
        self,
        inputs: Sequence[bytes],
        limits: Sequence[int],
        is_decoding: bool,
        thread_count: int,
        max_bytes: int = 0,
    ) -> Iterator[tuple[int, bytes | None]]:
        """Run `code_records` on several threads. When decoding, a thread stops at its first
        failure.
        """
        thread_count = min(
            thread_count, len(inputs), 1 + sum(map(len, inputs)) // _MIN_BYTES_PER_THREAD
        )

        def code_partition(first: int) -> list[tuple[int, bytes | None]]:
            results, remaining_bytes, partition = [], max_bytes, slice(first, None, thread_count)
            for position, result in code_records(
                self.weights, inputs[partition], limits[partition], is_decoding
            ):
                remaining_bytes -= len(result or b"")
                if is_decoding and (result is None or remaining_bytes < 0):
                    return [(first + position * thread_count, None)]
                results.append((first + position * thread_count, result))
            return results

        for results in map_in_threads(code_partition, range(thread_count), thread_count):
            yield from results


def _split_lines(text: bytes) -> tuple[list[bytes], list[bool]]:
    """Return the lines of `text`, and whether each ended with CR LF.

    The last line has no terminator and may be empty.
    """
    records, crlf_flags, start = [], [], 0
    while (end := text.find(b"\n", start + _MIN_LINE_BYTES)) >= 0:
        crlf_flags.append(text[end - 1 : end] == b"\r")
        records.append(text[start : end - crlf_flags[-1]])
        start = end + 1
    return [*records, text[start:]], [*crlf_flags, False]


def _compute_checksum(code: bytes, seed: int) -> bytes:
    return zlib.crc32(code, seed).to_bytes(CHECKSUM_BYTES, "little")


def _build_record_error(index: int) -> DamagedFileError:
    return DamagedFileError(
        f"record {index} is damaged, or was written with another model or another `check`"
    )
