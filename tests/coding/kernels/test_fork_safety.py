"""Coding works in a forked child. Each script has its own process, and an alarm for a deadlock."""

import sys

import pytest
from support import ROOT, run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")

PRELUDE = f"""
import os, signal, sys, threading
sys.path.insert(0, {str(ROOT / "tests")!r})

def run_in_child(function):
    pid = os.fork()
    if not pid:
        signal.alarm(120)
        function()
        sys.exit()
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 0, function.__name__

def start_torch_pool():
    import torch
    torch.set_num_threads(2)
    torch.ones(1 << 20).add(1)
"""

EVERY_FAMILY = """
import torch
from golden import cases, case_types
from bitfold import Codec

CASES = {model: next(iter(cases.CASES[model].values())) for model in sys.argv[1:]}
codecs = {model: Codec(case_types.load_codec(model).file, threads=2) for model in CASES}

def compress_all():
    return [
        codecs[model].compress(case.create_input(), **case.options) for model, case in CASES.items()
    ]

def check_child():
    assert torch.get_num_threads() == 2
    torch.ones(1 << 20).add(1)
    assert compress_all() == expected
    for blob, (model, case) in zip(expected, CASES.items()):
        codecs[model].decompress(blob, given=case.options.get("given"))

expected = compress_all()
start_torch_pool()
run_in_child(check_child)
assert torch.get_num_threads() == 2
"""

LOCKS_AND_WRITERS = """
import time
import bitfold
from numba.core.compiler_lock import global_compiler_lock
from bitfold.coding.exact import tensors
from bitfold.coding.model_resolver import ModelResolver
from small_codecs import get_byte_model, create_small_codec

codec, path = create_small_codec(get_byte_model()), sys.argv[1]
shelf, acquired, finished = ModelResolver(codec), threading.Event(), threading.Event()

def hold_locks():
    with shelf._lock, tensors._lock:
        with global_compiler_lock:
            acquired.set()
            time.sleep(0.2)
        finished.wait()

def use_locks():
    with tensors.use_single_torch_thread(), global_compiler_lock:
        shelf.get_encoding_codec()

file = bitfold.open(path, "wt", model=codec)
file.write("once")
threading.Thread(target=hold_locks, daemon=True).start()
acquired.wait()
run_in_child(use_locks)  # Its exit must not write the text that `file` has buffered.
finished.set()

if not (pid := os.fork()):  # This child shares the file's lock.
    signal.alarm(120)
    signal.pause()
file.close()
bitfold.open(path, "a", model=codec).close()
os.kill(pid, signal.SIGKILL)
with bitfold.open(path, model=codec) as file:
    assert file.read() == b"once"
"""

IMPORT_AFTER_FORK = """
def import_and_compute():
    import bitfold, torch
    torch.ones(1 << 20).add(1)
    run_in_child(lambda: torch.ones(1 << 20).add(1))

start_torch_pool()
run_in_child(import_and_compute)
"""


def test_every_family_codes_in_a_child_of_a_process_that_has_coded():
    models = "text records gru transformer markov hmm vae hierarchical_vae photo hyperprior"
    run_python("-c", PRELUDE + EVERY_FAMILY, *models.split(), "autoregressive", "latent")


def test_a_child_inherits_no_held_lock_and_leaves_open_files_unchanged(tmp_path):
    run_python("-c", PRELUDE + LOCKS_AND_WRITERS, tmp_path / "f")


def test_a_child_that_first_imports_bitfold_avoids_the_inherited_pool():
    run_python("-c", PRELUDE + IMPORT_AFTER_FORK)
