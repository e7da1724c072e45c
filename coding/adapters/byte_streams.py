"""The input adapters of models that code bytes."""

import io
from typing import Any, BinaryIO

import numpy as np

from bitfold.coding.adapters.base import InputAdapter
from bitfold.coding.adapters.inputs import to_bytes
from bitfold.errors import InputError


class BytesAdapter(InputAdapter):
    """Takes any bytes."""

    codes_bytes = True
    report = "sequences"
    report_inputs = frozenset({"synthetic"})

    def get_stream_block_bytes(self, coder: str) -> int:
        return self._engine.get_coder_block_rows((), coder)

    def convert_input(self, data: Any) -> BinaryIO:
        return io.BytesIO(to_bytes(data))

    def reshape_to_rows(self, symbols: np.ndarray) -> np.ndarray:
        raise InputError("this model codes bytes, not arrays")


class RecordsAdapter(BytesAdapter):
    """Takes any bytes, or short records that are coded independently."""

    codes_records = True
    report = "records"
    report_inputs = frozenset()
