"""The text model's validated arguments and derived sizes. Coding imports this without torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from bitfold.common.validation import validate_integer
from bitfold.errors import ConfigError

# The context types, and the log₂ of each one's maximum slot count. Stored models name these, and
# kernels index them by position, so only append.
CONTEXTS = {
    "order0": 8,  # orderN: the last N bytes.
    "order1": 14,
    "order2": 16,
    "order3": 17,
    "order4": 18,
    "order5": 20,
    "order6": 20,
    "order8": 20,
    "order12": 20,
    "order16": 20,
    "order24": 20,
    "word": 17,  # The letters of this word so far, in either case; between words, the separators.
    "words2": 20,  # That, and the word before.
    "words3": 20,
    "skip_word": 20,  # This word, and the last word but one.
    "shape": 20,  # The last 16 bytes, where a number of any length counts as one.
    "above": 17,  # The column, the byte above, and the last byte.
    "skip_byte": 17,  # The three bytes before the last.
}

NIBBLE = 16
MAX_EXPERTS = 16  # The network, the counts and the matches: one vector holds all their gates.
MAX_NGRAMS = 12
MAX_MATCHES = 6
SETS = 128  # Mixing weights of one expert, selected by its confidence and its neighbor's.
EVIDENCE_UNIT = 1 / 32  # The unit of the uint8 logits of count tables and match models.
COUNT_STATES, MATCH_STATES = 32, 64
COLUMNS, MARGINS = 128, 32  # Distinct columns, and distances from the previous line's end.

# The network's outputs: high-nibble logits, each nibble's gates, 16 rows of low-nibble logits.
GATES, LOW_LOGITS, OUTPUTS = NIBBLE, 3 * NIBBLE, 19 * NIBBLE

# The arguments of a model that uses no context outside the lane, as records require.
RECORD_ARGUMENTS: dict[str, Any] = {"counts": (), "matches": (), "adaptation": 0.0}


@dataclass(frozen=True)
class TextConfig:
    """The validated arguments of `TextModel`, which documents them and their errors."""

    embedding: int
    hidden: int
    hashed_rows: int
    ngrams: Sequence[str]
    counts: Sequence[str]
    matches: Sequence[str]
    local_matches: Sequence[str]
    adaptation: float
    dropout: float

    def __post_init__(self) -> None:
        validate_integer("model.embedding", self.embedding, 32, 512, multiple_of=32)
        validate_integer("model.hidden", self.hidden, 16, 2048, multiple_of=16)
        validate_integer("model.hashed_rows", self.hashed_rows, 1, 1 << 24)
        for name in ("adaptation", "dropout"):
            value = getattr(self, name)
            if type(value) not in (int, float) or not 0 <= value < 1:
                raise ConfigError(f"model.{name} must be at least 0 and below 1, not {value!r}")
        for name in ("ngrams", "counts", "matches", "local_matches"):
            value = getattr(self, name)
            is_sequence = isinstance(value, list | tuple)
            if not (
                is_sequence and all(isinstance(item, str) and item in CONTEXTS for item in value)
            ):
                raise ConfigError(
                    f"model.{name} must list some of {', '.join(CONTEXTS)}, not {value!r}"
                )
        if not 1 <= len(self.ngrams) <= MAX_NGRAMS:
            raise ConfigError(
                f"model.ngrams must list 1 to {MAX_NGRAMS} contexts, not {len(self.ngrams)}"
            )
        if self.match_count > MAX_MATCHES or self.expert_count > MAX_EXPERTS:
            raise ConfigError(
                f"model.matches and model.local_matches must list at most {MAX_MATCHES} matches, "
                f"and {MAX_EXPERTS - 1} contexts together with model.counts, "
                f"not {self.match_count} and {self.expert_count - 1}"
            )

    @property
    def match_count(self) -> int:
        """The number of match models, both block-wide and local."""
        return len(self.matches) + len(self.local_matches)

    @property
    def expert_count(self) -> int:
        """The number of mixed predictions: the network, the match models and the count tables."""
        return 1 + self.match_count + len(self.counts)

    @property
    def context_feature_count(self) -> int:
        """The number of rows of the unhashed embedding that are summed for each byte."""
        return 3 + 2 * self.match_count + len(self.counts)

    @property
    def context_row_count(self) -> int:
        """The number of rows in the unhashed embedding."""
        tables = self.match_count * (256 + MATCH_STATES) + len(self.counts) * COUNT_STATES
        return 256 + COLUMNS + MARGINS + tables
