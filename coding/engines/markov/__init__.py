"""The engine of Markov models."""

from bitfold.coding.engines.markov.engine import MarkovEngine

__all__ = ["MarkovEngine"]
