# Any files, as windows of bytes with the features from the text model's tables.
_target_: bitfold.training.data.text.TextData
train: ???
val: null
batch_size: 64
length: 96
