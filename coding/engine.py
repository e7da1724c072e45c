"""The interface between a model family and the file format: it codes one block at a time."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

import numpy as np

if TYPE_CHECKING:
    from bitfold.coding.container import Header
    from bitfold.coding.exact.matrices import ArraySpecs

BLOCK_SYMBOLS = 1 << 23

# An engine whose blocks are slow calls this with the completed fraction of the current block.
PROGRESS_CALLBACK: ContextVar[Callable[[float], None]] = ContextVar(
    "progress", default=lambda fraction: None
)


@dataclass(frozen=True)
class Options:
    """How a block is coded. `threads` and `batch_size` never change the bytes."""

    coder: str
    max_error: int = 0
    quality: float | None = None  # Only the encoder reads `quality` and `psnr`.
    psnr: float | None = None
    given: np.ndarray | None = None  # For a stack of items, one row for each item of the block.
    threads: int = 1
    batch_size: int | None = None
    payload_version: int = 1  # The payload's layout, as the member's header records it.
    is_default_coder: bool = False  # True: the caller named none, so the input's size may decide.
    # For decoding only: the fields `model_name` and `probe` of the member's header.
    writer_model_name: str = ""
    writer_probe: bytes = b""
    alignment: int = 1  # In rows. It divides the length of every block, and of every lane.


@dataclass(frozen=True)
class EncodedBlock:
    """A coded block."""

    payload: bytes
    restored: np.ndarray | None = None  # The decoder's result, if `max_error` is set.


@dataclass(frozen=True)
class RateEstimate:
    """The size of a block under an ideal coder, in bits."""

    model_bits: float  # Under the float weights, with the coder's lanes and adaptation.
    rounded_bits: float  # Under the frozen weights and the integer frequencies that were coded.
    parts: Mapping[str, float] = field(default_factory=dict)  # Further sums of bits, by name.
    symbol_bits: np.ndarray | None = None  # The cost of each symbol, shaped like the block.


@dataclass(frozen=True)
class Probes:
    """The functions that detect a change to the code of a user-defined model.

    Attributes:
        short: Returns a model's outputs on fixed inputs. Their hash is part of its identity.
        long: Returns a model's long probe. Its second argument is the stored probe that the result
            will be compared with, or b"".
    """

    short: Callable[[Any], Iterable[Any]]
    long: Callable[[Any, bytes], bytes]


class StoredModel(Protocol):
    """The part of a model file that engines use. `store.model_file.ModelFile` documents it."""

    @property
    def family(self) -> str: ...
    @property
    def revision(self) -> int: ...
    @property
    def arguments(self) -> dict[str, Any]: ...
    @property
    def frozen(self) -> dict[str, np.ndarray]: ...
    @property
    def model_class(self) -> str | None: ...
    @property
    def public_name(self) -> str: ...
    @property
    def long_probe(self) -> bytes: ...
    @property
    def identity(self) -> bytes: ...
    def replace_fields(self, **fields: Any) -> Self: ...
    def validate_tensor_specs(self, types: ArraySpecs) -> None: ...
    def wrap_argument_errors(self) -> AbstractContextManager[None]: ...
    def build_model(self) -> Any: ...
    def build_meta_model(self) -> Any: ...


class Engine(ABC):
    """Codes blocks with one frozen model, giving the same bytes on every machine.

    A block is a non-empty C-ordered array of shape (rows, *row_shape), of uint8, or of uint16 for
    an alphabet over 256, with values in the alphabet. An engine never writes to a block, and keeps
    no state between calls, so threads can share it.
    """

    # Incremented when `freeze` or the arithmetic changes. A model keeps its stored revision.
    revision: ClassVar[int] = 1
    # Incremented when the payload's layout changes. Files record it, and identities stay the same.
    max_payload_version: ClassVar[int] = 1
    lossy: ClassVar[bool] = False  # True: needs `quality` or `psnr`, and checks its own symbols.

    domain: str  # Set only if the model has this argument. It selects the input adapter.
    alphabet_size: int = 256
    coders: tuple[str, ...] = ("range",)  # The first is the default.
    conditional: bool = False  # True: needs `given`.
    module: Any = None  # The `nn.Module` that codes. An engine of user-defined models must set it.

    @classmethod
    @abstractmethod
    def freeze(cls, model: Any) -> dict[str, np.ndarray]:
        """Return the arrays that coding needs of the trained `model`, computed exactly."""

    @abstractmethod
    def __init__(self, model_file: StoredModel, device: str) -> None:
        """Validate the untrusted `model_file` and load it on `device`, or raise `ModelError`."""

    @abstractmethod
    def encode(self, block: np.ndarray, options: Options) -> EncodedBlock:
        """Encode `block`, of shape (rows, *row_shape), under `options`."""

    @abstractmethod
    def decode(self, payload: bytes, shape: tuple[int, ...], options: Options) -> np.ndarray:
        """Decode the block of `shape` from `payload`, under the `options` of its header.

        A malformed payload gives arbitrary symbols, or raises `DamagedFileError`.
        """

    @abstractmethod
    def estimate_rate(self, model: Any, block: np.ndarray, options: Options) -> RateEstimate:
        """Estimate the size of `block` under `options` and `model`, this engine's float model."""

    @classmethod
    def get_probes(cls) -> Probes:
        """Return the probes of a user-defined model. An engine of such models must override it."""
        raise NotImplementedError

    @classmethod
    def count_parameters(cls, model_file: StoredModel) -> int | None:
        """Return the parameter count of `model_file`, or None if it is that of the float model."""
        return None

    def accepts_identity(self, header: Header) -> bool:
        """Return whether `header` names this model by an identity other than its file's.

        A pretrained model's identity depends on the version of the library that ran its probe.
        """
        return False

    def get_layout(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the (rows, *row_shape) of an input of `shape`, or raise `InputError`."""
        return (math.prod(shape),)

    def select_payload_version(self, shape: tuple[int, ...] | None, options: Options) -> int:
        """Return the payload version that an encoder uses, at most `max_payload_version`.

        `shape` is that of the input array, or None for a stream of bytes.
        """
        return 1

    def get_coder_block_rows(self, row_shape: tuple[int, ...], coder: str) -> int:
        """Return the rows of a full block under `coder`. By default, all coders have the same."""
        return self.get_max_block_rows(row_shape)

    def select_alignment(self, shape: tuple[int, ...], coder: str = "") -> int:
        """Return the `Options.alignment` for an input array of `shape`, at most a full block."""
        return 1

    def overwrite_model_state(  # noqa: B027
        self, payload: bytes, block: np.ndarray, options: Options
    ) -> None:
        """Repeat the last model calls of `encode` on other data, before `verify_sample`.

        This replaces whatever those calls stored. An engine whose decoder makes the same calls as
        its encoder need not do so. The arguments are those of `verify_sample`.
        """

    def verify_sample(
        self, payload: bytes, block: np.ndarray, options: Options, symbol_count: int
    ) -> bool:
        """Decode the part of a payload that a decoder reads first, and compare it with the input.

        Args:
            payload: The result of `encode(block, options)`, from any engine of the same model.
            block: The expected symbols, of shape (rows, *row_shape).
            options: The options of the block.
            symbol_count: The minimum number of symbols to decode, if the block has as many.

        Returns:
            Whether the decoded symbols equal those of `block`.

        Raises:
            DamagedFileError: The payload does not decode.
        """
        return np.array_equal(self.decode(payload, block.shape, options), block)

    def get_max_block_rows(self, row_shape: tuple[int, ...]) -> int:
        """Return the number of rows of `row_shape` in a full block.

        The decoder rejects longer blocks, which bounds its time and memory.
        """
        return max(1, BLOCK_SYMBOLS // math.prod(row_shape))
