"""The validated arguments of `rnn` and `transformer`. Kernels import this without torch."""

from dataclasses import dataclass

from bitfold.common.validation import validate_integer
from bitfold.errors import ConfigError
from bitfold.models.arguments import validate_domain, validate_fraction

# Files store their lane layout: raising these limits keeps old files decodable; lowering does not.
CONTEXT = 2048  # The maximum lane length of a model that overrides `step`, in symbols.
MAX_LANES = 256
ROTARY_BASE = 1000

_CACHE_FLOATS, _CACHED_LANES = 1 << 27, 64


@dataclass(frozen=True)
class _NetworkConfig:
    alphabet_size: int
    domain: str
    depth: int
    dropout: float

    def __post_init__(self) -> None:
        validate_domain(self.alphabet_size, self.domain)
        validate_integer("depth", self.depth, 1, 64)
        validate_fraction("dropout", self.dropout)


@dataclass(frozen=True)
class RecurrentConfig(_NetworkConfig):
    """The validated arguments of `RecurrentModel`, which documents them and their errors."""

    cell: str
    embedding: int
    width: int

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.cell not in ("gru", "lstm"):
            raise ConfigError(f"cell must be gru or lstm, not {self.cell!r}")
        validate_integer("embedding", self.embedding, 1, 1 << 14)
        validate_integer("width", self.width, 1, 1 << 14)


@dataclass(frozen=True)
class TransformerConfig(_NetworkConfig):
    """The validated arguments of `TransformerModel`, which documents them and their errors."""

    width: int
    heads: int
    window: int

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_integer("heads", self.heads, 1, 256)
        validate_integer("window", self.window, 1, CONTEXT)
        if validate_integer("width", self.width, 2, 1 << 13) % (2 * self.heads):
            raise ConfigError(
                f"width must be a multiple of twice the {self.heads} heads, not {self.width}"
            )

    @property
    def head_width(self) -> int:
        """The number of features in one attention head."""
        return self.width // self.heads

    @property
    def max_lanes(self) -> int:
        """The lane count that bounds the key-value cache. Kernels pad a head to 16 features."""
        lane_floats = 2 * self.depth * self.window * self.heads * max(16, self.head_width)
        return max(1, min(_CACHED_LANES, _CACHE_FLOATS // lane_floats))
