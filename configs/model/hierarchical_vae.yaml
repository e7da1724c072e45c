_target_: bitfold.models.hierarchical_vae.HierarchicalVAE
latent_sizes: [2, 16] # Lowest layer first. For a convolutional first layer, the size is per patch.
network: convolutional # Or dense.
width: 64
depth: 2 # Residual layers in the encoder, and in the decoder.
upper_width: 256 # The width of the dense networks between latent layers.
features: 8 # Features per pixel that the decoder passes to the output head.
neighbours: 12 # Context pixels of the head. With 0, pixels are independent given the latents.
slope: 2 # Pixels with the same x + slope × y are decoded together.
head_sizes: [64, 64]
likelihood: auto # bernoulli, categorical or logistic_mixture. auto selects by alphabet size.
components: 3 # The number of logistic mixture components.
