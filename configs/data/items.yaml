# Items of one shape: images, or stacks of them in .npy, .npz or IDX files.
_target_: bitfold.training.data.items.ItemData
train: ???
val: null # Default: a fraction of the training data is held out.
batch_size: null # Default: batch_symbols divided by the item size, at most 256.
batch_symbols: 50000
binarize: false # Each level v becomes a 1 with probability v / 255.
tile: null # Cut images of any size into squares of this side.
alphabet_size: null # Default: 2 for binary data, otherwise 256 or a larger power of two.
