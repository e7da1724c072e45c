"""The text model's engine: the tuned path for bytes."""

from bitfold.coding.engines.text.engine import TextEngine

__all__ = ["TextEngine"]
