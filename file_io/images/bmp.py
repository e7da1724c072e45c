"""The parser of uncompressed BMP files."""

import math
import struct

import numpy as np

from bitfold.file_io.images.container import UnsupportedImageError, validate_dimensions
from bitfold.file_io.images.raster_container import (
    Extent,
    PaletteLocation,
    RasterContainer,
    parse_raster,
)
from bitfold.file_io.images.sample_layout import SampleLayout

_FILE_HEADER_BYTES, _CORE_HEADER_BYTES = 14, 12
_UNCOMPRESSED, _BIT_FIELDS = 0, (3, 6)
_BGR_MASKS, _RGB_MASKS, _ALPHA_MASK = (0xFF0000, 0xFF00, 0xFF), (0xFF, 0xFF00, 0xFF0000), 0xFF << 24


def parse_bmp(data: bytes) -> tuple[RasterContainer, np.ndarray]:
    """Split a BMP file into its container and its stored values, uint8 (H, W, C).

    The fourth byte of a 32-bit pixel is a channel if it is declared as alpha or varies.

    Raises:
        UnsupportedImageError: The pixels are compressed, or their channels are not whole bytes.
        ValueError: The file is malformed.
        struct.error: The header is truncated.
    """
    raster_offset, header_size = struct.unpack_from("<II", data, 10)
    if header_size == _CORE_HEADER_BYTES:
        width, height, pixel_bits = struct.unpack_from("<HH2xH", data, 18)
        compression, color_count, entry_size = _UNCOMPRESSED, 0, 3
    else:
        fields = struct.unpack_from("<ii2xHI12xI", data, 18)
        (width, height, pixel_bits, compression, color_count), entry_size = fields, 4
    if pixel_bits not in (1, 2, 4, 8, 24, 32):
        raise UnsupportedImageError(f"it has {pixel_bits} bits a pixel")
    bit_depth, channel_count = min(pixel_bits, 8), max(pixel_bits // 8, 1)
    validate_dimensions(abs(height), width, bit_depth)
    masks, has_alpha = _BGR_MASKS, False
    if compression in _BIT_FIELDS and pixel_bits == 32:
        masks = struct.unpack_from("<3I", data, 54)
        has_alpha = header_size >= 56 and struct.unpack_from("<I", data, 66)[0] == _ALPHA_MASK
        if masks not in (_BGR_MASKS, _RGB_MASKS):
            raise UnsupportedImageError("its channel masks select neither BGR nor RGB bytes")
    elif compression != _UNCOMPRESSED:
        raise UnsupportedImageError(f"it uses BMP compression {compression}")
    is_bgr = channel_count > 1 and masks == _BGR_MASKS
    layout = SampleLayout(
        bit_depth, channel_count, is_bottom_up=height > 0, is_bgr=is_bgr, row_alignment=4
    )
    raster_size = math.prod(layout.get_raster_shape((abs(height), width, channel_count)))
    extent, palette = Extent(raster_offset, raster_size), None
    if channel_count == 4 and not has_alpha:
        fourth_bytes = data[extent.offset + 3 : extent.end : 4]
        channel_count -= fourth_bytes.count(fourth_bytes[:1]) == len(fourth_bytes)
    if channel_count == 1:
        start = _FILE_HEADER_BYTES + header_size
        capacity = max(raster_offset - start, 0) // entry_size
        entry_count = min(color_count or 256, 1 << bit_depth, capacity)
        palette = PaletteLocation(start + 2, entry_count, entry_size, -1) if entry_count else None
    return parse_raster(data, (abs(height), width, channel_count), layout, [extent], palette)
