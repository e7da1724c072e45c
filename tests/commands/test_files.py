import errno
import json
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from golden.cases import FILES
from small_codecs import BLOCK_ROWS, build_member, damage_block, get_byte_model, list_frames
from support import generate_prose

import bitfold
from bitfold.coding import model_resolver
from bitfold.coding.container import Header
from bitfold.coding.engines.markov import MarkovEngine

DATA = generate_prose(2 * BLOCK_ROWS + 20)


@pytest.fixture(autouse=True)
def plain(shell):
    Path("a").write_bytes(DATA)


def test_several_files_round_trip_and_inputs_are_kept(shell):
    unusual_name = "dé jà=vu,[1].txt"
    Path(unusual_name).write_bytes(b"")
    Path("-x").write_bytes(b"x")
    assert shell.run_ok(f"compress a -m m '{unusual_name}'").lines == []
    shell.run_ok("compress -m m -- -x")
    shell.run_ok(f"decompress -m m -o out/ a.bf '{unusual_name}.bf' ./-x.bf")
    assert shell.snapshot_tree("out") == {"a": DATA, unusual_name: b"", "-x": b"x"}
    assert Path("a").exists() and Path("a.bf").exists()


def test_files_pipes_and_python_give_the_same_bytes(shell):
    shell.run_ok("compress -m m a")
    blob = Path("a.bf").read_bytes()
    assert shell.run_ok("compress -m m -T 1", DATA).out == blob == bitfold.load("m").compress(DATA)
    assert shell.run_ok("compress -m m -c a -", DATA).out == blob * 2
    assert shell.run_ok("decompress -m m -", blob * 2).out == DATA * 2


def test_only_force_overwrites_and_never_the_input_or_the_model(shell):
    Path("a.bf").write_bytes(b"precious")
    shell.assert_rejected("compress -m m a", "pass --force")
    shell.assert_rejected("compress -m m a -f -o a", "the input itself")
    shell.assert_rejected("compress -m m a -f -o m", "is the model")
    shell.run_ok("compress -m m a --force")
    shell.assert_rejected("decompress -m m a.bf", "pass --force")


def test_an_output_is_private_while_written_and_then_like_its_input(shell, monkeypatch):
    modes, encode = set(), MarkovEngine.encode

    def record_call(*arguments):
        modes.update(path.stat().st_mode & 0o777 for path in Path().glob(".bitfold-*"))
        return encode(*arguments)

    monkeypatch.setattr(MarkovEngine, "encode", record_call)
    Path("a").chmod(0o750)
    os.utime("a", ns=(10**18, 10**18 + 5))
    shell.run_ok("compress -m m a")
    shell.run_ok("decompress -m m a.bf -o b")
    assert modes == {0o600}
    for status in map(os.stat, ("a.bf", "b")):
        assert (status.st_mode & 0o777, status.st_mtime_ns) == (0o750, 10**18 + 5)


def test_a_named_pipe_is_written_to_and_not_replaced(shell):
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    shell.run_ok("compress -m m a -f -o pipe")
    assert bitfold.load("m").decompress(os.read(reader, 10_000)) == DATA
    os.close(reader)
    shell.assert_rejected("export m -f -o pipe", "a pipe")
    assert Path("pipe").is_fifo()


def test_with_stderr_closed_no_message_gets_into_the_data(shell, monkeypatch):
    monkeypatch.setattr(sys, "stderr", None)
    assert shell.run_ok("compress -m m -vc a").out == bitfold.load("m").compress(DATA)


def test_hint_is_given_once_and_never_stops_a_file(shell):
    for name in ("1.gz", "2.gz", "3.PNG"):
        Path(name).write_bytes(b"x")
    packed, image = shell.run_ok("compress -m m 1.gz 2.gz 3.PNG a").lines
    assert "unpack them first" in packed and "experiment=photo" in image
    assert shell.run_ok("compress -m m -fq 1.gz").lines == []


def test_one_bad_input_does_not_stop_the_others(shell):
    result = shell.run("compress -m m absent a")
    assert (result.status, result.lines) == (1, ["bitfold: absent: No such file or directory"])
    assert Path("a.bf").exists()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("compress -m absent a", "cannot read the model absent"),
        ("compress -m a a", "not a bitfold model"),
        ("compress -m m .", "pass -r"),
        ("compress -m m a m -o both", "several inputs"),
        ("compress -m m a -o absent/a.bf", "cannot write absent/a.bf"),
        ("compress -m m a --coder zip", "these do: range"),
        ("compress -m m a --max-error 1", "photo model"),
        ("compress -m m a --device cuda:99", "CUDA GPUs"),
        ("compress -m m a --threads 0", "at least 1"),
        ("compress -m m a --given 3", "no side information"),
        ("compress -m m a --given absent.npy", "absent.npy: No such file"),
        ("compress -m m a --given three", "JSON or a .npy file"),
        ("compress a --quality 50", "experiment=hyperprior"),
        ("compress a --max-error 1", "experiment=photo"),
        ("info .", "directory without"),
        ("compress -m m a --fast", "unrecognized arguments: --fast"),
        ("compress -m m 'new\nline'", "new\\nline"),
        ("decompress -m m a", "does not end in .bf"),
        ("decompress -m m a -o b", "not a bitfold file"),
        ("compress -m m -r ''", "is empty"),
        ("compress -m m a -o ''", "is empty"),
        ("compress -m '~$model' a", "cannot read the model ~$model"),
        ("export m -f -o .", "it is a directory"),
        ("export m -o -", "stdout"),
        ("info a", "not a bitfold"),
        ("squeeze a", "invalid choice"),
    ],
)
def test_a_mistake_gets_one_line(shell, line, cause):
    shell.assert_rejected(line, cause)


def test_damage_leaves_no_file_and_a_pipe_holds_verified_blocks_alone(shell):
    blob = shell.run_ok("compress -m m", DATA).out
    Path("b.bf").write_bytes(damage_block(blob, 1))
    location = f"block at byte {list_frames(blob)[1].position} "
    shell.assert_rejected("decompress -m m b.bf", location)
    shell.assert_rejected("test -m m b.bf", location)
    assert shell.assert_rejected("decompress -m m -c b.bf", location).out == DATA[:BLOCK_ROWS]
    shell.assert_rejected("decompress -m m -o b", "truncated", blob[:-1])
    assert shell.run_ok("test -m m", blob).out == b""


def test_salvage_keeps_the_rest_and_lists_the_gap(shell):
    corrupted = damage_block(shell.run_ok("compress -m m", DATA).out, 1)
    result = shell.run("decompress -m m --salvage -o b", corrupted)
    assert (result.status, result.lines) == (1, ["bitfold: stdin: lost bytes 200 to 399"])
    assert Path("b").read_bytes() == DATA[:BLOCK_ROWS] + DATA[2 * BLOCK_ROWS :]


@pytest.mark.parametrize(
    ("failure", "cause"),
    [(OSError(errno.ENOSPC, "No space left"), "No space left"), (KeyboardInterrupt, "interrupted")],
)
def test_a_full_disk_or_an_interrupt_leaves_the_old_file(shell, monkeypatch, failure, cause):
    def raise_error(_):
        raise failure

    Path("a.bf").write_bytes(b"precious")
    monkeypatch.setattr(os, "fsync", raise_error)
    shell.assert_rejected("compress -m m a -f", cause)


def test_a_directory_of_models_is_searched_by_identity(shell):
    names = [get_byte_model(seed).identity.hex() for seed in range(3)]
    Path("models/old").mkdir(parents=True)
    Path("models/junk.safetensors").write_bytes(b"junk")
    get_byte_model(1).save("models/one.safetensors")
    shell.run_ok("compress -m m a")
    shell.run_ok("compress -m models a -o b.bf")
    shell.assert_rejected(
        "test -m models a.bf", f"{names[0]}, and the directory models holds only {names[1]}"
    )
    shell.assert_rejected("test -m m b.bf", f"{names[1]}, and this is the model {names[0]}")
    shell.assert_rejected("test a.bf", f"{names[0]}, which does not ship")
    get_byte_model(0).save("models/old/zero.safetensors")
    assert shell.run_ok("decompress -m models -c a.bf b.bf").out == DATA * 2
    shell.assert_rejected("compress -m models a -c", "holds 2 models")
    Path("models/best.ckpt").touch()
    shell.assert_rejected("decompress -m models a.bf -f -o models/best.ckpt", "is the model")


def test_an_embedded_model_is_all_that_a_file_needs(shell):
    shell.run_ok("compress -m m --embed-model a")
    Path("m").unlink()
    assert shell.run_ok("decompress -c a.bf").out == DATA


def test_info_tells_the_model_and_the_coder_of_each_member(shell):
    blobs = [
        shell.run_ok(f"compress -m m --coder {coder}", DATA).out for coder in ("ans", "huffman")
    ]
    Path("a.bf").write_bytes(b"".join(blobs))
    model, first, second = map(json.loads, shell.run_ok("info --json m a.bf").out.splitlines())
    assert model["identity"] == first["model"] == get_byte_model().identity.hex()
    assert (first["coder"], first["blocks"], first["symbols"]) == ("ans", 3, len(DATA))
    assert (second["coder"], second["compressed_bytes"]) == ("huffman", len(blobs[1]))
    Path("m").rename("model.safetensors")
    assert b"markov" in shell.run_ok("info .").out


def test_export_strips_and_guards_other_models(shell):
    shell.run_ok("export m -o small --strip")
    assert bitfold.load("small").file.float_weights is None
    shell.assert_rejected("export arrays -o small", "--force")
    shell.run_ok("export arrays -o small --force")


def test_a_terminal_sees_progress_and_never_compressed_data(shell, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    lines = shell.run_ok("compress -m m a").lines
    assert any("0%|" in line for line in lines)
    assert f"{len(DATA)} -> {Path('a.bf').stat().st_size} bytes" in lines[-1]
    assert shell.run_ok("compress -m m a -fq").lines == []
    monkeypatch.setattr(sys.stdout.buffer, "isatty", lambda: True)
    assert shell.assert_rejected("compress -m m a -c", "terminal").out == b""


@pytest.mark.parametrize("name", ["train", "evaluate"])
def test_an_entry_point_gets_its_arguments_as_typed(shell, monkeypatch, name):
    seen = []
    module = SimpleNamespace(main=lambda words: seen.extend(words) or 7)
    monkeypatch.setitem(sys.modules, f"bitfold.{name}", module)
    assert shell.run(f"{name} --help 'data.train=a b,c' -m").status == 7
    assert seen == ["--help", "data.train=a b,c", "-m"]


def test_side_information_reaches_the_model_as_json_or_an_array(shell, monkeypatch):
    seen, encode = [], MarkovEngine.encode
    monkeypatch.setattr(MarkovEngine, "conditional", True)
    monkeypatch.setattr(
        MarkovEngine,
        "encode",
        lambda *call_arguments: (
            seen.append(call_arguments[2].given.tolist()) or encode(*call_arguments)
        ),
    )
    np.save("labels.npy", [3, 4])
    shell.assert_rejected("compress -m m", "given", b"x")
    for value in ("[3,4]", "labels.npy"):
        shell.run_ok(f"compress -m m --given {value}", b"x")
    assert seen == [[3, 4]] * 2


def test_a_file_picks_the_revision_of_a_named_model_but_never_the_model(shell, monkeypatch):
    requested, file = [], replace(get_byte_model(), public_name="hf:a/b@1234")
    monkeypatch.setattr(
        model_resolver, "read_model", lambda name, _: requested.append(name) or file
    )
    blob = shell.run_ok("compress -m hf:a/b", b"x").out
    shell.assert_rejected("test", "hf:a/b@1234", blob)
    shell.run_ok("test -m hf:a/b", blob)
    shell.run_ok("test -m hf:a/c", blob)
    assert requested == ["hf:a/b", "hf:a/b@1234", "hf:a/c"]


def test_an_embedded_class_is_not_imported_unless_allowed(shell):
    model = replace(get_byte_model(), family="latent", revision=1, model_class="absent:Model")
    blob = build_member(Header(model.identity, "bits_back", model=model.to_bytes()))
    shell.assert_rejected("test", "--allow-import absent", blob)
    shell.assert_rejected("test --allow-import absent", "cannot import", blob)


def test_a_file_outlives_the_checkpoint_that_wrote_it(shell):
    Path("run/checkpoints").mkdir(parents=True)
    shutil.copy(FILES / "markov/best.ckpt", "run/checkpoints")
    blob = shell.run_ok("compress -m run/checkpoints/best.ckpt", b"the dog and the cat").out
    shutil.copy(FILES / "hmm/best.ckpt", "run/checkpoints")
    assert shell.run_ok("decompress -m run", blob).out == b"the dog and the cat"
