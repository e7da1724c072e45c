"""The Markov model. The class is imported on first use, since it needs torch."""

from typing import TYPE_CHECKING

from bitfold.common.lazy_imports import create_lazy_getattr

if TYPE_CHECKING:
    from bitfold.models.markov.model import MarkovModel

__all__ = ["MarkovModel"]

__getattr__ = create_lazy_getattr(__name__, {"MarkovModel": "model"})
