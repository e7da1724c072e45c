"""The records model: a text model whose only context is the current record."""

from collections.abc import Sequence

from bitfold.models.text.config import RECORD_ARGUMENTS
from bitfold.models.text.model import TextModel


class RecordsModel(TextModel):
    """Predicts one record and its terminating line feed, independently of other records.

    The arguments and errors are those of `TextModel`.
    """

    def __init__(
        self,
        embedding: int = 64,
        hidden: int = 192,
        hashed_rows: int = 65536,
        ngrams: Sequence[str] = ("order2", "order3", "order4", "order6", "order12", "shape"),
        local_matches: Sequence[str] = ("order6", "order2"),
        dropout: float = 0.0,
    ) -> None:
        super().__init__(
            embedding,
            hidden,
            hashed_rows,
            ngrams,
            local_matches=local_matches,
            dropout=dropout,
            **RECORD_ARGUMENTS,
        )
