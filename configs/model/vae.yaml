_target_: bitfold.models.vae.VAE
latent_size: 16 # Latent dimensions per item, or per 4×4 patch for a convolutional network.
network: dense # Or convolutional.
width: 256
depth: 1 # Residual layers in the encoder, and in the decoder.
features: 3 # Features per pixel that the decoder passes to the output head.
neighbours: 8 # Context pixels of the head. With 0, pixels are independent given the latents.
slope: 1 # Pixels with the same x + slope × y are decoded together.
head_sizes: [32, 32]
likelihood: auto # bernoulli, categorical or logistic_mixture. auto selects by alphabet size.
components: 3 # The number of logistic mixture components.
