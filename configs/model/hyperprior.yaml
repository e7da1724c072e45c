_target_: bitfold.models.hyperprior.HyperpriorModel
width: 96 # Entropy model channels per 8×8 block. Multiples of 32 code fastest.
free_channels: 4 # Hyper-latents per 32×32 block, in addition to the block means.
analysis_width: 48
analysis_depth: 1
synthesis_width: 64 # Synthesis network channels per 4×4 patch.
synthesis_depth: 3
min_step: 9.0 # The range of quantiser steps in training, in grey levels. Coding accepts any step.
max_step: 110.0
