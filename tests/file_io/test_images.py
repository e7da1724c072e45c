"""Translation through Pillow: what is taken is complete, and what it would cut is rejected."""

import io
import struct
import zlib

import numpy as np
import pytest
import tifffile
from image_files import build_tiff
from PIL import Image, PngImagePlugin, TiffImagePlugin
from PIL.ExifTags import IFD
from PIL.ExifTags import Base as Tag
from support import generate_photo

from bitfold.errors import DamagedFileError, InputError, OutputError
from bitfold.file_io.content import Content
from bitfold.file_io.images import (
    UnsupportedImageError,
    get_default_extension,
    matches_stored_format,
    read_image,
    write_image,
)
from bitfold.file_io.images.metadata import ImageMetadata

IMAGE = Image.fromarray(generate_photo(11, 13))
XMP = b"<x:xmpmeta xmlns:x='adobe:ns:meta/'>\xc3\xa9</x:xmpmeta>"


def encode_image(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def build_png(width, height, bit_depth, color_type, rows=b"", *chunks):
    file = io.BytesIO()
    file.write(b"\x89PNG\r\n\x1a\n")
    header = struct.pack(">IIBB3x", width, height, bit_depth, color_type)
    for chunk in (b"IHDR", header), *chunks, (b"IDAT", zlib.compress(rows)), (b"IEND", b""):
        PngImagePlugin.putchunk(file, *chunk)
    return file.getvalue()


def decode_image(data, approximate=False):
    return read_image(io.BytesIO(data), approximate)


def write_and_reopen(content, extension):
    file = io.BytesIO()
    dropped = write_image(file, content, extension)
    return Image.open(file), dropped


def assert_same_image(a, b):
    np.testing.assert_array_equal(np.asarray(a.convert("RGBA")), np.asarray(b.convert("RGBA")))


@pytest.mark.parametrize(
    ("format", "extension", "modes"),
    [
        ("PNG", ".png", "1 L LA P RGB RGBA"),
        ("TIFF", ".tif", "1 L LA P RGB RGBA"),
        ("BMP", ".bmp", "1 L P RGB"),
        ("PPM", ".pnm", "1 L RGB"),
    ],
)
def test_every_mode_round_trips(format, extension, modes):
    for mode in modes.split():
        for original in (IMAGE.convert(mode), IMAGE.convert(mode).crop((0, 0, 1, 1))):
            content = decode_image(encode_image(original, format))
            assert get_default_extension(content, "a" + extension) == extension
            image, dropped = write_and_reopen(content, extension)
            assert (image.format, image.mode, dropped) == (format, mode, [])
            np.testing.assert_array_equal(np.asarray(image), np.asarray(original))
            assert_same_image(image, original)


TRANSPARENT = {
    "palette": encode_image(IMAGE.quantize(5), "PNG", transparency=bytes([0, 128, 255, 7])),
    "gif": encode_image(IMAGE.quantize(5), "GIF", transparency=2),
    "grey": encode_image(
        IMAGE.convert("L"), "PNG", transparency=IMAGE.convert("L").getpixel((0, 0))
    ),
    "colour": encode_image(IMAGE, "PNG", transparency=IMAGE.getpixel((0, 0))),
}


@pytest.mark.parametrize("name", TRANSPARENT)
@pytest.mark.parametrize("approximate", [False, True])
def test_transparent_colors_are_preserved_and_become_alpha_if_approximate(name, approximate):
    original, content = (
        Image.open(io.BytesIO(TRANSPARENT[name])),
        decode_image(TRANSPARENT[name], approximate),
    )
    image, _ = write_and_reopen(content, ".png")
    assert image.mode.endswith("A") == approximate
    assert_same_image(image, original)
    with pytest.raises(OutputError, match="cannot hold"):
        write_and_reopen(content, ".bmp")


def test_a_palette_of_black_and_white_reads_back_from_a_bmp():
    content = decode_image(build_png(2, 1, 8, 3, b"\0\0\1", (b"PLTE", b"\0\0\0\xff\xff\xff")))
    assert np.asarray(write_and_reopen(content, ".bmp")[0].convert("L")).tolist() == [[0, 255]]


def test_gray_levels_are_never_rounded_to_bilevel():
    content = decode_image(encode_image(IMAGE.convert("1"), "PNG"), approximate=True)
    blurred = Content(content.symbols // 2 + 3, "image", content.metadata)
    np.testing.assert_array_equal(np.asarray(write_and_reopen(blurred, ".png")[0]), blurred.symbols)


@pytest.mark.parametrize("source", ["PNG", "TIFF", "JPEG"])
@pytest.mark.parametrize("extension", [".png", ".tif"])
def test_metadata_is_preserved_across_formats(source, extension):
    exif, text = Image.Exif(), PngImagePlugin.PngInfo()
    exif[Tag.Artist], exif[IFD.Exif] = "Nobody", {Tag.ISOSpeedRatings: 400}
    text.add_itxt("XML:com.adobe.xmp", XMP.decode())
    if source == "TIFF":
        exif[Tag.XMLPacket] = XMP
    options = {"icc_profile": b"profile", "dpi": (300, 150), "xmp": XMP, "pnginfo": text}
    image, dropped = write_and_reopen(
        decode_image(encode_image(IMAGE, source, exif=exif.tobytes(), **options)), extension
    )
    assert dropped == []
    assert (image.info["icc_profile"], image.info["xmp"]) == (b"profile", XMP)
    assert image.info["dpi"] == pytest.approx((300, 150), abs=0.02)
    assert image.getexif()[Tag.Artist] == "Nobody"
    assert image.getexif().get_ifd(IFD.Exif)[Tag.ISOSpeedRatings] == 400


def test_png_chunks_are_preserved_or_reported_as_dropped():
    chunks = [
        (b"gAMA", struct.pack(">I", 45455)),
        (b"pHYs", struct.pack(">IIB", 1, 4, 0)),
        (b"zTXt", b"Title\0\0" + zlib.compress(b"\xe9t\xe9")),
        (b"prVt", bytes(range(256))),
    ]
    data = build_png(1, 1, 8, 0, b"\0\x07", *chunks)
    file = io.BytesIO()
    write_image(file, decode_image(data), ".png")
    assert file.getvalue().partition(b"IDAT")[0][:-4] == data.partition(b"IDAT")[0][:-4]
    assert write_and_reopen(decode_image(data), ".pgm")[1] == ["gamma", "text"]
    assert get_default_extension(decode_image(data), "misnamed.bmp") == ".png"


@pytest.mark.parametrize("chunk_type", [b"iDOT", b"dSIG", b"caBX"])
def test_stream_dependent_chunks_are_dropped(chunk_type):
    file = io.BytesIO()
    write_image(
        file, decode_image(build_png(1, 1, 8, 0, b"\0\x07", (chunk_type, bytes(28)))), ".png"
    )
    assert chunk_type not in file.getvalue()


@pytest.mark.parametrize(("order", "is_bigtiff"), [(b"II", False), (b"MM", False), (b"II", True)])
def test_tiff_tags_keep_their_types_and_bytes(order, is_bigtiff):
    tags = TiffImagePlugin.ImageFileDirectory_v2(prefix=order)
    expected = {
        Tag.Copyright: (2, "© José".encode()),
        65000: (4, (7, 8, 9)),
        Tag.XResolution: (5, 15.5),
        Tag.YResolution: (5, 2.0),
        Tag.ResolutionUnit: (3, 1),
        33550: (12, (0.1, 30.0)),
    }
    for tag, (type_code, value) in expected.items():
        tags.tagtype[tag] = type_code
        tags[tag] = value
    if order == b"MM":  # Pillow writes 8-bit files little-endian, so these tags come as EXIF.
        exif = b"MM\0*\0\0\0\x08" + tags.tobytes(8)
        data = encode_image(IMAGE, "PNG", exif=exif)
    else:
        data = encode_image(IMAGE, "TIFF", tiffinfo=tags, big_tiff=is_bigtiff)
    image, dropped = write_and_reopen(decode_image(data), ".tif")
    expected[Tag.Copyright] = 2, "© José".encode().decode("latin1")
    assert {tag: (image.tag_v2.tagtype[tag], image.tag_v2[tag]) for tag in expected} == expected
    assert dropped == []
    assert_same_image(image, IMAGE)


def test_an_iptc_record_typed_as_numbers_is_not_truncated():
    record = b"\x1c\x02\x78\0\x07caption"
    exif = struct.pack("<4sIHHHII4x", b"II*\0", 8, 1, Tag.IPTCNAA, 4, 3, 26) + record
    file = io.BytesIO()
    write_image(file, decode_image(encode_image(IMAGE, "PNG", exif=exif)), ".tif")
    assert record in ImageMetadata.unpack(decode_image(file.getvalue()).metadata).exif


def test_exif_keeps_nested_directories_and_does_not_override_tiff_layout():
    exif = Image.Exif()
    exif[Tag.ImageWidth], exif[Tag.ImageLength] = 4000, 3000
    exif[IFD.Exif], exif[IFD.GPSInfo] = {IFD.Interop: {1: "R98"}}, {1: "N"}
    image, _ = write_and_reopen(decode_image(encode_image(IMAGE, "PNG", exif=exif)), ".tif")
    assert [image.getexif().get_ifd(x) for x in (IFD.Interop, IFD.GPSInfo)] == [
        {1: "R98"},
        {1: "N"},
    ]
    assert_same_image(image, IMAGE)


@pytest.mark.parametrize(
    ("entries", "reason"),
    [
        ([(IFD.Exif, 4, 1, 8)], "nested too deeply"),
        ([(tag, 1, 5000, 0) for tag in range(1000, 5000)], "over 16 MiB"),
        ([(1000, 1, 99, 8)], "cut short"),
        ([(1000, 99, 1, 0)], "unknown type"),
    ],
)
def test_malformed_tags_are_rejected(entries, reason):
    exif = struct.pack("<4sIH", b"II*\0", 8, len(entries))
    exif += b"".join(struct.pack("<HHII", *entry) for entry in entries)
    with pytest.raises(OutputError, match=reason):
        write_and_reopen(
            Content(np.zeros((2, 2), np.uint8), "image", ImageMetadata(exif=exif).pack()), ".tif"
        )


def test_jpeg_caption_and_comments_are_preserved():
    record, jpeg = b"\x1c\x02\x78\0\x07caption", encode_image(IMAGE, "JPEG")
    resource = b"Photoshop 3.0\x008BIM\4\4\0\0" + struct.pack(">I", len(record)) + record
    segments = [(0xFFED, resource), (0xFFFE, b"first"), (0xFFFE, b"second")]
    extra = b"".join(
        struct.pack(">HH", type_code, len(data) + 2) + data for type_code, data in segments
    )
    file = io.BytesIO()
    write_image(file, decode_image(jpeg[:2] + extra + jpeg[2:], approximate=True), ".png")
    assert all(text in file.getvalue() for text in (b"first", b"second", record.hex().encode()))


def test_bmp_color_profile_is_preserved():
    header = struct.pack(
        "<2sI4xIIiiHH40x4s52xII4x", b"BM", 0, 138, 124, 1, 1, 1, 24, b"DEBM", 128, 7
    )
    content = decode_image(header + bytes(4) + b"profile")
    assert get_default_extension(content, "a.bmp") == ".png"
    assert write_and_reopen(content, ".png")[0].info["icc_profile"] == b"profile"


def build_padded_bmp(fourth_bytes):
    """Two pixels of 32 bits, under a header that declares no alpha."""
    header = struct.pack("<2sI4xIIiiHH24x", b"BM", 62, 54, 40, 2, 1, 1, 32)
    return header + b"".join(bytes([1, 2, 3, fourth]) for fourth in fourth_bytes)


def test_constant_padding_is_not_read_as_alpha():
    assert decode_image(build_padded_bmp([255, 255])).symbols.tolist() == [[[3, 2, 1]] * 2]


FLIPPED = [IMAGE.rotate(180)]
WITH_GAIN_MAP = encode_image(
    IMAGE, "MPO", save_all=True, append_images=[IMAGE.convert("L").reduce(2)]
)
UNSUPPORTED = {
    "16-bit colour": (build_png(1, 1, 16, 2, bytes(7)), "more than 8 bits"),
    "16-bit grey and alpha": (build_png(1, 1, 16, 4, bytes(5)), "more than 8 bits"),
    "16-bit TIFF": (encode_image(Image.new("I;16", (2, 2)), "TIFF"), "more than 8 bits"),
    "float": (encode_image(Image.new("F", (2, 2)), "TIFF"), "more than 8 bits"),
    "4-bit grey": (build_png(2, 1, 4, 0, bytes(2)), "4 bits"),
    "16-bit PPM": (b"P6 1 1 65535 " + bytes(6), "up to 65535"),
    "shallow PGM": (b"P2 1 1 15 7", "up to 15"),
    "two PGMs": (b"P5 1 1 255 a" * 2, "several pages"),
    "pages": (encode_image(IMAGE, "TIFF", save_all=True, append_images=FLIPPED), "several pages"),
    "APNG": (encode_image(IMAGE, "PNG", save_all=True, append_images=FLIPPED), "several pages"),
    "GIF": (encode_image(IMAGE, "GIF", save_all=True, append_images=FLIPPED), "several pages"),
    "CMYK": (encode_image(IMAGE.convert("CMYK"), "TIFF"), "CMYK"),
    "YCbCr": (encode_image(IMAGE.convert("YCbCr"), "TIFF"), "colour mode"),
    "fourth channel": (encode_image(IMAGE.convert("RGBX"), "TIFF"), "further channels"),
    "BMP alpha": (build_padded_bmp([9, 255]), "converted"),
    "two greys in bytes": (
        struct.pack("<2sI4xIIiiHH16xI4x", b"BM", 66, 62, 40, 4, 1, 1, 8, 2)
        + b"\0\0\0\0\xff\xff\xff\0\0\1\1\0",
        "palette of greys",
    ),
    "trailer": (encode_image(IMAGE, "PNG") + b"An archive.", "other data follows"),
    "BMP trailer": (encode_image(IMAGE, "BMP") + b"x", "other data follows"),
    "PPM trailer": (encode_image(IMAGE, "PPM") + b"x", "other data follows"),
    "TIFF trailer": (encode_image(IMAGE, "TIFF") + b"x", "other data follows"),
    "stray index": (build_png(1, 1, 8, 3, b"\0\x05", (b"PLTE", bytes(3))), "outside its palette"),
    "truncated": (encode_image(IMAGE, "PNG")[:100], "cannot be decoded"),
    "keyed bilevel": (encode_image(IMAGE.convert("1"), "PNG", transparency=0), "transparent level"),
    "missing row": (build_png(1, 2, 8, 0, b"\0\x07"), "inflates to 2 bytes; expected 4"),
    "wrong checksum": (build_png(1, 1, 8, 0, bytes(2))[:-1] + b"?", "chunk at byte 55 is damaged"),
    "gain map": (WITH_GAIN_MAP, "several pages"),
    "motion photo": (encode_image(IMAGE, "JPEG") + b"A clip.", "other data follows"),
    "text": (b"Not an image.", "not an image"),
    "empty": (b"", "not an image"),
}


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_an_unsupported_image_is_rejected_with_its_reason(name):
    data, reason = UNSUPPORTED[name]
    with pytest.raises(UnsupportedImageError, match=reason):
        decode_image(data)


def test_frames_after_a_single_ifd_are_never_dropped():
    data = build_tiff((8, 8), bytes(128), [(279, 4, 1, 64)])
    with pytest.raises(UnsupportedImageError, match="several pages"):
        decode_image(data, approximate=True)


def test_a_tiff_that_pillow_cannot_open_is_rejected_with_its_sample_type():
    tifffile.imwrite(file := io.BytesIO(), np.zeros((2, 2, 3), np.float32), photometric="rgb")
    with pytest.raises(UnsupportedImageError, match="32-bit floating-point"):
        decode_image(file.getvalue(), approximate=True)


@pytest.mark.parametrize(
    "options", [{}, {"progressive": True}, {"restart_marker_blocks": 1}, {"optimize": True}]
)
def test_a_jpeg_scan_that_ends_early_is_rejected(options):
    data = encode_image(Image.fromarray(generate_photo(64, 64)), "JPEG", quality=95, **options)
    assert decode_image(data, approximate=True).symbols.shape == (64, 64, 3)
    last_restart = max(data.rfind(b"\xff\xd3"), 0)
    for end in (len(data) - 40, last_restart or len(data) - 90):
        with pytest.raises(UnsupportedImageError, match="scan ends before"):
            decode_image(data[:end] + b"\xff\xd9" + data[end + 2 :], approximate=True)


def test_a_tiff_keeps_its_polarity_and_resolution_unit():
    samples, options = np.asarray(IMAGE)[..., 0], {"resolution": (250, 5), "resolutionunit": 3}
    tifffile.imwrite(source := io.BytesIO(), samples, photometric="miniswhite", **options)
    write_image(file := io.BytesIO(), decode_image(source.getvalue(), approximate=True), ".tif")
    with tifffile.TiffFile(io.BytesIO(file.getvalue())) as restored:
        page = restored.pages[0]
        assert (page.photometric, page.resolution, page.resolutionunit) == (0, (250, 5), 3)
        np.testing.assert_array_equal(page.asarray(), samples)


@pytest.mark.parametrize("unit", [1, 2, 3])
@pytest.mark.parametrize(("orientation", "expected"), [(3, (100, 200)), (6, (200, 100))])
def test_a_90_degree_rotation_swaps_the_resolutions(unit, orientation, expected):
    options = {"resolution": (100, 200), "resolutionunit": unit, "metadata": None}
    tags = [(Tag.Orientation, "H", 1, orientation, True)]
    tifffile.imwrite(source := io.BytesIO(), np.asarray(IMAGE), extratags=tags, **options)
    write_image(file := io.BytesIO(), decode_image(source.getvalue()), ".tif")
    with tifffile.TiffFile(io.BytesIO(file.getvalue())) as restored:
        assert (restored.pages[0].resolution, restored.pages[0].resolutionunit) == (expected, unit)


def test_bigtiff_integers_are_converted_if_they_fit_in_32_bits():
    def create_file(value):
        tags = [(65000, "Q", 2, (5, value), True), (65001, "q", 1, -5, True)]
        tifffile.imwrite(file := io.BytesIO(), np.asarray(IMAGE), bigtiff=True, extratags=tags)
        return file.getvalue()

    image, _ = write_and_reopen(decode_image(create_file(2**32 - 1)), ".tif")
    assert (image.tag_v2[65000], image.tag_v2[65001]) == ((5, 2**32 - 1), -5)
    with pytest.raises(UnsupportedImageError, match="65000 has a 64-bit value"):
        decode_image(create_file(2**32))


def test_pnm_comments_are_preserved_in_pnm_and_png():
    data = b"P5\n# scale=0.05\n#two\n1 1\n255\na"
    content = decode_image(data, approximate=True)
    assert write_image(file := io.BytesIO(), content, get_default_extension(content, "a.pgm")) == []
    assert file.getvalue() == data
    assert write_and_reopen(content, ".png")[0].info["Comment"] == "two"
    assert write_and_reopen(content, ".bmp")[1] == ["comments"]


def test_large_png_metadata_and_text_named_as_a_property_are_preserved():
    profile = bytes(range(256)) * 5000
    chunks = [(b"iCCP", b"p\0\0" + zlib.compress(profile)), (b"tEXt", b"dpi\0high")]
    chunks.append((b"zTXt", b"graph\0\0" + zlib.compress(profile)))
    write_image(
        file := io.BytesIO(), decode_image(build_png(1, 1, 8, 0, bytes(2), *chunks), True), ".png"
    )
    metadata = ImageMetadata.unpack(decode_image(file.getvalue()).metadata)
    assert (metadata.profile, metadata.chunks, metadata.dpi) == (profile, tuple(chunks[1:]), ())


@pytest.mark.parametrize("order", "<>")
def test_a_maker_note_keeps_its_offset_and_byte_order(order):
    note = b"offsets from the file's start"
    exif = (b"II*\0" if order == "<" else b"MM\0*") + struct.pack(f"{order}I", 8)
    exif += struct.pack(f"{order}HHHII4x", 1, IFD.Exif, 4, 1, 26)
    exif += struct.pack(f"{order}HHHII4x", 1, Tag.MakerNote, 7, len(note), 300)
    data = encode_image(IMAGE, "JPEG", exif=b"Exif\0\0" + exif.ljust(300, b"\0") + note)
    for _ in range(2):  # From JPEG, and then from TIFF.
        write_image(file := io.BytesIO(), decode_image(data, approximate=True), ".tif")
        data = file.getvalue()
        assert (data[:4], data.index(note)) == (exif[:4], 300)
        assert Image.open(file).getexif().get_ifd(IFD.Exif)[Tag.MakerNote] == note


def test_approximate_read_drops_a_gain_map_but_rejects_a_second_image():
    without_gain_map, content = (
        decode_image(encode_image(IMAGE, "JPEG")),
        decode_image(WITH_GAIN_MAP, approximate=True),
    )
    np.testing.assert_array_equal(content.symbols, without_gain_map.symbols)
    assert content.metadata == without_gain_map.metadata
    with pytest.raises(UnsupportedImageError, match="several pages"):
        decode_image(
            encode_image(IMAGE, "MPO", save_all=True, append_images=FLIPPED), approximate=True
        )


@pytest.mark.parametrize("side", [12_700, 100_000])
def test_pixel_limit_is_enforced_from_the_header(side):
    with pytest.raises(InputError, match="160 megapixels") as error_info:
        decode_image(build_png(side, side, 8, 2))
    assert not isinstance(error_info.value, UnsupportedImageError)


@pytest.mark.parametrize("extension", [".jpg", ".webp", ".gif", "", ".pgm", ".pbm"])
def test_output_formats_that_change_pixels_are_rejected(extension):
    file = io.BytesIO()
    with pytest.raises(OutputError):
        write_image(file, decode_image(encode_image(IMAGE, "PNG")), extension)
    assert not file.getvalue()


def test_jpeg_bytes_need_a_jpeg_extension_and_decoded_pixels_default_to_png():
    jpeg = encode_image(IMAGE, "JPEG")
    assert get_default_extension(decode_image(jpeg), "a.jpg") == ".png"
    assert [matches_stored_format(jpeg, x) for x in (".JPG", ".bin", ".png")] == [True, True, False]


def test_oversized_metadata_is_rejected():
    with pytest.raises(DamagedFileError):
        ImageMetadata.unpack(ImageMetadata(xmp=b"x" * (1 << 24)).pack())
