# @package _global_
# Lossy photographs: one model for every rate.
defaults:
  - override /model: hyperprior
  - override /data: crops
  - override /optimizer: soap

optimizer:
  lr: 0.003
schedule:
  hold: 0.15
  max_passes: 300
