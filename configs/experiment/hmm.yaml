# @package _global_
# A hidden Markov model of bytes or integers, trained on its exact likelihood.
defaults:
  - override /model: hmm
  - override /data: symbols

optimizer:
  lr: 0.2
  weight_decay: 0.0
schedule:
  max_passes: 20
trainer:
  precision: 32-true
