# Random square crops of photographs, randomly flipped and transposed.
_target_: bitfold.training.data.photos.PhotoCrops
train: ???
val: null
crop: 192 # The side in pixels, preferably a multiple of 32.
batch_size: 4
memory_mb: 2048 # The cache size for decoded images, in MiB.
