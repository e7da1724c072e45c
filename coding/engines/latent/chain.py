"""A `LatentModel` and a group of items as a `BitsBack` codec, with the networks run exactly."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bitfold.coding import exact
from bitfold.coding.coders.bits_back import BitsBack, Layer
from bitfold.coding.coders.stack import Stack, StackCodec
from bitfold.coding.engines.latent.codecs import (
    LatentGrid,
    build_normal_codec,
    build_symbol_codec,
    flatten_normal,
)
from bitfold.models.base import get_model_device
from bitfold.models.distributions import Normal
from bitfold.models.elbo import to_tensor
from bitfold.models.latent import LatentModel
from bitfold.models.vae.pixel_head import AutoregressiveLikelihood


@dataclass(frozen=True)
class Chain:
    """The codecs of a group of items. Values are int32: items, or symbols on a layer's grid."""

    model: LatentModel
    item_count: int
    side_information: np.ndarray | None
    grids: Sequence[LatentGrid]
    two_part: bool  # Send the posterior's mode, and get no bits back.
    thread_count: int
    batch_size: int
    is_decodable: bool = True  # False: the same size in fewer calls, for trial encodings.

    def build_codec(self) -> BitsBack:
        """Return the codec that pushes and pops the items."""
        layers = [
            Layer(
                partial(self._build_posterior_codec, layer),
                partial(self._build_likelihood_codec, layer),
            )
            for layer in range(len(self.grids))
        ]
        with exact.exact_mode(self.thread_count):
            prior = self.model.prior(self._slice_side_information(slice(None)))
        return BitsBack(
            layers, build_normal_codec(prior, self._get_shape(len(layers)), self.grids[-1])
        )

    def _build_posterior_codec(self, layer: int, value: np.ndarray) -> StackCodec:
        infer = partial(
            self._run_in_batches, self.model.compute_posterior, layer, value, level=layer
        )
        shape, grid = self._get_shape(layer + 1), self.grids[layer]
        return (
            _ModeCodec(infer, shape, grid)
            if self.two_part
            else build_normal_codec(infer(), shape, grid)
        )

    def _build_likelihood_codec(self, layer: int, latent: np.ndarray) -> StackCodec:
        likelihood = self._run_in_batches(self.model.likelihood, layer, latent, level=layer + 1)
        if layer:
            return build_normal_codec(likelihood, self._get_shape(layer), self.grids[layer - 1])
        if isinstance(likelihood, AutoregressiveLikelihood):
            return _WavefrontCodec(likelihood, self)
        return build_symbol_codec(likelihood, self._get_shape(0), self.model.alphabet_size)

    def _get_shape(self, level: int) -> tuple[int, ...]:
        """Return the shape at `level`: 0 for the items, 1 for the first latents, and so on."""
        return self.item_count, *[self.model.item_shape, *self.model.latent_shapes][level]

    def _slice_side_information(self, rows: slice) -> Tensor | None:
        return (
            None
            if self.side_information is None
            else to_tensor(self.side_information[rows]).to(get_model_device(self.model))
        )

    def _run_in_batches(
        self, network: Callable[..., Any], layer: int, symbols: np.ndarray, level: int
    ) -> Any:
        """Call a method of the model on the full group, `batch_size` items at a time."""
        values = self.grids[level - 1].to_values(symbols) if level else symbols
        inputs = to_tensor(values.reshape(self._get_shape(level))).to(get_model_device(self.model))
        batches = [
            slice(start, start + self.batch_size)
            for start in range(0, self.item_count, self.batch_size)
        ]
        with exact.exact_mode(self.thread_count):
            parts = [
                network(inputs[rows], layer, self._slice_side_information(rows)) for rows in batches
            ]
        return _concatenate_distributions(parts)


@dataclass(frozen=True)
class _ModeCodec:
    """A posterior with all its mass on the mode. It neither consumes nor returns bits."""

    infer: Callable[[], Any]
    shape: tuple[int, ...]
    grid: LatentGrid

    def push(self, stack: Stack, value: np.ndarray) -> None:
        pass

    def pop(self, stack: Stack) -> np.ndarray:
        means, _ = flatten_normal(self.infer(), self.shape)
        return (
            np.rint(self.grid.to_positions(means[0])).clip(0, self.grid.size - 1).astype(np.int32)
        )


class _WavefrontCodec:
    """The codec of an autoregressive likelihood. Wavefronts are pushed last to first."""

    def __init__(self, scan: AutoregressiveLikelihood, chain: Chain) -> None:
        self.scan, self.head, self.chain = scan, scan.head, chain
        pixels = slice(0, scan.features.shape[1])
        waves = self.head.neighborhood.wavefronts if chain.is_decodable else [pixels]
        self.steps = [(wave, channel) for wave in waves for channel in range(self.head.channels)]

    def push(self, stack: Stack, value: np.ndarray) -> None:
        pixel_buffer = self.head.to_buffer(
            torch.from_numpy(value).to(get_model_device(self.chain.model))
        )
        levels = pixel_buffer.int().numpy(force=True)
        for wave, channel in reversed(self.steps):
            self._build_step_codec(pixel_buffer, wave, channel).push(stack, levels[channel, wave])

    def pop(self, stack: Stack) -> np.ndarray:
        pixel_buffer = self.head.create_buffer(self.chain.item_count)
        for wave, channel in self.steps:
            levels = self._build_step_codec(pixel_buffer, wave, channel).pop(stack)
            pixel_buffer[channel, wave] = torch.from_numpy(levels).view(-1, self.chain.item_count)
        return self.head.from_buffer(pixel_buffer).int().numpy(force=True).ravel()

    def _build_step_codec(self, pixel_buffer: Tensor, wave: slice, channel: int) -> StackCodec:
        with exact.exact_mode(self.chain.thread_count):
            distribution = self.head(self.scan.features, pixel_buffer, wave, channel)
        shape = wave.stop - wave.start, self.chain.item_count
        return build_symbol_codec(distribution, shape, self.chain.model.alphabet_size)


def _concatenate_distributions(parts: list[Any]) -> Any:
    """Concatenate the distributions of several batches."""
    first = parts[0]
    if len(parts) == 1 or not dataclasses.is_dataclass(first) or isinstance(first, type):
        return first
    if isinstance(first, AutoregressiveLikelihood):
        return dataclasses.replace(first, features=torch.cat([p.features for p in parts], dim=2))
    if isinstance(first, Normal):  # A scale may be shared by all items.
        parts = [Normal(*torch.broadcast_tensors(part.mean, part.log_scale)) for part in parts]
    names = [name for name, value in vars(first).items() if isinstance(value, Tensor)]
    joined = {name: torch.cat([getattr(part, name) for part in parts]) for name in names}
    return dataclasses.replace(first, **joined)
