"""`bitfold info`: describes a model or a compressed file."""

import argparse
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bitfold.coding.container import MAGIC, Member, Reader
from bitfold.coding.store.model_file import ModelFile
from bitfold.coding.store.model_names import (
    MODEL_HEAD_BYTES,
    is_model_head,
    is_public_name,
    read_model,
    read_model_stream,
)
from bitfold.coding.store.run_directory import EXPORT_NAME
from bitfold.commands.diagnostics import (
    FAILURE_STATUS,
    escape_control_characters,
    print_file_diagnostic,
)
from bitfold.commands.input_streams import open_input
from bitfold.commands.jobs import Job
from bitfold.commands.options import STANDARD_STREAM, add_import_option
from bitfold.errors import BitfoldError, InputError

type Properties = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `bitfold info` to `parser`."""
    parser.add_argument("files", nargs="+", metavar="FILE", help="models, runs or compressed files")
    parser.add_argument("--json", action="store_true", help="print each as one line of JSON")
    add_import_option(parser)


def run(arguments: argparse.Namespace) -> int:
    """Describe every member of every file in `arguments`, and return the exit status."""
    status = 0
    for name in arguments.files:
        try:
            descriptions = list(_describe_file(name, arguments.allow_import))
        except (BitfoldError, OSError) as error:
            print_file_diagnostic(name, error)
            status = FAILURE_STATUS
            continue
        for properties in descriptions:
            print(
                json.dumps({"file": name, **properties})
                if arguments.json
                else _format_properties(name, properties)
            )
    return status


def _describe_file(name: str, allow_import: list[str]) -> Iterator[Properties]:
    if Path(name).is_dir():
        name = str(Path(name, EXPORT_NAME))
        if not Path(name).exists():
            raise InputError(f"it is a directory without a {EXPORT_NAME}: name the files in it")
    if not is_public_name(name):
        job = Job(None if name == STANDARD_STREAM else Path(name), None)
        with open_input(job) as (stream, status):
            reader = Reader(stream)
            head, is_stream = reader.peek(MODEL_HEAD_BYTES), status is None or not job.source
            if is_stream and is_model_head(head) and not head.startswith(MAGIC):
                yield _describe_model(read_model_stream(head, stream, allow_import))
                return
            if is_stream or head.startswith(MAGIC):
                start = 0
                for member in reader.read_members():
                    yield _describe_member(member, reader, start)
                    start = reader.position
                return
    yield _describe_model(read_model(name, allow_import))


def _describe_member(member: Member, reader: Reader, start: int) -> Properties:
    header, layout = member.header, member.header.array
    blocks = [(frame.block.row_count, frame.block.is_stored) for frame in member.frames]
    properties: Properties = {
        "kind": "compressed file",
        "model": header.model_label,
        "coder": header.coder,
        "content": "bytes" if layout is None else layout.source_format,
    }
    if layout is not None:
        properties |= {"shape": list(layout.shape), "dtype": layout.dtype.name}
    if header.max_error:
        properties["max_error"] = header.max_error
    levels = {"quality": header.quality, "psnr": header.psnr}
    properties |= {name: level for name, level in levels.items() if level is not None}
    if header.model:
        properties["embedded_model_bytes"] = len(header.model)
    symbol_count = (
        sum(row_count for row_count, _ in blocks) if layout is None else math.prod(layout.shape)
    )
    size = reader.position - start
    properties |= {
        "lossless": not header.approximate,
        "blocks": len(blocks),
        "stored_blocks": sum(is_stored for _, is_stored in blocks),
        "symbols": symbol_count,
        "compressed_bytes": size,
    }
    return properties | (
        {"bits_per_symbol": round(8 * size / symbol_count, 4)} if symbol_count else {}
    )


def _describe_model(model_file: ModelFile) -> Properties:
    properties: Properties = {
        "kind": "model",
        "identity": model_file.identity.hex(),
        "family": model_file.family,
        "revision": model_file.revision,
        "class": model_file.model_class,
        "name": model_file.public_name,
        "arguments": model_file.arguments,
        "frozen_bytes": sum(array.nbytes for array in model_file.frozen.values()),
        "float_weights": sum(array.size for array in (model_file.float_weights or {}).values()),
    }
    return {key: value for key, value in properties.items() if value not in (None, "")}


def _format_properties(name: str, properties: Properties) -> str:
    lines = [name]
    for key, value in properties.items():
        text = value if isinstance(value, str) else json.dumps(value)
        lines.append(f"  {key.replace('_', ' '):<22}{text}")
    return "\n".join(map(escape_control_characters, lines))
