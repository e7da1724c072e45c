"""A Markov model of any order, whose Dirichlet priors back off to shorter contexts.

    p(s | c) = (count(c, s) + α · p(s | c less its first symbol)) / (count(c) + α)

The empty context backs off to the uniform distribution, so every symbol has nonzero probability.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array

from bitfold.common.validation import validate_integer
from bitfold.errors import ConfigError, TrainingError
from bitfold.models.arguments import validate_boolean, validate_domain
from bitfold.models.base import Batch, Loss, Model
from bitfold.models.markov import ngrams
from bitfold.models.markov.evidence import (
    Evidence,
    compute_order_evidence,
    get_default_max_order,
    select_order,
)
from bitfold.models.markov.ngrams import CONCENTRATION_RANGE, MAX_NGRAMS, MAX_ORDER, MAX_TOTAL


class MarkovModel(Model):
    """A Markov model that `prepare` fits by counting n-grams.

    Args:
        order: The context length in symbols, at most 32, or "auto" to select it by evidence.
        max_order: The highest order that "auto" evaluates, or None for `get_default_max_order`.
        concentration: The Dirichlet concentration α in [2^-10, 2^24], or None to optimize it.
        adaptive: Whether the counts are updated during coding.
        alphabet_size: The number of distinct symbols.
        domain: "bytes" for any file, which requires 256 symbols, or "sequence" for integer arrays.
        sizes: The number of distinct n-grams of each length. `prepare` sets it.

    Raises:
        ConfigError: An argument is outside its limits.
    """

    symbols: torch.Tensor
    opens: torch.Tensor
    counts: torch.Tensor
    concentrations: torch.Tensor

    def __init__(
        self,
        order: int | str = "auto",
        max_order: int | None = None,
        concentration: float | None = None,
        adaptive: bool = False,
        alphabet_size: int = 256,
        domain: str = "bytes",
        sizes: list[int] | None = None,
    ) -> None:
        super().__init__()
        validate_domain(alphabet_size, domain)
        if order != "auto" and not (type(order) is int and 0 <= order <= MAX_ORDER):
            raise ConfigError(f"order must be auto or from 0 to {MAX_ORDER}, not {order!r}")
        if max_order is not None:
            validate_integer("max_order", max_order, 0, MAX_ORDER)
        minimum, maximum = CONCENTRATION_RANGE
        if concentration is not None and not (
            isinstance(concentration, int | float) and minimum <= concentration <= maximum
        ):
            raise ConfigError(f"concentration must be from 2^-10 to 2^24, not {concentration!r}")
        validate_boolean("adaptive", adaptive)
        self.alphabet_size = alphabet_size
        self.evidence: list[Evidence] = []  # For each order that `prepare` evaluated.
        self._levels: list[ngrams.Level] | None = None
        self.register_load_state_dict_post_hook(MarkovModel._clear_level_cache)
        if sizes is None:
            sizes = self.arguments["sizes"] = [0] * (order + 1 if isinstance(order, int) else 1)
        ngrams.validate_sizes(sizes)
        symbol_dtype = torch.uint8 if alphabet_size <= 256 else torch.uint16
        self.register_buffer("symbols", torch.zeros(sum(sizes), dtype=symbol_dtype))
        self.register_buffer("opens", torch.zeros(-(-sum(sizes) // 8), dtype=torch.uint8))
        self.register_buffer("counts", torch.zeros(sizes[-1], dtype=torch.int32))
        self.register_buffer("concentrations", torch.full([len(sizes)], float(concentration or 1)))

    @property
    def order(self) -> int:
        """The number of preceding symbols that a prediction depends on."""
        return len(self.concentrations) - 1

    def prepare(self, batches: Iterable[Batch]) -> None:
        """Count the n-grams of `batches`, read as one sequence, and select the order.

        Raises:
            TrainingError: The data is empty, or has more than `MAX_NGRAMS` distinct n-grams.
        """
        order, size = self.arguments["order"], self.alphabet_size
        max_order_limit = self.arguments["max_order"] if order == "auto" else order
        if max_order_limit is None:
            max_order_limit = get_default_max_order(size)
        chunks = (batch.symbols.numpy(force=True).reshape(-1) for batch in batches)
        levels = ngrams.count_ngrams(chunks, size, max_order_limit + 1)
        if not len(levels[0].counts):
            raise TrainingError("the training data holds no symbols")
        self.evidence = compute_order_evidence(levels, size, self.arguments["concentration"])
        best = select_order(self.evidence) if order == "auto" else self.evidence[-1]
        self._store_levels(levels[: best.order + 1], best)

    def loss(self, batch: Batch) -> Loss:
        """Return the bits of `batch`. Each row starts with no context, and nothing adapts."""
        symbols = batch.symbols.numpy(force=True)
        contexts = np.zeros(symbols.shape, np.int64)
        probabilities = np.full(symbols.shape, 1 / self.alphabet_size)
        for level, alpha in zip(self.get_levels(), self.concentrations.tolist(), strict=True):
            ngram_indices = level.find(contexts, symbols)
            probabilities = (
                _gather_or_zero(level.counts, ngram_indices) + alpha * probabilities
            ) / (_gather_or_zero(level.totals, contexts) + alpha)
            contexts = np.pad(ngram_indices[:, :-1], ((0, 0), (1, 0)), constant_values=-1)
        return Loss(
            torch.tensor(-np.log2(probabilities).sum(), device=self.counts.device), symbols.size
        )

    def previews(self, batch: Batch) -> Mapping[str, bytes]:
        """Return the evidence of each order in bits, as text."""
        lines = (
            f"order {evidence.order}: {evidence.bits:,.0f} bits\n" for evidence in self.evidence
        )
        return {"evidence": "".join(lines).encode()}

    def hypotheses(self, context: bytes) -> "MarkovHypotheses":
        """See `Searchable.hypotheses`."""
        hypotheses = MarkovHypotheses(self)
        for symbol in context[max(0, len(context) - self.order) :]:
            hypotheses.extend(np.zeros(1, np.int64), np.array([symbol]))
        return hypotheses

    def get_levels(self) -> list[ngrams.Level]:
        """Return the cached n-gram levels, with the counts that predictions use.

        Raises:
            ModelError: The stored arrays do not form a valid trie.
        """
        if self._levels is None:
            arrays = (
                buffer.numpy(force=True) for buffer in (self.symbols, self.opens, self.counts)
            )
            self._levels = ngrams.from_arrays(self.arguments["sizes"], *arrays)[0]
        return self._levels

    def _store_levels(self, levels: list[ngrams.Level], evidence: Evidence) -> None:
        sizes = [len(level.symbols) for level in levels]
        if sum(sizes) > MAX_NGRAMS:
            raise TrainingError(
                f"order {evidence.order} has {sum(sizes):,} n-grams, over the limit of "
                f"{MAX_NGRAMS:,}: lower model.order"
            )
        arrays = ngrams.to_arrays(levels)
        # It is 1 unless a total is huge.
        divisor = -(-int(levels[-1].totals.max()) // (MAX_TOTAL // 2))
        arrays["counts"] = -(-arrays["counts"] // divisor)
        arrays["concentrations"] = np.array(evidence.concentrations)
        for name, array in arrays.items():
            setattr(self, name, torch.from_numpy(array).to(getattr(self, name)))
        self.arguments.update(order=evidence.order, sizes=sizes)
        self._clear_level_cache()

    def _clear_level_cache(self, *_keys: Any) -> None:
        self._levels = None


class MarkovHypotheses:
    """The `Hypotheses` of `model`. Each one stores the index of its context of every length."""

    def __init__(self, model: MarkovModel) -> None:
        self._model = model
        self._contexts = np.full((model.order + 1, 1), -1)  # Of each length, for each hypothesis.
        self._contexts[0] = 0
        self._tables = [  # Each ends in an empty row, which context −1 reads.
            csr_array(
                (level.counts, (level.contexts, level.symbols)),
                shape=(len(level.totals) + 1, model.alphabet_size),
            )
            for level in model.get_levels()
        ]

    def log_probabilities(self) -> np.ndarray:
        model = self._model
        probabilities = np.full(
            (self._contexts.shape[1], model.alphabet_size), 1 / model.alphabet_size
        )
        alphas = model.concentrations.tolist()
        for table, contexts, alpha in zip(self._tables, self._contexts, alphas, strict=True):
            counts = table[contexts].toarray()
            probabilities = (counts + alpha * probabilities) / (
                counts.sum(axis=1, keepdims=True) + alpha
            )
        return np.log(probabilities)

    def extend(self, parents: np.ndarray, symbols: np.ndarray) -> None:
        shorter_contexts = zip(self._model.get_levels(), self._contexts[:-1, parents], strict=False)
        longer_contexts = [level.find(contexts, symbols) for level, contexts in shorter_contexts]
        self._contexts = np.stack([np.zeros_like(parents), *longer_contexts])


def _gather_or_zero(values: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return `values[indices]`, with 0 where an index is −1 or `values` is empty."""
    return np.where(indices < 0, 0, values[indices]) if len(values) else np.zeros(indices.shape)
