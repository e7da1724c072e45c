"""An encoder knows its symbols, so it can get a whole lane's logits from one call of `forward`.

That reads the weights and the key-value cache once for a lane, and not once for each symbol.
"""

from typing import Any

import numpy as np
import torch

from bitfold.coding import exact
from bitfold.coding.engines.autoregressive.general import compute_stepped_logits
from bitfold.coding.exact.model_errors import wrap_model_errors
from bitfold.coding.exact.tensors import as_rows, use_single_torch_thread

_CHECKED_STEP_COUNT = 3


class ForwardPass:
    """Gives the logits that stepping a pretrained model gives, where `forward` has the same bits.

    That holds if every layer attends to all earlier positions, since a masked key changes no bit,
    and if nothing depends on the sequence's length. Both are checked for each length.
    """

    def __init__(self, model: Any, name: str) -> None:
        self._model, self._name = model, name
        self._is_equal_by_length: dict[int, bool] = {}

    def compute_logits(self, symbols: np.ndarray, thread_count: int) -> np.ndarray | None:
        """Return float32 (steps, alphabet_size) for one lane's `symbols`, or None to step."""
        length = len(symbols)
        is_equal = self._is_equal_by_length.get(length)
        if is_equal is False or length <= _CHECKED_STEP_COUNT:
            return None
        lane = torch.from_numpy(symbols.astype(np.int64))[None]
        with (
            wrap_model_errors(self._name),
            use_single_torch_thread(),
            exact.exact_mode(thread_count),
        ):
            if is_equal is None and self._model.create_static_state(1, length) is None:
                self._is_equal_by_length[length] = False
                return None
            logits = self._model.compute_logits(lane)
            if is_equal is None:
                expected = compute_stepped_logits(self._model, lane[:, :_CHECKED_STEP_COUNT], None)
                is_equal = torch.equal(logits[:, :_CHECKED_STEP_COUNT], expected)
                self._is_equal_by_length[length] = is_equal
        return as_rows(logits) if is_equal else None
