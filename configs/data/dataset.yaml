# Any torch Dataset of integer arrays of one shape, or of (array, side information) pairs.
_target_: bitfold.training.data.datasets.DatasetData
train: ??? # {_target_: my_module.MyDataset, ...}
val: null # Default: a fraction of the training data is held out.
batch_size: 32
given: false # Whether the model conditions on the second entry of each pair.
