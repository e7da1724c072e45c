"""Estimates of conditional entropy, mutual information and Markov order."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from bitfold.evaluation.analysis.rate_curve import RatePoint, compute_rate_distortion_curve
from bitfold.evaluation.analysis.sample import CHUNK_SIZE, Sample
from bitfold.models.markov.evidence import (
    DECISIVE_BITS,
    compute_order_evidence,
    get_default_max_order,
    select_order,
)
from bitfold.models.markov.ngrams import MAX_ORDER, count_ngrams
from bitfold.theory.checks import as_integer
from bitfold.theory.estimates import Correction, Profile

DISTANCES = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128, 256, 1024)
MAX_NGRAM_COUNT = 5_000_000  # Summed over all lengths; limits memory use to under 1 GB.
MAX_SPARSE_PAIR_COUNT = 1 << 22
MIN_SYMBOL_COUNT = 100
MAX_UNSEEN_FRACTION = 0.02

_HASH_FACTOR = np.uint32(0x9E3779B1)
_HASH_SAMPLING = 1 << 10


@dataclass(frozen=True)
class OrderEstimate:
    """Estimates of the entropy of a symbol conditioned on the preceding `order` symbols.

    Attributes:
        order: The context length in symbols.
        bits_per_symbol: The bias-corrected conditional entropy.
        plug_in_bits_per_symbol: The conditional entropy of the empirical distribution.
        evidence_bits_per_symbol: −log₂ of the marginal likelihood per symbol, which includes the
            cost of learning the parameters.
        reliable: Whether the sample is large enough for this order.
    """

    order: int
    bits_per_symbol: float
    plug_in_bits_per_symbol: float
    evidence_bits_per_symbol: float
    reliable: bool


@dataclass(frozen=True)
class DistanceEstimate:
    """The bias-corrected mutual information, in bits, of two symbols `distance` positions apart.

    `reliable` is False if the sample is too small for the estimate.
    """

    distance: int
    bits: float
    reliable: bool


@dataclass(frozen=True)
class Analysis:
    """The result of `analyze`. The field names are the keys of `bitfold analyze --json`.

    Attributes:
        symbols: The number of symbols in the sample.
        distinct_symbols: The number of distinct symbols in the sample.
        entropy_bits_per_symbol: The bias-corrected entropy of order 0.
        orders: One estimate per Markov order, starting at 0.
        preferred_order: The lowest order that no other order decisively exceeds in evidence.
        runner_up_order: The other order with the highest evidence, or None if there is none.
        log2_bayes_factor: log₂ of the evidence ratio of `preferred_order` to `runner_up_order`.
        mutual_information: One estimate per distance, up to half the sample length.
        rate_distortion: The rate–distortion curve of numeric data; empty for bytes.
        warnings: Messages about unreliable or omitted estimates.
    """

    symbols: int
    distinct_symbols: int
    entropy_bits_per_symbol: float
    orders: list[OrderEstimate]
    preferred_order: int
    runner_up_order: int | None
    log2_bayes_factor: float | None
    mutual_information: list[DistanceEstimate]
    rate_distortion: list[RatePoint]
    warnings: list[str]


def analyze(sample: Sample, max_order: int | None = None) -> Analysis:
    """Estimate the entropy, mutual information and rate–distortion curve of `sample`.

    Args:
        sample: The data to analyze.
        max_order: The highest Markov order, from 0 to `MAX_ORDER`. The default is the Markov
            model's default for the alphabet size. Orders that need too much memory are omitted.

    Raises:
        InputError: If `max_order` is not an integer in that range.
    """
    if max_order is None:
        max_order = get_default_max_order(sample.alphabet_size)
    requested_length = min(as_integer("max_order", max_order, 0, MAX_ORDER) + 1, len(sample))
    levels = count_ngrams(
        sample.iter_chunks(), sample.alphabet_size, _find_max_ngram_length(sample, requested_length)
    )
    profiles = [Profile.from_counts(level.counts) for level in levels]
    evidence = compute_order_evidence(levels, sample.alphabet_size)
    distinct_count = len(levels[0].counts)
    del levels

    max_bits = math.log2(sample.alphabet_size)
    corrected, plug_in = (
        _compute_conditional_entropies(profiles, c, max_bits) for c in ("grassberger", "none")
    )
    evidence_rates = [abs(entry.bits) / len(sample) for entry in evidence]
    orders = [
        OrderEstimate(k, corrected[k], plug_in[k], evidence_rates[k], _is_reliable(profile))
        for k, profile in enumerate(profiles)
    ]
    best = select_order(evidence)
    alternatives = sorted(
        (entry for entry in evidence if entry is not best), key=lambda entry: entry.bits
    )
    numbers = sample.numbers
    analysis = Analysis(
        symbols=len(sample),
        distinct_symbols=distinct_count,
        entropy_bits_per_symbol=corrected[0],
        orders=orders,
        preferred_order=best.order,
        runner_up_order=alternatives[0].order if alternatives else None,
        log2_bayes_factor=alternatives[0].bits - best.bits if alternatives else None,
        mutual_information=_estimate_mutual_information(sample),
        rate_distortion=[] if numbers is None else compute_rate_distortion_curve(numbers),
        warnings=[],
    )
    analysis.warnings.extend(_generate_warnings(analysis, sample, requested_length))
    return analysis


def _compute_entropy_bits(profile: Profile, correction: Correction = "grassberger") -> float:
    return profile.entropy_nats(correction) / math.log(2)


def _compute_conditional_entropies(
    profiles: list[Profile], correction: Correction, max_bits: float
) -> list[float]:
    """Return H(n-gram) − H(context) in bits for each n-gram length, clipped to [0, `max_bits`]."""
    entropies = [_compute_entropy_bits(profile, correction) for profile in profiles]
    return np.diff(entropies, prepend=0).clip(0, max_bits).tolist()


def _is_reliable(profile: Profile) -> bool:
    return (
        profile.sample_count >= MIN_SYMBOL_COUNT
        and profile.unseen_probability <= MAX_UNSEEN_FRACTION
    )


def _find_max_ngram_length(sample: Sample, length: int) -> int:
    """Return the largest n-gram length, at most `length`, that fits in `MAX_NGRAM_COUNT`.

    The number of distinct n-grams is estimated from the 1 in `_HASH_SAMPLING` with the lowest hash.
    """
    if len(sample) * length <= MAX_NGRAM_COUNT:
        return length
    sampled_hashes = [np.zeros(0, np.uint32)] * length
    for chunk in sample.iter_chunks(length - 1):
        hashes = np.full(len(chunk) - length + 1, _HASH_FACTOR)
        for k in range(len(sampled_hashes)):
            hashes ^= hashes >> 15
            hashes += chunk[k : k + len(hashes)]
            hashes *= _HASH_FACTOR
            sampled_hashes[k] = np.union1d(
                sampled_hashes[k], hashes[hashes < 2**32 // _HASH_SAMPLING]
            )
        totals = np.cumsum([len(entry) for entry in sampled_hashes]) * _HASH_SAMPLING
        del sampled_hashes[max(1, int((totals <= MAX_NGRAM_COUNT).sum())) :]
    return len(sampled_hashes)


def _estimate_mutual_information(sample: Sample) -> list[DistanceEstimate]:
    estimates, size = [], sample.alphabet_size
    for distance in (d for d in DISTANCES if d <= len(sample) // 2):
        pairs = (
            chunk[:-distance].astype(np.intp) * size + chunk[distance:]
            for chunk in sample.iter_chunks(distance)
        )
        if size**2 <= CHUNK_SIZE:
            counts = np.zeros(size**2, np.int64)
            for chunk in pairs:
                counts += np.bincount(chunk, minlength=size**2)
            cells = np.arange(size**2)
        else:
            first_pairs = np.concatenate([*islice(pairs, MAX_SPARSE_PAIR_COUNT // CHUNK_SIZE)])
            cells, counts = np.unique(first_pairs, return_counts=True)
        marginals = (
            Profile.from_counts(np.bincount(side, counts)) for side in np.divmod(cells, size)
        )
        joint = Profile.from_counts(counts)
        bits = max(0.0, sum(map(_compute_entropy_bits, marginals)) - _compute_entropy_bits(joint))
        estimates.append(DistanceEstimate(distance, bits, _is_reliable(joint)))
    return estimates


def _generate_warnings(analysis: Analysis, sample: Sample, requested_length: int) -> Iterator[str]:
    if sample.bin_width is not None:
        yield f"entropies are of the values rounded to steps of {sample.bin_width:.4g}"
    if unreliable := [entry.order for entry in analysis.orders if not entry.reliable]:
        yield f"the sample is too small for the entropy of order {unreliable[0]} and up"
    if unreliable := [
        entry.distance for entry in analysis.mutual_information if not entry.reliable
    ]:
        listed = ", ".join(map(str, unreliable))
        distance_text = "any distance" if unreliable == [*DISTANCES] else f"distance {listed}"
        yield f"the sample is too small for the mutual information at {distance_text}"
    if sample.alphabet_size**2 > CHUNK_SIZE and len(sample) > MAX_SPARSE_PAIR_COUNT:
        yield f"the mutual information is of the first {MAX_SPARSE_PAIR_COUNT:,} symbols"
    if unreliable_points := [entry for entry in analysis.rate_distortion if not entry.reliable]:
        level = unreliable_points[0].distortion
        yield f"the sample is too small for the rate at a distortion of {level:.4g} or less"
    highest_order = analysis.orders[-1].order
    if highest_order + 1 < requested_length:
        yield f"orders above {highest_order} have too many different contexts to count"
    if analysis.preferred_order == highest_order > 0:
        yield f"order {highest_order} is the highest that was weighed: a higher one may be better"
    if analysis.log2_bayes_factor is not None and analysis.log2_bayes_factor < DECISIVE_BITS:
        order_text = f"{analysis.preferred_order} and {analysis.runner_up_order}"
        yield f"the evidence does not decide between orders {order_text}"
