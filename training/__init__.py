"""Training of any model with Lightning: the module, data sets, optimizers and callbacks."""
