"""Codes images with a `HyperpriorModel`, at a quality or to a PSNR."""

from bitfold.coding.engines.hyperprior.engine import HyperpriorEngine

__all__ = ["HyperpriorEngine"]
