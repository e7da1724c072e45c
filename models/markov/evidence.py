"""The marginal likelihood of each Markov order, under Dirichlet priors that back off.

A context's distribution is drawn from a Dirichlet prior with concentration α around that of the
context one symbol shorter, and the empty context's from one around the uniform distribution. The
marginal likelihood sums over which draws came from the shorter context, which is intractable but
for two cases. Each order gets the better of them:

- Where data is sparse, one term leads: only a symbol's first draw in each context came from the
  shorter one, as in Kneser–Ney smoothing. That term is a lower bound.
- With a huge α for all shorter contexts, they stay uniform, and the usual closed form holds.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize_scalar

from bitfold.models.markov.ngrams import (
    CONCENTRATION_RANGE,
    Level,
    apply_continuation_counts,
    compute_suffix_links,
    get_max_packed_length,
)
from bitfold.theory.dirichlet import log_rising_factorial

DECISIVE_BITS = math.log2(100)  # A Bayes factor of 100.


@dataclass(frozen=True)
class Evidence:
    """The marginal likelihood of the data under one order, with its parameters integrated out."""

    order: int
    bits: float  # −log₂ of the marginal likelihood.
    concentrations: tuple[float, ...]  # α for contexts of length 0 to `order`.


def get_default_max_order(alphabet_size: int) -> int:
    """Return the highest order, up to 16, whose n-grams over `alphabet_size` fit in 64 bits."""
    return min(16, get_max_packed_length(alphabet_size) - 1)


def compute_order_evidence(
    levels: Sequence[Level], alphabet_size: int, concentration: float | None = None
) -> list[Evidence]:
    """Return the evidence of each order from 0 to len(`levels`) − 1.

    Args:
        levels: The result of `count_ngrams`.
        alphabet_size: The number of distinct symbols.
        concentration: The α of every context length, or None to optimize each one.
    """

    def add_level(lower: Evidence, nats: Callable[[float], float]) -> Evidence:
        alpha = concentration or _optimize_concentration(nats)
        bits = lower.bits - nats(alpha) / math.log(2)
        return Evidence(lower.order + 1, bits, (*lower.concentrations, alpha))

    evidences, lower = [], Evidence(-1, 0.0, ())
    continuation_levels = apply_continuation_counts(levels, compute_suffix_links(levels))
    for order, level in enumerate(levels):
        table, candidates = _Table(level, alphabet_size), []
        if order:
            lower_table = _Table(continuation_levels[order - 1], alphabet_size)
            lower = add_level(
                lower,
                lower_table.log_evidence_backoff if order > 1 else lower_table.log_evidence_uniform,
            )
            candidates.append(add_level(lower, table.log_evidence_backoff))
        elif concentration is None:  # α = ∞, which the largest α is far from on a wide alphabet.
            uniform_bits = int(level.counts.sum()) * math.log2(alphabet_size)
            candidates.append(Evidence(0, uniform_bits, CONCENTRATION_RANGE[1:]))
        if not order or concentration is None:
            uniform = Evidence(order - 1, 0.0, CONCENTRATION_RANGE[1:] * order)
            candidates.append(add_level(uniform, table.log_evidence_uniform))
        evidences.append(min(candidates, key=lambda evidence: evidence.bits))
    return evidences


def select_order(evidences: Sequence[Evidence]) -> Evidence:
    """Return the lowest order in `evidences` that is within `DECISIVE_BITS` of the best."""
    min_bits = min(candidate.bits for candidate in evidences)
    return next(candidate for candidate in evidences if candidate.bits < min_bits + DECISIVE_BITS)


class _Table:
    """A level's factor of the marginal likelihood, in nats, from histograms of its counts."""

    def __init__(self, level: Level, alphabet_size: int) -> None:
        self._counts, self._count_repeats = np.unique(level.counts, return_counts=True)
        self._totals = np.unique(level.totals, return_counts=True)
        self._size = alphabet_size

    def log_evidence_uniform(self, alpha: float) -> float:
        """Σ over contexts of ln [Γ(α) / Γ(α + total) · Π Γ(α/K + count) / Γ(α/K)]."""
        symbol_nats = log_rising_factorial(alpha / self._size, self._counts, self._count_repeats)
        return symbol_nats - log_rising_factorial(alpha, *self._totals)

    def log_evidence_backoff(self, alpha: float) -> float:
        """Σ over contexts of ln [Γ(α) / Γ(α + total) · Π α Γ(count)], without the first draws."""
        first_draw_nats = int(self._count_repeats.sum()) * math.log(alpha)
        repeat_nats = log_rising_factorial(1, self._counts - 1, self._count_repeats)
        return first_draw_nats + repeat_nats - log_rising_factorial(alpha, *self._totals)


def _optimize_concentration(nats: Callable[[float], float]) -> float:
    best = minimize_scalar(
        lambda log_alpha: -nats(math.exp(log_alpha)), bounds=np.log(CONCENTRATION_RANGE)
    )
    return float(np.clip(math.exp(best.x), *CONCENTRATION_RANGE))
