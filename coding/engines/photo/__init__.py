"""The photo model's engine: wavefronts of pixels as lanes, on the tuned path."""

from bitfold.coding.engines.photo.engine import PhotoEngine

__all__ = ["PhotoEngine"]
