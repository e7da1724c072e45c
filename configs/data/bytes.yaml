# The bytes of any files. A path is a file, a directory or a glob; .gz, .bz2 and .xz files are decompressed.
_target_: bitfold.training.data.sequences.ByteData
train: ???
val: null # Default: a fraction of the training data is held out.
batch_size: null # Default: 32, or down to 4 for a small data set.
length: 128
