"""A directory that is coded as one stack: its links, attributes and updates."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from golden.case_types import FILES, get_model_path
from golden.cases_directory import describe_directory
from PIL import Image
from small_codecs import flip_bits, generate_readings

import bitfold
from bitfold.file_io.directories.stacks import read_directory


def write_image(name, seed):
    Image.fromarray(generate_readings((8, 8), seed=seed)).save(name)


@pytest.fixture(autouse=True)
def directory(shell):
    Path("set/sub").mkdir(parents=True)
    for seed, name in enumerate(["set/1.pgm", "set/sub/2.bmp"]):
        write_image(name, seed)
    Path("set/run.sh").write_text("#!/bin/sh")


def test_links_modes_and_times_are_restored_and_no_link_is_followed(shell):
    Path("outside").mkdir()
    Path("outside/secret").write_text("password")
    write_image("outside/3.pgm", 3)
    links = {"notes": "../outside/secret", "3.pgm": "../outside/3.pgm", "all": "../outside"}
    for name, target in (links | {"broken": "nowhere", "loop": "."}).items():
        Path("set", name).symlink_to(target)
    with Path("set/1.pgm").open("ab") as file:
        file.write(b"trailing data")
    for name, mode in (("run.sh", 0o755), ("1.pgm", 0o400), ("sub", 0o2550), ("", 0o750)):
        Path("set", name).chmod(mode)
    os.utime("set/1.pgm", ns=(0, -123_456_789))
    assert "5 symbolic links" in shell.run_ok("compress -m arrays set").lines[0]
    shutil.rmtree("outside")
    for flags in ("", "--force"):
        shell.run_ok(f"decompress -m arrays set.bf -o back {flags}")
        restored, expected = describe_directory(Path("back")), describe_directory(Path("set"))
        if flags:  # An existing output directory keeps its own attributes.
            del restored[Path()], expected[Path()]
        assert restored == expected
        Path("back/sub").chmod(0o700)
    shell.run_ok("decompress -m arrays -o piped", Path("set.bf").read_bytes())
    assert describe_directory(Path("piped")) == describe_directory(Path("set"))


def test_directory_of_links_is_rejected_with_that_cause(shell):
    Path("links").mkdir()
    Path("links/1.pgm").symlink_to("../set/1.pgm")
    shell.assert_rejected("compress -q -m arrays links", "symbolic links are not followed")


def test_update_keeps_deleted_entries_and_replaces_changed_ones(shell):
    Path("set/sub/2.bmp").chmod(0o600)
    shell.run_ok("compress -m arrays set")
    deleted = describe_directory(Path("set/sub"))
    shutil.rmtree("set/sub")
    write_image("set/1.pgm", 5)
    write_image("set/new.pgm", 6)
    assert shell.run_ok("compress -m arrays -uv set").lines
    assert not shell.run_ok("compress -m arrays -uv set").lines
    assert Path("set.bf").stat().st_mode & 0o777 == 0o600
    shell.run_ok("decompress -m arrays set.bf -o back")
    assert describe_directory(Path("back/sub")) == deleted
    shutil.rmtree("back/sub")
    assert shell.snapshot_tree("back") == shell.snapshot_tree("set")


def test_update_keeps_the_entries_of_a_version_1_archive(shell):
    model = f"-m {get_model_path('vae')}"
    shutil.copy(FILES / "vae/folder.bf", "old.bf")
    shell.run_ok(f"decompress {model} old.bf -o before")
    Path("old").mkdir()
    Path("old/added").write_text("text")
    shell.run_ok(f"compress {model} -u old")
    shell.run_ok(f"decompress {model} old.bf -o after")
    assert shell.snapshot_tree("after") == shell.snapshot_tree("before") | {"added": b"text"}


def test_update_rejects_an_archive_that_it_cannot_carry_over(shell):
    archive = shell.run_ok("compress -m arrays -c set").out
    np.save("x.npy", generate_readings(9))
    single_file = shell.run_ok("compress -m arrays -c x.npy").out
    for data, cause in (
        (archive * 2, "appended members"),
        (flip_bits(archive, -9), "is damaged"),
        (single_file, "a single file"),
    ):
        Path("set.bf").write_bytes(data)
        shell.assert_rejected("compress -m arrays -u set", cause)
    Path("set.bf").write_bytes(archive)
    shell.assert_rejected("compress -m arrays -u x.npy -o set.bf", "holds a directory")
    shutil.rmtree("set/sub")
    Path("set/sub").touch()
    shell.assert_rejected("compress -m arrays -u set", "another file type under the name sub")


def test_output_inside_the_directory_is_not_an_entry_and_replaces_none(shell):
    expected = shell.snapshot_tree("set")
    shell.assert_rejected("compress -m arrays -f set -o set/run.sh", "input itself")
    for _ in range(2):
        shell.run_ok("compress -m arrays -f set -o set/all.bf")
    shell.run_ok("decompress -m arrays set/all.bf -o back")
    assert shell.snapshot_tree("back") == expected


def test_decompress_rerun_compares_a_stack_by_content(shell):
    shell.run_ok("compress -m arrays set -o tree/")
    line = "decompress -m arrays -r tree -o back"
    shell.run_ok(line)
    assert "1 skipped" in shell.run_ok(line).lines[0]
    Path("back/set/sub/2.bmp").write_bytes(b"")
    assert shell.run(line).status == 1


@pytest.mark.parametrize("flags", ["", "--force"])
def test_stack_is_not_restored_through_a_link_from_another_stack(shell, flags):
    Path("outside").mkdir()
    Path("tree/first").mkdir(parents=True)
    shell.run_ok("compress -m arrays set -o tree/first/link.bf")
    Path("set/link").symlink_to(Path("outside").absolute())
    shell.run_ok("compress -m arrays set -o tree/first.bf")
    result = shell.run(f"decompress -m arrays -r tree -o back {flags}")
    assert shell.snapshot_tree("outside") == {}
    assert result.status == 1 and "back/first/link is a symbolic link" in result.lines[0]


def test_stack_is_restored_through_a_link_that_the_user_names(shell):
    Path("disk").mkdir()
    Path("back").symlink_to("disk")
    shell.run_ok("compress -m arrays set")
    shell.run_ok("decompress -m arrays set.bf -o back")
    assert shell.snapshot_tree("disk") == shell.snapshot_tree("set")


@pytest.mark.parametrize("root_mode", [0o700, 0o750, 0o755])
def test_private_stack_stays_private_in_an_existing_public_directory(shell, root_mode):
    Path("back").mkdir()
    for name in ("back", "set/sub", "set/run.sh", "set/sub/2.bmp"):
        Path(name).chmod(0o755)
    Path("set").chmod(root_mode)
    shell.run_ok("compress -m arrays set")
    shell.run_ok("decompress -m arrays set.bf -o back")
    modes = [Path("back", name).stat().st_mode & 0o777 for name in ("run.sh", "sub", "sub/2.bmp")]
    assert modes == [root_mode, root_mode, 0o755]


@pytest.mark.parametrize("command", ["test", "decompress"])
def test_stack_with_a_name_outside_its_root_is_rejected(shell, command):
    content, codec = read_directory("set"), bitfold.load("arrays")
    malformed = replace(content, metadata=content.metadata.replace(b"run.sh", b"../run"))
    with Path("forged.bf").open("wb") as sink:
        codec.write(sink, malformed, codec.options())
    shell.assert_rejected(f"{command} -m arrays forged.bf", "outside the output directory")
