"""What the golden files hold. Only SHAKE-256 and integers make it, so no library can change it."""

import hashlib
import struct

import numpy as np
from PIL import Image, PngImagePlugin


def generate_noise(size, seed):
    return hashlib.shake_256(str(seed).encode()).digest(size)


def draw_integers(shape, upper_bound, seed):
    """Integers from 0 to `below - 1`."""
    words = np.frombuffer(generate_noise(4 * int(np.prod(shape)), seed), "<u4")
    return (words % upper_bound).astype(np.int64).reshape(shape)


def draw_skewed(shape, upper_bound, seed):
    """Mostly small integers."""
    return (upper_bound - 1) // (1 + draw_integers(shape, upper_bound, seed) ** 2 // 8)


def generate_text(size, seed=1):
    """Lines of made-up words and numbers. A few have capitals or accents, or end in CR LF."""
    letters = draw_integers((96, 7), 12, "letters")
    lexicon = [
        bytes(b"etaoinshrdlu"[offset] for offset in row[: 2 + row[0] % 6]) for row in letters
    ]
    lexicon[3], lexicon[5], lexicon[7] = b"Etna", "été".encode(), b"(0x1f)"
    parts = []
    for index, (rank, variant) in enumerate(draw_integers((size // 3 + 1, 2), 96, seed).tolist()):
        word = b"%d" % (index % 1000) if variant == 0 else lexicon[rank * rank * rank // 96**2]
        parts.append(
            word + {1: b".\r\n", 2: b".\n", 3: b"\n", 4: b"\n", 5: b", "}.get(variant, b" ")
        )
    return b"".join(parts)[:size]


def generate_all_bytes():
    return generate_text(900) + bytes(range(256))


def generate_repeated_text(size):
    """Small once it is compressed, and yet with enough contexts to collide in the largest table."""
    period = 20_011
    return (generate_text(period) * (size // period + 1))[:size]


def generate_records():
    """Among them an empty one, one that is stored, one with line feeds and one that is padded."""
    return [
        *generate_text(600).splitlines(),
        b"",
        generate_noise(40, "record"),
        generate_text(400, 2),
        b"e" * 5000,
    ]


def generate_spots(count, side=6, channels=0, seed=1):
    """A stack of images, each a bright spot on black."""
    centers = draw_integers((2, count, 1, 1), side, seed)
    rows, columns = np.indices((side, side))
    gray = (255 - 70 * ((rows - centers[0]) ** 2 + (columns - centers[1]) ** 2)).clip(0)
    return (gray[..., None] // np.arange(1, 1 + channels) if channels else gray).astype(np.uint8)


def generate_image(height, width, channels=3, seed=1):
    """Ridges under a little noise."""
    rows, columns = np.indices((height, width))[..., None]
    slopes = 1 + draw_integers((2, channels), 5, seed)
    ridges = abs((rows * slopes[0] + columns * slopes[1]) % 400 - 200)
    return (20 + ridges + draw_integers(ridges.shape, 4, seed)).astype(np.uint8)


def generate_bands(height, width):
    """A grey picture that is black above and white below."""
    return np.uint8(255) * (np.indices((height, width))[0] >= height // 2)


def write_npy(path, array, alignment):
    """With the header that numpy 2 writes if `alignment` is 64."""
    fields = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
    header = repr(fields)[:-1].encode() + b", }"
    header += b" " * (-(len(header) + 11) % alignment) + b"\n"
    path.write_bytes(b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header + array.tobytes())


def write_idx(path, array):
    header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
    path.write_bytes(header + array.tobytes())


def write_png(path):
    """With metadata, and not deflated: an image is coded only if that beats its file."""
    chunks = PngImagePlugin.PngInfo()
    chunks.add_text("Title", "Ridges")
    exif = b"Exif\0\0MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x01\0\0\0\0\0\0"
    metadata = {"dpi": (254, 127), "icc_profile": generate_noise(64, "profile"), "exif": exif}
    Image.fromarray(generate_image(24, 30)).save(path, compress_level=0, pnginfo=chunks, **metadata)


def write_palette_png(path):
    image = Image.fromarray(generate_image(40, 40, 1)[..., 0] // 32)
    image.putpalette(generate_noise(3 * 8, "palette"))
    image.save(path, compress_level=0, transparency=bytes(range(0, 256, 32)))


def write_image_directory(path):
    """Images in three formats, another file, and an empty directory."""
    (path / "inner" / "empty").mkdir(parents=True)
    (path / "about.txt").write_bytes(generate_text(60))
    for index, spot in enumerate(generate_spots(9)):
        name = f"{'inner/' * (index % 2)}{index}.{('png', 'bmp', 'pgm')[index % 3]}"
        Image.fromarray(spot).save(path / name)
