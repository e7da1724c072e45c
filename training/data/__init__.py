"""The training data sets that the `data` config group instantiates."""
