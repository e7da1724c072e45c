"""Directories of images, coded as one stack."""
