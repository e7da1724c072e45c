# @package _global_
# The default byte model: a high compression ratio at megabytes per second.
defaults:
  - override /model: text
  - override /data: text
  - override /optimizer: soap

optimizer:
  lr: 0.004
schedule:
  max_passes: 8
trainer:
  gradient_clip_val: null
