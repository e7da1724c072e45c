"""Inference in a hidden Markov model: the forward, forward–backward and Viterbi algorithms.

State probabilities are normalized at every step, so long sequences do not underflow.
"""

import math
from dataclasses import dataclass

import numpy as np

from bitfold.common.jit_cache import compile_cached
from bitfold.errors import InputError
from bitfold.theory.checks import safe_log


@dataclass(frozen=True)
class Smoothed:
    """The posterior over hidden states, given a complete sequence."""

    bits: float  # −log₂ p(x).
    posteriors: np.ndarray  # (T, states): p(z_t | x).
    # (states, states): the expected count of each transition.
    transitions: np.ndarray


class HiddenMarkov:
    """A hidden Markov model with S states and K symbols.

    The tables are not validated. Every method raises `InputError` for a symbol outside [0, K).

    Args:
        initial: The initial state probabilities, (S,).
        transition: p(next state | state), (S, S).
        emission: p(symbol | state), (S, K).
    """

    def __init__(self, initial: np.ndarray, transition: np.ndarray, emission: np.ndarray) -> None:
        self.initial = np.array(initial, np.float64)
        self.transition = np.array(transition, np.float64, order="C")
        self.likelihoods = np.array(emission.T, np.float64, order="C")  # Rows are the symbol.

    def information_content(self, symbols: np.ndarray) -> float:
        """Return −log₂ p(x) in bits for `symbols` (T,), summed over all state paths."""
        return self._run_filter(self._validate_symbols(symbols), stored_step_count=1)[0]

    def smooth(self, symbols: np.ndarray) -> Smoothed:
        """Return the state and transition posteriors for `symbols` (T,).

        All transition probabilities must be nonzero.
        """
        symbols = self._validate_symbols(symbols)
        bits, beliefs, probabilities = self._run_filter(symbols, stored_step_count=len(symbols))
        pairs = _run_backward(self.transition, self.likelihoods, symbols, beliefs, probabilities)
        return Smoothed(bits, beliefs, pairs * self.transition)

    def viterbi(self, symbols: np.ndarray) -> np.ndarray:
        """Return the most probable states for `symbols` (T,), as uint16 (T,).

        Ties resolve to the lower state index.
        """
        logs = safe_log(self.initial), safe_log(self.transition), safe_log(self.likelihoods)
        return _run_viterbi(*logs, self._validate_symbols(symbols))

    def _run_filter(
        self, symbols: np.ndarray, stored_step_count: int
    ) -> tuple[float, np.ndarray, np.ndarray]:
        beliefs, probabilities = (
            np.empty((stored_step_count, len(self.initial))),
            np.empty(stored_step_count),
        )
        nats = _run_forward(
            self.initial, self.transition, self.likelihoods, symbols, beliefs, probabilities
        )
        return max(nats, 0.0) / math.log(2), beliefs, probabilities

    def _validate_symbols(self, symbols: np.ndarray) -> np.ndarray:
        size = len(self.likelihoods)
        if symbols.size and not 0 <= int(symbols.min()) <= int(symbols.max()) < size:
            raise InputError(
                f"symbols must be from 0 to {size - 1}, not from {symbols.min()} to {symbols.max()}"
            )
        return np.array(symbols, np.uint16).reshape(-1)


@compile_cached(fastmath={"reassoc", "contract"})
def _run_forward(
    initial: np.ndarray,
    transition: np.ndarray,
    likelihoods: np.ndarray,
    symbols: np.ndarray,
    beliefs: np.ndarray,
    probabilities: np.ndarray,
) -> float:
    """Return −ln p(x). Store p(z_t | x_≤t) and p(x_t | x_<t) for up to `len(beliefs)` steps."""
    state_count, predicted, nats = len(initial), initial.copy(), 0.0
    for step in range(len(symbols)):
        symbol, slot, probability = symbols[step], min(step, len(beliefs) - 1), 0.0
        for state in range(state_count):
            probability += predicted[state] * likelihoods[symbol, state]
        if probability == 0:
            return math.inf
        probabilities[slot], nats = probability, nats - math.log(probability)
        for state in range(state_count):
            beliefs[slot, state] = predicted[state] * likelihoods[symbol, state] / probability
            predicted[state] = 0.0
        for state in range(state_count):
            belief = beliefs[slot, state]
            for next_state in range(state_count):
                predicted[next_state] += belief * transition[state, next_state]
    return nats


@compile_cached(fastmath={"reassoc", "contract"}, error_model="numpy")
def _run_backward(
    transition: np.ndarray,
    likelihoods: np.ndarray,
    symbols: np.ndarray,
    beliefs: np.ndarray,
    probabilities: np.ndarray,
) -> np.ndarray:
    """Turns `beliefs` into posteriors. The result times `transition` is the expected counts."""
    state_count = len(transition)
    backward_message, weighted_message, pairs = (
        np.ones(state_count),
        np.empty(state_count),
        np.zeros((state_count, state_count)),
    )
    for step in range(len(symbols) - 1, 0, -1):
        for state in range(state_count):
            weighted_message[state] = (
                backward_message[state] * likelihoods[symbols[step], state] / probabilities[step]
            )
        for state in range(state_count):
            belief, total = beliefs[step - 1, state], 0.0
            for next_state in range(state_count):
                total += transition[state, next_state] * weighted_message[next_state]
                pairs[state, next_state] += belief * weighted_message[next_state]
            backward_message[state], beliefs[step - 1, state] = total, belief * total
    return pairs


@compile_cached()
def _run_viterbi(
    initial: np.ndarray, transition: np.ndarray, likelihoods: np.ndarray, symbols: np.ndarray
) -> np.ndarray:
    """Return the most probable state path. The three tables contain log probabilities."""
    state_count, step_count = len(initial), len(symbols)
    best, scores = initial.copy(), np.empty(state_count)
    backpointers, path = (
        np.zeros((step_count, state_count), np.uint16),
        np.empty(step_count, np.uint16),
    )
    for step in range(step_count):
        for state in range(state_count):
            scores[state], best[state] = best[state] + likelihoods[symbols[step], state], -math.inf
        for state in range(state_count):
            for next_state in range(state_count):
                score = scores[state] + transition[state, next_state]
                if score > best[next_state]:
                    best[next_state], backpointers[step, next_state] = score, state
    for step in range(step_count - 1, -1, -1):
        path[step] = (
            scores.argmax() if step == step_count - 1 else backpointers[step, path[step + 1]]
        )
    return path
