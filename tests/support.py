"""Data of our own making, tiny versions of every experiment, and imitations of other machines."""

import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

ROOT = Path(__file__).parent.parent

# What another machine would differ in: instruction sets, routes through the products, and threads.
SIMULATED_MACHINES = {
    "sse4": {
        "ATEN_CPU_CAPABILITY": "default",
        "ONEDNN_MAX_CPU_ISA": "SSE41",
        "MKL_ENABLE_INSTRUCTIONS": "SSE4_2",
        "NUMBA_CPU_NAME": "generic",
        "OMP_NUM_THREADS": "1",
    },
    "avx2": {
        "ATEN_CPU_CAPABILITY": "avx2",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "NUMBA_CPU_NAME": "haswell",
        "NUMBA_CPU_FEATURES": "+avx2,+avx,+bmi2,+sse4.2,+fma",
        "BITFOLD_EXACT_ROUTE": "tensor",
        "OMP_NUM_THREADS": "3",
    },
}


def generate_prose(size, seed=0):
    """Lines of made-up words with a Zipf law, so that a model has something to learn."""
    lexicon = np.random.default_rng(0)
    letters = np.frombuffer(b"etaoinshrdlucmfw", np.uint8)
    words = [lexicon.choice(letters, lexicon.integers(2, 8)).tobytes() for _ in range(200)]
    ranks = np.random.default_rng(seed).zipf(1.4, size) % len(words)
    ends = (b".\n" if index % 9 == 8 else b" " for index in range(size))
    return b"".join(words[rank] + end for rank, end in zip(ranks, ends, strict=True))[:size]


def generate_blobs(count, side=8, seed=0):
    """A stack of grey images, each a bright spot on black."""
    centers = np.random.default_rng(seed).uniform(2, side - 2, (2, count, 1, 1))
    rows, columns = np.indices((side, side))
    distance = (rows - centers[0]) ** 2 + (columns - centers[1]) ** 2
    return np.clip(255 - 60 * distance, 0, 255).astype(np.uint8)


def generate_photo(height, width, seed=0):
    """A colour image of smooth waves under a little noise."""
    generator = np.random.default_rng(seed)
    rows, columns = np.indices((height, width))[..., None]
    slopes = generator.uniform(0.02, 0.15, (2, 3))
    waves = 128 + 90 * np.sin(rows * slopes[0] + columns * slopes[1])
    return (waves + generator.normal(0, 1.5, waves.shape)).clip(0, 255).astype(np.uint8)


@dataclass(frozen=True)
class TinyExperiment:
    """An experiment, cut down to train in a moment."""

    input_type: str  # "bytes", "items" or "image".
    overrides: str = ""
    options: dict = field(default_factory=dict)  # What `compress` needs.
    step_count: int = 30

    def create_sample(self):
        """Data that the model has not seen."""
        factories = {
            "bytes": lambda: generate_prose(1500, seed=1),
            "items": lambda: generate_blobs(40, seed=1),
            "image": lambda: generate_photo(37, 50, seed=9),
        }
        return factories[self.input_type]()

    def write_training_data(self, directory):
        if self.input_type == "bytes":
            (directory / "corpus.txt").write_bytes(generate_prose(60_000))
            return directory / "corpus.txt"
        if self.input_type == "items":
            np.save(directory / "items.npy", generate_blobs(600))
            return directory / "items.npy"
        (directory / "photos").mkdir()
        for seed in range(4):
            Image.fromarray(generate_photo(96, 96, seed)).save(directory / "photos" / f"{seed}.png")
        return directory / "photos"


_TEXT = "model.embedding=32 model.hidden=16 model.hashed_rows=256 data.batch_size=4 data.length=16"
_WINDOWS = "data.batch_size=8 data.length=32 optimizer.lr=0.02"
_ITEMS = "model.width=8 model.depth=1 model.head_sizes=[8] data.batch_size=16 optimizer.lr=0.02"

TINY_EXPERIMENTS = {
    "text": TinyExperiment("bytes", _TEXT),
    "text_strong": TinyExperiment("bytes", _TEXT),
    "records": TinyExperiment("bytes", _TEXT),
    "gru": TinyExperiment("bytes", f"model.width=16 model.embedding=8 model.depth=1 {_WINDOWS}"),
    "transformer": TinyExperiment(
        "bytes", f"model.width=16 model.depth=1 model.heads=2 model.window=8 {_WINDOWS}"
    ),
    "markov": TinyExperiment("bytes", "model.order=2"),
    "hmm": TinyExperiment("bytes", "model.states=3 data.batch_size=8 data.length=32"),
    "vae": TinyExperiment("items", f"model.latent_size=2 {_ITEMS}"),
    "hierarchical_vae": TinyExperiment(
        "items", f"model.latent_sizes=[1,2] model.upper_width=8 {_ITEMS}"
    ),
    "photo": TinyExperiment(
        "image", "model.width=16 model.depth=1 model.head_width=16 data.crop=16 data.batch_size=8"
    ),
    "hyperprior": TinyExperiment(
        "image",
        "model.width=8 model.analysis_width=4 model.synthesis_width=4 model.synthesis_depth=1 "
        "data.crop=64 data.batch_size=2",
        {"quality": 50},
        step_count=5,
    ),
}


def build_train_arguments(experiment, data, run_dir, *overrides):
    """The command line that trains a tiny `experiment`."""
    tiny_experiment = TINY_EXPERIMENTS[experiment]
    return [
        f"experiment={experiment}",
        f"data.train={data}",
        f"run_dir={run_dir}",
        f"trainer.max_steps={tiny_experiment.step_count}",
        "schedule.validations=1",
        "device=cpu",
        *tiny_experiment.overrides.split(),
        *overrides,
    ]


def run_python(*arguments, environment=None, **options):
    """What a fresh interpreter prints. It must succeed."""
    search_path = filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")])
    process = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(search_path)} | (environment or {}),
        capture_output=True,
        text=True,
        check=False,
        **options,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout
