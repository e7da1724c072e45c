import heapq
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bitfold.coding.coders import DECODERS, ENCODERS, SYMBOL_CODES
from bitfold.coding.coders.base import TOTAL_FREQUENCY, to_frequencies
from bitfold.coding.coders.digits import code_digits, get_grid_shape
from bitfold.coding.coders.prefix_codes import (
    MAX_CODEWORD_BITS,
    compute_huffman_lengths,
    compute_shannon_lengths,
)
from bitfold.coding.coders.stream_codes import BitCounter
from bitfold.coding.symbol_codes import SymbolCode, huffman_code, shannon_code
from bitfold.errors import DamagedFileError, InputError

every_coder = pytest.mark.parametrize("name", ENCODERS)
distributions = st.lists(st.integers(1, 10**6), min_size=2, max_size=12).map(
    lambda weights: np.array(weights) / sum(weights)
)


def draw_symbols(size, count, seed=0):
    random = np.random.default_rng(seed)
    frequencies = to_frequencies(random.dirichlet(np.full(size, 0.2), count))
    points = random.integers(TOTAL_FREQUENCY, size=(count, 1))
    return frequencies, (frequencies.cumsum(axis=1) <= points).sum(axis=1).astype(np.uint32)


def run_round_trip(name, steps):
    encoder = ENCODERS[name]()
    for frequencies, symbols in steps:
        encoder.code(frequencies, symbols)
    payload = encoder.finish()
    decoder = DECODERS[name](payload)
    for frequencies, symbols in steps:
        decoded = np.full_like(symbols, 77)
        decoder.code(frequencies, decoded)
        assert (decoded == symbols).all()
    return payload


def entropy(p):
    return -(p * np.log2(p)).sum()


@given(st.lists(st.floats(0, 1e30), min_size=1, max_size=40).filter(any))
def test_frequencies_are_positive_and_sum_to_the_total(weights):
    weights = np.array([weights])
    frequencies = to_frequencies(weights)
    assert frequencies.sum() == TOTAL_FREQUENCY
    assert frequencies.min() >= (2 if weights.size == 2 else 1)
    assert np.allclose(
        frequencies / TOTAL_FREQUENCY, weights / weights.sum(), atol=80 / TOTAL_FREQUENCY
    )


@every_coder
def test_steps_of_any_alphabet_round_trip(name):
    run_round_trip(
        name, [draw_symbols(size, count) for size, count in [(1, 3), (2, 50), (5, 1), (300, 20)]]
    )
    assert run_round_trip(name, [draw_symbols(1, 9)]) == b""


@every_coder
def test_the_least_likely_symbols_round_trip(name):
    rows = [[TOTAL_FREQUENCY - 2, 1, 1], [1, TOTAL_FREQUENCY - 2, 1], [1, 1, TOTAL_FREQUENCY - 2]]
    steps = [(np.array([row] * 3, np.int32), np.arange(3, dtype=np.uint16)) for row in rows]
    steps.append(
        (np.array([[2, TOTAL_FREQUENCY - 2]] * 2, np.int32), np.arange(2, dtype=np.uint16))
    )
    steps.append(draw_symbols(70_000, 2))
    run_round_trip(name, steps)


@every_coder
def test_dtype_and_memory_order_do_not_change_the_bytes(name):
    frequencies, symbols = draw_symbols(7, 40)
    other = np.asfortranarray(frequencies, np.float32), symbols.astype(np.int64).repeat(2)[::2]
    assert run_round_trip(name, [other]) == run_round_trip(name, [(frequencies, symbols)])


@pytest.mark.parametrize("name", ["range", "ans"])
def test_stream_codes_reach_the_information_content(name):
    frequencies, symbols = draw_symbols(20, 5000)
    bits, bit_counter = (
        -np.log2(frequencies[np.arange(5000), symbols] / TOTAL_FREQUENCY).sum(),
        BitCounter(),
    )
    bit_counter.code(frequencies, symbols)
    assert bit_counter.bits == pytest.approx(bits)
    assert bits - 32 < 8 * len(run_round_trip(name, [(frequencies, symbols)])) < bits + 64


@pytest.mark.parametrize("name", SYMBOL_CODES)
def test_symbol_codes_write_their_lengths_and_detect_a_short_payload(name):
    frequencies, symbols = draw_symbols(20, 500)
    payload = run_round_trip(name, [(frequencies, symbols)])
    bits = SYMBOL_CODES[name](frequencies)[np.arange(500), symbols].sum()
    assert len(payload) == math.ceil(bits / 8)
    with pytest.raises(DamagedFileError):
        DECODERS[name](payload[:-1]).code(frequencies, symbols)


@pytest.mark.parametrize(
    ("name", "payload"), [("range", b"abc"), ("ans", b"abcd\0\0\0\0"), ("shannon", b"\xff" * 9)]
)
def test_impossible_payloads_are_rejected(name, payload):
    with pytest.raises(DamagedFileError):
        DECODERS[name](payload).code(to_frequencies(np.ones((1, 3))), np.zeros(1, np.uint16))


def test_the_deepest_huffman_tree_fits():
    weights = [1, 1, 1]
    while sum(weights) + sum(weights[:-1]) + 1 <= TOTAL_FREQUENCY:
        weights.append(sum(weights[:-1]) + 1)
    weights[-1] += TOTAL_FREQUENCY - sum(weights)
    frequencies = np.array([weights] * len(weights), np.int32)
    assert MAX_CODEWORD_BITS - 2 <= compute_huffman_lengths(frequencies).max() <= MAX_CODEWORD_BITS
    run_round_trip("huffman", [(frequencies, np.arange(len(weights), dtype=np.uint16))])


@given(distributions)
def test_huffman_is_optimal_and_shannon_within_a_bit(p):
    frequencies = to_frequencies(p[None])
    p = frequencies[0] / TOTAL_FREQUENCY
    heap, optimum = sorted(p), 0
    while len(heap) > 1:
        merged = heapq.heappop(heap) + heapq.heappop(heap)
        optimum += merged
        heapq.heappush(heap, merged)
    huffman, shannon = (
        compute_huffman_lengths(frequencies)[0],
        compute_shannon_lengths(frequencies)[0],
    )
    assert (shannon == np.ceil(-np.log2(p))).all()
    assert p @ huffman == pytest.approx(optimum)
    assert entropy(p) - 1e-9 <= p @ huffman <= p @ shannon < entropy(p) + 1


@pytest.mark.parametrize("size", [2, 16, 17, 256, 257, 5000, 150_000])
def test_digits_cost_what_the_whole_symbol_does(size):
    weights = np.zeros((50, math.prod(get_grid_shape(size))), np.float32)
    weights[:, :size], symbols = draw_symbols(size, 50)
    bits, bit_counter = (
        -np.log2(weights[np.arange(50), symbols] / TOTAL_FREQUENCY).sum(),
        BitCounter(),
    )
    code_digits(bit_counter, weights.reshape(50, *get_grid_shape(size)), symbols, size)
    assert bit_counter.bits == pytest.approx(bits, rel=1e-3)


def test_known_codes():
    p = [0.15, 0.4, 0.25, 0.2]
    assert huffman_code(p).codewords == ("110", "0", "10", "111")
    assert shannon_code(p).codewords == ("100", "00", "01", "101")
    assert (huffman_code(p).kraft_sum, shannon_code(p).kraft_sum) == (1, 0.75)
    assert huffman_code(p).expected_length(p) == pytest.approx(1.95)
    assert huffman_code([0.2] * 5).codewords == ("110", "111", "00", "01", "10")


@pytest.mark.parametrize(("name", "build"), [("huffman", huffman_code), ("shannon", shannon_code)])
def test_a_fixed_code_writes_what_its_coder_does(name, build):
    frequencies = np.array([[3, 1, 3, 3, 1, 5]], np.int32) * (TOTAL_FREQUENCY // 16)
    symbols = np.arange(6, dtype=np.uint16)
    payload = run_round_trip(name, [(frequencies.repeat(6, axis=0), symbols)])
    bits = "".join(f"{byte:08b}" for byte in payload)
    assert bits.startswith(build(frequencies[0] / TOTAL_FREQUENCY).encode(symbols))


@pytest.mark.parametrize("build", [huffman_code, shannon_code])
@given(p=distributions, block_length=st.integers(1, 3))
def test_blocks_round_trip_and_approach_the_entropy(build, p, block_length):
    code = build(p, block_length)
    symbols = np.random.default_rng(0).integers(len(p), size=6 * block_length).tolist()
    assert code.is_prefix_free
    assert code.kraft_sum <= 1
    assert code.decode(code.encode(symbols)) == symbols
    assert entropy(p) - 1e-9 <= code.expected_length(p) < entropy(p) + 1 / block_length


@pytest.mark.parametrize("build", [huffman_code, shannon_code])
@pytest.mark.parametrize("p", [[1.0], [0.5, 0.5, 1e-20], [1, 1e-300], 0.5 ** np.arange(1, 100)])
def test_extreme_distributions_give_prefix_codes(build, p):
    code, symbols = build(p), list(range(len(p)))
    assert code.decode(code.encode(symbols)) == symbols
    assert code.encode([]) == ""


def test_bad_input_to_a_fixed_code_is_named():
    code = huffman_code([0.5, 0, 0.25, 0.25])
    assert code.expected_length([0.25] * 4) == math.inf
    assert not SymbolCode(["0", "01"]).is_prefix_free
    for call, message in [
        (lambda: code.encode([0, 1]), "position 1 has no codeword"),
        (lambda: code.encode([0, 0, 4]), "4 at position 2"),
        (lambda: code.decode("01"), "position 1"),
        (lambda: code.decode([0, 1]), "string of 0s and 1s"),
        (lambda: huffman_code([0.5, 0.5], 2).encode([1]), "block_length=2, not 1"),
        (lambda: SymbolCode(["0", "01"]).decode("0"), "prefix-free"),
        (lambda: SymbolCode(["0", "2"]), "0s and 1s"),
        (lambda: huffman_code([0.5, 0.6]), "sum"),
        (lambda: shannon_code([0.1] * 10, 9), "limit"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
