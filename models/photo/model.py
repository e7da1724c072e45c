"""The lossless photo model: a discretized logistic mixture for each sample, given its neighbors.

    neighborhood features -> trunk, once per pixel -> a head for each channel -> mixture
                     features of earlier channels ----^

Inputs and outputs are relative to a linear prediction that is fitted to the image during coding,
and to that prediction's recent errors, so the network learns only the nonlinear remainder.
"""

from collections.abc import Iterable
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from bitfold.models.base import Batch, Loss, Model
from bitfold.models.photo import layout


class PhotoModel(Model):
    """Predicts the samples of a pixel with a shared trunk and one head for each channel.

    Args:
        width: The number of units in each hidden layer of the trunk, a multiple of 16.
        depth: The number of hidden layers in the trunk.
        head_width: The number of hidden units in each head, a multiple of 16.
        adaptation_rate: The learning rate of the heads while an image is coded, in [0, 1].

    Raises:
        ConfigError: An argument is outside its limits.
    """

    def __init__(
        self, width: int = 192, depth: int = 2, head_width: int = 48, adaptation_rate: float = 2e-3
    ) -> None:
        super().__init__()
        sizes = layout.compute_layer_sizes(width, depth, head_width, adaptation_rate)
        self.trunk = nn.ModuleList(nn.Linear(inputs, outputs) for inputs, outputs in sizes)
        self.cue_weight = nn.Parameter(
            0.3 * torch.randn(layout.CHANNELS * head_width, layout.CONTEXT_FEATURES)
        )
        self.head_weight = nn.Parameter(torch.zeros(layout.CHANNELS * layout.OUTPUTS, head_width))
        bias = torch.zeros(layout.CHANNELS, layout.OUTPUTS)
        bias[:, layout.LOG_SCALES] = -0.9  # One narrow component,
        bias[:, layout.LOGITS + 2] = -2.0  # and a low weight for the copied prediction.
        self.head_bias = nn.Parameter(bias.flatten())

    def forward(self, features: Tensor) -> Tensor:
        """Run the trunk on uint8 `features` (N, FEATURES), and return (3 * head_width, N)."""
        hidden = ((features.float() - 128) / layout.FEATURE_UNIT).T
        for index, layer in enumerate(cast(Iterable[nn.Linear], self.trunk)):
            hidden = _apply_activation(hidden) if index else hidden
            hidden = torch.addmm(layer.bias[:, None], layer.weight, hidden)
        return hidden

    def loss(self, batch: Batch) -> Loss:
        assert batch.features is not None
        head_inputs = _split_by_channel(batch.features["guides"].flatten(1).T.contiguous())
        hidden = _split_by_channel(self(batch.features["neighbourhoods"]))
        hidden = torch.baddbmm(
            hidden, _split_by_channel(self.cue_weight), head_inputs[:, : layout.CONTEXT_FEATURES]
        )
        bias, weight = (
            _split_by_channel(self.head_bias[:, None]),
            _split_by_channel(self.head_weight),
        )
        outputs = torch.baddbmm(bias, weight, _apply_activation(hidden)).float()
        return Loss(-compute_probability(outputs, head_inputs).log2().sum(), batch.symbols.numel())


def compute_probability(outputs: Tensor, head_inputs: Tensor) -> Tensor:
    """Return Σₖ πₖ [σ((upper − μₖ) / sₖ) − σ((lower − μₖ) / sₖ)] + floor, of shape (3, N).

    `outputs` is (3, OUTPUTS, N) and `head_inputs` is (3, HEAD_INPUTS, N). The bins at 0 and 255
    include the tails.
    """
    logits, shifts, log_scales, lag1_gains, lag2_gains, _ = outputs.split(layout.COMPONENTS, dim=1)
    entries = head_inputs.split(1, dim=1)
    means = (
        head_inputs[:, [layout.FITTED, layout.FITTED, layout.NEIGHBOR_PREDICTION]]
        + entries[layout.MEAN_ERROR] * shifts
    )
    means = means + lag1_gains * entries[layout.ERRORS] + lag2_gains * entries[layout.ERRORS + 1]
    log_scales = functional.hardtanh(log_scales, -layout.LOG_SCALE_LIMIT, layout.LOG_SCALE_LIMIT)
    inverse_scales = (-log_scales).exp() / entries[layout.MEAN_ERROR]
    lower, upper = (
        entries[layout.LOWER_EDGE],
        entries[layout.LOWER_EDGE] + entries[layout.BIN_WIDTH],
    )
    lower, upper = lower.masked_fill(lower < 0, -1e9), upper.masked_fill(upper > 255, 1e9)
    masses = ((upper - means) * inverse_scales).sigmoid() - (
        (lower - means) * inverse_scales
    ).sigmoid()
    mixed = (logits.softmax(dim=1) * masses).sum(dim=1)
    return mixed + layout.PROBABILITY_FLOOR * head_inputs[:, layout.BIN_WIDTH]


def _apply_activation(hidden: Tensor) -> Tensor:
    return functional.hardtanh(hidden, 0, layout.ACTIVATION_LIMIT)


def _split_by_channel(rows: Tensor) -> Tensor:
    return rows.unflatten(0, (layout.CHANNELS, -1))
