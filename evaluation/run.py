"""The `evaluate` command: validates a composed config, runs the models and writes reports."""

import itertools
import os
import pkgutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
from omegaconf import DictConfig, OmegaConf
from tqdm import tqdm

from bitfold import configs
from bitfold.coding.adapters.inputs import validate_optional_count
from bitfold.coding.codec import Codec
from bitfold.coding.store.model_names import is_public_name, read_model
from bitfold.coding.store.run_directory import EXPORT_NAME
from bitfold.coding.store.user_classes import add_working_directory_to_path
from bitfold.configs.conversion import convert_values
from bitfold.errors import ConfigError, InputError, OutputError, wrap_write_errors
from bitfold.evaluation import plots, render
from bitfold.evaluation.comparison import Entry, compare_entries
from bitfold.evaluation.known_source import add_rate_breakdown
from bitfold.evaluation.report import Report
from bitfold.evaluation.request import EvaluationRequest
from bitfold.file_io.datasets.files import find_files
from bitfold.file_io.derived_files import (
    OWNER_ONLY,
    compute_access_limit,
    validate_inputs_preserved,
    write_restricted,
)
from bitfold.file_io.paths import expand_user_path
from bitfold.file_io.permissions import AccessLimit

_REPORT_NAMES = ("report.json", "report.html")
_COMPARISON_NAMES = ("comparison.csv", "comparison.png", "comparison.pdf")
# The types of the keys in `evaluate.yaml`, except for keys that are validated at their use.
_OPTION_TYPES = {
    "coder": str | list[str] | None,
    "max_error": int,
    "quality": float | list[float] | None,
    "psnr": float | None,
    "peers": bool | str | list[str] | None,
    "allow_import": str | list[str] | None,
}
_DATA_TYPES = {"test": Any, "train": str | None, "join": bool, "binarize": bool, "tile": int | None}


@dataclass(frozen=True)
class EvaluationResult:
    """The result of `evaluate`.

    Attributes:
        reports: One report per pair of model and coder.
        text: The summary tables, formatted for a terminal.
        folder: The directory that contains the report files.
    """

    reports: list[Report]
    text: str
    folder: Path


def evaluate(config: DictConfig) -> EvaluationResult:
    """Encode and decode the test data, and write `report.json` and `report.html`.

    With several models or coders, also write `comparison.csv`, `.png` and `.pdf`.

    Args:
        config: The composed `evaluate` config.

    Raises:
        ConfigError: If a config value is invalid or does not apply to a model.
        InputError: If the test data is missing, empty or does not match a model.
        ModelError: If a model cannot be loaded or a round trip fails verification.
        OutputError: If the output directory is not writable or a report would replace an input.
    """
    add_working_directory_to_path()
    config = cast(
        DictConfig,
        OmegaConf.merge(config, convert_values(configs.to_container(config), _OPTION_TYPES)),
    )
    _validate_writable(configs.resolve_run_directory(config))
    request, source_bits = _build_request(config)
    model_files = {
        path: read_model(path, _to_list(config.allow_import))
        for path in _resolve_model_names(config)
    }
    codecs = {
        path: Codec(model_file, config.device, config.threads)
        for path, model_file in model_files.items()
    }
    entries: list[Entry] = []
    report_types_with_baselines: set[str] = set()  # Baselines run once per report type.
    pairs = _pair_models_with_coders(codecs, _to_list(config.coder))
    output_names = _REPORT_NAMES + _COMPARISON_NAMES * (len(pairs) > 1)
    limit = _protect_inputs(
        request, list(model_files), configs.resolve_run_directory(config), output_names
    )
    for path, coder in tqdm(pairs, "measuring", leave=False, disable=None):  # Shown only on a TTY.
        codec = codecs[path]
        baselines = (
            False if codec.adapter.report in report_types_with_baselines else request.baselines
        )
        report_types_with_baselines.add(codec.adapter.report)
        report = evaluate_codec(codec, replace(request, coder=coder, baselines=baselines))
        report = report if source_bits is None else add_rate_breakdown(report, source_bits)
        entries.append(Entry(path, codec.file, report))
    output_directory = configs.resolve_run_directory(config)
    with wrap_write_errors(output_directory):
        output_directory.mkdir(parents=True, exist_ok=True)
    if len(entries) > 1:
        text = _write_comparison(output_directory, limit, entries, 8 * codec.symbol_dtype.itemsize)
    else:
        sections = render.build_sections(report)
        title = f"{path}: model {report.model}, {report.coder} coder"
        render.write_report(output_directory, limit, title, sections, render.to_record(report))
        text = f"{title}\n\n{render.to_text(sections)}"
    return EvaluationResult([entry.report for entry in entries], text, output_directory)


def evaluate_codec(codec: Codec, request: EvaluationRequest) -> Report:
    """Run `request` with the evaluator for the data type of `codec`, and return its report.

    Raises:
        ConfigError: If `request` sets an option that the evaluator does not support.
        InputError: If the test data is unreadable or does not match the model.
        ModelError: If a round trip fails verification.
    """
    name, supported = codec.adapter.report, codec.adapter.report_inputs
    if any(getattr(request, key) for key in {"binarize", "tile"} - supported):
        raise ConfigError("data.binarize and data.tile require a model of image stacks")
    if any(getattr(request, key) for key in {"max_error", "quality", "psnr"} - supported):
        raise ConfigError("max_error, quality and psnr require a model of photographs")
    if isinstance(request.test, np.ndarray) and "synthetic" not in supported:
        raise ConfigError("data=synthetic requires a model of bytes or of integer sequences")
    report: Report = pkgutil.resolve_name(f"bitfold.evaluation.{name}:evaluate_codec")(
        codec, request
    )
    return report


def _validate_writable(output_directory: Path) -> None:
    """Raise `OutputError` if `output_directory` cannot be written, without creating it."""
    nearest = next(
        path for path in (output_directory, *output_directory.parents) if os.path.lexists(path)
    )
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise OutputError(
            f"cannot write to {output_directory}: {nearest} is not a writable directory"
        )


def _protect_inputs(
    request: EvaluationRequest,
    model_names: Sequence[str],
    directory: Path,
    output_names: Sequence[str],
) -> AccessLimit:
    """Validate that no output replaces an input, and return the access limit for the reports.

    Reports contain excerpts of the data, so they must not be more widely readable than the inputs.
    """
    patterns = [pattern for pattern in (request.test, request.train) if isinstance(pattern, str)]
    input_files = [path for pattern in patterns for path in find_files(pattern)]
    input_files += [Path(name) for name in model_names if not is_public_name(name)]
    validate_inputs_preserved(input_files, [directory / name for name in output_names])
    if not isinstance(request.test, str | np.ndarray):  # A Dataset's files are unknown.
        return OWNER_ONLY
    return compute_access_limit(input_files, directory)


def _write_comparison(
    output_directory: Path, limit: AccessLimit, entries: Sequence[Entry], raw_bits_per_symbol: int
) -> str:
    comparison = compare_entries(entries, raw_bits_per_symbol)
    table, figure = comparison.to_table(), comparison.to_figure()
    plot_section = plots.build_speed_section(figure)
    record = {
        "symbols": comparison.symbol_count,
        "baseline": comparison.baseline,
        "rows": [asdict(row) for row in comparison.rows],
        "reports": [{"checkpoint": e.path, **render.to_record(e.report)} for e in entries],
    }
    render.write_report(output_directory, limit, "Comparison", [table, plot_section], record)
    output_files = {
        "csv": comparison.to_csv(),
        "png": plot_section.png,
        "pdf": plots.to_bytes(figure, "pdf"),
    }
    for extension, data in output_files.items():
        with write_restricted(output_directory / f"comparison.{extension}", limit) as file:
            file.write(data)
    return f"{render.to_text([table])}\nSee also comparison.csv, comparison.png and comparison.pdf."


def _resolve_model_names(config: DictConfig) -> list[str]:
    """Expand `config.checkpoint` to unique model names. Directories are searched recursively."""
    paths: list[str] = []
    for name in map(str, _to_list(config.checkpoint)):
        path = expand_user_path(name)
        if path.is_dir():
            runs = sorted(path.rglob(EXPORT_NAME))
            if not runs:
                raise InputError(f"checkpoint directory {name} contains no {EXPORT_NAME}")
            paths += map(str, runs)
        elif not os.path.lexists(path) and set(name) & set("*?["):
            paths += map(str, find_files(name))
        elif not os.path.lexists(path) and "," in name:
            raise ConfigError(f"several models are written as a list: 'checkpoint=[{name}]'")
        else:
            paths.append(name if is_public_name(name) else str(path))
    if not paths:
        raise ConfigError("checkpoint is an empty list; expected at least one model")
    return list(dict.fromkeys(paths))


def _pair_models_with_coders(
    codecs: dict[str, Codec], coders: list[str]
) -> list[tuple[str, str | None]]:
    """Pair each model with each of `coders` that it supports, or with None if `coders` is empty.

    Every model and every coder must appear in at least one pair.
    """
    if not coders:
        return [(path, None) for path in codecs]
    supported_coders = {
        path: [coder for coder in codec.engine.coders if coder in coders or coders == ["all"]]
        for path, codec in codecs.items()
    }
    matched_coders = {"all"}.union(*supported_coders.values())
    for (path, codec), coder in itertools.product(codecs.items(), coders):
        if not supported_coders[path] or coder not in matched_coders:
            codec.options(coder=coder)  # Raises an error that lists the supported coders.
    return [(path, coder) for path in codecs for coder in supported_coders[path]]


def _build_request(config: DictConfig) -> tuple[EvaluationRequest, float | None]:
    """Return the request and, for synthetic data, the test data's information content in bits."""
    source_config, source_bits = configs.to_container(config)["data"], None
    if not isinstance(source_config, dict):
        raise ConfigError("evaluation takes either data.test=PATH or data=synthetic")
    data = {key: source_config.pop(key) for key in _DATA_TYPES if key in source_config}
    data |= convert_values(data, _DATA_TYPES, "data.")
    if isinstance(data.get("test"), list):
        raise ConfigError("data.test must be a file, a directory, a glob or a Dataset, not a list")
    data = _instantiate_data(data)
    if "_target_" not in source_config:
        configs.reject_unknown_keys(source_config, list(_DATA_TYPES), "data.")
    elif "kind" not in source_config or data.get("test") is not None:
        raise ConfigError("evaluation takes either data.test=PATH or data=synthetic")
    else:
        synthetic_data = _instantiate_data(source_config)
        data["test"] = synthetic_data.sample_test_split()
        source_bits = synthetic_data.source.information_content(data["test"])
    if data.get("test") is None:
        raise ConfigError("data.test is required: add data.test=PATH, or data=synthetic")
    request = EvaluationRequest(
        **data,
        max_error=config.max_error,
        quality=_to_list(config.quality),
        psnr=config.psnr,
        batch_size=validate_optional_count(config.batch_size, "batch_size"),
        baselines=config.peers if isinstance(config.peers, bool) else _to_list(config.peers),
    )
    return request, source_bits


def _instantiate_data(data: dict[str, Any]) -> Any:
    return configs.instantiate_group(OmegaConf.create({"data": data}), "data")


def _to_list(value: Any) -> list[Any]:
    """Convert None, a scalar or a sequence to a list."""
    if value is None:
        return []
    return [value] if isinstance(value, str | int | float) else list(value)
