"""A variational autoencoder with a chain of latent layers."""

import itertools
from collections.abc import Sequence

from torch import Tensor, nn

from bitfold.common.validation import validate_integer
from bitfold.errors import ConfigError
from bitfold.models.distributions import Distribution, Normal
from bitfold.models.latent import MAX_LAYERS
from bitfold.models.vae.model import VAE, build_bounded_normal
from bitfold.models.vae.networks import Dense


class HierarchicalVAE(VAE):
    """A `VAE` with further latent layers, each of which models the prior of the layer below.

    The arguments that are not listed are those of `VAE`.

    Args:
        latent_sizes: The sizes of 2 to 16 layers. The first is the `latent_size` of `VAE`, and each
            further one is the length of a vector.
        upper_width: The hidden width of the dense networks between latent layers.

    Raises:
        ConfigError: An argument is outside its limits.
    """

    def __init__(
        self,
        item_shape: Sequence[int],
        alphabet_size: int = 256,
        latent_sizes: Sequence[int] = (2, 16),
        network: str = "convolutional",
        width: int = 64,
        depth: int = 2,
        upper_width: int = 256,
        features: int = 8,
        neighbours: int = 12,
        slope: int = 2,
        head_sizes: Sequence[int] = (64, 64),
        likelihood: str = "auto",
        components: int = 3,
    ) -> None:
        if not isinstance(latent_sizes, Sequence) or not 2 <= len(latent_sizes) <= MAX_LAYERS:
            raise ConfigError(
                f"latent_sizes must list 2 to {MAX_LAYERS} sizes, not {latent_sizes!r}"
            )
        super().__init__(
            item_shape,
            alphabet_size,
            latent_size=latent_sizes[0],
            network=network,
            width=width,
            depth=depth,
            features=features,
            neighbours=neighbours,
            slope=slope,
            head_sizes=head_sizes,
            likelihood=likelihood,
            components=components,
        )
        validate_integer("upper_width", upper_width, 1, 1 << 12)
        self.latent_shapes += [
            (validate_integer("each of latent_sizes", size, 1, 1 << 12),)
            for size in latent_sizes[1:]
        ]
        shape_pairs = list(itertools.pairwise(self.latent_shapes))
        self.upper_encoders = nn.ModuleList(
            Dense(lower_shape, _double_last_dimension(upper_shape), upper_width, depth=1)
            for lower_shape, upper_shape in shape_pairs
        )
        self.upper_decoders = nn.ModuleList(
            Dense(upper_shape, _double_last_dimension(lower_shape), upper_width, depth=1)
            for lower_shape, upper_shape in shape_pairs
        )

    def posterior(self, value: Tensor, layer: int, given: Tensor | None) -> Normal:
        if layer == 0:
            return super().posterior(value, layer, given)
        return build_bounded_normal(self.upper_encoders[layer - 1](value))

    def likelihood(self, latent: Tensor, layer: int, given: Tensor | None) -> Distribution:
        if layer == 0:
            return super().likelihood(latent, layer, given)
        return build_bounded_normal(self.upper_decoders[layer - 1](latent))


def _double_last_dimension(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-1], 2 * shape[-1])
