import contextlib
import tempfile
import zlib

import numpy as np
import pytest
from small_codecs import (
    BLOCK_ROWS,
    build_member,
    create_small_codec,
    damage_block,
    flip_bits,
    generate_noise,
    generate_readings,
    get_array_model,
    get_byte_model,
    list_frames,
)
from support import generate_prose

from bitfold.coding import salvage as salvage_module
from bitfold.coding.codec import assemble_array
from bitfold.coding.container import SYNC_MARKER, Block
from bitfold.coding.model_resolver import ModelResolver
from bitfold.coding.salvage import Salvage
from bitfold.errors import DamagedFileError, WrongModelError

BLOCKS = [
    generate_prose(BLOCK_ROWS),
    generate_noise(BLOCK_ROWS),
    generate_prose(BLOCK_ROWS, 1),
    generate_noise(50),
]


@pytest.fixture(scope="module")
def codec():
    return create_small_codec(get_byte_model())


@pytest.fixture(scope="module")
def blob(codec):
    return codec.compress(b"".join(BLOCKS))


@contextlib.contextmanager
def open_salvage(codec, blob):
    with tempfile.TemporaryFile() as file:
        file.write(blob)
        yield Salvage(file, ModelResolver(codec))


def run_salvage(codec, blob):
    with open_salvage(codec, blob) as salvage:
        return [
            block.tobytes() for _, blocks in salvage.decode_members() for block in blocks
        ], salvage.gaps


def test_a_valid_file_has_no_gaps(codec, blob):
    assert run_salvage(codec, blob + codec.compress(b"") + blob) == (BLOCKS * 2, [])


@pytest.mark.parametrize(
    ("number", "gap"),
    [(0, "bytes 0 to 199"), (2, "bytes 400 to 599"), (3, "any bytes from 600 to the end")],
)
def test_a_damaged_block_costs_itself_alone(codec, blob, number, gap):
    retained = BLOCKS[:number] + BLOCKS[number + 1 :]
    assert run_salvage(codec, damage_block(blob, number)) == (retained, [f"lost {gap}"])


def test_damage_to_any_one_byte_costs_one_block_at_most_and_is_listed(codec, monkeypatch):
    monkeypatch.setattr(codec.engine, "get_max_block_rows", lambda _: 12)
    blocks = [generate_noise(12, seed) for seed in range(5)]
    blob = codec.compress(b"".join(blocks[:3])) + codec.compress(b"".join(blocks[3:]))
    for position in range(len(blob)):
        for corrupted in (flip_bits(blob, position, 0x81), blob[:position] + blob[position + 1 :]):
            retained, gaps = run_salvage(codec, corrupted)
            assert retained == [block for block in blocks if block in retained]
            assert len(retained) >= 4 and gaps


def test_a_wiped_start_and_a_cut_end_leave_the_middle(codec, blob):
    retained, gaps = run_salvage(codec, bytes(40) + blob[40:-20])
    assert retained == BLOCKS[1:3]
    assert gaps == ["lost bytes 0 to 199", "lost any bytes from 600 to the end"]


def test_a_damaged_header_is_rebuilt_from_the_model(codec):
    for embed_model, position in ((False, 5), (True, 500)):
        with tempfile.TemporaryFile() as sink, tempfile.TemporaryFile() as source:
            source.write(BLOCKS[0])
            source.seek(0)
            codec.write(sink, source, codec.options(coder="ans"), embed_model=embed_model)
            sink.seek(0)
            retained, gaps = run_salvage(codec, flip_bits(sink.read(), position))
        assert (retained, gaps) == (
            BLOCKS[:1],
            ["the header at byte 0 is damaged, and was rebuilt"],
        )


@pytest.mark.parametrize("model", [0, 1], ids=["same model", "another model"])
def test_a_compressed_file_within_a_stored_block_is_never_taken_for_content(codec, model):
    inner = create_small_codec(get_byte_model(model))
    short, long = inner.compress(b"the fox"), inner.compress(generate_prose(4 * BLOCK_ROWS))
    data = (
        generate_noise(30)
        + short
        + generate_noise(20)
        + long
        + generate_noise(BLOCK_ROWS)
        + short
        + generate_noise(9)
    )
    blocks = [data[offset : offset + BLOCK_ROWS] for offset in range(0, len(data), BLOCK_ROWS)]
    stored = [(Block(len(block), True, block), zlib.crc32(block)) for block in blocks]
    blob = build_member(codec.build_header(codec.options()), *stored)
    for position in range(len(blob)):
        for corrupted in (flip_bits(blob, position, 0x81), blob[:position] + blob[position + 1 :]):
            retained, _ = run_salvage(codec, corrupted)
            assert retained == [block for block in blocks if block in retained]
            assert len(retained) >= len(blocks) - 1
    assert run_salvage(codec, blob[:-15])[0] == blocks[:-1]


def test_a_member_that_was_appended_to_a_cut_stored_block_is_kept(codec, blob):
    cut = blob[: list_frames(blob)[1].position + 40]
    assert run_salvage(codec, cut + codec.compress(b"the fox"))[0] == [BLOCKS[0], b"the fox"]


def test_an_array_keeps_its_intact_rows():
    codec, array = create_small_codec(get_array_model()), generate_readings((6, BLOCK_ROWS // 2))
    with open_salvage(codec, damage_block(codec.compress(array), 1)) as salvage:
        (content,) = [
            assemble_array(header.array, blocks) for header, blocks in salvage.decode_members()
        ]
    np.testing.assert_array_equal(content.symbols, array[[0, 1, 4, 5]])


def test_the_wrong_model_and_a_foreign_file_are_errors(codec, blob):
    with pytest.raises(WrongModelError):
        run_salvage(create_small_codec(get_byte_model(1)), blob)
    with pytest.raises(DamagedFileError, match="no block is intact"):
        run_salvage(codec, generate_noise(500))


def test_false_openings_do_not_take_quadratic_time(codec, blob, monkeypatch):
    monkeypatch.setattr(salvage_module, "_SMALL_FILE_BYTES", 0)
    false_opening = SYNC_MARKER + b"\x01" + bytes(4) + b"\x02\xff\xff\x7f"
    retained, gaps = run_salvage(
        codec, blob[: list_frames(blob)[1].position] + false_opening * 5000
    )
    assert retained == BLOCKS[:1]
    assert "gave up" in gaps[0]
