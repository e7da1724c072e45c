"""Measurement of a codec on test data: compressed size, speed and coding overhead."""

import io
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bitfold.coding import container
from bitfold.coding.codec import Codec
from bitfold.evaluation.report import Report
from bitfold.evaluation.round_trip import RoundTrip, measure_round_trip

CODEC_NAME = "bitfold"


@dataclass(frozen=True)
class Measurement:
    """The result of `measure_codec`.

    Attributes:
        report: The report, without baselines.
        roundtrip: The compressed and decoded inputs.
        symbol_bits: For each input, the cost in bits of each symbol in its first block, or None if
            the engine does not provide it. Empty if the model's float weights were stripped.
    """

    report: Report
    roundtrip: RoundTrip
    symbol_bits: Sequence[np.ndarray | None]


def run_codec(
    codec: Codec, inputs: Sequence[Any], side_inputs: Sequence[Any] | None = None, **options: Any
) -> RoundTrip:
    """Compress, decompress and verify each input, excluding kernel compilation from the timing.

    Args:
        codec: The codec to run.
        inputs: Bytes or arrays, each compressed to a separate file.
        side_inputs: The side information of each input, for a conditional model.
        **options: Keyword arguments of `Codec.compress`.

    Raises:
        InputError: If `inputs` contains no symbols or does not match the model.
        ModelError: If a decoded input differs from the original by more than the allowed error.
    """
    side_values = [None] * len(inputs) if side_inputs is None else side_inputs
    batch_size = options.get("batch_size")

    def encode(inputs: Sequence[Any]) -> list[bytes]:
        pairs = zip(inputs, side_values, strict=True)
        return [
            codec.compress(data, given=side_information, **options)
            for data, side_information in pairs
        ]

    def decode(blobs: Sequence[bytes]) -> list[Any]:
        pairs = zip(blobs, side_values, strict=True)
        return [
            codec.decompress(blob, given=side_information, batch_size=batch_size)
            for blob, side_information in pairs
        ]

    if inputs:
        _warm_up_kernels(codec, inputs[0], side_values[0], options)
    max_error = None if codec.engine.lossy else options.get("max_error") or 0
    return measure_round_trip(CODEC_NAME, encode, decode, inputs, max_error)


def measure_codec(
    codec: Codec, inputs: Sequence[Any], side_inputs: Sequence[Any] | None = None, **options: Any
) -> Measurement:
    """Call `run_codec`, and attribute the gap between estimated and actual size to its causes.

    The causes are probability rounding, coder overhead, headers and blocks stored uncompressed.
    A model without float weights has no estimate. Arguments and errors are those of `run_codec`.
    """
    roundtrip = run_codec(codec, inputs, side_inputs, **options)
    # The default coder depends on the size of the input.
    coder = next(container.Reader(io.BytesIO(roundtrip.blobs[0])).read_members()).header.coder
    if codec.file.float_weights is None and not codec.file.public_name:
        return Measurement(Report(codec.name, coder, roundtrip.result, None, {}), roundtrip, [])
    # The model file of a public model contains no float weights; its engine loads them.
    model = None if codec.file.public_name else codec.file.float_model()
    model_bits = 0.0
    symbol_bits: list[np.ndarray | None] = []
    gap = dict.fromkeys(("rounding", "coder", "header", "stored raw"), 0.0)
    parts: Counter[str] = Counter()
    for index, (data, blob) in enumerate(zip(inputs, roundtrip.blobs, strict=True)):
        member = next(container.Reader(io.BytesIO(blob)).read_members())
        settings = codec.options(given=side_inputs[index] if side_inputs else None, **options)
        settings = replace(settings, coder=member.header.coder)
        blocks = codec.split_blocks(codec.adapter.convert_input(data), settings)
        gap["header"] += 8 * len(blob)
        symbol_bits.append(None)
        for (block, block_options), frame in zip(blocks, member.frames, strict=True):
            estimate = codec.engine.estimate_rate(model, block, block_options)
            payload_bits = 8 * len(frame.block.payload)
            model_bits += estimate.model_bits
            parts.update(estimate.parts)
            gap["header"] -= payload_bits
            if frame.block.is_stored:
                gap["stored raw"] += payload_bits - estimate.model_bits
            else:
                gap["rounding"] += estimate.rounded_bits - estimate.model_bits
                gap["coder"] += payload_bits - estimate.rounded_bits
            if not frame.first_row:
                symbol_bits[-1] = estimate.symbol_bits
    report = Report(codec.name, coder, roundtrip.result, model_bits, gap, dict(parts))
    return Measurement(report, roundtrip, symbol_bits)


def _warm_up_kernels(
    codec: Codec, data: Any, side_information: Any, options: dict[str, Any]
) -> None:
    """Encode and decode the first rows of `data`, so that kernels compile before timing starts."""
    settings = codec.options(given=side_information, **options)
    for block, block_options in codec.split_blocks(codec.adapter.convert_input(data), settings):
        row_count = codec.adapter.warm_up_rows
        block_options = codec.adapter.slice_side_information(block_options, 0, row_count)
        # The requested alignment need not divide `row_count`.
        block_options = replace(block_options, alignment=1)
        payload = codec.engine.encode(block[:row_count], block_options).payload
        codec.engine.decode(payload, block[:row_count].shape, block_options)
        return
