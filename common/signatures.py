"""Signatures of users' callables, whose annotations may name types that are never imported."""

import inspect
import sys
from collections.abc import Callable
from typing import Any


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature of `function`, with a `ForwardRef` for each undefined annotation.

    `inspect.signature` evaluates annotations, and raises `NameError` for a name that is imported
    under `TYPE_CHECKING`.
    """
    if sys.version_info < (3, 14):  # Before Python 3.14, annotations are evaluated eagerly.
        return inspect.signature(function)
    from annotationlib import Format

    return inspect.signature(function, annotation_format=Format.FORWARDREF)
