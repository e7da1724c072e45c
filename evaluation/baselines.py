"""General-purpose baseline compressors, each at its strongest commonly used setting."""

import bz2
import contextlib
import functools
import gzip
import lzma
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from bitfold.errors import BitfoldError, ConfigError
from bitfold.evaluation.round_trip import Result, RoundTrip, measure_round_trip

# The `peers` config value: True for all installed baselines, False for none, or a list of names.
type BaselineSelection = bool | Sequence[str]

_DICTIONARY_BYTES = 112_640  # zstd's default.
_ZSTD_LEVEL = 19


@dataclass(frozen=True)
class BaselineCodec:
    """A baseline compressor that encodes each input independently.

    Attributes:
        name: The codec name, optionally followed by a space and its settings.
        encode: Maps one input, bytes or an array, to compressed bytes.
        decode: Maps the return value of `encode` to the decoded input.
        max_error: The maximum absolute error per symbol, or None if the error is unbounded.
    """

    name: str
    encode: Callable[[Any], bytes]
    decode: Callable[[Any], Any]
    max_error: int | None = 0

    def run_round_trip(self, inputs: Sequence[Any]) -> RoundTrip:
        """Encode, decode and verify each of `inputs`; see `measure_round_trip` for the errors."""
        return measure_round_trip(
            self.name,
            lambda inputs: [self.encode(data) for data in inputs],
            lambda blobs: [self.decode(blob) for blob in blobs],
            inputs,
            self.max_error,
        )


class _Named(Protocol):
    @property
    def name(self) -> str: ...


def select_baselines[NamedT: _Named](
    baselines: Iterable[NamedT], selection: BaselineSelection
) -> list[NamedT]:
    """Return the `baselines` that `selection` names, in their original order.

    Args:
        baselines: Objects with a `name` attribute.
        selection: True for all, False for none, or codec names. Matching ignores case,
            punctuation and the settings that follow a codec name.

    Raises:
        ConfigError: If a name in `selection` matches no baseline.
    """
    if isinstance(selection, bool):
        return list(baselines) if selection else []
    keyed = [(_normalize_name(baseline.name), baseline) for baseline in baselines]
    known_keys = dict.fromkeys(key for key, _ in keyed)
    for name in selection:
        if _normalize_name(name) not in known_keys:
            raise ConfigError(
                f"peers: unknown baseline {name!r}; expected one of those installed for this data: "
                f"{', '.join(known_keys)}"
            )
    return [baseline for key, baseline in keyed if key in map(_normalize_name, selection)]


def run_baselines(baselines: Iterable[BaselineCodec], inputs: Sequence[Any]) -> list[Result]:
    """Return the round-trip result of each of `baselines` on the same `inputs`."""
    return [baseline.run_round_trip(inputs).result for baseline in baselines]


def run_on_packed_arrays(
    baselines: Iterable[BaselineCodec], arrays: Sequence[np.ndarray], dtype: np.dtype[Any]
) -> list[Result]:
    """Run byte-oriented `baselines` on `arrays`, each serialized in C order as `dtype`.

    The rates and speeds in the results are per array element, not per serialized byte.
    """
    packed = [array.astype(dtype, copy=False).tobytes() for array in arrays]
    symbol_count = sum(array.size for array in arrays)
    return [replace(result, symbols=symbol_count) for result in run_baselines(baselines, packed)]


def list_byte_baselines() -> list[BaselineCodec]:
    """Return gzip, bzip2 and xz, plus zstd, brotli, PPMd and zpaq if they are installed."""
    partial = functools.partial
    baselines = [
        BaselineCodec("gzip -9", partial(gzip.compress, mtime=0), gzip.decompress),
        BaselineCodec("bzip2 -9", bz2.compress, bz2.decompress),
        BaselineCodec(
            "xz -9e", partial(lzma.compress, preset=9 | lzma.PRESET_EXTREME), lzma.decompress
        ),
    ]
    try:
        from compression import zstd  # Absent from a Python that was built without libzstd.

        baselines.append(
            BaselineCodec("zstd -19", partial(zstd.compress, level=_ZSTD_LEVEL), zstd.decompress)
        )
    except ImportError:
        baselines += _find_program_baseline("zstd", "-19")
    try:
        import brotli

        baselines.append(BaselineCodec("brotli -11", brotli.compress, brotli.decompress))
    except ImportError:
        baselines += _find_program_baseline("brotli", "--best")
    with contextlib.suppress(ImportError):
        import pyppmd

        settings: dict[str, Any] = {"max_order": 6, "mem_size": 256 << 20, "variant": "I"}
        encode = partial(pyppmd.compress, **settings)
        decode = partial(pyppmd.decompress, **settings)
        baselines.append(BaselineCodec("PPMd order 6", encode, decode))
    if shutil.which("zpaq"):
        baselines.append(BaselineCodec("zpaq -m5", _encode_zpaq, _decode_zpaq))
    return baselines


def list_record_baselines(training_records: Sequence[bytes]) -> list[BaselineCodec]:
    """Return zstd baselines for short records, at level 19 with minimal frame headers.

    The first uses no dictionary. The second uses a dictionary trained on `training_records`, and is
    omitted if there are too few of them. The list is empty if Python has no zstd module.
    """
    try:
        from compression import zstd
    except ImportError:
        return []
    dictionaries: dict[str, zstd.ZstdDict | None] = {"zstd -19": None}
    with contextlib.suppress(zstd.ZstdError, ValueError):  # Too few records to train on.
        trained_dictionary = zstd.train_dict(training_records, _DICTIONARY_BYTES)
        dictionaries["zstd -19 with a dictionary"] = zstd.finalize_dict(  # Optimizes for the level.
            trained_dictionary, training_records, _DICTIONARY_BYTES, _ZSTD_LEVEL
        )
    parameter = zstd.CompressionParameter
    options: dict[int, int] = {parameter.compression_level: _ZSTD_LEVEL, parameter.dict_id_flag: 0}
    return [
        BaselineCodec(
            name,
            functools.partial(
                zstd.ZstdCompressor(options=options, zstd_dict=dictionary).compress,
                mode=zstd.ZstdCompressor.FLUSH_FRAME,
            ),
            functools.partial(zstd.decompress, zstd_dict=dictionary),
        )
        for name, dictionary in dictionaries.items()
    ]


def convert_file(data: bytes, source: str, target: str, *command: str) -> bytes:
    """Run a file-to-file program in a temporary directory and return its output file's bytes.

    Args:
        data: The contents of the input file.
        source: The name of the input file.
        target: The name of the file that the program writes.
        *command: The program and its arguments.

    Raises:
        BitfoldError: If the program exits with a non-zero status.
    """
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, source).write_bytes(data)
        _run_program(*command, directory=directory)
        return Path(directory, target).read_bytes()


def _run_program(*command: str, data: bytes = b"", directory: str | None = None) -> bytes:
    """Run `command` in `directory` with `data` as standard input; return its standard output."""
    process = subprocess.run(command, input=data, capture_output=True, cwd=directory, check=False)
    if process.returncode:
        message = " ".join(process.stderr.decode(errors="replace").split())
        raise BitfoldError(f"{command[0]} failed with status {process.returncode}: {message}")
    return process.stdout


def _normalize_name(name: str) -> str:
    """Return the lookup key of `name`, without settings: `xz`, `jpeg`, `jpegls`, `jpegxl`."""
    codec = name.lower().replace("jpeg xl", "jpegxl").partition(" ")[0]
    return re.sub(r"[\W_]", "", codec)


def _find_program_baseline(program: str, level: str) -> list[BaselineCodec]:
    if not shutil.which(program):
        return []
    return [
        BaselineCodec(
            f"{program} {level}",
            lambda data: _run_program(program, "-c", level, data=data),
            lambda blob: _run_program(program, "-dc", data=blob),
        )
    ]


def _encode_zpaq(data: bytes) -> bytes:
    return convert_file(data, "d", "a.zpaq", "zpaq", "add", "a.zpaq", "d", "-m5", "-noattributes")


def _decode_zpaq(blob: bytes) -> bytes:
    return convert_file(blob, "a.zpaq", "d", "zpaq", "extract", "a.zpaq")
