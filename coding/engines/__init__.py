"""One engine for each model family."""
