"""Distortion metrics for uint8 images of shape (H, W) or (H, W, C)."""

import math

import numpy as np

_STRIP_ROW_COUNT = 32  # Rows processed at a time, which bounds memory use.


def has_alpha(shape: tuple[int, ...]) -> bool:
    """Return whether an image of `shape` has an alpha channel, that is, 2 or 4 channels."""
    return shape[2:] in ((2,), (4,))


def get_color_channels(image: np.ndarray) -> np.ndarray:
    """Return a view of `image` without alpha, of shape (H, W, 1) or (H, W, 3)."""
    return image[..., :-1] if has_alpha(image.shape) else np.atleast_3d(image)


def compute_psnr(original: np.ndarray, restored: np.ndarray) -> float:
    """Return the PSNR of `restored` against `original`, two uint8 images of one shape, in dB.

    It is 10 log₁₀(255² / mean squared error) over the colour channels, or infinity for no error.
    """
    original, restored, squared_error = (
        get_color_channels(original),
        get_color_channels(restored),
        0,
    )
    for top in range(0, len(original), _STRIP_ROW_COUNT):
        errors = (
            original[top : top + _STRIP_ROW_COUNT].astype(np.int32)
            - restored[top : top + _STRIP_ROW_COUNT]
        )
        squared_error += int((errors * errors).sum(dtype=np.int64))
    return 10 * math.log10(255**2 * original.size / squared_error) if squared_error else math.inf
