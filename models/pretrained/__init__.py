"""Pretrained language models. The class is imported on first use, since it needs torch."""

from typing import TYPE_CHECKING

from bitfold.common.lazy_imports import lazy_names

if TYPE_CHECKING:
    from bitfold.models.pretrained.model import PretrainedModel

__all__ = ["PretrainedModel"]

__getattr__ = lazy_names(__name__, {"PretrainedModel": "model"})
