"""Estimates of the compressibility of data that require no trained model."""

from bitfold.evaluation.analysis.estimates import Analysis, analyze
from bitfold.evaluation.analysis.sample import Sample

__all__ = ["Analysis", "Sample", "analyze"]
