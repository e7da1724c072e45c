"""Stored models: model files, checkpoints and model names."""
