# Integer arrays in .npy, .npz or IDX files, read in raster order: tokens, DNA, readings, images.
_target_: bitfold.training.data.sequences.SequenceData
train: ???
val: null # Default: a fraction of the training data is held out.
batch_size: null # Default: 32, or down to 4 for a small data set.
length: 128
alphabet_size: null # Up to 65536. Default: inferred from the data.
