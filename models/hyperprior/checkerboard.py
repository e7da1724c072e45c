"""The entropy model of a latent grid: channel groups, each coded in two checkerboard passes.

Each latent is predicted from all that were coded before it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from bitfold.models.hyperprior.layers import apply_activation, apply_softsign, zero_initialize
from bitfold.models.hyperprior.quantizers import (
    LOG_SCALE_RANGE,
    LOGIT_LIMIT,
    Prediction,
    Quantized,
    Quantizer,
)


class CheckerboardMask:
    """The two parities of grids of `shape` (B, H, W), at least 2 by 2, as flat indices."""

    def __init__(self, shape: Sequence[int], device: torch.device) -> None:
        self.shape = batch, height, width = tuple(shape)
        grid = torch.arange(batch * height * width, device=device).view(self.shape)
        rows, columns = (torch.arange(size, device=device) for size in (height, width))
        parity = ((rows[:, None] + columns) % 2).expand(self.shape)
        self.indices = [grid[parity == 0], grid[parity == 1]]
        self._order = torch.cat(self.indices).argsort()
        rank = (self._order - len(self.indices[0]) * parity.flatten()).view(self.shape)

        # Left, right, above and below, as ranks in the other parity. Borders are reflected.
        def get_previous_index(index: Tensor) -> Tensor:
            return (index - 1).abs()

        def get_next_index(index: Tensor) -> Tensor:
            return len(index) - 1 - (len(index) - 2 - index).abs()

        neighbor_ranks = [
            rank[:, :, get_previous_index(columns)],
            rank[:, :, get_next_index(columns)],
        ]
        neighbor_ranks += [rank[:, get_previous_index(rows)], rank[:, get_next_index(rows)]]
        self._neighbors = [ranks.flatten() for ranks in self.split(torch.stack(neighbor_ranks, -1))]

    def split(self, grid: Tensor) -> list[Tensor]:
        """Split `grid` (B, H, W, C) into one (N, C) tensor for each parity."""
        return [grid.flatten(0, 2).index_select(0, indices) for indices in self.indices]

    def merge(self, partitions: Sequence[Tensor]) -> Tensor:
        """Merge `partitions`, one (N, C) tensor for each parity, into a grid (B, H, W, C)."""
        return torch.cat(list(partitions)).index_select(0, self._order).unflatten(0, self.shape)

    def gather_neighbors(self, parity: int, other: Tensor) -> Tensor:
        """Gather the rows of `other` for the four neighbors of each cell of `parity`: (N, 4, C)."""
        return other.index_select(0, self._neighbors[parity]).unflatten(0, (-1, 4))


class Stage(nn.Module):
    """Predicts one channel group on one parity, then adds the decoded values to the state.

    Args:
        channel_count: The number of channels in the group.
        width: The number of state features in each cell.
        predictor_count: The number of decoded tensors that contribute linearly to the mean.
        is_second_pass: Whether the group's other parity is already decoded.
    """

    def __init__(
        self, channel_count: int, width: int, predictor_count: int, is_second_pass: bool
    ) -> None:
        super().__init__()
        self.listen = nn.Linear(width, width // 4)
        self.hidden = nn.Linear(2 * width, width)
        self.update = nn.Linear(width, width)
        self.head = zero_initialize(nn.Linear(width, 3 * channel_count + predictor_count))
        self.absorb = nn.Linear(2 * channel_count, width, bias=False)
        self.prior = nn.Parameter(torch.zeros(2, channel_count))  # Logit and log scale.
        self.trust = nn.Parameter(torch.ones(predictor_count, channel_count))
        self.echo = nn.Parameter(torch.full((channel_count,), 0.5)) if is_second_pass else None

    def forward(
        self,
        state: Tensor,
        neighbor_features: Tensor,
        predictors: Sequence[Tensor],
        activity: Tensor | None,
    ) -> tuple[Tensor, Prediction]:
        """Predict the group's C channels in the N cells of one parity.

        Args:
            state: The cells' state, (N, width).
            neighbor_features: The projected states of their four neighbors, (N, width).
            predictors: Decoded values, each (N, C), that are gated and added to the mean.
            activity: The neighbors' symbol magnitudes (N, C), or None in the first pass.

        Returns:
            The new state, and a prediction of shape (N, C).
        """
        state = state + self.update(
            apply_activation(self.hidden(torch.cat([state, neighbor_features], 1)))
        )
        channel_count = self.prior.shape[1]
        outputs = self.head(state).float().split([channel_count] * 3 + [1] * len(predictors), 1)
        shift, logit, log_scale, *gates = outputs
        logit = logit + self.prior[0]
        if activity is not None and self.echo is not None:
            logit = logit + self.echo * activity
        logit = logit.clamp(-LOGIT_LIMIT, LOGIT_LIMIT)
        log_scale = (0.5 * log_scale + 0.25 * logit + self.prior[1]).clamp(*LOG_SCALE_RANGE)
        scale_factor = (0.08 * logit.detach() + 0.8).clamp(min=0.2)
        scale_factor = scale_factor * scale_factor
        mean = shift * (
            scale_factor * scale_factor
        )  # About exp(logit / 2): a mean moves with the scale.
        for predictor, gate, predictor_weight in zip(predictors, gates, self.trust, strict=True):
            mean = mean + predictor * (0.25 * gate) * predictor_weight
        return state, Prediction(mean, logit, log_scale)


class CheckerboardModel(nn.Module):
    """Codes latents (B, H, W, C) in order: groups of channels, then two chroma planes.

    Args:
        groups: The channel count of each group before the chroma planes.
        plane: The channel count of a chroma plane. They match the last channels of `groups`.
        width: The number of state features in each cell.
        smooth: The number of leading channels that vary slowly and are interpolated from neighbors.
    """

    def __init__(self, groups: Sequence[int], plane: int, width: int, smooth: int = 0) -> None:
        super().__init__()
        self.sizes, self.plane, self.smooth = [*groups, plane, plane], plane, smooth
        preceding_plane_counts = [0] * len(groups) + [1, 2]
        self.stages = nn.ModuleList(
            Stage(size, width, planes + 2 * parity, is_second_pass=bool(parity))
            for size, planes in zip(self.sizes, preceding_plane_counts, strict=True)
            for parity in (0, 1)
        )
        self.offsets = zero_initialize(nn.Linear(width, 2 * sum(self.sizes)))

    def forward(
        self, state: Tensor, latents: Tensor | None, quantizer: Quantizer
    ) -> tuple[Tensor, Tensor]:
        """Predict and quantize each stage in coding order.

        Args:
            state: The initial state, (B, H, W, width).
            latents: The unquantized latents (B, H, W, C) in steps, or None when decoding.
            quantizer: Determines the symbols of each stage.

        Returns:
            The reconstructed latents and the final state, in the shapes of the inputs.
        """
        mask = CheckerboardMask(state.shape[:3], state.device)
        states = mask.split(state)
        targets: list[Sequence[Tensor | None]] = [[None] * len(self.sizes)] * 2
        if latents is not None:
            targets = [parity.split(self.sizes, 1) for parity in mask.split(latents)]
        decoded: list[list[Quantized]] = [[], []]

        for index, stage in enumerate(self.stages):
            assert isinstance(stage, Stage)
            group, parity = divmod(index, 2)
            predictors, activity, base = self._get_earlier_planes(decoded[parity]), None, None
            if parity:
                neighbors = mask.gather_neighbors(1, decoded[0][group].values)
                horizontal, vertical = (
                    neighbors[:, 0] + neighbors[:, 1],
                    neighbors[:, 2] + neighbors[:, 3],
                )
                if group == 0 and self.smooth:
                    base = functional.pad(
                        0.25 * (horizontal + vertical)[:, : self.smooth],
                        (0, self.sizes[0] - self.smooth),
                    )
                    horizontal, vertical = horizontal - 2 * base, vertical - 2 * base
                predictors += [horizontal, vertical]
                neighbor_magnitudes = mask.gather_neighbors(
                    1, decoded[0][group].magnitudes.clamp(max=2.5)
                )
                activity = 0.5 * (
                    neighbor_magnitudes[:, 0]
                    + neighbor_magnitudes[:, 1]
                    + neighbor_magnitudes[:, 2]
                    + neighbor_magnitudes[:, 3]
                )
            neighbor_features = mask.gather_neighbors(
                parity, stage.listen(states[1 - parity])
            ).flatten(1)
            state, prediction = stage(states[parity], neighbor_features, predictors, activity)
            if base is not None:
                prediction = prediction._replace(mean=prediction.mean + base)
            quantized = quantizer(targets[parity][group], prediction)
            decoded_features = torch.cat(
                [
                    quantized.values if base is None else quantized.values - base,
                    quantized.magnitudes,
                ],
                1,
            )
            states[parity] = state + stage.absorb(apply_softsign(decoded_features))
            decoded[parity].append(quantized)

        state = mask.merge(states)
        shift, sign_offset = self.offsets(state).chunk(2, -1)
        symbols = mask.merge(
            [torch.cat([quantized.symbols for quantized in partition], 1) for partition in decoded]
        )
        values = mask.merge(
            [torch.cat([quantized.values for quantized in partition], 1) for partition in decoded]
        )
        return values + 0.05 * (shift + sign_offset * symbols.sign()), state

    def _get_earlier_planes(self, decoded: list[Quantized]) -> list[Tensor]:
        """Return the matching frequencies of earlier planes, if the next group is chroma."""
        first = len(self.sizes) - 2
        if len(decoded) < first:
            return []
        values = [group.values for group in decoded]
        return [torch.cat(values[:first], 1)[:, -self.plane :], *values[first:]]
