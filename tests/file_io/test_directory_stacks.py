import os

import numpy as np
import pytest
from PIL import Image
from support import generate_blobs, generate_photo

from bitfold.errors import DamagedFileError, InputError, OutputError
from bitfold.file_io.content import Content
from bitfold.file_io.datasets.items import read_items
from bitfold.file_io.directories import stacks
from bitfold.file_io.directories.entries import EntryType
from bitfold.file_io.directories.index import Record, pack_index, unpack_index
from bitfold.file_io.directories.stacks import read_directory, write_directory

IMAGES = ["0.png", "b é.PNG", "c.bmp", "inner/d.pgm"]


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "in" / "inner" / "empty").mkdir(parents=True)
    for name, pixels in zip(IMAGES, generate_blobs(4), strict=True):
        Image.fromarray(pixels).save(tmp_path / "in" / name)
    return tmp_path / "in"


def list_paths(root):
    return {path.relative_to(root).as_posix(): path for path in root.rglob("*")}


def test_images_round_trip_as_pixels_and_other_files_as_bytes(directory, tmp_path):
    (directory / ".DS_Store").write_bytes(b"\0\0\0\1Bud1")
    (directory / "broken.png").write_bytes(b"no image")
    Image.fromarray(generate_blobs(1)[0]).save(directory / "lossy.jpg")
    Image.fromarray(generate_blobs(1)[0]).save(directory / "misnamed.png", "JPEG")
    Image.fromarray(generate_blobs(1)[0].astype(np.uint16) * 200).save(directory / "deep.png")
    Image.new("RGB", (8, 8), "red").save(directory / "colour.png")
    content = read_directory(directory)
    np.testing.assert_array_equal(content.symbols, generate_blobs(4))

    write_directory(tmp_path / "out", content)
    before, after = list_paths(directory), list_paths(tmp_path / "out")
    assert before.keys() == after.keys()
    for name, path in before.items():
        if name in IMAGES:
            with Image.open(path) as original, Image.open(after[name]) as restored:
                assert original.format == restored.format
                np.testing.assert_array_equal(np.asarray(original), np.asarray(restored))
        elif path.is_file():
            assert path.read_bytes() == after[name].read_bytes()


def test_mixed_sizes_are_rejected(directory):
    Image.new("L", (9, 7)).save(directory / "odd.png")
    with pytest.raises(InputError, match=r"odd\.png: expected the size 8×8, .* found 7×9"):
        read_directory(directory)


def test_an_empty_directory_and_a_fifo_are_rejected(directory):
    with pytest.raises(InputError, match="found none"):
        read_directory(directory / "inner" / "empty")
    os.mkfifo(directory / "fifo")
    with pytest.raises(InputError, match="fifo"):
        read_directory(directory)


@pytest.mark.parametrize("name", ["../x", "{root}/x", "a/../../x", "", ".", "a//x"])
def test_path_traversal_is_rejected(name, tmp_path):
    metadata = b"da\0\0\0\0\0f" + name.format(root=tmp_path).encode() + bytes(5)
    with pytest.raises(DamagedFileError, match="outside"):
        write_directory(tmp_path / "out", Content(generate_blobs(0), "folder", metadata))
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    "entries, cause",
    [
        (
            [(EntryType.LINK, "a", 0o777, b".."), (EntryType.FILE, "a/x", 0o644, b"")],
            "not a directory",
        ),
        ([(EntryType.LINK, "a", 0o777, b"../x"), (EntryType.FILE, "a", 0o644, b"")], "twice"),
        ([(EntryType.FILE, "../x", 0o644, b"")], "outside"),
        ([(EntryType.FILE, "a", 0o4755, b"")], "mode 4755"),
        ([(EntryType.LINK, "a", 0o777, b"x\0")], "invalid target"),
    ],
)
def test_malformed_index_is_rejected_before_anything_is_written(entries, cause, tmp_path):
    entries = [(EntryType.DIRECTORY, "", 0o755, b""), *entries]
    metadata = pack_index(
        [Record(entry_type, name, mode, 0, data) for entry_type, name, mode, data in entries]
    )
    with pytest.raises(DamagedFileError, match=cause):
        write_directory(tmp_path / "out", Content(generate_blobs(0), "directory", metadata))
    assert not any(tmp_path.iterdir())


def test_index_round_trips_extreme_times_and_rejects_every_truncation():
    records = [
        Record(EntryType.DIRECTORY, "", 0o3777, 2**63 - 1, b""),
        Record(EntryType.FILE, os.fsdecode(b"\xff"), 0, -(2**63), b"data"),
    ]
    metadata = pack_index(records)
    assert unpack_index("directory", metadata) == records
    for size in range(len(metadata)):
        with pytest.raises(DamagedFileError):
            unpack_index("directory", metadata[:size])


def test_corrupt_indices_and_nonempty_directories_are_rejected(directory, tmp_path):
    content = read_directory(directory)
    for corrupted in (
        Content(content.symbols, "directory", content.metadata[:-2]),
        Content(content.symbols[1:], "directory", content.metadata),
    ):
        with pytest.raises(DamagedFileError):
            write_directory(tmp_path / "out", corrupted)
    with pytest.raises(OutputError, match="not empty"):
        write_directory(directory, content)


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_palette_images_are_coded_as_colors_and_keep_their_indices(mode, tmp_path):
    (tmp_path / "in").mkdir()
    for seed in range(3):
        Image.fromarray(generate_photo(8, 8, seed)).convert(mode).quantize(9).save(
            tmp_path / f"in/{seed}.png"
        )
    content = read_directory(tmp_path / "in")
    np.testing.assert_array_equal(content.symbols, read_items(tmp_path / "in"))
    write_directory(tmp_path / "out", content)
    for name, pixels in zip(sorted(list_paths(tmp_path / "in")), content.symbols, strict=True):
        with (
            Image.open(tmp_path / "in" / name) as original,
            Image.open(tmp_path / "out" / name) as restored,
        ):
            np.testing.assert_array_equal(pixels, original.convert(mode))
            assert (restored.tobytes(), restored.getpalette()) == (
                original.tobytes(),
                original.getpalette(),
            )


def test_an_invalid_directory_is_rejected_early(directory, monkeypatch):
    def reject_shape(shape):
        raise InputError(f"not {shape}")

    Image.new("L", (9, 7)).save(directory / "d.png")
    (directory / "last.png").write_bytes(b"P5 99999 99999 255 ")  # To read it is another error.
    monkeypatch.setattr(stacks, "_INITIAL_IMAGE_COUNT", 2)
    with pytest.raises(InputError, match=r"not \(2, 8, 8\)"):
        read_directory(directory, reject_shape)
    with pytest.raises(InputError, match="found 7×9"):
        read_directory(directory)
    with (directory / "clip.mp4").open("wb") as sparse:
        sparse.truncate(stacks.MAX_EXTRA_FILE_BYTES + 1)
    with pytest.raises(InputError, match="128 MiB"):
        read_directory(directory, reject_shape)
