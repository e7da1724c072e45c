"""The locations of the kernel cache, and its invalidation."""

import importlib
import os
import sys
import tempfile
import zipfile

import numba
import pytest

import bitfold
from bitfold.common import jit_cache

KERNEL_SOURCE = """
from bitfold.coding.kernels.jit import kernel
from bitfold.scratch import constant as imported
value = kernel(lambda: imported.VALUE)
"""


@pytest.fixture
def run_kernel(tmp_path, monkeypatch):
    """A function that runs a freshly imported kernel, and returns (result, is_cache_hit)."""
    (tmp_path / "scratch").mkdir()
    (tmp_path / "scratch/main.py").write_text(KERNEL_SOURCE)
    monkeypatch.setattr(bitfold, "__path__", [*bitfold.__path__, str(tmp_path)])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setattr(numba.config, "reload_config", lambda: None)
    monkeypatch.setattr(jit_cache, "__file__", str(tmp_path / "installed/cache.py"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)

    def run_kernel(value=1):
        (tmp_path / "scratch/constant.py").write_text(f"VALUE = {value}\n")
        for cached_function in (jit_cache._compute_source_digest, jit_cache._read_module_source):
            cached_function.cache_clear()
        importlib.invalidate_caches()
        function = importlib.import_module("bitfold.scratch.main").value
        result = function(), bool(function.stats.cache_hits)
        for name in ("", ".main", ".constant"):
            del sys.modules[f"bitfold.scratch{name}"]
        del bitfold.scratch
        return result

    return run_kernel


def test_a_kernel_is_recompiled_when_an_imported_module_changes(run_kernel):
    assert [run_kernel(1), run_kernel(1), run_kernel(2)] == [(1, False), (1, True), (2, False)]


def test_source_in_a_zip_is_part_of_the_key(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "code.zip", "w") as archive:
        archive.writestr("zipped_one.py", "VALUE = 1")
        archive.writestr("zipped_two.py", "VALUE = 2")
    monkeypatch.syspath_prepend(tmp_path / "code.zip")
    modules = [importlib.import_module(name) for name in ("zipped_one", "zipped_two")]
    assert len({jit_cache._compute_source_digest(module.__name__) for module in modules}) == 2


def test_a_damaged_file_is_replaced(run_kernel, tmp_path):
    run_kernel()
    (cache_path,) = tmp_path.rglob("*.kernel")
    cache_path.write_bytes(cache_path.read_bytes()[:-1])
    assert [run_kernel(), run_kernel()] == [(1, False), (1, True)]


@pytest.mark.parametrize(
    ("unwritable_names", "expected_directory"),
    [(["installed"], "home"), (["installed", "home"], "bitfold-*")],
)
def test_the_next_directory_is_used_when_one_is_unwritable(
    run_kernel, tmp_path, unwritable_names, expected_directory
):
    for name in unwritable_names:
        (tmp_path / name).touch()  # Permissions would not stop root.
    assert [run_kernel(), run_kernel()] == [(1, False), (1, True)]
    assert list(tmp_path.glob(f"{expected_directory}/**/*.kernel"))


def test_a_world_writable_temporary_directory_is_ignored(run_kernel, tmp_path):
    for name in ("installed", "home"):
        (tmp_path / name).touch()
    run_kernel()
    (tmp_path / f"bitfold-{os.geteuid()}").chmod(0o777)
    assert run_kernel() == (1, False)
