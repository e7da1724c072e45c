"""The valid inputs that are mutated: the small golden files, and generated files."""

import gzip
import io
import math
import tempfile
import zlib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from golden import cases, inputs
from image_files import build_bmp, build_png
from PIL import Image, PngImagePlugin

import bitfold
from bitfold.coding.container import Block, Header, Reader, Writer
from bitfold.file_io.arrays import write_array
from bitfold.file_io.content import Content
from bitfold.file_io.directories.stacks import read_directory

_MAX_SYMBOLS = 3000


@dataclass(frozen=True)
class Seed:
    """A golden file of one block."""

    model: str
    blob: bytes
    header: Header
    block: Block
    checksum: int
    side_information: Any
    restored: Any

    @property
    def codec(self):
        return load_codec(self.model)


@cache
def load_codec(model):
    """Load a golden model with one thread, since a forked worker does not inherit threads."""
    return bitfold.load(cases.get_model_path(model), threads=1, allow_import=[cases.OWN_MODULE])


def build_file(header, *blocks):
    """Build a file with valid frame checksums from (block, CRC-32 of its content) pairs."""
    sink = io.BytesIO()
    writer = Writer(sink, header)
    for block, checksum in blocks:
        writer.write_block(block, checksum)
    writer.close()
    return sink.getvalue()


@cache
def load_seeds(model):
    seeds, engine = [], load_codec(model).engine
    for path in sorted((cases.FILES / model).glob("*.bf")):
        blob = path.read_bytes()
        members = Reader(io.BytesIO(blob)).read_members()
        header_block_pairs = [
            (member.header, frame.block) for member in members for frame in member.frames
        ]
        if len(header_block_pairs) != 1:
            continue
        ((header, block),) = header_block_pairs
        symbol_count = math.prod(header.array.shape) if header.array else block.row_count
        if symbol_count > _MAX_SYMBOLS * (1 + engine.lossy):
            continue
        side_information = getattr(cases.CASES[model][path.name], "options", {}).get("given")
        content = restored = load_codec(model).decompress(blob, given=side_information)
        if header.array:
            content = np.ascontiguousarray(restored, load_codec(model).symbol_dtype)
        seeds.append(
            Seed(model, blob, header, block, zlib.crc32(content), side_information, restored)
        )
    return seeds


@cache
def build_stream():
    """Return two members of short coded and stored blocks, and the content of each block."""
    markov = load_codec("markov")
    chunks = [
        inputs.generate_noise(30, index)
        if index % 3 == 1
        else inputs.generate_text(30 + index, index)
        for index in range(6)
    ]
    options = markov.options()
    blocks = [markov.encode_block(np.frombuffer(chunk, np.uint8), options) for chunk in chunks]
    header = markov.build_header(options)
    return [build_file(header, *blocks[:4]), build_file(header, *blocks[4:])], chunks


@cache
def build_records():
    """Return (record, compressed record with checksum) pairs."""
    plain = [record for record in inputs.generate_records() if len(record) < 100]
    return list(zip(plain, load_codec("records").compress_records(plain), strict=True))


@cache
def build_array_files():
    """Return IDX and .npy files, plain and gzipped."""
    stack, encoded_files = inputs.generate_spots(2, 3), []
    for array in (stack, np.asfortranarray(stack.astype(">i2")), stack[0, 0] > 9, stack[0, 0, 0]):
        for version in ((1, 0), (2, 0)):
            np.lib.format.write_array(sink := io.BytesIO(), np.asanyarray(array), version)
            encoded_files.append(sink.getvalue())
    for array in (stack, stack.astype(">i2"), stack.ravel().astype(">i4")):
        write_array(sink := io.BytesIO(), Content(array, "idx"))
        encoded_files += [sink.getvalue()] * 3
    return encoded_files + [gzip.compress(data, mtime=0) for data in encoded_files[::3]]


@cache
def build_directory_content():
    with tempfile.TemporaryDirectory() as temporary_directory:
        inputs.write_image_directory(Path(temporary_directory))
        Image.fromarray(inputs.generate_spots(1)[0]).quantize(3).save(
            Path(temporary_directory, "palette.png")
        )
        return read_directory(temporary_directory)


@cache
def build_image_files():
    """Return small files of each lossless format and mode, with the metadata that it supports."""
    source_image, encoded_files = Image.fromarray(inputs.generate_image(5, 6)), []
    exif, text = Image.Exif(), PngImagePlugin.PngInfo()
    exif[315], exif[34665] = "Nobody", {34855: 400}
    text.add_text("Title", "Ridges")
    metadata = {"dpi": (72, 96), "icc_profile": b"profile", "exif": exif.tobytes(), "pnginfo": text}
    for format, modes in [
        ("PNG", "1 L LA P RGB RGBA"),
        ("TIFF", "1 L P RGBA"),
        ("BMP", "1 L RGB"),
        ("PPM", "1 L RGB"),
    ]:
        for mode in modes.split():
            transparency_options = (
                {"transparency": 1} if format == "PNG" and mode in ("L", "P") else {}
            )
            image = source_image.quantize(4) if mode == "P" else source_image.convert(mode)
            image.save(sink := io.BytesIO(), format, **metadata, **transparency_options)
            encoded_files.append(sink.getvalue())
    return encoded_files


@cache
def list_image_files():
    """Return `build_image_files()`, and files with further layouts and compression schemes."""
    samples = inputs.generate_image(5, 6)
    indices = samples[..., 0] % 4
    encoded_files = [
        build_png(indices, 3, 2, 1, [(b"PLTE", bytes(range(12)))]),
        build_bmp(indices, 4, bytes(range(16))),
        build_bmp(inputs.generate_image(5, 6, 4), is_top_down=True),
        b"P2 #\n2 2 255 1 20 255 0\n",
        b"P1 2 2 0110",
    ]
    for compression in (None, "lzw", "zlib", "packbits"):
        predictor = compression in ("lzw", "zlib")
        for options in ({"rowsperstrip": 2}, {"tile": (16, 16), "byteorder": ">", "bigtiff": True}):
            sink = io.BytesIO()
            tifffile.imwrite(sink, samples, compression=compression, predictor=predictor, **options)
            encoded_files.append(sink.getvalue())
    Image.fromarray(indices > 1).save(sink := io.BytesIO(), "TIFF", compression="group4")
    return [*build_image_files(), *encoded_files, sink.getvalue()]


@cache
def read_model_bytes(model, name):
    return (cases.FILES / model / name).read_bytes()
