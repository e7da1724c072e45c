"""Noisy-channel decoding: find the input i that maximizes p(i) p(o | i) for an output o."""

import math
import string
from dataclasses import dataclass
from typing import Any

import numpy as np

from bitfold.coding.codec import Codec
from bitfold.errors import InputError, ModelError
from bitfold.models.hypotheses import Searchable
from bitfold.theory import checks
from bitfold.theory.checks import Values

BEAM_WIDTH = 64
MAX_BEAM_WIDTH = 1 << 16
MAX_EXACT_STATE_COUNT = 1 << 12
FIRST_CHUNK_BYTES = 1 << 10
LOOKAHEAD_BYTES = 32  # Bytes decoded past the end of a chunk before the chunk is committed.
COMMIT_INTERVAL = 256
KEY_BYTES = 8  # Hypotheses are merged by their last bytes, packed into one uint64.


@dataclass(frozen=True)
class DenoisingResult:
    """The result of `denoise`.

    Attributes:
        data: The most probable channel input that the search found.
        bits: −log₂ p(i) p(o | i) for that input i and the observed output o.
        exact: Whether the search was exhaustive, so that no input is more probable.
    """

    data: bytes
    bits: float
    exact: bool


def letter_channel(rate: float) -> np.ndarray:
    """Return a channel that replaces an ASCII letter by another of the same case.

    Args:
        rate: The substitution probability per letter. The replacement is uniformly distributed.

    Returns:
        The (256, 256) matrix of p(output | input), with one row per input byte.

    Raises:
        InputError: If `rate` is not a number from 0 to 1.
    """
    if not 0 <= checks.as_number(rate, "rate") <= 1:
        raise InputError(f"rate must be from 0 to 1, not {rate}")
    channel = np.eye(256)
    for alphabet in string.ascii_lowercase, string.ascii_uppercase:
        letters = list(alphabet.encode())
        channel[np.ix_(letters, letters)] = rate / (len(letters) - 1)
        channel[letters, letters] = 1 - rate
    return channel


def denoise(
    model: Any, noisy: bytes, channel: Values, beam_width: int | None = None
) -> DenoisingResult:
    """Find the most probable input of `channel` given its output, by beam search.

    With a Markov model, hypotheses that end in the same context are merged (the Viterbi algorithm).

    Args:
        model: The prior p(i): a trained byte model or its `Codec`.
        noisy: The observed channel output.
        channel: The (input count, output count) matrix of p(output | input). Each row sums to 1,
            and there are at most 256 rows.
        beam_width: The number of hypotheses retained per position, at most 65,536. The default
            retains all states of a Markov model if at most 4,096 are possible, and otherwise 64.

    Returns:
        The decoded input, which has the length of `noisy`, and its cost in bits.

    Raises:
        ModelError: If `model` does not predict bytes sequentially.
        InputError: If an argument is invalid, or if `noisy` has probability zero.
    """
    if isinstance(model, Codec):
        model = model.engine if isinstance(model.engine, Searchable) else model.file.float_model()
    if not isinstance(model, Searchable):
        raise ModelError(
            f"model must predict bytes sequentially, but {type(model).__name__} does not"
        )
    if not isinstance(noisy, bytes | bytearray):
        raise InputError(f"noisy must be bytes, not {type(noisy).__name__}")
    likelihoods = checks.as_probabilities(channel, "channel", ndim=2, axis=1).T
    if len(likelihoods.T) > 256:
        raise InputError(f"channel has {len(likelihoods.T)} rows; expected at most 256")
    order = getattr(model, "order", None)
    order = order if order is not None and order <= KEY_BYTES else None
    max_input_count = 1
    for symbol in set(noisy):
        if symbol >= len(likelihoods) or not likelihoods[symbol].any():
            raise InputError(f"noisy contains the byte {symbol}, which channel cannot output")
        max_input_count = max(max_input_count, int(np.count_nonzero(likelihoods[symbol])))
    if beam_width is None:
        is_tractable = order is not None and max_input_count**order <= MAX_EXACT_STATE_COUNT
        beam_width = MAX_EXACT_STATE_COUNT if is_tractable else BEAM_WIDTH
    width = checks.as_integer("beam_width", beam_width, maximum=MAX_BEAM_WIDTH)

    # An adaptive model depends on its context, so the search restarts with the committed text as
    # context each time that text doubles in length.
    text, nats, exact = b"", 0.0, True
    while len(text) < len(noisy):
        end = max(FIRST_CHUNK_BYTES, 2 * len(text)) if order is None else len(noisy)
        end = end if end + LOOKAHEAD_BYTES < len(noisy) else len(noisy)
        beam = _Beam(model, text, likelihoods, width, order)
        for symbol in noisy[len(text) : end + LOOKAHEAD_BYTES]:
            beam.observe_output(symbol)
        symbols, scores = beam.get_best_path()
        nats -= scores[end - len(text) - 1]
        text += bytes(symbols[: end - len(text)])
        exact = exact and not beam.pruned and end == len(noisy)
    return DenoisingResult(text, nats / math.log(2), exact)


class _Beam:
    """The highest-scoring input hypotheses for the output so far, in descending score order.

    A score is ln p(i) p(o | i), in nats.
    """

    def __init__(
        self,
        model: Searchable,
        context: bytes,
        likelihoods: np.ndarray,
        width: int,
        order: int | None,
    ) -> None:
        self.hypotheses = model.hypotheses(context)
        self.inputs = [np.flatnonzero(column) for column in likelihoods]
        self.log_likelihoods = [np.log(column[column > 0]) for column in likelihoods]
        self.channel_row_count, self.width, self.order = likelihoods.shape[1], width, order
        self.pruned = False
        self.scores, self.keys = np.zeros(1), np.zeros(1, np.uint64)
        # For each uncommitted position: the parent index, symbol and score of every hypothesis.
        self.backpointers: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        self.committed_symbols: list[int] = []
        self.committed_scores: list[float] = []

    def observe_output(self, output: int) -> None:
        """Extend each hypothesis by each input that can produce `output`, then prune the beam."""
        inputs, priors = self.inputs[output], self.hypotheses.log_probabilities()
        if priors.shape[1] < self.channel_row_count:
            raise InputError(
                f"channel has {self.channel_row_count} rows, "
                f"but model has {priors.shape[1]} symbols"
            )
        scores = self.scores[:, None] + priors[:, inputs] + self.log_likelihoods[output]
        if self.order is None:
            candidates = np.arange(scores.size)
        else:
            candidates = self._select_best_per_state(scores)
        candidates = candidates[scores.flat[candidates] > -math.inf]
        if not len(candidates):
            raise InputError("noisy has probability zero under model and channel")
        self.pruned |= len(candidates) > self.width
        survivors = candidates[np.argsort(-scores.flat[candidates], kind="stable")[: self.width]]
        parents, symbols = survivors // len(inputs), inputs[survivors % len(inputs)]
        self.scores = scores.flat[survivors]
        self.keys = self.keys[parents] << np.uint64(8) | symbols.astype(np.uint64)
        self.hypotheses.extend(parents, symbols)
        self.backpointers.append((parents, symbols, self.scores))
        if len(self.backpointers) % COMMIT_INTERVAL == 0:
            self._commit_common_prefix(np.arange(len(survivors)))

    def get_best_path(self) -> tuple[list[int], list[float]]:
        """Return the symbols of the best hypothesis and its cumulative score at each position."""
        self._commit_common_prefix(np.zeros(1, np.int64))
        return self.committed_symbols, self.committed_scores

    def _select_best_per_state(self, scores: np.ndarray) -> np.ndarray:
        """Return the flat index in `scores` of the best extension per suffix of `order` bytes."""
        if not self.order:
            return np.array([scores.argmax()])
        suffixes = self.keys & np.uint64(256 ** (self.order - 1) - 1)
        parents = np.argsort(suffixes, kind="stable")
        _, starts, sizes = np.unique(suffixes[parents], return_index=True, return_counts=True)
        grouped = scores[parents]
        is_best = grouped == np.maximum.reduceat(grouped, starts).repeat(sizes, axis=0)
        best_parents = np.maximum.reduceat(is_best * parents[:, None], starts)
        return (best_parents * scores.shape[1] + np.arange(scores.shape[1])).ravel()

    def _commit_common_prefix(self, active: np.ndarray) -> None:
        """Commit the prefix that the `active` hypotheses share, and discard its backpointers."""
        common_prefix = []
        for parents, symbols, scores in reversed(self.backpointers):
            if len(active) == 1:
                common_prefix.append((int(symbols[active[0]]), float(scores[active[0]])))
            active = np.unique(parents[active]) if len(active) > 1 else parents[active]
        del self.backpointers[: len(common_prefix)]
        self.committed_symbols.extend(symbol for symbol, _ in reversed(common_prefix))
        self.committed_scores.extend(score for _, score in reversed(common_prefix))
