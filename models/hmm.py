"""A hidden Markov model: a Markov chain of states, each of which emits one symbol.

p(x) = Σ over paths z of p(z₁) · Π p(z_t | z_t−1) · Π p(x_t | z_t)
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from bitfold.file_io.content import validate_alphabet
from bitfold.models.arguments import validate_domain, validate_state_count
from bitfold.models.base import BITS_PER_NAT, Batch, Loss, Model
from bitfold.theory.forward_backward import HiddenMarkov

_TRIAL_SYMBOLS, _TRIAL_ITERATIONS = 1 << 14, 40
_MAX_TRIALS, _TRIAL_BUDGET = 16, 4096  # The budget is in trials × states², about a second.


class HiddenMarkovModel(Model):
    """A hidden Markov model whose parameters are its initial, transition and emission logits.

    Methods that take `symbols` accept one sequence of T symbols: bytes, or an integer array or
    tensor that is read in raster order. They reject symbols outside the alphabet.

    Args:
        states: The number of hidden states, at most 4096.
        alphabet_size: The number of distinct symbols.
        domain: "bytes" for any file, which requires 256 symbols, or "sequence" for integer arrays.

    Raises:
        ConfigError: An argument is outside its limits.
    """

    def __init__(self, states: int = 64, alphabet_size: int = 256, domain: str = "bytes") -> None:
        super().__init__()
        validate_domain(alphabet_size, domain)
        validate_state_count(states, alphabet_size)
        self.alphabet_size = alphabet_size
        self.initial = nn.Parameter(torch.zeros(states))
        self.transition = nn.Parameter(torch.randn(states, states))
        self.emission = nn.Parameter(torch.randn(states, alphabet_size))

    def prepare(self, batches: Iterable[Batch]) -> None:
        """Initialize each state's emissions near the symbol frequencies of `batches`.

        With few states, the result depends mostly on the local optimum that initialization selects.
        In that case Baum–Welch runs briefly on a sample from several random initializations, and
        the best result is kept.
        """
        counts, sample = torch.full([self.alphabet_size], 0.01), torch.zeros(0, dtype=torch.int64)
        for batch in batches:
            symbols = batch.symbols.flatten().cpu()
            counts += symbols.bincount(minlength=self.alphabet_size)
            sample = torch.cat([sample, symbols[: _TRIAL_SYMBOLS - len(sample)]])
        state_count, frequencies = len(self.initial), (counts / counts.sum()).double()
        trial_count = min(
            _MAX_TRIALS, _TRIAL_BUDGET // (state_count * (state_count + self.alphabet_size // 256))
        )
        with torch.no_grad():
            self.emission.add_(frequencies.log().to(self.emission))
            if trial_count > 1 and state_count > 1 and len(sample):
                runs = (
                    _run_baum_welch(state_count, frequencies, sample) for _ in range(trial_count)
                )
                _, transition, emission = min(runs, key=lambda run: run[0])
                self.transition.copy_(transition.log())
                self.emission.copy_(emission.log())

    def loss(self, batch: Batch) -> Loss:
        """Return −log₂ p(x) summed over the rows of `batch`, by the forward algorithm.

        Its gradient is that of −log₂ p(x, z), averaged over the posterior of z (Fisher's identity).
        The backward algorithm computes that far faster than autograd through every step.
        """
        chain, rows = self.build_chain(), batch.symbols.numpy(force=True)
        if not torch.is_grad_enabled():
            bits = sum(chain.information_content(row) for row in rows)
            return Loss(self.initial.new_tensor(bits), rows.size)
        smoothed = [chain.smooth(row) for row in rows]
        posteriors = torch.from_numpy(np.stack([s.posteriors for s in smoothed])).to(self.initial)
        transition_counts = np.sum([s.transitions for s in smoothed], 0)
        transitions = torch.from_numpy(transition_counts).to(self.initial)
        emissions = torch.zeros_like(self.emission.T).index_add(
            0, batch.symbols.flatten(), posteriors.flatten(0, 1)
        )
        joint_bits = -BITS_PER_NAT * (
            (posteriors[:, 0] * self.initial.log_softmax(-1)).sum()
            + (transitions * self.transition.log_softmax(-1)).sum()
            + (emissions.T * self.emission.log_softmax(-1)).sum()
        )
        return Loss(joint_bits - joint_bits.detach() + sum(s.bits for s in smoothed), rows.size)

    def build_chain(self) -> HiddenMarkov:
        """Return the initial, transition and emission tables as probabilities."""
        logits = (self.initial, self.transition, self.emission)
        return HiddenMarkov(*(x.detach().cpu().double().softmax(-1).numpy() for x in logits))

    def information_content(self, symbols: Any) -> float:
        """Return −log₂ p(`symbols`), in bits."""
        return self.build_chain().information_content(self._to_array(symbols))

    def posteriors(self, symbols: Any) -> np.ndarray:
        """Return the state posteriors p(z_t | `symbols`), of shape (T, states)."""
        return self.build_chain().smooth(self._to_array(symbols)).posteriors

    def viterbi(self, symbols: Any) -> np.ndarray:
        """Return the most probable state path for `symbols`, of shape (T,)."""
        return self.build_chain().viterbi(self._to_array(symbols))

    def hypotheses(self, context: bytes) -> "HiddenMarkovHypotheses":
        """See `Searchable.hypotheses`."""
        hypotheses = HiddenMarkovHypotheses(self.build_chain())
        for symbol in context:
            hypotheses.extend(np.zeros(1, np.int64), np.array([symbol]))
        return hypotheses

    def _to_array(self, symbols: Any) -> np.ndarray:
        if isinstance(symbols, bytes):
            symbols = np.frombuffer(symbols, np.uint8)
        array = symbols.numpy(force=True) if isinstance(symbols, Tensor) else np.asarray(symbols)
        if array.size:
            validate_alphabet(array, self.alphabet_size)
        return array


class HiddenMarkovHypotheses:
    """The `Hypotheses` of `chain`. Each one stores the distribution of its next state."""

    def __init__(self, chain: HiddenMarkov) -> None:
        self._chain, self._predicted = chain, chain.initial[None]

    def log_probabilities(self) -> np.ndarray:
        log_probs: np.ndarray = np.log(self._predicted @ self._chain.likelihoods.T)
        return log_probs

    def extend(self, parents: np.ndarray, symbols: np.ndarray) -> None:
        filtered = self._predicted[parents] * self._chain.likelihoods[symbols]
        self._predicted = filtered / filtered.sum(axis=1, keepdims=True) @ self._chain.transition


def _run_baum_welch(
    state_count: int, frequencies: Tensor, sample: Tensor
) -> tuple[float, Tensor, Tensor]:
    """Fit `sample` from a random initialization. Return its bits, transitions and emissions."""
    initial, symbols = np.full(state_count, 1 / state_count), sample.numpy()
    transition = torch.randn(state_count, state_count).double().softmax(-1)
    emission = (torch.randn(state_count, len(frequencies)) + frequencies.log()).softmax(-1)
    for _ in range(_TRIAL_ITERATIONS):
        smoothed = HiddenMarkov(initial, transition.numpy(), emission.numpy()).smooth(symbols)
        # Pseudocounts keep every logit in a range that later gradient steps can change.
        prior = (len(frequencies) * frequencies).expand(state_count, -1)
        emission_counts = prior.index_add(1, sample, torch.from_numpy(smoothed.posteriors).T)
        transition = normalize(torch.from_numpy(smoothed.transitions) + 0.5, p=1)
        emission = normalize(emission_counts, p=1)
    return smoothed.bits, transition, emission
