"""The training interface: an `nn.Module` that records its arguments and computes a loss."""

import inspect
import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from bitfold.common.signatures import get_signature

BITS_PER_NAT = 1 / math.log(2)


class Batch(NamedTuple):
    """Symbols to train on, with the batch along the first dimension of every tensor."""

    symbols: Tensor
    given: Tensor | None = None  # Side information that encoder and decoder both have.
    features: Mapping[str, Tensor] | None = None  # Model inputs derived from earlier symbols.


@dataclass(frozen=True)
class Loss:
    """The loss of a batch. Every tensor is a scalar: a sum over the batch, in bits."""

    bits: Tensor  # Cross entropy, negative ELBO or rate.
    symbols: int  # The number of symbols in the batch.
    kl_bits: Tensor | None = None  # The part of `bits` that a KL warm-up scales.
    penalty_bits: Tensor | None = None  # Minimized together with `bits`: weighted distortion.
    parts: Mapping[str, Tensor] = field(default_factory=dict)  # Logged, divided by `symbols`.


class Model(nn.Module):
    """A probability model. Constructor arguments must be JSON values: a model file stores them."""

    arguments: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        """Record every constructor argument, defaults too, so a changed default changes no file."""
        model = super().__new__(cls)
        bound = get_signature(cls.__init__).bind_partial(model, *args, **kwargs)
        bound.apply_defaults()
        arguments: dict[str, Any] = {}
        for name, value in list(bound.arguments.items())[1:]:
            parameter_kind = bound.signature.parameters[name].kind
            if parameter_kind is inspect.Parameter.VAR_KEYWORD:
                arguments.update(value)
            elif parameter_kind is not inspect.Parameter.VAR_POSITIONAL:
                arguments[name] = value
        model.__dict__["arguments"] = arguments
        return model

    def loss(self, batch: Batch) -> Loss:
        """Return the loss of `batch` under the float weights."""
        raise NotImplementedError

    def prepare(self, batches: Iterable[Batch]) -> None:
        """Fit statistics that need no gradients, in one lazy pass over `batches` before training.

        A model that determines an argument here (an order, a table size) updates `arguments`.
        """

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Return the optimizer's parameter groups, each with an optional factor `lr_scale`."""
        return [{"params": [p for p in self.parameters() if p.requires_grad]}]

    def previews(self, batch: Batch) -> Mapping[str, bytes | Tensor]:
        """Return named TensorBoard samples for `batch`: text, or uint8 images (N, H, W, C)."""
        return {}


def get_model_device(model: Model) -> torch.device:
    """Return the device of the first parameter or buffer of `model`, or the default device."""
    return next(itertools.chain(model.parameters(), model.buffers()), torch.zeros(())).device
