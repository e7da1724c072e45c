# Pixels of image files, each with its neighbourhood.
_target_: bitfold.training.data.pixels.Pixels
train: ???
val: null
crop: 160 # The side in pixels of the square crops that are sampled.
batch_size: 4096 # Pixels.
near_lossless: 0.15 # The fraction of crops that are coded with a nonzero max_error.
augment: 1.0 # Scales the probability of noise and colour augmentations. 0 disables them.
memory_mb: 2048 # The cache size for decoded images, in MiB.
