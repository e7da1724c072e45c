"""Products on int8 tensor cores have the bits of the CPU's kernels."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bitfold.coding.exact import int8_products, products, tensors


def multiply_like_cublas(left, right):
    """Has the constraints of CUDA. torch's own product can saturate on a CPU without VNNI."""
    assert left.dtype == right.dtype == torch.int8
    assert len(left) > 16 and right.shape[0] % 8 == right.shape[1] % 8 == 0
    return (left.long() @ right.long()).int()


@given(st.integers(1, 40), st.integers(1, 70), st.integers(1, 40), st.booleans())
def test_int8_products_equal_the_kernels(row_count, depth, output_count, is_sparse):
    generator = torch.Generator().manual_seed(depth)
    x, weight = (torch.randn(n, depth, generator=generator) for n in (row_count, output_count))
    if is_sparse:  # Such rows round to the extremes of int16.
        x[:, 1:] = weight[:, 1:] = 0
    expected = products.linear(x, weight)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tensors, "TENSOR_ROUTE", True)
        patch.setattr(int8_products, "prefers_int8", lambda device: True)
        patch.setattr(int8_products, "multiply_int8", multiply_like_cublas)
        assert torch.equal(products.linear(x, weight), expected)
