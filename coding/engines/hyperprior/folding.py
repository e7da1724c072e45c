"""Payload version 2 folds a thin block into a near-square image, which needs little padding."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from bitfold.models.hyperprior.model import BLOCK, STRIDE

FOLDED_PAYLOAD_VERSION = 2
MAX_UNFOLDED_LENGTH = 1024  # In pixels. Up to this length, the padding takes negligible time.


def is_thin(height: int, width: int) -> bool:
    """Return whether payload version 2 folds a block of `height` × `width` pixels."""
    return min(height, width) < STRIDE and max(height, width) > MAX_UNFOLDED_LENGTH


@dataclass(frozen=True)
class Folding:
    """Maps a block of `height` × `width` pixels to the image that is coded, and back.

    The long side is cut into `segment_count` segments, which are stacked. A `segment_count` of 1
    is the identity.
    """

    height: int
    width: int
    segment_count: int = 1

    @classmethod
    def from_shape(cls, shape: tuple[int, ...], payload_version: int) -> Self:
        """Return the folding that `payload_version` specifies for a block of `shape` (H, W, C)."""
        height, width = shape[:2]
        if payload_version < FOLDED_PAYLOAD_VERSION or not is_thin(height, width):
            return cls(height, width)
        short_side, long_side = sorted((height, width))
        return cls(height, width, math.isqrt(long_side // _get_segment_height(short_side)))

    @property
    def folded_size(self) -> tuple[int, int]:
        """The height and width of the image that is coded, in pixels."""
        if self.segment_count == 1:
            return self.height, self.width
        short_side, long_side = sorted((self.height, self.width))
        segment_height = _get_segment_height(short_side)
        return self.segment_count * segment_height, -(-long_side // self.segment_count)

    def fold(self, pixels: np.ndarray) -> np.ndarray:
        """Map (`height`, `width`, C) to (*`folded_size`, C), with the edges repeated as padding."""
        if self.segment_count == 1:
            return pixels
        strip = pixels.swapaxes(0, 1) if self.height > self.width else pixels
        folded_height, folded_width = self.folded_size
        extra_rows = folded_height // self.segment_count - strip.shape[0]
        extra_columns = folded_width * self.segment_count - strip.shape[1]
        strip = np.pad(strip, [(0, extra_rows), (0, extra_columns), (0, 0)], mode="edge")
        return np.concatenate(np.split(strip, self.segment_count, axis=1))

    def unfold(self, folded: np.ndarray) -> np.ndarray:
        """The inverse of `fold`."""
        if self.segment_count == 1:
            return folded
        short_side, long_side = sorted((self.height, self.width))
        strip = np.concatenate(np.split(folded, self.segment_count), axis=1)
        strip = strip[:short_side, :long_side]
        return np.ascontiguousarray(strip.swapaxes(0, 1) if self.height > self.width else strip)


def _get_segment_height(short_side: int) -> int:
    """Round up, so that no transform block straddles two segments unless it holds them entirely."""
    if short_side < BLOCK:
        return 1 << (short_side - 1).bit_length()
    return -(-short_side // BLOCK) * BLOCK
