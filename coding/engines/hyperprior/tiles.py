"""Tiles bound the memory of coding. The transforms read across their edges, so no seam shows."""

import itertools
from typing import NamedTuple

from bitfold.models.hyperprior.model import STRIDE, Window, get_padded_length

MAX_TILE_SIDE = 768


class Tile(NamedTuple):
    """Pixels of the padded image. Every edge is a multiple of `STRIDE`."""

    window: Window
    context_window: Window  # With a margin of `STRIDE`, where the image has one.

    @property
    def size(self) -> tuple[int, int]:
        rows, columns = self.window
        return rows.stop - rows.start, columns.stop - columns.start

    @property
    def relative_window(self) -> Window:
        """The position of `window` within `context_window`."""
        rows, columns = (
            slice(tile_span.start - context_span.start, tile_span.stop - context_span.start)
            for tile_span, context_span in zip(self.window, self.context_window, strict=True)
        )
        return rows, columns


def split_into_tiles(height: int, width: int) -> list[Tile]:
    """Return the fewest near-equal tiles that cover `height` × `width` pixels, in raster order."""
    pairs = itertools.product(
        _split_axis(get_padded_length(height)), _split_axis(get_padded_length(width))
    )
    return [Tile((rows[0], columns[0]), (rows[1], columns[1])) for rows, columns in pairs]


def downscale_window(window: Window, factor: int) -> Window:
    """Return `window` on a grid that is `factor` times coarser."""
    rows, columns = (slice(span.start // factor, span.stop // factor) for span in window)
    return rows, columns


def _split_axis(length: int) -> list[tuple[slice, slice]]:
    tile_count = -(-length // MAX_TILE_SIDE)
    edges = [length // STRIDE * index // tile_count * STRIDE for index in range(tile_count + 1)]
    return [
        (slice(start, stop), slice(max(start - STRIDE, 0), min(stop + STRIDE, length)))
        for start, stop in itertools.pairwise(edges)
    ]
