"""The engine of latent variable models: `coding.bits_back` over exactly computed distributions."""

from bitfold.coding.engines.latent.engine import LatentEngine, compute_probe_outputs

__all__ = ["LatentEngine", "compute_probe_outputs"]
