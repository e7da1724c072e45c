import gzip
import io
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from image_files import build_png, build_tiff, list_png_chunks
from PIL import Image
from small_codecs import BLOCK_ROWS, generate_readings

from bitfold.coding.codec import Codec
from bitfold.coding.store.model_file import ModelFile
from bitfold.models.hyperprior.model import HyperpriorModel
from bitfold.models.photo.model import PhotoModel

IDX = struct.pack(">2xBB3I", 8, 3, 4, 8, 8) + generate_readings((4, 8, 8)).tobytes()
RAMP = (np.indices((32, 40, 3)).sum(axis=0) * 2 + generate_readings((32, 40, 3))).astype(np.uint8)


def read_pixels(source):
    with Image.open(source) as image:
        return np.asarray(image).astype(int)


@pytest.fixture
def photo(shell):
    torch.manual_seed(0)
    ModelFile.from_model(PhotoModel(width=32, depth=1, head_width=16)).save("photo")
    Image.fromarray(RAMP).save("a.bmp")


def test_array_files_round_trip_byte_for_byte(shell):
    np.save("a.npy", np.asfortranarray(generate_readings((30, 9), ">i4")))
    Path("b.idx").write_bytes(IDX)
    for name in ("a.npy", "b.idx"):
        data = Path(name).read_bytes()
        shell.run_ok(f"compress -m arrays {name}")
        assert shell.run_ok("compress -m arrays", data).out == Path(f"{name}.bf").read_bytes()
        assert shell.run_ok(f"decompress -m arrays -c {name}.bf").out == data


def test_a_gzipped_array_round_trips_unpacked_and_never_as_gz(shell):
    Path("digits.gz").write_bytes(gzip.compress(IDX))
    shell.run_ok("compress -m arrays digits.gz")
    shell.assert_rejected("decompress -m arrays digits.gz.bf -o copy.gz", "must not end in .gz")
    shell.run_ok("decompress -m arrays digits.gz.bf")
    assert Path("digits").read_bytes() == IDX


def test_an_unsupported_array_is_rejected(shell):
    np.save("floats.npy", np.zeros(3))
    np.save("large.npy", np.array([0, 1, 7]))
    shell.assert_rejected("compress -m arrays floats.npy", "found float64")
    shell.assert_rejected("compress -m arrays large.npy", "found 7 at position 2")
    shell.assert_rejected("compress -m arrays -o out", "truncated", IDX[:-1])
    shell.assert_rejected("compress -m arrays -o out", "expected a .npy or IDX file", b"")


def test_a_directory_of_images_round_trips_whole_and_as_private_as_it_was(shell):
    Path("set/sub").mkdir(parents=True)
    for seed, name in enumerate(["set/1.png", "set/sub/2.png"]):
        Image.fromarray(generate_readings((8, 8), seed=seed)).save(name)
    Path("set/README").write_text("stray")
    Path("set/README").chmod(0o600)
    size = sum(len(data or b"") for data in shell.snapshot_tree("set").values())
    assert f"set: {size} -> " in shell.run_ok("compress -v -m arrays set").lines[0]
    shell.assert_rejected("decompress -m arrays set.bf", "pass --force")
    shell.assert_rejected("decompress -m arrays set.bf -c", "needs a name")
    shell.run_ok("decompress -m arrays set.bf -o back")
    assert shell.snapshot_tree("back") == shell.snapshot_tree("set")
    assert [Path(name).stat().st_mode & 0o777 for name in ("set.bf", "back/README")] == [0o600] * 2
    Path("back/README").rename("back/mine")
    shell.run_ok("decompress -m arrays set.bf -o back --force")
    assert shell.snapshot_tree("back") == shell.snapshot_tree("set") | {"mine": b"stray"}


def test_pixels_are_written_in_a_lossless_format_alone(shell, photo):
    assert shell.run_ok("compress -m photo a.bmp").lines == []
    for name in ("b.jpg", "b.jxl", "b.npy", "b.bmp.gz"):
        shell.assert_rejected(f"decompress -m photo a.bmp.bf -o {name}", "lossless format")
    shell.assert_rejected("decompress -m photo a.bmp.bf -o b.pgm", "cannot hold")
    shell.assert_rejected(
        "decompress -m photo -o b.png", "joined", Path("a.bmp.bf").read_bytes() * 2
    )
    shell.run_ok("decompress -m photo a.bmp.bf -o b.png")
    assert Path("b.png").read_bytes().startswith(b"\x89PNG")
    piped = shell.run_ok("decompress -m photo -c a.bmp.bf").out
    assert piped == Path("a.bmp").read_bytes()
    assert (read_pixels("b.png") == RAMP).all() and (read_pixels(io.BytesIO(piped)) == RAMP).all()


def test_an_approximate_result_never_takes_the_name_of_the_original(shell, photo):
    shell.run_ok("compress -m photo a.bmp --max-error 2")
    shell.run_ok("decompress -m photo a.bmp.bf --force")
    assert (read_pixels("a.bmp") == RAMP).all()
    assert 0 < np.abs(read_pixels("a.lossy.bmp") - RAMP).max() <= 2


def test_a_lossy_model_must_be_asked_for_loss(shell, photo):
    ModelFile.from_model(HyperpriorModel(width=16, synthesis_depth=1)).save("lossy")
    shell.assert_rejected("compress -m lossy a.bmp", "--quality")
    shell.run_ok("compress -m lossy a.bmp --psnr 30")
    shell.run_ok("decompress -m lossy a.bmp.bf")
    assert 0 < np.mean((read_pixels("a.lossy.bmp") - RAMP) ** 2) <= 255**2 / 10**3


def test_a_file_that_is_unsupported_or_smaller_is_stored_with_a_line(shell, photo):
    Image.fromarray(RAMP[..., 0].astype(np.uint16) * 257).save("deep.png")
    Image.fromarray(generate_readings((64, 64, 3)) * 80).save("small.jpg", quality=10)
    Path("notes").write_text("no image")
    Image.new("L", (1, 1)).save("dot.pgm")
    causes = {"deep.png": "8 bits", "small.jpg": "JPEG", "dot.pgm": "more than", "notes": "not an"}
    for name, cause in causes.items():
        (line,) = shell.run_ok(f"compress -m photo {name}").lines
        assert "stored byte for byte" in line and cause in line
        assert shell.run_ok(f"decompress -m photo -c {name}.bf").out == Path(name).read_bytes()
    shell.assert_rejected("decompress -m photo deep.png.bf -o b.bmp", "its own extension .png")
    shell.run_ok("decompress -m photo small.jpg.bf -o b.png")
    assert Path("b.png").read_bytes().startswith(b"\x89PNG")
    assert (read_pixels("b.png") == read_pixels("small.jpg")).all()


def test_a_tree_of_images_and_arrays_is_restored_under_its_names(shell, photo):
    Path("t").mkdir()
    gray = RAMP[..., 0].copy()
    np.save("t/x.npy", gray)
    files = {
        "x.npy.gz": gzip.compress(Path("t/x.npy").read_bytes()),
        "two.npy": Path("t/x.npy").read_bytes() * 2,
        "trailer.bmp": Path("a.bmp").read_bytes() + b"unit=um",
        "misnamed.jpg": b"P5 # unit=um\n40 32 255\n" + gray.tobytes(),
        "inverted.gz": build_tiff(gray.shape, gray.tobytes(), [(262, 3, 1, 0)]),
        "a.png": build_png(RAMP, 2, interlace=1, after=[(b"prVt", b"last")]),
    }
    for name, data in files.items():
        Path("t", name).write_bytes(data)
    lines = shell.run_ok("compress -m photo -r t").lines
    assert ["x.npy.gz" in line for line in lines if "byte for byte" in line] == [True]
    assert "0 done, 7 skipped" in shell.run_ok("compress -m photo -r t").lines[0]
    shell.run_ok("decompress -m photo -r t.bf -o back")
    restored, expected = shell.snapshot_tree("back"), shell.snapshot_tree("t")
    assert list_png_chunks(restored.pop("a.png")) == list_png_chunks(expected.pop("a.png"))
    assert restored == expected and (read_pixels("back/a.png") == RAMP).all()


def test_an_unsupported_file_is_compressed_by_the_shipped_model_if_that_is_smaller(shell, photo):
    Image.fromarray(RAMP[..., 0].astype(np.uint16)).save("deep.tif")
    Path("noise").write_bytes(np.random.default_rng(0).bytes(300))
    assert "shipped model" in shell.run_ok("compress -m photo deep.tif").lines[0]
    assert Path("deep.tif.bf").stat().st_size < Path("deep.tif").stat().st_size * 0.8
    assert shell.run_ok("decompress -c deep.tif.bf").out == Path("deep.tif").read_bytes()
    shell.assert_rejected("decompress -m photo deep.tif.bf -o b.png", "more than 8 bits")
    assert "shipped model" not in shell.run_ok("compress -m photo noise").lines[0]


def test_a_bilevel_image_stays_bilevel_under_a_bounded_error(shell, photo):
    Image.fromarray(np.indices((128, 128)).sum(axis=0) > 128).save("page.pbm")
    assert shell.run_ok("compress -m photo page.pbm --max-error 2").lines == []
    shell.run_ok("decompress -m photo page.pbm.bf")
    assert Path("page.lossy.pbm").read_bytes() == Path("page.pbm").read_bytes()


@pytest.mark.parametrize("value", [3, 200])
def test_an_array_that_changes_during_coding_decodes_or_fails(shell, monkeypatch, value):
    np.save("a.npy", generate_readings((3 * BLOCK_ROWS,)))
    array, encode_block = np.load("a.npy", mmap_mode="r+"), Codec.encode_block

    def encode_while_writing(codec, symbols, options):
        encode = codec.engine.encode

        def encode_then_write(*arguments):
            encoded = encode(*arguments)
            array[:] = value
            return encoded

        with monkeypatch.context() as patch:
            patch.setattr(codec.engine, "encode", encode_then_write)
            return encode_block(codec, symbols, options)

    monkeypatch.setattr(Codec, "encode_block", encode_while_writing)
    status = shell.run("compress -m arrays a.npy").status
    assert (status == 0) == Path("a.npy.bf").exists() == (value < 4)
    if status == 0:
        shell.run_ok("test -m arrays a.npy.bf")


def test_an_image_past_the_limit_is_rejected_not_stored(shell, photo):
    shell.assert_rejected("compress -m photo -o out", "megapixels", b"P5 20000 20000 255 ")


def test_a_rerun_over_images_skips_them_unless_the_error_differs(shell, photo):
    Path("t").mkdir()
    Path("a.bmp").rename("t/a.bmp")
    for line in ("compress t --max-error 1", "decompress t.bf -o back"):
        shell.run_ok(f"{line} -m photo -r")
        assert "0 done, 1 skipped" in shell.run_ok(f"{line} -m photo -r").lines[0]
    assert shell.run("compress t -m photo -r").status == 1
