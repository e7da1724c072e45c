"""A TIFF strip or tile is accepted only if the image accounts for all that it decodes to."""

import io

import numpy as np
import pytest
import tifffile
from PIL import Image

from bitfold.file_io.images import UnsupportedImageError, read_image, split_image_file
from bitfold.file_io.images.tiff_compression import read_strips
from bitfold.file_io.images.tiff_segment_sizes import measure_lzw, measure_packbits


def create_tiff(samples, compression):
    file = io.BytesIO()
    Image.fromarray(samples).save(file, "TIFF", compression=compression, strip_size=1 << 20)
    return file.getvalue()


def create_samples(shape, level_count=256):
    return np.random.default_rng(0).integers(0, level_count, shape, np.uint8)


@pytest.mark.parametrize("compression", ["tiff_lzw", "packbits", "lzma", "zstd", "tiff_deflate"])
def test_a_strip_with_rows_past_the_image_length_is_rejected(compression):
    samples = create_samples((9, 16))
    file = io.BytesIO(create_tiff(samples, compression))
    np.testing.assert_array_equal(split_image_file(file.getvalue()).symbols, samples)
    with tifffile.TiffFile(file) as tiff:
        tiff.pages[0].tags["ImageLength"].overwrite(8)
    with pytest.raises(UnsupportedImageError, match="128"):
        split_image_file(file.getvalue())


@pytest.mark.parametrize("compression", [None, "zlib", "lzma"])
def test_a_volume_in_one_directory_is_rejected(compression):
    options = {"tile": (4, 16, 16), "photometric": "minisblack", "compression": compression}
    tifffile.imwrite(file := io.BytesIO(), create_samples((4, 32, 32)), volumetric=True, **options)
    with pytest.raises(UnsupportedImageError, match="several pages"):
        split_image_file(file.getvalue())
    with pytest.raises(UnsupportedImageError, match="several pages"):
        read_image(io.BytesIO(file.getvalue()), approximate=True)


@pytest.mark.parametrize("level_count", [1, 3, 256])
@pytest.mark.parametrize(
    ("compression", "measure_size"), [("tiff_lzw", measure_lzw), ("packbits", measure_packbits)]
)
def test_the_measured_size_equals_the_size_that_libtiff_encoded(
    compression, measure_size, level_count
):
    for width in (1, 2, *range(250, 262), *range(765, 780), 100_000):
        (strip,) = read_strips(create_tiff(create_samples((1, width), level_count), compression))
        assert measure_size(strip) == measure_size(strip + b"\0") == width


def test_malformed_lzw_data_is_rejected():
    (strip,) = read_strips(create_tiff(create_samples((4, 4)), "tiff_lzw"))
    clear_codes = int("100000000" * 8, 2).to_bytes(9) * 100
    for segment, message in [
        (strip + b"note", "other data follows"),
        (b"\x80\x7f\xff", "not in the table"),
        (clear_codes, "too many Clear codes"),
        (bytes(10_000), "expected an LZW Clear code"),
    ]:
        with pytest.raises(ValueError, match=message):
            measure_lzw(segment)
