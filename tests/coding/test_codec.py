import io
import os
import pickle
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from small_codecs import (
    BLOCK_ROWS,
    Pipe,
    build_member,
    create_small_codec,
    damage_block,
    generate_noise,
    generate_readings,
    get_array_model,
    get_byte_model,
    list_frames,
)
from support import generate_prose, run_python

from bitfold import BitfoldError, Codec
from bitfold.coding.container import ArrayLayout, Block, Reader
from bitfold.coding.engine import EncodedBlock
from bitfold.coding.registry import FAMILIES
from bitfold.errors import (
    ConfigError,
    DamagedFileError,
    DeviceError,
    InputError,
    ModelError,
    WrongModelError,
)
from bitfold.file_io.content import Content


@pytest.fixture
def codec():
    return create_small_codec(get_byte_model())


@pytest.fixture
def arrays():
    return create_small_codec(get_array_model())


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"x",
        bytes(range(256)),
        b"the \xff\xfe fox",
        *map(generate_prose, (BLOCK_ROWS, BLOCK_ROWS + 1, 3 * BLOCK_ROWS)),
    ],
    ids=len,
)
def test_any_bytes_round_trip(codec, data):
    assert codec.decompress(codec.compress(data)) == data


def test_only_the_blocks_that_would_grow_are_stored(codec):
    data = generate_prose(BLOCK_ROWS) + generate_noise(BLOCK_ROWS) + generate_prose(BLOCK_ROWS)
    blob = codec.compress(data)
    assert [frame.block.is_stored for frame in list_frames(blob)] == [False, True, False]
    assert codec.decompress(blob) == data


def test_a_pipe_gives_the_same_bytes(codec):
    sink = io.BytesIO()
    codec.write(sink, Pipe(generate_prose(500)), codec.options())
    assert sink.getvalue() == codec.compress(generate_prose(500))


def test_joined_files_decode_in_turn_each_with_its_coder(codec):
    parts = [codec.compress(generate_prose(50), coder=coder) for coder in codec.engine.coders]
    assert len(set(parts)) == 4
    assert codec.decompress(b"".join(parts)) == generate_prose(50) * 4


def test_threads_share_a_codec_and_it_pickles():
    codec, texts = (
        Codec(get_byte_model(), threads=1),
        [generate_prose(100, seed) for seed in range(8)],
    )
    with ThreadPoolExecutor(4) as pool:
        blobs = list(pool.map(codec.compress, texts))
    assert list(map(pickle.loads(pickle.dumps(codec)).decompress, blobs)) == texts


def test_the_wrong_model_is_named_with_the_right_one(codec):
    names = [get_byte_model(seed).identity.hex() for seed in (0, 1)]
    with pytest.raises(WrongModelError, match=".*".join(names)):
        create_small_codec(get_byte_model(1)).decompress(codec.compress(b"the fox"))


def test_a_damaged_block_is_reported_with_its_position(codec):
    blob = codec.compress(generate_prose(3 * BLOCK_ROWS))
    with pytest.raises(DamagedFileError, match=f"byte {list_frames(blob)[1].position} "):
        codec.decompress(damage_block(blob, 1))


@pytest.mark.parametrize(
    "array",
    [
        generate_readings(450),
        generate_readings((3, 5, 7), ">i4"),
        np.asfortranarray(generate_readings((6, 9), "u2")),
        generate_readings((6, 9))[::2, ::-1],
        generate_readings((0, 4)),
        generate_readings(()),
        generate_readings(30) > 0,
        torch.tensor(generate_readings((4, 4), "i8")),
    ],
)
def test_an_array_round_trips_in_its_shape_and_type(arrays, array):
    restored = arrays.decompress(arrays.compress(array))
    np.testing.assert_array_equal(restored, np.asarray(array), strict=True)
    assert restored.flags.writeable


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (np.array([0, 1, 4]), "found 4 at position 2"),
        (np.array([[0, -1]]), r"found -1 at position \(0, 1\)"),
        (np.zeros(3), "float64"),
        (b"bytes", "expected an integer array"),
        ([[1], [1, 2]], "expected an array"),
    ],
)
def test_what_an_array_model_cannot_code_is_named(arrays, data, cause):
    with pytest.raises(InputError, match=cause):
        arrays.compress(data)


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        ("text", {}, "encode it first"),
        (np.zeros(3, "u1"), {}, "tobytes"),
        (b"", {"coder": "bits_back"}, "these do: range, ans"),
        (b"", {"max_error": 2}, "needs a photo model"),
        (b"", {"quality": 2}, "lossless"),
        (b"", {"given": 3}, "takes no side information"),
        (b"", {"batch_size": 0}, "at least 1"),
    ],
)
def test_what_a_byte_model_cannot_do_is_named(codec, data, options, cause):
    with pytest.raises(BitfoldError, match=cause):
        codec.compress(data, **options)


def set_family_options(monkeypatch, codec, *options):
    name = codec.file.family
    monkeypatch.setitem(FAMILIES, name, replace(FAMILIES[name], options=options))


def test_a_lossy_model_needs_exactly_one_finite_level(arrays, monkeypatch):
    set_family_options(monkeypatch, arrays, "quality", "psnr")
    arrays.engine.lossy = True
    for options in ({}, {"quality": 1, "psnr": 30}, {"psnr": float("nan")}):
        with pytest.raises(ConfigError):
            arrays.options(**options)


def test_an_error_over_the_bound_is_never_written(arrays, monkeypatch):
    set_family_options(monkeypatch, arrays, "max_error")
    arrays.engine.encode = lambda block, options: EncodedBlock(b"", block + 2)
    arrays.compress(generate_readings(9), max_error=2)
    with pytest.raises(ModelError, match="error of 2; expected at most max_error=1"):
        arrays.compress(generate_readings(9), max_error=1)


def test_records_need_their_own_family(codec):
    with pytest.raises(InputError, match="experiment=records"):
        codec.compress_records([b"one"])


@pytest.mark.parametrize("device", ["cuda:99", "tpu", "cuda:x"])
def test_a_missing_device_is_named(device):
    with pytest.raises(DeviceError, match=device):
        Codec(get_byte_model(), device)


@pytest.mark.parametrize(
    "block",
    [Block(1 << 60, False, b"1234"), Block(5, True, b"123"), Block(2, False, b"12345678")],
)
def test_a_malformed_length_is_rejected_before_the_model_runs(codec, block):
    codec.engine.decode = None
    with pytest.raises(DamagedFileError, match="impossible length"):
        codec.decompress(build_member(codec.build_header(codec.options()), (block, 0)))


@pytest.mark.parametrize("shape", [(1 << 60,), (2,), (0, 1 << 62, 1 << 62), (1 << 40, 1 << 40)])
@pytest.mark.parametrize("blocks", [0, 1])
def test_a_malformed_shape_is_rejected(arrays, shape, blocks):
    header = replace(
        arrays.build_header(arrays.options()), array=ArrayLayout(np.dtype("u1"), shape)
    )
    with pytest.raises(DamagedFileError):
        arrays.decompress(
            build_member(header, *[(Block(3, True, bytes(3)), zlib.crc32(bytes(3)))] * blocks)
        )


def test_a_named_model_that_changed_is_not_called_another():
    old, new = (
        create_small_codec(replace(get_byte_model(seed), public_name="hf:a@1")) for seed in (0, 1)
    )
    with pytest.raises(WrongModelError, match="the model changed"):
        new.decompress(old.compress(b"x"))


def test_a_pipe_with_no_data_yet_is_not_taken_to_have_ended(codec):
    reader, writer = os.pipe()
    os.set_blocking(reader, False)
    with open(reader, "rb") as source, open(writer, "wb"), pytest.raises(InputError):
        codec.write(io.BytesIO(), source, codec.options())


def test_work_is_shared_out_even_after_the_main_thread_has_ended():
    script = """
import threading
from bitfold.coding.kernels.thread_pool import map_in_threads

def late():
    threading.main_thread().join()
    print(map_in_threads(abs, [-1, -2, -3], 2))

threading.Thread(target=late).start()
"""
    assert run_python("-c", script).strip() == "[1, 2, 3]"


def test_an_array_that_changes_during_coding_gives_a_file_that_decodes(arrays, monkeypatch):
    symbols = generate_readings(2 * BLOCK_ROWS)
    expected, encode = (
        np.concatenate([symbols[:BLOCK_ROWS], np.zeros(BLOCK_ROWS, "u1")]),
        arrays.engine.encode,
    )

    def encode_and_overwrite(block, options):
        encoded = encode(block, options)
        symbols[:] = 0
        return encoded

    monkeypatch.setattr(arrays.engine, "encode", encode_and_overwrite)
    np.testing.assert_array_equal(arrays.decompress(arrays.compress(symbols)), expected)


@pytest.mark.parametrize("value", [4, 256, -1])
def test_a_value_that_leaves_the_alphabet_during_coding_is_rejected(arrays, value):
    symbols = generate_readings(2 * BLOCK_ROWS, "i2")
    blocks = arrays.split_blocks(Content(symbols), arrays.options())
    next(blocks)
    symbols[-1] = value
    with pytest.raises(InputError, match=f"changed during coding.* found {value} "):
        next(blocks)


@pytest.mark.parametrize(("digest", "expected_quality"), [(b"", None), (b"digest", 60.0)])
def test_quality_is_recorded_only_with_a_source_digest(arrays, digest, expected_quality):
    sink, options = io.BytesIO(), replace(arrays.options(), quality=60.0)
    arrays.write(sink, Content(generate_readings(9)), options, source_digest=digest)
    header = next(Reader(io.BytesIO(sink.getvalue())).read_members()).header
    assert (header.source_digest, header.quality) == (digest, expected_quality)
