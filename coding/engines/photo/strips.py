"""A strip's payload: each channel group's `GroupMode` and any constant color, then coder words."""

from collections.abc import Iterator

import numpy as np

from bitfold.coding.coders import DECODERS, ENCODERS
from bitfold.coding.coders.base import PRECISION_BITS
from bitfold.coding.coders.stream_codes import AnsEncoder, RangeEncoder, StreamDecoder
from bitfold.coding.engine import Options
from bitfold.coding.engines.photo import coding_loop, planes
from bitfold.coding.engines.photo.planes import GroupMode
from bitfold.errors import DamagedFileError


def encode_strip(weights: coding_loop.Weights, strip: np.ndarray, options: Options) -> bytes:
    """Return the payload of `strip`, uint8 (H, W, C), and overwrite `strip` with its
    reconstruction.
    """
    encoder, header = ENCODERS[options.coder](), bytearray()
    assert isinstance(encoder, RangeEncoder | AnsEncoder)
    for group, mode, image, error_bound in _iterate_channel_groups(strip, options.max_error):
        header.append(mode)
        if mode == GroupMode.CONSTANT:
            header += image[0, 0].tobytes()
            continue
        restored = coding_loop.encode_image(
            weights,
            planes.fold_image(image),
            error_bound,
            lambda starts, widths, _: encoder.code_intervals(starts, widths),
            options.threads,
        )
        strip[:, :, group] = planes.unfold_image(restored, strip.shape)
    return bytes(header) + encoder.finish()


def decode_strip(
    weights: coding_loop.Weights, payload: bytes, strip: np.ndarray, options: Options
) -> None:
    """Decode `payload` into `strip`, uint8 (H, W, C), with the encoder's `weights` and `options`.

    Raises:
        DamagedFileError: The strip's header is truncated or has an unknown mode.
    """
    coded_groups, position = [], 0
    for group in planes.get_channel_groups(strip.shape[2]):
        channel_count = group.stop - group.start
        mode = payload[position] if position < len(payload) else None
        end = position + 1 + channel_count * (mode == GroupMode.CONSTANT)
        if mode not in list(GroupMode) or end > len(payload):
            raise DamagedFileError(
                f"a strip's header is malformed: mode {mode} at offset {position} of "
                f"{len(payload):,} bytes; expected a mode from 0 to {max(GroupMode):d} "
                f"and at least {end} bytes"
            )
        if mode == GroupMode.CONSTANT:
            strip[:, :, group] = list(payload[position + 1 : end])
        else:
            error_bound = 0 if mode == GroupMode.LOSSLESS else options.max_error
            coded_groups.append(
                (group, channel_count if mode == GroupMode.FULL else 1, error_bound)
            )
        position = end
    decoder = DECODERS[options.coder](payload[position:])
    assert isinstance(decoder, StreamDecoder)
    for group, channel_count, error_bound in coded_groups:
        shape = planes.get_folded_shape((*strip.shape[:2], channel_count))
        restored = coding_loop.decode_image(weights, shape, error_bound, decoder, options.threads)
        strip[:, :, group] = planes.unfold_image(restored, strip.shape)


def estimate_strip_bits(
    weights: coding_loop.Weights, strip: np.ndarray, max_error: int
) -> tuple[float, np.ndarray]:
    """Return the information content of `strip` (H, W, C) under `weights` and `max_error`.

    Returns:
        The total in bits, and the bits per sample as float32 (H, W, C).
    """
    total, symbol_bits = 0.0, np.zeros(strip.shape, np.float32)
    for group, mode, image, error_bound in _iterate_channel_groups(strip, max_error):
        if mode != GroupMode.CONSTANT:
            bits = _compute_sample_bits(weights, planes.fold_image(image), error_bound)
            total += float(bits.sum())
            symbol_bits[:, :, group][:, :, : bits.shape[2]] = planes.unfold_image(bits, strip.shape)
    return total, symbol_bits


def _iterate_channel_groups(
    strip: np.ndarray, max_error: int
) -> Iterator[tuple[slice, GroupMode, np.ndarray, int]]:
    """Yield each channel group's slice, its mode, the image to code and its error bound."""
    for index, group in enumerate(planes.get_channel_groups(strip.shape[2])):
        image = strip[:, :, group]
        mode = planes.select_group_mode(image, is_alpha=index > 0)
        image = image[:, :, :1] if mode == GroupMode.GRAY else image
        yield group, mode, image, 0 if mode == GroupMode.LOSSLESS else max_error


def _compute_sample_bits(
    weights: coding_loop.Weights, image: np.ndarray, max_error: int
) -> np.ndarray:
    bits = np.zeros(image.size)
    coding_loop.encode_image(
        weights,
        image,
        max_error,
        lambda _, widths, indices: np.add.at(bits, indices, PRECISION_BITS - np.log2(widths)),
    )
    return bits.reshape(image.shape)
