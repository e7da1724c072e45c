"""Selects the coder of an input whose caller named none. The device never takes part."""

import io
from dataclasses import replace
from typing import Any, BinaryIO, cast

from bitfold.coding.coders import PARALLEL_ANS
from bitfold.coding.container import read_up_to
from bitfold.coding.engine import Engine, Options
from bitfold.file_io.content import Content

MIN_PARALLEL_SYMBOLS = 8_000_000


def get_default_coder(engine: Engine, symbol_count: int) -> str:
    """Return the coder of an input of `symbol_count` symbols, or bytes for a model of bytes."""
    is_large = symbol_count >= MIN_PARALLEL_SYMBOLS
    return PARALLEL_ANS if is_large and PARALLEL_ANS in engine.coders else engine.coders[0]


def is_selectable(coder: str, options: Options) -> bool:
    """Return whether `select_coder` gives `coder` under `options`, for an input of some size."""
    return coder == options.coder or (options.is_default_coder and coder == PARALLEL_ANS)


def select_coder(
    engine: Engine, source: BinaryIO | Content, options: Options, *, codes_bytes: bool
) -> tuple[BinaryIO | Content, Options]:
    """Return a source to use instead of `source`, and options with the final coder.

    A stream has no known size, so up to `MIN_PARALLEL_SYMBOLS` bytes of it are read ahead if
    `codes_bytes`, the flag of the engine's adapter, is true.
    """
    if not options.is_default_coder or PARALLEL_ANS not in engine.coders:
        return source, options
    symbol_count = 0
    if isinstance(source, Content):
        symbol_count = source.symbols.size
    elif codes_bytes:
        prefix = read_up_to(source, MIN_PARALLEL_SYMBOLS)
        symbol_count = len(prefix)
        has_ended = symbol_count < MIN_PARALLEL_SYMBOLS
        source = io.BytesIO(prefix) if has_ended else cast(BinaryIO, _JoinedStream(prefix, source))
    coder = get_default_coder(engine, symbol_count)
    return source, replace(options, coder=coder, is_default_coder=False)


class _JoinedStream:
    """Reads `prefix`, and then the rest of `stream`."""

    def __init__(self, prefix: bytes, stream: BinaryIO) -> None:
        self._prefix, self._stream = io.BytesIO(prefix), stream

    def read(self, size: int) -> Any:
        return self._prefix.read(size) or self._stream.read(size)
