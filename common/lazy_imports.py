"""Lazy imports of a package's attributes, which keep the import of the package fast."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any


def create_lazy_getattr(package: str, modules_by_name: Mapping[str, str]) -> Callable[[str], Any]:
    """Return a module-level `__getattr__` that imports each attribute on first use.

    Args:
        package: The qualified name of the package.
        modules_by_name: The module that defines each attribute, relative to `package`.
    """

    def import_attribute(name: str) -> Any:
        if name not in modules_by_name:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{package}.{modules_by_name[name]}"), name)

    return import_attribute
