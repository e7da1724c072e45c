"""The tuned path's building blocks, against numpy and torch."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import SIMULATED_MACHINES, run_python

from bitfold.coding.kernels import gemm_int8, simd_math
from bitfold.coding.kernels.jit import copy_aligned, kernel
from bitfold.coding.kernels.simd import VECTOR_WIDTH, load, store
from bitfold.coding.kernels.simd_math import exp, log2, sigmoid, tanh

PRODUCT_SCRIPT = """
import numba, numpy as np
from bitfold.coding.kernels.gemm_int8 import multiply_rows, pack_weights
random = np.random.default_rng(0)
inputs = random.integers(0, 256, (8, 40), dtype=np.uint8)
weights = random.integers(-63, 64, (80, 40), dtype=np.int8)
inputs[0], weights[0], weights[1] = 255, 63, -63
sums = np.zeros((8, 80), np.int32)
numba.njit(lambda *arrays: multiply_rows(*arrays, 0, 8))(inputs, pack_weights(weights), sums)
print((sums == inputs.astype(int) @ weights.T.astype(int)).all())
"""


@kernel
def multiply_matrices(inputs, packed, sums):
    gemm_int8.multiply_rows(inputs, packed, sums, 0, len(inputs))


@kernel
def apply_functions(values, results):
    for offset in range(0, len(values), VECTOR_WIDTH):
        x = load(values, offset)
        store(results[0], offset, exp(x))
        store(results[1], offset, log2(abs(x) + 1e-20))
        store(results[2], offset, sigmoid(x))
        store(results[3], offset, tanh(x))


@given(st.integers(1, 3), st.integers(1, 12), st.integers(1, 100), st.integers(0, 99))
def test_the_integer_product_is_exact_for_any_shape(tile_count, depth, output_count, seed):
    generator = np.random.default_rng(seed)
    inputs = generator.integers(0, 256, (4 * tile_count, 4 * depth), dtype=np.uint8)
    weights = generator.integers(-63, 64, (output_count, 4 * depth), dtype=np.int8)
    packed = gemm_int8.pack_weights(weights)
    sums = np.zeros((len(inputs), VECTOR_WIDTH * len(packed)), np.int32)
    multiply_matrices(inputs, packed, sums)
    assert (sums[:, :output_count] == inputs.astype(int) @ weights.T.astype(int)).all()


@pytest.mark.parametrize("machine", SIMULATED_MACHINES)
def test_the_product_saturates_on_no_instruction_set(machine):
    assert (
        run_python("-c", PRODUCT_SCRIPT, environment=SIMULATED_MACHINES[machine]).strip() == "True"
    )


def test_quantized_weights_are_within_half_a_step():
    weight = np.random.default_rng(0).normal(size=(20, 30)).astype(np.float32)
    weight[3] = 0
    integers, scales = gemm_int8.quantize_weights(weight)
    assert np.abs(integers).max() == gemm_int8.WEIGHT_LIMIT
    assert (np.abs(integers * scales[:, None] - weight) <= 0.501 * scales[:, None]).all()


def test_functions_are_accurate_and_equal_on_vectors_and_tensors():
    values = copy_aligned(np.linspace(-30, 30, 4096, dtype=np.float32))
    results = np.empty((4, len(values)), np.float32)
    apply_functions(values, results)
    x = torch.from_numpy(values)
    tensor_results = [exp(x), log2(abs(x) + 1e-20), sigmoid(x), tanh(x)]
    assert np.array_equal(results, torch.stack(tensor_results))
    x = x.double()
    np.testing.assert_allclose(results[0], x.exp(), rtol=1e-5)
    np.testing.assert_allclose(results[1], x.abs().log2(), atol=1e-5)
    np.testing.assert_allclose(results[2], x.sigmoid(), rtol=1e-5)
    np.testing.assert_allclose(results[3], x.tanh(), atol=1.3e-3)
    assert np.abs(results[3]).max() < 1
    assert simd_math.exp2(torch.tensor([-1e30, 0, 1e30])).tolist() == [2**-60, 1, 2**60]
