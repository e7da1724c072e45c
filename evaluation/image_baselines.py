"""Baseline image codecs. Codecs that are not installed are omitted.

Every baseline encodes a uint8 array of shape (H, W) or (H, W, C), and decodes to the same shape.
"""

import io
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from PIL import Image, features

from bitfold.errors import BitfoldError, get_first_line
from bitfold.evaluation.baselines import (
    BaselineCodec,
    BaselineSelection,
    convert_file,
    select_baselines,
)
from bitfold.file_io.image_metrics import has_alpha
from bitfold.file_io.images import get_image_dimensions

_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_MAX_WEBP_SIDE = 16383


@dataclass(frozen=True)
class QualitySweep:
    """The lossy codec `name` at several `settings`, ordered from lowest to highest rate."""

    name: str
    settings: Sequence[BaselineCodec]


def list_lossless_baselines(
    images: Sequence[np.ndarray], max_error: int = 0
) -> list[BaselineCodec]:
    """Return those of PNG, WebP, JPEG XL and JPEG-LS that support all of `images`.

    `max_error` is the maximum absolute error per sub-pixel for JPEG-LS. The others are lossless.
    """
    baselines = [_create_pillow_baseline("PNG", "PNG", 0, optimize=True)]
    if _has_webp(images):
        baselines.append(
            _create_pillow_baseline(
                "WebP lossless", "WEBP", 0, lossless=True, exact=True, quality=90
            )
        )
    if _has_jpeg_xl():
        baselines.append(_create_jpeg_xl_baseline("JPEG XL effort 7", 0))
    has_gray_alpha = any(get_image_dimensions(image.shape)[2] == 2 for image in images)
    return baselines if has_gray_alpha else baselines + _find_jpeg_ls_baseline(max_error)


def list_lossy_sweeps(
    images: Sequence[np.ndarray], selection: BaselineSelection = True
) -> list[QualitySweep]:
    """Return sweeps for those of JPEG, WebP, AVIF and JPEG XL that support all of `images`.

    Each sweep covers about 0.2 to 2 bits per pixel on photographs. `selection` filters by name.

    Raises:
        ConfigError: If `selection` names an unavailable codec.
    """

    def create_sweep(name: str, qualities: Sequence[int], **settings: Any) -> QualitySweep:
        baselines = [
            _create_pillow_baseline(f"{name} {q}", name.upper(), None, quality=q, **settings)
            for q in qualities
        ]
        return QualitySweep(name, baselines)

    sweeps = []
    if not any(has_alpha(image.shape) for image in images):
        sweeps.append(create_sweep("JPEG", (5, 10, 20, 35, 55, 75, 88, 94), optimize=True))
    if _has_webp(images):
        sweeps.append(create_sweep("WebP", (0, 5, 15, 35, 60, 80, 90), method=6, exact=True))
    if features.check("avif"):
        psnr_settings = {"subsampling": "4:4:4", "advanced": {"tune": "psnr"}}
        sweeps.append(create_sweep("AVIF", (8, 20, 32, 45, 58, 72), speed=6, **psnr_settings))
    if _has_jpeg_xl():
        distances = (14, 8, 4.5, 2.8, 1.7, 1)
        sweeps.append(
            QualitySweep(
                "JPEG XL", [_create_jpeg_xl_baseline(f"JPEG XL {d}", d) for d in distances]
            )
        )
    return select_baselines(sweeps, selection)


def _has_webp(images: Sequence[np.ndarray]) -> bool:
    is_size_supported = all(max(image.shape[:2]) <= _MAX_WEBP_SIDE for image in images)
    return is_size_supported and bool(features.check("webp"))


def _has_jpeg_xl() -> bool:
    return bool(shutil.which("cjxl") and shutil.which("djxl"))


class _EncodedImage(bytes):
    """Encoded bytes with the original array shape.

    Decoding needs the shape because WebP has no grayscale mode and drops an opaque alpha channel.
    """

    shape: tuple[int, ...]

    @classmethod
    def from_bytes(cls, data: bytes, shape: tuple[int, ...]) -> "_EncodedImage":
        encoded = cls(data)
        encoded.shape = shape
        return encoded


def _encode_image(image: np.ndarray, image_format: str, **settings: Any) -> bytes:
    buffer = io.BytesIO()
    pil_image = Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image)
    try:
        pil_image.save(buffer, image_format, **settings)
    except (OSError, ValueError, RuntimeError) as error:
        raise BitfoldError(
            f"{image_format} failed ({get_first_line(error)}): remove it from peers"
        ) from error
    return _EncodedImage.from_bytes(buffer.getvalue(), image.shape)


def _decode_image(encoded: _EncodedImage) -> np.ndarray:
    with Image.open(io.BytesIO(encoded)) as pil_image:
        mode = _MODES[get_image_dimensions(encoded.shape)[2]]
        return np.asarray(pil_image.convert(mode)).reshape(encoded.shape)


def _create_pillow_baseline(
    name: str, image_format: str, max_error: int | None, **settings: Any
) -> BaselineCodec:
    return BaselineCodec(
        name,
        partial(_encode_image, image_format=image_format, **settings),
        _decode_image,
        max_error,
    )


def _create_jpeg_xl_baseline(name: str, distance: float) -> BaselineCodec:
    """Wrap `cjxl` and `djxl`. Temporary files are PNM for speed, or PNG if there is alpha."""

    def get_exchange_name(shape: tuple[int, ...]) -> str:
        return {(): "a.pgm", (1,): "a.pgm", (3,): "a.ppm"}.get(shape[2:], "a.png")

    def encode(image: np.ndarray) -> bytes:
        source = get_exchange_name(image.shape)
        data = _encode_image(image, "PNG" if source.endswith("png") else "PPM")
        flags = "-e", "7", "-d", str(distance), "--keep_invisible=1"
        encoded = convert_file(data, source, "a.jxl", "cjxl", source, "a.jxl", *flags)
        return _EncodedImage.from_bytes(encoded, image.shape)

    def decode(encoded: _EncodedImage) -> np.ndarray:
        target = get_exchange_name(encoded.shape)
        return _decode_image(
            _EncodedImage.from_bytes(
                convert_file(encoded, "a.jxl", target, "djxl", "a.jxl", target), encoded.shape
            )
        )

    return BaselineCodec(name, encode, decode, None if distance else 0)


def _find_jpeg_ls_baseline(max_error: int) -> list[BaselineCodec]:
    try:
        from imagecodecs import jpegls_decode, jpegls_encode
    except ImportError:
        return []

    def encode(image: np.ndarray) -> bytes:
        buffer_size = 2 * image.size + 1024  # Noise exceeds the library's default buffer.
        near = min(max_error, 127)  # The maximum NEAR parameter of 8-bit JPEG-LS.
        return _EncodedImage.from_bytes(
            bytes(jpegls_encode(image, level=near, out=buffer_size)), image.shape
        )

    def decode(encoded: _EncodedImage) -> np.ndarray:
        return np.asarray(jpegls_decode(encoded)).reshape(encoded.shape)

    name = f"JPEG-LS within {max_error}" if max_error else "JPEG-LS"
    return [BaselineCodec(name, encode, decode, max_error)]
