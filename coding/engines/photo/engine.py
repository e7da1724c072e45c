"""Freezes and loads the photo model's weights, and encodes and decodes blocks of an image."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from bitfold.coding.engine import EncodedBlock, Engine, Options, RateEstimate
from bitfold.coding.engines.photo import coding_loop, strips, trunk
from bitfold.coding.kernels.gemm_int8 import WEIGHT_LIMIT
from bitfold.coding.kernels.thread_pool import map_in_threads
from bitfold.errors import ModelError
from bitfold.file_io.images import get_image_dimensions
from bitfold.models.photo import layout

if TYPE_CHECKING:
    from bitfold.coding.engine import StoredModel

BLOCK_PIXELS, STRIP_PIXELS = 1 << 24, 1 << 21
MAX_ROW_PIXELS = 1 << 20  # A wider image is reshaped to one column, which is then folded.
_MAX_FLOAT_WEIGHT = 1e9
_LAYER_TENSOR_NAMES = ("weight", "scale", "bias")


class PhotoEngine(Engine):
    """The engine of the photo model.

    A block is split into up to eight independent strips, which are coded in parallel. Its payload
    is the lengths of all strips but the last, followed by the strips.

    The engine runs on the CPU for every `device`.
    """

    coders = ("range", "ans")

    @classmethod
    def freeze(cls, model: Any) -> dict[str, np.ndarray]:
        float_weights = {
            name: tensor.numpy(force=True) for name, tensor in model.state_dict().items()
        }
        frozen: dict[str, np.ndarray] = {}
        last_index = len(model.trunk) - 1
        for index in range(last_index + 1):
            weight, bias = (
                float_weights[f"trunk.{index}.weight"],
                float_weights[f"trunk.{index}.bias"],
            )
            layer = trunk.quantize_layer(weight, bias, index == 0, index == last_index)
            frozen |= {f"trunk.{index}.{name}": layer[name] for name in _LAYER_TENSOR_NAMES}
        heads = np.column_stack([float_weights["head_weight"], float_weights["head_bias"]])
        frozen["cues"] = (
            float_weights["cue_weight"]
            .reshape(layout.CHANNELS, -1, layout.CONTEXT_FEATURES)
            .swapaxes(1, 2)
        )
        frozen["heads"] = heads.reshape(layout.CHANNELS, layout.OUTPUTS, -1).swapaxes(1, 2)
        return frozen

    def __init__(self, model_file: StoredModel, device: str) -> None:
        with model_file.wrap_argument_errors():
            sizes = layout.compute_layer_sizes(**model_file.arguments)
        width = model_file.arguments["head_width"]
        specs: dict[str, Any] = {
            "cues": ((layout.CHANNELS, layout.CONTEXT_FEATURES, width), np.float32),
            "heads": ((layout.CHANNELS, width + 1, layout.OUTPUTS), np.float32),
        }
        for index, (input_count, output_count) in enumerate(sizes):
            specs[f"trunk.{index}.weight"] = (output_count, input_count), np.int8
            specs[f"trunk.{index}.scale"] = specs[f"trunk.{index}.bias"] = (
                (output_count,),
                np.float32,
            )
        model_file.validate_tensor_specs(specs)
        for name, array in model_file.frozen.items():
            limit = WEIGHT_LIMIT if array.dtype == np.int8 else _MAX_FLOAT_WEIGHT
            if not -limit <= array.min() <= array.max() <= limit:
                raise ModelError(
                    f"the model is damaged: tensor {name!r} has values from {array.min()} to "
                    f"{array.max()}; expected values from {-limit} to {limit}"
                )
        layers: list[Any] = [
            {name: model_file.frozen[f"trunk.{index}.{name}"] for name in _LAYER_TENSOR_NAMES}
            for index in range(len(sizes))
        ]
        self.weights = coding_loop.Weights(
            trunk.build_trunk(layers),
            model_file.frozen["cues"],
            model_file.frozen["heads"],
            model_file.arguments["adaptation_rate"],
        )

    def get_layout(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        height, width, channels = get_image_dimensions(shape)
        return (
            (height * width, 1, channels) if width > MAX_ROW_PIXELS else (height, width, channels)
        )

    def get_max_block_rows(self, row_shape: tuple[int, ...]) -> int:
        return BLOCK_PIXELS // row_shape[0]

    def encode(self, block: np.ndarray, options: Options) -> EncodedBlock:
        restored = block.copy()
        jobs = [
            partial(strips.encode_strip, self.weights, strip)
            for strip in _split_into_strips(restored)
        ]
        payloads = _run_jobs(jobs, options)
        lengths = np.array([len(payload) for payload in payloads[:-1]], "<u4").tobytes()
        return EncodedBlock(b"".join([lengths, *payloads]), restored if options.max_error else None)

    def decode(self, payload: bytes, shape: tuple[int, ...], options: Options) -> np.ndarray:
        block = np.empty(shape, np.uint8)
        strip_views = _split_into_strips(block)
        lengths = [
            int.from_bytes(payload[4 * i : 4 * i + 4], "little")
            for i in range(len(strip_views) - 1)
        ]
        starts = [*itertools.accumulate(lengths, initial=4 * len(lengths)), len(payload)]
        jobs = [
            partial(strips.decode_strip, self.weights, payload[start:end], strip)
            for (start, end), strip in zip(itertools.pairwise(starts), strip_views, strict=True)
        ]
        _run_jobs(jobs, options)
        return block

    def estimate_rate(self, model: Any, block: np.ndarray, options: Options) -> RateEstimate:
        import torch

        @torch.no_grad()
        def run_float_trunk(features: np.ndarray) -> np.ndarray:
            inputs = torch.from_numpy(features).to(model.head_bias.device)
            outputs: np.ndarray = model(inputs).T.numpy(force=True)
            return outputs

        float_weights, strip_views = (
            self.weights._replace(network=run_float_trunk),
            _split_into_strips(block),
        )
        model_bits = sum(
            strips.estimate_strip_bits(float_weights, strip, options.max_error)[0]
            for strip in strip_views
        )
        totals, bits = zip(
            *(
                strips.estimate_strip_bits(self.weights, strip, options.max_error)
                for strip in strip_views
            ),
            strict=True,
        )
        return RateEstimate(model_bits, sum(totals), symbol_bits=np.concatenate(bits))


def _split_into_strips(block: np.ndarray) -> list[np.ndarray]:
    """Return views of the strips of `block`. Earlier strips may have one extra row."""
    return np.array_split(block, -(-block.shape[0] * block.shape[1] // STRIP_PIXELS))


def _run_jobs(jobs: Sequence[Callable[[Options], Any]], options: Options) -> list[Any]:
    """Run one job per thread, and divide any remaining threads among the jobs."""
    worker_count = min(options.threads, len(jobs))
    job_options = replace(options, threads=options.threads // worker_count)
    return map_in_threads(lambda job: job(job_options), jobs, worker_count)
