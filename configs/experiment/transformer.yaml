# @package _global_
# A small transformer with a key-value cache, on the general exact path.
defaults:
  - override /model: transformer
  - override /data: symbols
  - override /optimizer: muon

optimizer:
  lr: 0.006
  weight_decay: 0.2
schedule:
  max_passes: 10
