import io
import os
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from small_codecs import (
    BLOCK_ROWS,
    Pipe,
    create_small_codec,
    damage_block,
    flip_bits,
    generate_noise,
    generate_readings,
    get_array_model,
    get_byte_model,
)
from support import generate_prose, run_python

import bitfold
from bitfold.errors import ConfigError, DamagedFileError, FormatError, InputError, OutputError

DATA = generate_prose(BLOCK_ROWS) + generate_noise(3 * BLOCK_ROWS + 50)


@pytest.fixture(scope="module")
def codec():
    return create_small_codec(get_byte_model())


@pytest.fixture(scope="module")
def blob(codec):
    return codec.compress(DATA)


@pytest.mark.parametrize("step", [1, BLOCK_ROWS, 333, len(DATA)])
def test_any_writes_give_the_bytes_of_compress(codec, blob, step):
    sink = io.BytesIO()
    with bitfold.open(sink, "wb", model=codec) as file:
        for offset in range(0, len(DATA), step):
            file.write(DATA[offset : offset + step])
        assert file.tell() == len(DATA)
    assert sink.getvalue() == blob


def test_text_is_written_appended_and_read_by_line(tmp_path):
    get_byte_model().save(tmp_path / "model.safetensors")
    for mode, line in (("xt", "déjà\n"), ("at", "vu\n")):
        with bitfold.open(tmp_path / "t.bf", mode, model=tmp_path, encoding="utf-8") as file:
            file.write(line)
    with bitfold.open(tmp_path / "t.bf", "rt", model=tmp_path, encoding="utf-8") as file:
        assert list(file) == ["déjà\n", "vu\n"]


@settings(max_examples=20)
@given(st.lists(st.tuples(st.integers(0, 2000), st.integers(-1, 500)), max_size=4))
def test_seeks_and_reads_match_a_plain_file_across_members(codec, blob, moves):
    plain = io.BytesIO(DATA * 2)
    with bitfold.open(io.BytesIO(blob + codec.compress(b"") + blob), model=codec) as file:
        for offset, count in moves:
            assert file.seek(offset) == plain.seek(offset)
            assert (file.read(count), file.tell()) == (plain.read(count), plain.tell())
        assert file.seek(-3, os.SEEK_END) == plain.seek(-3, os.SEEK_END)
        assert file.read() == DATA[-3:]


def test_seeking_passes_blocks_unread_even_damaged_ones(codec, blob):
    with bitfold.open(io.BytesIO(damage_block(blob, 1)), model=codec) as file:
        file.seek(2 * BLOCK_ROWS + 5)
        assert file.read() == DATA[2 * BLOCK_ROWS + 5 :]
        file.seek(BLOCK_ROWS)
        with pytest.raises(DamagedFileError, match="block at byte"):
            file.read(1)


def test_no_damage_makes_a_seek_land_on_other_bytes(codec):
    data = generate_noise(2 * BLOCK_ROWS + 9)
    blob = codec.compress(data)
    for position in range(len(blob)):
        with bitfold.open(io.BytesIO(flip_bits(blob, position, 2) + blob), model=codec) as file:
            try:
                file.seek(len(data) + 1)
                actual = file.read(5)
            except bitfold.BitfoldError:
                continue
        assert actual == data[1:6]


@pytest.mark.parametrize("source", [Pipe, io.BytesIO])
def test_damage_never_turns_into_the_end_of_the_file(codec, blob, source):
    with bitfold.open(source(blob), model=codec) as file:
        assert file.seekable() == (source is not Pipe)
        assert file.read() == DATA
    with bitfold.open(source(blob[:-30]), model=codec) as file:
        for _ in range(2):
            with pytest.raises(DamagedFileError, match="truncated"):
                file.read()


def test_tarfile_works_through_it_with_an_embedded_model(codec, tmp_path):
    (tmp_path / "a").write_bytes(b"the fox")
    with (
        bitfold.open(tmp_path / "t.bf", "w", model=codec, embed_model=True) as file,
        tarfile.open(fileobj=file, mode="w") as tar,
    ):
        tar.add(tmp_path / "a", "a")
    with bitfold.open(tmp_path / "t.bf") as file, tarfile.open(fileobj=file) as tar:
        assert tar.extractfile("a").read() == b"the fox"


@pytest.mark.parametrize("load", [str, bitfold.load])
def test_writer_neither_replaces_nor_exposes_its_model(tmp_path, load):
    path = tmp_path / "private" / "model.safetensors"
    path.parent.mkdir(0o700)
    get_byte_model().save(path)
    path.chmod(0o644)
    model, expected = load(path), path.read_bytes()
    bitfold.open(tmp_path / "t.bf", "w", model=model, embed_model=True).close()
    assert (tmp_path / "t.bf").stat().st_mode & 0o077 == 0
    with pytest.raises(OutputError, match="is the model"):
        bitfold.open(path, "w", model=model)
    assert path.read_bytes() == expected


def test_a_bad_argument_leaves_the_file_as_it_was(codec, tmp_path):
    (tmp_path / "f").write_bytes(b"precious")
    for mode, arguments, variant in [
        ("w", {"model": tmp_path / "absent"}, InputError),
        ("w", {"model": create_small_codec(get_array_model())}, ConfigError),
        ("w", {"model": codec, "coder": "zip"}, ConfigError),
        ("w", {"model": codec, "encoding": "utf-8"}, InputError),
        ("wt", {"model": codec, "encoding": "klingon"}, InputError),
        ("w+", {"model": codec}, InputError),
        ("x", {"model": codec}, OutputError),
    ]:
        with pytest.raises(variant):
            bitfold.open(tmp_path / "f", mode, **arguments)
    assert (tmp_path / "f").read_bytes() == b"precious"


def test_an_array_is_not_read_as_bytes():
    codec = create_small_codec(get_array_model())
    with pytest.raises(FormatError, match="array"):
        bitfold.open(io.BytesIO(codec.compress(generate_readings(5))), model=codec).read()


def test_a_file_that_lost_a_block_gets_no_end_mark():
    codec, sink = create_small_codec(get_byte_model()), io.BytesIO()
    with bitfold.open(sink, "w", model=codec) as file:
        file.write(generate_noise(BLOCK_ROWS))
        codec.engine.encode = lambda *_: 1 / 0
        with pytest.raises(ZeroDivisionError):
            file.write(generate_noise(BLOCK_ROWS))
    with pytest.raises(DamagedFileError, match="truncated"):
        codec.decompress(sink.getvalue())


@pytest.mark.parametrize(
    ("mode", "data"), [("wb", "b'line ' * 20_000"), ("wt", "'line ' * 20_000")]
)
def test_a_file_that_is_left_open_is_completed_at_exit(tmp_path, mode, data):
    script = f"import sys, bitfold; file = bitfold.open(sys.argv[1], {mode!r}); file.write({data})"
    run_python("-c", script, tmp_path / "f")
    assert bitfold.decompress((tmp_path / "f").read_bytes()) == b"line " * 20_000


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8-sig"])
def test_a_byte_order_mark_is_written_once(codec, tmp_path, encoding):
    for text in ("één ", "twee"):
        with bitfold.open(tmp_path / "f", "at", model=codec, encoding=encoding) as file:
            file.write(text)
    assert codec.decompress((tmp_path / "f").read_bytes()) == "één twee".encode(encoding)


def test_nothing_is_appended_where_it_could_not_be_read(codec, blob, tmp_path):
    for content in (flip_bits(blob, len(blob) - 1), b"a plain log\n"):
        (tmp_path / "f").write_bytes(content)
        with pytest.raises(FormatError, match="cannot append"):
            bitfold.open(tmp_path / "f", "ab", model=codec)
        assert (tmp_path / "f").read_bytes() == content


def test_a_text_file_object_and_an_unknown_option_are_rejected(codec):
    with pytest.raises(InputError, match="binary file"):
        bitfold.open(io.StringIO(), "wb", model=codec)
    with pytest.raises(ConfigError, match="embed_model"):
        codec.compress(b"", embed_model=True)
