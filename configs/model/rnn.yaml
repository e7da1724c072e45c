_target_: bitfold.models.rnn.RecurrentModel
cell: gru # or lstm
embedding: 64
width: 384
depth: 1
dropout: 0.15
