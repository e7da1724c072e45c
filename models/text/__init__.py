"""The text model. The class is imported on first use, since it needs torch."""

from typing import TYPE_CHECKING

from bitfold.common.lazy_imports import lazy_names

if TYPE_CHECKING:
    from bitfold.models.text.model import TextModel

__all__ = ["TextModel"]

__getattr__ = lazy_names(__name__, {"TextModel": "model"})
