"""The random-codebook code: store the index of the first random word within the distortion level.

The encoder and the decoder draw the same words from Q. The index of a block x is geometric with
mean 1 / Q(B(x, D)), which is the expected search length, and takes about −log₂ Q(B(x, D)) bits.
"""

import functools
import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import chndtr, logsumexp, ndtri

from bitfold.errors import ConvergenceError, DamagedFileError, InputError
from bitfold.theory import balls, checks
from bitfold.theory.checks import Values
from bitfold.theory.continuous import Gaussian
from bitfold.theory.distortion import as_level, build_distortion_matrix, validate_squared

MAX_BLOCK_LENGTH = 1 << 12
MAX_DRAWS = 1 << 30  # The default limit on the expected number of symbols drawn per message.
BATCH_DRAWS = 1 << 16
INDEX_BITS = 48
# Exceeding the expected search length by this factor has probability e⁻¹⁰⁰.
MAX_SEARCH_RATIO = 100
QUANTILE_COUNT, QUANTILE_SCALE = 1 << 16, 1 << 12


@dataclass(frozen=True)
class Message:
    """The result of `RandomCodebook.encode`.

    Attributes:
        data: The compressed bytes.
        restored: The reconstruction, with the shape of the input.
        block_bits: The size in bits of each block's index, (block count,).
    """

    data: bytes
    restored: np.ndarray
    block_bits: np.ndarray


class RandomCodebook:
    """A lossy codec that keeps the mean distortion of every block within `level`.

    The decoder needs the same `q`, `block_length` and `seed`.

    Args:
        q: The reproduction probabilities (code_size,), or a `Gaussian`.
        distortion: A matrix (source_size, code_size), or "hamming", "absolute" or "squared". A
            `Gaussian` requires "squared".
        level: The maximum mean distortion.
        block_length: The number of symbols per block, from 1 to `MAX_BLOCK_LENGTH`.
        seed: The seed of the codebook, in [0, 2⁶⁴).

    Raises:
        InputError: An argument is invalid.
    """

    def __init__(
        self,
        q: Values | Gaussian,
        distortion: Values,
        level: float,
        block_length: int,
        seed: int = 0,
    ) -> None:
        codebook_class = _GaussianCodewords if isinstance(q, Gaussian) else _DiscreteCodewords
        self._words = codebook_class(q, distortion, as_level(level))
        self.block_length = checks.as_integer(
            "block_length", block_length, maximum=MAX_BLOCK_LENGTH
        )
        self.seed = checks.as_integer("seed", seed, minimum=0, maximum=2**64 - 1)

    def compress(self, x: Values, max_draws: float = MAX_DRAWS) -> bytes:
        """Return the compressed bytes of `x`, with the arguments and errors of `encode`."""
        return self.encode(x, max_draws).data

    def encode(self, x: Values, max_draws: float = MAX_DRAWS) -> Message:
        """Encode the one-dimensional sequence `x`.

        Raises:
            InputError: `x` is invalid, or the search is expected to draw over `max_draws` symbols.
            ConvergenceError: The search for a block's codeword reached its limit.
        """
        symbols = self._words.validate_symbols(x)
        self._validate_draw_count(symbols, checks.as_positive(max_draws, "max_draws"))
        blocks = np.split(symbols, range(self.block_length, len(symbols), self.block_length))
        matches = [
            self._find_codeword(block_index, block, max_draws)
            for block_index, block in enumerate(blocks)
        ]
        codes = [_encode_elias_delta(index) for index, _ in matches]
        bits = _encode_elias_delta(len(symbols)) + "".join(codes)
        body = np.packbits(np.frombuffer(bits.encode(), np.uint8) - ord("0")).tobytes()
        restored = np.concatenate([word for _, word in matches])
        return Message(
            body + self._compute_checksum(body), restored, np.array(list(map(len, codes)))
        )

    def decompress(self, data: bytes) -> np.ndarray:
        """Return the concatenated codewords that `data` indexes.

        Raises:
            DamagedFileError: `data` is corrupt, or is from another `q`, `block_length` or `seed`.
        """
        body = bytes(data[:-4])
        if data[-4:] != self._compute_checksum(body):
            raise DamagedFileError("the data is damaged, or of another q, block_length or seed")
        integers = _read_elias_delta(body)
        symbol_count = next(integers)
        # All indices are read before any word is drawn, so a corrupt length allocates nothing.
        indices = [next(integers) for _ in range(0, symbol_count, self.block_length)]
        words = []
        for block_index, index in enumerate(indices):
            length = min(self.block_length, symbol_count - block_index * self.block_length)
            stream = self._create_bit_generator(block_index).advance((index - 1) * length)
            words.append(self._words.generate_words(stream.random_raw(length)))
        return np.concatenate(words)

    def _create_bit_generator(self, block: int) -> np.random.PCG64:
        """Return the generator of the codebook of `block`. NumPy keeps its raw stream stable."""
        return np.random.PCG64(np.random.SeedSequence(self.seed, spawn_key=(block,)))

    def _find_codeword(
        self, block_index: int, block: np.ndarray, max_draws: float
    ) -> tuple[int, np.ndarray]:
        """Return the 1-based index of the first word within the level, and that word."""
        stream, candidate_count, length = self._create_bit_generator(block_index), 0, len(block)
        while candidate_count * length < MAX_SEARCH_RATIO * max_draws and candidate_count < 1 << (
            INDEX_BITS - 1
        ):
            count = min(max(candidate_count, 64), BATCH_DRAWS // length)
            words = self._words.generate_words(stream.random_raw((count, length)))
            match_indices = np.flatnonzero(self._words.is_within_level(block, words))
            if len(match_indices):
                return candidate_count + int(match_indices[0]) + 1, words[match_indices[0]].copy()
            candidate_count += count
        raise ConvergenceError(
            f"none of {candidate_count:,} words is within level of block {block_index}"
        )

    def _validate_draw_count(self, symbols: np.ndarray, max_draws: float) -> None:
        def is_feasible(length: int) -> bool:
            full_blocks_end = len(symbols) // length * length
            log_draws = [
                logsumexp(-self._words.estimate_log_balls(blocks)) + math.log(blocks.shape[1])
                for blocks in (
                    symbols[:full_blocks_end].reshape(-1, length),
                    symbols[None, full_blocks_end:],
                )
                if blocks.size
            ]
            return bool(logsumexp(log_draws) <= math.log(max_draws))

        if is_feasible(self.block_length):
            return
        feasible_length, infeasible_length = 0, min(self.block_length, len(symbols))
        while infeasible_length - feasible_length > 1:
            middle = (feasible_length + infeasible_length) // 2
            feasible_length, infeasible_length = (
                (middle, infeasible_length) if is_feasible(middle) else (feasible_length, middle)
            )
        hint = (
            f"block_length={feasible_length} would work"
            if feasible_length
            else "raise level, or change q"
        )
        raise InputError(
            f"blocks of {self.block_length} would need more than {max_draws:.3g} draws: {hint}"
        )

    def _compute_checksum(self, body: bytes) -> bytes:
        settings = np.array([self.seed, self.block_length], "<u8").tobytes()
        return zlib.crc32(settings + self._words.parameters + body).to_bytes(4, "little")


class _DiscreteCodewords:
    """Draws symbols by comparing the top 53 bits of a random number with Q's cumulative sums."""

    def __init__(self, q: Values, distortion: Values, level: float) -> None:
        self.q, self.level = checks.as_probabilities(q, "q", ndim=1), level
        matrix = build_distortion_matrix(distortion, None, len(self.q))
        self.integer_distortions, self.unit = balls.scale_distortions_to_integers(matrix)
        # `cumsum` has a fixed order of addition, so its rounding is portable, unlike `sum`.
        cumulative = np.cumsum(checks.as_floats(q, "q"))
        self.thresholds = (cumulative / cumulative[-1] * 2.0**53).astype(np.uint64)
        self.parameters = self.thresholds.astype("<u8").tobytes()

    def validate_symbols(self, x: Values) -> np.ndarray:
        return checks.as_symbols(
            checks.as_floats(x, "x", ndim=1), "x", len(self.integer_distortions)
        )

    def generate_words(self, raw: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.thresholds, raw >> np.uint64(11), side="right")

    def is_within_level(self, block: np.ndarray, words: np.ndarray) -> np.ndarray:
        radius = balls.compute_ball_radius(len(block), self.level, self.unit)
        return self.integer_distortions[block, words].sum(axis=1) <= radius

    def estimate_log_balls(self, blocks: np.ndarray) -> np.ndarray:
        """Estimate ln Q(B) per row of `blocks`. The exact value can be slower than the search."""
        radius = balls.compute_ball_radius(blocks.shape[1], self.level, self.unit)
        return self._ball_estimator.estimate_log_probabilities(blocks, radius)

    @functools.cached_property
    def _ball_estimator(self) -> balls.BallEstimator:
        return balls.BallEstimator(self.q, self.integer_distortions)


class _GaussianCodewords:
    """Draws real numbers as sums of four Gaussian quantiles, in integers for portability."""

    def __init__(self, q: Gaussian, distortion: Values, level: float) -> None:
        validate_squared(distortion)
        self.q, self.level = q, level
        self.step = math.sqrt(q.variance) / (2 * QUANTILE_SCALE)
        self.parameters = np.array([q.mean, q.variance], "<f8").tobytes()

    def validate_symbols(self, x: Values) -> np.ndarray:
        return checks.as_finite(x, "x", ndim=1)

    def generate_words(self, raw: np.ndarray) -> np.ndarray:
        terms = compute_normal_quantiles().take(raw[..., None].view(np.uint16))
        quantile_sum = terms[..., 0] + terms[..., 1] + terms[..., 2] + terms[..., 3]
        return self.q.mean + self.step * quantile_sum

    def is_within_level(self, block: np.ndarray, words: np.ndarray) -> np.ndarray:
        return np.cumsum(np.square(words - block), axis=1)[:, -1] / len(block) <= self.level

    def estimate_log_balls(self, blocks: np.ndarray) -> np.ndarray:
        """Return ln Q(B) per row of `blocks`. It underflows only for an infeasible search."""
        length, offsets = blocks.shape[1], np.square(blocks - self.q.mean).sum(axis=1)
        if not self.q.variance:
            return np.where(offsets / length <= self.level, 0, -math.inf)
        probabilities = chndtr(
            length * self.level / self.q.variance, length, offsets / self.q.variance
        )
        return checks.safe_log(np.nan_to_num(probabilities))


@functools.cache
def compute_normal_quantiles() -> np.ndarray:
    """Return Φ⁻¹((i + ½) / 2¹⁶) in units of 2⁻¹². None is near a tie, so rounding is portable."""
    quantiles = ndtri((np.arange(QUANTILE_COUNT) + 0.5) / QUANTILE_COUNT)
    return np.rint(quantiles * QUANTILE_SCALE).astype(np.int32)


def _encode_elias_delta(number: int) -> str:
    """Return the Elias delta code of `number` i ≥ 1, in ≤ log₂ i + 2 log₂(1 + log₂ i) + 1 bits."""
    width = f"{number.bit_length():b}"
    return "0" * (len(width) - 1) + width + f"{number:b}"[1:]


def _read_elias_delta(data: bytes) -> Iterator[int]:
    """Yield the integers in `data`, and raise `DamagedFileError` on a read past the last."""
    bits = (np.unpackbits(np.frombuffer(data, np.uint8)) + ord("0")).tobytes()
    start = 0
    while (first := bits.find(b"1", start, start + INDEX_BITS.bit_length())) >= 0:
        digits = 2 * first - start + 1
        width = int(bits[first:digits], 2)
        start = digits + width - 1
        if width > INDEX_BITS or start > len(bits):
            break
        yield int(b"1" + bits[digits:start], 2)
    raise DamagedFileError("the data does not hold an index for every block")
