"""Compressed files whose lane or group count is the extreme that the first release decodes.

An encoder reaches most of these counts only on inputs that are too large for a test, so
`write_lane_bounds` imposed them on small inputs. A file is only ever added, and never changed.
"""

import lzma
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from golden import inputs

import bitfold

DIRECTORY = Path(__file__).parent / "files" / "lane_bounds"
GOLDEN_DIRECTORY = Path(__file__).parents[1] / "golden" / "files"


@dataclass(frozen=True)
class BoundCase:
    """A payload at one bound of the decoder."""

    model: str  # A golden model, or the stem of a `.safetensors.xz` file in `DIRECTORY`.
    data: bytes | np.ndarray
    lane_count: int
    group_count: int = 1
    # The change of (lane_count, group_count) that makes the first release reject the payload.
    excess: tuple[int, int] = (1, 0)


_SYMBOLS = inputs.draw_skewed(600, 4, 1).astype("<u2")

CASES = {
    "text-max-lanes": BoundCase("text", inputs.generate_text(4096), 1024),
    # The encoder's own choice is 32 lanes, which take a sixteenth of the steps.
    "text-min-lanes": BoundCase("text", inputs.generate_text(2048) * 32, 2, excess=(-1, 0)),
    "markov-max-lanes": BoundCase("markov", inputs.generate_text(2000), 512),
    "markov-max-step-weights": BoundCase("markov-4096-symbols", _SYMBOLS, 2**20 // 4096),
    "rnn-max-lanes": BoundCase("gru", inputs.generate_text(1000), 256),
    "rnn-max-lane-length": BoundCase("gru", inputs.generate_text(2 * 2048), 2, excess=(-1, 0)),
    "rnn-max-groups": BoundCase("gru", inputs.generate_text(200), 1, group_count=16, excess=(0, 1)),
    "rnn-max-step-logits": BoundCase("rnn-65536-symbols", _SYMBOLS[:200], 2**23 // 65536),
    "transformer-max-lanes": BoundCase("transformer", inputs.generate_text(500), 64),
    # The key-value cache of this model has 2²² floats for each lane.
    "transformer-max-cache": BoundCase("transformer-2048-window", _SYMBOLS[:60], 2**27 // 2**22),
}


def load_codec(model, temporary_directory):
    """Return the codec of `BoundCase.model`, which may be unpacked into `temporary_directory`."""
    path = GOLDEN_DIRECTORY / model / "model.safetensors"
    if not path.exists():
        path = temporary_directory / f"{model}.safetensors"
        path.write_bytes(lzma.decompress((DIRECTORY / f"{path.name}.xz").read_bytes()))
    return bitfold.load(path, threads=1)
