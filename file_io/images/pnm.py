"""The parser of PBM, PGM and PPM files, binary and plain."""

import math
import re
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from bitfold.file_io.images.container import (
    METADATA_LIMIT,
    MULTIPLE_FRAMES,
    UnsupportedImageError,
    validate_dimensions,
)
from bitfold.file_io.images.raster_container import (
    Extent,
    RasterContainer,
    pack_field,
    parse_raster,
    split_field,
)
from bitfold.file_io.images.sample_layout import SampleLayout

COMMENT = re.compile(rb"#([^\r\n]*)")
_NUMBER = re.compile(rb"(?:\s|#[^\r\n]*+)++(\d{1,10}+)")
_HEADER_END = re.compile(rb"(?:#[^\r\n]*+)?\s")
NEXT_IMAGE = re.compile(rb"P[1-7][\s#]")
_PLACEHOLDER = b"0"


class PnmHeader(NamedTuple):
    """The fields of a PNM header, and its size in bytes."""

    shape: tuple[int, int, int]
    max_value: int
    is_bilevel: bool
    is_plain: bool
    size: int


@dataclass(frozen=True)
class PlainPnmContainer:
    """A PNM file whose samples are decimal numbers."""

    header: bytes
    template: bytes  # The text after the header, with `_PLACEHOLDER` for each sample.

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        """Invert `pack`. Raise `ValueError` or `struct.error` for malformed bytes."""
        return cls(*split_field(packed))

    def pack(self) -> bytes:
        """Serialize the container."""
        return pack_field(self.header) + self.template

    @property
    def is_inverted(self) -> bool:
        """Whether the file is a PBM, in which 0 is white."""
        return self.header.startswith(b"P1")

    @property
    def bit_depth(self) -> int:
        """The number of bits of a stored value."""
        return 1 if self.is_inverted else 8

    def get_palette(self) -> np.ndarray:
        """Return an empty palette."""
        return np.empty((0, 3), np.uint8)

    def build_file(self, values: np.ndarray, deflate_level: int) -> bytes:
        """Return the original file, given its stored `values`."""
        if (count := self.template.count(_PLACEHOLDER)) != values.size:
            raise ValueError(f"the text has {count:,} numbers; expected {values.size:,}")
        pattern = self.template.replace(b"%", b"%%").replace(_PLACEHOLDER, b"%d")
        return self.header + pattern % tuple(values.tobytes())


def parse_header(data: bytes) -> PnmHeader:
    """Parse the header of a file that starts with P1 to P6. Raise `ValueError` if malformed."""
    variant = data[1] - ord("1")
    is_bilevel, numbers, position = variant % 3 == 0, [], 2
    for name in ("width", "height", "maximum value")[: 3 - is_bilevel]:
        if not (match := _NUMBER.match(data, position)):
            raise ValueError(f"expected the {name} at byte {position}")
        numbers.append(int(match[1]))
        position = match.end()
    if not (match := _HEADER_END.match(data, position)):
        raise ValueError(f"expected whitespace at byte {position}")
    width, height, max_value, *_ = *numbers, 1
    shape = height, width, 3 if variant % 3 == 2 else 1
    return PnmHeader(shape, max_value, is_bilevel, variant < 3, match.end())


def parse_pnm(data: bytes) -> tuple[RasterContainer | PlainPnmContainer, np.ndarray]:
    """Split a PNM file into its container and its stored values, uint8 (H, W, C).

    Raises:
        UnsupportedImageError: The samples have more than 8 bits, or another image follows.
        ValueError: The file is malformed.
    """
    header = parse_header(data)
    bit_depth = 1 if header.is_bilevel else max(header.max_value.bit_length(), 8)
    validate_dimensions(*header.shape[:2], bit_depth)
    if header.is_plain:
        return _parse_plain(data, header)
    layout = SampleLayout(bit_depth, header.shape[2])
    extent = Extent(header.size, math.prod(layout.get_raster_shape(header.shape)))
    if NEXT_IMAGE.search(data, extent.end):
        raise UnsupportedImageError(MULTIPLE_FRAMES)
    return parse_raster(data, header.shape, layout, [extent], is_inverted=header.is_bilevel)


def _parse_plain(data: bytes, header: PnmHeader) -> tuple[PlainPnmContainer, np.ndarray]:
    sample_count = math.prod(header.shape)
    if max(sample_count, len(data) // 3) > METADATA_LIMIT:
        raise UnsupportedImageError(f"its text needs over {METADATA_LIMIT >> 20} MiB of metadata")
    text = np.frombuffer(data, np.uint8, offset=header.size)
    is_digit = text - ord("0") < 10
    is_continuation = np.zeros_like(is_digit)
    if not header.is_bilevel:  # The digits of a PBM need no separator.
        is_continuation[1:] = is_digit[1:] & is_digit[:-1]
    starts = np.flatnonzero(is_digit & ~is_continuation)
    if len(starts) != sample_count:
        raise UnsupportedImageError(
            f"its text has {len(starts):,} numbers; expected {sample_count:,}"
        )
    values, has_digit = text[starts] - ord("0"), np.ones(sample_count, bool)
    for offset in (1, 2):  # A number that is not from 0 to 255 fails the verification.
        indices = np.minimum(starts + offset, len(text) - 1)
        has_digit &= is_continuation[indices] & (indices == starts + offset)
        values = np.where(has_digit, values * 10 + text[indices] - ord("0"), values)
    template = np.where(is_digit, _PLACEHOLDER[0], text)[~is_continuation]
    return PlainPnmContainer(data[: header.size], template.tobytes()), values.reshape(header.shape)
