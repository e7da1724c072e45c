"""Bits-back coding: a codec for a latent variable model, composed of codecs for its distributions.

To push x, pop a latent z with the posterior q(z|x), then push x with p(x|z) and z with p(z). The
stack grows by log q(z|x) − log p(x, z), whose mean over z is the negative ELBO. A decoder inverts
each step, and so restores the bits from which z was decoded.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from bitfold.coding.coders.stack import Stack, StackCodec


@dataclass(frozen=True)
class Layer:
    """One step of the Markov chain x ← z₁ ← z₂ ← …: a value and the latent that generates it."""

    posterior: Callable[[Any], StackCodec]  # value -> q(latent | value)
    likelihood: Callable[[Any], StackCodec]  # latent -> p(value | latent)


@dataclass(frozen=True)
class BitsBack:
    """A `StackCodec` for x in a chain of `layers`, listed from x up. `prior` codes the top latent.

    Each layer pushes before the next one pops (the Bit-Swap order), so for a chain of any length
    the stack needs initial bits only for the first pop.
    """

    layers: Sequence[Layer]
    prior: StackCodec

    def push(self, stack: Stack, value: Any) -> None:
        """Encode `value` onto `stack`, popping its latents from the bits that are already there."""
        for layer in self.layers:
            latent = layer.posterior(value).pop(stack)
            layer.likelihood(latent).push(stack, value)
            value = latent
        self.prior.push(stack, value)

    def pop(self, stack: Stack) -> Any:
        """Decode a value from `stack`, and push back the bits that its latents consumed."""
        latent = self.prior.pop(stack)
        for layer in reversed(self.layers):
            value = layer.likelihood(latent).pop(stack)
            layer.posterior(value).push(stack, latent)
            latent = value
        return latent
