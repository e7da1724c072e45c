"""`flush` makes data recoverable, and appending repairs the file of a killed writer."""

import contextlib
import io
import os
import sys

import pytest
from small_codecs import (
    BLOCK_ROWS,
    create_small_codec,
    flip_bits,
    generate_noise,
    get_array_model,
    get_byte_model,
    list_frames,
)
from small_codecs import generate_readings as make_readings
from support import generate_prose

import bitfold
from bitfold.coding.container import END_MARK_BYTES
from bitfold.coding.file_object import output_file
from bitfold.errors import DamagedFileError, FormatError, OutputError

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs flock")


@pytest.fixture(scope="module")
def codec():
    return create_small_codec(get_byte_model())


@pytest.fixture
def skip_process_scan(monkeypatch):
    """For tests that append thousands of times, since a scan of /proc takes milliseconds."""
    monkeypatch.setattr(output_file, "_count_write_descriptors", lambda path: 1)


def write_member(codec, chunks, **arguments):
    """Return a member with a block for each chunk, and its length after each `flush`."""
    sink, lengths = io.BytesIO(), []
    with bitfold.open(sink, "wb", model=codec, **arguments) as file:
        for chunk in chunks:
            file.write(chunk)
            file.flush()
            lengths.append(sink.tell())
    return sink.getvalue(), lengths


def append_bytes(codec, path, data):
    with bitfold.open(path, "ab", model=codec) as file:
        offset = file.tell()
        file.write(data)
    return offset


@pytest.mark.parametrize("mode", ["wb", "wt"])
def test_flushed_lines_are_readable_before_close(codec, tmp_path, mode):
    lines = [b"line %d\n" % index for index in range(3)]
    with bitfold.open(tmp_path / "f", mode, model=codec) as file:
        for line in lines:
            file.write(line.decode() if mode == "wt" else line)
            file.flush()
            file.flush()
        with bitfold.open(tmp_path / "f", model=codec) as reader:
            assert [reader.readline() for _ in lines] == lines
            with pytest.raises(DamagedFileError, match="truncated"):
                reader.readline()
    assert len(list_frames((tmp_path / "f").read_bytes())) == len(lines)


def test_implicit_flushes_of_the_text_layer_end_no_block(codec):
    sink, text = io.BytesIO(), generate_prose(3 * BLOCK_ROWS + 7).decode()
    with bitfold.open(sink, "wt", model=codec, encoding="ascii", newline="") as file:
        for index, character in enumerate(text):
            assert file.tell() == index
            file.write(character)
            file.reconfigure(errors="strict")
    assert sink.getvalue() == codec.compress(text.encode())


def test_line_buffering_ends_a_block_at_each_line(codec):
    sink = io.BytesIO()
    with bitfold.open(sink, "wt", model=codec, encoding="ascii", newline="") as file:
        file.reconfigure(line_buffering=True)
        file.writelines(["a", "b\n", "c\n"])
    assert [frame.block.row_count for frame in list_frames(sink.getvalue())] == [3, 2]


def test_an_interrupted_flush_keeps_the_data_for_close(codec, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    sink = io.BytesIO()
    with bitfold.open(sink, "wb", model=codec) as file:
        file.write(b"pending")
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(codec.engine, "encode", raise_interrupt)
            file.flush()
    assert codec.decompress(sink.getvalue()) == b"pending"


def test_flush_after_a_failed_write_raises(codec, monkeypatch):
    with bitfold.open(io.BytesIO(), "wb", model=codec) as file:
        monkeypatch.setattr(codec.engine, "encode", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            file.write(generate_noise(BLOCK_ROWS))
        with pytest.raises(OutputError, match="earlier write"):
            file.flush()


@pytest.mark.usefixtures("skip_process_scan")
def test_appending_after_truncation_at_any_byte_keeps_every_complete_frame(codec, tmp_path):
    nested = write_member(codec, [generate_noise(5), generate_noise(6)])[0]
    members = [
        [generate_prose(60), generate_noise(9)],
        [],
        [nested[:-1] + generate_noise(20), generate_prose(50, seed=1)],
    ]
    blob, chunks_by_end = b"", {}
    for chunks in members:
        member, lengths = write_member(codec, chunks)
        chunks_by_end |= {
            len(blob) + end: chunk for end, chunk in zip(lengths, chunks, strict=True)
        }
        blob += member
    assert [frame.block.is_stored for frame in list_frames(blob)] == [False, True, True, False]
    path = tmp_path / "f"
    for length in range(len(blob) + 1):
        path.write_bytes(blob[:length])
        expected = b"".join(chunk for end, chunk in chunks_by_end.items() if end <= length)
        assert append_bytes(codec, path, b"new") == len(expected)
        assert codec.decompress(path.read_bytes()) == expected + b"new"


def test_appending_after_truncation_within_an_embedded_model(codec, tmp_path):
    first, second = codec.compress(b"old"), write_member(codec, [b"lost"], embed_model=True)[0]
    (tmp_path / "f").write_bytes(first + second[: len(second) // 2])
    append_bytes(codec, tmp_path / "f", b"new")
    assert codec.decompress((tmp_path / "f").read_bytes()) == b"oldnew"


@pytest.mark.parametrize("has_end_mark", [True, False])
@pytest.mark.usefixtures("skip_process_scan")
def test_no_bit_flip_makes_appending_discard_a_complete_frame(codec, tmp_path, has_end_mark):
    blob, lengths = write_member(
        codec, [generate_prose(120), generate_noise(9), generate_prose(120, seed=1)]
    )
    blob, path = blob if has_end_mark else blob[:-END_MARK_BYTES], tmp_path / "f"
    for position in range(len(blob) if has_end_mark else lengths[1]):
        for bits in (1, 0x20, 0x80):
            corrupted = flip_bits(blob, position, bits)
            path.write_bytes(corrupted)
            with contextlib.suppress(FormatError):
                append_bytes(codec, path, b"")
            assert path.read_bytes().startswith(corrupted)


def test_damage_that_resembles_truncation_is_rejected(codec, tmp_path):
    blob, lengths = write_member(codec, [generate_prose(120)])
    length_position = list_frames(blob)[0].position + 2
    corrupted_blob = bytearray(blob[: lengths[0]])
    corrupted_blob[length_position] += 3
    stored = write_member(codec, [generate_noise(BLOCK_ROWS - 1)])[0]
    array = create_small_codec(get_array_model()).compress(make_readings(50))
    for content in (
        corrupted_blob,
        stored[:30] + codec.compress(b"joined"),
        array[:-8],
        blob + b"x",
    ):
        (tmp_path / "f").write_bytes(content)
        with pytest.raises(FormatError, match="cannot append"):
            append_bytes(codec, tmp_path / "f", b"new")
        assert (tmp_path / "f").read_bytes() == content


@pytest.mark.parametrize("mode", ["a", "w"])
def test_the_file_of_a_live_writer_is_left_unchanged(codec, tmp_path, mode):
    with bitfold.open(tmp_path / "f", "w", model=codec) as file:
        file.write(b"first ")
        file.flush()
        with pytest.raises(OutputError, match="another writer"):
            bitfold.open(tmp_path / "f", mode, model=codec)
        file.write(b"second")
    assert codec.decompress((tmp_path / "f").read_bytes()) == b"first second"


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_live_writer_without_a_lock_is_detected(codec, tmp_path):
    with (tmp_path / "f").open("wb") as sink, bitfold.open(sink, "w", model=codec) as file:
        file.write(b"data")
        file.flush()
        with pytest.raises(OutputError, match="another writer"):
            bitfold.open(tmp_path / "f", "a", model=codec)
    assert codec.decompress((tmp_path / "f").read_bytes()) == b"data"


def test_writing_replaces_a_longer_file_and_accepts_a_device(codec, tmp_path):
    (tmp_path / "f").write_bytes(generate_noise(1000))
    for path in (tmp_path / "f", os.devnull):
        with bitfold.open(path, "w", model=codec) as file:
            file.write(b"data")
    assert (tmp_path / "f").read_bytes() == codec.compress(b"data")


@pytest.mark.parametrize("mode", ["w", "a"])
@pytest.mark.parametrize("file_exists", [False, True])
def test_a_file_is_as_private_as_the_model_that_it_embeds(tmp_path, mode, file_exists):
    model, path = tmp_path / "model.safetensors", tmp_path / "f"
    get_byte_model().save(model)
    model.chmod(0o600)
    if file_exists:
        path.touch()
        path.chmod(0o644)
    with bitfold.open(path, mode, model=model, embed_model=True):
        assert path.stat().st_mode & 0o777 == 0o600
