"""Multi-scale structural similarity, MS-SSIM (Wang, Simoncelli and Bovik, 2003).

The torchmetrics implementation is not used because it filters entire images at once, which needs
more memory, and includes padded borders in the last scale.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bitfold.file_io.image_metrics import get_color_channels

SCALE_WEIGHTS = (0.0448, 0.2856, 0.3001, 0.2363, 0.1333)
TAP_COUNT, SIGMA = 11, 1.5
MIN_SIDE = TAP_COUNT << len(SCALE_WEIGHTS) - 1

_C1, _C2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2
_BAND_ROW_COUNT = 128  # Rows filtered at a time, which bounds memory use.


def compute_ms_ssim(original: np.ndarray, restored: np.ndarray) -> float:
    """Return the MS-SSIM from 0 to 1, averaged over the color channels.

    `original` and `restored` are uint8 arrays of the same shape, (H, W) or (H, W, C). Alpha is
    ignored. The result is NaN if H or W is less than `MIN_SIDE`, which five scales require.
    """
    if min(original.shape[:2]) < MIN_SIDE:
        return math.nan
    pair = np.concatenate([get_color_channels(original), get_color_channels(restored)], 2)
    planes = torch.from_numpy(pair).permute(2, 0, 1)[None].float() - 128
    score = torch.ones(pair.shape[2] // 2, dtype=torch.float64)
    for scale, weight in enumerate(SCALE_WEIGHTS, 1):
        height, width = (side - TAP_COUNT + 1 for side in planes.shape[2:])
        bands = (
            planes[:, :, top : top + _BAND_ROW_COUNT + TAP_COUNT - 1]
            for top in range(0, height, _BAND_ROW_COUNT)
        )
        sums = torch.stack(
            [_sum_similarity(band, with_luminance=scale == len(SCALE_WEIGHTS)) for band in bands]
        )
        score *= (sums.sum(0) / (height * width)).clamp(min=0) ** weight
        planes = functional.avg_pool2d(planes, 2)
    return float(score.mean())


def _sum_similarity(planes: Tensor, with_luminance: bool) -> Tensor:
    """Return the per-channel sum of the SSIM terms over all unpadded windows.

    `planes` is (1, 2C, H, W): the channels of both images, minus 128. The terms are contrast and
    structure, and also luminance if `with_luminance` is set.
    """
    x, y = planes.chunk(2, 1)
    maps = torch.cat([x, y, x * x + y * y, x * y], 1).contiguous(memory_format=torch.channels_last)
    window = torch.exp(-0.5 * ((torch.arange(TAP_COUNT) - TAP_COUNT // 2) / SIGMA) ** 2)
    window = (window / window.sum()).expand(maps.shape[1], 1, 1, TAP_COUNT)
    for taps in (window, window.mT):
        maps = functional.conv2d(maps, taps, groups=len(taps))
    x, y, squares, products = maps.contiguous().chunk(4, 1)
    similarity = (2 * (products - x * y) + _C2) / (squares - x * x - y * y + _C2)
    if with_luminance:
        x, y = x + 128, y + 128
        similarity *= (2 * x * y + _C1) / (x * x + y * y + _C1)
    return similarity.sum((0, 2, 3)).double()
