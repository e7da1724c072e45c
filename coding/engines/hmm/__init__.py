"""The engine of hidden Markov models."""

from bitfold.coding.engines.hmm.engine import HiddenMarkovEngine

__all__ = ["HiddenMarkovEngine"]
