"""Comparison of several models and coders on the same data, as a table, CSV file and plot."""

import csv
import io
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, fields

from matplotlib.figure import Figure

from bitfold.coding.registry import FAMILIES
from bitfold.coding.store.model_file import ModelFile
from bitfold.errors import ConfigError
from bitfold.evaluation.curves import compute_bd_rate
from bitfold.evaluation.experiments import name_experiments
from bitfold.evaluation.plots import SpeedPoint, plot_size_against_speed
from bitfold.evaluation.report import Report, Table
from bitfold.evaluation.round_trip import Result


@dataclass(frozen=True)
class Entry:
    """The `report` of one model and coder, with the model's `path` and its loaded `model_file`."""

    path: str
    model_file: ModelFile
    report: Report


@dataclass(frozen=True)
class Row:
    """One experiment and coder, averaged over its runs, or one baseline.

    The field names are the columns of `comparison.csv` and the keys of `rows` in `report.json`.
    """

    model: str
    coder: str | None  # None for a baseline.
    runs: int
    achieved_bits_per_symbol: float
    deviation_bits_per_symbol: float | None  # The sample standard deviation over runs.
    compressed_bytes: int
    encode_symbols_per_second: int
    decode_symbols_per_second: int
    model_bits_per_symbol: float | None = None
    psnr: float | None = None
    bd_rate_percent: float | None = None  # Relative to the first model, over the full curve.
    source_bits_per_symbol: float | None = None  # Set only for a synthetic source.
    parameters: int | None = None
    model_file_bytes: int | None = None
    stripped_model_bytes: int | None = None  # The model file size without float weights.
    payback_symbols: int | None = None  # Break-even point; None if the baseline is no worse.
    checkpoints: str | None = None


@dataclass(frozen=True)
class Comparison:
    """The results of several models, coders and baselines on the same data.

    Attributes:
        rows: The model rows, followed by the baseline rows.
        baseline: The name of the baseline that `Row.payback_symbols` is computed against.
        symbol_count: The number of symbols in the test data.
        unit: The display name of one symbol, such as "byte".
    """

    rows: Sequence[Row]
    baseline: str
    symbol_count: int
    unit: str

    def to_table(self) -> Table:
        """Return the rows as a table, omitting columns that are None in every row."""
        unit = self.unit
        headings = {
            "model": "model",
            "coder": "coder",
            "runs": "runs",
            "achieved_bits_per_symbol": f"bits/{unit}",
            "deviation_bits_per_symbol": "±",
            "model_bits_per_symbol": "estimate",
            "psnr": "PSNR, dB",
            "bd_rate_percent": "BD-rate, %",
            "source_bits_per_symbol": "source",
            "encode_symbols_per_second": "encode/s",
            "decode_symbols_per_second": "decode/s",
            "parameters": "parameters",
            "stripped_model_bytes": "model bytes",
            "payback_symbols": "pays after",
        }
        visible_keys = [
            key for key in headings if any(getattr(r, key) is not None for r in self.rows)
        ]
        return Table(
            f"{self.symbol_count:,} {unit}s, encoded, decoded and compared",
            [headings[key] for key in visible_keys],
            [[getattr(row, key) for key in visible_keys] for row in self.rows],
            f"Model bytes: a stripped export. Pays after: the {unit}s on which it saves that much "
            f"against {self.baseline}.",
        )

    def to_csv(self) -> bytes:
        """Return the rows as UTF-8 CSV, with a header and one column per field of `Row`."""
        text = io.StringIO()
        writer = csv.DictWriter(text, [field.name for field in fields(Row)])
        writer.writeheader()
        writer.writerows(map(asdict, self.rows))
        return text.getvalue().encode(errors="replace")

    def to_figure(self) -> Figure:
        """Plot rate against speed, with error bars of one standard deviation over runs."""
        points = [
            SpeedPoint(
                row.model,
                row.coder,
                row.encode_symbols_per_second,
                row.decode_symbols_per_second,
                row.achieved_bits_per_symbol,
                row.deviation_bits_per_symbol,
            )
            for row in self.rows
        ]
        return plot_size_against_speed(points, self.unit)


def compare_entries(entries: Sequence[Entry], raw_bits_per_symbol: int) -> Comparison:
    """Build a comparison in which repeated runs of one experiment and coder share a row.

    Args:
        entries: At least one entry. The first is the anchor for BD-rates.
        raw_bits_per_symbol: The uncompressed rate. Break-even points are computed against the
            lowest of this rate and the baselines' rates.

    Raises:
        ConfigError: If the entries have different symbol counts.
    """
    first = entries[0]
    for entry in entries:
        if entry.report.result.symbols != first.report.result.symbols:
            raise ConfigError(
                f"{first.path} and {entry.path} read the data as different symbol counts "
                f"({first.report.result.symbols:,} and {entry.report.result.symbols:,}), "
                "so their rates cannot be compared"
            )
    baseline_results = {
        baseline_result.name: baseline_result
        for entry in entries
        for baseline_result in entry.report.baselines
    }
    rates = {
        name: baseline_result.bits_per_symbol for name, baseline_result in baseline_results.items()
    }
    rates["raw storage"] = raw_bits_per_symbol
    baseline = min(rates, key=rates.__getitem__)
    groups: dict[tuple[str, str], list[Entry]] = defaultdict(list)
    names = name_experiments({entry.path: entry.model_file for entry in entries})
    for entry in entries:
        groups[names[entry.path], entry.report.coder].append(entry)
    rows = [
        _build_model_row(name, group, rates[baseline], first.report)
        for (name, _), group in groups.items()
    ]
    rows += [
        Row(name, None, *_aggregate_results([baseline_result]))
        for name, baseline_result in baseline_results.items()
    ]
    return Comparison(rows, baseline, first.report.result.symbols, first.report.unit)


def _build_model_row(
    name: str, group: Sequence[Entry], baseline_bits: float, anchor: Report
) -> Row:
    model_file, reports = group[0].model_file, [entry.report for entry in group]
    saved_bits_per_symbol = baseline_bits - statistics.fmean(
        r.result.bits_per_symbol for r in reports
    )
    stripped_bytes = None if model_file.public_name else len(model_file.strip_weights().to_bytes())
    return Row(
        name,
        reports[0].coder,
        *_aggregate_results([report.result for report in reports]),
        model_bits_per_symbol=_average_known_values(
            report.model_bits_per_symbol for report in reports
        ),
        psnr=_average_known_values(report.extra_fields.get("psnr") for report in reports),
        bd_rate_percent=_average_known_values(
            compute_bd_rate(report.curve, anchor.curve) for report in reports
        ),
        source_bits_per_symbol=reports[0].extra_fields.get("source_bits_per_symbol"),
        parameters=_count_parameters(model_file),
        model_file_bytes=None if model_file.public_name else len(model_file.to_bytes()),
        stripped_model_bytes=stripped_bytes,
        payback_symbols=round(8 * stripped_bytes / saved_bits_per_symbol)
        if stripped_bytes and saved_bits_per_symbol > 0
        else None,
        checkpoints="; ".join(entry.path for entry in group),
    )


def _aggregate_results(results: Sequence[Result]) -> tuple[int, float, float | None, int, int, int]:
    """Return the `Row` fields from `runs` to `decode_symbols_per_second` for `results`."""
    rates = [result.bits_per_symbol for result in results]
    return (
        len(results),
        statistics.fmean(rates),
        statistics.stdev(rates) if len(rates) > 1 else None,
        round(statistics.fmean(result.compressed_bytes for result in results)),
        round(statistics.fmean(result.encode_symbols_per_second for result in results)),
        round(statistics.fmean(result.decode_symbols_per_second for result in results)),
    )


def _count_parameters(model_file: ModelFile) -> int | None:
    parameter_count = FAMILIES[model_file.family].load_engine_class().count_parameters(model_file)
    if parameter_count is not None:
        return parameter_count
    if model_file.float_weights is None:
        return None
    return sum(parameter.numel() for parameter in model_file.float_model().parameters())


def _average_known_values(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None
