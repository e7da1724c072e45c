"""The metadata of the source format `image`, in a representation that file formats share."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from bitfold.errors import DamagedFileError
from bitfold.file_io.images.container import METADATA_LIMIT
from bitfold.file_io.images.sample_mapping import sort_palette

_BYTE_FIELDS = ("palette", "palette_alpha", "profile", "exif", "xmp")


@dataclass(frozen=True)
class ImageMetadata:
    """The metadata that is needed to write an image's samples in their original file format.

    Compressed files store the field names, so they must not change.

    Attributes:
        format: Pillow's name of the file format.
        bilevel: Whether the file has one bit per pixel. The samples are then 0 and 255.
        palette: RGB triples. The samples are indices into `get_palette_order()`.
        palette_alpha: The alpha of each palette entry, without trailing opaque entries.
        key: The grey level or the RGB colour that is transparent, if any.
        dpi: The horizontal and vertical resolution in pixels per inch, if known.
        profile: The ICC profile.
        exif: The EXIF data.
        xmp: The XMP packet.
        chunks: Other PNG chunks, such as gamma and text, as (type, data) pairs.
        white_is_zero: Whether a TIFF file stores 255 minus each sample.
    """

    format: str = "PNG"
    bilevel: bool = False
    palette: bytes = b""
    palette_alpha: bytes = b""
    key: tuple[int, ...] = ()
    dpi: tuple[float, ...] = ()
    profile: bytes = b""
    exif: bytes = b""
    xmp: bytes = b""
    chunks: tuple[tuple[bytes, bytes], ...] = ()
    white_is_zero: bool = False

    def get_palette_order(self) -> np.ndarray:
        """Return the palette indices from dark to light, so that ranks approximate grey levels."""
        return sort_palette(np.frombuffer(self.palette, np.uint8).reshape(-1, 3))

    def get_ranked_palette(self) -> np.ndarray:
        """Return the color of each sample as uint8 (n, 3), with n = 0 for no palette."""
        return np.frombuffer(self.palette, np.uint8).reshape(-1, 3)[self.get_palette_order()]

    def pack(self) -> bytes:
        """Serialise the non-default fields as Latin-1 JSON, or as no bytes if there are none."""
        changed = {
            field.name: getattr(self, field.name)
            for field in dataclasses.fields(self)
            if getattr(self, field.name) != field.default
        }
        text = json.dumps(
            changed, ensure_ascii=False, separators=(",", ":"), default=lambda b: b.decode("latin1")
        )
        return text.encode("latin1") if changed else b""

    @classmethod
    def unpack(cls, packed: bytes) -> "ImageMetadata":
        """Parse `packed`, which may be untrusted. This is the inverse of `pack`.

        Raises:
            DamagedFileError: `packed` is malformed, or is longer than `METADATA_LIMIT` bytes.
        """
        if not packed:
            return cls()
        if len(packed) > METADATA_LIMIT:
            raise DamagedFileError(f"the image's metadata is over {METADATA_LIMIT >> 20} MiB")
        try:
            fields = json.loads(packed.decode("latin1"))
            metadata = cls(**{name: _parse_field(name, value) for name, value in fields.items()})
        except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
            raise DamagedFileError("the image's metadata is damaged") from None
        if len(metadata.palette) % 3 or len(metadata.palette) > 3 * 256:
            raise DamagedFileError("the image's palette is damaged")
        return metadata


def _parse_field(name: str, value: Any) -> Any:
    if name in _BYTE_FIELDS:
        return value.encode("latin1")
    if name == "chunks":
        return tuple(
            (chunk_type.encode("latin1"), data.encode("latin1")) for chunk_type, data in value
        )
    if name in ("key", "dpi"):
        return tuple(map(int if name == "key" else float, value))
    return bool(value) if name in ("bilevel", "white_is_zero") else str(value)
