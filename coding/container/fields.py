"""The integer and string fields of a compressed file, and a cursor that reads them."""

import zlib
from typing import BinaryIO, Self

from bitfold.errors import DamagedFileError, InputError

WORD_BYTES = 4
_VARINT_BITS = 63
_READ_BYTES = 1 << 24


def pack_word(value: int) -> bytes:
    """Return `value` as 32 bits, little-endian."""
    return value.to_bytes(WORD_BYTES, "little")


def pack_varint(value: int) -> bytes:
    """Return `value` in LEB128: 7 bits per byte, lowest first, the top bit set if more follow."""
    data = bytearray()
    while value >= 128:
        data.append(value & 127 | 128)
        value >>= 7
    return bytes([*data, value])


def pack_sized(data: bytes) -> bytes:
    """Return `data`, prefixed with its length as a varint."""
    return pack_varint(len(data)) + data


class Cursor:
    """Reads fields in order. It never allocates more than the stream holds.

    The `read_` methods raise `DamagedFileError` if the stream ends within the field.

    Args:
        stream: The input.
        position: The byte offset in the file at which `stream` stands.
    """

    def __init__(self, stream: BinaryIO, position: int = 0) -> None:
        self.position = position
        self.part_position = position  # Where the header, frame or end mark being read starts.
        self.crc = 0  # The CRC-32 of the bytes read since it was last assigned.
        self._stream = stream
        self._lookahead = b""

    @classmethod
    def from_position(cls, stream: BinaryIO, position: int) -> Self:
        """Seek `stream` to the byte offset `position`, and return a cursor there."""
        stream.seek(position)
        return cls(stream, position)

    def peek(self, byte_count: int) -> bytes:
        """Return up to `byte_count` bytes without consuming them."""
        self._lookahead += read_up_to(self._stream, byte_count - len(self._lookahead))
        return self._lookahead[:byte_count]

    def read_exactly(self, byte_count: int) -> bytes:
        """Consume and return exactly `byte_count` bytes."""
        data = self.peek(byte_count)
        self._lookahead = self._lookahead[byte_count:]
        self.position += len(data)
        if len(data) < byte_count:
            raise DamagedFileError(
                f"the file is truncated, or a length in it is damaged: it ends at byte "
                f"{self.position}, within the part that starts at byte {self.part_position}"
            )
        self.crc = zlib.crc32(data, self.crc)
        return data

    def skip(self, byte_count: int) -> None:
        """Seek past `byte_count` bytes."""
        self.position += byte_count
        self._lookahead = b""
        self._stream.seek(self.position)

    def read_word(self) -> int:
        """Read the field that `pack_word` writes."""
        return int.from_bytes(self.read_exactly(WORD_BYTES), "little")

    def read_varint(self) -> int:
        """Read the field that `pack_varint` writes. Only the shortest encoding is valid."""
        value = 0
        for shift in range(0, _VARINT_BITS, 7):
            byte = self.read_exactly(1)[0]
            value |= (byte & 127) << shift
            if shift and not byte:
                break
            if byte < 128:
                return value
        raise DamagedFileError(f"a length that ends at byte {self.position} is damaged")

    def read_sized(self) -> bytes:
        """Read the field that `pack_sized` writes."""
        return self.read_exactly(self.read_varint())


def read_up_to(stream: BinaryIO, byte_count: int) -> bytes:
    """Read `byte_count` bytes from `stream`, or fewer only at its end, even from a pipe.

    Raises:
        InputError: The stream fails, is non-blocking and empty, or is open in text mode.
    """
    chunks = []
    try:
        while byte_count > 0 and (chunk := stream.read(min(byte_count, _READ_BYTES))) != b"":
            if chunk is None:  # This is not the end of the stream.
                raise InputError("cannot read the input: it is non-blocking, and has no data yet")
            if isinstance(chunk, str):
                raise InputError("expected a binary file, and found one that is open as text")
            chunks.append(chunk)
            byte_count -= len(chunk)
    except OSError as error:
        raise InputError(f"cannot read the input: {error.strerror or error}") from error
    return b"".join(chunks)
