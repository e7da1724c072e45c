"""The lossless photograph model. The class is imported on first use, since it needs torch."""

from typing import TYPE_CHECKING

from bitfold.common.lazy_imports import lazy_names

if TYPE_CHECKING:
    from bitfold.models.photo.model import PhotoModel

__all__ = ["PhotoModel"]

__getattr__ = lazy_names(__name__, {"PhotoModel": "model"})
