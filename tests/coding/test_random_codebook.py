import math
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from bitfold.coding.random_codebook import RandomCodebook
from bitfold.errors import DamagedFileError, InputError
from bitfold.theory import Gaussian, lossy_log_likelihood

BERNOULLI = [0.75, 0.25], "hamming", 0.1
NORMAL = Gaussian(0, 0.6), "squared", 0.4


def sample_bernoulli(count):
    return (np.random.default_rng(0).random(count) < 0.3).astype(int)


@pytest.mark.parametrize(
    ("code", "x", "n"),
    [
        (BERNOULLI, sample_bernoulli(2000), 20),
        (NORMAL, np.random.default_rng(0).normal(size=600), 6),
    ],
)
def test_every_block_is_within_the_level_at_near_the_lossy_likelihood(code, x, n):
    message = RandomCodebook(*code, n, seed=5).encode(x)
    restored = RandomCodebook(*code, n, seed=5).decompress(message.data)
    assert np.array_equal(restored, message.restored)
    assert ((restored - x) ** 2).reshape(-1, n).mean(axis=1).max() <= code[2]
    ideal = -np.mean([lossy_log_likelihood(block, *code) for block in x.reshape(-1, n)])
    assert 0 < 8 * len(message.data) - message.block_bits.sum() < 64
    assert ideal < 8 * len(message.data) / (len(x) / n) <= ideal + 2 * math.log2(n) + 3


def test_a_short_last_block_is_within_the_level_too():
    x, codebook = sample_bernoulli(47), RandomCodebook(*BERNOULLI, 20)
    assert np.array_equal(codebook.decompress(codebook.compress(x))[40:], x[40:])


def test_format_is_stable():
    assert (
        RandomCodebook(*BERNOULLI, 10).compress(np.arange(25) % 3 // 2).hex()
        == "2c9dd340ae25d3970d"
    )
    assert RandomCodebook(*NORMAL, 2).decompress(bytes.fromhex("48eb66e362")).tolist() == [
        0.7629663725719641,
        -1.363675923315512,
    ]


def test_no_quantile_is_near_a_tie():
    scaled = special.ndtri((np.arange(2**16) + 0.5) / 2**16) * 2**12
    assert np.abs(scaled % 1 - 0.5).min() > 1e-6


@pytest.mark.parametrize("code", [BERNOULLI, NORMAL])
def test_long_search_is_rejected_with_feasible_block_length(code):
    x = sample_bernoulli(1000)
    with pytest.raises(InputError, match=r"block_length=(\d+) would work") as exception_info:
        RandomCodebook(*code, 1000).compress(x, max_draws=1e6)
    length = int(re.search(r"=(\d+)", str(exception_info.value))[1])
    assert length > 10
    RandomCodebook(*code, length).compress(x, max_draws=1e6)


@pytest.mark.parametrize(("distortion", "level"), [("squared", 4), ("hamming", 0.5)])
def test_draw_count_estimate_is_within_factor_of_two(distortion, level):
    x, code = np.random.default_rng(0).integers(16, size=120), ([1 / 16] * 16, distortion, level)
    draws = sum(6 * 2 ** -lossy_log_likelihood(block, *code) for block in x.reshape(-1, 6))
    RandomCodebook(*code, 6).compress(x, max_draws=2 * draws)
    with pytest.raises(InputError, match="would work"):
        RandomCodebook(*code, 6).compress(x, max_draws=draws / 2)


def test_unreachable_level_is_rejected():
    with pytest.raises(InputError, match="raise level"):
        RandomCodebook([1, 0], "hamming", 0.1, 4).compress([1, 1, 1, 1])


def test_corruption_and_wrong_codebook_are_detected():
    codebook = RandomCodebook(*BERNOULLI, 10)
    data = codebook.compress(sample_bernoulli(50))
    for corrupted in b"", data[:-1], data + b"\0", bytes([data[0] ^ 1]) + data[1:]:
        with pytest.raises(DamagedFileError):
            codebook.decompress(corrupted)
    with pytest.raises(DamagedFileError, match="another q, block_length or seed"):
        RandomCodebook(*BERNOULLI, 10, seed=1).decompress(data)


@given(st.binary(max_size=12))
def test_malformed_message_has_bounded_output(body):
    codebook = RandomCodebook(*BERNOULLI, 10)
    try:
        restored = codebook.decompress(body + codebook._compute_checksum(body))
    except DamagedFileError:
        return
    assert len(restored) <= 10 * 8 * len(body)
