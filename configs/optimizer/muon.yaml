# Orthogonalised momentum for matrices, and Adam for the other weights.
_target_: bitfold.training.optimizers.muon.Muon
_partial_: true
lr: 0.005
momentum: 0.95
weight_decay: 0.01
