"""The compressed file: a header, blocks and an end mark.

`docs/internals/formats/README.md` specifies it.
"""

from bitfold.coding.container.fields import read_up_to
from bitfold.coding.container.frames import (
    END_MARK_BYTES,
    END_MARKER,
    MAX_BLOCK_BYTES,
    SYNC_MARKER,
    Block,
    Frame,
    Member,
    Reader,
    Writer,
)
from bitfold.coding.container.header import (
    CODERS,
    DTYPES,
    IDENTITY_BYTES,
    MAGIC,
    MAX_ERROR,
    ArrayLayout,
    Header,
    pack_header,
)

__all__ = [
    "CODERS",
    "DTYPES",
    "END_MARKER",
    "END_MARK_BYTES",
    "IDENTITY_BYTES",
    "MAGIC",
    "MAX_BLOCK_BYTES",
    "MAX_ERROR",
    "SYNC_MARKER",
    "ArrayLayout",
    "Block",
    "Frame",
    "Header",
    "Member",
    "Reader",
    "Writer",
    "pack_header",
    "read_up_to",
]
