"""Data classes for evaluation results. The `render` module formats them as text, JSON or HTML."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from bitfold.evaluation.curves import RateDistortionPoint
from bitfold.evaluation.round_trip import Result


@dataclass(frozen=True)
class Table:
    """A report section with rows of cells. Floats are shown to four decimals and None as a dash."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str | int | float | None]]
    note: str = ""


@dataclass(frozen=True)
class ImageSection:
    """A report section with a PNG image. Only the HTML report includes it."""

    title: str
    png: bytes
    note: str = ""


@dataclass(frozen=True)
class AnnotatedText:
    """A report section with `text` and the cost in `bits` of each byte. Only HTML includes it."""

    title: str
    text: bytes
    bits: Sequence[float]


type Section = Table | ImageSection | AnnotatedText


@dataclass(frozen=True)
class Report:
    """The evaluation of one model and coder on one data set.

    Attributes:
        model: The model's display name.
        coder: The entropy coder's name.
        result: The measured size and timings.
        model_bits: The model's estimate of the total size, or None without float weights.
        gap_bits: The actual size minus `model_bits`, in bits, by cause.
        parts_bits: `RateEstimate.parts` summed over all blocks.
        unit: The display name of one symbol, such as "byte", "pixel" or "sub-pixel".
        baselines: The results of the baseline codecs on the same data.
        curve: The rate–distortion curve of a lossy model.
        sections: Model-specific tables and figures.
        extra_fields: Additional top-level entries of `report.json`.
    """

    model: str
    coder: str
    result: Result
    model_bits: float | None
    gap_bits: Mapping[str, float]
    parts_bits: Mapping[str, float] = field(default_factory=dict)
    unit: str = "symbol"
    baselines: Sequence[Result] = ()
    curve: Sequence[RateDistortionPoint] = ()
    sections: Sequence[Section] = ()
    extra_fields: Mapping[str, Any] = field(default_factory=dict)

    @property
    def model_bits_per_symbol(self) -> float | None:
        """`model_bits` divided by the symbol count, or None without float weights."""
        return None if self.model_bits is None else self.model_bits / self.result.symbols
