"""Synthetic sources with known distributions: independent, Markov and hidden Markov."""

from collections.abc import Sized
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from bitfold.common.jit_cache import compile_cached
from bitfold.errors import ConfigError, InputError
from bitfold.file_io.content import MAX_ALPHABET_SIZE
from bitfold.theory.checks import as_integer, as_positive, as_probabilities, safe_log
from bitfold.theory.forward_backward import HiddenMarkov

SOURCE_TYPES = ("independent", "markov", "hmm")
MAX_TABLE_ENTRIES = 1 << 24


class Source(Protocol):
    """A distribution over sequences that supports sampling and exact likelihood evaluation."""

    @property
    def alphabet_size(self) -> int:
        """The number of symbol values, K. Symbols range from 0 to K - 1."""

    def sample(self, length: int, generator: np.random.Generator) -> np.ndarray:
        """Sample one sequence (length,) of uint8 or uint16 with `generator`."""

    def information_content(self, symbols: np.ndarray) -> float:
        """Return −log₂ p(symbols) in bits, for `symbols` of shape (N,).

        For a sample of this source, the result divided by N converges to the entropy rate.
        """


@dataclass(frozen=True)
class MarkovSource:
    """A Markov source of any order. The context before the first symbol is all zeros.

    Attributes:
        table: Probabilities (K^order, K). The row index is the context as a number in base K, with
            the oldest symbol most significant. With one row, symbols are independent.
    """

    table: np.ndarray

    @property
    def alphabet_size(self) -> int:
        return self.table.shape[1]

    def sample(self, length: int, generator: np.random.Generator) -> np.ndarray:
        cumulative = self.table.cumsum(axis=1)
        symbols: np.ndarray = _sample_chain(
            cumulative / cumulative[:, -1:], generator.random(length)
        )
        return symbols.astype(np.min_scalar_type(self.alphabet_size - 1))

    def information_content(self, symbols: np.ndarray) -> float:
        contexts, radix_power, lag = np.zeros(len(symbols), np.int64), 1, 1
        while radix_power < len(self.table):
            contexts[lag:] += symbols[:-lag].astype(np.int64) * radix_power
            radix_power, lag = radix_power * self.alphabet_size, lag + 1
        return float(-safe_log(self.table[contexts, symbols]).sum() / np.log(2))


@dataclass(frozen=True)
class HiddenMarkovSource:
    """A hidden Markov source.

    Attributes:
        states: The first-order Markov chain of the S hidden states.
        emission: Probabilities (S, K) of each symbol in each state.
    """

    states: MarkovSource
    emission: np.ndarray

    @property
    def alphabet_size(self) -> int:
        return self.emission.shape[1]

    def sample(self, length: int, generator: np.random.Generator) -> np.ndarray:
        path = self.states.sample(length, generator)
        symbols = np.empty(length, np.min_scalar_type(self.alphabet_size - 1))
        for state, row in enumerate(self.emission):
            indices = np.flatnonzero(path == state)
            symbols[indices] = generator.choice(len(row), len(indices), p=row)
        return symbols

    def information_content(self, symbols: np.ndarray) -> float:
        table = self.states.table
        return HiddenMarkov(table[0], table, self.emission).information_content(symbols)


def make_source(
    kind: str,
    *,
    alphabet_size: int = 8,
    order: int = 2,
    states: int = 4,
    concentration: float = 0.5,
    seed: int = 0,
    transition: Any = None,
    emission: Any = None,
) -> Source:
    """Create a source. Tables that are not passed are sampled from a Dirichlet distribution.

    A table that is passed overrides the size arguments that its shape determines.

    Args:
        kind: `independent`, `markov` or `hmm`.
        alphabet_size: The number of symbol values, K.
        order: The context length of a Markov source, in symbols.
        states: The number of hidden states of a hidden Markov source, S.
        concentration: The parameter of the symmetric Dirichlet distribution of each row.
        seed: The seed for sampling the tables.
        transition: Probabilities (K^order, K) for `markov`, or (S, S) for `hmm`.
        emission: Probabilities (K,) for `independent`, or (S, K) for `hmm`.

    Raises:
        ConfigError: `kind` is unknown, or does not use a table that is passed.
        InputError: A size or a table is invalid, or a sampled table would have more than
            `MAX_TABLE_ENTRIES` entries.
    """
    if kind not in SOURCE_TYPES:
        raise ConfigError(f"kind must be one of {', '.join(SOURCE_TYPES)}, not {kind!r}")
    if {"independent": transition, "markov": emission}.get(kind) is not None:
        unused_name = "transition" if kind == "independent" else "emission"
        raise ConfigError(f"kind={kind} does not accept {unused_name}")
    size = as_integer("alphabet_size", alphabet_size, 1, MAX_ALPHABET_SIZE)
    generator = np.random.default_rng(as_integer("seed", seed, 0))

    def build_table(values: Any, name: str, row_count: int, column_count: int) -> np.ndarray:
        if values is None:
            if row_count * column_count > MAX_TABLE_ENTRIES:
                raise InputError(
                    f"the source's {name} table would have over {MAX_TABLE_ENTRIES:,} entries"
                )
            prior = np.full(column_count, as_positive(concentration, "concentration"))
            return generator.dirichlet(prior, row_count)
        probabilities = as_probabilities(values, name, 1 if kind == "independent" else 2, axis=-1)
        as_integer(f"the columns of {name}", probabilities.shape[-1], 1, MAX_ALPHABET_SIZE)
        return np.atleast_2d(probabilities)

    if kind == "independent":
        return MarkovSource(build_table(emission, "emission", 1, size))
    if kind == "markov":
        transition_table = build_table(
            transition, "transition", size ** as_integer("order", order, 0, 32), size
        )
        if len(transition_table) not in {
            transition_table.shape[1] ** length for length in range(33)
        }:
            raise InputError(
                f"transition needs a row for each context; found shape {transition_table.shape}"
            )
        return MarkovSource(transition_table)
    inferred_count = next((len(x) for x in (transition, emission) if isinstance(x, Sized)), states)
    state_count = as_integer("states", inferred_count, 1, 1 << 12)
    transition_table, emission_table = (
        build_table(transition, "transition", state_count, state_count),
        build_table(emission, "emission", state_count, size),
    )
    if not state_count == transition_table.shape[1] == len(emission_table):
        raise InputError(
            f"transition {transition_table.shape} and emission {emission_table.shape} differ in "
            "their state counts"
        )
    return HiddenMarkovSource(MarkovSource(transition_table), emission_table)


@compile_cached()
def _sample_chain(cumulative: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
    """Sample by inverse CDF. Each row of `cumulative` ends in exactly 1, and `uniforms` is < 1."""
    context_count, size = cumulative.shape
    symbols, context = np.empty(len(uniforms), np.uint16), 0
    for step in range(len(uniforms)):
        symbols[step] = np.searchsorted(cumulative[context], uniforms[step], side="right")
        context = (context * size + symbols[step]) % context_count
    return symbols
