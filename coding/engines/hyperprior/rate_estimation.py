"""Estimates the bits of coded symbols under the float weights, for each region of the image."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from bitfold.models.base import BITS_PER_NAT
from bitfold.models.hyperprior.checkerboard import CheckerboardMask
from bitfold.models.hyperprior.model import BLOCK, HYPER_BLOCK, STRIDE, HyperpriorModel
from bitfold.models.hyperprior.quantizers import Prediction, Quantized, compute_symbol_nats


@torch.inference_mode()
def estimate_tile_bits(
    model: HyperpriorModel, size: tuple[int, int], step: float, stages: Sequence[Tensor]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the bits of a tile's hyper-latents and of its latents, each for every 8×8 block.

    Args:
        model: The float model.
        size: The tile's height and width, in pixels.
        step: The quantizer's step, in grey levels.
        stages: The coded symbols of each stage.
    """
    remaining, stage_bits = iter(stages), []

    def replay_stage(latents: Tensor | None, prediction: Prediction) -> Quantized:
        symbols = next(remaining).cpu()
        nats = compute_symbol_nats(
            *(x.flatten() for x in (symbols, prediction.logit, prediction.log_scale))
        )
        stage_bits.append(nats.view(symbols.shape).sum(1, keepdim=True) * BITS_PER_NAT)
        return Quantized.from_symbols(symbols, prediction)

    def to_grid(stage_bits: list[Tensor], stride: int) -> np.ndarray:
        checkerboard = CheckerboardMask(
            (1, size[0] // stride, size[1] // stride), torch.device("cpu")
        )
        parity_bits = [torch.stack(stage_bits[parity::2]).sum(0) for parity in (0, 1)]
        return checkerboard.merge(parity_bits)[0, :, :, 0].double().numpy()

    model.code_latents(size, torch.full((1,), step), None, replay_stage)
    hyper_stage_count = len(model.hyper_entropy.stages)
    hyper_latent_bits = (
        to_grid(stage_bits[:hyper_stage_count], STRIDE)
        .repeat(HYPER_BLOCK, 0)
        .repeat(HYPER_BLOCK, 1)
    )
    return hyper_latent_bits / HYPER_BLOCK**2, to_grid(stage_bits[hyper_stage_count:], BLOCK)
