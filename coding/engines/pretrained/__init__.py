"""The engine of pretrained language models."""

from bitfold.coding.engines.pretrained.engine import PretrainedEngine

__all__ = ["PretrainedEngine"]
