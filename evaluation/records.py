"""Evaluation of a records model. Each line is compressed separately, with its checksum."""

from dataclasses import replace

from bitfold.coding.codec import Codec
from bitfold.coding.engines.records import RecordsEngine
from bitfold.coding.engines.records.engine import CHECKSUM_BYTES
from bitfold.errors import ConfigError
from bitfold.evaluation.baselines import list_record_baselines, run_baselines, select_baselines
from bitfold.evaluation.measure import CODEC_NAME
from bitfold.evaluation.report import Report, Table
from bitfold.evaluation.request import EvaluationRequest
from bitfold.evaluation.round_trip import measure_round_trip
from bitfold.file_io.lines import read_lines

_DICTIONARY_SAMPLE_COUNT = 100_000  # About zstd's recommendation for its default dictionary size.


def evaluate_codec(codec: Codec, request: EvaluationRequest) -> Report:
    """Compress each line of `request.test`, without its line ending, with `codec` and zstd.

    Raises:
        ConfigError: If `request.test` is not a path, or a requested baseline is unavailable.
        InputError: If the test data is unreadable or empty.
    """
    assert isinstance(codec.engine, RecordsEngine)
    if not isinstance(request.test, str):
        raise ConfigError(
            "data.test must be a path to files with one record per line for a records model, "
            f"not {type(request.test).__name__}"
        )
    coder, records = codec.options(coder=request.coder).coder, list(read_lines(request.test))
    baselines = select_baselines(
        list_record_baselines(_sample_records(request.train)), request.baselines
    )

    codec.decompress_records(codec.compress_records(records[:1]))  # Compile before timing.
    result = measure_round_trip(
        CODEC_NAME, codec.compress_records, codec.decompress_records, records
    ).result
    model_bits, gap = None, {}
    if codec.file.float_weights is not None:
        estimate = codec.engine.estimate_records_rate(codec.file.float_model(), records)
        model_bits, checksum_bits = estimate.model_bits, 8.0 * CHECKSUM_BYTES * len(records)
        gap = {
            "rounding": estimate.rounded_bits - model_bits,
            "coder": 8 * result.compressed_bytes - checksum_bits - estimate.rounded_bits,
            "check": checksum_bits,
        }
    report = Report(codec.name, coder, result, model_bits, gap, unit="byte")
    report = replace(
        report, baselines=run_baselines(baselines, records), extra_fields={"records": len(records)}
    )
    record_count = len(records)
    table = Table(
        f"{record_count:,} records of {result.symbols / record_count:.1f} bytes on average",
        ("", "bytes a record", "encoded a second", "decoded a second"),
        [
            (
                entry.name,
                entry.compressed_bytes / record_count,
                round(record_count / entry.encode_seconds),
                round(record_count / entry.decode_seconds),
            )
            for entry in (result, *report.baselines)
        ],
        "" if request.train else "Set data.train to compare with zstd and a trained dictionary.",
    )
    return replace(report, sections=[table])


def _sample_records(pattern: str | None) -> list[bytes]:
    """Return evenly spaced lines of the files that match `pattern`, for dictionary training."""
    if pattern is None:
        return []
    stride = 1 + sum(1 for _ in read_lines(pattern)) // _DICTIONARY_SAMPLE_COUNT
    return [line for index, line in enumerate(read_lines(pattern)) if index % stride == 0]
