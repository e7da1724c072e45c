"""What every benchmark's command shares: DATA, `--parts`, and tables in Markdown."""

import argparse
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from bitfold.evaluation.report import Section, Table

type Part = Callable[[argparse.Namespace], Iterable[Section]]


def create_parser(description: str | None) -> argparse.ArgumentParser:
    """A parser that takes the data directory. A benchmark adds its own options."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "data", type=Path, help="the directory that docs/benchmarks/README.md describes"
    )
    return parser


def run_parts(parser: argparse.ArgumentParser, parts: Sequence[Part]) -> None:
    """Print the tables of the parts that `--parts` names, or else of all."""
    named = {part.__name__.removeprefix("measure_"): part for part in parts}
    parser.add_argument("--parts", nargs="+", choices=named, default=list(named))
    arguments = parser.parse_args()
    for name in arguments.parts:
        for section in named[name](arguments):
            if isinstance(section, Table):
                print(to_markdown(section), end="\n\n", flush=True)


def to_markdown(table: Table) -> str:
    """The title, the table with floats to four digits, and the note."""
    rows = [table.columns, ["---"] * len(table.columns), *table.rows]
    lines = "\n".join(f"| {' | '.join(map(_format_cell, row))} |" for row in rows)
    return "\n\n".join(filter(None, [f"{table.title}:", lines, table.note]))


def _format_cell(value: str | int | float | None) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 1000 else f"{value:.4g}"
