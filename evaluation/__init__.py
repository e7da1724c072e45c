"""Evaluation of trained models, and analysis of data without a model."""
