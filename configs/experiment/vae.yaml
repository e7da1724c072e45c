# @package _global_
# A VAE with one latent layer for stacks of small images, tuned for speed.
defaults:
  - override /model: vae
  - override /data: many_items
  - override /optimizer: muon

optimizer:
  lr: 0.003
  weight_decay: 0.02
schedule:
  kl_warmup: 0.2
  max_passes: 60
