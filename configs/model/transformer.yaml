_target_: bitfold.models.transformer.TransformerModel
width: 128
depth: 3
heads: 4
window: 64 # The attention window in symbols. data.length should be at least twice this.
dropout: 0.0
