# @package _global_
# Rows, messages or log lines that decode independently. Train on one record per line.
defaults:
  - override /model: records
  - override /data: records
  - override /optimizer: soap

optimizer:
  lr: 0.004
schedule:
  max_passes: 8
trainer:
  gradient_clip_val: null
