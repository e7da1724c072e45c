"""A lossy image codec: learned transforms around quantized latents, under a hyperprior.

    image ── analysis ──> latents (1/8) ── hyper-analysis ──> hyper-latents (1/32)
                             │ Q   ↑ context                        │ Q
    image <─ synthesis ──────┘     └────── hyper-synthesis ─────────┘

Each transform is a linear lapped transform, which is a usable codec before any training, plus a
zero-initialized network. The hyper-latents hold the blocks' means and a few learned channels. All
values are in quantizer steps, so one set of weights supports every rate.
"""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from bitfold.common.validation import validate_integer
from bitfold.errors import ConfigError
from bitfold.models.base import BITS_PER_NAT, Batch, Loss, Model
from bitfold.models.hyperprior.checkerboard import CheckerboardModel, Stage
from bitfold.models.hyperprior.lapped_transform import (
    LappedTransform,
    build_dct_matrix,
    to_blocks,
    to_planes,
)
from bitfold.models.hyperprior.layers import (
    Conv,
    Residual,
    apply_softsign,
    compute_neighbor_differences,
    extract_features,
    upsample_grid,
    zero_initialize,
)
from bitfold.models.hyperprior.quantizers import (
    ERROR_NATS,
    LOG_SCALE_RANGE,
    Prediction,
    Quantized,
    Quantizer,
    TrainingQuantizer,
)

BLOCK, HYPER_BLOCK, PATCH = 8, 4, 4
STRIDE = BLOCK * HYPER_BLOCK
DETAILS, HYPER_DETAILS = BLOCK**2 - 1, HYPER_BLOCK**2 - 1  # AC coefficients per plane.
BANDS = (5, 9, 21, 28)  # The sizes of the groups of luma AC coefficients, in coding order.

type Window = tuple[slice, slice]  # Rows and columns.
FULL_WINDOW: Window = (slice(None), slice(None))


class Latents(NamedTuple):
    """The encoder's unquantized latents, in quantizer steps."""

    hyper: Tensor  # (B, H / 32, W / 32, 3 + free channels + 45)
    details: Tensor  # (B, H / 8, W / 8, 189)


class Decoded(NamedTuple):
    """The decoder's result after all symbols, each (B, H / 8, W / 8, ...)."""

    coefficients: Tensor  # (..., 3, 64), in steps.
    state: Tensor  # (..., width): the entropy model's state, an input of the synthesis.


class HyperpriorModel(Model):
    """A variable-rate lossy model of RGB images, trained on rate plus distortion.

    Args:
        width: The number of state features in the entropy models, a multiple of 4.
        free_channels: The number of learned hyper-latent channels.
        analysis_width: The number of channels in the encoder's network.
        analysis_depth: The number of residual blocks in the encoder's network.
        synthesis_width: The number of channels in the decoder's network.
        synthesis_depth: The number of residual blocks in the decoder's network.
        min_step: The smallest quantizer step in training, in 8-bit levels, at least 1.
        max_step: The largest quantizer step in training, in 8-bit levels, at most 512.

    Raises:
        ConfigError: An argument is outside its limits.
    """

    colours: Tensor

    def __init__(
        self,
        width: int = 96,
        free_channels: int = 4,
        analysis_width: int = 48,
        analysis_depth: int = 1,
        synthesis_width: int = 64,
        synthesis_depth: int = 3,
        min_step: float = 9.0,
        max_step: float = 110.0,
    ) -> None:
        super().__init__()
        validate_arguments(self.arguments)
        self.min_step, self.max_step = min_step, max_step
        self.register_buffer("colours", build_dct_matrix(3))  # Luma and two opponent chroma axes.
        self.transform = LappedTransform(BLOCK)
        self.hyper_transform = LappedTransform(HYPER_BLOCK)

        self.analysis = nn.Sequential(
            nn.Linear(6 * DETAILS + 24 + 1, analysis_width),
            *(Residual(analysis_width) for _ in range(analysis_depth)),
        )
        self.analysis_head = zero_initialize(nn.Linear(analysis_width, 3 * BLOCK**2 + 3 * DETAILS))
        self.hyper_analysis = nn.Linear(analysis_width * HYPER_BLOCK**2, free_channels)

        self.hyper_start = nn.Linear(1, width)
        hyper_groups = (3 + free_channels, HYPER_DETAILS)
        self.hyper_entropy = CheckerboardModel(hyper_groups, HYPER_DETAILS, width, smooth=3)
        self.hyper_synthesis = nn.Linear(width, width // 4 * HYPER_BLOCK**2)
        self.start = nn.Linear(width // 4 + 48 + 3 + 1, width)
        self.entropy = CheckerboardModel(BANDS, DETAILS, width)

        self.synthesis_start = Conv(3 * PATCH**2, synthesis_width)
        self.synthesis_hint = nn.Linear(width, synthesis_width * (BLOCK // PATCH) ** 2)
        self.synthesis = nn.Sequential(*(Residual(synthesis_width) for _ in range(synthesis_depth)))
        self.synthesis_head = zero_initialize(Conv(synthesis_width, 3 * PATCH**2))

    def analyze(self, images: Tensor, steps: Tensor, blocks: Window = FULL_WINDOW) -> Latents:
        """Return the latents of uint8 `images` (B, H, W, 3) at the step sizes `steps` (B,).

        `images` must be padded by `pad_images`. Only the window `blocks` is returned, so that a
        tile can be passed with its margin.
        """
        with disable_autocast(images):
            planes = (images.float() - 128) @ self.colours.T / steps.view(-1, 1, 1, 1)
            coefficients = self.transform.analyze(planes.permute(0, 3, 1, 2))
        means, details = coefficients[..., 0], coefficients[..., 1:].flatten(3)
        inputs = [
            extract_features(details),
            apply_softsign(compute_neighbor_differences(means)),
            self._build_rate_channel(steps, means),
        ]
        features = self.analysis(torch.cat(inputs, -1))
        means, details, features = (x[:, blocks[0], blocks[1]] for x in (means, details, features))
        corrections = (0.1 * self.analysis_head(features)).split([3, 3 * DETAILS, 3 * DETAILS], -1)
        means, details = (
            means + corrections[0],
            details + corrections[1] + corrections[2] * details.clamp(-1, 1),
        )
        free_latents = self.hyper_analysis(
            to_blocks(features.permute(0, 3, 1, 2), HYPER_BLOCK).flatten(3)
        )
        with disable_autocast(images):
            hyper = self.hyper_transform.analyze(means.permute(0, 3, 1, 2))
        hyper = torch.cat([hyper[..., 0], 4 * free_latents.float(), hyper[..., 1:].flatten(3)], -1)
        return Latents(hyper, details)

    def code_latents(
        self, size: tuple[int, int], steps: Tensor, latents: Latents | None, quantizer: Quantizer
    ) -> Decoded:
        """Predict and quantize every latent: the hyper-latents first, then the AC coefficients.

        Args:
            size: The padded height and width of the images, in pixels.
            steps: The quantizer step of each image in 8-bit levels, (B,).
            latents: The result of `analyze`, or None when decoding.
            quantizer: Determines the symbols of each stage.

        Returns:
            The input of `synthesize`.
        """
        grid = steps.new_zeros(len(steps), size[0] // STRIDE, size[1] // STRIDE)
        state = self.hyper_start(self._build_rate_channel(steps, grid))
        hyper, state = self.hyper_entropy(state, latents.hyper if latents else None, quantizer)
        with disable_autocast(steps):
            details = hyper[..., -3 * HYPER_DETAILS :].unflatten(3, (3, -1))
            means = self.hyper_transform.synthesize(torch.cat([hyper[..., :3, None], details], -1))
        means = means.permute(0, 2, 3, 1)
        inputs = [
            upsample_grid(self.hyper_synthesis(state), HYPER_BLOCK),
            extract_features(compute_neighbor_differences(means)),
            means * (steps.view(-1, 1, 1, 1) * 2.0**-10),
            self._build_rate_channel(steps, means),
        ]
        state = self.start(torch.cat(inputs, -1))
        details, state = self.entropy(state, latents.details if latents else None, quantizer)
        return Decoded(torch.cat([means[..., None], details.unflatten(3, (3, -1))], -1), state)

    def synthesize(self, decoded: Decoded, steps: Tensor) -> Tensor:
        """Return the images (B, H, W, 3) of `decoded` at `steps` (B,), unrounded and unclipped."""
        with disable_autocast(steps):
            patches = to_blocks(self.transform.synthesize(decoded.coefficients), PATCH)
            padded_means = functional.pad(
                patches.mean(4).permute(0, 3, 1, 2), (1, 1, 1, 1), "replicate"
            )
            local_mean = functional.avg_pool2d(padded_means, 3, 1).permute(0, 2, 3, 1)
        features = self.synthesis_start(
            apply_softsign(4 * (patches - local_mean[..., None]).flatten(3))
        )
        features = features + upsample_grid(self.synthesis_hint(decoded.state), BLOCK // PATCH)
        correction = self.synthesis_head(self.synthesis(features)).unflatten(3, (3, -1))
        with disable_autocast(steps):
            planes = to_planes(patches + 0.03 * correction, PATCH).permute(0, 2, 3, 1)
            return planes @ self.colours * steps.view(-1, 1, 1, 1) + 128

    def loss(self, batch: Batch) -> Loss:
        images, quantizer = pad_images(batch.symbols), TrainingQuantizer()
        decoded, steps = self._run_training_forward(images, quantizer)
        errors = (self.synthesize(decoded, steps) - images).square().sum((1, 2, 3))
        commitment = torch.as_tensor(quantizer.commitment)
        penalty = (errors / steps**2).sum() + (commitment - commitment.detach())
        return Loss(
            bits=quantizer.compute_nats().sum() * BITS_PER_NAT,
            symbols=images.numel(),
            penalty_bits=penalty * (ERROR_NATS * BITS_PER_NAT),
            parts={"squared_error": errors.sum().detach()},
        )

    @torch.no_grad()
    def prepare(self, batches: Iterable[Batch]) -> None:
        """Initialize each channel's prior from its symbols in the first four of `batches`."""
        stages = [module for module in self.modules() if isinstance(module, Stage)]
        images = pad_images(torch.cat([batch.symbols for batch in itertools.islice(batches, 4)]))
        remaining = iter(stages)

        def fit_prior(latents: Tensor | None, prediction: Prediction) -> Quantized:
            assert latents is not None
            symbols = (latents - prediction.mean).round()
            count = (symbols != 0).sum(0) + 0.5
            logit = torch.logit(count / (len(symbols) + 1))
            scale = 0.7 * (symbols.abs().sum(0) + 0.5) / count - 0.45
            log_scale = scale.log().clamp(*LOG_SCALE_RANGE) - 0.25 * logit
            next(remaining).prior.copy_(torch.stack([logit, log_scale]))
            return Quantized.from_symbols(symbols, prediction)

        self._run_training_forward(images, fit_prior)

    def parameter_groups(self) -> list[dict[str, Any]]:
        transform_parameters = [*self.transform.parameters(), *self.hyper_transform.parameters()]
        other_parameters = [
            p for p in self.parameters() if not any(p is q for q in transform_parameters)
        ]
        return [{"params": other_parameters}, {"params": transform_parameters, "lr_scale": 0.1}]

    @torch.no_grad()
    def previews(self, batch: Batch) -> Mapping[str, bytes | Tensor]:
        images = pad_images(batch.symbols)
        reconstructed = self.synthesize(*self._run_training_forward(images, TrainingQuantizer()))
        return {"original": images, "decoded": to_pixels(reconstructed)}

    def _run_training_forward(self, images: Tensor, quantizer: Quantizer) -> tuple[Decoded, Tensor]:
        """Code padded `images`, each at its own step size. Return the result and the step sizes."""
        steps = self._sample_step_sizes(len(images), images.device)
        size = images.shape[1], images.shape[2]
        return self.code_latents(size, steps, self.analyze(images, steps), quantizer), steps

    def _sample_step_sizes(self, count: int, device: torch.device) -> Tensor:
        """Return one step size from each of `count` equal intervals of the log-scale range."""
        jitter = torch.rand(count, device=device) if self.training else 0.5
        fraction = (torch.arange(count, device=device) + jitter) / count
        return self.min_step * (self.max_step / self.min_step) ** fraction

    def _build_rate_channel(self, steps: Tensor, grid: Tensor) -> Tensor:
        """Return `steps`, normalized to the trained range, as a channel of `grid`."""
        steps = steps.clamp(self.min_step, self.max_step)
        geometric_mean = math.sqrt(self.min_step * self.max_step)
        return (
            (2 * (steps - geometric_mean) / (steps + geometric_mean))
            .view(-1, 1, 1, 1)
            .expand(*grid.shape[:3], 1)
        )


def validate_arguments(arguments: Mapping[str, Any]) -> None:
    """Raise `ConfigError` if a size or step in `arguments` is outside its limits."""
    limits = {"width": (4, 2048), "free_channels": (1, 256)}
    for part in ("analysis", "synthesis"):
        limits |= {f"{part}_width": (1, 1024), f"{part}_depth": (0, 32)}
    for name, (low, high) in limits.items():
        validate_integer(name, arguments[name], low, high)
    if arguments["width"] % 4:
        raise ConfigError(f"model.width must be a multiple of 4, not {arguments['width']}")
    steps = arguments["min_step"], arguments["max_step"]
    if (
        not all(type(step) in (int, float) for step in steps)
        or not 1 <= steps[0] <= steps[1] <= 512
    ):
        raise ConfigError(
            "model.min_step and model.max_step must satisfy 1 <= min_step <= max_step <= 512, "
            f"not {steps}"
        )


def disable_autocast(reference: Tensor) -> torch.autocast:
    """Disable autocast on the device of `reference`: pixel values need float32 precision."""
    return torch.autocast(reference.device.type, enabled=False)


def get_padded_length(length: int) -> int:
    """Round `length` up to a multiple of `STRIDE`, and to at least twice that."""
    return max(2, -(-length // STRIDE)) * STRIDE


def pad_images(images: Tensor) -> Tensor:
    """Repeat the last row and column of `images` (B, H, W, C) up to `get_padded_length`."""
    for axis in (1, 2):
        length = images.shape[axis]
        if get_padded_length(length) > length:
            index = torch.arange(get_padded_length(length), device=images.device).clamp(
                max=length - 1
            )
            images = images.index_select(axis, index)
    return images


def to_pixels(images: Tensor) -> Tensor:
    """Round and clamp `images` to uint8."""
    return images.round().clamp(0, 255).to(torch.uint8)
