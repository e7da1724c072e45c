"""The guides' commands run as they are written, but for trainings that are cut down to a moment."""

import gzip
import re
import shlex
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from PIL import Image
from support import ROOT, TINY_EXPERIMENTS, generate_blobs, generate_photo, generate_prose

from bitfold.configs import launch


def run_guide(guide, shell, monkeypatch):
    """`bitfold` runs in this process, a sweep's jobs too, which saves importing torch for each."""

    def bitfold(words, stdin=b""):
        if words[0] == "train" and "--multirun" not in words:
            experiment = dict(word.split("=") for word in words[1:]).get("experiment", "text")
            words += [*TINY_EXPERIMENTS[experiment].overrides.split(), "device=cpu"]
            words += ["trainer.max_steps=2", "schedule.validations=1"]
        return shell.run_ok(shlex.join(words), stdin).out

    def start_job(command):
        bitfold(["train", *command[command.index("bitfold.train") + 1 :]])
        return SimpleNamespace(wait=lambda: 0)

    monkeypatch.setattr(launch, "subprocess", SimpleNamespace(Popen=start_job))
    page = (ROOT / "docs" / "guides" / guide).read_text("utf-8")
    script = "".join(re.findall(r"```sh\n(.*?)```", page, re.S)).replace("\\\n", "")
    for line in script.splitlines():
        piped = b""
        for command in line.split(" | "):
            program, *words = shlex.split(command, comments=True)
            if program == "bitfold":
                piped = bitfold(words, piped)
            else:
                piped = subprocess.check_output(command, input=piped, shell=True)


def prepare_path(name):
    """Create the parent directories of `name`, and return it as a `Path`."""
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    return Path(name)


def test_compressing_files(shell, monkeypatch, tiny_model):
    notes = generate_prose(600)
    Path("notes.txt").write_bytes(notes)
    prepare_path("project/notes.txt").write_bytes(notes)
    prepare_path("project/docs/plan.txt").write_bytes(generate_prose(200, seed=1))
    shutil.copy(tiny_model("markov"), "model.safetensors")
    original_tree = shell.snapshot_tree("project")
    run_guide("files.md", shell, monkeypatch)
    for name in ("restored.txt", "own.txt", "received.txt", "recovered.txt"):
        assert Path(name).read_bytes() == notes, name
    assert shell.snapshot_tree("project-copy") == original_tree
    assert shell.run_ok("decompress -c project.bf/notes.txt.bf").out == notes + b"one more line\n"
    assert Path("joined").read_bytes() == notes + shell.run_ok("decompress -c project.tar.bf").out


def test_archiving_logs(shell, monkeypatch):
    prepare_path("logs/app.log").write_bytes(generate_prose(3000))
    prepare_path("logs/old/app.log.1.gz").write_bytes(gzip.compress(generate_prose(300, seed=1)))
    run_guide("logs.md", shell, monkeypatch)
    assert shell.snapshot_tree("monday/logs") == shell.snapshot_tree("logs")


def test_compressing_images(shell, monkeypatch):
    for number, image in enumerate(generate_blobs(30)):
        split = "train" if number > 3 else "test"
        Image.fromarray(image).save(prepare_path(f"digits/{split}/{number % 2}/{number}.png"))
    prepare_path("digits/labels.csv").write_text("0,0\n")
    np.save("digits.npy", generate_blobs(5))
    for name, size in (("a.png", (40, 30)), ("b/c.bmp", (24, 50)), ("b/d.jpg", (32, 32))):
        Image.fromarray(generate_photo(*size)).save(prepare_path(f"photos/{name}"))
    run_guide("images.md", shell, monkeypatch)
    assert shell.snapshot_tree("received") == shell.snapshot_tree("digits")
    assert shell.snapshot_tree("restored-photos") == shell.snapshot_tree("photos")


def test_comparing_models(shell, monkeypatch):
    prepare_path("train.txt").write_bytes(generate_prose(3000))
    prepare_path("test.txt").write_bytes(generate_prose(40, seed=1))
    run_guide("comparing.md", shell, monkeypatch)
    rows = Path("paper/comparison.csv").read_text().splitlines()[1:3]
    assert [row.split(",")[:3] for row in rows] == [
        [f"paper ({family})", "range", "2"] for family in ("rnn", "transformer")
    ]
    assert Path("paper/comparison.pdf").read_bytes().startswith(b"%PDF")
