"""Utilities that every layer may import. From bitfold, they import only `bitfold.errors`."""
