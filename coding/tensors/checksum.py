"""A 32-bit checksum of symbols that a device can compute in parallel: a sum of hashes."""

import numpy as np
import torch
from torch import Tensor

from bitfold.coding.exact.tensors import has_kernels
from bitfold.coding.kernels.jit import jit_inline, kernel
from bitfold.coding.tensors.arithmetic import Integer

_MASK = (1 << 32) - 1
_CHUNK_SIZE = 1 << 22


def compute_checksum(symbols: Tensor) -> int:
    """Return the checksum of contiguous int64 `symbols` (count,). Any one change alters it."""
    if has_kernels(symbols):
        return _sum_hashes(symbols.numpy()) & _MASK
    total = symbols.new_zeros(())
    for start in range(0, len(symbols), _CHUNK_SIZE):
        chunk = symbols[start : start + _CHUNK_SIZE]
        indices = torch.arange(start, start + len(chunk), device=chunk.device)
        total = (total + _hash_symbol(indices, chunk).sum()) & _MASK
    return int(total)


@jit_inline
def _hash_symbol(index: Integer, symbol: Integer) -> Integer:
    """Multipliers are odd and below 2^31, so each step is a bijection and fits an int64."""
    x = (symbol + ((index + 1) & _MASK) * 0x61C88647) & _MASK
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & _MASK
    x = ((x ^ (x >> 15)) * 0x735A2D97) & _MASK
    return x ^ (x >> 15)


@kernel
def _sum_hashes(symbols: np.ndarray) -> int:
    total = 0
    for index in range(len(symbols)):
        total += _hash_symbol(index, symbols[index])
    return total
