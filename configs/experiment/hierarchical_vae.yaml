# @package _global_
# A VAE with several latent layers for stacks of small images, tuned for compression ratio.
defaults:
  - override /model: hierarchical_vae
  - override /data: items
  - override /optimizer: muon

optimizer:
  lr: 0.003
  weight_decay: 0.02
schedule:
  kl_warmup: 0.2
  max_passes: 60
