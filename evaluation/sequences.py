"""Evaluation of models of bytes and of integer sequences."""

import itertools
from dataclasses import replace
from typing import Any

import numpy as np

from bitfold.coding.codec import Codec
from bitfold.evaluation.baselines import (
    list_byte_baselines,
    run_baselines,
    run_on_packed_arrays,
    select_baselines,
)
from bitfold.evaluation.measure import Measurement, measure_codec
from bitfold.evaluation.report import AnnotatedText, Report, Section
from bitfold.evaluation.request import EvaluationRequest
from bitfold.file_io.content import validate_alphabet
from bitfold.file_io.datasets.arrays import read_arrays
from bitfold.file_io.datasets.corpus import Corpus
from bitfold.training.data.datasets import read_dataset

_SAMPLE_BYTES = 3000


def evaluate_codec(codec: Codec, request: EvaluationRequest) -> Report:
    """Compress `request.test` with `codec` and the baselines, per file unless `request.join`.

    Raises:
        ConfigError: If `request.baselines` names an unavailable codec.
        InputError: If the test data is unreadable, empty or outside the model's alphabet.
    """
    baselines = select_baselines(list_byte_baselines(), request.baselines)
    inputs, side_inputs = _read_test_data(codec, request)
    measurement = measure_codec(codec, inputs, side_inputs, coder=request.coder)
    if codec.adapter.codes_bytes:
        results = run_baselines(baselines, inputs)
        return replace(
            measurement.report,
            unit="byte",
            baselines=results,
            sections=_annotate_sample(measurement),
        )
    return replace(
        measurement.report, baselines=run_on_packed_arrays(baselines, inputs, codec.symbol_dtype)
    )


def _read_test_data(
    codec: Codec, request: EvaluationRequest
) -> tuple[list[Any], list[np.ndarray] | None]:
    codes_bytes = codec.adapter.codes_bytes
    if isinstance(request.test, np.ndarray):
        validate_alphabet(request.test, codec.engine.alphabet_size)
        return [request.test.astype(np.uint8).tobytes() if codes_bytes else request.test], None
    if not isinstance(request.test, str):
        symbols, side_inputs = read_dataset(request.test, codec.engine.conditional)
        if codes_bytes:
            validate_alphabet(symbols, 256)
        inputs = [row.astype(np.uint8).tobytes() if codes_bytes else row for row in symbols]
        return inputs, None if side_inputs is None else list(side_inputs)
    if codes_bytes:
        corpus = Corpus.from_path(request.test)
        return [part[:].tobytes() for part in ([corpus] if request.join else corpus.parts)], None
    arrays = list(read_arrays(request.test).values())
    return [_join_arrays(arrays)] if request.join else arrays, None


def _join_arrays(arrays: list[np.ndarray]) -> np.ndarray:
    """Concatenate in raster order, and keep the common trailing dimensions, which align lanes."""
    dimensions = zip(*(reversed(array.shape) for array in arrays), strict=False)
    common = itertools.takewhile(lambda sizes: len(set(sizes)) == 1 and sizes[0], dimensions)
    item_shape = [sizes[0] for sizes in common][::-1]
    return np.concatenate(arrays, axis=None).reshape(-1, *item_shape)


def _annotate_sample(measurement: Measurement) -> list[Section]:
    """Annotate the middle of the first block, where an adaptive model is past its warm-up."""
    bits = next(iter(measurement.symbol_bits), None)
    if bits is None:
        return []
    start = max(0, (len(bits) - _SAMPLE_BYTES) // 2)
    span = slice(start, start + _SAMPLE_BYTES)
    text = measurement.roundtrip.decoded[0][: len(bits)][span]
    return [AnnotatedText(f"The cost of each byte, from byte {start:,}", text, bits[span].tolist())]
