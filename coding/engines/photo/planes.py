"""Splits a block of 1 to 4 channels into the gray and color images that the coding loop takes."""

import enum
import math

import numpy as np

FOLDED_WIDTH = 2048
_MIN_UNFOLDED_SIDE = 64


class GroupMode(enum.IntEnum):
    """The coding mode of a group of channels. The payload stores the integer value."""

    FULL = 0  # All channels, within `max_error`.
    GRAY = 1  # Three equal channels, coded as one.
    LOSSLESS = 2  # One channel without error: alpha, or a bilevel image.
    CONSTANT = 3  # One color, which follows in the payload.


def get_channel_groups(channel_count: int) -> list[slice]:
    """Return slices of `channel_count` channels: the color or gray channels, then any alpha."""
    color_count = 3 if channel_count >= 3 else 1
    return [slice(0, color_count), slice(color_count, channel_count)][
        : 1 + (channel_count > color_count)
    ]


def select_group_mode(planes: np.ndarray, is_alpha: bool) -> GroupMode:
    """Return the mode for `planes` (H, W, 1 or 3). If `is_alpha`, the mode is always lossless."""
    first_channel = planes[:, :, :1]
    if (planes[-1] == planes[0, 0]).all() and (planes == planes[0, 0]).all():
        return GroupMode.CONSTANT
    if planes.shape[2] == 3:
        return (
            GroupMode.GRAY
            if (planes[0] == first_channel[0]).all() and (planes == first_channel).all()
            else GroupMode.FULL
        )
    is_bilevel = (
        (first_channel == first_channel.min()) | (first_channel == first_channel.max())
    ).all()
    return GroupMode.LOSSLESS if is_alpha or is_bilevel else GroupMode.FULL


def get_folded_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape in which an image of `shape` (H, W, C) is coded.

    A narrow image has only a few pixels per wavefront. It is therefore transposed to landscape and
    split into segments of equal width, which are stacked vertically.
    """
    short_side, long_side = sorted(shape[:2])
    if short_side >= _MIN_UNFOLDED_SIDE or long_side <= FOLDED_WIDTH:
        return shape
    segment_count = math.ceil(long_side / FOLDED_WIDTH)
    return segment_count * short_side, math.ceil(long_side / segment_count), shape[2]


def fold_image(image: np.ndarray) -> np.ndarray:
    """Rearrange `image` (H, W, C) to `get_folded_shape`, padding with copies of the last column."""
    height, width, channel_count = get_folded_shape(image.shape)
    if (height, width, channel_count) == image.shape:
        return image
    landscape = image.swapaxes(0, 1) if image.shape[0] > image.shape[1] else image
    segment_count = height // len(landscape)
    landscape = np.pad(
        landscape, [(0, 0), (0, segment_count * width - landscape.shape[1]), (0, 0)], mode="edge"
    )
    return np.concatenate(np.split(landscape, segment_count, axis=1))


def unfold_image(folded: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Invert `fold_image` on `folded`, for an image with the height and width of `shape`."""
    if folded.shape[:2] == shape[:2]:
        return folded
    short_side, long_side = sorted(shape[:2])
    landscape = np.concatenate(np.split(folded, len(folded) // short_side), axis=1)[:, :long_side]
    return landscape.swapaxes(0, 1) if shape[0] > shape[1] else landscape
