"""What each model is timed on. No model was trained on these inputs."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from bitfold.file_io.datasets.corpus import Corpus
from bitfold.file_io.datasets.items import read_items
from bitfold.file_io.images import find_images, read_image
from bitfold.file_io.lines import read_lines

SIZES = ("tiny", "usual", "tenfold")
MNIST = "mnist/t10k-images-idx3-ubyte.gz"
KODAK_SHAPE = (512, 768, 3)


@dataclass(frozen=True)
class Workload:
    """One model's inputs, by the amount of each of `SIZES`, and its training data within DATA."""

    make: Callable[[Path, Any], Any]
    amounts: tuple[Any, Any, Any]
    suffix: str  # Of the file that the command line is given.
    train: str | None
    options: Mapping[str, float] = field(default_factory=dict)

    def create_input(self, data: Path, size: str) -> Any:
        """Bytes, a list of records, or an array."""
        return self.make(data, self.amounts[SIZES.index(size)])


def read_headers(data: Path, size: int) -> bytes:
    """The C++ headers that come with torch: more text than DATA has for tests."""
    directory = Path(find_spec("torch").origin).parent / "include" / "ATen"
    return Corpus.from_path(directory)[:size].tobytes()


def read_prose(data: Path, size: int) -> bytes:
    """The test novels, joined."""
    return Corpus.from_path(data / "novels/test")[:size].tobytes()


def read_log_lines(data: Path, count: int) -> list[bytes]:
    """Repeated as needed, which makes no difference to records."""
    return list(itertools.islice(itertools.cycle(read_lines(data / "logs/test")), count))


def read_digits(data: Path, count: int) -> np.ndarray:
    """MNIST's test images, repeated as needed."""
    items = read_items(data / MNIST)
    return np.resize(items, (count, *items.shape[1:]))


def read_photographs(directory: Path) -> list[np.ndarray]:
    """The samples of every image in a directory."""
    return [read_image(path).symbols for path in find_images(str(directory))]


def build_mosaic(data: Path, shape: tuple[int, int]) -> np.ndarray:
    """The test photographs side by side, cut to (height, width)."""
    images = read_photographs(data / "photos/test")
    tiles = itertools.cycle(image for image in images if image.shape == KODAK_SHAPE)
    down, across = (-(-side // tile) for side, tile in zip(shape, KODAK_SHAPE, strict=False))
    rows = [np.hstack([next(tiles) for _ in range(across)]) for _ in range(down)]
    return np.ascontiguousarray(np.vstack(rows)[: shape[0], : shape[1]])


_NOVELS, _SHAKESPEARE = "novels/train", "shakespeare/train.txt"
_DIGITS, _PHOTOS = "mnist/train-images-idx3-ubyte.gz", "photos/train"
_SHAPES = ((29, 37), KODAK_SHAPE[:2], (1619, 2429))

WORKLOADS = {
    "text": Workload(read_headers, (1000, 1_000_000, 10_000_000), ".txt", _NOVELS),
    "text_strong": Workload(read_headers, (1000, 300_000, 3_000_000), ".txt", _NOVELS),
    "records": Workload(read_log_lines, (1, 3000, 30_000), ".txt", "logs/train"),
    "gru": Workload(read_prose, (1000, 70_000, 700_000), ".txt", _SHAKESPEARE),
    "transformer": Workload(read_prose, (1000, 20_000, 200_000), ".txt", _SHAKESPEARE),
    "markov": Workload(read_prose, (1000, 180_000, 1_800_000), ".txt", _SHAKESPEARE),
    "hmm": Workload(read_prose, (1000, 180_000, 1_800_000), ".txt", _SHAKESPEARE),
    "vae": Workload(read_digits, (1, 1000, 10_000), ".npy", _DIGITS),
    "hierarchical_vae": Workload(read_digits, (1, 300, 3000), ".npy", _DIGITS),
    "photo": Workload(build_mosaic, _SHAPES, ".png", _PHOTOS),
    "hyperprior": Workload(build_mosaic, _SHAPES, ".png", _PHOTOS, {"quality": 50}),
    "hf": Workload(read_prose, (100, 1000, 10_000), ".txt", None),
}
