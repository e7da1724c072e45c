# @package _global_
defaults:
  - override /data: bytes
model:
  _target_: bigram.Bigram
optimizer:
  lr: 0.3
