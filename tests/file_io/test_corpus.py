import gzip

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bitfold.errors import InputError
from bitfold.file_io.datasets.corpus import Corpus
from bitfold.file_io.datasets.files import find_files


@given(st.lists(st.binary(max_size=9), max_size=6), st.integers(0, 40), st.integers(0, 40))
def test_a_corpus_slices_as_its_parts_joined(parts, start, stop):
    corpus = Corpus(np.frombuffer(part, np.uint8) for part in parts)
    assert corpus[start:stop].tobytes() == b"".join(parts)[start:stop]


@given(st.integers(2, 400_000))
def test_training_and_validation_data_partition_the_corpus(size):
    train, val = Corpus(np.array_split(np.arange(size), 3)).split_validation()
    assert 0 < len(val) <= len(train)
    np.testing.assert_array_equal(np.sort(np.concatenate([train[:], val[:]])), np.arange(size))


def test_a_directory_is_read_in_order_decompressed_and_without_hidden_files(tmp_path):
    (directory := tmp_path / "data [1]" / "deep").mkdir(parents=True)
    (directory / "b.TXT.GZ").write_bytes(gzip.compress(b"two"))
    (directory / "a.txt").write_bytes(b"one")
    (directory / ".DS_Store").write_bytes(b"noise")
    assert Corpus.from_path(directory.parent)[:].tobytes() == b"onetwo"
    assert find_files(tmp_path / "**" / "*.txt") == [directory / "a.txt"]


def test_a_truncated_gzip_file_is_named(tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(b"text" * 99)[:-9])
    with pytest.raises(InputError, match=r"a\.gz"):
        Corpus.from_path(tmp_path)
