"""Evaluation of latent variable models on an array of equally shaped items."""

import io
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from bitfold.coding.codec import Codec
from bitfold.errors import InputError
from bitfold.evaluation.baselines import (
    BaselineCodec,
    BaselineSelection,
    list_byte_baselines,
    run_on_packed_arrays,
    select_baselines,
)
from bitfold.evaluation.image_baselines import list_lossless_baselines
from bitfold.evaluation.measure import measure_codec, run_codec
from bitfold.evaluation.report import ImageSection, Report, Section, Table
from bitfold.evaluation.request import EvaluationRequest
from bitfold.evaluation.round_trip import Result
from bitfold.file_io.datasets.items import binarize, read_items
from bitfold.models.base import Batch
from bitfold.models.elbo import compute_importance_weighted_bits, sample_elbo_terms, to_tensor
from bitfold.training.data.datasets import read_dataset

_IMPORTANCE_SAMPLE_COUNT = 64
_BOUND_SYMBOL_COUNT = 1 << 16  # The sample size for the importance-weighted bound.
_MAX_SUBPROCESS_ITEM_COUNT = 200  # JPEG XL starts two processes per image, so it is subsampled.
_PREVIEW_WIDTH = 900


def evaluate_codec(codec: Codec, request: EvaluationRequest) -> Report:
    """Compress all items of `request.test` as one file, with and without bits-back coding.

    Returns:
        A report with the baselines and, if `codec` has float weights, the variational bounds.

    Raises:
        InputError: If the test data is unreadable or does not match the model.
        ConfigError: If `request.baselines` names an unavailable codec.
    """
    items, side_information = _read_test_items(codec, request)
    byte_baselines, image_baselines = _select_baselines(items, codec, request.baselines)
    side_inputs = None if side_information is None else [side_information]
    batch_size = request.batch_size
    report = measure_codec(
        codec, [items], side_inputs, coder=request.coder, batch_size=batch_size
    ).report
    results = {report.coder: report.result}
    for coder in set(codec.engine.coders) - {report.coder}:
        results[coder] = run_codec(
            codec, [items], side_inputs, coder=coder, batch_size=batch_size
        ).result
    sizes = {coder: 8.0 * results[coder].compressed_bytes for coder in codec.engine.coders}

    bits: dict[str, float] = {}
    sections: list[Section] = []
    note = ""
    if report.model_bits is not None:
        model = codec.file.float_model()
        gain, sampled_count = _estimate_importance_gain(model, items, side_information)
        bits = {name: part for name, part in report.parts_bits.items() if name != "startup"}
        bits["negative_elbo"] = report.model_bits
        bits["importance_weighted"] = report.model_bits - gain * len(items)
        if "startup" in report.parts_bits:
            bits["startup"] = report.parts_bits["startup"]
        note = (
            "The importance-weighted bound is the ELBO plus the gain from "
            f"{_IMPORTANCE_SAMPLE_COUNT} importance samples, on {sampled_count} of the items."
        )
        sections.append(_render_previews(model, items, side_information))
    bits |= sizes | {"bits_back_saving": sizes["two_part"] - sizes["bits_back"]}

    unit = "sub-pixel" if items.ndim == 4 else "pixel" if items.ndim == 3 else "symbol"
    rows = [
        (_get_label(name), total_bits / items.size, total_bits / len(items))
        for name, total_bits in bits.items()
    ]
    table = Table("Bounds and files", ["", f"bits/{unit}", "bits/item"], rows, note)
    extra_fields = {
        f"{name}_bits_per_symbol": total_bits / items.size for name, total_bits in bits.items()
    }
    return replace(
        report,
        unit=unit,
        baselines=_run_baselines(byte_baselines, image_baselines, items, codec),
        sections=[table, *sections],
        extra_fields={"items": len(items), **extra_fields},
    )


def _select_baselines(
    items: np.ndarray, codec: Codec, selection: BaselineSelection
) -> tuple[list[BaselineCodec], list[BaselineCodec]]:
    """Return the selected byte baselines and, for 8-bit images, the selected image baselines."""
    is_image = items.ndim == 3 or (items.ndim == 4 and items.shape[3] <= 4)
    is_8_bit_image = is_image and codec.engine.alphabet_size <= 256
    image_baselines = list_lossless_baselines(list(items[:1])) if is_8_bit_image else []
    selected = select_baselines([*list_byte_baselines(), *image_baselines], selection)
    byte_baselines = [baseline for baseline in selected if baseline not in image_baselines]
    return byte_baselines, [baseline for baseline in selected if baseline in image_baselines]


def _run_baselines(
    byte_baselines: Sequence[BaselineCodec],
    image_baselines: Sequence[BaselineCodec],
    items: np.ndarray,
    codec: Codec,
) -> list[Result]:
    """Run byte baselines on the concatenated items, and image baselines on each item."""
    symbols = np.ascontiguousarray(items, codec.symbol_dtype)
    results = run_on_packed_arrays(byte_baselines, [symbols], symbols.dtype)
    for baseline in image_baselines:
        if baseline.name.startswith("JPEG XL") and len(items) > _MAX_SUBPROCESS_ITEM_COUNT:
            sample = symbols[sample_indices(len(items), _MAX_SUBPROCESS_ITEM_COUNT)]
            name = f"{baseline.name}, on {len(sample)} of the items"
            results.append(replace(baseline.run_round_trip(list(sample)).result, name=name))
        else:
            results.append(baseline.run_round_trip(list(symbols)).result)
    return results


def sample_indices(item_count: int, requested_count: int) -> np.ndarray:
    """Return a sorted, deterministic sample of distinct indices in `range(item_count)`.

    The sample size is `requested_count`, clamped to the range from 1 to `item_count`.
    """
    size = min(item_count, max(1, requested_count))
    return np.sort(np.random.default_rng(0).choice(item_count, size, replace=False))


def _read_test_items(
    codec: Codec, request: EvaluationRequest
) -> tuple[np.ndarray, np.ndarray | None]:
    if isinstance(request.test, str):
        if codec.engine.conditional:
            raise InputError(
                "data.test must be a torch Dataset for a model with side information, "
                f"not the path {request.test!r}"
            )
        items, side_information = read_items(request.test, request.tile), None
    else:
        items, side_information = read_dataset(request.test, codec.engine.conditional)
    if request.binarize:
        items = binarize(items)
    elif codec.engine.alphabet_size == 2 and items.max() > 1:
        raise InputError(
            f"data.test has values up to {items.max()}; expected zeros and ones: "
            "pass data.binarize=true to binarize them as in training"
        )
    return items.reshape(codec.engine.get_layout(items.shape)), side_information


def _estimate_importance_gain(
    model: Any, items: np.ndarray, side_information: np.ndarray | None
) -> tuple[float, int]:
    """Return the importance-weighted bound's gain over the ELBO, and the sampled item count.

    The gain is in bits per item.
    """
    row_indices = sample_indices(len(items), _BOUND_SYMBOL_COUNT // items[0].size)
    side_rows = None if side_information is None else side_information[row_indices]
    total = sample_elbo_terms(
        model, items[row_indices], side_rows, _IMPORTANCE_SAMPLE_COUNT, analytic=False
    ).total
    return float(total.mean() - compute_importance_weighted_bits(total).mean()), len(row_indices)


def _get_label(name: str) -> str:
    labels = {
        "negative_elbo": "= negative ELBO",
        "importance_weighted": "importance-weighted bound",
        "startup": "start-up of bits-back",
        "bits_back": "file with bits-back",
        "two_part": "file without (two_part)",
        "bits_back_saving": "saved by bits-back",
    }
    return labels.get(name, name.replace("kl_", "+ KL of layer "))


@torch.no_grad()
def _render_previews(
    model: Any, items: np.ndarray, side_information: np.ndarray | None
) -> ImageSection:
    row_indices = sample_indices(len(items), 16)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        batch = Batch(
            to_tensor(items[row_indices]),
            None if side_information is None else to_tensor(side_information[row_indices]),
        )
        previews = model.previews(batch)
    grid = torch.cat([torch.cat(list(stack), dim=1) for stack in previews.values()]).numpy()
    image = Image.fromarray(grid if grid.shape[2] == 3 else grid[..., 0])
    zoom = max(1, _PREVIEW_WIDTH // image.width)
    file = io.BytesIO()
    size = image.width * zoom, image.height * zoom
    image.resize(size, Image.Resampling.NEAREST).save(file, "PNG")
    return ImageSection(
        "What the model has learned", file.getvalue(), f"Rows: {', '.join(previews)}."
    )
