"""The source format `image_file` with each container, and array files with extra bytes."""

import io
import struct
import tempfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from golden.case_types import get_model_path
from golden.inputs import generate_image
from image_files import build_bmp, build_png, build_tiff, list_png_chunks
from PIL import Image

from bitfold import cli
from bitfold.coding.container import Reader


@dataclass(frozen=True)
class ExactFile:
    """A file through the command line. `describe` selects what must be equal afterwards."""

    build: Callable
    describe: Callable = bytes
    large = False

    def write(self, model):
        compressed = run_command("compress", model, self.build())
        assert Reader(io.BytesIO(compressed)).read_header()[0].array, "the file was coded as bytes"
        return compressed

    def read(self, codec, path):
        restored = run_command("decompress", path.parent.name, path.read_bytes())
        return self.describe(restored) == self.describe(self.build())


def run_command(command, model, data):
    with tempfile.TemporaryDirectory() as directory:
        source, target = Path(directory, "input"), Path(directory, "output")
        source.write_bytes(data)
        arguments = [command, "-m", get_model_path(model), source, "-o", target, "--quiet"]
        assert cli.main(list(map(str, arguments))) == 0
        return target.read_bytes()


def describe_png(data):
    with Image.open(io.BytesIO(data)) as image:
        return list_png_chunks(data), image.tobytes()


def describe_tiff(data):
    with Image.open(io.BytesIO(data)) as image:
        tags = {tag: value for tag, value in image.tag_v2.items() if tag not in (273, 279)}
        return tags, image.tobytes()


RGB = generate_image(29, 31)
GRAY = RGB[..., 0]
PALETTE = bytes(index * 89 % 256 for index in range(48))


def build_palette_bmp():
    return (
        build_bmp(generate_image(41, 43)[..., 0] // 16, 4, PALETTE + PALETTE[:16], gap=b"gap")
        + b"end"
    )


def build_plain_pgm():
    rows = (b" ".join(b"%3d" % value for value in row) for row in GRAY)
    return b"P2\n# 100%\n31 29\n255\n" + b"\n".join(rows)


def build_planar_tiles():
    tiles = np.pad(RGB, [(0, 3), (0, 1), (0, 0)], mode="edge").transpose(2, 0, 1)
    tags = [(262, 3, 1, 2), (277, 3, 1, 3), (284, 3, 1, 2), (322, 3, 1, 32), (323, 3, 1, 32)]
    offsets = struct.pack("<3I", 8, 8 + 1024, 8 + 2048)
    return build_tiff(RGB.shape, tiles.tobytes(), [*tags, (324, 4, 3, None)], offsets)


def build_deflated_tiff():
    strip = zlib.compress(np.diff(GRAY, prepend=np.uint8(0)).tobytes(), 0)
    tags = [(259, 3, 1, 8), (262, 3, 1, 0), (270, 2, 8, None), (317, 3, 1, 2)]
    return build_tiff(GRAY.shape, strip, tags, b"unit=cm\0")


def build_interlaced_png():
    before, after = [(b"PLTE", PALETTE), (b"prVt", b"\1")], [(b"tEXt", b"Title\0Ridges")]
    return build_png(generate_image(41, 43)[..., 0] // 16, 3, 4, 1, before, after)


def build_npy_with_trailer():
    np.save(file := io.BytesIO(), GRAY[:9, :8].copy().view(bool))
    return file.getvalue() + b"trailer"


CASES = {
    "photo": {
        "file-bgr-bmp.bf": ExactFile(lambda: build_bmp(np.dstack([RGB, GRAY * 0]))),
        "file-palette-bmp.bf": ExactFile(build_palette_bmp),
        "file-plain-pgm.bf": ExactFile(build_plain_pgm),
        "file-planar-tiff.bf": ExactFile(build_planar_tiles),
        "file-deflated-tiff.bf": ExactFile(build_deflated_tiff, describe_tiff),
        "file-interlaced-png.bf": ExactFile(build_interlaced_png, describe_png),
        "file-npy-trailer.bf": ExactFile(build_npy_with_trailer),
    }
}
DECODE_ONLY = dict.fromkeys(
    ["photo/metadata.bf", "photo/palette.bf"], "A lossless image has the form `image_file`."
)
THROUGH_LIBRARIES = {f"photo/{name}" for name in CASES["photo"]}  # Their details are deflated.
