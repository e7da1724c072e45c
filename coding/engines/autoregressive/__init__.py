"""Codes with any `AutoregressiveModel`, a symbol of many lanes at a time."""

from bitfold.coding.engines.autoregressive.engine import (
    AutoregressiveEngine,
    RecurrentEngine,
    TransformerEngine,
)

__all__ = ["AutoregressiveEngine", "RecurrentEngine", "TransformerEngine"]
