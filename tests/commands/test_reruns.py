"""A rerun skips only what matches, an update discards nothing, and every tree can be restored."""

import os
from pathlib import Path

import numpy as np
import pytest
from golden.case_types import get_model_path
from PIL import Image
from small_codecs import damage_block, generate_readings
from support import generate_photo, generate_prose

PHOTO, LOSSY = f"-m {get_model_path('photo')}", f"-m {get_model_path('hyperprior')}"


def write_image(name, seed=0):
    """Write an image whose size and modification time do not depend on `seed`."""
    Path(name).parent.mkdir(exist_ok=True)
    Image.fromarray(generate_photo(32, 32, seed)).save(name, "PPM")
    os.utime(name, (1, 1))


def read_pixels(name):
    with Image.open(name) as image:
        return np.asarray(image).astype(int)


def get_summary(shell, line):
    return shell.run_ok(line).lines[-1]


@pytest.mark.parametrize(
    "model, option, values",
    [(PHOTO, "--max-error", (9, 2)), (LOSSY, "--quality", (5, 95)), (LOSSY, "--psnr", (8, 9))],
    ids=["max-error", "quality", "psnr"],
)
def test_lossy_file_is_redone_when_its_option_or_pixels_change(shell, model, option, values):
    for seed, value in ((0, values[0]), (0, values[1]), (1, values[1])):
        write_image("t/a.ppm", seed)
        line = f"compress {model} -r t {option} {value}"
        if Path("t.bf").exists():
            assert "pass --update" in shell.run(line).lines[0]
        assert "1 done" in get_summary(shell, f"{line} -u")
        assert "1 skipped" in get_summary(shell, line)


def test_lossy_file_without_a_digest_is_compared_by_encoding(shell):
    write_image("t/a.ppm")
    shell.run_ok(f"compress {LOSSY} --quality 5 t/a.ppm -o t.bf/")
    assert "1 skipped" in get_summary(shell, f"compress {LOSSY} --quality 5 -r t")
    assert "1 done" in get_summary(shell, f"compress {LOSSY} --quality 95 -ru t")


def test_update_does_not_replace_a_lossless_image_with_a_lossy_one(shell):
    write_image("a.ppm")
    shell.run_ok(f"compress {PHOTO} a.ppm")
    shell.assert_rejected(f"compress {PHOTO} -u --max-error 3 a.ppm", "from other options")


def test_file_is_redone_when_the_side_information_changes(shell):
    np.save("x.npy", generate_readings(64))
    model = f"-m {get_model_path('autoregressive')} --allow-import golden.own_models"
    for given in (0, 1):
        shell.run_ok(f"compress {model} -u x.npy --given {given}")
        restored = shell.run_ok(f"decompress {model} -c x.npy.bf --given {given}").out
        assert restored == Path("x.npy").read_bytes()


def test_image_that_another_model_coded_as_bytes_is_not_skipped(shell):
    write_image("t/a.ppm")
    Path("t/notes").write_bytes(generate_prose(300))
    shell.run_ok("compress -r t")
    assert "1 done" in get_summary(shell, f"compress {PHOTO} -ru t")
    assert "2 skipped" in get_summary(shell, f"compress {PHOTO} -r t")


@pytest.mark.parametrize(
    "name, model", [("a.ppm", PHOTO), ("a.npy", "-m arrays")], ids=["image", "array"]
)
def test_decompress_compares_a_restored_array_or_image_by_content(shell, name, model):
    write_image("t/a.ppm") if name == "a.ppm" else Path("t").mkdir()
    if name == "a.npy":
        np.save("t/a.npy", generate_readings(90))
    shell.run_ok(f"compress {model} -r t")
    line, restored = f"decompress {model} -r t.bf -o back", Path("back", name)
    shell.run_ok(line)
    status = restored.stat()
    os.utime(restored, (5, 5))
    assert "1 skipped" in get_summary(shell, line)
    restored.write_bytes(changed := restored.read_bytes()[:-1] + b"\xff")
    os.utime(restored, ns=(status.st_atime_ns, status.st_mtime_ns))
    result = shell.run(line)
    assert result.status == 1 and "pass --force" in result.lines[0]
    assert shell.snapshot_tree("back") == {name: changed}


def test_update_keeps_appended_members_unless_the_input_has_them(shell):
    first, second = generate_prose(500), generate_prose(300, 1)
    archive = b"".join(shell.run_ok("compress -m m", part).out for part in (first, second))
    Path("log").write_bytes(first)
    for data in (archive, damage_block(archive, 0), damage_block(archive, 1)):
        Path("log.bf").write_bytes(data)
        shell.assert_rejected("compress -m m -u log", "appended members")
        shell.assert_rejected("compress -m m -u -o log.bf", "appended members", first)
    Path("log.bf").write_bytes(archive)
    Path("log").write_bytes(first + second + b"more")
    shell.run_ok("compress -m m -u log")
    assert shell.run_ok("decompress -m m -c log.bf").out == first + second + b"more"


def test_restored_names_in_a_tree_never_collide(shell):
    names = ["a.ppm", "b", "b.ppm", "c.ppm", "d" * 248 + ".ppm"]
    for seed, name in enumerate(names):
        write_image(f"t/{name}", seed)
    Path("t/a.lossy.ppm").write_bytes(b"text")
    Path("t/c.lossy.ppm").mkdir()
    shell.run_ok(f"compress {PHOTO} --max-error 1 -r t")
    shell.run_ok(f"decompress {PHOTO} -r t.bf -o back")
    assert "6 skipped" in get_summary(shell, f"decompress {PHOTO} -r t.bf -o back")
    assert Path("back/a.lossy.ppm").read_bytes() == b"text"
    assert Path("back/a.lossy.1.ppm").is_file() and Path("back/c.lossy.1.ppm").is_file()
    images = [path for path in Path("back").iterdir() if path.is_file() and path.stat().st_size > 4]
    for name in names:
        errors = [abs(read_pixels(path) - read_pixels(f"t/{name}")).max() for path in images]
        assert sum(error <= 1 for error in errors) == 1


@pytest.mark.parametrize("names", [[], ["...", ".bf", "a.", "a", "a.bf"]])
def test_tree_with_unusual_names_or_no_files_is_restored(shell, names):
    Path("t/empty").mkdir(parents=True)
    for name in names:
        Path("t", name).write_text(name)
    shell.run_ok("compress -m m -r t -o mirror")
    shell.run_ok("decompress -m m -r mirror -o back")
    assert shell.snapshot_tree("back") == shell.snapshot_tree("t")
