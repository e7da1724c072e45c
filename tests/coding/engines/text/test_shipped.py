"""Tests the text model that is bundled with the package."""

import inspect
import io
import lzma
import textwrap

import pytest

import bitfold
from bitfold.coding.store.model_names import list_shipped_models
from bitfold.errors import WrongModelError

TEXT = inspect.getsource(textwrap).encode()


def test_default_model_compresses_better_than_xz():
    blob = bitfold.compress(TEXT)
    assert bitfold.decompress(blob) == TEXT
    assert len(blob) < 0.9 * len(lzma.compress(TEXT, preset=9 | lzma.PRESET_EXTREME))
    assert bitfold.load().compress(TEXT) == blob


def test_crlf_round_trips_and_adds_under_two_percent():
    crlf = TEXT.replace(b"\n", b"\r\n")
    blob = bitfold.compress(crlf)
    assert bitfold.decompress(blob) == crlf
    assert len(blob) < 1.02 * len(bitfold.compress(TEXT))


def test_concatenated_and_empty_files_round_trip():
    blobs = [bitfold.compress(data) for data in (b"one\n", b"", b"two\n")]
    assert bitfold.decompress(b"".join(blobs)) == b"one\ntwo\n"


def test_default_model_is_resolved_when_another_is_specified(tiny_model, tmp_path):
    (path := tmp_path / "text.bf").write_bytes(bitfold.compress(TEXT))
    with bitfold.open(path, model=tiny_model("text")) as file:
        assert file.read() == TEXT


def test_missing_model_error_names_the_identity(tiny_model):
    other_codec = bitfold.load(tiny_model("text"))
    blob, identity = other_codec.compress(TEXT), other_codec.file.identity.hex()
    with pytest.raises(WrongModelError, match=identity):
        bitfold.decompress(blob)
    with pytest.raises(WrongModelError, match=f"{identity}.*-m MODEL"):
        bitfold.open(io.BytesIO(blob)).read()


@pytest.mark.parametrize("blob", [b"", b"not ours", "text", None])
def test_invalid_compressed_input_is_rejected(blob):
    with pytest.raises(bitfold.BitfoldError):
        bitfold.decompress(blob)


@pytest.mark.parametrize(("name", "path"), list_shipped_models().items())
def test_bundled_model_is_within_size_limit_and_has_model_card(name, path):
    assert path.stat().st_size <= 6_000_000
    assert bitfold.load(name).file.identity.hex() in path.with_suffix(".md").read_text("utf-8")
