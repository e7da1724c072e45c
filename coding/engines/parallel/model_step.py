"""An `AutoregressiveModel`'s step on tensors at fixed addresses, as a CUDA graph needs them."""

import time
from typing import Any

import torch
from torch import Tensor

from bitfold.coding import exact
from bitfold.coding.device.acceleration import BoundStep, UntraceableError, accelerate, copy_tensors
from bitfold.coding.device.modes import DeviceMode
from bitfold.models.autoregressive import AutoregressiveModel
from bitfold.models.base import get_model_device
from bitfold.models.torch_private import tree_flatten, tree_unflatten

_CHECKED_STEP_COUNT, _CHECKED_LANE_COUNT = 6, 4
_MIN_TRACED_STEP_COUNT = _CHECKED_STEP_COUNT + 2  # Preparing must not step past a lane's end.
_CONSTANT_TYPES = (type(None), bool, int, float, str)


class ModelStep:
    """Steps `lane_count` lanes: `run` reads `previous` (lanes,), and writes `logits`.

    A step can be traced if its state is tensors of fixed shapes, and constants, in tuples, lists
    and dicts. A model whose own state is not can offer `create_static_state(lane_count,
    step_count)`: tensors that start as zeros, and that its `step` accepts in the place of None.
    """

    def __init__(self, model: AutoregressiveModel, lane_count: int, step_count: int) -> None:
        device = get_model_device(model)
        self._model, self._step_count = model, step_count
        self.previous = torch.zeros(lane_count, dtype=torch.int64, device=device)
        self.logits = torch.zeros(lane_count, model.alphabet_size, device=device)
        self.given = model.example_given(lane_count).to(device) if model.conditional else None
        self.mode = DeviceMode.EAGER
        self._create_state: Any = getattr(model, "create_static_state", None)
        self._has_zero_state = self._create_state is not None
        self._state: Any = None  # Of the eager step.
        self._static_state: list[Tensor] = []
        self._bound_step: BoundStep | None = None

    def run(self, step_index: int) -> None:
        """Run step `step_index` of every lane. Step 0 starts new lanes."""
        if step_index == 0:
            self.previous.fill_(self._model.start_symbol)
            self._state = None
        if self._bound_step is None:
            self._state = self._advance(self.previous, self._state, self.logits)
        elif step_index == 0 and not self._has_zero_state:
            state = self._advance(self.previous, None, self.logits)
            copy_tensors(self._static_state, _split_state(state)[0])
        else:
            if step_index == 0:
                for tensor in self._static_state:
                    tensor.zero_()
            self._bound_step()

    def measure_dispatch_seconds(self) -> float:
        """Return the time that Python takes for one eager step, which tracing takes many times."""
        previous, logits = self.previous[:1].clone(), self.logits[:1].clone()
        self._advance(previous, None, logits)
        start_time = time.perf_counter()
        self._advance(previous, None, logits)
        return time.perf_counter() - start_time

    def set_mode(self, mode: DeviceMode) -> None:
        """Run in the highest mode up to `mode` that gives the eager step's logits."""
        self._state, self._static_state, self._bound_step = None, [], None
        self.mode = DeviceMode.EAGER
        if mode == DeviceMode.EAGER or self._step_count < _MIN_TRACED_STEP_COUNT:
            return
        symbols, lanes, expected = self._compute_reference()
        if self._has_zero_state:
            with exact.exact_mode():
                state = self._create_state(len(self.previous), self._step_count)
            if state is None:
                return
        else:
            state = self._advance(self.previous, None, self.logits)
        tensors, layout = _split_state(state)
        # The first state's tensors may be views of each other, or of the model's weights.
        self._static_state = tensors if self._has_zero_state else [x.clone() for x in tensors]
        del state, tensors

        def run_static_step(previous: Tensor, tensors: list[Tensor], logits: Tensor) -> None:
            new_state = self._advance(previous, _join_state(tensors, layout), logits)
            new_tensors, new_layout = _split_state(new_state)
            if new_layout != layout or not _is_constant(layout):
                raise UntraceableError("the state holds more than tensors of fixed shapes")
            # A new tensor may be a view of an old one that is overwritten before it.
            pairs = zip(new_tensors, tensors, strict=True)
            copy_tensors(tensors, [new if new is old else new.clone() for new, old in pairs])

        def is_correct(bound_step: BoundStep) -> bool:
            self._bound_step = bound_step
            for step_index, expected_logits in enumerate(expected):
                self.run(step_index)
                if not torch.equal(self.logits[lanes], expected_logits):
                    return False
                self.previous.copy_(symbols[step_index])
            return True

        arguments = self.previous, self._static_state, self.logits
        self._bound_step, self.mode = accelerate(run_static_step, arguments, mode, is_correct)
        if self.mode == DeviceMode.EAGER:
            self._static_state, self._bound_step = [], None

    def _compute_reference(self) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Return symbols (steps, lanes), a few lanes' indices, and those lanes' eager logits."""
        device, lane_count = self.previous.device, len(self.previous)
        shape = _CHECKED_STEP_COUNT, lane_count
        generator = torch.Generator().manual_seed(0)
        symbols = torch.randint(self._model.alphabet_size, shape, generator=generator).to(device)
        lanes = torch.linspace(0, lane_count - 1, min(lane_count, _CHECKED_LANE_COUNT)).long()
        lanes = lanes.to(device)
        previous, state, expected = torch.full_like(lanes, self._model.start_symbol), None, []
        for row in symbols:
            expected.append(self.logits[lanes])
            state, previous = self._advance(previous, state, expected[-1]), row[lanes]
        return symbols, lanes, expected

    def _advance(self, previous: Tensor, state: Any, logits: Tensor) -> Any:
        """Every lane has the same side information, so any rows of it will do."""
        given = None if self.given is None else self.given[: len(previous)].clone()
        previous = previous.clone()
        with exact.exact_mode():
            new_logits, state = self._model.run_step(previous, state, given)
        logits.copy_(new_logits)
        return state


def _split_state(state: Any) -> tuple[list[Tensor], Any]:
    """Return the tensors of `state`, and a comparable description of all the rest."""
    leaves, structure = tree_flatten(state)
    entries = [(x.shape, x.dtype) if isinstance(x, Tensor) else x for x in leaves]
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)], (entries, structure)


def _join_state(tensors: list[Tensor], layout: Any) -> Any:
    (entries, structure), remaining = layout, iter(tensors)
    return tree_unflatten([next(remaining) if type(x) is tuple else x for x in entries], structure)


def _is_constant(layout: Any) -> bool:
    return all(isinstance(entry, (tuple, *_CONSTANT_TYPES)) for entry in layout[0])
