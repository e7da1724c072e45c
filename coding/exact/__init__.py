"""The general exact path, which runs any unmodified `nn.Module` with bitwise reproducible results.

The exported names are imported on first use, so that importing `matrices` does not load torch.
"""

from typing import TYPE_CHECKING

from bitfold.common.lazy_imports import create_lazy_getattr

if TYPE_CHECKING:
    from bitfold.coding.exact.mode import building_mode, exact_mode
    from bitfold.coding.exact.weights import freeze

__all__ = ["building_mode", "exact_mode", "freeze"]

_MODULES = {"building_mode": "mode", "exact_mode": "mode", "freeze": "weights"}

__getattr__ = create_lazy_getattr(__name__, _MODULES)
