# @package _global_
defaults:
  - text
  - _self_
model:
  hidden: 16
  hashed_rows: 1024
