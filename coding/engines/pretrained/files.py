"""Finding a pretrained model's files, in a directory or on the Hugging Face Hub."""

import glob
import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import huggingface_hub
import transformers

from bitfold.errors import InputError, ModelError, get_first_line
from bitfold.file_io.paths import expand_user_path

CONFIG, TOKENIZER = "config.json", "tokenizer.json"
_INDEX = "model.safetensors.index.json"
_STANDARD_SHARD_PATTERNS = "model.safetensors", "model-*-of-*.safetensors"
_SHARD_NAME = re.compile(r"[^/\\:\x00-\x1f]+\.safetensors")  # Neither a path nor a pickle.


def locate_model(location: str) -> tuple[Path, str]:
    """Find a model, and fetch its config, tokenizer and standard shards if it is on the Hub.

    Args:
        location: A directory, `NAME` or `NAME@REVISION`.

    Returns:
        The model's directory, and the name that compressed files record.

    Raises:
        InputError: `location` is not a directory, and cannot be fetched.
    """
    directory = expand_user_path(location)
    if directory.is_dir():
        return directory, f"hf:{directory.resolve().name}"
    snapshot = _download_snapshot(location, [CONFIG, TOKENIZER, *_STANDARD_SHARD_PATTERNS])
    return snapshot, f"hf:{location.partition('@')[0]}@{snapshot.name}"


def find_standard_shards(directory: Path) -> list[Path]:
    """Return the weight files in `directory` that are named as `save_pretrained` names them."""
    return sorted(path for pattern in _STANDARD_SHARD_PATTERNS for path in directory.glob(pattern))


def fetch_indexed_shards(location: str, directory: Path) -> list[Path]:
    """Return the weight files that `model.safetensors.index.json` lists, or none without an index.

    Args:
        location: The argument of `locate_model`. The files are fetched if it is on the Hub.
        directory: The directory that `locate_model` returned.

    Raises:
        InputError: A file cannot be fetched.
        ModelError: The index is malformed, or lists a file that is absent, outside `directory`, or
            not a safetensors file.
    """

    def fetch_files(names: list[str]) -> None:
        if names and not expand_user_path(location).is_dir():
            pinned_location = f"{location.partition('@')[0]}@{directory.name}"
            _download_snapshot(pinned_location, [glob.escape(name) for name in names])

    fetch_files([_INDEX])
    if not (directory / _INDEX).is_file():
        return []
    names = _parse_index((directory / _INDEX).read_bytes(), f"hf:{location}: {_INDEX}")
    fetch_files(names)
    for name in names:
        if not (directory / name).is_file():
            raise ModelError(f"hf:{location} has no {name}, which its {_INDEX} lists")
    return [directory / name for name in names]


def _parse_index(data: bytes, label: str) -> list[str]:
    try:
        names = sorted(set(json.loads(data)["weight_map"].values()))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ModelError(f"{label} is not a JSON object with a weight_map of file names") from error
    for name in names:
        if not (isinstance(name, str) and _SHARD_NAME.fullmatch(name)):
            raise ModelError(
                f"{label} lists the shard {name!r}; expected the name of a .safetensors file in "
                "the model's directory"
            )
    return names


def _download_snapshot(location: str, patterns: list[str]) -> Path:
    repository, _, revision = location.partition("@")
    try:
        with nullcontext() if sys.stderr.isatty() else suppress_logging():
            snapshot = huggingface_hub.snapshot_download(
                repository, revision=revision or None, allow_patterns=patterns
            )
    except Exception as error:  # The hub's client, and the HTTP library under it, have many kinds.
        raise InputError(
            f"hf:{location} is not a directory, and cannot be fetched: {get_first_line(error)}"
        ) from error
    return Path(snapshot)


@contextmanager
def suppress_logging() -> Iterator[None]:
    """Turn off the libraries' progress bars, and their report on loading."""
    logging = transformers.utils.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
