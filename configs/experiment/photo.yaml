# @package _global_
# Images of any size, lossless or within --max-error.
defaults:
  - override /model: photo
  - override /data: pixels
  - override /optimizer: soap

optimizer:
  lr: 0.004
schedule:
  hold: 0.1
  max_passes: 30
