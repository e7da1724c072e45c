"""Reading the data sets of training, evaluation and analysis."""
