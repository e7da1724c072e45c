# @package _global_
# The text model, configured for size over speed: wider, with more and larger tables.
defaults:
  - text

model:
  embedding: 96
  hidden: 256
  hashed_rows: 524288
  ngrams: [order2, order3, order4, order5, order6, order8, word, words2, skip_word]
  counts: [order1, order2, above, skip_byte, order3, order4, word, order5, order6, words2, shape]
  local_matches: [shape, order3]
data:
  batch_size: 80
optimizer:
  lr: 0.003
