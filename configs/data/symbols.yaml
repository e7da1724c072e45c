# data=sequence if every training file is a .npy, .npz or IDX array, and else data=bytes.
defaults:
  - sequence

_target_: bitfold.training.data.sequences.bytes_or_arrays
