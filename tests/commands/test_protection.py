"""No command replaces its inputs, widens access to them, or blames the wrong file."""

import errno
import io
import json
import os
import shutil
import struct
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest
from golden.case_types import FILES
from small_codecs import generate_readings
from support import generate_prose

from bitfold.file_io.permissions import get_strictest_permissions, read_status

ACCESS_ACL, DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"


def set_acl(path, *, user, group, mask, other, attribute=ACCESS_ACL):
    """Set an ACL with one named user."""
    entries = [(1, 7, -1), (2, user, 1234), (4, group, -1), (16, mask, -1), (32, other, -1)]
    value = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(path, attribute, value)
    except (OSError, AttributeError):
        pytest.skip("the file system has no POSIX ACLs")


def get_mode(name):
    return Path(name).stat().st_mode & 0o777


@pytest.fixture(autouse=True)
def public_files(shell):
    previous_umask = os.umask(0o022)
    Path("a").write_bytes(generate_prose(50))
    for name in ("a", "m"):
        Path(name).chmod(0o644)
    yield
    os.umask(previous_umask)


@pytest.mark.parametrize(
    "entries, expected",
    [
        ({"user": 6, "group": 0, "mask": 6, "other": 0}, 0o700),
        ({"user": 6, "group": 4, "mask": 6, "other": 0}, 0o740),
        ({"user": 0, "group": 4, "mask": 4, "other": 4}, 0o700),
        ({"user": 6, "group": 6, "mask": 4, "other": 4}, 0o744),
    ],
)
def test_acl_is_copied_or_reduced_to_a_mode_that_grants_no_more(shell, entries, expected):
    set_acl("a", **entries)
    assert read_status("a").effective_mode == expected
    assert get_strictest_permissions(["a", "m"]).is_public == (expected == 0o744)
    shell.run_ok("compress -m m a")
    assert read_status("a.bf").acl == read_status("a").acl
    Path("m").chmod(0o640)
    shell.run_ok("compress -m m -f --embed-model a")
    assert (get_mode("a.bf"), read_status("a.bf").acl) == (expected & 0o770, b"")


def test_default_acl_of_the_output_directory_grants_no_access(shell):
    Path("out").mkdir()
    set_acl("out", user=7, group=7, mask=7, other=0, attribute=DEFAULT_ACL)
    Path("a").chmod(0o640)
    shell.run_ok("compress -m m a -o out/")
    assert (get_mode("out/a.bf"), read_status("out/a.bf").acl) == (0o640, b"")


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o644])
def test_copy_of_a_model_is_as_private_as_the_model(shell, mode):
    Path("m").chmod(mode)
    shell.run_ok("compress -m m --embed-model a")
    shell.run_ok("compress -m m --embed-model -u a")
    shell.run_ok("compress -m m --embed-model -o piped.bf", b"text")
    shell.run_ok("export m -o exported")
    assert [get_mode(name) for name in ("a.bf", "piped.bf", "exported")] == [mode] * 3
    shell.run_ok("compress -m m a -o plain.bf")
    assert get_mode("plain.bf") == 0o644


@pytest.mark.parametrize("directory_mode, expected", [(0o700, 0o600), (0o750, 0o640)])
@pytest.mark.parametrize("model", ["private/models/m", "link"])
def test_parent_directory_of_a_model_restricts_copies_outside_it(
    shell, model, directory_mode, expected
):
    Path("private/models").mkdir(parents=True)
    Path("m").rename("private/models/m")
    Path("link").symlink_to("private/models/m")
    Path("private").chmod(directory_mode)
    for directory, mode in ((".", expected), ("private", 0o644)):
        for _ in range(2):
            shell.run_ok(f"compress -m {model} --embed-model -u a -o {directory}/a.bf")
            assert get_mode(f"{directory}/a.bf") == mode
        shell.run_ok(f"compress -m {model} --embed-model -o {directory}/piped.bf", b"text")
        shell.run_ok(f"export {model} -o {directory}/exported")
        assert [get_mode(f"{directory}/{name}") for name in ("piped.bf", "exported")] == [mode] * 2


@pytest.mark.parametrize("link", [None, os.link, os.symlink])
def test_no_command_replaces_its_input_or_model(shell, link):
    Path("data").mkdir()
    Path("models").mkdir()
    Path("models/m.safetensors").symlink_to("../m")
    shutil.copy("a", "data/a.png")
    np.save("given.npy", generate_readings(3))
    shell.run_ok("compress -m m a")
    for line, name, cause in (
        ("analyze data/a.png --plot", "data/a.png", "is an input"),
        ("analyze data --plot", "data/a.png", "is an input"),
        ("export m --strip -o", "m", "input itself"),
        ("compress -m m a -o", "a", "input itself"),
        ("compress -m models a -o", "m", "is the model"),
        ("decompress -m m a.bf -o", "m", "is the model"),
        ("decompress -m m a.bf --given given.npy -o", "given.npy", "is an input"),
    ):
        output = Path("link" + Path(name).suffix if link else name)
        if link:
            link(name, output)
        shell.assert_rejected(f"{line} {output} --force", cause)
        if link:
            output.unlink()


def test_output_of_one_input_never_replaces_another_input(shell):
    Path("a.bf").write_bytes(b"not compressed")
    assert shell.run("compress -m m -f a a.bf").status == 1
    assert Path("a.bf").read_bytes() == b"not compressed"
    Path("t").mkdir()
    shell.run_ok("compress -m m a -o t/a.bf")
    Path("a.bf.bf").rename("t/a.bf.bf")
    before = Path("t/a.bf").read_bytes()
    assert "is an input" in shell.run("decompress -m m -rf t").lines[0]
    assert Path("t/a.bf").read_bytes() == before


@pytest.mark.parametrize("name", ["model.safetensors", "best.ckpt"])
def test_model_is_read_from_a_pipe(shell, name):
    model = FILES / "markov" / name
    os.mkfifo("pipe")
    writer = threading.Thread(
        target=Path("pipe").write_bytes, args=[model.read_bytes()], daemon=True
    )
    writer.start()
    assert (
        shell.run_ok("compress -m pipe -c a").out == shell.run_ok(f"compress -m {model} -c a").out
    )
    writer.join()
    assert json.loads(shell.run_ok("info --json -", model.read_bytes()).out)["family"] == "markov"


def test_full_temporary_directory_is_not_blamed_on_the_output(shell, monkeypatch):
    class FullFile(io.BytesIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: FullFile())
    shell.assert_rejected("compress -m arrays", f"input in {tempfile.gettempdir()}", b"data")


@pytest.mark.skipif(not Path("/proc/self/mem").exists(), reason="needs a file whose read fails")
def test_failed_read_is_not_blamed_on_the_output(shell):
    shell.assert_rejected("compress -m m /proc/self/mem -o out", "cannot read the input")


def test_checkpoint_that_does_not_load_is_named_by_a_failed_search(shell):
    shell.run_ok("compress -m m a")
    Path("run").mkdir()
    Path("run/best.ckpt").write_bytes((FILES / "markov/best.ckpt").read_bytes()[:100])
    shell.assert_rejected("test -m run a.bf", "run/best.ckpt: not a bitfold checkpoint")
