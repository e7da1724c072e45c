"""Imports a user-defined model class, which is the only code that a stored file can name."""

import pkgutil
import sys
from collections.abc import Collection
from pathlib import Path

from bitfold.errors import ModelError, get_first_line


def validate_import_allowed(class_path: str, allow_import: Collection[str]) -> None:
    """Raise `ModelError` unless `allow_import` has the module of `class_path`, or a parent."""
    module = class_path.partition(":")[0]
    allowed = [allow_import] if isinstance(allow_import, str) else allow_import
    if not any(f"{module}.".startswith(f"{prefix}.") for prefix in allowed):
        raise ModelError(
            f"the model is the class {class_path!r}, and importing it runs that module's code;"
            f" if you trust it, pass --allow-import {module}, or allow_import=[{module!r}]"
        )


def add_working_directory_to_path() -> None:
    """Append the working directory to `sys.path`, so that users' modules are found there last."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def import_subclass(class_path: str, base: type) -> type:
    """Import the class `module:Class`, which `validate_import_allowed` has accepted.

    Raises:
        ModelError: `class_path` cannot be imported, or does not derive from `base`.
    """
    add_working_directory_to_path()
    try:
        model_class = pkgutil.resolve_name(class_path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ModelError(
            f"cannot import the model's class {class_path} ({get_first_line(error)}): if it was "
            "renamed or moved, keep that name as an alias"
        ) from error
    if not (isinstance(model_class, type) and issubclass(model_class, base)):
        raise ModelError(f"{class_path} does not derive from {base.__name__}")
    return model_class
