"""A likelihood conditioned on a pixel's nearest earlier neighbors and on the latents.

The latents model global shape, and the neighbors model fine detail. Pixels with the same x +
slope·y form a wavefront and depend only on earlier wavefronts, so a decoder restores one wavefront
of every item at once, a channel at a time.
"""

import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from bitfold.models.distributions import Bernoulli, Categorical, Distribution, LogisticMixture
from bitfold.models.vae.networks import Perceptron

LIKELIHOODS = ("bernoulli", "categorical", "logistic_mixture")


@dataclass(frozen=True)
class Neighborhood:
    """The coding order of an image's pixels, and the `size` neighbors that each depends on."""

    height: int
    width: int
    size: int
    slope: int

    @cached_property
    def order(self) -> np.ndarray:
        """The raster index of each pixel in wavefront order, (pixels,)."""
        return np.argsort(self._wavefront_indices, kind="stable")

    @cached_property
    def wavefronts(self) -> list[slice]:
        """The slice of `order` for each wavefront."""
        ends = np.cumsum(np.unique(self._wavefront_indices, return_counts=True)[1]).tolist()
        return [slice(start, end) for start, end in itertools.pairwise([0, *ends])]

    @cached_property
    def neighbors(self) -> np.ndarray:
        """Indices into `order`, (size, pixels), nearest first. The index `pixels` is mid-gray.

        A neighbor outside the image is clamped to the nearest pixel inside. If that is not an
        earlier one, the pixel on the left is used, or else the one above.
        """
        offset_range = range(-self.size, self.size + 1)
        offsets = [
            (dy, dx) for dy in offset_range for dx in offset_range if dx + self.slope * dy < 0
        ]
        offsets.sort(key=lambda offset: (offset[0] ** 2 + offset[1] ** 2, offset))
        dy, dx = np.array(offsets[: self.size], np.int64).reshape(-1, 2).T[:, :, None]
        y, x = np.divmod(self.order, self.width)
        neighbor_indices = (y + dy).clip(0, self.height - 1) * self.width + (x + dx).clip(
            0, self.width - 1
        )
        pixels = len(self.order)
        fallback = np.where(x > 0, self.order - 1, np.where(y > 0, self.order - self.width, pixels))
        is_earlier = self._wavefront_indices[neighbor_indices] < self._wavefront_indices[self.order]
        indices: np.ndarray = np.append(np.argsort(self.order), pixels)[
            np.where(is_earlier, neighbor_indices, fallback)
        ]
        return indices

    @property
    def _wavefront_indices(self) -> np.ndarray:
        y, x = np.divmod(np.arange(self.height * self.width), self.width)
        wavefronts: np.ndarray = (x + self.slope * y) * (self.size > 0)
        return wavefronts


class PixelHead(nn.Module):
    """One small perceptron for each channel, shared by all pixels.

    It reads a buffer (channels, pixels + 1, items) of float levels in wavefront order. The item
    axis is last so that gathering neighbors copies contiguous rows.

    Args:
        neighborhood: The coding order and the neighbors of the pixels.
        channels: The number of samples in a pixel.
        alphabet_size: The number of levels of a sample.
        features: The number of decoder features for each pixel.
        hidden_sizes: The widths of each perceptron's hidden layers.
        likelihood: One of `LIKELIHOODS`.
        components: The number of logistics in a logistic mixture.
    """

    def __init__(
        self,
        neighborhood: Neighborhood,
        channels: int,
        alphabet_size: int,
        features: int,
        hidden_sizes: list[int],
        likelihood: str,
        components: int,
    ) -> None:
        super().__init__()
        self.neighborhood, self.channels, self.max_level = neighborhood, channels, alphabet_size - 1
        self.likelihood, self.components = likelihood, components
        outputs = (1, alphabet_size, 2 + 3 * components)[LIKELIHOODS.index(likelihood)]
        context = (neighborhood.size + 1) * channels + 2 if neighborhood.size else 0
        self.networks = nn.ModuleList(
            Perceptron([features + context + channel, *hidden_sizes, outputs])
            for channel in range(channels)
        )
        # Scanned and sensor data often peak at one level, which the last logistic models.
        self.commonest_level: Tensor
        self.register_buffer("commonest_level", torch.full((channels,), self.max_level / 2))

    def create_buffer(self, count: int) -> Tensor:
        """Return a mid-gray buffer for `count` items."""
        shape = (self.channels, len(self.neighborhood.order) + 1, count)
        return torch.full(shape, self.max_level / 2, device=self.commonest_level.device)

    def to_buffer(self, items: Tensor) -> Tensor:
        """Copy `items`, each of which flattens to (pixels, channels), into a new buffer."""
        buffer = self.create_buffer(len(items))
        buffer[:, :-1] = self.to_wavefront_order(items.reshape(len(items), -1, self.channels))
        return buffer

    def from_buffer(self, buffer: Tensor) -> Tensor:
        """Return `buffer` as (items, pixels, channels), in raster order."""
        indices = torch.as_tensor(np.argsort(self.neighborhood.order), device=buffer.device)
        return buffer.index_select(1, indices).permute(2, 1, 0)

    def to_wavefront_order(self, maps: Tensor) -> Tensor:
        """Rearrange `maps` (items, pixels, n) to (n, pixels, items) in wavefront order."""
        order = torch.as_tensor(self.neighborhood.order, device=maps.device)
        return maps.permute(2, 1, 0).contiguous().index_select(1, order)

    def forward(
        self, features: Tensor, buffer: Tensor, wavefront: slice, channel: int
    ) -> Distribution:
        """Return the distribution of `channel` in `wavefront`, of shape (pixels, items).

        `features` is (features, pixels, items), and `buffer` holds the samples decoded so far.
        """
        context, prediction, contrast = self._compute_context(buffer, wavefront, channel)
        inputs = torch.cat([features[:, wavefront], *(part.to(features.dtype) for part in context)])
        outputs = self.networks[channel](inputs.flatten(1)).unflatten(1, inputs.shape[1:])
        if self.likelihood == "bernoulli":
            return Bernoulli(outputs[0])
        if self.likelihood == "categorical":
            return Categorical(outputs.movedim(0, -1))
        outputs = outputs.float()
        logits, shifts, log_scales = outputs.split([2 + self.components, *[self.components] * 2])
        relative_count = max(1, self.components - 1)
        means = [
            prediction + contrast * shifts[:relative_count],
            self.commonest_level[channel] + shifts[relative_count:],
        ]
        log_scales = torch.cat(
            [log_scales[:relative_count] + contrast.log() - 1, log_scales[relative_count:]]
        )
        return LogisticMixture(
            logits.movedim(0, -1),
            torch.cat(means).movedim(0, -1),
            log_scales.clamp(-4, 12).movedim(0, -1),
            self.max_level + 1,
        )

    def _compute_context(
        self, buffer: Tensor, wavefront: slice, channel: int
    ) -> tuple[list[Tensor], Tensor, Tensor]:
        """Return the network's inputs, an initial prediction, and the scale of its error.

        Each channel after the first is represented as its difference from the previous one, and
        neighbors are divided by their contrast, so the network is invariant to brightness.
        """
        size, current = (
            self.neighborhood.size,
            _compute_channel_differences(buffer[:channel, wavefront]),
        )
        if not size:
            gray = torch.full_like(buffer[0, wavefront], self.max_level / 2)
            prediction = buffer[channel - 1, wavefront] if channel else gray
            return [current * (2 / self.max_level)], prediction, gray * 0.5
        indices = torch.as_tensor(self.neighborhood.neighbors[:, wavefront], device=buffer.device)
        neighbors = _compute_channel_differences(
            buffer.index_select(1, indices.flatten()).unflatten(1, indices.shape)
        )
        centers = (neighbors[:, 0] + neighbors[:, min(1, size - 1)]) * 0.5
        neighbors = neighbors - centers[:, None]
        contrasts = neighbors.abs().sum(1) * (1 / size) + 0.5
        prediction = centers[channel] + buffer[channel - 1, wavefront] if channel else centers[0]
        prediction, contrast = prediction.clamp(0, self.max_level), contrasts[channel]
        residuals = (current - centers[:channel]) / contrasts[:channel]
        inputs = [
            (neighbors / contrasts[:, None]).flatten(0, 1),
            contrasts.log() * 0.5,
            # Endpoint proximity.
            contrast / (contrast + torch.stack([prediction, self.max_level - prediction])),
            residuals / (1 + 0.125 * residuals.abs()),
        ]
        return inputs, prediction, contrast


@dataclass(frozen=True)
class AutoregressiveLikelihood:
    """The `Distribution` p(items | latents), from a head and the decoder's pixel features."""

    head: PixelHead
    features: Tensor  # (features, pixels, items), in wavefront order.
    item_shape: tuple[int, ...]

    def log_prob(self, values: Tensor) -> Tensor:
        buffer, pixels = self.head.to_buffer(values), slice(self.features.shape[1])
        nats = [
            self.head(self.features, buffer, pixels, channel).log_prob(buffer[channel, pixels])
            for channel in range(self.head.channels)
        ]
        return self.head.from_buffer(torch.stack(nats)).reshape(values.shape)

    def sample(self) -> Tensor:
        buffer = self.head.create_buffer(self.features.shape[2])
        for wavefront in self.head.neighborhood.wavefronts:
            for channel in range(self.head.channels):
                buffer[channel, wavefront] = self.head(
                    self.features, buffer, wavefront, channel
                ).sample()
        return self.head.from_buffer(buffer).reshape(-1, *self.item_shape).long()


def _compute_channel_differences(planes: Tensor) -> Tensor:
    return planes if len(planes) < 2 else torch.cat([planes[:1], planes[1:] - planes[:-1]])
