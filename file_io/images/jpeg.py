"""Detection of JPEG scans that end early, which libjpeg fills in and Pillow does not report."""

import io
import re

import numpy as np
from PIL import Image

from bitfold.file_io.images.container import copy_samples

_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")  # Those with a length, and EOI.
_RESTART = re.compile(rb"\xff[\xd0-\xd7]")
_START_OF_SCAN, _END_OF_IMAGE, _FIRST_RESTART = 0xDA, 0xD9, 0xD0
_ARITHMETIC_FRAMES = (0xC9, 0xCA, 0xCB)  # Their scans may omit trailing zeros.
_FILLER = bytes(index * 157 % 255 for index in range(1, 65))  # Without 0xFF.


def validate_scans(data: bytes, samples: np.ndarray) -> None:
    """Check that the scans of the JPEG file `data`, which decodes to `samples`, are complete.

    A decoder skips bytes after a complete scan, but reads them as the rest of an incomplete one. So
    filler after each scan changes the image only if a scan is incomplete.

    Raises:
        ValueError: A scan ends before its last block.
    """
    chunks: list[bytes] = []
    copied_until, position = 0, 2
    while (match := _MARKER.search(data, position)) and match[0][1] != _END_OF_IMAGE:
        if match[0][1] in _ARITHMETIC_FRAMES:
            return
        position = match.end() + int.from_bytes(data[match.end() : match.end() + 2])
        if match[0][1] == _START_OF_SCAN and (next_marker := _MARKER.search(data, position)):
            restart_count = len(_RESTART.findall(data, position, next_marker.start()))
            next_restart = bytes([0xFF, _FIRST_RESTART + restart_count % 8])
            position = next_marker.start()
            chunks += data[copied_until:position].rstrip(b"\xff"), _FILLER, next_restart, _FILLER
            copied_until = position
    extended = io.BytesIO(b"".join([*chunks, data[copied_until:]]))
    with Image.open(extended, formats=["JPEG"]) as image:
        if not np.array_equal(copy_samples(image), samples):
            raise ValueError("a JPEG scan ends before its last block")
