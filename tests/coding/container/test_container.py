import io
import itertools
import tracemalloc
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from small_codecs import Pipe, build_member, flip_bits, list_frames

from bitfold.coding import container
from bitfold.coding.container import ArrayLayout, Block, Header, Reader
from bitfold.errors import DamagedFileError, FormatError, InputError
from bitfold.file_io.content import SOURCE_FORMATS

HEADER = Header(b"abcdef", "range")


def build_stored_file(*contents, header=HEADER):
    return build_member(
        header, *((Block(len(data), True, data), zlib.crc32(data)) for data in contents)
    )


layouts = st.builds(
    ArrayLayout,
    st.sampled_from(container.DTYPES).map(np.dtype),
    st.lists(st.integers(0, 2**62), max_size=4).map(tuple),
    st.sampled_from(SOURCE_FORMATS[1:]),
    st.binary(max_size=20) | st.just(b"name" * 100),
)
headers = st.builds(
    Header,
    st.binary(min_size=6, max_size=6),
    st.sampled_from(container.CODERS),
    st.none() | layouts,
    st.integers(0, 255),
    st.booleans(),
    st.text(max_size=10),
    st.binary(max_size=10),
    st.integers(1, 300),
    st.binary(max_size=8),
    st.binary(max_size=8),
    st.none() | st.floats(0, 100),
    st.none() | st.floats(0, 100),
)


@settings(max_examples=25)
@given(headers, st.lists(st.binary(min_size=1, max_size=200), max_size=3))
def test_a_member_reads_back_through_a_slow_pipe(header, contents):
    actual = [
        (member.header, [frame.block.payload for frame in member.frames])
        for member in Reader(Pipe(build_stored_file(*contents, header=header) * 2)).read_members()
    ]
    assert actual == [(header, contents)] * 2


def test_the_bytes_are_those_that_the_manual_specifies():
    def encode_word(value):
        return value.to_bytes(4, "little")

    header = b"\xbfBF\x01abcdef\x00"
    seed = zlib.crc32(header)
    first_check = zlib.crc32(encode_word(zlib.crc32(b"hi")), seed)
    first = b"\x05\x02hi" + encode_word(first_check)
    second_check = zlib.crc32(encode_word(zlib.crc32(b"!")), first_check)
    second = b"\xbfblk\x02" + encode_word(first_check) + b"\x03\x01!" + encode_word(second_check)
    parts = [(first, seed), (second, first_check), (b"\0", second_check)]
    expected = header + b"".join(
        part + encode_word(zlib.crc32(part, checksum)) for part, checksum in parts
    )
    assert build_stored_file(b"hi", b"!") == expected


def test_version_2_has_the_specified_bytes():
    layout = ArrayLayout(np.dtype("<u2"), (2, 300), "image_file", b"d")
    header = Header(b"abcdef", "ans", layout, payload_version=2, source_digest=b"xy", quality=2.0)
    flags = b"\xa1\x03"  # 1 + 32 + 128 + 256
    array_field = b"\x05\x03\x02\x02\xac\x02\x02d"
    expected = b"\xbfBF\x02abcdef\x01" + flags + array_field + b"\x02\x02xy" + bytes(7) + b"\x40"
    assert container.pack_header(header) == expected


def test_appending_a_dtype_changes_no_version_1_header(monkeypatch):
    header = Header(b"abcdef", "range", ArrayLayout(np.dtype("<u2"), (0,), "idx"))
    blob = build_stored_file(header=header)
    monkeypatch.setattr(container.header, "DTYPES", (*container.DTYPES, "<f4"))
    assert build_stored_file(header=header) == blob
    assert next(Reader(io.BytesIO(blob)).read_members()).header == header

    header = Header(b"abcdef", "range", ArrayLayout(np.dtype("<f4"), (0,), "idx"))
    assert (
        next(Reader(io.BytesIO(build_stored_file(header=header))).read_members()).header == header
    )


def test_one_full_block_costs_32_bytes_at_most():
    assert len(build_stored_file(bytes(1 << 23))) - (1 << 23) <= 32


def test_every_flipped_bit_is_detected():
    blob = build_stored_file(
        b"one", b"two", header=Header(b"abcdef", "ans", model_name="hf:a", model=b"m")
    )
    for position in range(len(blob)):
        for bit in range(8):
            with pytest.raises(FormatError):
                list_frames(flip_bits(blob, position, 1 << bit))


def test_every_truncation_is_detected():
    blob = build_stored_file(b"one", b"two")
    for length in range(1, len(blob)):
        with pytest.raises(DamagedFileError, match="truncated"):
            list_frames(blob[:length])


def test_a_block_that_is_dropped_repeated_moved_or_foreign_is_detected():
    def split_frames(blob):
        starts = [0, *(frame.position for frame in list_frames(blob)[1:]), len(blob) - 5, len(blob)]
        return [blob[start:end] for start, end in itertools.pairwise(starts)]

    a, b, c, end = split_frames(build_stored_file(b"aaa", b"bbb", b"ccc"))
    foreign_block = split_frames(build_stored_file(b"xxx", b"bbb", b"ccc"))[1]
    for parts in ([a, c], [a, b], [a, b, b, c], [a, c, b], [a, foreign_block, c]):
        with pytest.raises(DamagedFileError):
            list_frames(b"".join([*parts, end]))


@pytest.mark.parametrize(
    ("blob", "cause"),
    [
        (b"", "not a bitfold file: it is empty"),
        (b"\x1f\x8b\x08\x00", "not a bitfold file"),
        (b"\xbfBF\x03" + bytes(20), "format 3 is newer"),
        (b"\xbfBF\x02abcdef\x63\x00", "unknown coder 99.*newer bitfold"),
        (b"\xbfBF\x02abcdef\x00\x80\x80\x40", "unknown flag 20.*newer bitfold"),
        (b"\xbfBF\x02abcdef\x00\x01\x63\x00", "unknown form 99.*newer bitfold"),
        (build_stored_file(b"one") + b"junk", "what follows the end mark"),
    ],
)
def test_a_foreign_file_is_named_as_such(blob, cause):
    with pytest.raises(FormatError, match=cause):
        list_frames(blob)


def test_a_malformed_length_allocates_little(tmp_path):
    (tmp_path / "forged").write_bytes(build_stored_file()[:-5] + b"\x03\xff\xff\xff\xff\x03")
    tracemalloc.start()
    with (tmp_path / "forged").open("rb") as stream, pytest.raises(DamagedFileError):
        next(Reader(stream).read_members())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 32 << 20


def test_details_that_inflate_past_the_limit_are_rejected(monkeypatch):
    layout = ArrayLayout(np.dtype("u1"), (0,), "folder", bytes(5000))
    blob = build_stored_file(header=Header(b"abcdef", "range", layout))
    monkeypatch.setattr(container.header, "MAX_METADATA_BYTES", 1000)
    with pytest.raises(DamagedFileError):
        list_frames(blob)
    with pytest.raises(InputError, match="limits"):
        container.Writer(io.BytesIO(), Header(b"abcdef", "range", layout))
