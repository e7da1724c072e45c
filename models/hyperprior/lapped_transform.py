"""A lapped block transform: a learned filter across block edges, then each block's DCT.

The filter mixes only differences between mirrored samples, so flat areas stay flat and any learned
value of it can be inverted (Tran, Liang and Tu's time-domain pre- and post-filtering).
"""

import math

import torch
from torch import Tensor, nn

INVERSION_ITERATIONS = 14
INITIAL_SMOOTHING = 1.4  # The initial divisor of the lowest frequency of the differences.


def build_dct_matrix(size: int, phase: float = 0.0) -> Tensor:
    """Return the orthonormal DCT-II matrix (`size`, `size`), with one frequency in each row.

    A `phase` of 0.5 gives the DCT-IV. The matrix is on the CPU even in a meta model, because
    arithmetic on meta tensors imports torch's compiler.
    """
    indices = torch.arange(size, device="cpu")
    basis = torch.cos(math.pi / size * (indices + phase)[:, None] * (indices + 0.5))
    return basis / basis.norm(dim=1, keepdim=True)


def to_blocks(planes: Tensor, side: int) -> Tensor:
    """Split `planes` (B, C, H, W) into flattened blocks (B, H / side, W / side, C, side²)."""
    blocks = planes.unflatten(3, (-1, side)).unflatten(2, (-1, side))
    return blocks.permute(0, 2, 4, 1, 3, 5).flatten(4)


def to_planes(blocks: Tensor, side: int) -> Tensor:
    """Merge `blocks` (B, H / side, W / side, C, side²) into planes (B, C, H, W)."""
    return blocks.unflatten(4, (side, side)).permute(0, 3, 1, 4, 2, 5).flatten(4).flatten(2, 3)


def kronecker_square(matrix: Tensor) -> Tensor:
    """Return `matrix` ⊗ `matrix`, which transforms the rows and columns of a flattened block."""
    return (matrix[:, None, :, None] * matrix[None, :, None, :]).flatten(2).flatten(0, 1)


def invert_matrix(matrix: Tensor) -> Tensor:
    """Invert a well-conditioned square `matrix` by Newton–Schulz iteration, using only products."""
    inverse = matrix.T / (matrix * matrix).sum()
    for _ in range(INVERSION_ITERATIONS):
        inverse = 2 * inverse - inverse @ matrix @ inverse
    return inverse


class LappedTransform(nn.Module):
    """An invertible transform of planes in overlapping blocks of `side` × `side` samples.

    Coefficients are ordered by increasing frequency, and scaled so that a unit error in one causes
    a unit squared error in the planes. The quantizer depends on that, so the scale is never
    learned. The synthesis is learned, and the analysis is its inverse.
    """

    waves: Tensor

    def __init__(self, side: int) -> None:
        super().__init__()
        self.side = side
        half = side // 2
        divisors = torch.ones(half, device="cpu")
        divisors[0] = INITIAL_SMOOTHING
        overlap = (build_dct_matrix(half, 0.5).T / divisors @ build_dct_matrix(half)).flip(0, 1)
        self.overlap = nn.Parameter(overlap)
        self.order = sorted(range(side * side), key=lambda i: (i // side + i % side, i))
        self.register_buffer("waves", build_dct_matrix(side))

    def analyze(self, planes: Tensor) -> Tensor:
        """Transform `planes` (B, C, H, W) into coefficients (B, H / side, W / side, C, side²).

        H and W must be multiples of `side`.
        """
        overlap = self.overlap.detach()
        filtered = self._filter_block_edges(planes, invert_matrix(overlap))
        return (
            to_blocks(filtered, self.side) @ self._build_basis(self._compute_basis_norms(overlap)).T
        )

    def synthesize(self, coefficients: Tensor) -> Tensor:
        """Transform `coefficients` (B, H / side, W / side, C, side²) into planes (B, C, H, W)."""
        blocks = coefficients @ self._build_basis(1 / self._compute_basis_norms(self.overlap))
        return self._filter_block_edges(to_planes(blocks, self.side), self.overlap)

    def _build_basis(self, scales: Tensor) -> Tensor:
        return kronecker_square(self.waves * scales[:, None])[self.order]

    def _compute_basis_norms(self, overlap: Tensor) -> Tensor:
        """Return the norm of each basis function after the filter extends it into its neighbors."""
        padded_basis = nn.functional.pad(self.waves, (self.side // 2,) * 2).unflatten(
            1, (2, self.side)
        )
        return (padded_basis @ self._build_edge_filter(overlap).T).square().sum((1, 2)).sqrt()

    def _filter_block_edges(self, planes: Tensor, overlap: Tensor) -> Tensor:
        """Filter blocks that straddle the edges. A mirrored border has no differences to mix."""
        half = self.side // 2
        for axis in (2, 3):
            first, last = planes.narrow(axis, 0, half), planes.narrow(axis, -half, half)
            planes = torch.cat([first.flip(axis), planes, last.flip(axis)], axis)
        blocks = to_blocks(planes, self.side) @ kronecker_square(self._build_edge_filter(overlap)).T
        return to_planes(blocks, self.side)[:, :, half:-half, half:-half]

    @staticmethod
    def _build_edge_filter(overlap: Tensor) -> Tensor:
        """Return the matrix that preserves sums of mirrored samples and mixes their differences."""
        identity = torch.eye(len(overlap), device=overlap.device)
        direct, cross = (identity + overlap) / 2, (identity - overlap) / 2
        upper_rows = torch.cat([direct.flip(0, 1), cross.flip(0)], 1)
        return torch.cat([upper_rows, torch.cat([cross.flip(1), direct], 1)])
