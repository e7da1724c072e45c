"""The base of latent variable models: a chain x ← z₁ ← z₂ ← …, trained on the negative ELBO."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bitfold.common.validation import validate_integer
from bitfold.errors import ConfigError, ModelError
from bitfold.file_io.content import MAX_ALPHABET_SIZE
from bitfold.models.base import BITS_PER_NAT, Batch, Loss, Model, get_model_device
from bitfold.models.distributions import Distribution, Normal

MAX_ITEM_SYMBOLS = 1 << 20
MAX_LAYERS = 16
_PREVIEW_COUNT = 16


@dataclass(frozen=True)
class ElboTerms:
    """The terms of each item's negative ELBO under one sample of its latents, in bits."""

    reconstruction: Tensor  # (items,): −log p(x|z₁)
    kl: Tensor  # (layers, items): log q(zₗ | below) − log p(zₗ | above)

    @property
    def total(self) -> Tensor:
        """The sum of the terms, (items,): an unbiased estimate of the negative ELBO in bits."""
        return self.reconstruction + self.kl.sum(0)


class LatentModel(Model):
    """The base class of variational autoencoders. Override `posterior` and `likelihood`.

    Layer 0 links the items to the first latent, layer 1 links that latent to the second, and so on.
    Every tensor has the batch along its first dimension, and no item may depend on another. The
    side information `given` is None unless the model sets `conditional`.

    Args:
        item_shape: The shape of one item, of at most `MAX_ITEM_SYMBOLS` symbols.
        alphabet_size: The number of distinct symbols, at least 2.
        latent_shapes: The shape of one item's latent in each layer, starting with layer 0.

    Raises:
        ConfigError: An argument is outside its limits.
    """

    conditional = False
    symbols_at_once = 1 << 16  # Items are coded in groups of up to this many symbols.

    def __init__(
        self, item_shape: Sequence[int], alphabet_size: int, latent_shapes: Sequence[Sequence[int]]
    ) -> None:
        super().__init__()
        self.item_shape = validate_shape("item_shape", item_shape)
        self.alphabet_size = validate_integer("alphabet_size", alphabet_size, 2, MAX_ALPHABET_SIZE)
        validate_integer("the number of latent layers", len(latent_shapes), 1, MAX_LAYERS)
        self.latent_shapes = [
            validate_shape("each of latent_shapes", shape) for shape in latent_shapes
        ]

    def posterior(self, value: Tensor, layer: int, given: Tensor | None) -> Normal:
        """Return q(latent | `value`), with means of shape (batch, *latent_shapes[layer]).

        Args:
            value: The int64 items in layer 0, or else the latent of the layer below.
            layer: The index of the latent layer.
            given: The side information, or None.
        """
        raise NotImplementedError

    def likelihood(self, latent: Tensor, layer: int, given: Tensor | None) -> Distribution:
        """Return p(value | `latent`): a distribution of items in layer 0, and otherwise a `Normal`.

        Args:
            latent: The latent of `layer`, (batch, *latent_shapes[layer]).
            layer: The index of the latent layer.
            given: The side information, or None.
        """
        raise NotImplementedError

    def prior(self, given: Tensor | None) -> Normal:
        """Return p(top latent | `given`). It must broadcast to (batch, *latent_shapes[-1])."""
        zero = torch.zeros((), device=get_model_device(self))
        return Normal(zero, zero)

    def example_given(self, count: int) -> Tensor:
        """Return representative side information for `count` items, for the probe."""
        return torch.zeros(count, dtype=torch.int64)

    def compute_posterior(
        self, value: Tensor, layer: int, side_information: Tensor | None
    ) -> Normal:
        """Call `posterior`, and raise `ModelError` if its result has the wrong type or shape."""
        posterior, name = (
            self.posterior(value, layer, side_information),
            f"{type(self).__name__}.posterior",
        )
        if not isinstance(posterior, Normal):
            raise ModelError(
                f"{name} should return a bitfold.models.distributions.Normal, "
                f"not a {type(posterior).__name__}"
            )
        expected, actual = (len(value), *self.latent_shapes[layer]), tuple(posterior.mean.shape)
        if actual != expected:
            raise ModelError(f"{name} should give means of shape {expected}, and gives {actual}")
        return posterior

    def compute_elbo_terms(
        self, items: Tensor, side_information: Tensor | None = None, *, analytic: bool = True
    ) -> ElboTerms:
        """Sample latents and return the ELBO terms of `items` (batch, *item_shape).

        With `analytic`, the top layer's KL is computed in closed form.
        """
        value, log_likelihoods, log_posteriors = items.long(), [], []
        for layer in range(len(self.latent_shapes)):
            posterior = self.compute_posterior(value, layer, side_information)
            latent = posterior.sample()
            log_likelihoods.append(
                _sum_per_item(self.likelihood(latent, layer, side_information).log_prob(value))
            )
            log_posteriors.append(_sum_per_item(posterior.log_prob(latent)))
            value = latent
        prior = self.prior(side_information)
        kl = [q - p for q, p in zip(log_posteriors, log_likelihoods[1:], strict=False)]
        if analytic:
            kl.append(_sum_per_item(posterior.kl_divergence(prior)))
        else:
            kl.append(log_posteriors[-1] - _sum_per_item(prior.log_prob(value)))
        return ElboTerms(-log_likelihoods[0] * BITS_PER_NAT, torch.stack(kl) * BITS_PER_NAT)

    def loss(self, batch: Batch) -> Loss:
        terms = self.compute_elbo_terms(batch.symbols, batch.given)
        reconstruction, kl = terms.reconstruction.sum(), terms.kl.sum(1)
        parts = {f"kl_{layer + 1}": bits for layer, bits in enumerate(kl)}
        return Loss(
            reconstruction + kl.sum(),
            batch.symbols.numel(),
            kl_bits=kl.sum(),
            parts={"reconstruction": reconstruction, **parts},
        )

    def sample(self, count: int, side_information: Tensor | None = None) -> Tensor:
        """Return (`count`, *item_shape) items by ancestral sampling, given `side_information`."""
        prior, shape = self.prior(side_information), (count, *self.latent_shapes[-1])
        value = Normal(prior.mean.expand(shape), prior.log_scale).sample()
        for layer in reversed(range(len(self.latent_shapes))):
            value = self.likelihood(value, layer, side_information).sample()
        return value

    def reconstruct(self, items: Tensor, side_information: Tensor | None = None) -> Tensor:
        """Sample items from the likelihood at the first-layer posterior means of `items`."""
        return self.likelihood(
            self.compute_posterior(items.long(), 0, side_information).mean, 0, side_information
        ).sample()

    def previews(self, batch: Batch) -> Mapping[str, bytes | Tensor]:
        items = batch.symbols[:_PREVIEW_COUNT]
        side_information = None if batch.given is None else batch.given[:_PREVIEW_COUNT]
        items_by_name = {
            "originals": items,
            "reconstructions": self.reconstruct(items, side_information),
            "samples": self.sample(len(items), side_information),
        }
        return {
            name: self.to_images(preview_items) for name, preview_items in items_by_name.items()
        }

    def to_images(self, items: Tensor) -> Tensor:
        """Convert `items` to uint8 preview images (N, H, W, 1 or 3)."""
        images = items.reshape(len(items), *get_image_shape(self.item_shape)).long()
        images = images[..., : 3 if images.shape[-1] >= 3 else 1]
        return (images * 255 // (self.alphabet_size - 1)).to(torch.uint8)


def get_image_shape(item_shape: Sequence[int]) -> tuple[int, int, int]:
    """Return `item_shape` as (height, width, channels). Planes and frames stack vertically."""
    *leading, last = item_shape
    if len(leading) >= 2 and last <= 4:
        return math.prod(leading[:-1]), leading[-1], last
    return math.prod(leading), last, 1


def validate_shape(name: str, shape: Any) -> tuple[int, ...]:
    """Return `shape` as a tuple, or raise `ConfigError` for `name` if it exceeds the limits."""
    if not (
        isinstance(shape, Sequence)
        and 1 <= len(shape) <= 8
        and all(type(size) is int and size >= 1 for size in shape)
        and math.prod(shape) <= MAX_ITEM_SYMBOLS
    ):
        raise ConfigError(
            f"{name} must be a list of sizes whose product is at most {MAX_ITEM_SYMBOLS}, "
            f"not {shape!r}"
        )
    return tuple(shape)


def _sum_per_item(nats: Tensor) -> Tensor:
    return nats.flatten(1).sum(1)
