"""Training, evaluation and analysis read the data that a path names."""

import bz2
import gzip
import itertools
import lzma
import struct
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from bitfold.errors import InputError
from bitfold.evaluation.analysis import Sample
from bitfold.file_io import lines
from bitfold.file_io.datasets.arrays import read_arrays
from bitfold.file_io.datasets.corpus import Corpus
from bitfold.file_io.datasets.files import find_files
from bitfold.file_io.datasets.high_bit_depth import read_bit_depth
from bitfold.file_io.datasets.items import read_items
from bitfold.training.data.photos import PhotoCrops
from bitfold.training.data.sequences import bytes_or_arrays

UINT16_SAMPLES = np.random.default_rng(0).integers(0, 1024, (8, 6)).astype(np.uint16)


def write_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)


def write_rgb48_png(path):
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0),
        b"IDAT": zlib.compress(bytes(range(7))),
        b"IEND": b"",
    }
    packed = (
        struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        for name, data in chunks.items()
    )
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(packed))


@pytest.mark.parametrize("pattern", ["corpus", "corpus/**", "corpus/**/*.txt", "./corpus/**/**"])
def test_linked_directories_are_read_once_despite_cycles(pattern, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    write_files(tmp_path, "corpus/z/a.txt", "external/b.txt", "test_set.txt")
    links = {
        "corpus/books": "../external",
        "corpus/latest": "z",
        "corpus/parent": "..",
        "corpus/z/self": ".",
        "corpus/unmounted": "missing",
        "corpus/loop": "loop",
        "external/back": "../corpus",
    }
    for name, target in links.items():
        Path(name).symlink_to(target)
    assert find_files(pattern) == [Path("corpus/books/b.txt"), Path("corpus/z/a.txt")]
    for name in ("parent", "unmounted", "loop"):
        assert caplog.text.count(f"corpus/{name}:") == 1


def test_run_directories_are_not_data_but_globs_enter_them(tmp_path):
    run_files = ("config.yaml", "checkpoints/last.ckpt", "events.out.tfevents.1")
    write_files(tmp_path, "a.txt", *(f"runs/1/{name}" for name in run_files))
    assert find_files(tmp_path) == [tmp_path / "a.txt"]
    assert find_files(tmp_path / "**/*.ckpt") == [tmp_path / "runs/1/checkpoints/last.ckpt"]


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compressed_files_are_decompressed(suffix, module, tmp_path):
    (path := tmp_path / f"data.{suffix}").write_bytes(module.compress(b"text" * 99))
    assert Corpus.from_path(path)[:].tobytes() == b"text" * 99
    path.write_bytes(b"not compressed at all")
    with pytest.raises(InputError, match=path.name):
        Corpus.from_path(path)


@given(
    records=st.lists(st.text("ab ", max_size=5).map(str.encode), max_size=20),
    terminator=st.sampled_from([b"\n", b"\r\n", b"\r"]),
    prefix=st.sampled_from([b"", b"\xef\xbb\xbf"]),
    suffix=st.sampled_from([b"", b"\n", b"\r\n"]),
    chunk_bytes=st.integers(8, 200),
)
def test_line_terminators_do_not_change_records(
    tmp_path_factory, records, terminator, prefix, suffix, chunk_bytes
):
    path = tmp_path_factory.getbasetemp() / "lines.txt"
    path.write_bytes(prefix + terminator.join([b"x", *records]) + suffix)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lines, "_CHUNK_BYTES", chunk_bytes)
        assert list(lines.read_lines(path)) == [b"x", *filter(None, records)]


def test_cr_is_data_in_a_file_with_lf_terminators(tmp_path):
    (tmp_path / "log").write_bytes(b"a\rb\rc\nd\re\n")
    assert list(lines.read_lines(tmp_path / "log")) == [b"a\rb\rc", b"d\re"]


def test_utf16_lines_are_rejected(tmp_path):
    (tmp_path / "log").write_text("a\r\nb\r\n", encoding="utf-16")
    with pytest.raises(InputError, match="UTF-16"):
        list(lines.read_lines(tmp_path / "log"))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_every_reader_takes_the_values_of_an_npz(save, tmp_path, caplog):
    values = np.random.default_rng(0).integers(0, 4, (50, 6)).astype(np.int16)
    save(path := tmp_path / "data.npz", values)
    np.testing.assert_array_equal(read_items(path), values)
    np.testing.assert_array_equal(Sample.from_path(path).numbers, values.ravel())
    data = bytes_or_arrays(str(path), str(path), None, 8, None)
    assert data.alphabet_size == 4
    np.testing.assert_array_equal(data.train[:], values.ravel())
    assert not caplog.text
    Corpus.from_path(path)
    assert "stored bytes" in caplog.text


def test_an_npz_with_several_arrays_needs_a_selector(tmp_path):
    path, values = tmp_path / "set.npz", np.arange(24).reshape(6, 2, 2)
    np.savez(path, x_train=values[:4], x_test=values[4:], y=np.arange(6))
    np.testing.assert_array_equal(read_items(f"{path}:x_test"), values[4:])
    np.testing.assert_array_equal(read_items(f"{path}:x_*"), values)
    assert len(Sample.from_path(f"{path}:*")) == 30
    with pytest.raises(InputError, match=r"3 arrays \(x_train, x_test, y\).*set.npz:x_train"):
        read_items(path)
    with pytest.raises(InputError, match="no array named 'z'"):
        read_arrays(f"{path}:z")


def test_an_invalid_npz_is_rejected_without_unpickling(tmp_path):
    np.savez(path := tmp_path / "data.npz", x=np.array([{}], object))
    with pytest.raises(InputError, match=r"data\.npz:x: .*object"):
        read_arrays(path)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match=r"cannot read the \.npz"):
        read_arrays(path)


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
def test_items_keep_16_bit_samples_and_photos_reject_them(suffix, tmp_path):
    Image.fromarray(UINT16_SAMPLES).save(tmp_path / f"deep.{suffix}")
    np.testing.assert_array_equal(read_items(tmp_path), UINT16_SAMPLES[None])
    with pytest.raises(InputError, match=f"deep.{suffix} has 16-bit samples"):
        PhotoCrops(str(tmp_path))


def test_pnm_samples_are_not_scaled_to_16_bits(tmp_path):
    samples = np.arange(1024, dtype=">u2").reshape(32, 32)
    (path := tmp_path / "deep.pgm").write_bytes(b"P5 32 32 1023\n" + samples.tobytes())
    assert read_bit_depth(path) == 10
    np.testing.assert_array_equal(read_items(path), samples[None])


def test_16_bit_color_images_are_skipped_with_their_bit_depth(tmp_path, caplog):
    write_rgb48_png(tmp_path / "a.png")
    (tmp_path / "b.ppm").write_bytes(b"P6 1 1 65535\n" + bytes(6))
    with pytest.raises(InputError, match=r"a\.png: .* 16-bit"):
        read_items(tmp_path)
    Image.new("RGB", (4, 4)).save(tmp_path / "c.ppm")
    Image.new("1", (4, 4)).save(tmp_path / "d.pbm")
    data = PhotoCrops(str(tmp_path))
    assert {path.name for path in (*data.train.files, *data.val.files)} == {"c.ppm", "d.pbm"}
    assert "skipping 2 of 4 images" in caplog.text


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_a_compressed_array_is_read_as_values(suffix, module, tmp_path):
    np.save(plain_path := tmp_path / "data.npy", UINT16_SAMPLES)
    (path := tmp_path / f"data.npy.{suffix}").write_bytes(module.compress(plain_path.read_bytes()))
    np.testing.assert_array_equal(read_items(path), UINT16_SAMPLES)
    data = bytes_or_arrays(str(path), str(path), None, 8, None)
    np.testing.assert_array_equal(data.train[:], UINT16_SAMPLES.ravel())


@pytest.mark.parametrize("name", ["data.npz", "deep.tif", "deep.png"])
def test_a_corrupt_byte_raises_only_input_error(name, tmp_path):
    path = tmp_path / name
    if path.suffix == ".npz":
        np.save(array_path := tmp_path / "é.npy", UINT16_SAMPLES)
        with zipfile.ZipFile(path, "w", zipfile.ZIP_LZMA) as archive:
            archive.write(array_path, array_path.name)
    else:
        Image.fromarray(UINT16_SAMPLES).save(path)
    data, error_count = path.read_bytes(), 0
    for offset, value in itertools.product(range(min(len(data), 128)), (b"\x02", b"\xff")):
        path.write_bytes(data[:offset] + value + data[offset + 1 :])
        try:
            read_items(path)
        except InputError:
            error_count += 1
    assert error_count > 0


def test_a_png_without_idat_is_rejected(tmp_path):
    Image.fromarray(UINT16_SAMPLES).save(path := tmp_path / "deep.png")
    data = path.read_bytes()
    path.write_bytes(data[:33] + data[-12:])  # The signature, IHDR and IEND.
    with pytest.raises(InputError, match=r"deep\.png"):
        read_items(path)


def test_arrays_among_other_files_are_read_as_bytes_with_a_warning(tmp_path, caplog):
    np.save(tmp_path / "a.npy", UINT16_SAMPLES)
    write_files(tmp_path, "README")
    assert Sample.from_path(tmp_path).numbers is None
    assert bytes_or_arrays(str(tmp_path), None, None, 8, None).domain == "bytes"
    assert caplog.text.count("README is not an array") == 2


def test_lines_of_an_archive_are_read_with_a_warning(tmp_path, caplog):
    write_files(tmp_path, "logs.zip")
    assert list(lines.read_lines(tmp_path)) == [b"logs.zip"]
    assert "stored bytes" in caplog.text
