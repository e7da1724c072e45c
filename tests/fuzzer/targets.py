"""Fuzz targets. Each passes one mutated input to one parser, in a temporary directory.

A `BitfoldError` is a rejection, and a wrong result fails an assertion. Some targets recompute the
checksums and identities after the mutation, so that the input passes the parser and reaches an
engine.
"""

import ast
import contextlib
import gzip
import io
import json
import struct
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from fuzzer import seeds
from fuzzer.mutations import mutate_array, mutate_bytes, mutate_count, mutate_shape, mutate_value
from golden import cases
from PIL import PngImagePlugin
from torch.utils._pytree import tree_map_only

import bitfold
from bitfold import cli
from bitfold.coding.container import CODERS, DTYPES, MAGIC, Block, Reader, pack_header
from bitfold.coding.model_resolver import ModelResolver
from bitfold.coding.registry import FAMILIES
from bitfold.coding.salvage import Salvage
from bitfold.coding.store.model_file import parse_model
from bitfold.coding.store.model_names import read_model
from bitfold.errors import BitfoldError
from bitfold.file_io import arrays, images
from bitfold.file_io.content import SOURCE_FORMATS
from bitfold.file_io.directories import stacks
from bitfold.file_io.images.metadata import ImageMetadata
from bitfold.file_io.images.sample_mapping import expand_indices

_ALLOWED_IMPORTS = [cases.OWN_MODULE]
# Models that run torch are many times slower than the others, so they get fewer inputs.
_WEIGHTS = dict.fromkeys(["vae", "binary", "hierarchical_vae", "hyperprior", "latent"], 0.4)
_WEIGHTS |= {"autoregressive": 0.1} | dict.fromkeys(cases.PRETRAINED, 0.02)


def fuzz_compressed_file(rng, models):
    seed = _select_seed(rng, models)
    restored = seed.codec.decompress(mutate_bytes(seed.blob, rng), given=seed.side_information)
    np.testing.assert_array_equal(restored, seed.restored, strict=True)


def fuzz_block(rng, models):
    seed = _select_seed(rng, models)
    header, block = seed.header, seed.block
    if rng.random() < 0.85:
        block = replace(block, payload=_mutate_payload(block.payload, rng))
    match rng.randrange(8):
        case 0:
            header = replace(header, coder=rng.choice(seed.codec.engine.coders))
        case 1 | 2 if header.array:
            shape = mutate_shape(header.array.shape, rng)
            header = replace(header, array=replace(header.array, shape=shape))
            block = replace(block, row_count=seed.codec.engine.get_layout(shape)[0] % 2**62)
        case 1:
            block = replace(block, row_count=mutate_count(block.row_count, rng) % 2**62)
        case 3 if "max_error" in FAMILIES[seed.codec.file.family].options:
            header = replace(header, max_error=rng.choice([0, 1, 7, 255]))
    _decode_mutated(seed, header, block)


def fuzz_header(rng, models):
    seed = _select_seed(rng, models)
    packed = pack_header(seed.header)
    start = len(MAGIC) + 1 + len(seed.header.identity)
    header, _ = Reader(io.BytesIO(packed[:start] + mutate_bytes(packed[start:], rng))).read_header()
    _decode_mutated(seed, header, seed.block)


def fuzz_seek(rng, models):
    members, chunks = seeds.build_stream()
    expected = b"".join(chunks[:4])
    with bitfold.open(
        io.BytesIO(_mutate_frames(members[0], rng)), model=seeds.load_codec("markov")
    ) as file:
        for _ in range(2):
            offset = file.seek(rng.randrange(len(expected) + 9))
            assert file.read(20) == expected[offset : offset + 20]
        assert file.seek(0, io.SEEK_END) == len(expected)


def fuzz_salvage(rng, models):
    members, chunks = seeds.build_stream()
    if rng.random() < 0.3:
        corrupted = _mutate_frames(members[0], rng) + members[1]
    else:
        corrupted = mutate_bytes(b"".join(members), rng)
    with _write_input(corrupted).open("rb") as file:
        salvage = Salvage(file, ModelResolver(seeds.load_codec("markov")))
        recovered = [block.tobytes() for _, blocks in salvage.decode_members() for block in blocks]
    assert set(recovered) <= set(chunks), "a recovered block is not in the original"
    expected = (chunks, chunks[:4], chunks[4:])  # The loss of an entire member is undetectable.
    assert salvage.gaps or recovered in expected, "a lost block was not reported"


def fuzz_command(rng, models):
    """Run `decompress`, `test`, `info` or `--salvage` on a stored block with a mutated layout."""
    seed = rng.choice(seeds.load_seeds(rng.choice(["adaptive", "vae", "photo"])))
    header = seed.header
    layout = header.array
    changes = {
        "source_format": rng.choice(SOURCE_FORMATS),
        "dtype": np.dtype(rng.choice(DTYPES)),
        "shape": mutate_shape(layout.shape, rng),
        "metadata": mutate_bytes(layout.metadata, rng),
    }
    layout = replace(layout, **dict(rng.sample(list(changes.items()), rng.randint(0, 2))))
    header = replace(header, array=layout, coder=rng.choice([header.coder] * 40 + [*CODERS]))
    stored = Block(
        seed.block.row_count, True, seed.restored.astype(seed.codec.symbol_dtype).tobytes()
    )
    blob = seeds.build_file(header, (stored, seed.checksum))
    path = _write_input(mutate_bytes(blob, rng) if rng.random() < 0.25 else blob, "input.bf")
    model = ["-m", str(cases.get_model_path(seed.model)), "--threads", "1"]
    arguments = rng.choice(
        [["decompress", *model]] * 3
        + [["decompress", "--salvage", *model]] * 2
        + [["test", *model], ["info"]]
    )
    with (
        contextlib.redirect_stderr(io.StringIO()) as stderr,
        contextlib.redirect_stdout(io.StringIO()),
    ):
        status = cli.main([*arguments, str(path)])
    lines, created_paths = stderr.getvalue().splitlines(), set(Path().iterdir()) - {path}
    assert all(line.startswith("bitfold: ") and "out of memory" not in line for line in lines)
    assert len(created_paths) <= 1 and not any(
        created_path.name.startswith(".") for created_path in created_paths
    )
    if status:
        assert lines and ("--salvage" in arguments or (len(lines) == 1 and not created_paths))
        raise BitfoldError(lines[0])


def fuzz_record(rng, models):
    codec, (plain, code) = seeds.load_codec("records"), rng.choice(seeds.build_records())
    if rng.random() < 0.5:
        assert codec.decompress_records([code, mutate_bytes(code, rng)]) == [plain] * 2
    else:  # Without a checksum, any bytes may decode to a record.
        mutated = mutate_bytes(code[:-4], rng)
        first, second = codec.decompress_records([code[:-4], mutated], check=False)
        assert first == plain and len(second) <= 1024 * len(mutated)


def fuzz_model_file(rng, models):
    model = _select_model(rng, models, trained=True)
    data = seeds.read_model_bytes(model, "model.safetensors")
    end = 8 + int.from_bytes(data[:8], "little")
    if rng.random() < 0.5:
        data = mutate_bytes(data, rng)
    else:
        table = json.loads(data[8:end])
        if rng.random() < 0.5:
            metadata = json.loads(table["__metadata__"]["bitfold"])
            table["__metadata__"]["bitfold"] = json.dumps(mutate_value(metadata, rng))
        else:
            table = mutate_value(table, rng)
        text = json.dumps(table).encode()
        data = struct.pack("<Q", len(text)) + text + data[end:]
    assert (
        read_model(_write_input(data), _ALLOWED_IMPORTS).identity
        == seeds.load_codec(model).file.identity
    )


def fuzz_model_content(rng, models):
    seed = _select_seed(rng, models, trained=True)
    model_file = seed.codec.file
    if rng.random() < 0.5:
        name = rng.choice(sorted(model_file.frozen))
        model_file = replace(
            model_file,
            frozen=model_file.frozen | {name: mutate_array(model_file.frozen[name], rng)},
        )
    elif model_file.model_class is None:  # A user's constructor is trusted with its arguments.
        name = rng.choice(sorted(model_file.arguments))
        model_file = replace(
            model_file,
            arguments=model_file.arguments | {name: mutate_value(model_file.arguments[name], rng)},
        )
    _assert_round_trip(parse_model(model_file.to_bytes(), _ALLOWED_IMPORTS), seed, rng)


def fuzz_checkpoint(rng, models):
    seed = _select_seed(rng, models, trained=True)
    data = seeds.read_model_bytes(seed.model, "best.ckpt")
    if rng.random() < 0.3:
        path = _write_input(
            mutate_bytes(data[::-1], rng)[::-1] if rng.random() < 0.5 else mutate_bytes(data, rng)
        )
    else:
        loaded = torch.load(io.BytesIO(data), weights_only=True)
        selected = {key: loaded[key] for key in ("bitfold", "state_dict")}
        mutated = mutate_value(tree_map_only(torch.Tensor, torch.Tensor.numpy, selected), rng)
        # An expanded tensor stores only one value in the file, whatever its size.
        is_oversized = rng.random() < 0.05
        convert = (
            (lambda _: torch.zeros(1, dtype=torch.uint8).expand(1 << 33))
            if is_oversized
            else torch.tensor
        )
        torch.save(tree_map_only(np.ndarray, convert, mutated), path := Path("input"))
    model_file = read_model(path, _ALLOWED_IMPORTS)
    if model_file.identity != seed.codec.file.identity:
        _assert_round_trip(model_file, seed, rng)
    elif model_file.float_weights:
        model_file.float_model()


def fuzz_array_file(rng, models):
    data = rng.choice(seeds.build_array_files())
    if data.startswith(b"\x93NUMPY\1") and rng.random() < 0.7:
        end = 10 + data[8]
        fields = ast.literal_eval(data[10:end].decode())
        text = repr(mutate_value(fields, rng)).replace("[", "(").replace("]", ",)").encode()
        data = data[:8] + struct.pack("<H", len(text)) + text + data[end:]
    else:
        data = mutate_bytes(data, rng)
    packed = gzip.compress(data, 1) if rng.random() < 0.2 else data
    arrays.write_array(sink := io.BytesIO(), arrays.parse_array(packed, allow_trailer=True))
    assert sink.getvalue() == (gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data)


def fuzz_directory_index(rng, models):
    metadata = seeds.build_directory_content().metadata
    if rng.random() < 0.5:
        name = rng.choice(
            [b"../x", b"/x", b".", b"inner", b"a//b", b"x" * 300, b"\xff", b"a\n.png"]
        )
        metadata = metadata.replace(rng.choice([b"about.txt", b"inner/empty", b"0.png"]), name)
    else:
        metadata = mutate_bytes(metadata, rng)
    Path("outer").mkdir()
    try:
        stacks.write_directory(
            "outer/directory", replace(seeds.build_directory_content(), metadata=metadata)
        )
    finally:
        assert {*Path().glob("*"), *Path().glob("*/*")} <= {Path("outer"), Path("outer/directory")}


def fuzz_image_metadata(rng, models):
    content = images.read_image(io.BytesIO(rng.choice(seeds.build_image_files())))
    if rng.random() < 0.2:
        metadata = mutate_bytes(content.metadata, rng)
    else:
        fields = mutate_value(json.loads(content.metadata.decode("latin1") or "{}"), rng)
        metadata = json.dumps(fields).encode()
    mutated = replace(content, metadata=metadata)
    extension = rng.choice([images.get_default_extension(mutated), ".png", ".tif", ".bmp"])
    images.write_image(io.BytesIO(), mutated, extension)


def fuzz_image_file(rng, models):
    data = rng.choice(seeds.build_image_files())
    data = _mutate_chunks(data, rng) if data.startswith(b"\x89PNG") else mutate_bytes(data, rng)
    content = images.read_image(io.BytesIO(data))
    with _assert_no_error("an accepted image cannot be written"):
        images.write_image(sink := io.BytesIO(), content, images.get_default_extension(content))
        reread = images.read_image(io.BytesIO(sink.getvalue()))
    np.testing.assert_array_equal(_expand_palette(reread), _expand_palette(content))


def fuzz_image_split(rng, models):
    """An accepted file is restored byte for byte, or sample for sample if it is compressed."""
    data = rng.choice(seeds.list_image_files())
    data = _mutate_chunks(data, rng) if data.startswith(b"\x89PNG") else mutate_bytes(data, rng)
    expand_palette = rng.random() < 0.3
    content = images.split_image_file(data, expand_palette=expand_palette)
    with _assert_no_error("an accepted file cannot be restored"):
        restored = images.join_image_file(content)
        if restored != data:
            assert content.metadata[0] >= 2, "an uncompressed file changed"
            reread = images.split_image_file(restored, expand_palette=expand_palette)
            np.testing.assert_array_equal(reread.symbols, content.symbols)


def fuzz_image_join(rng, models):
    content = images.split_image_file(rng.choice(seeds.list_image_files()))
    if rng.random() < 0.1:
        shape = tuple(min(size, 40) for size in mutate_shape(content.symbols.shape, rng))
        content = replace(content, symbols=np.resize(content.symbols, shape))
    else:
        content = replace(content, metadata=mutate_bytes(content.metadata, rng))
    images.translate_metadata(content.metadata)
    images.join_image_file(content)


def _expand_palette(content):
    palette = ImageMetadata.unpack(content.metadata).get_ranked_palette()
    return expand_indices(palette, content.symbols) if len(palette) else content.symbols


# The relative frequency of each target.
TARGETS = {
    fuzz_compressed_file: 18,
    fuzz_block: 8,
    fuzz_header: 6,
    fuzz_seek: 7,
    fuzz_salvage: 6,
    fuzz_command: 3,
    fuzz_record: 8,
    fuzz_model_file: 10,
    fuzz_model_content: 3,
    fuzz_checkpoint: 1,
    fuzz_array_file: 14,
    fuzz_directory_index: 3,
    fuzz_image_metadata: 6,
    fuzz_image_file: 5,
    fuzz_image_split: 8,
    fuzz_image_join: 5,
}


def _select_model(rng, models, trained=False):
    names = [name for name in models if not (trained and name in cases.PRETRAINED)]
    return rng.choices(names, [_WEIGHTS.get(name, 1) for name in names])[0]


def _select_seed(rng, models, **kwargs):
    return rng.choice(seeds.load_seeds(_select_model(rng, models, **kwargs)))


def _write_input(data, name="input"):
    Path(name).write_bytes(data)
    return Path(name)


@contextlib.contextmanager
def _assert_no_error(finding):
    try:
        yield
    except BitfoldError as error:
        raise AssertionError(f"{finding}: {error}") from error


def _mutate_payload(payload, rng):
    """Usually keep the length, since most coders reject a payload with an incomplete word."""
    mutated = mutate_bytes(payload, rng)
    return mutated if rng.random() < 0.3 else (mutated + payload[len(mutated) :])[: len(payload)]


def _mutate_frames(blob, rng):
    """Mutate arbitrary bytes, or drop, repeat or move valid frames."""
    if rng.random() < 0.7:
        return mutate_bytes(blob, rng)
    starts = [frame.position for frame in next(Reader(io.BytesIO(blob)).read_members()).frames]
    first, second, third = (rng.choice([*starts, len(blob) - 5]) for _ in range(3))
    return blob[:first] + blob[second:third] + blob[rng.choice([first, third]) :]


def _mutate_chunks(png, rng):
    """Mutate one chunk of a PNG file, or its inflated rows, and recompute the checksum."""
    chunks, offset = [], 8
    while offset < len(png):
        length, chunk_type = struct.unpack_from(">I4s", png, offset)
        previous_data = (
            chunks.pop()[1] if chunk_type == b"IDAT" and chunks[-1][0] == chunk_type else b""
        )
        chunks.append((chunk_type, previous_data + png[offset + 8 : offset + 8 + length]))
        offset += length + 12
    chunk_type, data = chunks.pop(offset := rng.randrange(len(chunks)))
    if chunk_type == b"IDAT":
        data = zlib.compress(mutate_bytes(zlib.decompress(data), rng))
    elif rng.random() < 0.7:
        data = mutate_bytes(data, rng)
    else:
        chunk_type = rng.choice(
            [b"tRNS", b"PLTE", b"gAMA", b"acTL", b"zTXt", b"iTXt", b"sRGB", b"abCd"]
        )
    chunks.insert(offset if rng.random() < 0.8 else rng.randint(0, len(chunks)), (chunk_type, data))
    (sink := io.BytesIO()).write(png[:8])
    for chunk in chunks:
        PngImagePlugin.putchunk(sink, *chunk)
    return sink.getvalue()


def _decode_mutated(seed, header, block):
    """Decode with the original content checksum, so only the original data may be returned."""
    if seed.codec.engine.lossy:  # The checksum covers the payload, so any image is valid.
        seed.codec.decompress(seeds.build_file(header, (block, zlib.crc32(block.payload))))
        return
    restored = seed.codec.decompress(
        seeds.build_file(header, (block, seed.checksum)), given=seed.side_information
    )
    if isinstance(restored, np.ndarray):
        assert np.array_equal(
            restored.ravel(), _cast_symbols(seed.restored, restored.dtype).ravel()
        )
    else:
        assert restored == bytes(seed.restored)


def _cast_symbols(symbols, dtype):
    return np.minimum(symbols.astype(int), 127 if dtype == np.int8 else 1 << 16).astype(dtype)


def _assert_round_trip(model_file, seed, rng):
    """Assert that a file which the model writes is restored. The model or data may be rejected."""
    codec, data = bitfold.Codec(model_file, threads=1), seed.restored
    if codec.adapter.codes_bytes and isinstance(data, bytes):
        data = data[:60]
    options = {"quality": 50} if codec.engine.lossy else {}
    blob = codec.compress(
        data, coder=rng.choice(codec.engine.coders), given=seed.side_information, **options
    )
    with _assert_no_error("the model wrote a file that it cannot read"):
        restored = codec.decompress(blob, given=seed.side_information)
    if codec.engine.lossy:
        assert restored.shape == data.shape
    else:
        np.testing.assert_array_equal(restored, data, strict=True)
