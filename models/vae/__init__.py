"""The variational autoencoder. The class is imported on first use, since it needs torch."""

from typing import TYPE_CHECKING

from bitfold.common.lazy_imports import create_lazy_getattr

if TYPE_CHECKING:
    from bitfold.models.vae.model import VAE

__all__ = ["VAE"]

__getattr__ = create_lazy_getattr(__name__, {"VAE": "model"})
