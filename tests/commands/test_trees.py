import itertools
import os
import re
from pathlib import Path

import numpy as np
import pytest
from small_codecs import generate_readings
from support import generate_prose


@pytest.fixture(autouse=True)
def tree(shell):
    Path("t/sub/empty").mkdir(parents=True)
    for seed, name in enumerate(["t/a", "t/.hidden", "t/sub/b.bf"]):
        Path(name).write_bytes(generate_prose(30, seed))
    Path("t/a").chmod(0o400)
    Path("t/sub").chmod(0o750)
    for number, path in enumerate([Path("t"), *Path("t").rglob("*")]):
        os.utime(path, (number, 1000 + number))


def read_attributes(root):
    paths = [Path(root), *Path(root).rglob("*")]
    return {
        path.relative_to(root): (path.stat().st_mode, path.stat().st_mtime_ns) for path in paths
    }


@pytest.mark.parametrize("model", ["m", "arrays"])
def test_a_tree_is_mirrored_with_its_times_and_permissions(shell, model):
    shell.run_ok(f"compress -m {model} -r t")
    assert set(shell.snapshot_tree("t.bf")) == {
        "a.bf",
        ".hidden.bf",
        "sub",
        "sub/b.bf.bf",
        "sub/empty",
    }
    assert shell.run_ok(f"test -m {model} -r t.bf").lines[0].startswith("bitfold: 3 done")
    shell.run_ok(f"decompress -m {model} -r t.bf -o back")
    assert shell.snapshot_tree("back") == shell.snapshot_tree("t")
    assert read_attributes("back") == read_attributes("t")


def test_a_rerun_does_only_what_is_missing(shell):
    for line, removed in (("compress t -o c", "c/a.bf"), ("decompress c -o back", "back/a")):
        shell.run_ok(f"{line} -m m -r")
        Path(removed).unlink()
        assert re.search(
            "1 done.*, 2 skipped as finished$", shell.run_ok(f"{line} -m m -r").lines[0]
        )
    assert shell.snapshot_tree("back") == shell.snapshot_tree("t")


def test_a_changed_or_cut_file_is_not_taken_for_finished(shell):
    shell.run_ok("compress -m m -r t")
    for name, data in (("t/.hidden", generate_prose(30, 9)), ("t.bf/sub/b.bf.bf", b"\xbfBF")):
        status = Path(name).stat()
        Path(name).write_bytes(data)
        os.utime(name, ns=(status.st_atime_ns, status.st_mtime_ns))
    result = shell.run("compress -m m -r t")
    assert result.status == 1
    assert [line.split(": ")[1] for line in result.lines[:-1]] == ["t/.hidden", "t/sub/b.bf"]
    assert "pass --update" in result.lines[0] and result.lines[-1].endswith("2 failed")
    (summary,) = shell.run_ok("compress -m m -ru t").lines
    size = sum(Path(name).stat().st_size for name in ("t.bf/.hidden.bf", "t.bf/sub/b.bf.bf"))
    assert f"2 done, 60 -> {size} bytes" in summary and "1 skipped" in summary
    assert shell.run_ok("decompress -m m -c t.bf/.hidden.bf").out == generate_prose(30, 9)


def test_what_cannot_be_taken_is_listed_and_the_rest_is_taken(shell):
    Path("t/loop.bf").symlink_to(".")
    os.mkfifo("t/pipe")
    result = shell.run("compress -m m -r t")
    assert (result.status, len(result.lines)) == (1, 3)
    assert "t/loop.bf: not taken" in result.lines[0] and "t/pipe: not taken" in result.lines[1]
    Path("t.bf/stray").touch()
    result = shell.run("decompress -m m -r t.bf -o back")
    assert "t.bf/stray: not taken" in result.lines[0] and "3 done" in result.lines[1]


def read_links(root):
    links = filter(Path.is_symlink, Path(root).rglob("*"))
    return {
        str(link.relative_to(root)): (os.readlink(bytes(link)), link.lstat().st_mtime_ns)  # noqa: PTH115
        for link in links
    }


def test_symbolic_links_are_mirrored_and_never_followed(shell):
    links = {"latest": "./a", "loop": ".", "sub/outside": "../../m", "broken": "no//where/"}
    for name, target in links.items():
        Path("t", name).symlink_to(target)
    for summary in ("7 done", "7 skipped"):
        assert summary in shell.run_ok("compress -m m -r t").lines[0]
        shell.run_ok("test -m m -r t.bf")
        assert summary in shell.run_ok("decompress -m m -r t.bf -o back").lines[0]
        assert read_links("back") == read_links("t")
    assert len(read_links("back")) == len(links)
    assert shell.snapshot_tree("back") == shell.snapshot_tree("t")
    Path("t/sub/b.bf").unlink()
    shell.run_ok("compress -m m -r t -o t")
    assert read_links("t") == read_links("back")


def test_in_place_run_does_not_skip_a_file_by_its_name_alone(shell):
    result = shell.run("compress -m m -r t -o t")
    assert result.status == 1 and "t/sub/b.bf: not taken" in result.lines[0]


def test_changed_link_is_replaced_on_request_and_replaces_no_file(shell):
    Path("t/link").symlink_to("sub")
    shell.run_ok("compress -m m -r t")
    Path("t/link").unlink()
    Path("t/link").symlink_to("a")
    assert "pass --update" in shell.run("compress -m m -r t").lines[0]
    assert Path("t.bf/link").readlink() == Path("sub")
    shell.run_ok("compress -m m -ru t")
    assert Path("t.bf/link").readlink() == Path("a")
    Path("back").mkdir()
    Path("back/link").write_text("data")
    assert "not a symbolic link" in shell.run("decompress -m m -rf t.bf -o back").lines[0]
    assert Path("back/link").read_text() == "data"


CREATE_ENTRY = {"file": Path.touch, "directory": Path.mkdir, "link": lambda p: p.symlink_to("a")}


@pytest.mark.parametrize("old_type, new_type", list(itertools.permutations(CREATE_ENTRY, 2)))
def test_mirror_stays_restorable_after_an_entry_changes_its_type(shell, old_type, new_type):
    path = Path("t/x")
    CREATE_ENTRY[old_type](path)
    shell.run_ok("compress -m m -r t")
    path.rmdir() if old_type == "directory" else path.unlink()
    CREATE_ENTRY[new_type](path)
    result = shell.run("compress -m m -ru t")
    assert result.status == 1 and "t.bf/x" in result.lines[0]
    shell.run_ok("decompress -m m -r t.bf -o back")


def test_a_missing_model_is_named_once_for_a_tree(shell):
    shell.run_ok("compress -m m -r t")
    message, summary = shell.run("test -r t.bf").lines
    assert "-m MODEL" in message and summary.endswith("0 done, 3 failed")
    assert len(shell.run("test -rv t.bf").lines) == 4


def test_a_mirror_within_its_tree_is_not_compressed_in_turn(shell):
    for _ in range(2):
        shell.run_ok("compress -m m -r t -o t/sub/mirror")
    assert not list(Path("t/sub/mirror").rglob("mirror"))


def test_a_tree_can_be_worked_in_place(shell):
    Path("t/sub/b.bf").unlink()
    for _ in range(2):
        shell.run_ok("compress -m m -r t -o t")
    Path("t/a").unlink()
    shell.run_ok("decompress -m m -r t")
    assert set(shell.snapshot_tree("t")) == {
        "a",
        "a.bf",
        ".hidden",
        ".hidden.bf",
        "sub",
        "sub/empty",
    }


def test_a_link_in_the_output_leads_nothing_outside(shell):
    for directory in ("c", "outside"):
        Path(directory).mkdir()
    Path("c/sub").symlink_to("../outside")
    Path("c/a.bf").symlink_to("../outside/a")
    assert shell.run("compress -m m -rf t -o c").status == 1
    assert shell.snapshot_tree("outside") == {}


def test_several_trees_go_side_by_side(shell):
    Path("u").mkdir()
    Path("u/c").write_bytes(b"the dog")
    shell.run_ok("compress -m m -r t u -o both")
    shell.run_ok("decompress -m m -r both/t.bf both/u.bf -o back")
    assert (shell.snapshot_tree("back/t"), shell.snapshot_tree("back/u")) == (
        shell.snapshot_tree("t"),
        shell.snapshot_tree("u"),
    )


def test_an_update_never_gives_one_inputs_output_to_another(shell):
    Path("u").mkdir()
    Path("u/a").write_bytes(b"the dog")
    for _ in range(2):
        assert shell.run("compress -m m -u t/a u/a -o out/").status == 1
        assert shell.run_ok("decompress -m m -c out/a.bf").out == Path("t/a").read_bytes()


def test_an_update_replaces_only_what_it_would_have_written(shell):
    shell.run_ok("compress -m m t/a")
    shell.assert_rejected("compress -m arrays -u t/a", "from other options or the model")
    shell.assert_rejected("compress -m m --coder ans -u t/a", "from other options or the model")
    shell.assert_rejected("compress -m m -u t/a -o t/.hidden", "pass --force")
    shell.assert_rejected("compress -m m -u t/a.bf", "ends in .bf already")


def test_an_update_sees_a_changed_array_that_kept_its_time(shell):
    for seed, summary in ((0, "1 done"), (0, "1 skipped"), (1, "1 done")):
        np.save("t/sub/empty/x.npy", generate_readings((9, 40), seed=seed))
        os.utime("t/sub/empty/x.npy", (1, 1))
        assert summary in shell.run_ok("compress -m arrays -ru t/sub/empty").lines[0]


def test_a_skipped_copy_follows_its_originals_permissions(shell):
    for mode in (0o644, 0o600):
        Path("t/a").chmod(mode)
        shell.run_ok("compress -m m -r t")
        assert Path("t.bf/a.bf").stat().st_mode & 0o777 == mode


@pytest.mark.parametrize("command", ["test", "decompress"])
def test_a_directory_of_originals_does_not_pass_for_a_valid_archive(shell, command):
    Path("t/sub/b.bf").unlink()
    result = shell.run(f"{command} -m m -r t")
    assert result.status == 1 and "holds no .bf file" in result.lines[0]


def test_a_file_whose_name_resembles_a_partial_one_is_taken(shell):
    Path("t/.bitfold-notes.partial").touch()
    shell.run_ok("compress -m m -r t")
    assert Path("t.bf/.bitfold-notes.partial.bf").exists()
