# @package _global_
# The textbook recurrent network, on the general exact path. It takes bytes or integer arrays.
defaults:
  - override /model: rnn
  - override /data: symbols
  - override /optimizer: muon

optimizer:
  lr: 0.004
  weight_decay: 0.3
schedule:
  max_passes: 12
