"""Decomposition of the achieved rate for data sampled from a known source."""

from dataclasses import replace

from bitfold.evaluation.report import Report, Table


def add_rate_breakdown(report: Report, source_bits: float) -> Report:
    """Return `report` with its rate split into entropy, modeling error and coding overhead.

    Args:
        report: The report on a sample of the source.
        source_bits: The information content of that sample under the true source, in bits. Its
            expectation is the entropy, and the model's expected excess is KL(source ‖ model).
    """
    result, model_rate = report.result, report.model_bits_per_symbol
    entropy = source_bits / result.symbols
    kl = None if model_rate is None else model_rate - entropy
    overhead = None if model_rate is None else result.bits_per_symbol - model_rate
    table = Table(
        "From the source to the files",
        ["", f"bits/{report.unit}"],
        [
            ["entropy of the source, on this sample", entropy],
            ["+ modelling error (KL)", kl],
            ["+ coding overhead", overhead],
            ["= achieved", result.bits_per_symbol],
        ],
    )
    extra_fields = {
        "source_bits_per_symbol": entropy,
        "kl_bits_per_symbol": kl,
        "overhead_bits_per_symbol": overhead,
    }
    return replace(
        report,
        sections=[table, *report.sections],
        extra_fields={**report.extra_fields, **extra_fields},
    )
