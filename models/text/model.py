"""The text model: an LSTM over hashed n-grams, which also gates match models and count tables.

A byte is two nibbles. For each, the network, the match models and the count tables are experts
that provide logits for all 16 values and optionally one predicted value, and

    logits = Σ (gate + weight[set]) · expert_logits + bias[set] · onehot(predicted_value).

The tables are filled from earlier bytes, so the data supplies their outputs as `Batch.features`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from bitfold.models.base import BITS_PER_NAT, Batch, Loss, Model
from bitfold.models.text.config import (
    EVIDENCE_UNIT,
    GATES,
    LOW_LOGITS,
    NIBBLE,
    OUTPUTS,
    SETS,
    TextConfig,
)

type LSTMState = tuple[Tensor, Tensor]  # The LSTM's output and cell.
_SAMPLE_BYTES = 300


class TextModel(Model):
    """Predicts bytes. Contexts are named as in `text.config.CONTEXTS`.

    Args:
        embedding: The width of the LSTM's input, a multiple of 32.
        hidden: The width of the LSTM, a multiple of 16.
        hashed_rows: The number of rows in the embedding that all `ngrams` share.
        ngrams: The contexts that are hashed into that embedding.
        counts: The contexts under which nibbles are counted during coding, shortest first.
        matches: The contexts whose last occurrence in the block predicts the next byte.
        local_matches: The contexts whose last occurrence in the lane predicts the next byte.
        adaptation: The learning rate of the mixing weights during coding, in [0, 1).
        dropout: The fraction of hashed rows that training drops, in [0, 1).

    Raises:
        ConfigError: An argument is outside its limits, or names an unknown context.
    """

    def __init__(
        self,
        embedding: int = 64,
        hidden: int = 64,
        hashed_rows: int = 163840,
        ngrams: Sequence[str] = ("order2", "order3", "order4", "order6", "word", "words2"),
        counts: Sequence[str] = ("order1", "above", "order2", "order3", "word", "order5"),
        matches: Sequence[str] = ("order16", "order8"),
        local_matches: Sequence[str] = ("shape", "order2"),
        adaptation: float = 0.004,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        contexts = (ngrams, counts, matches, local_matches)
        config = TextConfig(embedding, hidden, hashed_rows, *contexts, adaptation, dropout)
        self.config = config
        # Sampling needs the coder's tables, so the training data, which has them, sets this.
        self.sampler: Callable[[TextModel, int], bytes] | None = None
        self.cues = nn.Parameter(torch.randn(config.context_row_count, embedding) * 0.05)
        self.ngrams = nn.Parameter(torch.zeros(hashed_rows, embedding))
        self.lstm = nn.LSTM(embedding, hidden)
        self.head = nn.Linear(embedding + hidden, OUTPUTS)
        # Indexed by nibble, expert and set: the logits' weight, and the predicted value's bias.
        self.mixer = nn.Parameter(torch.zeros(2, config.expert_count, SETS, 2))
        with torch.no_grad():
            self.head.weight[GATES:LOW_LOGITS] = self.head.bias[GATES:LOW_LOGITS] = 0
            self.mixer[:, 0, :, 0] = 1
            self.mixer[:, 1:, :, 0] = 0.25

    def forward(
        self, context_features: Tensor, ngrams: Tensor, lstm_state: LSTMState | None = None
    ) -> tuple[Tensor, LSTMState]:
        """Run the network over T bytes of B sequences.

        Args:
            context_features: Row indices into the unhashed embedding, (T, B, features).
            ngrams: Row indices into the hashed embedding, (T, B, contexts).
            lstm_state: The state from the previous call, or None at the start.

        Returns:
            The outputs (T, B, OUTPUTS), and the new LSTM state.
        """
        shape, rows = (*context_features.shape[:2], -1), ngrams.flatten(0, 1).long()
        dropout_mask = None
        if self.training and self.config.dropout:
            dropout_mask = functional.dropout(self.ngrams.new_ones(rows.shape), self.config.dropout)
        summed = functional.embedding_bag(
            rows, self.ngrams, mode="sum", sparse=True, per_sample_weights=dropout_mask
        ) + functional.embedding_bag(context_features.flatten(0, 1).int(), self.cues, mode="sum")
        inputs = summed.tanh().view(shape)
        hidden, lstm_state = self.lstm(inputs, lstm_state)
        assert lstm_state is not None
        return self.head(torch.cat([inputs.to(hidden.dtype), hidden], dim=-1)), lstm_state

    def compute_logits(self, features: Mapping[str, Tensor], high: Tensor) -> Tensor:
        """Return the logits (T, B, 2, 16) of both nibbles of each byte.

        Args:
            features: `Batch.features`, each transposed to (T, B, ...).
            high: The actual high nibbles (T, B), on which the low nibbles are conditioned.
        """
        outputs = self(features["cues"], features["ngrams"])[0].unflatten(-1, (-1, NIBBLE))
        row_indices = torch.tensor([0, 0, 1, 2], device=high.device).repeat(*high.shape, 1)
        row_indices[..., 1] = LOW_LOGITS // NIBBLE + high
        selected_rows = outputs.gather(2, row_indices[..., None].expand(-1, -1, -1, NIBBLE)).float()
        network_logits, gates = (
            selected_rows[:, :, :2],
            selected_rows[:, :, 2:, : self.config.expert_count],
        )

        set_offsets = torch.arange(0, self.mixer.numel() // 2, SETS, device=high.device)
        sets = features["sets"] + set_offsets.view(2, -1)  # (T, B, 2, experts)
        weights, prediction_biases = (
            table.flatten().gather(0, sets.flatten()).view(sets.shape)
            for table in self.mixer.unbind(-1)
        )
        weights = (weights + gates)[..., None]
        expert_logits = features["evidence"][..., 1:, :].float()
        mixed = weights[..., 0, :] * network_logits + (
            weights[..., 1:, :] * EVIDENCE_UNIT * expert_logits
        ).sum(-2)
        # An expert with no prediction uses the index 16, which is then discarded.
        biased_logits = functional.pad(mixed, (0, 1)).scatter_add(
            -1, features["guesses"].long(), prediction_biases
        )
        return biased_logits[..., :NIBBLE]

    def loss(self, batch: Batch) -> Loss:
        assert batch.features is not None
        symbols = batch.symbols.T
        features = {name: value.transpose(0, 1) for name, value in batch.features.items()}
        nibbles = torch.stack([symbols >> 4, symbols & 15], dim=-1)
        logits = self.compute_logits(features, nibbles[..., 0])
        nats = -logits.log_softmax(-1).gather(-1, nibbles[..., None]).sum()
        return Loss(nats * BITS_PER_NAT, symbols.numel())

    def previews(self, batch: Batch) -> Mapping[str, bytes | Tensor]:
        return {"sample": self.sampler(self, _SAMPLE_BYTES)} if self.sampler else {}

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [
            {"params": [*self.lstm.parameters(), *self.head.parameters(), self.cues, self.mixer]},
            # Rows overfit within one epoch, so higher dropout also lowers their learning rate.
            {"params": [self.ngrams], "lr_scale": 30.0 * (1 - self.config.dropout) ** 2},
        ]
