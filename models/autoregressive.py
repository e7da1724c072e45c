"""The base of models that predict each symbol from those before it: p(x) = Π p(xₜ | x₁ … xₜ₋₁)."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bitfold.errors import ModelError
from bitfold.models.alignment import get_alignment
from bitfold.models.arguments import validate_domain
from bitfold.models.autoregressive_config import CONTEXT, MAX_LANES
from bitfold.models.base import BITS_PER_NAT, Batch, Loss, Model, get_model_device
from bitfold.models.torch_private import tree_map_only

_REPLAYED_CONTEXT = 128
_SAMPLE_SYMBOLS = 200


class AutoregressiveModel(Model):
    """The base class of models that predict each symbol from the preceding ones.

    Override `forward`, and optionally `step`, which avoids running `forward` again for each symbol.
    Both receive the symbols *before* those that they predict, beginning with `start_symbol`. If the
    model sets `conditional`, both also receive side information, with the batch on its first axis.

    Args:
        alphabet_size: The number of distinct symbols.
        domain: "bytes" for any file, which requires 256 symbols, or "sequence" for integer arrays.

    Raises:
        ConfigError: `domain` is unknown, or `alphabet_size` is invalid for it.
    """

    conditional = False
    start_symbol = 0
    max_lanes = MAX_LANES  # The maximum number of sequences in one call of `step`.
    context: int  # The maximum sequence length. Data is split into lanes of at most this.

    def __init__(self, alphabet_size: int = 256, domain: str = "bytes") -> None:
        super().__init__()
        validate_domain(alphabet_size, domain)
        self.alphabet_size, self.domain = alphabet_size, domain
        if not hasattr(self, "context"):
            overrides_step = type(self).step is not AutoregressiveModel.step
            self.context = CONTEXT if overrides_step else _REPLAYED_CONTEXT

    def forward(self, previous: Tensor) -> Tensor:
        """Return next-symbol logits (batch, length, alphabet_size) for `previous`."""
        raise NotImplementedError

    def step(self, previous: Tensor, state: Any, *given: Tensor) -> tuple[Tensor, Any]:
        """Advance each sequence by one symbol.

        Args:
            previous: The latest symbols, (batch,).
            state: The state from the previous call, of any type, or None at the start.
            *given: The side information, if the model is `conditional`.

        Returns:
            The next symbol's logits, (batch, alphabet_size), and the new state.
        """
        history = previous[:, None] if state is None else torch.cat([state, previous[:, None]], 1)
        return self(history, *given)[:, -1], history

    def select(self, state: Any, lanes: Tensor) -> Any:
        """Index `state` by `lanes`, for beam search. Override it if the batch axis is not first."""
        return tree_map_only(Tensor, lambda part: part[lanes], state)

    def example_given(self, count: int) -> Tensor:
        """Return representative side information for `count` sequences, for the probe."""
        return torch.zeros(count, dtype=torch.int64)

    def compute_logits(self, symbols: Tensor, side_information: Tensor | None = None) -> Tensor:
        """Return the teacher-forced logits (batch, length, alphabet_size) of `symbols`."""
        previous = functional.pad(symbols[:, :-1], (1, 0), value=self.start_symbol)
        return self._validate_logits(
            "forward", self(previous, *self._get_side_arguments(side_information)), symbols
        )

    def run_step(
        self, previous: Tensor, state: Any, side_information: Tensor | None
    ) -> tuple[Tensor, Any]:
        """Call `step` with `previous`, `state` and, if `conditional`, `side_information`.

        Raises:
            ModelError: The result has the wrong type or shape, or side information is missing.
        """
        result = self.step(previous, state, *self._get_side_arguments(side_information))
        if not (isinstance(result, tuple) and len(result) == 2):
            raise ModelError(
                f"{type(self).__name__}.step should return (logits, state), "
                f"not a {type(result).__name__}"
            )
        return self._validate_logits("step", result[0], previous), result[1]

    def compute_symbol_bits(
        self, symbols: Tensor, side_information: Tensor | None = None
    ) -> Tensor:
        """Return the information content in bits of each of `symbols` (batch, length)."""
        logits = self.compute_logits(symbols, side_information).flatten(0, 1).float()
        nats = functional.cross_entropy(logits, symbols.flatten(), reduction="none")
        return nats.view(symbols.shape) * BITS_PER_NAT

    def loss(self, batch: Batch) -> Loss:
        alignment = get_alignment(batch.symbols.shape[1:], self.context)
        chunks = batch.symbols.flatten(1).split(self.context - self.context % alignment, dim=1)
        bits = torch.stack([self.compute_symbol_bits(chunk, batch.given).sum() for chunk in chunks])
        return Loss(bits.sum(), batch.symbols.numel())

    @torch.no_grad()
    def sample(self, length: int, side_information: Tensor | None = None) -> Tensor:
        """Sample min(`length`, `context`) symbols, given `side_information` for a batch of one."""
        sampled, state = [torch.full((1,), self.start_symbol, device=get_model_device(self))], None
        for _ in range(min(length, self.context)):
            logits, state = self.run_step(sampled[-1], state, side_information)
            sampled.append(torch.multinomial(logits.float().softmax(-1), 1)[:, 0])
        return torch.cat(sampled)[1:]

    def previews(self, batch: Batch) -> Mapping[str, bytes | Tensor]:
        sampled = self.sample(_SAMPLE_SYMBOLS, None if batch.given is None else batch.given[:1])
        is_text = self.domain == "bytes"
        return {"sample": bytes(sampled.tolist()) if is_text else str(sampled.tolist()).encode()}

    def hypotheses(self, context: bytes) -> "_Beam":
        """See `bitfold.models.hypotheses.Searchable`."""
        return _Beam(self, torch.tensor([list(context)], dtype=torch.int64))

    def _get_side_arguments(self, side_information: Tensor | None) -> tuple[Tensor, ...]:
        if self.conditional and side_information is None:
            raise ModelError(f"{type(self).__name__} is conditional: set data.given=true")
        return (side_information,) if self.conditional and side_information is not None else ()

    def _validate_logits(self, method: str, logits: Any, symbols: Tensor) -> Tensor:
        expected = (*symbols.shape, self.alphabet_size)
        if not (isinstance(logits, Tensor) and logits.shape == expected):
            actual = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise ModelError(
                f"{type(self).__name__}.{method} should give logits of shape {expected}, "
                f"and gives {actual}"
            )
        return logits


class _Beam:
    """Beam search hypotheses. At the model's context length, they restart from recent symbols."""

    def __init__(self, model: AutoregressiveModel, history: Tensor) -> None:
        self._model, self._history = model, history
        self._state: Any = None
        self._restart()

    def log_probabilities(self) -> np.ndarray:
        return self._logits.log_softmax(-1).numpy()

    @torch.no_grad()
    def extend(self, parents: np.ndarray, symbols: np.ndarray) -> None:
        lanes, latest = torch.from_numpy(parents), torch.from_numpy(symbols)
        self._history = torch.cat([self._history[lanes], latest[:, None]], 1)
        if self._history.shape[1] >= self._model.context:
            self._restart()
        else:
            state = self._model.select(self._state, lanes)
            self._logits, self._state = self._model.run_step(latest, state, None)

    @torch.no_grad()
    def _restart(self) -> None:
        dropped_count = max(
            0, self._history.shape[1] - min(self._model.context // 2, _REPLAYED_CONTEXT)
        )
        self._history, self._state = self._history[:, dropped_count:], None
        for previous in functional.pad(self._history, (1, 0), value=self._model.start_symbol).T:
            self._logits, self._state = self._model.run_step(previous, self._state, None)
