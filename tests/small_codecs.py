"""Models that cost next to nothing, with blocks so short that a page of text fills several."""

import functools
import io
import random

import numpy as np
import torch
from support import generate_prose

from bitfold.coding import container
from bitfold.coding.codec import Codec
from bitfold.coding.store.model_file import ModelFile
from bitfold.models.base import Batch
from bitfold.models.markov.model import MarkovModel

BLOCK_ROWS = 200


def generate_noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def generate_readings(shape, dtype="u1", seed=0):
    """Symbols under 4, most of them 0."""
    return np.random.default_rng(seed).choice(4, shape, p=[0.85, 0.05, 0.05, 0.05]).astype(dtype)


def _fit_markov_model(symbols, **arguments):
    model = MarkovModel(order=1, **arguments)
    model.prepare([Batch(torch.tensor(symbols, dtype=torch.int64)[None])])
    return ModelFile.from_model(model)


@functools.cache
def get_byte_model(seed=0):
    return _fit_markov_model(np.frombuffer(generate_prose(4000, seed), np.uint8))


@functools.cache
def get_array_model():
    return _fit_markov_model(generate_readings(4000), alphabet_size=4, domain="sequence")


def create_small_codec(file):
    codec = Codec(file, threads=1)
    codec.engine.get_max_block_rows = lambda row_shape: BLOCK_ROWS
    return codec


def list_frames(blob):
    members = container.Reader(io.BytesIO(blob)).read_members()
    return [frame for member in members for frame in member.frames]


def flip_bits(data, position, bits=1):
    changed = bytearray(data)
    changed[position] ^= bits
    return bytes(changed)


def damage_block(blob, block_index):
    return flip_bits(blob, list_frames(blob)[block_index].position + 18)


def build_member(header, *blocks):
    """A file whose frame checks all hold, from (block, CRC-32 of its content) pairs."""
    sink = io.BytesIO()
    writer = container.Writer(sink, header)
    for block, digest in blocks:
        writer.write_block(block, digest)
    writer.close()
    return sink.getvalue()


class Pipe(io.RawIOBase):
    """Hands out a few bytes at a time, and cannot seek."""

    def __init__(self, data):
        self._source = io.BytesIO(data)

    def readable(self):
        return True

    def readinto(self, buffer):
        return self._source.readinto(memoryview(buffer)[:7])
