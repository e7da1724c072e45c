"""`bitfold.open`: a compressed file as a file object."""

from bitfold.coding.file_object.opening import open

__all__ = ["open"]
