"""Checks of a user-defined model, for use in its tests. A failure raises `ModelError`."""

from bitfold.coding.store.model_checks import OneDevice, check_devices, check_model

__all__ = ["OneDevice", "check_devices", "check_model"]
