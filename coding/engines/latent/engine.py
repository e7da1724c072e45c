"""Codes stacks of items with any `LatentModel`."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bitfold.coding.coders.bits_back import BitsBack
from bitfold.coding.coders.stack import Stack, count_stack_bits, open_stack, serialize_stack
from bitfold.coding.engine import EncodedBlock, Engine, Options, Probes, RateEstimate, StoredModel
from bitfold.coding.engines.frozen_modules import load_module
from bitfold.coding.engines.latent.chain import Chain
from bitfold.coding.engines.latent.codecs import LatentGrid
from bitfold.coding.engines.latent.schedule import (
    BITS_PER_LATENT,
    COARSE_GRIDS,
    FINE_GRID,
    Group,
    Schedule,
)
from bitfold.coding.engines.long_probe import hash_outputs
from bitfold.coding.exact.model_errors import wrap_model_errors
from bitfold.coding.exact.weights import freeze
from bitfold.errors import DamagedFileError, InputError
from bitfold.models.base import get_model_device
from bitfold.models.elbo import sample_elbo_terms
from bitfold.models.latent import LatentModel

_BATCH_SYMBOLS = 1 << 17  # The default batch on a CPU.
_TRIAL_SYMBOLS = 1 << 15  # The sample on which the two-part coder's grids are chosen.
_ELBO_SYMBOLS = 1 << 21  # A small block's latents are drawn repeatedly, up to this total.
_MIN_ITEM_COUNT, _MAX_ITEM_COUNT, _ITEM_SYMBOL_BUDGET = 4, 64, 1 << 15  # Of the long probe.


class LatentEngine(Engine):
    """Bits-back coding, or for comparison the two-part code, on one stack for each block."""

    coders = ("bits_back", "two_part")

    @classmethod
    def freeze(cls, model: Any) -> dict[str, np.ndarray]:
        return freeze(model)

    @classmethod
    def get_probes(cls) -> Probes:
        return Probes(compute_probe_outputs, _compute_long_probe)

    def __init__(self, file: StoredModel, device: str) -> None:
        self.model: LatentModel = load_module(file, device, self.get_probes())
        self.module, self.device = self.model, device
        self.alphabet_size, self.conditional = self.model.alphabet_size, self.model.conditional
        self._symbols_per_item = math.prod(self.model.item_shape)
        sizes = [math.prod(shape) for shape in self.model.latent_shapes]
        # A layer's latents are pushed back only after the next layer's have been popped.
        self._required_bits_per_item = BITS_PER_LATENT * max(
            map(sum, itertools.pairwise([0, *sizes]))
        )
        self._max_group_size = max(
            1, self.model.symbols_at_once // max(self._symbols_per_item, *sizes)
        )

    def get_layout(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        item_shape = self.model.item_shape
        if shape == item_shape:
            return (1, *item_shape)
        if shape[1:] != item_shape:
            raise InputError(
                f"expected an item of shape {item_shape} or a stack of them, and found "
                f"the shape {shape}"
            )
        return shape

    def encode(self, block: np.ndarray, options: Options) -> EncodedBlock:
        return EncodedBlock(serialize_stack(self._push_block(block, options)[0]))

    def decode(self, payload: bytes, shape: tuple[int, ...], options: Options) -> np.ndarray:
        return self._pop_items(payload, shape, options, shape[0])

    @torch.inference_mode()
    def overwrite_model_state(self, payload: bytes, block: np.ndarray, options: Options) -> None:
        schedule = Schedule(len(block), self._max_group_size)
        groups, coarse_grids = schedule.pop(open_stack(payload), len(self.model.latent_shapes))
        group = replace(groups[-1], two_part=True)  # Which needs no bits on the stack.
        items = (block[group.rows].astype(np.int32) + 1) % self.alphabet_size
        with wrap_model_errors(type(self.model).__name__):
            self._build_group_codec(group, coarse_grids, options).push(open_stack(), items)

    def verify_sample(
        self, payload: bytes, block: np.ndarray, options: Options, symbol_count: int
    ) -> bool:
        # One more item than the largest group gives two groups. A wrong posterior of the top layer
        # only damages the stack, which the next group then shows.
        item_count = max(-(-symbol_count // self._symbols_per_item), self._max_group_size + 1)
        items = self._pop_items(payload, block.shape, options, item_count)
        return np.array_equal(items, block[-len(items) :])

    def estimate_rate(self, model: Any, block: np.ndarray, options: Options) -> RateEstimate:
        """Return the negative ELBO, and the coded size without two-part groups and the schedule."""
        draw_count = min(max(1, _ELBO_SYMBOLS // block.size), 32)
        terms = sample_elbo_terms(model, block, options.given, draw_count)
        item_bits = terms.total.mean(0)
        parts = {"reconstruction": float(terms.reconstruction.mean(0).sum())}
        for layer, bits in enumerate(terms.kl.mean(1).sum(1).tolist(), 1):
            parts[f"kl_{layer}"] = bits
        stack, bits_by_group = self._push_block(block, options)
        net_bits = sum(
            float(item_bits[group.rows].sum()) if group.two_part else bits
            for group, bits in bits_by_group.items()
        )
        if options.coder == "bits_back":
            parts["startup"] = count_stack_bits(stack) - net_bits
        return RateEstimate(float(item_bits.sum()), net_bits, parts)

    @torch.inference_mode()
    def _pop_items(
        self, payload: bytes, shape: tuple[int, ...], options: Options, min_item_count: int
    ) -> np.ndarray:
        """Decode the last groups of a block of `shape`, until they hold `min_item_count` items."""
        stack, block = open_stack(payload), np.empty(shape, np.uint16)
        schedule = Schedule(len(block), self._max_group_size)
        groups, coarse_grids = schedule.pop(stack, len(self.model.latent_shapes))
        with wrap_model_errors(type(self.model).__name__):
            for group in reversed(groups):
                if len(block) - group.stop >= min_item_count:
                    return block[group.stop :]
                items = self._build_group_codec(group, coarse_grids, options).pop(stack)
                block[group.rows] = items.reshape(-1, *shape[1:])
        if not stack.is_empty():
            raise DamagedFileError("the stack is not empty after the last group")
        return block

    @torch.inference_mode()
    def _push_block(self, block: np.ndarray, options: Options) -> tuple[Stack, dict[Group, int]]:
        """Return the stack that holds `block`, and the bits that each group added to it."""
        stack, schedule = open_stack(), Schedule(len(block), self._max_group_size)
        bits_by_group: dict[Group, int] = {}
        start = 0
        with wrap_model_errors(type(self.model).__name__):
            coarse_grids = self._select_coarse_grids(block, options)
            while start < len(block):
                initial_bits = count_stack_bits(stack)
                max_bits_back_count = (
                    initial_bits // self._required_bits_per_item
                    if options.coder == "bits_back"
                    else None
                )
                group = schedule.plan_next_group(start, max_bits_back_count)
                self._build_group_codec(group, coarse_grids, options).push(
                    stack, block[group.rows].astype(np.int32)
                )
                bits_by_group[group], start = count_stack_bits(stack) - initial_bits, group.stop
        schedule.push(stack, list(bits_by_group), coarse_grids)
        return stack, bits_by_group

    def _select_coarse_grids(self, block: np.ndarray, options: Options) -> list[LatentGrid]:
        """Select each layer's grid for the two-part code, by local search on a sample."""
        item_count = 1 if options.coder == "bits_back" else _TRIAL_SYMBOLS // self._symbols_per_item
        rows = np.arange(0, len(block), -(-len(block) // max(1, item_count)))[
            : self._max_group_size
        ]
        side_information = None if options.given is None else options.given[rows]

        @functools.cache
        def measure_bits(choices: tuple[int, ...]) -> int:
            stack, grids = open_stack(b"\1\0\0\0\1"), [COARSE_GRIDS[choice] for choice in choices]
            chain = self._create_chain(
                len(rows), side_information, grids, True, options, is_decodable=False
            )
            chain.build_codec().push(stack, block[rows].astype(np.int32))
            return count_stack_bits(stack)

        best = (COARSE_GRIDS.index(LatentGrid(1)),) * len(self.model.latent_shapes)
        for layer in range(len(best)):
            while measure_bits(
                neighbor := min(_list_neighbor_choices(best, layer), key=measure_bits)
            ) < measure_bits(best):
                best = neighbor
        return [COARSE_GRIDS[choice] for choice in best]

    def _build_group_codec(
        self, group: Group, coarse_grids: Sequence[LatentGrid], options: Options
    ) -> BitsBack:
        side_information = None if options.given is None else options.given[group.rows]
        grids = coarse_grids if group.two_part else [FINE_GRID] * len(coarse_grids)
        return self._create_chain(
            group.stop - group.start, side_information, grids, group.two_part, options
        ).build_codec()

    def _create_chain(
        self,
        item_count: int,
        side_information: np.ndarray | None,
        grids: Sequence[LatentGrid],
        two_part: bool,
        options: Options,
        is_decodable: bool = True,
    ) -> Chain:
        default_batch_size = (
            max(1, _BATCH_SYMBOLS // self._symbols_per_item) if self.device == "cpu" else item_count
        )
        settings = options.threads, options.batch_size or default_batch_size, is_decodable
        return Chain(self.model, item_count, side_information, grids, two_part, *settings)


def _list_neighbor_choices(choices: tuple[int, ...], layer: int) -> Iterator[tuple[int, ...]]:
    """Vary one layer's grid by up to two steps, since a sample's size is not quite smooth."""
    for choice in range(max(0, choices[layer] - 2), min(choices[layer] + 3, len(COARSE_GRIDS))):
        yield (*choices[:layer], choice, *choices[layer + 1 :])


def compute_probe_outputs(model: LatentModel, item_count: int = 3) -> Iterator[Tensor]:
    """Yield every output tensor of every layer of `model`, for `item_count` fixed items."""
    indices = torch.arange(item_count * math.prod(model.item_shape), device=get_model_device(model))
    value = (indices * indices // 7 % model.alphabet_size).view(item_count, *model.item_shape)
    side_information = (
        model.example_given(item_count).to(get_model_device(model)) if model.conditional else None
    )
    for layer, shape in enumerate(model.latent_shapes):
        posterior = model.compute_posterior(value, layer, side_information)
        value = posterior.mean.expand(item_count, *shape)
        for distribution in (posterior, model.likelihood(value, layer, side_information)):
            yield from list_tensors(distribution)
    yield from list_tensors(model.prior(side_information))


def list_tensors(distribution: Any) -> list[Tensor]:
    """Return the tensors that parameterize `distribution`."""
    return [part for part in vars(distribution).values() if isinstance(part, Tensor)]


def _compute_long_probe(model: LatentModel, reference: bytes) -> bytes:
    item_count = _ITEM_SYMBOL_BUDGET // math.prod(model.item_shape)
    item_count = max(_MIN_ITEM_COUNT, min(item_count, _MAX_ITEM_COUNT))
    return hash_outputs(item_count, compute_probe_outputs(model, item_count))
