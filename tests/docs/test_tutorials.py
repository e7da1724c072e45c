"""The two tutorials, followed to the letter: their files are written, and their commands run."""

import re
import sys

import numpy as np
import pytest
from support import ROOT, generate_blobs, generate_prose

from bitfold import cli

PAGE = (ROOT / "docs/guides/own_models.md").read_text(encoding="utf-8")
QUICK = {
    "train": "trainer.max_steps=40 schedule.validations=1 data.batch_size=8 optimizer.lr=0.01",
    "evaluate": "peers=false threads=1",
}


@pytest.mark.parametrize(
    ("title", "small", "original"),
    [
        ("An autoregressive model", "model.width=16 data.length=32", "test.txt"),
        ("A variational autoencoder", "model.latents=2", "test.npy"),
    ],
)
def test_tutorial(title, small, original, tmp_path, monkeypatch):
    section = PAGE.partition(f"## {title}\n")[2].partition("\n## ")[0]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "conf/experiment").mkdir(parents=True)
    (tmp_path / "corpus.txt").write_bytes(generate_prose(20_000))
    (tmp_path / "test.txt").write_bytes(generate_prose(300, seed=1))
    np.save("train.npy", generate_blobs(300, side=4) // 64)
    np.save("test.npy", generate_blobs(40, side=4, seed=1) // 64)

    files = re.findall(r"^`(\S+)`[^\n]*:\n\n```\w+\n(.*?)^```", section, re.S | re.M)
    commands = re.findall(r"^bitfold (.*)", section, re.M)
    assert len(files) == 2
    assert sum(text.count("\n") for _, text in files) + len(commands) < 60
    for name, text in files:
        (tmp_path / name).write_text(text)
    for command in commands:
        verb = command.split()[0]
        extra = f"{QUICK.get(verb, '')} {small if verb == 'train' else ''}"
        assert cli.main(f"{command} {extra}".split()) == 0

    data = (tmp_path / original).read_bytes()
    assert (tmp_path / "restored").read_bytes() == data
    assert (tmp_path / f"{original}.bf").stat().st_size < len(data)
