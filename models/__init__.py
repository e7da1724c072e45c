"""Distributions and probability models, as ordinary `nn.Module`s.

The names below are imported on first use, so that importing a submodule does not import torch.
"""

from typing import TYPE_CHECKING

from bitfold.common.lazy_imports import create_lazy_getattr

if TYPE_CHECKING:
    from bitfold.models.autoregressive import AutoregressiveModel
    from bitfold.models.base import Batch, Loss, Model
    from bitfold.models.latent import LatentModel

__all__ = ["AutoregressiveModel", "Batch", "LatentModel", "Loss", "Model"]

_MODULES = {
    "AutoregressiveModel": "autoregressive",
    "Batch": "base",
    "LatentModel": "latent",
    "Loss": "base",
    "Model": "base",
}

__getattr__ = create_lazy_getattr(__name__, _MODULES)
