# @package _global_
# A Markov model of bytes or integers, fitted in one pass by counting.
defaults:
  - override /model: markov
  - override /data: symbols

data:
  length: 4096 # The length of validation windows, each of which starts with no context.
