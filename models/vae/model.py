"""A variational autoencoder with one latent layer."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from bitfold.common.validation import validate_integer
from bitfold.errors import ConfigError
from bitfold.models.base import Batch
from bitfold.models.distributions import Distribution, Normal
from bitfold.models.latent import LatentModel, get_image_shape, validate_shape
from bitfold.models.vae.networks import PATCH, ConvDecoder, ConvEncoder, Dense
from bitfold.models.vae.pixel_head import (
    LIKELIHOODS,
    AutoregressiveLikelihood,
    Neighborhood,
    PixelHead,
)

MAX_DENSE_WEIGHTS = 1 << 27
MAX_WAVEFRONTS = 1 << 13


class VAE(LatentModel):
    """An encoder computes q(z|x), and a decoder computes the pixel features of a head for p(x|z).

    Args:
        item_shape: The shape of one item. `get_image_shape` interprets it as an image.
        alphabet_size: The number of levels of a sample.
        latent_size: The number of latents in an item if `network` is dense, or else in a patch.
        network: "dense" or "convolutional".
        width: The number of hidden units or channels in the encoder and the decoder.
        depth: The number of residual layers in each of them.
        features: The number of features that the decoder outputs for each pixel.
        neighbours: The number of earlier pixels that the head reads. With 0, pixels are independent
            given z, as in the textbook VAE.
        slope: Pixels with equal x + `slope` · y are decoded in parallel, as one wavefront.
        head_sizes: The widths of the head's hidden layers.
        likelihood: "bernoulli", "categorical", "logistic_mixture", or "auto" to select one by
            `alphabet_size`.
        components: The number of logistics in a logistic mixture.

    Raises:
        ConfigError: An argument is outside its limits, or the items are too large for `network` or
            `neighbours`.
    """

    def __init__(
        self,
        item_shape: Sequence[int],
        alphabet_size: int = 256,
        latent_size: int = 16,
        network: str = "dense",
        width: int = 256,
        depth: int = 1,
        features: int = 3,
        neighbours: int = 8,
        slope: int = 1,
        head_sizes: Sequence[int] = (32, 32),
        likelihood: str = "auto",
        components: int = 3,
    ) -> None:
        image = get_image_shape(validate_shape("item_shape", item_shape))
        height, image_width, channels = image
        validate_integer("latent_size", latent_size, 1, 1 << 12)
        validate_integer("width", width, 1, 1 << 12)
        validate_integer("depth", depth, 0, 32)
        validate_integer("features", features, 1, 64)
        validate_integer("neighbours", neighbours, 0, 64)
        validate_integer("slope", slope, 1, 4)
        validate_integer("components", components, 1, 16)
        validate_integer("the number of head_sizes", len(head_sizes), 0, 8)
        if network == "dense":
            latent_shape: tuple[int, ...] = (latent_size,)
            if height * image_width * max(features, channels) * width > MAX_DENSE_WEIGHTS:
                raise ConfigError(
                    f"items of shape {tuple(item_shape)} need model.network=convolutional: "
                    f"a dense layer would have over {MAX_DENSE_WEIGHTS} weights"
                )
        elif network == "convolutional":
            latent_shape = (math.ceil(height / PATCH), math.ceil(image_width / PATCH), latent_size)
        else:
            raise ConfigError(f"network must be dense or convolutional, not {network!r}")
        if neighbours and image_width + slope * height > MAX_WAVEFRONTS:
            raise ConfigError(
                f"items of shape {tuple(item_shape)} need model.neighbours=0: "
                f"they would take over {MAX_WAVEFRONTS} wavefronts to decode"
            )
        super().__init__(item_shape, alphabet_size, [latent_shape])
        encoder_class, decoder_class = (
            (Dense, Dense) if network == "dense" else (ConvEncoder, ConvDecoder)
        )
        self.encoder = encoder_class(image, (*latent_shape[:-1], 2 * latent_size), width, depth)
        self.decoder = decoder_class(latent_shape, (height, image_width, features), width, depth)
        self.head = PixelHead(
            Neighborhood(height, image_width, neighbours, slope),
            channels,
            alphabet_size,
            features,
            [validate_integer("each of head_sizes", size, 1, 1 << 10) for size in head_sizes],
            _choose_likelihood(likelihood, alphabet_size),
            components,
        )
        self.symbols_at_once *= min(16, image_width) if neighbours else 1  # A wavefront is small.
        self.level_mean: Tensor
        self.level_scale: Tensor
        self.register_buffer("level_mean", torch.tensor((alphabet_size - 1) / 2))
        self.register_buffer("level_scale", torch.tensor((alphabet_size - 1) / 4))

    def prepare(self, batches: Iterable[Batch]) -> None:
        """Fit the input normalization and each channel's modal interior level to 16 `batches`."""
        channels, size = self.head.channels, self.alphabet_size
        sample = torch.cat([batch.symbols for batch in itertools.islice(batches, 16)])
        planes = sample.reshape(-1, channels).T.long()
        self.level_mean.fill_(float(planes.double().mean()))
        self.level_scale.fill_(max(0.25, float(planes.double().std(correction=0))))
        if size > 2:
            counts = torch.stack([torch.bincount(plane, minlength=size) for plane in planes])
            self.head.commonest_level.copy_(counts[:, 1:-1].argmax(1) + 1)

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Scale the head's learning rate by 4: each pixel is an example, so its noise is lower."""
        other_parameters = [
            weight for name, weight in self.named_parameters() if not name.startswith("head.")
        ]
        return [
            {"params": other_parameters},
            {"params": list(self.head.parameters()), "lr_scale": 4},
        ]

    def posterior(self, value: Tensor, layer: int, given: Tensor | None) -> Normal:
        images = value.reshape(len(value), *get_image_shape(self.item_shape)).float()
        return build_bounded_normal(self.encoder((images - self.level_mean) / self.level_scale))

    def likelihood(self, latent: Tensor, layer: int, given: Tensor | None) -> Distribution:
        features = self.head.to_wavefront_order(self.decoder(latent).flatten(1, 2))
        return AutoregressiveLikelihood(self.head, features, self.item_shape)


def build_bounded_normal(outputs: Tensor) -> Normal:
    """Split the last axis of `outputs` into means and log scales, bounded to ±8 and ±4."""
    mean, log_scale = outputs.float().chunk(2, dim=-1)
    return Normal(mean / (1 + mean.abs() * 0.125), log_scale / (1 + log_scale.abs() * 0.25))


def _choose_likelihood(name: str, alphabet_size: int) -> str:
    is_supported = alphabet_size == 2, alphabet_size <= 256, alphabet_size > 2
    supported = list(itertools.compress(LIKELIHOODS, is_supported))
    if name == "auto":
        return supported[0] if alphabet_size <= 16 else supported[-1]
    if name not in supported:
        raise ConfigError(
            f"for an alphabet of {alphabet_size}, likelihood must be auto or "
            f"{' or '.join(supported)}, not {name!r}"
        )
    return name
