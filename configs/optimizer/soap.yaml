# Adam in the eigenbasis of each matrix's gradients, and row-wise Adagrad for sparse tables.
_target_: bitfold.training.optimizers.soap.Soap
_partial_: true
lr: 0.003
betas: [0.9, 0.98]
weight_decay: 0.01
refresh: 40
