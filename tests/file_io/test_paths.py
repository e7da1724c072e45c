import shutil

import pytest

from bitfold.errors import OutputError
from bitfold.file_io.paths import create_partial_directory, is_partial, write_atomically


def read_contents(directory):
    return [path.read_bytes() for path in directory.iterdir()]


def test_a_failed_write_keeps_the_old_file_and_leaves_no_other(tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    with pytest.raises(OutputError, match="No space"), write_atomically(path) as file:
        file.write(b"new")
        raise OSError(28, "No space left on device")
    assert read_contents(tmp_path) == [b"old"]


def test_a_rerun_removes_stale_partial_files(tmp_path):
    (work_directory := tmp_path / "work").mkdir()
    with (
        write_atomically(work_directory / "file"),
        create_partial_directory(work_directory / "directory") as directory,
    ):
        (directory / "half").touch()
        stale_directory = shutil.copytree(work_directory, tmp_path / "left")
    assert list(map(is_partial, stale_directory.iterdir())) == [True, True]
    with (
        write_atomically(stale_directory / "file") as file,
        create_partial_directory(stale_directory / "directory") as directory,
    ):
        file.write(b"new")
        assert not any(directory.iterdir())
    assert read_contents(stale_directory) == [b"new"]


def test_concurrent_writes_to_one_path_do_not_interleave(tmp_path):
    with write_atomically(tmp_path / "file") as first:
        first.write(b"first")
        with write_atomically(tmp_path / "file") as second:
            second.write(b"second")
        assert (tmp_path / "file").read_bytes() == b"second"
    assert read_contents(tmp_path) == [b"first"]
