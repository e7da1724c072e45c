"""The models that ship with bitfold, each beside its card."""
