"""The mapping between a file's stored values and the samples that a model codes.

Models are trained on images in which 0 is black and 255 is white, so the samples approximate that.
"""

from typing import Self

import numpy as np

from bitfold.file_io.images.container import Container

_COLOR_WEIGHTS = np.array([1 << 16, 1 << 8, 1], np.int32)


def sort_palette(palette: np.ndarray) -> np.ndarray:
    """Return the indices of uint8 (n, 3) from dark to light, as uint8 (n,)."""
    return np.argsort(palette.astype(np.int32) @ [2, 5, 1], kind="stable").astype(np.uint8)


def expand_indices(palette: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return the colors (H, W, 3) of `indices` (H, W), or gray levels (H, W) if all are gray."""
    colors: np.ndarray = palette[indices]
    return colors[..., 0] if (colors == colors[..., :1]).all() else colors


def find_indices(palette: np.ndarray, colors: np.ndarray) -> np.ndarray:
    """Invert `expand_indices`, with the first entry of each color. Unknown colors get any index."""
    unique_colors, indices = np.unique(palette @ _COLOR_WEIGHTS, return_index=True)
    positions = np.searchsorted(unique_colors, (np.atleast_3d(colors) * _COLOR_WEIGHTS).sum(2))
    result: np.ndarray = indices[positions.clip(max=len(unique_colors) - 1)].astype(np.uint8)
    return result


class SampleMapping:
    """Converts stored values (H, W, C) to samples and back.

    Args:
        container: Gives the bit depth, the polarity and the palette.
        is_expanded: Whether samples are the palette's colors, and not ranks in it.
    """

    def __init__(self, container: Container, is_expanded: bool) -> None:
        self.is_expanded, self._palette = is_expanded, container.get_palette()[:256]
        max_value = (1 << container.bit_depth) - 1
        self._table = np.arange(max_value + 1, dtype=np.uint8)  # The sample of each stored value.
        if len(self._palette):
            order = sort_palette(self._palette[: max_value + 1])
            self._table[order] = np.arange(len(order))
        elif is_expanded:
            raise ValueError("there is no palette to expand")
        else:
            self._table = self._table[:: -1 if container.is_inverted else 1] * (255 // max_value)
        self._is_identity = np.array_equal(self._table, np.arange(256))

    @classmethod
    def create(cls, container: Container, values: np.ndarray, expand_palette: bool) -> Self:
        """Return the mapping for `values`. Indices outside the palette prevent its expansion."""
        entry_count = len(container.get_palette()) if expand_palette else 0
        return cls(container, bool(entry_count) and int(values.max()) < entry_count)

    def to_samples(self, values: np.ndarray) -> np.ndarray:
        """Return uint8 (H, W) for one channel, and otherwise (H, W, C)."""
        if self.is_expanded:
            return expand_indices(self._palette, values[..., 0])
        samples = values if self._is_identity else self._table[values]
        return samples[..., 0] if samples.shape[2] == 1 else samples

    def to_values(self, samples: np.ndarray) -> np.ndarray:
        """Invert `to_samples`, given samples in the shape (H, W, C)."""
        if self.is_expanded:
            return find_indices(self._palette, samples)[..., None]
        inverse = np.zeros(256, np.uint8)
        inverse[self._table] = np.arange(len(self._table))
        return samples if self._is_identity else inverse[samples]
