"""The source format `image_file` keeps every byte. libpng and tifffile are the references."""

import io
import itertools
import random
import struct
import zlib
from dataclasses import replace

import imagecodecs
import numpy as np
import pytest
import tifffile
from image_files import build_bmp, build_png, build_png_chunks, build_tiff, list_png_chunks
from PIL import Image

from bitfold.errors import DamagedFileError, InputError
from bitfold.file_io.content import Content
from bitfold.file_io.images import (
    UnsupportedImageError,
    join_image_file,
    read_samples,
    split_image_file,
    translate_metadata,
    write_image,
)
from bitfold.file_io.images.png_container import PngContainer

RGBA = np.random.default_rng(0).integers(256, size=(21, 37, 4), dtype=np.uint8)
RGB, GRAY = RGBA[..., :3].copy(), RGBA[..., 0].copy()
PALETTE = np.array([[250, 250, 0], [0, 0, 9], [0, 200, 0], [90, 0, 0]], np.uint8)
INDICES = GRAY % 4
RANKS = np.array([3, 0, 2, 1], np.uint8)[INDICES]
BMP_PALETTE = np.pad(PALETTE[:, ::-1], [(0, 0), (0, 1)], constant_values=7).tobytes()
COLOR_MAP = np.pad(PALETTE.T.astype(np.uint16) * 256 + 5, [(0, 0), (0, 252)], constant_values=65535)
EXTRA_TAGS = [(65000, "s", 0, "é".encode(), True), (33550, "d", 2, (0.1, 30.0), True)]


def write_tiff(samples, **options):
    options = {"resolution": (250, 250), "resolutionunit": 3, "extratags": EXTRA_TAGS} | options
    tifffile.imwrite(file := io.BytesIO(), samples, **options)
    return file.getvalue()


def save_image(samples, format, **options):
    Image.fromarray(samples).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def format_numbers(values, separator):
    return separator.join(b"%d" % value for value in values.ravel())


def split_and_join(data, expected_samples, **options):
    content = split_image_file(data, **options)
    np.testing.assert_array_equal(content.symbols, expected_samples, strict=True)
    return join_image_file(content)


BITS = GRAY % 2
UNCOMPRESSED = {
    "BMP with a gap": (build_bmp(RGB[..., ::-1], gap=b"gap"), RGB),
    "top-down BMP": (build_bmp(RGB[..., ::-1], is_top_down=True), RGB),
    "BMP with undeclared alpha": (build_bmp(RGBA[..., [2, 1, 0, 3]]), RGBA),
    "BMP with unused bytes": (build_bmp(np.dstack([RGB[..., ::-1], GRAY * 0 + 9])), RGB),
    "4-bit BMP": (build_bmp(INDICES, 4, BMP_PALETTE), RANKS),
    "BMP index outside the palette": (
        build_bmp(GRAY, 8, bytes(4) + b"\1\1\1\0"),
        GRAY,
    ),
    "Pillow's BMP": (save_image(RGB, "BMP"), RGB),
    "PGM with comments": (b"P5#a\r 37\t#b 5\n21 255#c\n" + GRAY.tobytes(), GRAY),
    "PPM with a low maximum": (b"P6 37 21 15\n" + (RGB % 16).tobytes(), RGB % 16),
    "PBM with set padding bits": (
        b"P4 37 21\n" + np.packbits(np.hstack([BITS, BITS[:, :3]]), axis=1).tobytes(),
        255 - 255 * BITS,
    ),
    "plain PBM": (b"P1 37 21\n" + format_numbers(BITS, b""), 255 - 255 * BITS),
    "plain PPM": (b"P3\n#1%\n37 21 255\n" + format_numbers(RGB, b" \n"), RGB),
    "TIFF in strips": (write_tiff(RGB, rowsperstrip=4), RGB),
    "big-endian BigTIFF": (write_tiff(RGBA, byteorder=">", bigtiff=True), RGBA),
    "planar tiles": (
        write_tiff(RGB.transpose(2, 0, 1), photometric="rgb", planarconfig=2, tile=(16, 16)),
        RGB,
    ),
    "WhiteIsZero": (write_tiff(GRAY, photometric="miniswhite"), 255 - GRAY),
    "16-bit color map": (write_tiff(INDICES, colormap=COLOR_MAP, byteorder=">"), RANKS),
    "FillOrder 2": (
        build_tiff(
            GRAY.shape,
            np.packbits(BITS, axis=1, bitorder="little").tobytes(),
            [(258, 3, 1, 1), (266, 3, 1, 2)],
        ),
        255 * BITS,
    ),
    "frames after one IFD": (build_tiff((7, 37), GRAY.tobytes(), [(279, 4, 1, 259)]), GRAY[:7]),
    "malformed tags": (
        build_tiff(GRAY.shape, GRAY.tobytes(), [(34665, 4, 1, 10**6), (50000, 99, 1, 0)]),
        GRAY,
    ),
}


@pytest.mark.parametrize("name", UNCOMPRESSED)
@pytest.mark.parametrize("trailer", [b"", b"\nunit=%s\xff"])
def test_an_uncompressed_file_round_trips_byte_for_byte(name, trailer):
    data, samples = UNCOMPRESSED[name]
    assert split_and_join(data + trailer, samples) == data + trailer


def test_metadata_size_does_not_grow_with_the_sample_count():
    samples = np.tile(RGB, (20, 20, 1))[:, 1:]
    for format, max_size in {"PNG": 5, "PPM": 70, "BMP": 110, "TIFF": 200}.items():
        assert len(split_image_file(save_image(samples, format)).metadata) <= max_size


CHUNKS_BEFORE = [(b"prVt", b"\0\1"), (b"gAMA", bytes([0, 0, 177, 143])), (b"tEXt", b"dpi\0high")]
CHUNKS_AFTER = [(b"tEXt", b"dpi\0high"), (b"prVT", b""), (b"tIME", b"\7\xe0\1\1\0\0\0")]
PNG_FORMATS = [(0, 1), (0, 2), (0, 4), (0, 8), (2, 8), (3, 2), (3, 8), (4, 8), (6, 8)]


@pytest.mark.parametrize(("color_type", "bit_depth"), PNG_FORMATS)
@pytest.mark.parametrize("interlace", [0, 1])
def test_a_png_keeps_its_samples_and_chunks(color_type, bit_depth, interlace):
    values = {0: GRAY >> 8 - bit_depth, 2: RGB, 3: INDICES, 4: RGBA[..., :2], 6: RGBA}[color_type]
    samples = RANKS if color_type == 3 else values * (255 // (2**bit_depth - 1))
    before = CHUNKS_BEFORE + [(b"PLTE", PALETTE.tobytes()), (b"tRNS", b"\7")] * (color_type == 3)
    for crop in (np.s_[:], np.s_[:1, :1], np.s_[:3, :2]):
        data = build_png(values[crop], color_type, bit_depth, interlace, before, CHUNKS_AFTER)
        restored = split_and_join(data, samples[crop])
        assert list_png_chunks(restored) == list_png_chunks(data)
        assert np.array_equal(imagecodecs.png_decode(restored), imagecodecs.png_decode(data))


def test_a_png_keeps_chunks_that_inflate_past_pillows_limit():
    stream = zlib.compress(bytes(2 << 20))
    data = build_png(GRAY, 0, before=[(b"iCCP", b"p\0\0" + stream), (b"zTXt", b"t\0\0" + stream)])
    assert list_png_chunks(split_and_join(data, GRAY)) == list_png_chunks(data)


def list_tiff_tags(data):
    with tifffile.TiffFile(io.BytesIO(data)) as file:
        return [
            (tag.code, tag.dtype, tag.count, tag.valueoffset)
            + (data[tag.valueoffset :][: tag.valuebytecount],)
            * (tag.code not in (273, 279, 324, 325))
            for tag in file.pages[0].tags
        ]


def assert_same_tiff(restored, data):
    assert list_tiff_tags(restored) == list_tiff_tags(data)
    assert np.array_equal(tifffile.imread(io.BytesIO(restored)), tifffile.imread(io.BytesIO(data)))


@pytest.mark.parametrize("compression", ["lzw", "zlib", "deflate", "packbits", "lzma", "zstd"])
def test_a_compressed_tiff_keeps_its_samples_and_tags(compression):
    smooth = RGB // 64 + np.arange(37, dtype=np.uint8)[:, None]
    planar = {"photometric": "rgb", "planarconfig": 2}
    layouts = [
        (smooth, smooth, {"rowsperstrip": 4}),
        (smooth, smooth, {"tile": (16, 32), "byteorder": ">", "bigtiff": True}),
        (smooth.transpose(2, 0, 1), smooth, {"rowsperstrip": 8, **planar}),
        (GRAY, 255 - GRAY, {"photometric": "miniswhite"}),
        (INDICES, RANKS, {"colormap": COLOR_MAP}),
    ]
    predictors = [False] if compression == "packbits" else [False, True]
    for (stored, samples, options), predictor in itertools.product(layouts, predictors):
        data = write_tiff(stored, compression=compression, predictor=predictor, **options)
        assert_same_tiff(split_and_join(data, samples), data)


@pytest.mark.parametrize("compression", ["tiff_lzw", "group4", "group3", "tiff_ccitt"])
def test_a_tiff_from_the_same_libtiff_round_trips_byte_for_byte(compression):
    data = save_image(BITS > 0, "TIFF", compression=compression, strip_size=40)
    assert split_and_join(data, 255 * BITS) == data


def test_a_larger_strip_moves_and_the_tags_stay_at_their_offsets():
    samples = np.zeros((21, 37), np.uint8)
    strip = b"\x81\0" * 6 + b"\xf8\0"  # Runs that cross rows, which libtiff never writes.
    data = build_tiff(samples.shape, strip, [(259, 3, 1, 32773), (37500, 7, 6, None)], b"note\0\1")
    restored = split_and_join(data, samples)
    assert len(restored) > len(data)
    assert_same_tiff(restored, data)


PALETTE_FILES = [
    build_png(INDICES, 3, 2, before=[(b"PLTE", PALETTE.tobytes())]),
    build_bmp(INDICES, 8, BMP_PALETTE),
    write_tiff(INDICES, colormap=COLOR_MAP, compression="lzw"),
]


@pytest.mark.parametrize("data", PALETTE_FILES, ids=["PNG", "BMP", "TIFF"])
def test_a_palette_gives_its_colors_to_stacks_training_and_salvage(data):
    restored = split_and_join(data, PALETTE[INDICES], expand_palette=True)
    assert restored == split_and_join(data, RANKS)
    assert np.array_equal(read_samples(io.BytesIO(data)), PALETTE[INDICES])
    metadata = translate_metadata(split_image_file(data).metadata)
    write_image(file := io.BytesIO(), Content(RANKS[:5], "image", metadata), ".png")
    assert np.array_equal(imagecodecs.png_decode(file.getvalue()), PALETTE[INDICES[:5]])


def build_pixel_png(*chunks):
    header = struct.pack(">IIB4x", 1, 1, 8)
    return build_png_chunks([(b"IHDR", header), *chunks, (b"IEND", b"")])


PNG, STREAM = build_png(GRAY, 0), zlib.compress(b"\0\7")
DEFLATED = zlib.compress(GRAY.tobytes())
UNSUPPORTED = {
    "PNG trailer": (PNG + b"zip", "other data follows"),
    "data after the zlib stream": (build_pixel_png((b"IDAT", STREAM + b"x")), "other data"),
    "data after the rows": (build_pixel_png((b"IDAT", zlib.compress(b"\0\7x"))), "other data"),
    "missing rows": (build_pixel_png((b"IDAT", zlib.compress(b"\0"))), "1 bytes; expected 2"),
    "split IDAT": (
        build_pixel_png((b"IDAT", STREAM[:3]), (b"prVt", b""), (b"IDAT", STREAM[3:])),
        "not consecutive",
    ),
    "offsets into IDAT": (build_png(GRAY, 0, before=[(b"iDOT", bytes(28))]), "iDOT"),
    "animation": (build_png(GRAY, 0, before=[(b"acTL", bytes(8))]), "several pages"),
    "wrong checksum": (PNG[:-1] + b"?", "is damaged"),
    "16-bit PNG": (save_image(GRAY.astype(np.uint16), "PNG"), "more than 8 bits"),
    "16-bit PGM": (b"P5 1 1 65535 ab", "more than 8 bits"),
    "two PGMs": (b"P5 1 1 255 a" * 2, "several pages"),
    "truncated PGM": (b"P5 2 2 255 abc", "15 bytes, and it has 14"),
    "leading zero": (b"P2 2 1 255 07 8", "not be restored exactly"),
    "number over 255": (b"P2 2 1 255 263 8", "not be restored exactly"),
    "float TIFF": (write_tiff(RGB.astype(np.float32), photometric="rgb"), "32-bit floating"),
    "CMYK": (write_tiff(RGBA, photometric="separated"), "CMYK"),
    "pages": (write_tiff(np.stack([GRAY] * 2)), "several pages"),
    "JPEG in TIFF": (save_image(GRAY, "TIFF", compression="jpeg"), "compression 7"),
    "TIFF trailer": (write_tiff(GRAY, compression="lzw") + b"x", "other data follows"),
    "data after a strip's stream": (
        build_tiff(GRAY.shape, DEFLATED + b"x", [(259, 3, 1, 8)]),
        "not one compressed stream",
    ),
    "tag inside a strip": (
        build_tiff(GRAY.shape, DEFLATED, [(259, 3, 1, 8), (65000, 7, 9, 20)]),
        "overlap",
    ),
    "large remainder": (b"P5 1 1 255 " + bytes(1 << 24), "16 MiB of metadata"),
    "GIF": (save_image(GRAY, "GIF"), "GIF"),
    "text": (b"BMW is no image, whatever it starts with.", "not an image"),
}


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_a_file_that_cannot_be_restored_is_rejected_with_its_reason(name):
    data, reason = UNSUPPORTED[name]
    with pytest.raises(UnsupportedImageError, match=reason):
        split_image_file(data)


def test_the_encoder_detects_a_faulty_writer(monkeypatch):
    build_file = PngContainer.build_file
    data = build_png(GRAY, 0, before=CHUNKS_BEFORE)
    for faulty_model in (
        lambda self, values, level: build_file(self, values[::-1], level),
        lambda self, values, level: build_file(
            replace(self, chunks=self.chunks[1:]), values, level
        ),
    ):
        monkeypatch.setattr(PngContainer, "build_file", faulty_model)
        with pytest.raises(UnsupportedImageError, match="not be restored exactly"):
            split_image_file(data)


def test_the_pixel_limit_is_checked_before_allocation():
    with pytest.raises(InputError, match="160 megapixels") as error_info:
        split_image_file(build_tiff((20_000, 20_000), b""))
    assert not isinstance(error_info.value, UnsupportedImageError)


def mutate_bytes(data, rng):
    index = rng.randrange(min(len(data), 150))
    return data[:index] + rng.randbytes(1) + data[index + rng.choice([1, 1, 1, 0, len(data)]) :]


def test_a_mutated_uncompressed_file_round_trips_or_is_rejected():
    rng, accepted_count = random.Random(0), 0
    for data, _ in list(UNCOMPRESSED.values()) * 25:
        data = mutate_bytes(data, rng)
        try:
            content = split_image_file(data)
        except InputError:
            continue
        assert join_image_file(content) == data
        accepted_count += 1
    assert accepted_count > 100


def test_malformed_metadata_raises_only_damaged_file_error():
    rng, rejected_count = random.Random(0), 0
    files = [*PALETTE_FILES, UNCOMPRESSED["plain PPM"][0], UNCOMPRESSED["planar tiles"][0]]
    for content in [split_image_file(data) for data in files] * 60:
        try:
            join_image_file(replace(content, metadata=mutate_bytes(content.metadata, rng)))
        except DamagedFileError:
            rejected_count += 1
    assert rejected_count > 50
