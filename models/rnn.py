"""The textbook character-level network: an embedding, GRU or LSTM layers, and a linear head.

Files depend on the order of the operations in `step`, which the engine repeats in kernels.
"""

from typing import Any

from torch import Tensor, nn

from bitfold.models.autoregressive import AutoregressiveModel
from bitfold.models.autoregressive_config import RecurrentConfig
from bitfold.models.torch_private import tree_map_only

_LAYERS = {"gru": nn.GRU, "lstm": nn.LSTM}


class RecurrentModel(AutoregressiveModel):
    """Predicts each symbol from the state of a recurrent network.

    Args:
        alphabet_size: The number of distinct symbols.
        domain: "bytes" for any file, which requires 256 symbols, or "sequence" for integer arrays.
        cell: "gru" or "lstm".
        embedding: The number of features in a symbol's embedding.
        width: The number of units in each recurrent layer.
        depth: The number of recurrent layers.
        dropout: The dropout probability in training, in [0, 1).

    Raises:
        ConfigError: An argument is outside its limits.
    """

    def __init__(
        self,
        alphabet_size: int = 256,
        domain: str = "bytes",
        cell: str = "gru",
        embedding: int = 64,
        width: int = 384,
        depth: int = 1,
        dropout: float = 0.0,
    ) -> None:
        super().__init__(alphabet_size, domain)
        RecurrentConfig(alphabet_size, domain, depth, dropout, cell, embedding, width)
        self.embed = nn.Embedding(alphabet_size, embedding)
        self.dropout = nn.Dropout(dropout)
        interlayer_dropout = dropout if depth > 1 else 0
        self.rnn = _LAYERS[cell](
            embedding, width, depth, batch_first=True, dropout=interlayer_dropout
        )
        self.head = nn.Linear(width, alphabet_size)

    def forward(self, previous: Tensor) -> Tensor:
        hidden, _ = self.rnn(self.dropout(self.embed(previous)))
        return self.head(self.dropout(hidden))

    def step(self, previous: Tensor, state: Any, *_given: Tensor) -> tuple[Tensor, Any]:
        hidden, state = self.rnn(self.embed(previous[:, None]), state)
        return self.head(hidden[:, 0]), state

    def select(self, state: Any, lanes: Tensor) -> Any:
        return tree_map_only(Tensor, lambda part: part[:, lanes], state)  # (depth, batch, width)
