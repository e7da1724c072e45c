"""`TransformerModel.step` as CPU kernels, bit-identical to the general path."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from bitfold.coding.engine import StoredModel
from bitfold.coding.engines.autoregressive.fused import FusedNetwork, Shard, WeightReader
from bitfold.coding.kernels.attention import attend_heads
from bitfold.coding.kernels.elementary import ONE, ZERO, cos, exp, log, sin
from bitfold.coding.kernels.gemm_int16 import Product, compute_product
from bitfold.coding.kernels.jit import (
    allocate_aligned_zeros,
    f32,
    get_entry_point,
    jit_helper,
    jit_inline,
    kernel,
)
from bitfold.coding.kernels.primitives import Real
from bitfold.coding.kernels.rounding import Patches
from bitfold.coding.kernels.row_reductions import normalize_row
from bitfold.coding.kernels.simd import VECTOR_WIDTH, load, splat, store
from bitfold.models.autoregressive_config import ROTARY_BASE, TransformerConfig

_EPSILON = f32(1e-5)  # `nn.LayerNorm`'s.


class _Workspace(NamedTuple):
    """The buffers of a shard. H is lanes × heads, and D is a head's padded width."""

    residual: np.ndarray  # (lanes, width): the residual stream.
    normed: np.ndarray  # (lanes, width)
    rotary_table: np.ndarray  # (2, head width / 2): the cosines and sines of this position.
    queries: np.ndarray  # (H, 1, D)
    scores: np.ndarray  # (H, 1, padded window)
    attention_output: np.ndarray  # (H, 1, D)


class _Block(NamedTuple):
    """One `Block` of a shard."""

    attention_norm: np.ndarray  # (2, width): the weight and the bias.
    qkv_projection: Product
    output_projection: Product
    feed_forward_norm: np.ndarray
    up_projection: Product
    down_projection: Product
    cache: np.ndarray  # Flat (H, 2, window, D): a ring of keys, and one of values.


class TransformerNetwork(FusedNetwork):
    """The fused `Network` of the family `transformer`."""

    def __init__(self, model_file: StoredModel) -> None:
        with model_file.wrap_argument_errors():
            self._config = config = TransformerConfig(**model_file.arguments)
        weights, width = WeightReader(model_file), config.width

        def read_norm(name: str) -> np.ndarray:
            return np.stack(
                [weights.read_vector(f"{name}.{part}", width) for part in ("weight", "bias")]
            )

        self._embed = weights.read_matrix("embed.weight", config.alphabet_size, width)
        self._blocks = [
            (
                read_norm(f"blocks.{index}.project.0"),
                weights.read_linear(f"blocks.{index}.project.1.{{}}", width, 3 * width),
                weights.read_linear(f"blocks.{index}.merge.0.{{}}", width, width),
                read_norm(f"blocks.{index}.feed_forward.0"),
                weights.read_linear(f"blocks.{index}.feed_forward.1.{{}}", width, 4 * width),
                weights.read_linear(f"blocks.{index}.feed_forward.3.{{}}", 4 * width, width),
            )
            for index in range(config.depth)
        ]
        self._head_norm, self.max_lanes = read_norm("head.0"), config.max_lanes
        super().__init__(
            model_file, weights, weights.read_linear("head.1.{}", width, config.alphabet_size)
        )
        self._multiplication_count *= 2  # Attention takes about as long again.

    def create_shard(self, lane_count: int, logits: np.ndarray) -> Shard:
        config = self._config
        head_count, padded_width = lane_count * config.heads, _pad_to_vector(config.head_width)
        row_shape, head_shape = (lane_count, config.width), (head_count, 1, padded_width)
        shapes = (
            row_shape,
            row_shape,
            (2, config.head_width // 2),
            head_shape,
            (head_count, 1, _pad_to_vector(config.window)),
            head_shape,
        )
        workspace = _Workspace(*(allocate_aligned_zeros(shape, f32) for shape in shapes))
        normed, attention_output = (
            Patches.from_rows(workspace.normed),
            Patches.from_rows(workspace.attention_output.reshape(lane_count, -1)),
        )
        attention_output = attention_output._replace(
            offsets=np.arange(config.heads) * padded_width, run_length=config.head_width
        )
        blocks: list[_Block] = []
        for (
            attention_norm,
            qkv_layer,
            output_layer,
            feed_forward_norm,
            up_layer,
            down_layer,
        ) in self._blocks:
            up_product = up_layer.bind_inputs(normed)
            hidden = Patches.from_rows(up_product.out[:lane_count], 4 * config.width)
            cache = allocate_aligned_zeros(head_count * 2 * config.window * padded_width, f32)
            attention = (
                attention_norm,
                qkv_layer.bind_inputs(normed),
                output_layer.bind_inputs(attention_output),
            )
            blocks.append(
                _Block(
                    *attention, feed_forward_norm, up_product, down_layer.bind_inputs(hidden), cache
                )
            )
        head, positions = self._head.bind_inputs(normed, logits), itertools.count()
        run_block = get_entry_point(_run_block, workspace, blocks[0], 0)

        def run_step(previous: np.ndarray) -> None:
            workspace.residual[:], position = self._embed[previous], next(positions)
            _fill_rotary_table(position, workspace.rotary_table)
            for block in blocks:
                run_block(workspace, block, position)
            _apply_layer_norm(workspace.residual, self._head_norm, workspace.normed)
            compute_product(head)

        return run_step


def _pad_to_vector(size: int) -> int:
    return size + -size % VECTOR_WIDTH


@kernel
def _fill_rotary_table(position: int, rotary_table: np.ndarray) -> None:
    pair_count = rotary_table.shape[1]
    for pair in range(pair_count):
        angle = f32(position) * exp(-(f32(pair) / f32(pair_count)) * log(f32(ROTARY_BASE)))
        rotary_table[0, pair], rotary_table[1, pair] = cos(angle), sin(angle)


@kernel
def _run_block(workspace: _Workspace, block: _Block, position: int) -> None:
    _apply_layer_norm(workspace.residual, block.attention_norm, workspace.normed)
    compute_product(block.qkv_projection)
    _apply_attention(workspace, block.qkv_projection.out, block.cache, position)
    compute_product(block.output_projection)
    _add_residual(workspace.residual, block.output_projection.out)
    _apply_layer_norm(workspace.residual, block.feed_forward_norm, workspace.normed)
    compute_product(block.up_projection)
    hidden = block.down_projection.source
    for index in range(len(hidden)):
        hidden[index] = ZERO if hidden[index] < ZERO else hidden[index]
    compute_product(block.down_projection)
    _add_residual(workspace.residual, block.down_projection.out)


@kernel
def _apply_layer_norm(rows: np.ndarray, affine: np.ndarray, normed: np.ndarray) -> None:
    for lane in range(len(rows)):
        out = normed[lane]
        normalize_row(rows[lane], _EPSILON, True, out)
        for column in range(len(out)):
            out[column] = out[column] * affine[0, column] + affine[1, column]


@jit_helper
def _add_residual(residual: np.ndarray, update: np.ndarray) -> None:
    for lane in range(len(residual)):
        for column in range(residual.shape[1]):
            residual[lane, column] += update[lane, column]


@jit_helper
def _apply_attention(
    workspace: _Workspace, projected: np.ndarray, cache: np.ndarray, position: int
) -> None:
    """Rotate each head's query and key, append to its ring buffers, and compute attention."""
    (lane_count, width), head_width = workspace.residual.shape, 2 * workspace.rotary_table.shape[1]
    padded_width = workspace.queries.shape[2]
    window = len(cache) // (2 * workspace.queries.size)
    keys, values, pitch = cache, cache[window * padded_width :], 2 * window * padded_width
    scale, key_count = f32(1 / math.sqrt(head_width)), min(position + 1, window)
    head, ring_offset = 0, position % window * padded_width
    for lane in range(lane_count):
        for first_column in range(0, width, head_width):
            parts, slot = projected[lane, first_column:], head * pitch + ring_offset
            _apply_rotary(parts, workspace.rotary_table, scale, workspace.queries[head, 0])
            _apply_rotary(parts[width:], workspace.rotary_table, ONE, keys[slot:])
            _copy_features(parts[2 * width :], head_width, values[slot:])
            for key_index in range(0, key_count, VECTOR_WIDTH):
                store(workspace.scores[head], key_index, splat(0))
            attend_heads(
                workspace.queries,
                keys,
                pitch,
                values,
                pitch,
                workspace.scores,
                workspace.attention_output,
                key_count,
                head,
                head + 1,
            )
            head += 1


# LLVM does not vectorize loops as short as these two, so they process full vectors explicitly.
@jit_inline
def _apply_rotary(
    features: np.ndarray, rotary_table: np.ndarray, scale: Real, out: np.ndarray
) -> None:
    pair_count = rotary_table.shape[1]
    vector_end = pair_count - pair_count % VECTOR_WIDTH
    for offset in range(0, vector_end, VECTOR_WIDTH):
        a, b = load(features, offset), load(features, pair_count + offset)
        a, b = _rotate_pair(
            a, b, load(rotary_table, offset), load(rotary_table, pair_count + offset), scale
        )
        store(out, offset, a)
        store(out, pair_count + offset, b)
    for offset in range(vector_end, pair_count):
        rotated = _rotate_pair(
            features[offset],
            features[pair_count + offset],
            rotary_table[0, offset],
            rotary_table[1, offset],
            scale,
        )
        out[offset], out[pair_count + offset] = rotated


@jit_inline
def _copy_features(features: np.ndarray, size: int, out: np.ndarray) -> None:
    vector_end = size - size % VECTOR_WIDTH
    for offset in range(0, vector_end, VECTOR_WIDTH):
        store(out, offset, load(features, offset))
    for offset in range(vector_end, size):
        out[offset] = features[offset]


@jit_inline
def _rotate_pair(a: Real, b: Real, cosine: Real, sine: Real, scale: Real) -> tuple[Real, Real]:
    return (a * cosine - b * sine) * scale, (a * sine + b * cosine) * scale
