# `items` in larger batches, for a small model, whose optimizer step dominates the time.
defaults:
  - items
  - _self_

batch_symbols: 100000
