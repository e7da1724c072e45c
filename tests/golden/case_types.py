"""The types of golden case, and the loading of the golden models that they use.

A case has `write(model) -> bytes`, `read(codec, path) -> bool` and the attribute `large`.
"""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import numpy as np
from golden import inputs
from golden.inputs import generate_text
from PIL import Image

import bitfold
from bitfold import cli
from bitfold.coding.store.model_names import read_model

FILES = Path(__file__).parent / "files"
OWN_MODULE = "golden.own_models"
SHIPPED = ("text-1",)


def is_pretrained(model):
    """Return whether the directory of `model` has the layout of a Hugging Face model."""
    return (FILES / model / "config.json").exists()


def get_model_path(model):
    """What `bitfold.load` takes."""
    if model in SHIPPED:
        return f"shipped:{model}"
    return f"hf:{FILES / model}" if is_pretrained(model) else FILES / model / "model.safetensors"


@cache
def load_codec(model):
    file = read_model(get_model_path(model), [OWN_MODULE])
    if is_pretrained(model):  # A header records the library's version, which is no part of coding.
        file = replace(file, public_name=f"hf:{model}, transformers 5.27.1")
    return bitfold.Codec(file, threads=1)


@dataclass(frozen=True)
class Value:
    """Bytes or an array, through `compress` and `decompress`."""

    create_input: Callable
    options: dict = field(default_factory=dict)
    large: bool = False  # Takes seconds, so imitated machines leave it out.

    def write(self, model):
        return load_codec(model).compress(self.create_input(), **self.options)

    def read(self, codec, path):
        restored = codec.decompress(path.read_bytes(), given=self.options.get("given"))
        expected, tolerance = self.create_input(), self.options.get("max_error", 0)
        if isinstance(expected, bytes):
            return restored == expected
        if codec.engine.lossy:
            expected, tolerance = np.load(path.with_suffix(".npy")), 0
        has_same_layout = (restored.shape, restored.dtype) == (expected.shape, expected.dtype)
        return (
            has_same_layout
            and abs(restored.astype(np.int32) - expected).max(initial=0) <= tolerance
        )


@dataclass(frozen=True)
class Members:
    """Two files joined, and an empty one between them."""

    large = False
    parts = (generate_text(300), b"", generate_text(200, 2))

    def write(self, model):
        return b"".join(map(load_codec(model).compress, self.parts))

    def read(self, codec, path):
        return codec.decompress(path.read_bytes()) == b"".join(self.parts)


@dataclass(frozen=True)
class Records:
    """Records have no file format, so each is a line of hexadecimal digits."""

    check: bool
    large = False

    def write(self, model):
        coded = load_codec(model).compress_records(inputs.generate_records(), check=self.check)
        return b"".join(record.hex().encode() + b"\n" for record in coded)

    def read(self, codec, path):
        coded = list(map(bytes.fromhex, path.read_text().splitlines()))
        return codec.decompress_records(coded, check=self.check) == inputs.generate_records()


@dataclass(frozen=True)
class OnDisk:
    """A file or a directory, through the command line."""

    name: str
    create_input: Callable
    embed_model: bool = False
    large = False

    def write(self, model):
        with tempfile.TemporaryDirectory() as directory:
            source, target = Path(directory, self.name), Path(directory, "compressed")
            self.create_input(source)
            flags = ["--embed-model"] * self.embed_model
            _run_command("compress", "-m", get_model_path(model), source, "-o", target, *flags)
            return target.read_bytes()

    def read(self, codec, path):
        with tempfile.TemporaryDirectory() as directory:
            expected, restored = (
                Path(directory, self.name),
                Path(directory, f"restored-{self.name}"),
            )
            self.create_input(expected)
            model = [] if self.embed_model else ["-m", get_model_path(path.parent.name)]
            _run_command("decompress", *model, path, "-o", restored)
            return _read_content(restored) == _read_content(expected)


def _run_command(*tokens):
    assert cli.main([*map(str, tokens), "--quiet"]) == 0


def _read_content(path):
    """What must come back: of an image its samples and metadata, and of other files their bytes."""
    if path.is_dir():
        return {element.name: _read_content(element) for element in path.iterdir()}
    if path.suffix not in (".png", ".bmp", ".pgm"):
        return path.read_bytes()
    with Image.open(path) as image:
        return (
            image.tobytes(),
            image.format,
            image.mode,
            image.size,
            image.palette and image.getpalette(),
            image.info,
        )
