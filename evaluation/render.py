"""Rendering of a report as terminal text, `report.json` and a self-contained `report.html`."""

import base64
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from html import escape
from pathlib import Path
from typing import Any

from bitfold.evaluation.plots import SpeedPoint, build_speed_section, plot_size_against_speed
from bitfold.evaluation.report import AnnotatedText, ImageSection, Report, Section, Table
from bitfold.evaluation.round_trip import Result
from bitfold.file_io.derived_files import write_restricted
from bitfold.file_io.permissions import AccessLimit

_HEATMAP_MAX_BITS = 8  # The cost per byte at which the highlight color saturates.
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 84rem; margin: 2rem auto; padding: 0 1rem;
       color: #0f172a; background: white }
h1 { font-size: 1.4rem; overflow-wrap: anywhere } h2 { font-size: 1.1rem; margin-top: 2rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; display: block;
        overflow-x: auto }
th, td { padding: .25rem .6rem; text-align: right; white-space: nowrap;
         border-bottom: 1px solid #e2e8f0 }
th:first-child, td:first-child { text-align: left }
img { max-width: 100% } p { color: #475569 } p, pre { max-width: 60rem }
pre { white-space: pre-wrap; overflow-wrap: anywhere; font-size: 14px }
"""


def build_sections(report: Report) -> list[Section]:
    """Return the common sections for `report`, followed by its model-specific sections."""
    result, unit = report.result, report.unit
    sections: list[Section] = [build_results_table([result, *report.baselines], unit)]
    if report.model_bits is not None:
        causes = {f"+ {cause}": bits for cause, bits in report.gap_bits.items()}
        rows = {"model": report.model_bits, **causes, "= achieved": 8 * result.compressed_bytes}
        sections.append(
            Table(
                "From the model's estimate to the files",
                ["", f"bits/{unit}", "bytes"],
                [[name, bits / result.symbols, round(bits / 8)] for name, bits in rows.items()],
            )
        )
    if report.baselines:
        speed_points = [
            _to_speed_point(result, report.coder),
            *(_to_speed_point(baseline, None) for baseline in report.baselines),
        ]
        sections.append(build_speed_section(plot_size_against_speed(speed_points, unit)))
    return [*sections, *report.sections]


def build_results_table(results: Sequence[Result], unit: str) -> Table:
    """Tabulate the sizes and speeds of `results`. `unit` is the display name of one symbol."""
    return Table(
        f"{results[0].symbols:,} {unit}s, encoded, decoded and compared",
        ["", "bytes", f"bits/{unit}", f"encode, {unit}s/s", f"decode, {unit}s/s"],
        [
            [
                result.name,
                result.compressed_bytes,
                result.bits_per_symbol,
                round(result.encode_symbols_per_second),
                round(result.decode_symbols_per_second),
            ]
            for result in results
        ],
    )


def to_record(report: Report) -> dict[str, Any]:
    """Return the contents of `report.json` for `report`."""
    symbol_count = report.result.symbols
    return {
        **_to_result_record(report.result),
        "model": report.model,
        "coder": report.coder,
        "unit": report.unit,
        "model_bits_per_symbol": report.model_bits_per_symbol,
        "gap_bits_per_symbol": {
            name: bits / symbol_count for name, bits in report.gap_bits.items()
        },
        "parts_bits_per_symbol": {
            name: bits / symbol_count for name, bits in report.parts_bits.items()
        },
        **report.extra_fields,
        "peers": {baseline.name: _to_result_record(baseline) for baseline in report.baselines},
    }


def write_report(
    directory: Path, limit: AccessLimit, title: str, sections: Sequence[Section], record: Any
) -> None:
    """Write `report.json` and `report.html`.

    Args:
        directory: The existing output directory.
        limit: The widest access permissions that the files may have.
        title: The title of the HTML page.
        sections: The contents of the HTML page.
        record: The JSON-serializable contents of `report.json`. Non-finite floats become null.

    Raises:
        OutputError: If a file cannot be written.
    """
    pages = {
        "report.json": json.dumps(_replace_non_finite(record), indent=2, allow_nan=False) + "\n",
        "report.html": to_html(title, sections),
    }
    for name, text in pages.items():
        with write_restricted(directory / name, limit) as file:
            file.write(text.encode(errors="replace"))


def to_text(sections: Iterable[Section]) -> str:
    """Format the tables among `sections` as aligned text. Other sections are omitted."""
    blocks = []
    for table in (section for section in sections if isinstance(section, Table)):
        rows = [
            list(table.columns),
            *([_format_cell(value) for value in row] for row in table.rows),
        ]
        first_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = [
            "  ".join([row[0].ljust(first_width), *map(str.rjust, row[1:], widths)]) for row in rows
        ]
        blocks.append("\n".join([table.title, *lines, *filter(None, [table.note])]))
    return "\n\n".join(blocks)


def to_html(title: str, sections: Iterable[Section]) -> str:
    """Return a self-contained HTML page with `title` and `sections`.

    All text is escaped, and the content security policy blocks scripts.
    """
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    return (
        f'<!doctype html>\n<html lang="en"><meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        f'<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{escape(title)}</title><style>{_STYLE}</style>\n<h1>{escape(title)}</h1>\n"
        + "".join(
            f"<h2>{escape(section.title)}</h2>\n{_render_section(section)}\n"
            for section in sections
        )
        + "</html>\n"
    )


def _to_speed_point(result: Result, coder: str | None) -> SpeedPoint:
    speeds = result.encode_symbols_per_second, result.decode_symbols_per_second
    return SpeedPoint(result.name, coder, *speeds, result.bits_per_symbol)


def _render_section(section: Section) -> str:
    if isinstance(section, AnnotatedText):
        note = (
            f"From white, for no bits, to full orange, for {_HEATMAP_MAX_BITS} bits a byte or more."
        )
        spans = _render_annotated_text(section)
        return f"<p>{note} Point at a character for its cost.</p><pre>{spans}</pre>"
    note = f"<p>{escape(section.note)}</p>" if section.note else ""
    if isinstance(section, ImageSection):
        source = f"data:image/png;base64,{base64.b64encode(section.png).decode()}"
        return f'<img src="{source}" alt="{escape(section.title)}">{note}'
    head = "".join(f"<th>{escape(column)}</th>" for column in section.columns)
    rows = (
        "".join(f"<td>{escape(_format_cell(value))}</td>" for value in row) for row in section.rows
    )
    return f"<table><tr>{head}</tr>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>{note}"


def _render_annotated_text(sample: AnnotatedText) -> str:
    spans, offset = [], 0
    for character in sample.text.decode(errors="surrogateescape"):
        raw = character.encode(errors="surrogateescape")
        bits = float(sum(sample.bits[offset : offset + len(raw)]))
        offset += len(raw)
        displayed = character if character.isprintable() or character in "\n\t" else "·"
        color = f"rgba(249,115,22,{min(1, bits / len(raw) / _HEATMAP_MAX_BITS):.2f})"
        spans.append(
            f'<span style="background:{color}" title="{bits:.2f} bits">{escape(displayed)}</span>'
        )
    return "".join(spans)


def _format_cell(value: str | int | float | None) -> str:
    if value is None:
        return "-"
    if isinstance(value, str):
        return value
    return f"{value:.4f}" if isinstance(value, float) else f"{value:,}"


def _to_result_record(result: Result) -> dict[str, Any]:
    return asdict(result) | {
        "achieved_bits_per_symbol": result.bits_per_symbol,
        "encode_symbols_per_second": result.encode_symbols_per_second,
        "decode_symbols_per_second": result.decode_symbols_per_second,
    }


def _replace_non_finite(value: Any) -> Any:
    """Recursively replace infinity and NaN, which JSON cannot represent, with None."""
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_non_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
