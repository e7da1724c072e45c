"""Hints for a user whose file is correct, but for whom another model or coder suits better."""

from pathlib import Path
from typing import Any

_COMPRESSED_EXTENSIONS = (".gz", ".bz2", ".xz", ".zst", ".zip", ".7z", ".tgz", ".npz")
_IMAGE_EXTENSIONS = (".png", ".tif", ".tiff", ".bmp", ".pgm", ".ppm", ".gif")

STACK_HINT = "without -r, a directory of images is coded as one stack, which is smaller and faster"


def get_model_hint(source: Path, is_model_named: bool) -> str:
    """Return a hint for the file `source` under a byte model, or "" if there is none.

    `is_model_named` says whether the user selected the model with -m.
    """
    extension = source.suffix.lower()
    if extension in _COMPRESSED_EXTENSIONS:
        return f"{extension} files are compressed already and hardly shrink: unpack them first"
    if extension in _IMAGE_EXTENSIONS:
        return "a model of bytes sees no pixels: for images, train experiment=photo or vae"
    if extension == ".npy" and not is_model_named:
        return "the shipped model sees no shapes: for integer arrays, train experiment=vae or gru"
    return ""


def get_device_hint(engine: Any, symbol_count: int) -> str:
    """Return a hint if the default coder left the GPU idle, and another coder would not."""
    from bitfold.coding.default_coder import PARALLEL_ANS, get_default_coder

    if PARALLEL_ANS not in engine.coders or get_default_coder(engine, symbol_count) == PARALLEL_ANS:
        return ""
    return (
        f"the coder {engine.coders[0]} runs on the CPU: pass --coder {PARALLEL_ANS} to use the GPU"
    )
