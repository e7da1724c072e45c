# Files with one record per line.
_target_: bitfold.training.data.records.RecordsData
train: ???
val: null
batch_size: 32
length: 128
