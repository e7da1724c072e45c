"""The lossy image engine. It is exact, so its bytes and pixels are the same everywhere."""

import struct
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bitfold.coding import exact
from bitfold.coding.coders import DECODERS, ENCODERS
from bitfold.coding.coders.base import Coder
from bitfold.coding.coders.stream_codes import BitCounter
from bitfold.coding.engine import EncodedBlock, Engine, Options, RateEstimate, StoredModel
from bitfold.coding.engines.frozen_modules import load_module
from bitfold.coding.engines.hyperprior import rate_control
from bitfold.coding.engines.hyperprior.alpha import pack_alpha, unpack_alpha
from bitfold.coding.engines.hyperprior.folding import FOLDED_PAYLOAD_VERSION, Folding, is_thin
from bitfold.coding.engines.hyperprior.rate_estimation import estimate_tile_bits
from bitfold.coding.engines.hyperprior.symbols import CodingQuantizer
from bitfold.coding.engines.hyperprior.tiles import Tile, downscale_window, split_into_tiles
from bitfold.errors import DamagedFileError, InputError
from bitfold.file_io.image_metrics import compute_psnr, get_color_channels, has_alpha
from bitfold.file_io.images import PIXEL_LIMIT, get_image_dimensions
from bitfold.models.hyperprior.model import (
    BLOCK,
    STRIDE,
    Decoded,
    HyperpriorModel,
    get_padded_length,
    to_pixels,
)

MAX_BLOCK_PIXELS = 25 << 20  # A decoder holds 18 bytes for each pixel of a block.

_UINT32 = struct.Struct("<I")
_LEVEL = struct.Struct("<H")


class HyperpriorEngine(Engine):
    """A block is a strip of an image, (rows, width, channels), coded at one level in tiles."""

    max_payload_version = FOLDED_PAYLOAD_VERSION
    lossy = True
    coders = ("range", "ans")

    @classmethod
    def freeze(cls, model: Any) -> dict[str, np.ndarray]:
        return exact.freeze(model)

    def __init__(self, file: StoredModel, device: str) -> None:
        self.model: HyperpriorModel = load_module(file, device)
        self.device = device

    def get_layout(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        height, width, channel_count = get_image_dimensions(shape)
        is_too_wide = get_padded_length(1) * get_padded_length(width) > MAX_BLOCK_PIXELS
        if is_too_wide or get_padded_length(height) * get_padded_length(width) > 2 * PIXEL_LIMIT:
            raise InputError(f"an image of {width}×{height} is too long and thin for a lossy model")
        return height, width, channel_count

    def select_payload_version(self, shape: tuple[int, ...] | None, options: Options) -> int:
        is_folded = shape is not None and is_thin(*get_image_dimensions(shape)[:2])
        return FOLDED_PAYLOAD_VERSION if is_folded else 1

    def get_max_block_rows(self, row_shape: tuple[int, ...]) -> int:
        return MAX_BLOCK_PIXELS // get_padded_length(row_shape[0]) // STRIDE * STRIDE

    def encode(self, block: np.ndarray, options: Options) -> EncodedBlock:
        level, parts = self._encode_tiles(get_color_channels(block), options)
        if has_alpha(block.shape):
            parts.append(pack_alpha(block[..., -1]))
        length_prefixed = (_UINT32.pack(len(part)) + part for part in parts[:-1])
        return EncodedBlock(b"".join([_LEVEL.pack(level), *length_prefixed, parts[-1]]))

    def decode(self, payload: bytes, shape: tuple[int, ...], options: Options) -> np.ndarray:
        height, width, channel_count = shape
        folding = Folding.from_shape(shape, options.payload_version)
        tiles = split_into_tiles(*folding.folded_size)
        level, parts = _split_payload(payload, len(tiles) + has_alpha(shape))
        alpha = unpack_alpha(parts.pop(), height, width) if has_alpha(shape) else None

        def decode_tiles() -> Iterator[Decoded]:
            for tile, part in zip(tiles, parts, strict=True):
                coder = DECODERS[options.coder](part[_UINT32.size :])
                result, quantizer = self._code_tile(tile, level, coder, None, options)
                if _UINT32.pack(quantizer.checksum) != part[: _UINT32.size]:
                    raise DamagedFileError("the latents are not those that were coded")
                yield result

        size = *folding.folded_size, channel_count - (alpha is not None)
        color_planes = folding.unfold(self._synthesize_image(decode_tiles(), size, level, options))
        return color_planes if alpha is None else np.dstack([color_planes, alpha])

    def estimate_rate(self, model: Any, block: np.ndarray, options: Options) -> RateEstimate:
        color_planes, bit_counter = get_color_channels(block), BitCounter()
        folding = Folding.from_shape(block.shape, options.payload_version)
        folded, (height, width), channel_count = (
            folding.fold(color_planes),
            folding.folded_size,
            block.shape[2],
        )
        if options.quality is None:
            level = self._encode_tiles(color_planes, options)[0]
        else:
            level = rate_control.convert_quality_to_level(options.quality)
        block_bits = np.zeros(
            (get_padded_length(height) // BLOCK, get_padded_length(width) // BLOCK)
        )
        hyper_bits = 0.0
        for tile in split_into_tiles(height, width):
            stages = self._code_tile(tile, level, bit_counter, folded, options)[1].stages
            hyper_latent_bits, latent_bits = estimate_tile_bits(
                model, tile.size, rate_control.get_step_size(level), stages
            )
            block_bits[downscale_window(tile.window, BLOCK)] = hyper_latent_bits + latent_bits
            hyper_bits += float(hyper_latent_bits.sum())
        alpha_bits = 8 * len(pack_alpha(block[..., -1])) if has_alpha(block.shape) else 0
        sample_bits = (block_bits / (BLOCK**2 * channel_count)).astype(np.float32)
        sample_bits = sample_bits.repeat(BLOCK, 0).repeat(BLOCK, 1)[:height, :width, None]
        return RateEstimate(
            float(block_bits.sum()) + alpha_bits,
            bit_counter.bits + alpha_bits,
            {"hyper-latents": hyper_bits, "alpha": alpha_bits},
            np.broadcast_to(folding.unfold(sample_bits), block.shape),
        )

    def _encode_tiles(self, color_planes: np.ndarray, options: Options) -> tuple[int, list[bytes]]:
        """Return the level that `options` select, and each tile's bytes at that level."""
        folding = Folding.from_shape(color_planes.shape, options.payload_version)
        folded = folding.fold(color_planes)

        def encode_at_level(level: int, parts: list[bytes]) -> Iterator[Decoded]:
            for tile in split_into_tiles(*folding.folded_size):
                encoder = ENCODERS[options.coder]()
                result, quantizer = self._code_tile(tile, level, encoder, folded, options)
                parts.append(_UINT32.pack(quantizer.checksum) + encoder.finish())
                yield result

        def try_level(level: int) -> tuple[tuple[int, list[bytes]], float]:
            parts: list[bytes] = []
            restored = self._synthesize_image(
                encode_at_level(level, parts), folded.shape, level, options
            )
            return (level, parts), compute_psnr(color_planes, folding.unfold(restored))

        if options.quality is None:
            assert options.psnr is not None
            return rate_control.search_level(
                try_level, options.psnr, rate_control.estimate_psnr_curve(folded)
            )
        level, parts = rate_control.convert_quality_to_level(options.quality), list[bytes]()
        for _ in encode_at_level(level, parts):
            pass
        return level, parts

    def _code_tile(
        self,
        tile: Tile,
        level: int,
        coder: Coder,
        color_planes: np.ndarray | None,
        options: Options,
    ) -> tuple[Decoded, CodingQuantizer]:
        """Encode one tile of `color_planes`, or decode one if that is None."""
        quantizer, latents = CodingQuantizer(coder), None
        with exact.exact_mode(options.threads):
            steps = self._build_step_tensor(level)
            if color_planes is not None:
                pixels = torch.from_numpy(_pad_tile(color_planes, tile)).to(self.device)
                pixels = pixels[None].expand(-1, -1, -1, 3)
                latents = self.model.analyze(
                    pixels, steps, downscale_window(tile.relative_window, BLOCK)
                )
            return self.model.code_latents(tile.size, steps, latents, quantizer), quantizer

    def _synthesize_image(
        self, decoded: Iterator[Decoded], shape: Sequence[int], level: int, options: Options
    ) -> np.ndarray:
        """Return the color planes of `shape` from the `decoded` latents of each tile."""
        height, width, channel_count = shape
        tiles = split_into_tiles(height, width)
        assembled = next(decoded) if len(tiles) == 1 else _assemble_tiles(tiles, decoded)
        color_planes = np.empty((height, width, channel_count), np.uint8)
        for tile in tiles:
            rows, columns = downscale_window(tile.context_window, BLOCK)
            with exact.exact_mode(options.threads):
                tile_context = Decoded(*(grid[:, rows, columns] for grid in assembled))
                levels = self.model.synthesize(tile_context, self._build_step_tensor(level))[0][
                    tile.relative_window
                ]
                pixels = to_pixels(levels if channel_count == 3 else levels.mean(2, keepdim=True))
            target = color_planes[tile.window]
            target[:] = pixels.numpy(force=True)[: target.shape[0], : target.shape[1]]
        return color_planes

    def _build_step_tensor(self, level: int) -> Tensor:
        return torch.full(
            (1,), rate_control.get_step_size(level), dtype=torch.float32, device=self.device
        )


def _pad_tile(color_planes: np.ndarray, tile: Tile) -> np.ndarray:
    """Copy a tile's context window, repeating the image's last row and column to fill it."""
    pixels = color_planes[tile.context_window]
    padding = [
        span.stop - span.start - size
        for span, size in zip(tile.context_window, pixels.shape[:2], strict=True)
    ]
    return np.pad(pixels, [(0, padding[0]), (0, padding[1]), (0, 0)], mode="edge")


@torch.inference_mode()
def _assemble_tiles(tiles: Sequence[Tile], decoded: Iterator[Decoded]) -> Decoded:
    """Join the tiles' grids. Nothing is allocated until the first has passed its checksum."""
    bottom, right = (span.stop for span in downscale_window(tiles[-1].window, BLOCK))
    assembled = None
    for tile, part in zip(tiles, decoded, strict=True):
        assembled = assembled or Decoded(
            *(x.new_empty(1, bottom, right, *x.shape[3:]) for x in part)
        )
        for grid, tile_grid in zip(assembled, part, strict=True):
            grid[0][downscale_window(tile.window, BLOCK)] = tile_grid[0]
    assert assembled is not None
    return assembled


def _split_payload(payload: bytes, part_count: int) -> tuple[int, list[bytes]]:
    """Return the level and `part_count` parts, of which all but the last have a length prefix."""
    try:
        (level,), offset, parts = _LEVEL.unpack_from(payload), _LEVEL.size, []
        for _ in range(part_count - 1):
            start = offset + _UINT32.size
            offset = start + _UINT32.unpack_from(payload, offset)[0]
            parts.append(payload[start:offset])
    except struct.error as error:
        raise DamagedFileError("the payload is truncated") from error
    if level > rate_control.MAX_LEVEL:
        raise DamagedFileError(f"its level is {level}; expected at most {rate_control.MAX_LEVEL}")
    return level, [*parts, payload[offset:]]
