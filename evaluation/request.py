"""The parameters of one evaluation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from bitfold.evaluation.baselines import BaselineSelection


@dataclass(frozen=True)
class EvaluationRequest:
    """The `evaluate` config, resolved for one model and one coder.

    Attributes:
        test: The test data: a path or glob, a torch Dataset, or an array of synthetic symbols.
        train: A path or glob of records on which zstd trains its dictionary.
        join: Whether to concatenate the test files and compress them as one.
        binarize: Whether to convert the items to zeros and ones.
        tile: The side length in pixels of the tiles that images are split into.
        coder: The entropy coder's name, or None for the model's default.
        max_error: The maximum absolute error per sub-pixel; 0 is lossless.
        quality: The quality settings of a rate–distortion curve, or empty for the defaults.
        psnr: The target PSNR in dB, as an alternative to `quality`.
        batch_size: The `batch_size` argument of `Codec.compress` and `Codec.decompress`.
        baselines: True for all installed baselines, False for none, or a list of names.
    """

    test: Any
    train: str | None = None
    join: bool = False
    binarize: bool = False
    tile: int | None = None
    coder: str | None = None
    max_error: int = 0
    quality: Sequence[float] = ()
    psnr: float | None = None
    batch_size: int | None = None
    baselines: BaselineSelection = True
