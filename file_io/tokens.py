"""Lossless conversion between arbitrary bytes and a language model's tokens.

Each token maps to a fixed byte string, so decoding is concatenation. Where the tokenizer's output
does not reproduce the input (it normalises, drops or adds text), single-byte tokens are used.
"""

import json
import re
from collections.abc import Iterator

import numpy as np
from tokenizers import Tokenizer

from bitfold.errors import ModelError, get_first_line

_NOT_UTF8 = re.compile("([\udc80-\udcff]+)")  # How `surrogateescape` marks such bytes.
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")

# Byte-level vocabularies map a printable byte to its Latin-1 character, and the other bytes to
# characters from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_CHARACTER_TO_BYTE = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


def _decode_token(token: str, is_byte_level: bool) -> bytes:
    if is_byte_level and all(character in _CHARACTER_TO_BYTE for character in token):
        return bytes(_CHARACTER_TO_BYTE[character] for character in token)
    if byte := _BYTE_TOKEN.fullmatch(token):
        return bytes.fromhex(byte[1])
    return token.replace("▁", " ").encode()


class Vocabulary:
    """The tokens of a tokenizer, followed by an escape token for each byte that has no token.

    Args:
        definition: The contents of a `tokenizer.json`.
        size: The number of tokens of the model, without the escape tokens.

    Attributes:
        token_bytes: The byte string of each token, escape tokens included.
        escape_count: The number of escape tokens, from 0 to 256.

    Raises:
        ModelError: `definition` is malformed.
    """

    def __init__(self, definition: bytes, size: int) -> None:
        try:
            self._tokenizer = Tokenizer.from_buffer(definition)
        except Exception as error:  # The library has no specific exception class.
            raise ModelError(f"tokenizer.json is malformed: {get_first_line(error)}") from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenizer.post_processor = None  # It would trim the offsets.
        if hasattr(self._tokenizer.model, "dropout"):
            self._tokenizer.model.dropout = None
        config = json.loads(definition)
        is_byte_level = '"ByteLevel"' in json.dumps(
            [config.get("pre_tokenizer"), config.get("decoder")]
        )
        tokens = (self._tokenizer.id_to_token(index) or "" for index in range(size))
        self.token_bytes = [_decode_token(token, is_byte_level) for token in tokens]
        self.token_bytes += sorted({bytes([byte]) for byte in range(256)} - {*self.token_bytes})
        self.escape_count, self._size = len(self.token_bytes) - size, size
        self._byte_to_token = {s[0]: i for i, s in enumerate(self.token_bytes) if len(s) == 1}

    def encode(self, data: bytes) -> np.ndarray:
        """Return int32 tokens (N,) whose byte strings concatenate to exactly `data`."""
        tokens: list[int] = []
        for index, run in enumerate(_NOT_UTF8.split(data.decode(errors="surrogateescape"))):
            raw = run.encode(errors="surrogateescape")
            tokens += self._encode_bytes(raw) if index % 2 else self._encode_text(run, raw)
        return np.array(tokens, np.int32)

    def decode(self, tokens: np.ndarray) -> bytes:
        """Return the concatenated byte strings of `tokens` (N,), the inverse of `encode`."""
        return b"".join(self.token_bytes[token] for token in tokens.tolist())

    def _encode_bytes(self, data: bytes) -> Iterator[int]:
        return (self._byte_to_token[byte] for byte in data)

    def _encode_text(self, text: str, data: bytes) -> Iterator[int]:
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        is_first_byte = np.frombuffer(data, np.uint8) & 0xC0 != 0x80
        character_offsets = [*np.flatnonzero(is_first_byte).tolist(), len(data)]
        offset = 0
        for token, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True):
            yield from self._encode_bytes(data[offset : character_offsets[start]])
            offset = max(offset, character_offsets[start])
            token_bytes = self.token_bytes[token] if token < self._size else b""
            if token_bytes and data.startswith(token_bytes, offset, character_offsets[stop]):
                offset += len(token_bytes)
                yield token
        yield from self._encode_bytes(data[offset:])
