"""Distributions to bytes. The names below are imported on first use, since they need torch."""

from typing import TYPE_CHECKING

from bitfold.common.lazy_imports import create_lazy_getattr

if TYPE_CHECKING:
    from bitfold.coding.tensors.ans_stack import AnsStack
    from bitfold.coding.tensors.range_coding import RangeDecoder, RangeEncoder

__all__ = ["AnsStack", "RangeDecoder", "RangeEncoder"]

_MODULES = {
    "AnsStack": "tensors.ans_stack",
    "RangeDecoder": "tensors.range_coding",
    "RangeEncoder": "tensors.range_coding",
}

__getattr__ = create_lazy_getattr(__name__, _MODULES)
