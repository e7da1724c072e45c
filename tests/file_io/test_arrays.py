import gzip
import io
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from bitfold.errors import DamagedFileError, InputError
from bitfold.file_io.arrays import has_array_signature, parse_array, read_array, write_array
from bitfold.file_io.content import Content


def build_npy(array, version=None):
    file = io.BytesIO()
    np.lib.format.write_array(file, array, version)
    return file.getvalue()


def build_idx(array, code=8):
    return struct.pack(f">2xBB{array.ndim}I", code, array.ndim, *array.shape) + array.tobytes()


def serialize_content(content):
    file = io.BytesIO()
    write_array(file, content)
    return file.getvalue()


@given(
    arrays.arrays(
        arrays.integer_dtypes() | arrays.unsigned_integer_dtypes() | arrays.boolean_dtypes(),
        arrays.array_shapes(min_dims=0, min_side=0),
    ),
    st.sampled_from("CF"),
    st.sampled_from([(1, 0), (2, 0), (3, 0)]),
)
def test_npy_round_trips_byte_for_byte(array, order, version):
    data = build_npy(np.array(array, order=order), version)
    content = parse_array(data)
    np.testing.assert_array_equal(content.symbols, array, strict=True)
    assert (
        serialize_content(Content(content.symbols.copy(), content.source_format, content.metadata))
        == data
    )


def test_a_default_header_is_not_stored():
    assert parse_array(build_npy(np.zeros((100, 28, 28), np.uint8))).metadata == b""


@pytest.mark.parametrize(("code", "dtype"), [(8, "u1"), (9, "i1"), (11, ">i2"), (12, ">i4")])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_idx_round_trips_decompressed(code, dtype, pack, tmp_path):
    array = np.arange(24).reshape(2, 3, 4).astype(dtype)
    (tmp_path / "file").write_bytes(data := pack(build_idx(array, code)))
    content = read_array(tmp_path / "file")
    assert has_array_signature(data)
    np.testing.assert_array_equal(content.symbols, array)
    assert serialize_content(content) == build_idx(array, code)


STACK = np.zeros((5, 4, 4), np.uint8)


@pytest.mark.parametrize(
    "data",
    [
        build_npy(STACK) + build_npy(STACK[0]),
        build_idx(STACK) + b"\0",
        build_npy(np.array([0, 1, 2, 255], np.uint8).view(bool)),
    ],
    ids=["two arrays", "IDX trailer", "booleans over 1"],
)
def test_trailers_and_invalid_booleans_round_trip(data):
    content = parse_array(data, allow_trailer=True)
    symbols = content.symbols.astype(np.uint16).astype(content.symbols.dtype)  # As a codec does.
    assert serialize_content(Content(symbols, content.source_format, content.metadata)) == data


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (
            build_idx(STACK)[:-3],
            r"truncated: expected 80 bytes for shape \(5, 4, 4\), and found 77",
        ),
        (build_idx(STACK)[:9], "expected a header of 16 bytes, and found 9"),
        (gzip.compress(build_idx(STACK)[:-3]), "truncated: expected 80"),
        (gzip.compress(build_idx(STACK))[:-9], "gzip stream is truncated"),
        (gzip.compress(build_idx(STACK) + bytes(1 << 20)), "has data after its array"),
        (struct.pack(">2xBB3I", 8, 3, *[2**32 - 1] * 3), "truncated"),
        (build_npy(STACK)[:40], "header is damaged"),
        (build_npy(STACK.astype(float)), "expected an array of integers, and found float64"),
        (build_npy(STACK.astype(object)), "found object"),
        (b"plain text", "expected a .npy or IDX file"),
        (b"", "empty"),
    ],
    ids=range(11),
)
def test_error_names_the_malformed_file_and_the_cause(data, message, tmp_path):
    (tmp_path / "bad").write_bytes(data)
    with pytest.raises(InputError, match=f"bad: .*{message}"):
        read_array(tmp_path / "bad")


@pytest.mark.parametrize(
    "content",
    [
        Content(STACK, "npy", b"nonsense"),
        Content(STACK, "npy", build_npy(STACK[:2])[:128]),
        Content(STACK.astype(np.uint64), "idx"),
    ],
)
def test_mismatched_metadata_is_rejected(content):
    with pytest.raises(DamagedFileError):
        serialize_content(content)
