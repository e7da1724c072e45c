"""Every exact operation is accurate and bitwise reproducible. All others are rejected."""

import functools
import json
import re

import exact_cases as cases
import pytest
import torch
from support import ROOT, SIMULATED_MACHINES, run_python
from torch import nn
from torch.nn import functional

from bitfold.coding.exact import exact_mode, mode, operations, products, sums, tensors
from bitfold.errors import DeviceError, ModelError
from bitfold.testing import OneDevice

SUPPORTED = {*operations.NATIVE, *operations.INTEGER_ONLY, *operations.REPLACED}
SUPPORTED -= {"index_put_", "scatter_"}
get_local_digests = functools.cache(cases.compute_digests)

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


@pytest.mark.parametrize("name", cases.SHAPES)
def test_is_close_to_torch(name):
    tolerance = 5e-4 if cases.is_rounded(name) else 2e-6
    for actual, expected in zip(
        cases.compute_results(name), cases.compute_results(name, False), strict=True
    ):
        magnitude = float(expected.double().abs().max())
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * magnitude)


def test_the_cases_and_the_manual_cover_every_operation(monkeypatch):
    seen, get_implementation = set(), mode._get_implementation
    monkeypatch.setattr(
        mode,
        "_get_implementation",
        lambda func: seen.add(mode.get_canonical_name(func)) or get_implementation(func),
    )
    cases.compute_digests()
    assert SUPPORTED - seen == set()
    assert (
        set(re.findall(r"\w+", (ROOT / "docs/internals/exactness.md").read_text("utf-8")))
        >= SUPPORTED
    )


@pytest.mark.parametrize("machine", SIMULATED_MACHINES)
def test_results_are_bitwise_equal_across_instruction_sets(machine):
    environment = SIMULATED_MACHINES[machine] | {"BITFOLD_EXACT_ROUTE": "kernels"}
    subprocess_digests = json.loads(run_python(cases.__file__, environment=environment))
    assert subprocess_digests["exact"] == get_local_digests()
    if machine == "sse4" and torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        assert subprocess_digests["float"] != cases.compute_digests(exact=False)


def test_tensor_route_matches_kernel_route(monkeypatch):
    expected = get_local_digests()
    monkeypatch.setattr(tensors, "TENSOR_ROUTE", True)
    assert cases.compute_digests() == expected


@pytest.mark.cuda
def test_cuda_results_are_bitwise_equal_to_cpu():
    assert cases.compute_digests(device="cuda") == get_local_digests()


def test_no_operation_leaves_a_tensor_on_the_cpu():
    data_dependent_cases = {"masks", "extremes", "search", "scalars", "integers", "like"}
    for name in cases.SHAPES.keys() - data_dependent_cases:
        function, x = cases.build_case(name)
        with torch.inference_mode():
            function = function.to("meta") if isinstance(function, nn.Module) else function
        with OneDevice(), exact_mode():
            function(x.to("meta"))


@pytest.mark.parametrize(
    "name", ["linear", "gru", "layer_norm", "encoder_layer", "conv2d", "conv_transpose2d"]
)
def test_an_item_does_not_depend_on_its_batch(name):
    layer, x = cases.build_case(name)
    x[1:] *= 1000
    with exact_mode():
        unbatched, batched = layer(x[:1]), layer(x)
    assert torch.equal(unbatched[0][0], batched[0][0])


def test_causal_attention_is_bitwise_independent_of_later_positions():
    query, key, value = (cases.generate_values((2, 3, 70, 24), seed) for seed in range(3))
    with exact_mode():
        full_output = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        step = functional.scaled_dot_product_attention(
            query[:, :, 40:41], key[:, :, :41], value[:, :, :41]
        )
    assert torch.equal(full_output[:, :, 40:41], step)


@pytest.mark.parametrize("row_count", [37, 1001])
def test_large_results_are_independent_of_thread_count_and_route(row_count, monkeypatch):
    x, weight = cases.generate_values((row_count, 1555)), cases.generate_values((700, 1555), 1)
    keys = cases.generate_values((9, 1, 300, 32))

    def compute_outputs(thread_count):
        with exact_mode(thread_count):
            attended = functional.scaled_dot_product_attention(keys[:, :, :30], keys, keys)
            return [functional.linear(x, weight), x.softmax(1), attended]

    expected = compute_outputs(1)
    assert all(map(torch.equal, compute_outputs(3), expected))
    monkeypatch.setattr(tensors, "TENSOR_ROUTE", True)
    assert all(map(torch.equal, compute_outputs(1), expected))


@pytest.mark.parametrize("depth", [1, 2, 3, 1000, 100_001])
@pytest.mark.parametrize("magnitude", [0, 1e-15, 1, 1e15])
def test_parallel_rows_do_not_overflow_a_product(depth, magnitude):
    x = torch.full((1, depth), float(magnitude))
    assert products.linear(x, -x).item() == pytest.approx(
        -depth * magnitude * magnitude, rel=1e-2, abs=0
    )


@pytest.mark.parametrize("tensor_route", [False, True])
def test_nan_and_infinity_propagate(tensor_route, monkeypatch):
    monkeypatch.setattr(tensors, "TENSOR_ROUTE", tensor_route)
    x = torch.tensor([[1, torch.nan], [1, torch.inf], [torch.inf, -torch.inf], [1, 2]])
    torch.testing.assert_close(sums.reduce_sum(x, 1), x.sum(1), equal_nan=True)
    assert products.linear(x, torch.ones(1, 2)).isfinite()[:, 0].tolist() == [0, 0, 0, 1]
    edge_cases = torch.tensor([torch.nan, torch.inf, -torch.inf, 0, -1, 1e-40, 200, -200])
    for function in (torch.exp, torch.log, torch.log1p, torch.sqrt, torch.sigmoid, torch.erf):
        with exact_mode():
            actual = function(edge_cases)
        torch.testing.assert_close(actual, function(edge_cases), equal_nan=True)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("lgamma", torch.lgamma),
        ("fft", torch.fft.fft),
        ("randn_like is random", torch.randn_like),
        ("dropout is random", functional.dropout),
        ("prod", torch.prod),
        ("numpy", torch.Tensor.numpy),
        ("numpy", lambda x: x.__array__()),
        ("tolist", torch.Tensor.tolist),
        ("item", lambda x: x[0, 0].item()),
        ("item", lambda x: float(x[0, 0])),
        ("add is not an exact operation in torch.bfloat16", lambda x: x.bfloat16() + 1),
        ("abs is not an exact operation in torch.complex64", lambda x: x.cfloat().abs()),
        ("out=", lambda x: torch.exp(x, out=x)),
        ("rest of its batch", lambda x: functional.batch_norm(x, None, None, training=True)),
        ("accumulate", lambda x: x.index_put((x[0].long(),), x[0], accumulate=True)),
        ("repeats an index", lambda x: torch.einsum("ii", x)),
    ],
)
def test_inexact_operation_is_rejected_by_name(name, call):
    with pytest.raises(ModelError, match=name), exact_mode():
        call(torch.ones(2, 2))


def test_integer_powers_are_exact():
    exponents = torch.arange(-30, 31)
    with exact_mode():
        powers_of_two, exp2_results, powers_of_minus_three = (
            2.0**exponents,
            exponents.exp2(),
            (-3.0) ** torch.arange(15),
        )
    assert powers_of_two.tolist() == exp2_results.tolist() == [2.0**n for n in range(-30, 31)]
    assert powers_of_minus_three.tolist() == [(-3) ** n for n in range(15)]


def test_a_product_with_a_complex_number_is_not_fused():
    x, y = cases.generate_values((999,)), cases.generate_values((999,), 1)
    with exact_mode():
        z = torch.complex(x, y) * (0.6 + 0.8j)
        assert torch.equal(z.real, x * 0.6 - y * 0.8)
        assert torch.equal(z.imag, x * 0.8 + y * 0.6)


def test_a_callers_autocast_changes_nothing():
    expected = cases.compute_results("linear")
    with torch.autocast("cpu"):
        assert torch.equal(cases.compute_results("linear")[0], expected[0])


def test_flush_denormal_mode_is_rejected():
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush denormals")
    try:
        with pytest.raises(DeviceError, match="denormal"), exact_mode():
            pass
    finally:
        torch.set_flush_denormal(False)
