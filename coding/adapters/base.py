"""The interface of input adapters, and the splitting into blocks that they share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, BinaryIO, ClassVar

import numpy as np

from bitfold.coding.container import read_up_to
from bitfold.coding.engine import BLOCK_SYMBOLS, Engine, Options
from bitfold.errors import InputError
from bitfold.file_io.content import Content, validate_alphabet


class InputAdapter(ABC):
    """Validates the input of one engine, and splits it into blocks.

    Attributes:
        symbol_dtype: The dtype of a block of an array.
        codes_bytes: Whether the model codes streams of bytes. If not, it codes arrays, and a
            stream is stored uncompressed.
        codes_records: Whether the engine has `compress_records` and `decompress_records`.
        stacks_directories: Whether a directory of files is compressed as one array.
        reads_image_files: Whether a file that is not an array is read as an image.
        expands_palettes: Whether an image with a palette is coded as colours, not as indices.
        stores_other_files: Whether a file that is neither an array nor a supported image is
            stored, and not rejected.
        report: The module of `bitfold.evaluation` that selects the baselines and builds the
            report.
        report_inputs: The optional fields of `evaluation.request.EvaluationRequest` that the
            report uses, and "synthetic" if it takes generated data.
        warm_up_rows: The rows that evaluation codes before it starts timing.
    """

    codes_bytes: ClassVar[bool] = False
    codes_records: ClassVar[bool] = False
    stacks_directories: ClassVar[bool] = False
    reads_image_files: ClassVar[bool] = False
    expands_palettes: ClassVar[bool] = False
    stores_other_files: ClassVar[bool] = False
    report: ClassVar[str]
    report_inputs: ClassVar[frozenset[str]] = frozenset()
    warm_up_rows: ClassVar[int] = 256

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.symbol_dtype = np.dtype("u1" if engine.alphabet_size <= 256 else "<u2")

    def get_stream_block_bytes(self, coder: str) -> int:
        """Return the size of a full block in a stream of bytes, under `coder`."""
        return BLOCK_SYMBOLS

    @abstractmethod
    def convert_input(self, data: Any) -> BinaryIO | Content:
        """Convert the argument of `Codec.compress`, or raise an `InputError` for a wrong type."""

    @abstractmethod
    def reshape_to_rows(self, symbols: np.ndarray) -> np.ndarray:
        """Reshape `symbols` to (rows, *row_shape), or raise an `InputError` if it is not valid."""

    def reshape_side_information(self, options: Options, shape: tuple[int, ...]) -> Options:
        """Return `options` with `given` checked and reshaped for an input array of `shape`."""
        return options

    def slice_side_information(self, options: Options, first_row: int, row_count: int) -> Options:
        """Return the options of `row_count` rows from `first_row`, given those of all the rows."""
        return options

    def split_blocks(
        self, source: BinaryIO | Content, options: Options
    ) -> Iterator[tuple[np.ndarray, Options]]:
        """Split `source` into blocks. See `Codec.split_blocks`."""
        if not isinstance(source, Content):
            size = self.get_stream_block_bytes(options.coder)
            chunks = iter(lambda: read_up_to(source, size), b"")
            return ((np.frombuffer(chunk, np.uint8), options) for chunk in chunks)
        rows = self.reshape_to_rows(source.symbols)
        options = self.reshape_side_information(options, source.symbols.shape)
        alignment = self._engine.select_alignment(source.symbols.shape, options.coder)
        options = replace(options, alignment=alignment)
        block_row_count = (
            self._engine.get_coder_block_rows(rows.shape[1:], options.coder) if rows.size else 1
        )
        block_row_count -= block_row_count % options.alignment
        return (
            (
                self._copy_block(rows[start : start + block_row_count]),
                self.slice_side_information(options, start, block_row_count),
            )
            for start in range(0, len(rows) if rows.size else 0, block_row_count)
        )

    def _copy_block(self, rows: np.ndarray) -> np.ndarray:
        block = np.array(rows, order="C")  # In the source dtype: a cast could wrap a bad value.
        try:
            validate_alphabet(block, self._engine.alphabet_size)
        except InputError as error:
            raise InputError(f"the array changed during coding: {error} of a block") from error
        return block.astype(self.symbol_dtype, copy=False)
