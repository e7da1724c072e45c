"""Exact products of int16 rows on int8 tensor cores, for GPUs on which float64 is slow.

A value x is 256 · high + low + 128, with both digits in int8. One matrix product of the stacked
digits gives all four products of digits, and the rows' sums account for the offset.
"""

from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from bitfold.models.torch_private import multiply_int8

MAX_DEPTH = 1 << 16  # A sum of this many products of digits is below 2^31.
# cuBLAS needs more than 16 rows, and the other sizes in multiples of 8.
_ALIGNMENT, _MIN_ROW_COUNT = 16, 32
# On these compute capabilities float64 is half as fast as float32; on the others, 32 to 64 times.
_FAST_FLOAT64 = {(6, 0), (7, 0), (8, 0), (9, 0), (10, 0)}


class Int8Matrix:
    """The right operand of a product: int16 `rows` (outputs, depth), with depth <= `MAX_DEPTH`."""

    def __init__(self, rows: Tensor) -> None:
        self._output_count, depth = rows.shape
        self._digits = _split_digits(pad(rows, (0, 0, 0, -len(rows) % _ALIGNMENT)))
        self._offsets = 128 * rows.sum(1) - 128 * 128 * depth

    def multiply(self, rows: Tensor) -> Tensor:
        """Return int64 (n, outputs): the int16 `rows` (n, depth) times this matrix, transposed."""
        row_count = len(rows)
        digits = _split_digits(pad(rows, (0, 0, 0, max(0, _MIN_ROW_COUNT // 2 - row_count))))
        sums = multiply_int8(digits, self._digits.T).view(2, len(digits) // 2, 2, -1)
        sums = sums[:, :row_count, :, : self._output_count].long()
        middle = sums[0, :, 1] + sums[1, :, 0]
        offsets = 128 * rows.sum(1, keepdim=True) + self._offsets
        return sums[0, :, 0] * 65536 + middle * 256 + sums[1, :, 1] + offsets


def _split_digits(rows: Tensor) -> Tensor:
    """Return the high digits above the low ones, with zeros up to an aligned depth."""
    digits = torch.cat([rows >> 8, (rows & 255) - 128]).to(torch.int8)
    return pad(digits, (0, -rows.shape[1] % _ALIGNMENT))


@cache
def prefers_int8(device: torch.device) -> bool:
    """Return whether `device` has slow float64, and an int8 product that passes a check."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) in _FAST_FLOAT64:
        return False
    rows = (torch.arange(48 * 80, device=device).view(48, 80) ** 2 % 65535 - 32767).short()
    try:
        actual = Int8Matrix(rows).multiply(rows)
    except RuntimeError:  # The GPU has no int8 product.
        return False
    return torch.equal(actual, (rows.double() @ rows.double().T).long())
