"""Round trips, sizes, inverses, stable bytes and bad input of the tensor coders."""

import hashlib
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import distributions as td

from bitfold import BitfoldError, decode_symbols, encode_symbols
from bitfold.coding import AnsStack, RangeDecoder, RangeEncoder
from bitfold.coding.device.modes import MODE_VARIABLE, DeviceMode
from bitfold.coding.exact import exact_mode, tensors
from bitfold.coding.tensors import device_lanes
from bitfold.coding.tensors import symbols as symbols_module
from bitfold.errors import FormatError, InputError
from bitfold.models import distributions as bd


def create_grid(*shape, seed=1):
    """Return values in [-2, 2) with the same bits on every machine."""
    indices = torch.arange(math.prod(shape)) + 1000 * seed
    return (indices * indices * 7919 % 1021 / 256 - 2).view(shape)


def create_case(name, count=60, device="cpu"):
    a, b, c = (create_grid(count, 3, seed=seed).to(device) for seed in (1, 2, 3))
    small = (create_grid(count, seed=4) * 4).long().to(device)
    wide = small.clone()
    wide[:5] = torch.tensor([-(2**31), 2**31 - 1, 300, -70_000, 2**30])
    with exact_mode():
        return {
            "normal": lambda: (wide, bd.Normal(a[:, 0], b[:, 0])),
            "extreme": lambda: (wide, bd.Logistic(a[:, 0] * 2**31, b[:, 0] * 50)),
            "broadcast": lambda: (wide.view(-1, 3), bd.Laplace(a[0], b[0, 0])),
            "mixture": lambda: (wide, bd.Mixture(a, bd.Logistic(b * 8, c * 5))),
            "pixel": lambda: (small.abs(), bd.LogisticMixture(a, b[:, :1], c[:, :1], 9)),
            "categorical": lambda: (small % 3, bd.Categorical(a * 20)),
            "large": lambda: (wide % 70_000, bd.Categorical(create_grid(70_000).to(device))),
            "bernoulli": lambda: (small > 0, bd.Bernoulli(a[:, 0])),
            "torch_laplace": lambda: (wide, td.Laplace(a[:, 0], b[:, 0] + 3)),
            "torch_categorical": lambda: (small % 3, td.Categorical(a + 3)),
            "torch_bernoulli": lambda: (small % 2, td.Bernoulli(a[:, 0] / 4 + 0.5)),
            "torch_mixture": lambda: (
                wide,
                td.MixtureSameFamily(td.Categorical(logits=a), td.Normal(b, c + 3)),
            ),
        }[name]()


GOLDEN_DIGESTS = {
    "normal": "faed3094fb56cfc1",
    "extreme": "38d55a0d7279b818",
    "broadcast": "08a2aabfb3d262bc",
    "mixture": "30bafc18a1637944",
    "pixel": "118766f598e75399",
    "categorical": "db3b9713ee6029e9",
    "large": "e027d8fc280b6219",
    "bernoulli": "29f9ced08c23bd12",
    "torch_laplace": "d09f73cb3dee86fb",
    "torch_categorical": "4edf09a3dcfcdc60",
    "torch_bernoulli": "848905d58db53c0c",
    "torch_mixture": "af8ed0bcec80eb64",
}
NAMES = list(GOLDEN_DIGESTS)
GOLDEN_BLOB = "0701962be34c0103090100fcfffffe05bd66c56c"


def get_digest(name):
    case, stack, encoder = create_case(name), AnsStack(), RangeEncoder()
    stack.push(*case)
    encoder.encode(*case)
    data = encode_symbols(*case) + stack.to_bytes() + encoder.to_bytes()
    return hashlib.sha256(data).hexdigest()[:16]


def test_a_golden_blob_decodes():
    distribution = bd.Normal(torch.tensor(0.5), torch.tensor(1.0))
    assert decode_symbols(bytes.fromhex(GOLDEN_BLOB), distribution).tolist() == [0, -3, 2**31 - 1]


@pytest.mark.parametrize("name", NAMES)
def test_every_coder_round_trips_with_golden_bytes(name):
    symbols, distribution = create_case(name)
    stack, encoder = AnsStack(), RangeEncoder()
    for part in (symbols, symbols.flip(0)):
        stack.push(part, distribution)
        encoder.encode(part, distribution)
    stack, decoder = AnsStack.from_bytes(stack.to_bytes()), RangeDecoder(encoder.to_bytes())
    for part in (symbols.long(), symbols.long().flip(0)):
        assert torch.equal(decoder.decode(distribution, shape=part.shape), part)
        assert torch.equal(stack.pop(distribution, shape=part.shape), part.flip(0))
        with exact_mode():
            assert torch.equal(
                decode_symbols(encode_symbols(part, distribution), distribution), part
            )
    assert (stack.to_bytes(), stack.bit_count) == (b"", 0)
    assert get_digest(name) == GOLDEN_DIGESTS[name]


@pytest.mark.parametrize("name", NAMES[:8])
@given(content=st.binary(max_size=300))
def test_push_undoes_pop_from_any_content(name, content):
    (symbols, distribution), stack = create_case(name), AnsStack.from_bytes(content)
    stack.push(stack.pop(distribution, shape=symbols.shape), distribution)
    assert stack.to_bytes() == content


@pytest.mark.parametrize("family", [bd.Normal, bd.Logistic, bd.Laplace])
@pytest.mark.parametrize("log_scale", [-2, 1, 15])
def test_size_is_near_the_information_content(family, log_scale):
    torch.manual_seed(0)
    for count in (1000, 300_000):
        components = family(torch.randn(count, 2) * 9, torch.rand(count, 2) + log_scale)
        single = family(components.mean[:, 0], components.log_scale[:, 0])
        mixture = bd.Mixture(torch.randn(count, 2), components)
        for distribution in (single, mixture) if count == 1000 else (single,):
            symbols = distribution.sample().round().long()
            blob = encode_symbols(symbols, distribution)
            size = -float(distribution.log_mass(symbols).double().sum()) / math.log(256)
            assert size - 8 <= len(blob) <= size + max(16, size * 0.002)
            assert torch.equal(decode_symbols(blob, distribution), symbols)


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3)])
def test_scalars_and_empty_tensors_round_trip(shape):
    symbols, distribution = torch.full(shape, -5), td.Normal(0.0, 1.0)
    assert torch.equal(decode_symbols(encode_symbols(symbols, distribution), distribution), symbols)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", NAMES[:7])
def test_tensor_operations_give_the_same_bytes(name, device, monkeypatch):
    monkeypatch.setattr(symbols_module, "MIN_LANE_BITS", 8)
    monkeypatch.setattr(device_lanes, "BLOCK_SIZE", 32)
    expected = encode_symbols(*create_case(name))
    monkeypatch.setattr(tensors, "TENSOR_ROUTE", device == "cpu")
    monkeypatch.setattr(symbols_module, "MIN_DEVICE_LANES", 1)
    monkeypatch.setattr(symbols_module, "MIN_DEVICE_SYMBOLS", 1)
    symbols, distribution = create_case(name, device=device)
    assert encode_symbols(symbols, distribution) == expected
    assert torch.equal(decode_symbols(expected, distribution), symbols)


@pytest.mark.cuda
@pytest.mark.parametrize("count", [1000, 1 << 23])
def test_cuda_reads_and_writes_the_same_blobs(count, monkeypatch):
    monkeypatch.delenv(MODE_VARIABLE, raising=False)
    torch.manual_seed(0)
    mean, log_scale = torch.randn(count), torch.rand(count) + 2
    symbols = bd.Normal(mean, log_scale).sample().round().long()
    symbols[7] = 10**9
    expected = encode_symbols(symbols, bd.Normal(mean, log_scale))
    distribution = bd.Normal(mean.cuda(), log_scale.cuda())
    assert encode_symbols(symbols.cuda(), distribution) == expected
    assert torch.equal(decode_symbols(expected, distribution), symbols.cuda())


@pytest.mark.parametrize("name", ["normal", "broadcast", "mixture", "categorical"])
def test_a_mutated_blob_gives_an_error_or_the_same_symbols(name):
    symbols, distribution = create_case(name)
    blob, generator = encode_symbols(symbols, distribution), np.random.default_rng(0)
    for size in range(len(blob)):
        with pytest.raises(FormatError):
            decode_symbols(blob[:size], distribution)
    for _ in range(300):
        mutated = bytearray(blob)
        mutated[generator.integers(generator.choice([12, len(blob)]))] = generator.integers(256)
        try:
            decoded = decode_symbols(mutated, distribution)
        except FormatError:
            continue
        assert torch.equal(decoded, symbols)


def test_a_wrong_distribution_is_an_error():
    symbols, distribution = create_case("normal")
    blob = encode_symbols(symbols, distribution)
    assert len(encode_symbols(symbols, distribution, check=False)) == len(blob) - 4
    with pytest.raises(FormatError, match="does not decode under distribution"):
        decode_symbols(blob, bd.Normal(distribution.mean + 1, distribution.log_scale))


ONES, SYMBOLS = torch.ones(3), torch.tensor([0, 1, 2])


@pytest.mark.parametrize(
    ("symbols", "distribution", "message"),
    [
        (SYMBOLS, bd.Normal(ONES * math.nan, ONES), "distribution.mean contains nan"),
        (SYMBOLS, bd.Normal(ONES, -ONES * math.inf), "log_scale contains -inf"),
        (SYMBOLS, td.Normal(ONES, ONES * 0, validate_args=False), "scale contains 0"),
        (SYMBOLS, td.Bernoulli(-ONES, validate_args=False), "probs contains -1"),
        (SYMBOLS, bd.Categorical(-ONES * math.inf), "zero total probability"),
        (SYMBOLS, bd.Normal(ONES, ONES[:2]), "shapes that broadcast"),
        (SYMBOLS, bd.Mixture(ONES[:2], bd.Normal(ONES, ONES)), "2 components"),
        (SYMBOLS[:2], bd.Normal(ONES, ONES), r"symbols has shape \(2,\)"),
        (SYMBOLS.to("meta"), bd.Normal(ONES, ONES), "symbols is on meta"),
        (SYMBOLS, bd.Categorical(ONES[:2]), "symbols contains 2; expected 0 to 1"),
        (SYMBOLS << 30, bd.Normal(ONES, ONES), "symbols contains 2147483648"),
        (ONES, bd.Normal(ONES, ONES), "symbols has dtype"),
        (SYMBOLS, td.Poisson(ONES), "distribution is a Poisson"),
    ],
)
def test_bad_input_names_the_argument(symbols, distribution, message):
    for encode in (encode_symbols, AnsStack().push, RangeEncoder().encode):
        with pytest.raises(InputError, match=message):
            encode(symbols, distribution)


def test_a_range_decoder_stops_after_the_end():
    with pytest.raises(BitfoldError, match="truncated"):
        RangeDecoder(b"ab").decode(bd.Categorical(ONES), shape=(1000,))


@pytest.mark.parametrize("name", NAMES[8:])
def test_torch_distributions_work_under_exact_mode(name):
    symbols, distribution = create_case(name)
    with exact_mode():
        actual = distribution.log_prob(symbols[5:6].float())
    torch.testing.assert_close(actual, distribution.log_prob(symbols[5:6].float()))


@pytest.mark.parametrize(
    ("digit_count", "expected"), [(10, DeviceMode.EAGER), (1 << 30, DeviceMode.TRACED)]
)
def test_steps_are_fused_only_on_request(monkeypatch, digit_count, expected):
    digits = torch.empty(digit_count, device="meta")
    monkeypatch.delenv(MODE_VARIABLE, raising=False)
    assert device_lanes._select_mode(digits) == expected
    monkeypatch.setenv(MODE_VARIABLE, "fused")
    assert device_lanes._select_mode(digits) == DeviceMode.FUSED
